"""Tiny models in the published layouts, and inputs for them. record.py has made the files."""

import json
import shutil
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

HERE = Path(__file__).parent / "recorded"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TASKS = ("classify", "tag", "mask")
MODELS = [
    *((family, task) for family in ("bert", "distilbert", "roberta") for task in TASKS),
    ("bert", "encode"),
    ("xlm-roberta", "mask"),
]
CLASSES = ["sour", "bitter", "sweet"]  # not in sorted order
WORDS = [
    *("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "a", "is", "not", "very", "lemon"),
    *("coffee", "honey", "sour", "bitter", "sweet", "##s", "##est", ".", ",", "cafe", "你", "好"),
    "мир",
]
BYTES = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", *"Ġaehilmnost.", "th", "the", "Ġthe", "Ġa"]
MERGES = ["t h", "th e", "Ġ the", "Ġ a"]
TEXTS = ["the lemons is a sweetest honey.", "", "Café 你好, мир\nthe [MASK] <mask>"]


def expected(name):
    return load_file(HERE / "expected.safetensors")[name]


def inputs(family):
    """Rows of 9, 1, 5 and 9 tokens."""
    rng = np.random.default_rng(0)
    mask = (np.arange(9) < np.array([[9], [1], [5], [9]])).astype(np.int64)
    ids = np.where(mask, rng.integers(2, len(WORDS), mask.shape), int("roberta" in family))
    types = {"token_type_ids": mask * (np.arange(9) > 3)} if family == "bert" else {}
    return {"input_ids": ids, "attention_mask": mask, **types}


def word_piece(folder, words=WORDS):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "vocab.txt").write_text("\n".join(words) + "\n", "utf-8")
    return folder


def publish(folder, family="bert", task="encode", **config):
    """A recorded model in `folder`, with a tokenizer, and any changes to its config.json."""
    shutil.copytree(HERE / f"{family}-{task}", folder)
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(settings | config))
    if "roberta" not in family:
        return word_piece(folder)
    (folder / "vocab.json").write_text(json.dumps({token: n for n, token in enumerate(BYTES)}))
    (folder / "merges.txt").write_text("\n".join(["#version: 0.2", *MERGES]), "utf-8")
    return folder


def tastes(rows):
    """Texts of many lengths, some empty, in which one word gives the class away."""
    rng = np.random.default_rng(0)
    foods = {"sour": "lemon", "bitter": "coffee", "sweet": "honey"}
    labels = [CLASSES[row % 3] for row in range(rows)]
    texts = [
        " ".join(rng.permutation([foods[label], *rng.choice(WORDS[5:10], rng.integers(6))]))
        for label in labels
    ]
    return {"text": [text * (row % 20 != 7) for row, text in enumerate(texts)], "taste": labels}


def pictures():
    return np.random.default_rng(0).normal(size=(2, 3, 32, 32)).astype(np.float32)


def resnet(publisher):
    """The same random weights for a ResNet-50 of 4 classes, as "timm" or "microsoft" names them."""
    rng, weights, timm = np.random.default_rng(0), {}, publisher == "timm"

    def draw(*shape):
        return rng.random(shape, np.float32) - np.float32(0.5)

    def add(theirs, convolution, norm, *shape):
        if not timm:
            convolution, norm = f"resnet.{theirs}.convolution", f"resnet.{theirs}.normalization"
        weights[f"{convolution}.weight"] = draw(*shape) * float(np.sqrt(12 / np.prod(shape[1:])))
        for name, mean in {"weight": 1, "bias": 0, "running_mean": 0, "running_var": 1}.items():
            weights[f"{norm}.{name}"] = draw(shape[0]) / 2 + mean
        weights[f"{norm}.num_batches_tracked"] = np.array(7)

    add("embedder.embedder", "conv1", "bn1", 64, 3, 7, 7)
    width = 64
    for stage, blocks in enumerate([3, 4, 6, 3]):
        for block in range(blocks):
            theirs, ours = f"encoder.stages.{stage}.layers.{block}", f"layer{stage + 1}.{block}"
            inner = 64 << stage
            shapes = [(inner, width, 1, 1), (inner, inner, 3, 3), (4 * inner, inner, 1, 1)]
            for n, shape in enumerate(shapes):
                add(f"{theirs}.layer.{n}", f"{ours}.conv{n + 1}", f"{ours}.bn{n + 1}", *shape)
            if block == 0:
                names = f"{theirs}.shortcut", f"{ours}.downsample.0", f"{ours}.downsample.1"
                add(*names, 4 * inner, width, 1, 1)
            width = 4 * inner
    head = "fc" if timm else "classifier.1"
    return weights | {f"{head}.weight": draw(4, width) / 100, f"{head}.bias": draw(4)}

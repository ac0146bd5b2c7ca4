"""Writes the fixtures beside this file. Run it from the root, with torch and transformers:

    python -m tests.models.pretrained.record

They are tiny random models as Transformers saves them, and what it computes from them.
"""

import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.numpy import save_file

from tests.models.pretrained import tiny

CLASSES = {
    "classify": "AutoModelForSequenceClassification",
    "tag": "AutoModelForTokenClassification",
    "mask": "AutoModelForMaskedLM",
    "encode": "AutoModel",
}


def configure(family, task):
    if family == "distilbert":
        sizes = {"dim": 8, "n_layers": 2, "n_heads": 2, "hidden_dim": 12}
    else:
        sizes = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
        sizes |= {"intermediate_size": 12, "type_vocab_size": 2 if family == "bert" else 1}
        sizes |= {"layer_norm_eps": 1e-3}
    if task in ("classify", "tag"):
        sizes["id2label"] = dict(enumerate(tiny.CLASSES))
    return transformers.AutoConfig.for_model(
        family, vocab_size=len(tiny.WORDS), max_position_embeddings=40, **sizes
    )


def record_models(expected):
    for family, task in tiny.MODELS:
        model = getattr(transformers, CLASSES[task]).from_config(configure(family, task)).eval()
        for name, parameter in model.named_parameters():
            parameter.normal_("orm" in name and name.endswith("weight"), 0.4)
        model.save_pretrained(tiny.HERE / f"{family}-{task}")
        inputs = {key: torch.tensor(value) for key, value in tiny.inputs(family).items()}
        expected[f"{family}-{task}"] = model(**inputs)[0].numpy()


def record_tokens(expected):
    for family in ("bert", "roberta"):
        with tempfile.TemporaryDirectory() as folder:
            tiny.publish(Path(folder, "model"), family, "classify")
            tokenizer = transformers.AutoTokenizer.from_pretrained(Path(folder, "model"))
        pairs = tokenizer(
            tiny.TEXTS, tiny.TEXTS[::-1], padding=True, truncation=True, max_length=12
        )
        expected[f"{family}-pairs"] = np.array(pairs["input_ids"])


def record_resnet(expected):
    config = transformers.ResNetConfig(num_labels=4)
    model = transformers.ResNetForImageClassification(config).eval()
    model.load_state_dict({k: torch.tensor(v) for k, v in tiny.resnet("microsoft").items()})
    expected["resnet"] = model(torch.tensor(tiny.pictures()))[0].numpy()


def record_minilm(expected):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny.MINILM)
    model = transformers.AutoModel.from_pretrained(tiny.MINILM).eval()
    states = model(**tokenizer(tiny.TEXTS, padding=True, return_tensors="pt"))[0]
    expected["minilm"] = states[:, :2, :16].contiguous().numpy()


if __name__ == "__main__":
    torch.manual_seed(0)
    found = {}
    with torch.no_grad():
        for record in (record_models, record_tokens, record_resnet, record_minilm):
            record(found)
    save_file(found, tiny.HERE / "expected.safetensors")

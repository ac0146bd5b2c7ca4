"""How Transformers names the weights of each family, and writes a model's folder."""

import json
import os
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save

from fleettrain.errors import CheckpointError, ConfigError
from fleettrain.models.bert.config import TASKS, Config
from fleettrain.models.pretrained import WEIGHTS

_EMBEDDINGS = {
    "words": "word_embeddings",
    "positions": "position_embeddings",
    "types": "token_type_embeddings",
    "norm": "LayerNorm",
}
# Ours: BERT's and RoBERTa's, then DistilBERT's.
_BLOCK = {
    "attention.query": ("attention.self.query", "attention.q_lin"),
    "attention.key": ("attention.self.key", "attention.k_lin"),
    "attention.value": ("attention.self.value", "attention.v_lin"),
    "attention.output": ("attention.output.dense", "attention.out_lin"),
    "attention.norm": ("attention.output.LayerNorm", "sa_layer_norm"),
    "dense.up": ("intermediate.dense", "ffn.lin1"),
    "dense.down": ("output.dense", "ffn.lin2"),
    "dense.norm": ("output.LayerNorm", "output_layer_norm"),
}
# Ours: BERT's, DistilBERT's, RoBERTa's.
_HEADS = {
    ("classify", "head.dense"): ("pooler.dense", "pre_classifier", "classifier.dense"),
    ("classify", "head.output"): ("classifier", "classifier", "classifier.out_proj"),
    ("tag", "head.output"): ("classifier", "classifier", "classifier"),
    ("mask", "head"): ("cls.predictions", "vocab_projector", "lm_head"),
    ("mask", "head.dense"): ("cls.predictions.transform.dense", "vocab_transform", "lm_head.dense"),
    ("mask", "head.norm"): (
        "cls.predictions.transform.LayerNorm",
        "vocab_layer_norm",
        "lm_head.layer_norm",
    ),
}
_PREFIXES = ("bert", "distilbert", "roberta")
_SPARE = re.compile(
    r"(pooler|cls|classifier|pre_classifier|lm_head|vocab_(transform|layer_norm|projector))\..*"
    r"|embeddings\.(position_ids|token_type_ids)"
)
_OTHER_ENDINGS = {"ForPreTraining": "mask", "ForQuestionAnswering": "tag"}
_MARK = "saved_by_fleettrain"


def _family(model_type: str) -> int:
    return _PREFIXES.index(model_type.removeprefix("xlm-"))


def name_of(model_type: str, task: str, path: str) -> str:
    """The published name of one of a `Bert`'s tensors, without the family's prefix."""
    layer, _, kind = path.rpartition(".")
    part, _, rest = layer.partition(".")
    if part == "embeddings":
        return f"embeddings.{_EMBEDDINGS[rest]}.{kind}"
    if part == "blocks":
        number, _, rest = rest.partition(".")
        distilled = model_type == "distilbert"
        stack = "transformer" if distilled else "encoder"
        return f"{stack}.layer.{number}.{_BLOCK[rest][distilled]}.{kind}"
    return f"{_HEADS[task, layer][_family(model_type)]}.{kind}"


def full_name(model_type: str, task: str, path: str) -> str:
    """`name_of` as it is in a file, where a model with a head has its encoder under a prefix."""
    name = name_of(model_type, task, path)
    inner = task != "encode" and name.startswith(("embeddings", "encoder", "transformer", "pooler"))
    return f"{_PREFIXES[_family(model_type)]}.{name}" if inner else name


def plain_names(model_type: str, weights: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """`weights` under the names that `name_of` gives."""

    def plain(name: str) -> str:
        name = name.removeprefix(f"{_PREFIXES[_family(model_type)]}.")
        name = name.replace("LayerNorm.gamma", "LayerNorm.weight")
        name = name.replace("LayerNorm.beta", "LayerNorm.bias")
        return name.replace("qa_outputs.", "classifier.")  # two tags: an answer's start and end

    found = {plain(name): array for name, array in weights.items()}
    for head in (
        "cls.predictions",
        "lm_head",
    ):  # one tensor has both names, and a file keeps either
        if f"{head}.decoder.bias" in found:
            found.setdefault(f"{head}.bias", found[f"{head}.decoder.bias"])
    return found


def check_size(sizes: Config, weights: Mapping[str, np.ndarray], name: str) -> None:
    """Refuse a config.json that describes far more than the files hold, before it is built."""
    rows = sizes.vocab_size + sizes.max_position_embeddings + sizes.type_vocab_size
    rows += sizes.num_hidden_layers * (4 * sizes.hidden_size + 2 * sizes.intermediate_size)
    wanted, held = rows * sizes.hidden_size, sum(array.size for array in weights.values())
    if wanted > 2 * held + 2**20 or sizes.num_hidden_layers > max(len(weights), 100):
        raise CheckpointError(
            f"the weights of {name} do not fit Bert as its config.json describes it: that has "
            f"{sizes.num_hidden_layers:,} layers and {wanted:,} numbers, and the files hold "
            f"{held:,}. Choose another model, or download it again"
        )


def is_spare(name: str) -> bool:
    """Whether a published tensor is no part of the encoder."""
    return _SPARE.fullmatch(name) is not None


def head_of(
    config: Mapping[str, Any], model_type: str, weights: Mapping[str, np.ndarray]
) -> tuple[str | None, int | None]:
    """The task of the published head, which is None for an unknown one, and its classes."""
    task = _task_of(config, weights)
    if task not in ("classify", "tag"):
        return task, None
    output = weights.get(name_of(model_type, task, "head.output.weight"))
    return task, len(config.get("id2label") or range(2)) if output is None else len(output)


def _task_of(config: Mapping[str, Any], weights: Mapping[str, np.ndarray]) -> str | None:
    for architecture in config.get("architectures") or ():
        endings = {**{ending: task for task, ending in TASKS.items()}, **_OTHER_ENDINGS}
        return next((task for end, task in endings.items() if architecture.endswith(end)), None)
    if any(name.startswith("classifier.") for name in weights):
        return None
    words = ("cls.predictions.", "vocab_transform.", "lm_head.")
    return "mask" if any(name.startswith(words) for name in weights) else "encode"


def write(
    path: str | os.PathLike[str],
    config: dict[str, Any],
    weights: dict[str, np.ndarray],
    others: Mapping[str, bytes],
) -> None:
    """Write a model's folder, over nothing but an earlier one from here."""
    if "://" in os.fspath(path):
        raise ConfigError("save_pretrained writes a local folder. Copy it to its store afterwards")
    folder = Path(path).expanduser()
    files = {
        "config.json": json.dumps({**config, _MARK: True}, indent=2).encode(),
        **others,
        WEIGHTS: save(weights, metadata={"format": "pt"}),
    }
    try:
        taken = [name for name in files if (folder / name).exists()]
        if taken and not _is_ours(folder / "config.json"):
            raise CheckpointError(
                f"{folder} holds a {taken[0]} that save_pretrained did not write. Choose another "
                "folder, or delete that file"
            )
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".saving-", dir=folder) as scratch:
            for name, content in files.items():
                Path(scratch, name).write_bytes(content)
            for name in files:
                os.replace(Path(scratch, name), folder / name)
    except OSError as error:
        raise CheckpointError(
            f"cannot save to {folder}: {error}. Check that it can be written to, and has room"
        ) from error


def _is_ours(config: Path) -> bool:
    return config.exists() and f'"{_MARK}"'.encode() in config.read_bytes()

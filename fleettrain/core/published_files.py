"""The text files beside a published model's weights. Anyone may have written them."""

import json
from collections.abc import Callable
from itertools import chain
from pathlib import Path
from typing import Any

from fleettrain.errors import CheckpointError

MAX_BYTES = 64 << 20  # the largest tokenizers take half of this
MAX_SETTINGS_BYTES = 16 << 20
MAX_DEPTH = 32

Check = tuple[Callable[[Any], bool], str]


def _of(*types: type) -> Callable[[Any], bool]:
    return lambda value: type(value) in types


def _list_of(*types: type) -> Callable[[Any], bool]:
    return lambda value: type(value) is list and all(map(_of(*types), value))


def _object_of(*types: type) -> Callable[[Any], bool]:
    return lambda value: type(value) is dict and all(map(_of(*types), value.values()))


def _are_numbered(names: Any) -> bool:
    return type(names) is dict and all(key.isdecimal() and len(key) < 10 for key in names)


def _is_token(value: Any) -> bool:
    return type(value.get("content") if type(value) is dict else value) is str


# For each file, the keys that are read from it and what each must hold unless it is null.
_KEYS: dict[str, dict[str, Check]] = {
    "config.json": {
        "vocab_size hidden_size dim num_hidden_layers n_layers num_attention_heads n_heads "
        "intermediate_size hidden_dim max_position_embeddings type_vocab_size pad_token_id": (
            lambda value: type(value) is int and -1 <= value < 2**31,
            "a whole number from 0 to 2147483647",
        ),
        "hidden_dropout_prob dropout attention_probs_dropout_prob attention_dropout "
        "classifier_dropout seq_classif_dropout layer_norm_eps initializer_range": (
            lambda value: type(value) in (int, float) and 0 <= value <= 1,
            "a number from 0 to 1",
        ),
        "model_type architecture hidden_act activation tokenizer_class": (_of(str), "text"),
        "architectures": (_list_of(str), "a list of names"),
        "label_names": (_of(list), "a list"),
        "id2label": (_are_numbered, "an object whose keys are numbers"),
        "pretrained_cfg": (_of(dict), "an object"),
    },
    "model.safetensors.index.json": {"weight_map": (_object_of(str), "an object of file names")},
    "tokenizer_config.json": {
        "model_max_length": (lambda n: type(n) in (int, float) and n >= 0, "a number of tokens"),
        "tokenizer_class": (_of(str), "text"),
        "pad_token mask_token unk_token cls_token sep_token": (_is_token, "a token"),
    },
    "tokenizer.json": {
        "normalizer": (_of(dict), "an object"),
        "added_tokens": (
            lambda tokens: _list_of(dict)(tokens) and all(map(_is_token, tokens)),
            "a list of tokens",
        ),
    },
}
_WORD_LISTS = ("vocab.json", "added_tokens.json")


def read_text(path: Path, limit: int = MAX_BYTES) -> str:
    """A file of at most `limit` bytes of UTF-8."""
    try:
        if not path.is_file():  # a pipe would never end
            raise OSError("it is not a file")
        if path.stat().st_size > limit:
            raise OSError(f"it is larger than the limit of {limit >> 20} MiB")
        return path.read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise _damaged(path, error) from error


def read_json(folder: Path, name: str, kind: str = "") -> dict[str, Any]:
    """The settings in a file of `folder`, checked as those of the file `kind`, or else `name`.

    Empty if there is no such file.
    """
    path, kind = folder / name, kind or name
    if not path.exists():
        return {}
    large = kind in ("tokenizer.json", *_WORD_LISTS)
    text = read_text(path, MAX_BYTES if large else MAX_SETTINGS_BYTES)
    try:
        settings = json.loads(text)
        _check_depth(settings)
        if "\\ud" in text or "\\uD" in text:  # JSON can hold half a surrogate pair
            json.dumps(settings, ensure_ascii=False).encode()
    except RecursionError:
        raise _damaged(path, f"it is nested deeper than the limit of {MAX_DEPTH}") from None
    except (ValueError, MemoryError) as error:
        raise _damaged(path, str(error) or "it does not fit into memory") from error
    if not isinstance(settings, dict):
        raise _damaged(path, "it holds no JSON object")
    if kind in _WORD_LISTS and not _object_of(int)(settings):
        raise _damaged(path, "each token needs a whole number")
    for keys, (fits, wanted) in _KEYS.get(kind, {}).items():
        for key in keys.split():
            if settings.get(key) is not None and not fits(settings[key]):
                raise _damaged(path, f"{key} must be {wanted}, not {settings[key]!r:.80}")
    return settings


def _check_depth(value: Any) -> None:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        inner = (v.values() if type(v) is dict else v for v in level if type(v) in (dict, list))
        if not (level := [*chain.from_iterable(inner)]):
            return
    raise RecursionError


def _damaged(path: Path, cause: object) -> CheckpointError:
    return CheckpointError(f"cannot read {path}: {cause}. Download or copy it again")

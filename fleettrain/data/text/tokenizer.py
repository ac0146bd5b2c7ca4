"""A published tokenizer, read as Transformers reads it.

Version 1 of `tokenizers` has another interface than the one that Transformers installs. Both read
tokenizer.json, so every setting goes through that.
"""

import json
import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol, TypeAlias

import numpy as np
import xxhash

from fleettrain.core import hub
from fleettrain.core.published_files import read_json
from fleettrain.data.text import word_lists
from fleettrain.errors import CheckpointError, ConfigError


class Serializable(Protocol):
    """A `tokenizers.Tokenizer`."""

    def to_str(self) -> str: ...


TokenizerSource: TypeAlias = str | os.PathLike[str] | Serializable

_FILE, _SETTINGS = "tokenizer.json", "tokenizer_config.json"
_USUAL = {
    "pad": ("[PAD]", "<pad>"),
    "mask": ("[MASK]", "<mask>"),
    "unk": ("[UNK]", "<unk>"),
    "cls": ("[CLS]", "<s>"),
    "sep": ("[SEP]", "</s>"),
}
# tokenizer_config.json overrules tokenizer.json in these.
_NORMALIZER = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}
_UNLIMITED = 1_000_000  # Transformers writes 1e30 for a tokenizer without a limit


class NoTokenizer(ConfigError):
    """A model was published without a tokenizer that the `tokenizers` library can run."""


class Tokenizer:
    """Gives the ids of texts, without padding.

    Attributes:
        max_length: the tokens that its model takes, if that is known.
    """

    def __init__(self, source: TokenizerSource, revision: str | None = None) -> None:
        self._settings: dict[str, Any] = {}
        self.max_length: int | None = None
        if isinstance(source, str | os.PathLike):
            self.name = os.fspath(source)
            spec = self._read(source, revision)
        elif hasattr(given := getattr(source, "backend_tokenizer", source), "to_str"):
            self.name, spec = "the given tokenizer", json.loads(given.to_str())
            stated = getattr(source, "model_max_length", None)
            self.max_length = _least(stated, (spec.get("truncation") or {}).get("max_length"))
        else:
            raise ConfigError(
                "tokenizer= takes the model's name on the Hugging Face Hub, its folder, a "
                f"tokenizer.json or a tokenizers.Tokenizer, not {source!r:.80}"
            )
        self._json = json.dumps({**spec, "padding": None, "truncation": None}, ensure_ascii=False)
        self._backends = {0: self._build(self._json)}  # by the length that they cut to
        self._backend = self._backends[0]
        self._special = [t["content"] for t in spec.get("added_tokens") or () if t.get("special")]
        # To RoBERTa's, a word after a space is another token than one within a word.
        self._space = " " * (
            "ByteLevel" in json.dumps([spec.get("pre_tokenizer"), spec.get("decoder")])
        )

    def _read(self, source: str | os.PathLike[str], revision: str | None) -> dict[str, Any]:
        path, config = Path(source).expanduser(), {}
        if not (path.suffix == ".json" and path.is_file()):
            folder = hub.fetch(
                source, [_FILE, _SETTINGS, "config.json", *word_lists.FILES], revision
            )
            path, config = folder / _FILE, read_json(folder, "config.json")
            self._settings = read_json(folder, _SETTINGS)
        places = config.get("max_position_embeddings")
        if places and "roberta" in (config.get("model_type") or ""):
            places -= 2 if (pad := config.get("pad_token_id")) is None else pad + 1
        self.max_length = _least(self._settings.get("model_max_length"), places)
        kind = self._settings.get("tokenizer_class") or config.get("tokenizer_class")
        spec = read_json(path.parent, path.name, _FILE) or word_lists.read(path.parent, kind)
        if not spec:
            raise NoTokenizer(
                f"{self.name} has no tokenizer.json, nor the word lists of BERT or RoBERTa. Give "
                "the name of the model that it was trained from, or write the file with "
                f"transformers.AutoTokenizer.from_pretrained({self.name!r}).save_pretrained(FOLDER)"
            )
        if (spec.get("normalizer") or {}).get("type") == "BertNormalizer":
            stated = {
                new: self._settings[old]
                for old, new in _NORMALIZER.items()
                if old in self._settings
            }
            spec["normalizer"] |= stated
        return spec

    def _build(self, text: str) -> Any:
        library = hub.extra("tokenizers")
        try:
            built = library.Tokenizer.from_str(text)
            return built.compile() if hasattr(built, "compile") else built
        except Exception as error:  # the library raises no narrower type
            raise self._damaged(error) from error

    def _damaged(self, error: Exception) -> CheckpointError:
        return CheckpointError(
            f"cannot read the tokenizer of {self.name}: {error}. Download or copy it again"
        )

    def encode(self, rows: Sequence[str | tuple[str, str]], max_length: int = 0) -> list[Any]:
        """The `ids` and `type_ids` of texts or pairs. Cutting shortens a pair's longer text."""
        if max_length not in self._backends:
            cut = {"direction": "Right", "strategy": "LongestFirst", "stride": 0}
            spec = {**json.loads(self._json), "truncation": {**cut, "max_length": max_length}}
            self._backends[max_length] = self._build(json.dumps(spec))
        return self._encode(self._backends[max_length], rows)

    def encode_words(self, words: Sequence[str]) -> list[list[int]]:
        """The ids that each word has within a sentence."""
        spaced = [word and self._space + word for word in words]
        return [row.ids for row in self._encode(self._backend, spaced, add_special_tokens=False)]

    def _encode(self, backend: Any, rows: Sequence[Any], **options: bool) -> list[Any]:
        try:
            return list(backend.encode_batch(list(rows), **options))
        except Exception as error:  # some damage shows only now, such as a lost [UNK]
            raise self._damaged(error) from error

    @cached_property
    def ends(self) -> tuple[list[int], list[int]]:
        """The special ids before a text, and after it."""
        empty, full = (row.ids for row in self.encode(["", "a"]))
        same = next((n for n, token in enumerate(empty) if token != full[n]), len(empty))
        return empty[:same], empty[same:]

    def token(self, role: str) -> str | None:
        """The special token for "pad", "mask", "unk", "cls" or "sep"."""
        stated = self._settings.get(f"{role}_token")
        names = stated.get("content") if isinstance(stated, dict) else stated, *_USUAL[role]
        return next((t for t in names if t and self._backend.token_to_id(t) is not None), None)

    def id_of(self, role: str) -> int | None:
        """The number of `token(role)`."""
        token = self.token(role)
        return None if token is None else int(self._backend.token_to_id(token))

    def special_ids(self) -> list[int]:
        """The ids that stand for no text."""
        found = {*map(self.id_of, _USUAL), *map(self._backend.token_to_id, self._special)}
        return sorted(number for number in found if number is not None)

    @cached_property
    def size(self) -> int:
        """How many ids there are."""
        return int(self._backend.get_vocab_size())

    @cached_property
    def digest(self) -> str:
        """Stands for which id each token has. Tokens that a script has added do not count."""
        tokens = map(self._backend.id_to_token, range(self._backend.get_vocab_size(False)))
        return xxhash.xxh3_64_hexdigest("\n".join(token or "" for token in tokens).encode())

    def for_export(
        self, columns: list[str], max_length: int | None, words: bool, tags: bool
    ) -> dict[str, Any]:
        """How texts become inputs. The file is an array, to keep a checkpoint's manifest small."""
        return {
            "format": "text",
            "text": columns,
            "words": words,
            "tags": tags,
            "max_length": _least(max_length, self.max_length),
            "padding_id": self.id_of("pad") or 0,
            "tokenizer": np.frombuffer(self._json.encode(), np.uint8),
        }

    def files(self, max_length: int, pairs_have_types: bool) -> dict[str, bytes]:
        """The files from which Transformers, and this class, build the same tokenizer."""
        inputs = ["input_ids", *["token_type_ids"] * pairs_have_types, "attention_mask"]
        settings = {
            **self._settings,
            "tokenizer_class": "PreTrainedTokenizerFast",  # which runs tokenizer.json as it is
            "model_input_names": inputs,
            "model_max_length": _least(max_length, self.max_length),
            **{f"{role}_token": self.token(role) for role in _USUAL if self.token(role)},
        }
        return {_FILE: self._json.encode(), _SETTINGS: json.dumps(settings, indent=2).encode()}


def _least(*limits: float | None) -> int | None:
    return min((int(limit) for limit in limits if limit and limit < _UNLIMITED), default=None)

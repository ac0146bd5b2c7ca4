"""The tokenizer.json that an older model lacks, from its lists of words."""

from pathlib import Path
from typing import Any

from fleettrain.core.published_files import read_json, read_text
from fleettrain.errors import CheckpointError

FILES = ("vocab.txt", "vocab.json", "merges.txt", "added_tokens.json")
_WORD_PIECE = ("BertTokenizer", "DistilBertTokenizer", "ElectraTokenizer")


def read(folder: Path, tokenizer_class: str | None) -> dict[str, Any] | None:
    """None unless `folder` has BERT's or RoBERTa's files, for a class that reads them plainly."""
    kind = (tokenizer_class or "").removesuffix("Fast")
    if (folder / "vocab.txt").exists() and kind in ("", *_WORD_PIECE):
        spec, special = _word_piece(folder), ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")
    elif (folder / "merges.txt").exists() and kind in ("", "RobertaTokenizer"):
        spec, special = _byte_pairs(folder), ("<s>", "<pad>", "</s>", "<unk>", "<mask>")
    else:
        return None
    vocab = spec["model"]["vocab"]
    added = {token: vocab[token] for token in special if token in vocab}
    added |= read_json(folder, "added_tokens.json")
    tokens = [
        {
            "id": added[token],
            "content": token,
            "single_word": False,
            "lstrip": token == "<mask>",
            "rstrip": False,
            "normalized": token not in special,
            "special": token in special,
        }
        for token in sorted(added, key=added.__getitem__)
    ]
    return {"version": "1.0", "added_tokens": tokens, **spec}


def _lines(path: Path) -> list[str]:
    return read_text(path).removesuffix("\n").split("\n")


def _ends(vocab: dict[str, int], first: str, last: str, folder: Path) -> dict[str, Any]:
    if first not in vocab or last not in vocab:
        raise CheckpointError(f"the word list in {folder} lacks {first} or {last}. Add them")
    return {"cls": [first, vocab[first]], "sep": [last, vocab[last]]}


def _word_piece(folder: Path) -> dict[str, Any]:
    vocab = {word: number for number, word in enumerate(_lines(folder / "vocab.txt"))}
    switches = dict.fromkeys(("clean_text", "handle_chinese_chars", "lowercase"), True)
    return {
        "normalizer": {"type": "BertNormalizer", "strip_accents": None, **switches},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", **_ends(vocab, "[CLS]", "[SEP]", folder)},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        "model": {
            "type": "WordPiece",
            "unk_token": "[UNK]",
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": vocab,
        },
    }


def _byte_pairs(folder: Path) -> dict[str, Any]:
    vocab = read_json(folder, "vocab.json")
    merges = [m for m in _lines(folder / "merges.txt") if m and not m.startswith("#version")]
    options = {"add_prefix_space": False, "trim_offsets": True}
    ends = _ends(vocab, "<s>", "</s>", folder)
    return {
        "normalizer": None,
        "pre_tokenizer": {"type": "ByteLevel", **options},
        "post_processor": {"type": "RobertaProcessing", **ends, **options},
        "decoder": {"type": "ByteLevel", **options},
        "model": {"type": "BPE", "vocab": vocab, "merges": merges},
    }

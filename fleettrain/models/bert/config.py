"""The sizes of a `Bert`, and how each family's config.json spells them."""

from dataclasses import dataclass, fields
from typing import Any

from fleettrain.errors import ConfigError, check_counts, suggest

#: The start of the names of Transformers' classes, by `model_type`.
FAMILIES = {
    "bert": "Bert",
    "distilbert": "DistilBert",
    "roberta": "Roberta",
    "xlm-roberta": "XLMRoberta",
}
#: Their ends, by task.
TASKS = {
    "classify": "ForSequenceClassification",
    "tag": "ForTokenClassification",
    "mask": "ForMaskedLM",
    "encode": "Model",
}
ACTIVATIONS = ("gelu", "gelu_new", "gelu_pytorch_tanh", "relu", "silu")
DROPOUTS = ("hidden_dropout_prob", "attention_probs_dropout_prob", "classifier_dropout")
_DISTILBERT = {
    "hidden_size": "dim",
    "num_hidden_layers": "n_layers",
    "num_attention_heads": "n_heads",
    "intermediate_size": "hidden_dim",
    "hidden_act": "activation",
    "hidden_dropout_prob": "dropout",
    "attention_probs_dropout_prob": "attention_dropout",
    "classifier_dropout": "seq_classif_dropout",
}
_ROBERTA = {"vocab_size": 50265, "pad_token_id": 1}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "bert": {},
    "distilbert": {"num_hidden_layers": 6, "type_vocab_size": 0, "classifier_dropout": 0.2},
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
}
# What `Bert` computes. A config.json that says otherwise describes another network.
_FIXED = {"position_embedding_type": "absolute", "is_decoder": False, "add_cross_attention": False}


@dataclass(frozen=True)
class Config:
    """The options of Transformers' `BertConfig`, under the same names."""

    model_type: str = "bert"
    vocab_size: int = 30522
    hidden_size: int = 768
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    intermediate_size: int = 3072
    hidden_act: str = "gelu"
    hidden_dropout_prob: float = 0.1
    attention_probs_dropout_prob: float = 0.1
    classifier_dropout: float | None = None
    max_position_embeddings: int = 512
    type_vocab_size: int = 2
    layer_norm_eps: float = 1e-12
    initializer_range: float = 0.02
    pad_token_id: int = 0

    def __post_init__(self) -> None:
        sizes = ("vocab_size", "hidden_size", "intermediate_size", "max_position_embeddings")
        counts = ("num_hidden_layers", "num_attention_heads")
        check_counts(1, **{name: getattr(self, name) for name in (*sizes, *counts)})
        for name in DROPOUTS:
            if not 0 <= (getattr(self, name) or 0) < 1:
                raise ConfigError(f"dropout is a share from 0 to 1, not {getattr(self, name)!r}")
        if self.hidden_size % self.num_attention_heads:
            raise ConfigError(
                f"hidden_size, {self.hidden_size}, must be a multiple of num_attention_heads, "
                f"{self.num_attention_heads}"
            )
        if self.hidden_act not in ACTIVATIONS:
            nearest = suggest(self.hidden_act, ACTIVATIONS)
            raise ConfigError(f"Bert has no activation {self.hidden_act!r}. {nearest}")

    @classmethod
    def of(cls, options: dict[str, Any]) -> "Config":
        """From a script's keywords, with the family's defaults for the rest."""
        known = [field.name for field in fields(cls)]
        for name in options:
            if name not in known:
                raise ConfigError(f"Bert has no option {name!r}. {suggest(name, known)}")
        family = options.get("model_type", "bert")
        if family not in FAMILIES:
            raise ConfigError(f"Bert has no model_type {family!r}. {suggest(family, FAMILIES)}")
        wide = {"intermediate_size": 4 * options.get("hidden_size", cls.hidden_size)}
        return cls(**{**_DEFAULTS[family], **wide, **options})

    @property
    def max_length(self) -> int:
        """The most tokens in a row. RoBERTa numbers their places from after its padding id."""
        unused = self.pad_token_id + 1 if "roberta" in self.model_type else 0
        return self.max_position_embeddings - unused

    def published(self) -> dict[str, Any]:
        """As config.json has it."""
        return {_spelt(self.model_type, name): value for name, value in vars(self).items()}


def options_in(published: dict[str, Any], name: str) -> dict[str, Any]:
    """The keywords of `Config` that the config.json of the model `name` gives."""
    # The first BERTs were published before there was any other type.
    family = published.get("model_type", "bert" if "type_vocab_size" in published else None)
    if family not in FAMILIES:
        kind = family or published.get("architecture", "unknown")
        raise ConfigError(
            f"{name} is a model of the type {kind!r}. Bert loads the types {', '.join(FAMILIES)}, "
            "as in 'sentence-transformers/all-MiniLM-L6-v2'"
        )
    for key, value in _FIXED.items():
        if published.get(key, value) != value:
            raise ConfigError(
                f"{name} has {key}={published[key]!r}, and Bert computes only {value!r}. Choose "
                "another model"
            )
    found = {field.name: published.get(_spelt(family, field.name)) for field in fields(Config)}
    stated = {key: value for key, value in found.items() if value is not None}
    return {"intermediate_size": Config.intermediate_size, **stated, "model_type": family}


def _spelt(family: str, name: str) -> str:
    return _DISTILBERT.get(name, name) if family == "distilbert" else name

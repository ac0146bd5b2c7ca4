"""BERT, MiniLM, DistilBERT, RoBERTa and XLM-R as one model."""

import os
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, Literal, TypeAlias

import numpy as np
import paddle
from paddle import Tensor, nn
from paddle.static import InputSpec

from fleettrain.compat.tensors import to_numpy
from fleettrain.core.recipe import Schedule
from fleettrain.core.weights import get_weights, linear_weights
from fleettrain.data.text.tokenizer import NoTokenizer, Tokenizer, TokenizerSource
from fleettrain.errors import ConfigError, DataError, check_counts, suggest
from fleettrain.models import fine_tuning
from fleettrain.models.bert import published
from fleettrain.models.bert.config import DROPOUTS, FAMILIES, TASKS, Config, options_in
from fleettrain.models.bert.layers import BertBlock, Embeddings, TagHead, TextHead, WordHead
from fleettrain.models.bert.tokens import Packed, Padded
from fleettrain.models.pretrained import Published

BertTask: TypeAlias = Literal["classify", "tag", "mask", "encode"]

_HEAD_SPEED = 20.0


class Bert(nn.Layer):
    """A text encoder with a head, and the recipe that trains it.

    `from_pretrained` starts from published weights, and the constructor from random ones.

    Args:
        num_classes: the classes of a text, or the tags of a token.
        task: "classify" gives [rows, classes]; "tag" [rows, length, classes]; "mask" the scores of
            the words at each place; "encode" [rows, length, hidden_size]. Left out, "classify"
            with `num_classes`, and "mask" without.
        tokenizer: as for `Texts`. It gives `vocab_size` and the padding id, and is saved with the
            model.
        dropout: one rate in place of all those in `config`.
        lr: the peak learning rate. Left out, it follows the model's size.
        weight_decay: AdamW's, for all but biases and norms.
        **config: sizes under the names of Transformers' `BertConfig`. Left out, BERT-base's.

    Example:
        >>> name = "sentence-transformers/all-MiniLM-L6-v2"
        >>> train = Texts("train.csv", text="text", label="category", tokenizer=name)
        >>> Trainer(Bert.from_pretrained(name, num_classes=train.num_classes)).fit(train, epochs=3)
    """

    recompute_layers = (BertBlock,)
    stays_uncompiled = "Bert skips its padding only as a dynamic graph, which is faster"

    def __init__(
        self,
        num_classes: int | None = None,
        *,
        task: BertTask | None = None,
        tokenizer: TokenizerSource | None = None,
        dropout: float | None = None,
        lr: float | None = None,
        weight_decay: float = 0.01,
        **config: Any,
    ) -> None:
        super().__init__()
        self.task = task or ("mask" if num_classes is None else "classify")
        _check_head(self.task, num_classes)
        words = None if tokenizer is None else Tokenizer(tokenizer)
        if words:
            config = {"vocab_size": words.size, "pad_token_id": words.id_of("pad") or 0, **config}
        if dropout is not None:
            config |= dict.fromkeys(DROPOUTS, float(dropout))
        self.config = sizes = Config.of(config)
        self.num_classes, self.lr, self.weight_decay = num_classes, lr, weight_decay
        self.max_length = sizes.max_length
        self.embeddings = Embeddings(sizes)
        self.blocks = nn.LayerList([BertBlock(sizes) for _ in range(sizes.num_hidden_layers)])
        if num_classes is not None:
            self.head = (TagHead if self.task == "tag" else TextHead)(sizes, num_classes)
        elif self.task == "mask":
            self.head = WordHead(sizes)
        #: The class names and the tokenizer that data must match. The Trainer keeps it up to date.
        self.data_vocabulary: dict[str, Any] = {}
        #: What `from_pretrained` did not load. None for a model from the constructor.
        self.new_weights: list[str] | None = None
        self._use(words)

    def _use(self, words: Tokenizer | None) -> None:
        self._tokenizer, pad = words, words and words.id_of("pad")
        self._pad_id = self.config.pad_token_id if pad is None else pad
        if words:
            tags = self.task == "tag"
            texts = words.for_export(["text"], self.max_length, tags, tags)
            self.data_vocabulary |= {"tokenizer": words.digest, "texts": texts}

    @classmethod
    def from_pretrained(
        cls,
        name_or_folder: str | os.PathLike[str],
        num_classes: int | None = None,
        *,
        task: BertTask | None = None,
        revision: str | None = None,
        seed: int = 0,
        **options: Any,
    ) -> "Bert":
        """A published BERT, MiniLM, DistilBERT, RoBERTa or XLM-R. It says which weights are new.

        Args:
            name_or_folder: a name on the Hugging Face Hub, or a folder with the same files.
            num_classes: the outputs of the head, which is new unless the published one has the
                same task and as many. Left out, the published head stays.
            task: as for the constructor. Left out, that of the published head; with `num_classes`,
                "classify" unless that head tags tokens.
            revision: a branch, tag or commit on the Hub.
            seed: for the new weights.
            **options: `dropout`, `lr`, `weight_decay` and the like, as for the constructor.
        """
        source = Published(name_or_folder, revision)
        config = options_in(source.config, source.name)
        family = config["model_type"]
        weights = published.plain_names(family, source.weights())
        own_task, own_classes = published.head_of(source.config, family, weights)
        chosen = task or (own_task if num_classes is None or own_task == "tag" else "classify")
        if chosen is None:
            raise ConfigError(
                f"{source.name} has a head that Bert lacks. Pass num_classes= for a new one, or "
                "task='encode' for none"
            )
        if chosen == own_task and num_classes is None:
            num_classes = own_classes
        keeps_head = (chosen, num_classes) == (own_task, own_classes)
        if chosen == "mask" and keeps_head and not source.config.get("tie_word_embeddings", True):
            raise ConfigError(
                f"{source.name} scores words with weights of their own, and Bert only with the "
                "embeddings. Pass num_classes= or another task="
            )
        published.check_size(Config.of(config), weights, source.name)
        settings = {**config, **options, "initializer_range": 0}
        model = cls(num_classes, task=chosen, **settings)  # type: ignore[arg-type]
        drawn = config.get("initializer_range", Config.initializer_range)
        model.config = replace(model.config, initializer_range=drawn)

        name_of = partial(published.name_of, family, chosen)
        head = [path for path in model.state_dict() if path.startswith("head.") and not keeps_head]
        # What lies before the classifier itself, such as BERT's pooler, serves any classes.
        model.new_weights = [
            path for path in head if path.startswith("head.output") or name_of(path) not in weights
        ]
        source.load(
            model, weights, name_of, new=model.new_weights, is_spare=published.is_spare, seed=seed
        )
        if model._tokenizer is None:
            with suppress(NoTokenizer):  # the script may bring its own ids
                model._use(Tokenizer(name_or_folder, revision))
        names = source.classes() if keeps_head else None
        if names and len(set(names)) == num_classes:
            model.data_vocabulary["classes"] = {name: number for number, name in enumerate(names)}
        return model

    @property
    def classes(self) -> list[str] | None:
        """The name of each output, as published or as the training data had them."""
        names = {n: name for name, n in self.data_vocabulary.get("classes", {}).items()}
        count = self.num_classes if names else None
        return [names.get(n, f"LABEL_{n}") for n in range(count)] if count else None

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        masked_positions: Tensor | None = None,
    ) -> Tensor:
        """The output for padded rows. Where it has a place for padding, that holds zeros.

        Args:
            input_ids: [rows, length].
            attention_mask: 0 for padding. Left out, that is wherever the padding id is.
            token_type_ids: 1 for the second text of a pair.
            masked_positions: for "mask", [rows, count] places to score, padded with -1.
        """
        mask = input_ids != self._pad_id if attention_mask is None else attention_mask
        if paddle.in_dynamic_mode():
            self._check(input_ids, mask, masked_positions)
        batch: Packed | Padded = Packed(mask) if paddle.in_dynamic_mode() else Padded(mask)
        ids = batch.take(input_ids)
        if token_type_ids is None or self.config.type_vocab_size < 2:
            types = ids * 0
        else:
            types = batch.take(token_type_ids)
        x = self.embeddings(ids, batch.take(self._positions(input_ids)), types)
        for number, block in enumerate(self.blocks):
            if self.task == "classify" and number == len(self.blocks) - 1:  # no other token is read
                x = block(batch.firsts(x), batch.first, x, batch.every)
            else:
                x = block(x, batch.every, x, batch.every)
        if self.task == "classify":
            return self.head(x).reshape([-1, self.num_classes])
        if self.task == "encode":
            return batch.padded(x)
        if self.task == "tag":
            return batch.padded(self.head(x))
        if masked_positions is None:
            return batch.padded(self._score_words(x))
        return batch.at(x, masked_positions, self._score_words)

    def _score_words(self, x: Tensor) -> Tensor:
        return self.head(x, self.embeddings.words.weight)

    def _positions(self, input_ids: Tensor) -> Tensor:
        if "roberta" not in self.config.model_type:
            return (input_ids >= 0).astype("int64").cumsum(1) - 1
        real = (input_ids != self.config.pad_token_id).astype("int64")
        return real.cumsum(1) * real + self.config.pad_token_id

    def _check(self, input_ids: Tensor, mask: Tensor, masked_positions: Tensor | None) -> None:
        if masked_positions is not None and self.task != "mask":
            raise DataError(
                f"the batch has masked words, but this Bert's task is {self.task!r}. Build it with "
                "task='mask', or leave mask= out of Texts"
            )
        shape, most = list(input_ids.shape), self.max_length
        whole = input_ids.dtype in (paddle.int64, paddle.int32)
        if len(shape) != 2 or 0 in shape or not whole or list(mask.shape) != shape:
            raise DataError(
                "Bert takes int64 input_ids of [rows, length], and an attention_mask of that "
                f"shape, not {input_ids.dtype} {shape} and {list(mask.shape)}. Texts makes both"
            )
        if shape[1] > most:
            raise DataError(
                f"the batch has rows of {shape[1]} tokens, and this Bert takes {most}. Cut them, "
                f"as with Texts(max_length={most})"
            )
        ids = to_numpy(input_ids)
        if (wrong := ids[(ids < 0) | (ids >= self.config.vocab_size)]).size:
            raise DataError(
                f"the token id {wrong[0]} is outside this Bert's {self.config.vocab_size} words. "
                "Use the model's own tokenizer"
            )

    def input_spec(self) -> dict[str, InputSpec]:
        """What an exported model takes: padded rows, of any number and length."""
        names = ["input_ids", "attention_mask"] + ["token_type_ids"] * self._has_types
        return {name: InputSpec([None, None], "int64") for name in names}

    @property
    def _has_types(self) -> bool:
        return self.config.type_vocab_size > 1

    def make_optimizer(self, schedule: Schedule) -> paddle.optimizer.Optimizer:
        """AdamW with warm-up, linear decay and clipping. A new classifier learns faster."""
        narrow = 384 / self.config.hidden_size  # 1 for MiniLM, as is `shallow`
        shallow = (6 / self.config.num_hidden_layers) ** 0.5
        if self.new_weights is None:
            peak = min(1e-3, 3e-4 * narrow)
        else:
            peak = min(3e-4, 1.5e-4 * narrow * shallow)
        is_new = "head.output.weight" in (self.new_weights or ())
        head = self.head.output.parameters() if is_new else []
        peak = peak if self.lr is None else self.lr
        return fine_tuning.adamw(self, schedule, peak, self.weight_decay, head, _HEAD_SPEED)

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Write a folder that Transformers and `from_pretrained` load, with tokenizer and classes.

        After training, call `trainer.save_pretrained`, which takes the weights that were evaluated,
        such as `EMA`'s, and writes on one rank.
        """
        family, linear = self.config.model_type, linear_weights(self)
        config = {"architectures": [FAMILIES[family] + TASKS[self.task]], **self.config.published()}
        if self.num_classes:
            names = self.classes or [f"LABEL_{n}" for n in range(self.num_classes)]
            config["id2label"] = dict(enumerate(names))
            config["label2id"] = {name: number for number, name in enumerate(names)}
        weights = {
            published.full_name(family, self.task, path): np.ascontiguousarray(
                array.T if path in linear else array
            )
            for path, array in get_weights(self).items()
        }
        words = self._tokenizer
        others = words.files(self.max_length, self._has_types) if words else {}
        published.write(folder, config, weights, others)


def _check_head(task: str, num_classes: int | None) -> None:
    if task not in TASKS:
        raise ConfigError(f"Bert has no task {task!r}. {suggest(str(task), TASKS)}")
    check_counts(num_classes=num_classes)
    if (task in ("classify", "tag")) != (num_classes is not None):
        advice = "needs num_classes=" if num_classes is None else "takes no num_classes="
        raise ConfigError(f"task={task!r} {advice}")

"""The layers of a `Bert`. Values have a last axis of features, and `Tokens` knows the others."""

from functools import partial

import paddle
from paddle import Tensor, nn
from paddle.nn import functional as F

from fleettrain.cpu import rules
from fleettrain.cpu.attention import attention
from fleettrain.cpu.fusion import add_and_norm, chain, dropout_rate, is_large
from fleettrain.models.bert.config import Config
from fleettrain.models.bert.tokens import Tokens

_ATTENTION_GAIN = 8  # its kernel stands for some twenty operations
_ACTIVATIONS = {
    "gelu": F.gelu,
    "gelu_new": partial(F.gelu, approximate=True),
    "gelu_pytorch_tanh": partial(F.gelu, approximate=True),
    "relu": F.relu,
    "silu": F.silu,
}


def _first_values(config: Config) -> nn.initializer.Initializer:
    # Drawing takes seconds, which is wasted on weights that are about to be loaded.
    std = config.initializer_range
    return nn.initializer.Normal(std=std) if std else nn.initializer.Constant(0)


def _linear(config: Config, inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, weight_attr=_first_values(config))


def _table(config: Config, rows: int) -> nn.Embedding:
    return nn.Embedding(rows, config.hidden_size, weight_attr=_first_values(config))


def _norm(config: Config) -> nn.LayerNorm:
    return nn.LayerNorm(config.hidden_size, epsilon=config.layer_norm_eps)


class Embeddings(nn.Layer):
    """The sum of a token's vector, its place's and, in a pair, its text's."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.words = _table(config, config.vocab_size)
        self.positions = _table(config, config.max_position_embeddings)
        self.types = _table(config, config.type_vocab_size) if config.type_vocab_size else None
        self.norm, self.dropout = _norm(config), nn.Dropout(config.hidden_dropout_prob)

    def forward(self, ids: Tensor, positions: Tensor, types: Tensor) -> Tensor:
        x, last = self.words(ids), self.positions(positions)
        if self.types is not None:
            x, last = x + last, self.types(types)
        return chain(add_and_norm(self.norm, x, None, last), [self.dropout])


class Attention(nn.Layer):
    """Multi-head attention within each row, added to its input and normalised."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        width, self.heads = config.hidden_size, config.num_attention_heads
        self.width, self.head_width = width, width // self.heads
        self.query, self.key = _linear(config, width, width), _linear(config, width, width)
        self.value, self.output = _linear(config, width, width), _linear(config, width, width)
        self.score_dropout = nn.Dropout(config.attention_probs_dropout_prob)
        self.dropout = nn.Dropout(config.hidden_dropout_prob * (config.model_type != "distilbert"))
        self.norm = _norm(config)

    def forward(self, x: Tensor, tokens: Tokens, context: Tensor, context_tokens: Tokens) -> Tensor:
        key, value = chain(context, [self.key]), chain(context, [self.value])
        mixed = self.mix(chain(x, [self.query]), key, value, tokens, context_tokens)
        return add_and_norm(self.norm, x, self.dropout, chain(mixed, [self.output]))

    def mix(
        self, query: Tensor, key: Tensor, value: Tensor, tokens: Tokens, context: Tokens
    ) -> Tensor:
        """For each of `tokens`, its heads' weighted means of the `context`'s values."""
        if tokens.lengths is not None and context.lengths is not None:
            rate = dropout_rate(self.score_dropout) if is_large(key, _ATTENTION_GAIN) else None
            if rate is not None and rules.applies(query, key, value):
                lengths = tokens.lengths, context.lengths
                return attention(query, key, value, *lengths, self.heads, rate)
        queries = tokens.grouped(query * self.head_width**-0.5)
        keys, values, biases = context.grouped(key), context.grouped(value), context.biases
        mixed = [self.attend(queries[n], keys[n], values[n], biases[n]) for n in range(len(keys))]
        return tokens.ungrouped(mixed)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None) -> Tensor:
        """One group of rows, each [rows, length, features]."""
        scores = paddle.matmul(self._by_head(query), self._by_head(key), transpose_y=True)
        if bias is not None:
            scores = scores + bias.astype(scores.dtype)
        mixed = paddle.matmul(self.score_dropout(F.softmax(scores)), self._by_head(value))
        return mixed.transpose([0, 2, 1, 3]).reshape([0, 0, self.width])

    def _by_head(self, x: Tensor) -> Tensor:
        return x.reshape([0, 0, self.heads, self.head_width]).transpose([0, 2, 1, 3])


class Dense(nn.Layer):
    """Two linear layers on each token, added to their input and normalised."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.up = _linear(config, config.hidden_size, config.intermediate_size)
        self.down = _linear(config, config.intermediate_size, config.hidden_size)
        self.activation = _ACTIVATIONS[config.hidden_act]
        self.dropout, self.norm = nn.Dropout(config.hidden_dropout_prob), _norm(config)

    def forward(self, x: Tensor) -> Tensor:
        change = chain(x, [self.up, self.activation, self.down])
        return add_and_norm(self.norm, x, self.dropout, change)


class BertBlock(nn.Layer):
    """One layer of the encoder: the next values of `tokens`, which attend to the `context`."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.attention, self.dense = Attention(config), Dense(config)

    def forward(self, x: Tensor, tokens: Tokens, context: Tensor, context_tokens: Tokens) -> Tensor:
        return self.dense(self.attention(x, tokens, context, context_tokens))


def _head_dropout(config: Config) -> float:
    stated = config.classifier_dropout
    return config.hidden_dropout_prob if stated is None else stated


class TextHead(nn.Layer):
    """From the first token to the scores of a text's classes."""

    def __init__(self, config: Config, classes: int) -> None:
        super().__init__()
        rate = _head_dropout(config)
        self.input_dropout = nn.Dropout(rate * ("roberta" in config.model_type))
        self.dense = _linear(config, config.hidden_size, config.hidden_size)
        self.activation = nn.ReLU() if config.model_type == "distilbert" else nn.Tanh()
        self.dropout, self.output = nn.Dropout(rate), _linear(config, config.hidden_size, classes)

    def forward(self, x: Tensor) -> Tensor:
        x = chain(x, [self.input_dropout, self.dense, self.activation])
        return chain(x, [self.dropout, self.output])


class TagHead(nn.Layer):
    """From a token to the scores of its tags."""

    def __init__(self, config: Config, classes: int) -> None:
        super().__init__()
        distilled = config.model_type == "distilbert"
        self.dropout = nn.Dropout(
            config.hidden_dropout_prob if distilled else _head_dropout(config)
        )
        self.output = _linear(config, config.hidden_size, classes)

    def forward(self, x: Tensor) -> Tensor:
        return chain(x, [self.dropout, self.output])


class WordHead(nn.Layer):
    """From a token to a score for each word, through the words' own embeddings."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.dense, self.norm = (
            _linear(config, config.hidden_size, config.hidden_size),
            _norm(config),
        )
        self.activation = _ACTIVATIONS[
            "gelu" if "roberta" in config.model_type else config.hidden_act
        ]
        self.bias = self.create_parameter([config.vocab_size], is_bias=True)

    def forward(self, x: Tensor, words: Tensor) -> Tensor:
        x = self.norm(chain(x, [self.dense, self.activation]))
        return paddle.matmul(x, words, transpose_y=True) + self.bias

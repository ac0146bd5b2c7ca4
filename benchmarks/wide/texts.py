"""`Texts` against the bare tokenizer, and `Bert` against Paddle's own encoder on padded batches."""

import numpy as np
import paddle
import pandas as pd
import tokenizers
from paddle import nn

from benchmarks.wide import plain
from fleettrain import Trainer
from fleettrain.data import Texts
from fleettrain.data.plan import Plan
from fleettrain.models import Bert

WORDS, WIDTH, HEADS, INNER, LAYERS, CLASSES = 3000, 120, 5, 330, 2, 9
#: Rows, rows in a batch, and the least and most words. Equal lengths leave no padding to skip.
SHAPES = {"short": (120, 3, 2, 12), "mixed": (120, 20, 5, 90), "long and equal": (18, 6, 300, 300)}


def word_tokenizer():
    names = ["[PAD]", "[UNK]", "[MASK]", *(f"w{n}" for n in range(WORDS - 3))]
    model = tokenizers.models.WordPiece(
        {name: n for n, name in enumerate(names)}, unk_token="[UNK]"
    )
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return tokenizer


def corpus(rows, least, most):
    rng = np.random.default_rng(0)
    words = (rng.integers(WORDS - 3, size=n) for n in rng.integers(least, most + 1, rows))
    text = [" ".join(f"w{n}" for n in row) for row in words]
    return pd.DataFrame({"text": text, "label": np.arange(rows) % CLASSES})


def padded_batches(path, tokenizer, size):
    frame = pd.read_csv(path)
    tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # version 1
    rows = [each.ids for each in tokenizer.encode_batch(frame["text"].tolist())]
    for some, label in plain.slices([rows, frame["label"].to_numpy()], size):
        ids = np.zeros((len(some), max(map(len, some))), np.int64)
        for line, row in zip(ids, some, strict=True):
            line[: len(row)] = row
        yield {"input_ids": ids, "label": label}


class Encoder(nn.Layer):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(WORDS, WIDTH), nn.Embedding(512, WIDTH)
        self.norm = nn.Sequential(nn.LayerNorm(WIDTH), nn.Dropout(0.1))
        block = nn.TransformerEncoderLayer(WIDTH, HEADS, INNER, 0.1, "gelu", act_dropout=0)
        self.blocks = nn.TransformerEncoder(block, LAYERS)
        self.head = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, CLASSES))

    def forward(self, batch):
        ids = batch["input_ids"]
        x = self.norm(self.words(ids) + self.places(paddle.arange(ids.shape[1])))
        return self.head(self.blocks(x, (ids == 0).astype("float32")[:, None, None] * -1e4)[:, 0])

    def loss(self, batch):
        return nn.functional.cross_entropy(self(batch), batch["label"])


def cases(folder):
    tokenizer, path = word_tokenizer(), folder / "texts.csv"
    corpus(10_000, 3, 60).to_csv(path, index=False)
    yield (
        "an epoch of Texts",
        lambda: list(Texts(path, label="label", tokenizer=tokenizer).batches(Plan(24))),
        lambda: list(padded_batches(path, tokenizer, 24)),
    )
    sizes = {"hidden_size": WIDTH, "num_attention_heads": HEADS, "intermediate_size": INNER}
    ours = Trainer(Bert(CLASSES, vocab_size=WORDS, num_hidden_layers=LAYERS, **sizes))
    theirs = Encoder()
    for name, (rows, size, least, most) in SHAPES.items():
        corpus(rows, least, most).to_csv(path, index=False)
        data = Texts(path, label="label", tokenizer=tokenizer)
        batches = list(padded_batches(path, tokenizer, size))
        yield (
            f"fit, Bert, {name}",
            lambda: ours.fit(data, batch_size=size),
            lambda: plain.fit(theirs, theirs.loss, batches),
        )
        yield (
            f"predict, Bert, {name}",
            lambda: ours.predict(data, size),
            lambda: list(plain.predict(theirs, theirs, batches)),
        )

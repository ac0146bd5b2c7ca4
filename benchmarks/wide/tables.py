"""`Tabular` against pandas, and each CTR model against itself on a hashed `nn.Embedding`."""

import numpy as np
import pandas as pd

from benchmarks.wide import plain
from fleettrain import Trainer, models
from fleettrain.data import Ragged, Tabular
from fleettrain.data.plan import Plan

ROWS, BATCH, DIM = 6000, 150, 11
NUMERIC, CATEGORICAL = ["price", "age", "rank"], ["user", "item", "shop", "city", "hour"]
SLOTS, HISTORIES = [*CATEGORICAL, "seen"], {"seen": "item"}
MODELS = {
    "DeepFM": lambda: models.DeepFM(6, 3, embedding_dim=DIM, hidden=[90, 50]),
    "DCN": lambda: models.DCN(6, 3, embedding_dim=DIM, hidden=[90]),
    "DIN": lambda: models.DIN(SLOTS, 3, HISTORIES, embedding_dim=DIM, hidden=[90]),
    "MMoE": lambda: models.MMoE(6, 3, ["click", "buy"], embedding_dim=DIM, hidden=[70], tower=[20]),
    "TwoTower": lambda: models.TwoTower(SLOTS, NUMERIC, user=["user", "age"], embedding_dim=DIM),
    "TwoTower in batch": lambda: models.TwoTower(
        SLOTS, NUMERIC, user=["user", "age"], embedding_dim=DIM, negatives="batch"
    ),
}


def log():
    rng = np.random.default_rng(0)
    columns = {name: rng.integers(2, size=ROWS) for name in ("click", "buy")}
    columns |= {name: rng.lognormal(size=ROWS).round(2) for name in NUMERIC}
    columns |= {name: [f"v{n}" for n in rng.zipf(1.2, ROWS)] for name in CATEGORICAL}
    seen = (rng.zipf(1.2, length) for length in rng.integers(1, 40, ROWS))
    return pd.DataFrame(columns | {"seen": ["|".join(f"v{n}" for n in row) for row in seen]})


def reader(source, label="click"):
    columns = {"numeric": NUMERIC, "categorical": CATEGORICAL, "lists": "seen"}
    return Tabular(source, label, **columns, share_ids=HISTORIES)


def pandas_batches(path):
    frame = pd.read_csv(path) if path.suffix == ".csv" else pd.read_parquet(path)
    rows = frame[CATEGORICAL[0]].str.cat(frame[SLOTS[1:]], "|").str.split("|")
    ids = (pd.util.hash_array(rows.explode().to_numpy()) >> np.uint64(1)).astype(np.int64)
    lengths = np.ones((len(frame), len(SLOTS)), np.int64)
    lengths[:, -1] = rows.str.len() - len(CATEGORICAL)
    columns = np.log1p(frame[NUMERIC].to_numpy(np.float32)), lengths, frame["click"].to_numpy()
    parts = np.split(ids, lengths.sum(1).cumsum()[BATCH - 1 :: BATCH])
    for (dense, counts, label), part in zip(plain.slices(columns, BATCH), parts, strict=False):
        yield {"dense": dense, "ids": Ragged(part, counts), "label": label}


def calls(name, build, data, batches):
    ours, theirs = Trainer(build()), build()
    theirs.embedding = plain.HashedEmbedding(theirs.embedding)
    optimizers = plain.adam(theirs.parameters())

    def output(batch):
        return theirs(batch["dense"], batch["ids"])

    def loss(batch):
        return theirs.loss(output(batch), batch["label"])

    yield (
        f"fit, {name}",
        lambda: ours.fit(data(), batch_size=BATCH),
        lambda: plain.fit(theirs, loss, batches(), optimizers),
    )
    yield (
        f"predict, {name}",
        lambda: ours.predict(data(), BATCH),
        lambda: list(plain.predict(theirs, output, batches())),
    )


def cases(folder):
    frame, paths = log(), {"CSV": folder / "log.csv", "Parquet": folder / "log.parquet"}
    frame.to_csv(paths["CSV"], index=False)
    frame.to_parquet(paths["Parquet"])
    for kind, path in paths.items():
        name = f"Tabular from {kind}"
        yield from calls(name, MODELS["DeepFM"], lambda: reader(path), lambda: pandas_batches(path))
    for name, build in MODELS.items():  # both sides on our reader
        data = reader(paths["Parquet"], ["click", "buy"] if name == "MMoE" else "click")
        yield from calls(
            name, build, lambda: data, lambda: (b.data for b in data.batches(Plan(BATCH)))
        )

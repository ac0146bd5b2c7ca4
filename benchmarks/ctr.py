"""A CTR network from Criteo text: 26 slots of 16 floats, three layers of 400, Adam."""

import math
from itertools import islice, pairwise

import numpy as np

from benchmarks import floors, harness, peers

ROWS, HELD_OUT, BATCH, BUCKETS = 200_000, 20_000, 1024, 1_000_001
SIZES = [26 * 16 + 13, 400, 400, 400]


def click_logs(options, rows=ROWS):
    from examples.ctr import write_click_log

    paths = {
        "train": options.scratch / f"clicks-{rows}.txt",
        "val": options.scratch / "held-out.txt",
    }
    for seed, (path, count) in enumerate(zip(paths.values(), (rows, HELD_OUT), strict=True)):
        if not path.exists():
            write_click_log(path, count, seed)
    return {name: str(path) for name, path in paths.items()}


def with_fleettrain(train, val, device, precision="float32"):
    import numba  # noqa: F401 (imports are not timed)
    import paddle

    from fleettrain import Trainer, data, models
    from fleettrain.callbacks import AMP

    paddle.seed(0)
    callbacks = [] if precision == "float32" else [AMP(dtype=precision)]

    def fit():  # the first use of a model or a reader compiles or loads its kernels
        trainer = Trainer(models.MultiSlotCTR(), callbacks=callbacks, device=device)
        trainer.fit(data.Criteo(train), batch_size=BATCH)
        return trainer

    seconds, trainer = peers.timed(fit)
    return {"seconds": seconds, "auc": trainer.evaluate(data.Criteo(val), BATCH)["auc"]}


def per_line_batches(path):
    """The reader that PaddleRec's models come with: split, convert and hash each line."""
    from xxhash import xxh32_intdigest

    with open(path, "rb") as lines:
        while rows := [line.rstrip(b"\n").split(b"\t") for line in islice(lines, BATCH)]:
            dense = [[math.log1p(max(int(v or 0), 0)) for v in row[1:14]] for row in rows]
            ids = [[xxh32_intdigest(v, n) % BUCKETS for n, v in enumerate(r[14:])] for r in rows]
            yield np.float32(dense), np.array(ids), np.float32([[int(row[0])] for row in rows])


def arrow_batches(path, batch_size=BATCH):
    """A vectorised reader, as a user who cares for speed writes it."""
    import pandas as pd
    import pyarrow as pa
    from pyarrow import csv

    names = [str(column) for column in range(40)]
    types = dict.fromkeys(names[:14], pa.float32())
    types |= dict.fromkeys(names[14:], pa.dictionary(pa.int32(), pa.string()))
    options = (
        csv.ReadOptions(column_names=names, block_size=1 << 24),
        csv.ParseOptions(delimiter="\t"),
    )
    for block in csv.open_csv(path, *options, csv.ConvertOptions(column_types=types)):
        numbers = np.stack([column.fill_null(0).to_numpy() for column in block.columns[:14]], 1)
        ids = np.empty((len(block), 26), np.int64)
        for slot, column in enumerate(block.columns[14:]):
            hashes = pd.util.hash_array(column.dictionary.to_numpy(False), categorize=False)
            ids[:, slot] = ((hashes + slot) % BUCKETS)[column.indices.to_numpy()]
        dense = np.log1p(numbers[:, 1:].clip(0))
        for start in range(0, len(block), batch_size):
            rows = slice(start, start + batch_size)
            yield dense[rows], ids[rows], numbers[rows, :1]


def held_out_auc(batches, score):
    from sklearn.metrics import roc_auc_score

    pairs = [(label, score(dense, ids)) for dense, ids, label in batches]
    return roc_auc_score(*map(np.concatenate, zip(*pairs, strict=True)))


def with_paddle_loop(train, val, device, vectorised):
    """With `vectorised`, PyTorch's reader and its one look-up. Otherwise as PaddleRec writes it."""
    import paddle
    import pandas  # noqa: F401 (imports are not timed)
    import pyarrow.csv  # noqa: F401
    from paddle import nn

    from benchmarks.mlp import paddle_mlp

    deep = paddle_mlp(device, [*SIZES, 1])
    table = nn.Embedding(BUCKETS, 16, sparse=True, weight_attr=nn.initializer.Uniform(-0.01, 0.01))
    optimizers = [
        paddle.optimizer.Adam(parameters=table.parameters(), lazy_mode=True),
        paddle.optimizer.Adam(parameters=deep.parameters(), use_multi_tensor=vectorised),
    ]
    batches = arrow_batches if vectorised else per_line_batches

    def logit(dense, ids):
        if vectorised:
            slots = [table(paddle.to_tensor(ids)).flatten(1)]
        else:
            slots = [table(paddle.to_tensor(np.ascontiguousarray(slot))) for slot in ids.T]
        return deep(paddle.concat([*slots, paddle.to_tensor(dense)], 1))

    def fit():
        for dense, ids, label in batches(train):
            target = paddle.to_tensor(label)
            nn.functional.binary_cross_entropy_with_logits(logit(dense, ids), target).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.clear_grad(set_to_zero=False)

    seconds, _ = peers.timed(fit)
    auc = held_out_auc(batches(val), lambda *row: logit(*row).numpy())
    return {"seconds": seconds, "auc": auc}


def with_pytorch(train, val, device, precision):
    import pandas  # noqa: F401 (imports are not timed)
    import pyarrow.csv  # noqa: F401
    import torch
    from torch import nn

    torch.manual_seed(0)
    torch.set_default_device(place := "cuda" if device == "gpu" else "cpu")
    table = nn.Embedding(BUCKETS, 16, sparse=True)
    nn.init.uniform_(table.weight, -0.01, 0.01)
    hidden = [x for pair in pairwise(SIZES) for x in (nn.Linear(*pair), nn.ReLU())]
    deep = nn.Sequential(*hidden, nn.Linear(SIZES[-1], 1))
    optimizers = [
        torch.optim.SparseAdam(table.parameters()),
        torch.optim.Adam(deep.parameters(), fused=True),
    ]

    def logit(dense, ids):
        features = torch.cat([table(torch.as_tensor(ids)).flatten(1), torch.as_tensor(dense)], 1)
        with torch.autocast(place, torch.bfloat16, enabled=precision == "bfloat16"):
            return deep(features).float()

    def fit():
        for dense, ids, label in arrow_batches(train):
            target = torch.as_tensor(label)
            nn.functional.binary_cross_entropy_with_logits(logit(dense, ids), target).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()

    seconds, _ = peers.timed(fit)
    auc = held_out_auc(arrow_batches(val), lambda *row: logit(*row).numpy(force=True))
    return {"seconds": seconds, "auc": auc}


def comparisons(options):
    same = peers.threads()
    for precision in peers.PRECISIONS:
        if not harness.wanted(options, title := f"CTR network from text, {precision}"):
            continue
        files = {**click_logs(options), "device": options.device}
        job = {**files, "precision": precision}
        ours = harness.Side("fleettrain", with_fleettrain, job, same)
        sides = [ours, peers.cold(ours), harness.Side("PyTorch", with_pytorch, job, same, target=3)]
        if precision == "float32":  # Paddle's CPU kernels have no other
            good, usual = {**files, "vectorised": True}, {**files, "vectorised": False}
            sides += peers.paddle_sides(
                "the same loop in Paddle", with_paddle_loop, good, None, None
            )
            sides += peers.paddle_sides(
                "PaddleRec's way", with_paddle_loop, usual, 3, None, extra=True
            )
            sides.append(floors.side([*SIZES, 1], BATCH, ROWS // BATCH, options.device, True))
        yield harness.Comparison(title, sides, same={"auc": 0.01})


if __name__ == "__main__":
    harness.main(comparisons)

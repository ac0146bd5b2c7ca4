"""Small click tables, and each CTR model for them."""

import numpy as np

from fleettrain.data import Tabular
from fleettrain.models import DCN, DIN, DeepFM, MMoE, TwoTower

PAIRS = {"seen": "item"}
KINDS = ["DeepFM", "DCN", "DIN", "MMoE", "TwoTower"]


def rows(count, seed=0):
    """A click is likely for the user's kind of item, and for one that is in the history."""
    rng = np.random.default_rng(seed)
    user, item = rng.integers(6, size=(2, count))
    seen = [rng.integers(6, size=n).tolist() for n in rng.integers(4, size=count)]
    again = np.array([i in own for i, own in zip(item, seen, strict=True)])
    price = rng.lognormal(size=count)
    return {
        "user": [f"u{u}" for u in user],
        "item": item,
        "seen": seen,
        "shop": [[f"s{s}"] for s in rng.integers(3, size=count)],
        "price": price,
        "age": rng.integers(18, 70, size=count),
        "click": (rng.logistic(size=count) < 6 * (user % 2 == item % 2) - 3).astype(int),
        "buy": (rng.logistic(size=count) < 4 * (1 - price)).astype(int),
        "again": again.astype(int),
        "minutes": np.log1p(price) * 3,
        "weight": rng.integers(1, 4, size=count).astype(float),
    }


def table(kind, source, more=False, **options):
    """With `more`, it has one more slot and one more numeric column."""
    return Tabular(
        source,
        **{"label": ["click", "buy"] if kind == "MMoE" else "click", **options},
        numeric=["price", "age"][: 1 + more],
        categorical=["user", "item"],
        lists=["seen", "shop"][: 1 + more],
        share_ids=PAIRS,
    )


def model(kind, data, **options):
    options = {"embedding_dim": 4, "hidden": (16,), "init_scale": 0.3, **options}
    if kind == "DIN":
        return DIN(data.slots, data.num_dense, PAIRS, **options)
    if kind == "TwoTower":
        numeric = ["price", "age"][: data.num_dense]
        return TwoTower(data.slots, numeric, user=["user", "seen", *numeric[1:]], **options)
    if kind == "MMoE":
        options = {"tasks": ["click", "buy"], "experts": 2, "tower": (8,), **options}
    return {"DeepFM": DeepFM, "DCN": DCN, "MMoE": MMoE}[kind](
        data.num_slots, data.num_dense, **options
    )

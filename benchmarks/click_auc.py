"""AUC over five epochs on small real click logs, against logistic regression.

python -m benchmarks.click_auc --criteo TRAIN VAL... --avazu TRAIN VAL...

Criteo's files are in its raw format. Avazu's are Kaggle's CSV, and only TRAIN needs the header.
"""

import argparse

import numpy as np
import paddle
import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import OneHotEncoder

from fleettrain import Trainer, models
from fleettrain.data import Criteo, Tabular

SETTINGS = {
    "defaults": ({}, 0.001),
    "small": ({"hidden": (64,), "embedding_dim": 8, "dropout": 0.5, "min_count": 10}, 0.002),
}


def read_avazu(train, *val):
    """The training and validation readers, and the AUC of logistic regression."""
    first = pd.read_csv(train, dtype=str)
    frames = first, pd.concat(pd.read_csv(path, dtype=str, names=first.columns) for path in val)
    slots = list(first.columns[2:])
    encoder = OneHotEncoder(handle_unknown="ignore").fit(first[slots])
    (x, y), (val_x, val_y) = ((encoder.transform(f[slots]), f.click.astype(int)) for f in frames)
    fits = (LogisticRegression(C=c, max_iter=500).fit(x, y) for c in (0.03, 0.1, 0.3, 1))
    best = max(roc_auc_score(val_y, fit.decision_function(val_x)) for fit in fits)
    return *(Tabular(frame, "click", categorical=slots) for frame in frames), best


def curve(kind, sizes, options, rate, train, val, seed):
    paddle.seed(seed)
    model = getattr(models, kind)(*sizes, **options)
    optimizer = paddle.optimizer.Adam(rate, parameters=model.parameters())
    trainer = Trainer(model, optimizer, seed=seed, progress=False)
    return [entry["val_auc"] for entry in trainer.fit(train, val, epochs=5, batch_size=256)]


def report(name, curves):
    curves = np.array(curves)
    best, fall = curves.max(1), (np.maximum.accumulate(curves, 1) - curves).max()
    epochs = " ".join(f"{auc:.3f}" for auc in curves.mean(0))
    print(f"{name}: {epochs}; best epoch {best.mean():.3f}; largest fall {fall:.3f}", flush=True)


def main():
    flags = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    flags.add_argument("--criteo", nargs="+", metavar="FILE")
    flags.add_argument("--avazu", nargs="+", metavar="FILE")
    flags.add_argument("--models", nargs="+", default=["DeepFM"])
    flags.add_argument("--settings", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    flags.add_argument("--seeds", type=int, default=5)
    options, sets = flags.parse_args(), {}
    if options.criteo:
        sets["Criteo"] = (26, 13), Criteo(options.criteo[0]), Criteo(options.criteo[1:])
    if options.avazu:
        train, val, baseline = read_avazu(*options.avazu)
        sets["Avazu"] = (train.num_slots, 0), train, val
        print(f"Avazu, logistic regression with the best of four penalties: {baseline:.3f}")
    for name, (sizes, *data) in sets.items():
        for kind in options.models:
            for setting in options.settings:
                seeds = range(options.seeds)
                curves = [curve(kind, sizes, *SETTINGS[setting], *data, seed) for seed in seeds]
                report(f"{name}, {kind}, {setting}", curves)


if __name__ == "__main__":
    main()

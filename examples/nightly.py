"""Ten nights of a click model on parameter servers, one of which is killed, and its serving.

python examples/nightly.py
python examples/nightly.py --days 3 --workers 2 --folder runs/nights

Each night is a job of its own, with another number of servers. The logs are generated.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
from pyarrow import parquet

COLUMNS = {"numeric": ["price"], "categorical": ["user", "item"], "lists": ["tags"]}
BATCH = 200


def read_day(folder, day):
    from fleettrain.data import Tabular

    return Tabular(f"{folder}/logs/{day}/*.parquet", label="click", **COLUMNS)


def make_trainer(folder, today, *callbacks):
    import paddle

    from fleettrain import Trainer
    from fleettrain.callbacks import Checkpoint
    from fleettrain.models import DeepFM

    paddle.seed(0)
    checkpoint = Checkpoint(f"{folder}/run", every_steps=10, new_data="continue")
    model = DeepFM(today.num_slots, today.num_dense, hidden=[32])
    return Trainer(model, callbacks=[checkpoint, *callbacks])


def train(folder, day, kill_at):
    """What runs each night: a full export the first time, and then increments."""
    from fleettrain.data import Tabular

    today = read_day(folder, day)
    trainer = make_trainer(folder, today, *([server_killer(kill_at)] if kill_at else []))
    trainer.fit(today, global_batch_size=BATCH)
    yesterday = f"{folder}/exports/day-{day - 1}" if day > 1 else None
    trainer.export(f"{folder}/exports/day-{day}", since=yesterday)

    expected = trainer.predict(Tabular(f"{folder}/requests.jsonl", **COLUMNS))
    if trainer.is_main:
        np.save(f"{folder}/expected-{day}.npy", expected)


def serve(folder, days):
    """What runs where the model is served. It has neither the model's code nor a Trainer."""
    from fleettrain.serving import Export, apply_increments

    rows = [json.loads(line) for line in Path(folder, "requests.jsonl").read_text().splitlines()]
    live = f"{folder}/exports/day-1"
    for day in range(1, days + 1):
        if day > 1:
            apply_increments(live, f"{folder}/exports/day-{day}", to=f"{folder}/live/ctr")
            live = f"{folder}/live/ctr"
        gap = np.abs(Export(live).predict(rows) - np.load(f"{folder}/expected-{day}.npy")).max()
        size = sum(file.stat().st_size for file in Path(folder, "exports").glob(f"day-{day}.*"))
        print(f"day {day}: {size:,} bytes; {len(rows)} scores are within {gap:.0e} of predict")
        if not gap < 1e-5:
            sys.exit("the export does not score as the trained model does")


def server_killer(step):
    """A callback that kills one of this job's servers after `step`, on the first attempt."""
    from fleettrain import Callback

    class KillServer(Callback):
        def on_step_end(self, state):
            if state.is_main and state.step == step and os.environ["FLEETTRAIN_RESTARTS"] == "0":
                job = psutil.Process().parent().children()  # what the launcher started
                server = next(p for p in job if p.environ().get("TRAINING_ROLE") == "PSERVER")
                print(f"killing a server after step {step}", flush=True)
                server.kill()

    return KillServer()


def generate(rows, day):
    """Clicks that depend on the item, the price and the tags. New users come each day."""
    truth, rng = np.random.default_rng(0), np.random.default_rng([1, day])
    appeal, tag_effects = truth.normal(size=300), truth.normal(0, 0.5, 20)
    item, price = rng.integers(300, size=rows), rng.lognormal(2, 1, rows).round(2)
    tags = [rng.choice(20, count, replace=False) for count in rng.integers(4, size=rows)]
    logit = appeal[item] - 0.5 * np.log1p(price) + [tag_effects[own].sum() for own in tags]
    return pa.table(
        {
            "click": (rng.logistic(size=rows) < logit).astype(np.int8),
            "price": pa.array(price, mask=rng.random(rows) < 0.05),
            "user": [f"user-{n}" for n in rng.integers(1000 * (day + 1), size=rows)],
            "item": item,
            "tags": [[f"tag-{n}" for n in own] for own in tags],
        }
    )


def simulate(folder, days, rows, workers):
    """Stand in for the scheduler."""
    folder.mkdir(parents=True, exist_ok=True)
    requests = generate(200, 0).drop_columns("click").to_pylist()
    (folder / "requests.jsonl").write_text("".join(json.dumps(row) + "\n" for row in requests))
    script, steps = [__file__, "--folder", str(folder)], -(-rows // BATCH)
    for day in range(1, days + 1):
        (logs := folder / "logs" / str(day)).mkdir(parents=True, exist_ok=True)
        parquet.write_table(generate(rows, day), logs / "0.parquet")
        servers = (2, 1, 3)[(day - 1) % 3]
        kill_at = day * steps - steps // 3 if day == days // 2 + 1 else 0
        print(f"day {day}, with --server_num {servers}", flush=True)
        launch = f"launch --server_num {servers} --trainer_num {workers} --max_restarts 1".split()
        job = [*launch, *script, "--train", str(day), "--kill_at", str(kill_at)]
        subprocess.run([sys.executable, "-m", "fleettrain", *job], check=True)
    subprocess.run([sys.executable, *script, "--serve", "--days", str(days)], check=True)


def main():
    flags = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    flags.add_argument("--days", type=int, default=10)
    flags.add_argument("--rows", type=int, default=10_000, help="how many a day")
    flags.add_argument("--workers", type=int, default=1)
    flags.add_argument("--folder", type=Path, help="a new one; left out, a temporary one")
    flags.add_argument("--train", type=int, metavar="DAY", help="be the job of that day")
    flags.add_argument("--kill_at", type=int, help=argparse.SUPPRESS)
    flags.add_argument("--serve", action="store_true", help="be the serving process")
    options = flags.parse_args()
    if options.train:
        train(options.folder, options.train, options.kill_at)
    elif options.serve:
        serve(options.folder, options.days)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            simulate(options.folder or Path(scratch), options.days, options.rows, options.workers)


if __name__ == "__main__":
    main()

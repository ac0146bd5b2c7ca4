"""A table with Avazu's columns, from CSV and Parquet: one shuffled epoch on one thread.

`Tabular` checks, hashes, shuffles and batches the rows, and its time includes opening the file.
pandas reads and hashes them, and pyarrow only decodes them. The times are CPU seconds.
"""

import time

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from benchmarks import harness
from benchmarks.harness import Comparison, Side
from fleettrain import data

ROWS = {"CSV": 500_000, "Parquet": 1_000_000}
BATCH = 1024
# How many values each column draws from, about as in Avazu's 40 million rows.
TOKENS = {"site_id": 4700, "site_domain": 7700, "site_category": 26, "app_id": 8500}
TOKENS |= {"app_domain": 560, "app_category": 36, "device_id": 2_700_000}
TOKENS |= {"device_ip": 6_700_000, "device_model": 8200}
NUMBERS = {"hour": (14102100, 240), "C1": (1001, 7), "banner_pos": (0, 7), "device_type": (0, 5)}
NUMBERS |= {"device_conn_type": (0, 4), "C14": (15000, 2600), "C15": (300, 8), "C16": (50, 9)}
NUMBERS |= {"C17": (1700, 430), "C18": (0, 4), "C19": (33, 68), "C20": (100000, 170)}
NUMBERS |= {"C21": (13, 60)}
SLOTS = [*NUMBERS, *TOKENS]


def generate(rows):
    rng = np.random.default_rng(0)

    def draw(count):  # a few values are common, and most are rare
        return (count ** rng.random(rows)).astype(np.int64) - 1

    columns = {"id": rng.integers(2**64, size=rows, dtype=np.uint64)}
    columns["click"] = (rng.random(rows) < 0.17).astype(np.int64)
    columns |= {name: first + draw(count) for name, (first, count) in NUMBERS.items()}
    for name, count in TOKENS.items():
        tokens = ((draw(count) + 1) * 2654435761).astype(np.uint32).tobytes().hex().encode()
        columns[name] = pa.array(np.frombuffer(tokens, "S8")).cast(pa.string())
    return pa.table(columns)


def timed(epoch, small, path):
    epoch(small)  # imports, and numba's cache
    started = time.process_time()
    rows, clicks = epoch(path)
    seconds = time.process_time() - started
    return {"seconds": seconds, "k_rows_per_second": rows / seconds / 1000, "clicks": int(clicks)}


def with_fleettrain(small, path):
    from fleettrain.data.plan import Plan

    def epoch(path):
        reader, rows, clicks = data.Tabular(path, "click", categorical=SLOTS), 0, 0
        for batch in reader.batches(Plan(BATCH, shuffle=True, training=True)):
            rows, clicks = rows + batch.rows, clicks + batch.data["label"].sum()
        return rows, clicks

    return timed(epoch, small, path)


def with_pandas(small, path, as_text):
    import pandas as pd

    def epoch(path):
        if path.endswith(".csv"):
            # Inferred types are quicker, but merge 007 with 7, and one empty cell changes all ids.
            types = dict.fromkeys(SLOTS if as_text else TOKENS, str)
            frame = pd.read_csv(path, usecols=["click", *SLOTS], dtype=types)
        else:
            frame = pd.read_parquet(path, columns=["click", *SLOTS], use_threads=False)
        hashed = [pd.util.hash_pandas_object(frame[name], index=False) for name in SLOTS]
        return len(np.stack(hashed, axis=1)), frame["click"].sum()

    return timed(epoch, small, path)


def with_pyarrow(small, path):
    def epoch(path):
        if path.endswith(".csv"):
            types = dict.fromkeys(TOKENS, pa.string())
            batches = pyarrow.csv.open_csv(
                path,
                pyarrow.csv.ReadOptions(use_threads=False),
                convert_options=pyarrow.csv.ConvertOptions(
                    column_types=types, include_columns=["click", *SLOTS]
                ),
            )
        else:
            batches = pq.ParquetFile(path).iter_batches(
                columns=["click", *SLOTS], use_threads=False
            )
        rows = clicks = 0
        for batch in batches:
            rows, clicks = rows + len(batch), clicks + batch["click"].to_numpy().sum()
        return rows, clicks

    return timed(epoch, small, path)


def comparisons(options):
    plain = pyarrow.csv.WriteOptions(quoting_style="none")
    writers = {
        "CSV": lambda table, path: pyarrow.csv.write_csv(table, path, plain),
        "Parquet": pq.write_table,
    }
    for name, write in writers.items():
        if not harness.wanted(options, title := f"Tabular from {name}"):
            continue
        table = generate(ROWS[name])
        paths = {key: str(options.scratch / f"{key}.{name.lower()}") for key in ("small", "path")}
        write(table[:1000], paths["small"])
        write(table, paths["path"])
        sides = [
            Side("fleettrain", with_fleettrain, paths),
            Side("pandas, hashing each column", with_pandas, {**paths, "as_text": True}, target=3),
            Side("pyarrow, decoding only", with_pyarrow, paths, target=0.67),
        ]
        if name == "CSV":
            as_numbers = {**paths, "as_text": False}
            sides.append(Side("pandas, with integer columns", with_pandas, as_numbers, extra=True))
        yield Comparison(title, sides, same={"clicks": 0}, run=harness.in_this_process)


if __name__ == "__main__":
    harness.main(comparisons)

import csv
import random
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest

from fleettrain.callbacks import CSV
from fleettrain.trainer.predict import columns
from tests import fuzz

ROUNDS = {"tabular": 250, "texts": 80, "image_list": 50, "pretrained": 40, "weight_file": 40}


@pytest.mark.parametrize("kind", fuzz.KINDS)
def test_a_damaged_file_is_read_or_refused_in_plain_words(kind, tmp_path):
    outcomes = {fuzz.outcome(kind, seed, tmp_path) for seed in range(ROUNDS[kind])}
    assert outcomes == {"read", "refused"}


def test_no_cell_or_header_of_a_csv_file_is_a_formula(tmp_path):
    rng, unseen, signs = random.Random(0), " \t\r\n\x01\ufeff", "=+-@\uff1d"
    letters = unseen + signs + 'A,"'
    texts = [*{"".join(rng.choices(letters, k=4)) + "A": 0 for _ in range(60)}]
    encoded = [text.encode() for text in texts]
    kinds = [texts, np.array(texts), encoded, [b"=\xff"] * len(texts), [[text] for text in texts]]
    kinds.append(list(pa.array(texts, pa.large_string())))
    table = columns.table([(texts[n], kind) for n, kind in enumerate(kinds)], len(texts), True)
    cells = [*table.column_names, *(cell for column in table for cell in column.to_pylist())]

    logger = CSV(tmp_path / "log.csv")
    logger.open(None, {})
    logger.write_results(SimpleNamespace(metrics={text: text for text in texts}))
    with logger.path.open(newline="", encoding="utf-8") as file:
        cells += [cell for row in csv.reader(file) for cell in row if cell]
    assert not [cell for cell in cells if cell.lstrip(unseen)[0] in signs or cell[0] in "\t\r"]
    assert {cell.removeprefix("'") for cell in cells} > set(texts)

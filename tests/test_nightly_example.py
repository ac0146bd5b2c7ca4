"""A job for each day, on other servers and with one killed, against a process that never stops."""

from pathlib import Path

import numpy as np

from examples import nightly
from fleettrain import storage
from fleettrain.serving import Export
from tests import jobs


def without_stopping(folder):
    folder = Path(folder)
    trainer = nightly.make_trainer(folder / "once", nightly.read_day(folder, 1))
    for day in 1, 2:
        trainer.fit(nightly.read_day(folder, day), global_batch_size=nightly.BATCH)
    trainer.export(folder / "once" / "ctr")


def test_the_nights_equal_one_process_bit_for_bit_and_are_served(tmp_path):
    options = ["--days", 2, "--rows", 1600, "--folder", tmp_path]
    ((_, output),) = jobs.run([jobs.ROOT / "examples/nightly.py", *options], timeout=280)
    assert "killing a server after step 14" in output and "(step 10, epoch 2)" in output
    assert output.count("200 scores are within") == 2

    # In a new process too, as MKL picks its kernels at a process's first product.
    jobs.call(without_stopping, 1, str(tmp_path))
    found, expected = (storage.read(folder / "run")[0] for folder in (tmp_path, tmp_path / "once"))
    for key in "model", "optimizer":
        np.testing.assert_equal(found[key], expected[key])
    # The id is a checksum of all weights and rows.
    assert (
        Export(tmp_path / "live/ctr").manifest["id"] == Export(tmp_path / "once/ctr").manifest["id"]
    )

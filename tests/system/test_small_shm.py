"""The built-in readers with the 64 MB of /dev/shm that a container gets by default."""

import os
import random
import shutil
import subprocess
import sys

import paddle
import pytest

from fleettrain import Trainer
from fleettrain.data import ImageFolder, ImageList
from tests import jobs
from tests.data.clicks import text_formats
from tests.data.images import pictures

pytestmark = pytest.mark.system

IMAGES, LINES = 128, 5000  # one batch of the images is 77 MB
MOUNTED = 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"'


class Counter(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.weight, self.rows = self.create_parameter([1]), 0

    def training_step(self, batch):
        self.rows += len(batch[0])
        return (self.weight * batch[0].mean().tanh()).sum()


def train_on_every_reader():
    assert shutil.disk_usage("/dev/shm").total == 64 << 20
    readers = {ImageFolder("images"): IMAGES, ImageList("list.txt"): IMAGES}
    readers |= {form.reader(name): LINES for name, form in text_formats.FORMATS.items()}
    for reader, rows in readers.items():
        model = Counter()
        Trainer(model, progress=False).fit(reader, epochs=2, batch_size=IMAGES)
        assert model.rows == 2 * rows


def test_a_batch_may_be_larger_than_shared_memory(tmp_path):
    paths = [pictures.save(tmp_path / f"images/{row % 2}/{row}.jpg") for row in range(IMAGES)]
    text_formats.save(tmp_path / "list.txt", [f"{path} 0" for path in paths])
    rng = random.Random(0)
    for name, form in text_formats.FORMATS.items():
        text_formats.save(tmp_path / name, [form.line(rng) for _ in range(LINES)])
    private = ["unshare", "--mount", "--propagation=private", "sh", "-c", MOUNTED, "sh"]
    subprocess.run(
        [*private, sys.executable, *jobs.command(train_on_every_reader)],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(jobs.ROOT)},
        timeout=180,
        check=True,
    )

"""The device `sim`: not the CPU to Paddle, so casts, loss scaling and copies really happen.

Few operations have a 16-bit kernel on it: put the others, such as "matmul_v2", on AMP's black list.
"""

import functools
import hashlib
import os
import subprocess
import tempfile
import unittest
from pathlib import Path

import paddle

from fleettrain.compat.upload import QueuedUploader

SOURCE = Path(__file__).with_name("device.cc")
NO_VIEWS = {"FLAGS_use_stride_kernel": "0"}  # for models that transpose: it cannot copy a view


def variables(cards=1):
    """The environment in which a process finds the device. Builds the plug-in on first use."""
    if paddle.is_compiled_with_cuda():
        raise unittest.SkipTest("Paddle's GPU wheel loads no device plug-ins")
    key = (
        f"{os.getuid()}-{paddle.__version__}-{hashlib.sha256(SOURCE.read_bytes()).hexdigest()[:12]}"
    )
    folder = Path(tempfile.gettempdir(), f"fleettrain-sim-{key}")
    folder.mkdir(mode=0o700, exist_ok=True)
    assert folder.stat().st_uid == os.getuid(), f"{folder} belongs to another user"
    library = folder / "libsim.so"
    if not library.exists():
        with tempfile.TemporaryDirectory() as scratch:  # parallel tests never see half a file
            built = Path(scratch, library.name)
            include = paddle.sysconfig.get_include()
            compiler = ["g++", "-std=c++17", "-shared", "-fPIC", "-I", include]
            subprocess.run(
                [*compiler, SOURCE, "-o", built],
                check=True,
            )
            built.replace(library)
    return {"CUSTOM_DEVICE_ROOT": str(folder), "SIM_CARDS": str(cards)}


@functools.cache
def queued_uploader(device):
    """The GPU's way of uploading, with plain memory for pinned."""
    return QueuedUploader(paddle.device._convert_to_place(device), paddle.CPUPlace())

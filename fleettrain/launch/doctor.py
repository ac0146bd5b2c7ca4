"""`fleettrain doctor`: what is installed, what would be used, and whether two processes train."""

import os
import platform
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from fleettrain.compat.cuda import card_problems, is_pypi_wheel, nccl_problems
from fleettrain.distributed.environment import detect_role
from fleettrain.errors import ConfigError
from fleettrain.utils.version import __version__

_PACKAGES = (
    "paddlepaddle",
    "paddlepaddle-gpu",
    "numpy",
    "protobuf",
    "grpcio",
    "numba",
    "paddle2onnx",
)
_CHECK_SECONDS = 180


def _installed() -> dict[str, str]:
    versions = {}
    for name in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def version_problems(versions: Mapping[str, str]) -> Iterator[str]:
    numbers = {name: tuple(map(int, re.findall(r"\d+", v)[:2])) for name, v in versions.items()}
    paddle = numbers.get("paddlepaddle-gpu") or numbers.get("paddlepaddle")
    if "paddlepaddle" in versions and "paddlepaddle-gpu" in versions:
        yield "paddlepaddle and paddlepaddle-gpu overwrite each other. Remove both, install one."
    if paddle and (0, 0) < paddle < (2, 6):  # builds from source call themselves 0.0.0
        yield "Paddle is older than 2.6. Install 2.6.2 or 3.3."
    if numbers.get("numpy", ()) >= (2, 4):
        yield "numpy 2.4 and later break Paddle's loss scaling. Run `pip install 'numpy<2.4'`."
    if paddle == (2, 6) and numbers.get("protobuf", ()) >= (7,):
        yield "protobuf 7 breaks fleet on Paddle 2.6. Run `pip install 'protobuf<7'`."
    onnx = numbers.get("paddle2onnx")
    if paddle == (2, 6) and onnx and onnx >= (2,):
        yield "paddle2onnx 2 refuses Paddle 2.6. Run `pip install 'paddle2onnx<2'`."
    if paddle and paddle >= (3,) and onnx and onnx < (2,):
        yield "paddle2onnx 1 cannot read Paddle 3's graphs. Run `pip install 'paddle2onnx>=2'`."


def _show(label: str, text: object) -> None:
    print(f"{label:<14}{text}", flush=True)


def _check_paddle() -> Iterator[str]:
    try:
        import paddle
    except Exception as error:
        yield f"Paddle cannot be imported: {error!r}"
        return
    from fleettrain.cpu import tuning

    cuda = paddle.device.is_compiled_with_cuda()
    build = f"CUDA {paddle.version.cuda()}, cuDNN {paddle.version.cudnn()}" if cuda else "CPU only"
    _show("Paddle", f"{paddle.__version__} ({build}, commit {paddle.version.commit[:8]})")
    cards = [
        paddle.device.cuda.get_device_properties(n)
        for n in range(paddle.device.cuda.device_count())
    ]
    names = [f"gpu:{n} {c.name} ({c.total_memory / 2**30:.0f} GiB)" for n, c in enumerate(cards)]
    plugins = paddle.device.get_available_custom_device() or []
    _show("devices", ", ".join([f"cpu ({os.cpu_count()} cores)", *names, *plugins]))
    if not cuda and Path("/dev/nvidiactl").exists():
        _show("", "This machine has an NVIDIA driver, but this Paddle build cannot use it.")
    if is_pypi_wheel():
        _show("", "This build needs the system's cuDNN 8 and NCCL, and a card before the H100.")
    yield from dict.fromkeys(problem for n in range(len(cards)) for problem in card_problems(n))
    yield from nccl_problems() if len(cards) > 1 else ()
    with suppress(ConfigError):  # a wrong role is reported on its own
        _show("CPU tuning", tuning.tune())


def _check_role() -> Iterator[str]:
    try:
        role = detect_role()
    except ConfigError as error:
        yield str(error)
        return
    peers = len(role.servers) if role.kind == "server" else role.world_size
    places = [f"meets at {role.master}"] * bool(role.master)
    places += [f"servers {','.join(role.servers)}"] * bool(role.servers)
    _show("role", ", ".join([f"{role.kind} {role.rank} of {peers} ({role.source})", *places]))


def _check_two_processes() -> Iterator[str]:
    script = Path(__file__).with_name("self_check.py")
    command = [sys.executable, "-m", "fleettrain", "launch", "--nproc_per_node=2", str(script)]
    with tempfile.TemporaryFile() as log:
        try:
            code = subprocess.call(command, stdout=log, stderr=log, timeout=_CHECK_SECONDS)
        except subprocess.TimeoutExpired:
            code = None
        log.seek(0)
        output = log.read().decode(errors="replace")
    _show("two processes", "failed" if code != 0 else "trained, and agree with the expected result")
    if code is None:
        yield f"The two-process check did not end in {_CHECK_SECONDS} s:\n{output}"
    elif code:
        yield f"The two-process check failed: {output.rpartition('fleettrain: ')[2]}"


def examine() -> int:
    """Print the report, and return 1 if it lists a problem."""
    versions = _installed()
    _show("fleettrain", f"{__version__} on Python {platform.python_version()} ({sys.executable})")
    _show("packages", ", ".join(f"{name} {version}" for name, version in versions.items()))
    problems = [*version_problems(versions), *_check_paddle(), *_check_role()]
    problems += _check_two_processes()
    for problem in problems:
        _show("PROBLEM", problem)
    if not problems:
        print("No problems found.")
    return 1 if problems else 0

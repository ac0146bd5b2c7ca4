"""Running an export on the CPU. Each runtime is imported only when it is needed."""

import tempfile
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from fleettrain.errors import CheckpointError, ConfigError
from fleettrain.export.files import SUFFIXES, Files

#: From the inputs by name to the outputs in order.
Runtime = Callable[[dict[str, np.ndarray]], list[np.ndarray]]


def load(files: Files, manifest: dict[str, Any]) -> Runtime:
    """Read the model, and check it against its checksums."""
    if "increment" in manifest:
        raise CheckpointError(f"{files} is an increment. Serve what apply_increments gives")
    is_onnx = files.name != files.stem
    if not find_spec("onnxruntime" if is_onnx else "paddle"):
        package = "onnxruntime" if is_onnx else "paddlepaddle"
        raise ConfigError(f"running {files} needs its runtime: pip install {package}")
    possible = [".onnx"] if is_onnx else SUFFIXES[:3]
    suffixes = [suffix for suffix in possible if files.stem + suffix in manifest["files"]]
    with tempfile.TemporaryDirectory() as scratch:
        paths = [str(files.fetch(manifest, suffix, Path(scratch))) for suffix in suffixes]
        return _onnx(*paths) if is_onnx else _paddle(*paths)


def _onnx(path: str) -> Runtime:
    import onnxruntime

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    names = [each.name for each in session.get_inputs()]  # without those that the graph never reads
    return lambda inputs: session.run(None, {name: inputs[name] for name in names})


def _paddle(graph: str, weights: str = "") -> Runtime:
    from paddle import inference

    config = inference.Config(graph, weights)
    config.disable_glog_info()
    config.disable_mkldnn()  # its fusions go wrong on int64, which ids are
    predictor = inference.create_predictor(config)

    def run(inputs: dict[str, np.ndarray]) -> list[np.ndarray]:
        for name, array in inputs.items():
            predictor.get_input_handle(name).copy_from_cpu(array)
        predictor.run()
        handles = map(predictor.get_output_handle, predictor.get_output_names())
        return [handle.copy_to_cpu() for handle in handles]

    return run

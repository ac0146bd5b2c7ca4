"""Runs exported models without fleettrain: for each <name>.npz of inputs, it writes <name>.out."""

import sys
from pathlib import Path

import numpy as np
import yaml
from paddle import inference

for path in Path(sys.argv[1]).glob("*.npz"):
    prefix = path.name.split(".")[0]
    manifest = yaml.safe_load(path.with_name(f"{prefix}.export.yaml").read_text())
    predictor = inference.create_predictor(
        inference.Config(*(str(path.with_name(name)) for name in manifest["files"][:2]))
    )
    assert predictor.get_input_names() == [entry["name"] for entry in manifest["inputs"]]
    for name, value in np.load(path).items():
        predictor.get_input_handle(name).copy_from_cpu(value)
    predictor.run()
    outputs = [predictor.get_output_handle(n).copy_to_cpu() for n in predictor.get_output_names()]
    names = [entry["name"] for entry in manifest["outputs"]]
    with path.with_suffix(".out").open("wb") as file:
        np.savez(file, **dict(zip(names, outputs, strict=True)))
assert "fleettrain" not in sys.modules

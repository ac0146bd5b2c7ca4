"""The prediction loop."""

from itertools import zip_longest
from typing import Any

import numpy as np
import paddle

from fleettrain.compat.tensors import to_numpy
from fleettrain.core import seeding
from fleettrain.errors import DataError
from fleettrain.trainer.feed import Feeder
from fleettrain.trainer.run import Run
from fleettrain.utils.tree import map_leaves


def predict(run: Run, feeder: Feeder) -> Any:
    outputs: list[Any] = []
    with run.trained_weights(), feeder.feed(run, training=False) as feed:
        seeding.seed_all(seeding.EVALUATION, run.seed, run.state.rank)
        batches = feed.take(1)
        while batches:
            output = None
            if batches[0].rows:
                inputs = run.objective.inputs(batches[0].data, feeder.reader.labelled)
                with run.hooks.around("around_forward"):
                    output = run.objective.infer(inputs)
            batches = feed.take(1)  # while the device works
            outputs.append(map_leaves(_on_host, output))
        ranks = run.state.group.gather(outputs)
    in_order = [part for parts in zip_longest(*ranks) for part in parts if part is not None]
    if not in_order:
        raise DataError("the data to predict gave no rows")
    return map_leaves(_join, *in_order)


def _on_host(value: Any) -> Any:
    return to_numpy(value) if isinstance(value, paddle.Tensor) else value


def _join(*parts: Any) -> Any:
    if not isinstance(parts[0], np.ndarray) or parts[0].ndim == 0:
        return None if parts[0] is None else np.array(parts)  # one value per batch
    if len({part.shape[1:] for part in parts}) > 1:  # batches padded to different lengths
        return [row for part in parts for row in part]
    return np.concatenate(parts)

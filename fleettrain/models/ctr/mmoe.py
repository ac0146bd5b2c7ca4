"""Several tasks from one table."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn

from fleettrain.errors import ConfigError, DataError, check_counts
from fleettrain.models.ctr.features import (
    check_shapes,
    click_loss,
    joined,
    mlp,
    name_list,
    place_of,
    widened,
)
from fleettrain.models.embedding import SparseEmbedding


class MMoE(nn.Layer):
    """A mixture of experts with a gate and a tower for each task (Ma et al., 2018).

    It gives a dict with `[rows, 1]` for each task. The loss is the weighted sum of the tasks' own,
    and the metrics are named as in "click_auc" and "minutes_rmse".

    Args:
        num_slots, num_dense, embedding_dim, dropout, table: as for `MultiSlotCTR`.
        tasks: the labels' names, or a dict of each one's weight in the loss.
        regression: those of them that are numbers. The others are yes or no, and give a logit.
        experts: how many networks the tasks share.
        hidden, tower: the widths of each expert's layers, and of each task's own.

    Example:
        >>> data = Tabular("log.csv", label=["click", "buy"], categorical=["user", "item"])
        >>> Trainer(MMoE(data.num_slots, data.num_dense, tasks=["click", "buy"])).fit(data)
    """

    def __init__(
        self,
        num_slots: int,
        num_dense: int,
        tasks: Sequence[str] | Mapping[str, float],
        *,
        regression: Sequence[str] = (),
        experts: int = 4,
        embedding_dim: int = 16,
        hidden: Sequence[int] = (256, 128),
        tower: Sequence[int] = (64,),
        dropout: float = 0.0,
        **table: Any,
    ) -> None:
        super().__init__()
        check_counts(experts=experts)
        names, self.regression = name_list("tasks", tasks), name_list("regression", regression)
        self.tasks = dict(tasks) if isinstance(tasks, Mapping) else dict.fromkeys(names, 1.0)
        if not self.tasks or not all(isinstance(w, int | float) for w in self.tasks.values()):
            raise ConfigError(f"tasks takes the labels' names, or a weight for each, not {tasks!r}")
        if not hidden:
            raise ConfigError("an expert needs a layer: give hidden= at least one width")
        for name in self.regression:
            place_of("regression", name, names)
        self.metrics = {task: ["rmse" if task in self.regression else "auc"] for task in names}
        self.num_slots, self.num_dense, self.embedding_dim = num_slots, num_dense, embedding_dim
        self.embedding = SparseEmbedding(embedding_dim, **{"per_slot": True, **table})
        width = num_slots * embedding_dim + num_dense
        self.experts = nn.LayerList([mlp([width, *hidden], dropout) for _ in range(experts)])
        # By name, so that saved weights meet their tasks in whatever order those are given.
        self.gates = nn.LayerDict({task: nn.Linear(width, experts) for task in names})
        self.towers = nn.LayerDict({task: mlp([hidden[-1], *tower], dropout, 1) for task in names})

    def forward(self, dense: Tensor, ids: Any) -> dict[str, Tensor]:
        rows = self.embedding(ids)
        check_shapes(self, dense.shape, rows.shape[:-1])
        features = joined(rows, dense)
        opinions = paddle.stack([expert(features) for expert in self.experts], 1)
        outputs = {}
        for task in list(self.tasks):
            shares = nn.functional.softmax(self.gates[task](features))
            outputs[task] = self.towers[task]((shares.unsqueeze(2) * opinions).sum(1))
        return outputs

    def loss(self, outputs: dict[str, Tensor], label: Any) -> Tensor:
        """Binary cross-entropy, or squared error for a task in `regression`."""
        labels = label if isinstance(label, Mapping) else {next(iter(self.tasks)): label}
        if not self.tasks.keys() <= labels.keys():
            raise DataError(f"MMoE needs a label for each task: pass label={list(self.tasks)}")
        terms = []
        for task, weight in self.tasks.items():
            own = _squared_error if task in self.regression else click_loss
            terms.append(weight * own(outputs[task], labels[task]))
        return sum(terms[1:], terms[0])

    def grow(self, name: str, saved: np.ndarray, num_slots: int, num_dense: int) -> np.ndarray:
        """The weight `name` of a model with fewer slots or dense features, in this one's layout."""
        dim, first = self.embedding_dim, name.startswith("experts.") and name.endswith(".0.weight")
        blocks = [(num_slots * dim, self.num_slots * dim), (num_dense, self.num_dense)]
        is_gate = name.startswith("gates.") and saved.ndim == 2
        return widened(saved, blocks) if first or is_gate else saved


def _squared_error(output: Tensor, label: Tensor) -> Tensor:
    return nn.functional.mse_loss(output, label.astype(output.dtype).reshape([-1, 1]))

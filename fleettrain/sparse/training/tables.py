"""All the tables of a model, through a run."""

import math
import weakref
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import paddle
from paddle import nn
from paddle.optimizer import Optimizer

from fleettrain.compat.optimizers.settings import parameter_groups
from fleettrain.compat.reading import number
from fleettrain.compat.tensors import assign
from fleettrain.distributed.group import Group
from fleettrain.errors import ConfigError
from fleettrain.sparse.table.protocol import SharedRowStore, Spec
from fleettrain.sparse.table.table import Table, fill
from fleettrain.sparse.training.adapter import EmbeddingAdapter
from fleettrain.sparse.training.cache import Cache
from fleettrain.sparse.training.clipping import clip_and_apply
from fleettrain.sparse.training.detect import TableLayer, sparse_layers
from fleettrain.sparse.training.learner import Learner, squared_norms
from fleettrain.sparse.training.lookup import to_device
from fleettrain.sparse.training.prefetch import Prefetcher
from fleettrain.utils.patching import patched

OpenRemote = Callable[[Spec], SharedRowStore]
_LEARNERS: "weakref.WeakKeyDictionary[nn.Layer, Learner]" = weakref.WeakKeyDictionary()


def _learner(model: nn.Layer, name: str, layer: nn.Layer) -> Learner:
    if isinstance(layer, TableLayer):
        return _LEARNERS.setdefault(layer, Learner(layer.lookup, layer.handle, None))
    if layer not in _LEARNERS or _LEARNERS[layer].handle is not layer.weight:
        adapter = EmbeddingAdapter(layer, name)
        for other in model.sublayers(include_self=True):
            own = other.parameters(include_sublayers=False)
            if other is not layer and any(parameter is layer.weight for parameter in own):
                adapter.refuse(f"shares its weight with a {type(other).__name__}")
        _LEARNERS[layer] = Learner(adapter.lookup, layer.weight, adapter)
    return _LEARNERS[layer]


class Tables:
    """Every worker calls every method. Where they share tables, the main worker makes the changes.

    `open_remote` makes a table on the servers. Without it the tables stay in this process.
    """

    def __init__(
        self, model: nn.Layer, seed: int, group: Group, open_remote: OpenRemote | None
    ) -> None:
        self.model, self._seed, self.group, self._open_remote = model, seed, group, open_remote
        self.layers: dict[str, nn.Layer] = {}
        self.learners: dict[str, Learner] = {}
        self.in_fit = False
        self._norms: dict[Learner, tuple[paddle.Tensor, float]] = {}
        self._prefetcher = Prefetcher([])
        self.refresh()

    def refresh(self) -> None:
        """Outside `fit`: take up the table layers that the model has now."""
        self._prefetcher.end()
        if self.in_fit:
            return
        layers = sparse_layers(self.model)
        learners = {name: _learner(self.model, name, layer) for name, layer in layers.items()}
        new = {name: each for name, each in learners.items() if self.learners.get(name) is not each}
        if self._open_remote and learners != self.learners:
            self._prefetcher = Prefetcher([learner.lookup for learner in learners.values()])
        self.layers, self.learners = layers, learners
        for name, learner in new.items():
            table = learner.lookup.table
            own_seed = zlib.crc32(name.encode()) + (self._seed % 2**31 << 32)
            table.configure(table.spec._replace(name=name or "embedding", seed=own_seed))
            if self._open_remote and isinstance(table, Table):
                learner.lookup.table = remote = self._open_remote(table.spec)
                if self.group.rank == 0:
                    fill(remote, table.status(), table.chunks(), table.waiting())
        if new:
            self.group.barrier()

    @contextmanager
    def training(self, optimizers: Optimizer | Sequence[Optimizer], joint: bool) -> Iterator[None]:
        """Surrounds `fit`. Each table follows the one of `optimizers` that holds its handle.

        With `joint`, each update waits for the gradients of all workers.
        """
        self.refresh()
        main = self.group.rank == 0
        optimizers = optimizers if isinstance(optimizers, Sequence) else [optimizers]
        self._groups = [(each, group) for each in optimizers for group in parameter_groups(each)]
        with ExitStack() as stack:
            stack.callback(self._release)
            self.group.barrier()
            for name, learner in self.learners.items():
                layer, table = self.layers[name], learner.lookup.table
                if learner.adopt(*self._holder(name)) and main:
                    table.restart(len(learner.state_names), learner.initial)
                if learner.adapter:
                    learner.adapter.upload(learner.initial, send=main)
                    stack.enter_context(learner.adapter.installed(layer))
                else:
                    layer.check_filled()
                    learner.lookup.filled = True
                    assign(learner.handle, np.ones(1, np.float32))
                learner.joint = table if joint and not isinstance(table, Table) else None
                learner.begin_step()
            self.in_fit, self._checked = True, False
            self.group.barrier()
            yield

    def _holder(self, name: str) -> tuple[Optimizer | None, dict[str, Any] | None]:
        handle = self.learners[name].handle
        found = [pair for pair in self._groups if any(p is handle for p in pair[1]["params"])]
        if len(found) > 1:
            raise ConfigError(f"Two optimizers hold the table {name!r}. Leave it out of one.")
        return found[0] if found else (None, None)

    @contextmanager
    def cached(self) -> Iterator[None]:
        """Inside `training`: train copies of the servers' rows, until each `exchange`."""
        with ExitStack() as stack:
            for learner in self.learners.values():
                if not isinstance(table := learner.lookup.table, Table):
                    cache = Cache(table, learner.initial)
                    stack.enter_context(patched(learner.lookup, "cache", cache))
            yield

    def exchange(self) -> None:
        """Queue for the servers what the cached rows have learned, and forget those rows."""
        for learner in self.learners.values():
            if learner.lookup.cache:
                learner.lookup.cache.exchange()

    def dense(self, parameters: Sequence[paddle.Tensor]) -> list[paddle.Tensor]:
        """Those of `parameters` that do not stand for a table."""
        handles = {id(learner.handle) for learner in self.learners.values()}
        return [parameter for parameter in parameters if id(parameter) not in handles]

    def has_rows(self) -> bool:
        """Whether any table has a row."""
        return any(len(learner.lookup.table) for learner in self.learners.values())

    def mark_stale(self) -> None:
        """Note that other workers have changed the tables, so that `sync_weights` reads them."""
        for learner in self.learners.values():
            if learner.adapter:
                learner.adapter.stale = True

    def _release(self) -> None:
        self.in_fit = False
        self._prefetcher.end()
        for learner in self.learners.values():
            lookup = learner.lookup
            lookup.gradients, lookup.frozen, lookup.refusal = None, False, None

    def begin_step(self) -> None:
        """Call it before each step's first look-up."""
        self._norms = {}
        if not self._checked:  # only now, as a checkpoint may have brought the rows
            self._checked = True
            self._refuse_empty_tables()
        for learner in self.learners.values():
            learner.begin_step()

    def prefetch(self, batch: Any) -> None:
        """Call it before the model gets `batch`, so that all its look-ups take one request."""
        if self._open_remote and self.learners:
            self._prefetcher.begin(batch, self.model.training)

    def _refuse_empty_tables(self) -> None:
        """One that cannot learn would give only zeros. It is harmless until a step looks it up."""
        for name, learner in self.learners.items():
            if learner.adapter or learner.learning:
                continue
            if learner.handle.stop_gradient and learner.group is None:
                fault, remedy = "is frozen", "let it train"
            elif learner.group is None:
                fault, remedy = "no optimizer holds it", "give the optimizer its parameters()"
            elif self.layers[name].built_frozen:
                fault, remedy = "has trainable=False", "let it train"
            else:
                continue  # the script has frozen it, and a callback may thaw it
            if not len(learner.lookup.table):
                learner.lookup.refusal = (
                    f"The table {name!r} is empty and {fault}, so it would give only zeros. Fill "
                    f"it with trainer.load first, or {remedy}."
                )

    def check_gradients(self) -> None:
        """After the backward: refuse an `nn.Embedding` whose weight was used directly."""
        for learner in self.learners.values():
            if learner.adapter:
                learner.adapter.check_gradient()

    def gradients_are_finite(self) -> bool:
        """Whether this worker's part of every table's gradient is."""
        learners = [learner for learner in self.learners.values() if not learner.lookup.frozen]
        return all(math.isfinite(learner.own_squared_norm()) for learner in learners)

    def norms(self, factor: float) -> list[paddle.Tensor]:
        """The norm of each table's gradient times `factor`. Scaling one scales that gradient."""
        learners = [
            e for e in self.learners.values() if e not in self._norms and not e.lookup.frozen
        ]
        for learner, square in squared_norms(learners).items():
            norm = math.sqrt(square)
            self._norms[learner] = to_device(np.array([norm * factor], np.float32)), norm
        return [tensor for tensor, _ in self._norms.values()]

    def update(self, factor: float) -> None:
        """Apply the gradients times `factor`. Call it before the dense update, for the clip."""
        learners = [learner for learner in self.learners.values() if not learner.lookup.frozen]
        scales = dict.fromkeys(learners, factor)
        self._prefetcher.end()
        for learner, (tensor, norm) in self._norms.items():
            # Dividing in float32 too keeps the scale exact where a callback changed nothing.
            before = float(np.float32(norm * factor))
            scales[learner] *= number(tensor) / before if before else 1.0
        for _, group in self._groups:
            clip_and_apply(group, {e: s for e, s in scales.items() if e.group is group})
        self._norms = {}

    def discard(self) -> None:
        """End a step that is skipped, in place of `update`."""
        for learner in self.learners.values():
            if not learner.lookup.frozen:
                learner.finish(None)
        self._norms = {}

    def sync_weights(self) -> None:
        """Bring each `nn.Embedding`'s parameter up to date with its table."""
        self.refresh()
        for learner in self.learners.values():
            if learner.adapter:
                learner.adapter.sync_weights()

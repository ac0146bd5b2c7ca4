"""What scripts pass as `strategy=`: plain options, which any number of Trainers may share."""

import os
from dataclasses import KW_ONLY, dataclass
from typing import Literal

from paddle.distributed.fleet import DistributedStrategy

from fleettrain.errors import ConfigError, check_counts, suggest

_MODES = ("sync", "async", "geo")


@dataclass(frozen=True, kw_only=True)
class DataParallel:
    """Every rank holds the model, and gradients are averaged by the rows that each rank saw.

    This is the default, so name it only for its options. In one process they change nothing.
    Sparse tables are kept as by `ParameterServer()`.

    Args:
        shard_optimizer: each rank keeps the optimizer's state for its share of the parameters.
        local_sgd_steps: ranks train alone, and average their weights after this many steps.
            It goes with neither of the other options.
        sync_batch_norm: BatchNorm takes its statistics from the rows of all ranks.

    Example:
        Trainer(model, strategy=DataParallel(sync_batch_norm=True)).fit(data)
    """

    shard_optimizer: bool = False
    local_sgd_steps: int | None = None
    sync_batch_norm: bool = False

    def __post_init__(self) -> None:
        check_counts(local_sgd_steps=self.local_sgd_steps)
        if self.local_sgd_steps and (self.shard_optimizer or self.sync_batch_norm):
            other = "shard_optimizer" if self.shard_optimizer else "sync_batch_norm"
            raise ConfigError(
                f"local_sgd_steps lets ranks train apart, and {other} needs them to take "
                "every step together. Leave out one of the two."
            )


@dataclass(frozen=True)
class ParameterServer:
    """Keeps sparse tables on the job's servers or, if it has none, sharded over its workers.

    In one process without servers, every mode is plain training.

    Args:
        mode: "sync" gives the result of one process. With "async" the servers apply each worker's
            gradients as they come. With "geo" workers train alone, and exchange their changes.
        geo_steps: the steps between those exchanges.
        delay_compensation: with "async", DC-ASGD's lambda for the dense parameters.
        tls: a folder with `tls.crt`, `tls.key` and `ca.crt`. `FLEETTRAIN_TLS` is the default.

    Example:
        Trainer(model, strategy=ParameterServer("geo", geo_steps=8)).fit(clicks)
    """

    mode: Literal["sync", "async", "geo"] = "sync"
    _: KW_ONLY
    geo_steps: int = 4
    delay_compensation: float = 0.0
    tls: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        if self.mode not in _MODES:
            raise ConfigError(f"Unknown mode {self.mode!r}. {suggest(str(self.mode), _MODES)}")
        check_counts(geo_steps=self.geo_steps or 0)
        if not self.delay_compensation >= 0 or (self.delay_compensation and self.mode != "async"):
            raise ConfigError("delay_compensation must be 0 or more, and needs mode='async'")


@dataclass(frozen=True)
class Static:
    """Trains the model as a static graph or, in a job with servers, on Paddle's own server.

    The graph works in the memory of the script's model and optimizer. So all that happens between
    steps, such as callbacks, evaluation and checkpoints, is as with any other strategy.

    Args:
        fleet_strategy: fleet's options. One that would have no effect is refused before training.

    Example:
        options = paddle.distributed.fleet.DistributedStrategy()
        options.gradient_merge, options.gradient_merge_configs = True, {"k_steps": 4}
        Trainer(model, strategy=Static(options)).fit(data)
    """

    fleet_strategy: DistributedStrategy | None = None

    def __post_init__(self) -> None:
        given = self.fleet_strategy
        if given is not None and not isinstance(given, DistributedStrategy):
            raise ConfigError(f"Static takes a fleet.DistributedStrategy, not {given!r}")


#: What `Trainer(strategy=)` takes.
Strategy = DataParallel | ParameterServer | Static

"""Training against parameter servers."""

import os
from typing import Literal

from fleettrain.errors import ConfigError, check_counts, suggest
from fleettrain.strategies.data_parallel import DataParallel
from fleettrain.strategies.engine import Strategy
from fleettrain.strategies.with_tables import WithTables

_MODES = ("sync", "async", "geo")


class ParameterServer(WithTables, DataParallel):
    """Keeps sparse tables on the job's servers or, if it has none, sharded over its workers.

    This class is the synchronous mode: dense gradients are all-reduced, and a shard updates its
    rows once every worker's gradient is in. The other modes are in `strategies.asynchronous`.

    Args:
        mode: "sync" gives the result of one process. With "async" the servers apply each worker's
            gradients as they come. With "geo" workers train alone, and exchange their changes.
        geo_steps: the steps between those exchanges.
        delay_compensation: with "async", DC-ASGD's lambda for the dense parameters.
        tls: a folder with `tls.crt`, `tls.key` and `ca.crt`. `FLEETTRAIN_TLS` is the default.
    """

    def __init__(
        self,
        mode: Literal["sync", "async", "geo"] = "sync",
        *,
        geo_steps: int = 4,
        delay_compensation: float = 0.0,
        tls: str | os.PathLike[str] | None = None,
    ) -> None:
        super().__init__()
        if mode not in _MODES:
            raise ConfigError(f"Unknown mode {mode!r}. {suggest(str(mode), _MODES)}")
        check_counts(geo_steps=geo_steps or 0)
        if not delay_compensation >= 0 or (delay_compensation and mode != "async"):
            raise ConfigError("delay_compensation must be 0 or more, and needs mode='async'")
        self.mode, self.geo_steps = mode, geo_steps
        self.delay_compensation, self.tls = delay_compensation, tls

    def for_job(self, alone: bool, tables: bool) -> Strategy:
        if alone or self.mode == "sync":
            return self
        from fleettrain.strategies.asynchronous import Async, Geo

        return Async(self) if self.mode == "async" else Geo(self)

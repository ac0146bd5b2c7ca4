"""From the script's strategy, the model and the launch to an engine: the rules for what combines.

Which of fleet's own options a static graph can honour is in `static.options`.
"""

from functools import partial

import paddle

from fleettrain.errors import ConfigError
from fleettrain.sparse.training.detect import sparse_layers
from fleettrain.strategies.eager.all_reduce import AllReduce
from fleettrain.strategies.eager.exchange import Exchange
from fleettrain.strategies.eager.local_sgd import LocalSGD
from fleettrain.strategies.eager.step import EagerEngine, MakeUpdate
from fleettrain.strategies.eager.tables import Placement
from fleettrain.strategies.eager.update import Update
from fleettrain.strategies.engine import Context, Engine
from fleettrain.strategies.options import DataParallel, ParameterServer, Static, Strategy
from fleettrain.utils.log import say


def resolve(strategy: Strategy | None, context: Context) -> Engine:
    """The engine that carries out `strategy` for this model, under this launch."""
    if strategy is not None and not isinstance(strategy, Strategy):
        raise ConfigError(f"strategy= takes one from fleettrain.strategies, not {strategy!r}")
    if isinstance(strategy, Static) and (engine := _static(strategy, context)):
        return engine
    role, several = context.role, context.role.world_size > 1
    # In one plain process, the options change nothing.
    strategy = strategy if several or role.servers else None
    ranks = strategy if isinstance(strategy, DataParallel) else DataParallel()
    servers = strategy if isinstance(strategy, ParameterServer) else ParameterServer()
    _check_tables(ranks, context)
    ranks = ranks if several else DataParallel()

    placement = Placement(context, servers)
    update: MakeUpdate = Update
    if servers.mode != "sync":
        from fleettrain.strategies.eager.asynchronous import Async, Geo
        from fleettrain.strategies.eager.on_servers import ServerUpdate

        exchange: Exchange = (Async if servers.mode == "async" else Geo)(context, placement)
        if servers.mode == "async":
            update = partial(ServerUpdate, placement=placement)
    elif ranks.local_sgd_steps:
        exchange = LocalSGD(context, ranks.local_sgd_steps)
    else:
        exchange = AllReduce(context, ranks.sync_batch_norm) if several else Exchange(context)
    if ranks.shard_optimizer:
        from fleettrain.strategies.eager.sharded import ShardedUpdate

        update = ShardedUpdate
    notes = ["sharded optimizer"] * ranks.shard_optimizer
    notes += ["synchronised BatchNorm"] * ranks.sync_batch_norm
    return EagerEngine(context, exchange, update, placement, notes, partial(_check, ranks, context))


def _check_tables(ranks: DataParallel, context: Context) -> None:
    objective, tables = context.objective, bool(sparse_layers(context.state.model))
    if tables and objective.compiles:
        objective.compiles = context.state.compiled = False
        if context.state.is_main and context.role.kind == "worker":
            say("compile=True is left off: a sparse table cannot be part of a static graph")
    if ranks.local_sgd_steps and (tables or context.role.servers):
        raise ConfigError(
            "local_sgd_steps cannot average sparse tables, or use servers. "
            "ParameterServer(mode='geo') is the equivalent that can."
        )


def _check(ranks: DataParallel, context: Context) -> None:
    """Before each `fit`, which may bring another optimizer and new layers."""
    _check_tables(ranks, context)
    optimizer = context.state.optimizer
    searches = isinstance(optimizer, paddle.optimizer.LBFGS)
    if ranks.local_sgd_steps and searches:
        raise ConfigError("LBFGS needs the loss of all ranks, so leave out local_sgd_steps")
    if ranks.shard_optimizer and (searches or hasattr(optimizer, "inner_optimizer")):
        raise ConfigError(
            f"{type(optimizer).__name__} cannot be split by parameter. "
            "Leave out shard_optimizer, or use another optimizer."
        )
    if ranks.sync_batch_norm and context.objective.compiles:
        raise ConfigError("sync_batch_norm cannot be compiled, so leave out compile=True")


def _static(strategy: Static, context: Context) -> Engine | None:
    """None for sparse tables without servers, which only the dynamic graph can train."""
    from fleettrain.strategies.static import options

    role, given = context.role, strategy.fleet_strategy
    if role.servers:
        if options.PIR:
            raise ConfigError(
                f"Paddle {paddle.__version__} has no parameter server of its own for Static "
                "to run. Use strategy=ParameterServer()."
            )
        from fleettrain.strategies.static.paddle_server import PaddleServerEngine

        return PaddleServerEngine(context, given)
    if not sparse_layers(context.state.model):
        from fleettrain.strategies.static.step import StaticEngine

        return StaticEngine(context, given)
    asked = options.options_set(given)
    for option in sorted(asked - options.SERVER_OPTIONS if role.world_size == 1 else asked):
        raise options.refuse(option, "without servers, a sparse model runs as a dynamic graph")
    if context.state.is_main:
        say("Static needs servers for a sparse table, so this run uses the dynamic graph")
    return None

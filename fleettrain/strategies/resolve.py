"""From the script's strategy, the model and the launch to an engine: the rules for what combines.

Which of fleet's own options a static graph can honour is in `static.options`.
"""

from collections import Counter
from functools import partial

import paddle

from fleettrain.compat.optimizers.state import parameters_of
from fleettrain.core.state import State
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
    check = partial(_check, ranks, servers, context)
    return EagerEngine(context, exchange, update, placement, notes, check)


def _check_tables(ranks: DataParallel, context: Context) -> None:
    objective, tables = context.objective, bool(sparse_layers(context.state.model))
    reason = getattr(context.state.model, "stays_uncompiled", None)
    reason = "a sparse table cannot be part of a static graph" if tables else reason
    if reason and objective.compiles:
        objective.compiles = context.state.compiled = False
        if context.state.is_main and context.role.kind == "worker":
            say(f"compile=True is left off: {reason}")
    if ranks.local_sgd_steps and (tables or context.role.servers):
        raise ConfigError(
            "local_sgd_steps cannot average sparse tables, or use servers. "
            "ParameterServer(mode='geo') is the equivalent that can."
        )


def _check(ranks: DataParallel, servers: ParameterServer, context: Context) -> None:
    """Before each `fit`, which may bring another optimizer and new layers."""
    _check_tables(ranks, context)
    if context.objective.turns is None:
        _check_one_loss(context.state)
    elif servers.mode != "sync":
        raise ConfigError(
            f"optimizers cannot take turns with mode={servers.mode!r}, in which a turn would not "
            "wait for the other workers' last one. Use mode='sync'."
        )
    for optimizer in context.state.optimizers:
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


def _check_one_loss(state: State) -> None:
    """Optimizers that share a loss update side by side, from the same gradients."""
    if len(state.optimizers) == 1:
        return
    remedy = "or let them take turns, with training_step(self, batch, optimizer_index)."
    holders = Counter(key for each in state.optimizers for key in {*map(id, parameters_of(each))})
    for path, parameter in state.model.named_parameters():
        if holders[id(parameter)] > 1:
            raise ConfigError(
                f"two optimizers hold {path}, which one loss would then move twice. Leave it out "
                f"of one, {remedy}"
            )
    if any(isinstance(each, paddle.optimizer.LBFGS) for each in state.optimizers):
        raise ConfigError(
            f"LBFGS computes the gradients anew, so it cannot share them. Use it alone, {remedy}"
        )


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

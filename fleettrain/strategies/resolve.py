"""Picking the strategy."""

import paddle

from fleettrain import strategies
from fleettrain.distributed.role import Role
from fleettrain.errors import ConfigError
from fleettrain.sparse.training.detect import sparse_layers
from fleettrain.strategies.engine import Context, Strategy
from fleettrain.strategies.local import Local


def resolve(named: Strategy | None, context: Context) -> Strategy:
    if named is not None and not isinstance(named, Strategy):
        raise ConfigError(f"strategy= takes one from fleettrain.strategies, not {named!r}")
    engine = choose_strategy(named, context.role, context.state.model)
    if hasattr(engine, "_replacement"):
        engine = engine._replacement(context, context.role) or engine
    engine.state = context
    return engine


def choose_strategy(named: Strategy | None, role: Role, model: paddle.nn.Layer) -> Strategy:
    """The strategy for this model under this launch. `named` is the script's own choice."""
    alone = role.world_size == 1 and not role.servers
    tables = bool(role.servers or sparse_layers(model))
    if named is None:
        named = Local() if alone and not tables else strategies.DataParallel()
    return named.for_job(alone, tables)

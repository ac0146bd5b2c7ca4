"""What Paddle's own parameter server would drop, swap or crash on."""

from typing import Any

import paddle

from fleettrain.compat.optimizers.settings import learning_rate_factor, parameter_groups
from fleettrain.compat.optimizers.state import parameters_of, scheduler_of
from fleettrain.core.state import State
from fleettrain.errors import ConfigError
from fleettrain.sparse.training.detect import TableLayer, sparse_layers
from fleettrain.strategies.engine import Context
from fleettrain.strategies.static import options
from fleettrain.strategies.static.compat import programs
from fleettrain.strategies.static.compat.strategy import copy_of_strategy, options_set


def _refuse(what: str) -> ConfigError:
    return ConfigError(f"Paddle's own parameter server {what}. Use strategy=ParameterServer().")


def optimizer_of(state: State) -> Any:
    """The Trainer makes its default optimizer only in `fit`, which a server never reaches."""
    if state.optimizer is None and hasattr(state.model, "make_optimizer"):
        raise _refuse("cannot follow the model's own recipe, and needs optimizer=")
    return state.optimizer or paddle.optimizer.Adam(parameters=state.model.parameters())


def resolve(given: Any, context: Context, optimizer: Any) -> Any:
    """The `DistributedStrategy` for this job, if that server can run it as the script asks."""
    state, strategy = context.state, copy_of_strategy(given)
    if not strategy.a_sync:
        raise _refuse("crashes in sync mode")
    for option in sorted(options_set(given) - options.SERVER_OPTIONS):
        raise _refuse(f"would ignore {option}")
    plain = copy_of_strategy(None).a_sync_configs
    for key, value in strategy.a_sync_configs.items():
        if key not in ("k_steps", "launch_barrier") and value != plain[key]:
            raise _refuse(f"would ignore {key} in a_sync_configs")
    steps = max(strategy.a_sync_configs["k_steps"], 0)
    strategy.a_sync_configs = {"k_steps": steps, "launch_barrier": False}  # ours has a deadline

    if state.device != "cpu":
        raise _refuse("needs device='cpu'")
    if context.accumulate > 1:
        raise _refuse("cannot accumulate micro-batches")
    for callback, wish in zip(state.callbacks, options.stand_ins(state), strict=True):
        if wish.needs_weights or wish.recompute:
            raise _refuse(f"cannot work with {type(callback).__name__}")
    kinds = {isinstance(layer, TableLayer) for layer in sparse_layers(state.model).values()}
    if steps and True in kinds:
        raise _refuse("needs nn.Embedding(sparse=True) for geo, and cannot take a SparseEmbedding")
    if not steps and False in kinds:
        raise _refuse("would lose the weights of an nn.Embedding, and needs a SparseEmbedding")
    for layer in sparse_layers(state.model).values():
        if isinstance(layer, TableLayer) and layer.lookup.table.spec.distribution is not None:
            raise _refuse("draws only uniform first rows, so it needs init_scale= for weight_attr=")
        spec = layer.lookup.table.spec if isinstance(layer, TableLayer) else None
        if spec and (spec.min_count > 1 or spec.max_age):
            raise _refuse("would ignore a table's min_count= and max_age=")
    _check_optimizer(optimizer, state.model, on_servers=not steps, tables=bool(kinds))
    return strategy


def _check_optimizer(
    optimizer: Any, model: paddle.nn.Layer, on_servers: bool, tables: bool
) -> None:
    kind = type(optimizer).__name__
    if kind not in ("SGD", "Adam") or programs.unsupported_in(optimizer):
        raise _refuse(f"has only plain SGD and Adam, not this {kind}")
    parameters = parameters_of(optimizer)
    trained = {parameter.name for parameter in parameters if not parameter.stop_gradient}
    for layer in sparse_layers(model).values():
        if (layer.handle if isinstance(layer, TableLayer) else layer.weight).name not in trained:
            raise _refuse("cannot freeze a table")
    if not on_servers:
        return
    if kind == "SGD" and tables:
        raise _refuse("would swap SGD for Adam in the sparse tables")
    dropped = {
        "a learning-rate schedule": scheduler_of(optimizer),
        "grad_clip": parameter_groups(optimizer)[0]["grad_clip"],
        "weight decay": optimizer.regularization or any(p.regularizer for p in parameters),
        "a parameter's own learning rate": any(
            learning_rate_factor(optimizer, p) != 1 for p in parameters
        ),
    }
    for what in (what for what, used in dropped.items() if used):
        raise _refuse(f"would ignore {what}")

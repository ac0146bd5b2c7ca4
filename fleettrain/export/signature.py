"""The named inputs of an exported model."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import paddle
from paddle.static import InputSpec

from fleettrain.core.objective import Objective
from fleettrain.core.seen import common_sizes
from fleettrain.core.state import State
from fleettrain.errors import ConfigError
from fleettrain.utils import tree


def type_name(dtype: Any) -> str:
    return str(paddle.empty([0], dtype).dtype).rpartition(".")[2].lower()


def named_leaves(node: Any, name: str) -> Iterator[tuple[str, Any]]:
    """The leaves of a tree, each under `name` and the keys or positions that lead to it."""
    if not isinstance(node, (tuple, list, Mapping)):
        yield name, node
        return
    keys = node if isinstance(node, Mapping) else getattr(node, "_fields", range(len(node)))
    for key, item in zip(keys, node.values() if isinstance(node, Mapping) else node, strict=True):
        yield from named_leaves(item, f"{name}_{key}" if name else str(key))


def input_specs(state: State, objective: Objective, given: Any) -> Any:
    """A tuple or dict like a batch's inputs, of named `InputSpec`s. Every rank must call this."""
    if given is None:
        inputs = _from_data(state, objective)
    else:
        inputs = (given,) if isinstance(given, InputSpec) or hasattr(given, "_fields") else given
    if not isinstance(inputs, (tuple, list, Mapping)):
        raise ConfigError(f"input_spec= takes a list or a dict of InputSpec, not {given!r:.80}")
    if isinstance(inputs, Mapping):
        fields = inputs
    else:
        forward = getattr(state.model.forward, "dygraph_function", state.model.forward)
        arguments = inspect.signature(forward).parameters.values()
        names = [a.name for a in arguments if a.kind <= a.POSITIONAL_OR_KEYWORD]
        fields = {names[i] if i < len(names) else f"input_{i}": x for i, x in enumerate(inputs)}

    specs: list[InputSpec | None] = []
    for name, leaf in named_leaves(fields, ""):
        if leaf is not None and not isinstance(leaf, InputSpec):
            raise ConfigError(
                f"an exported model takes only tensors, but the input {name!r} is a "
                f"{type(leaf).__name__}. Give the tensors that it needs as InputSpec in input_spec="
            )
        specs.append(leaf and InputSpec(leaf.shape, leaf.dtype, leaf.name or name))
    names = [spec.name for spec in specs if spec]
    if len(set(names)) < len(names) or not names:
        raise ConfigError(f"the inputs need distinct names, but have {names}. Use input_spec=")
    remaining = iter(specs)
    return tree.map_leaves(lambda _: next(remaining), inputs)


def _from_data(state: State, objective: Objective) -> Any:
    seen = objective.seen
    ranks = state.group.gather(None if seen.example is None else seen.sizes)
    if ranks[0] is None:
        raise ConfigError(
            "export takes the shapes of the inputs from data, and has seen none. Call fit, "
            "evaluate or predict first, or pass input_spec=[paddle.static.InputSpec(...)]"
        )
    sizes = seen.sizes
    for others in ranks:
        sizes = common_sizes(sizes, others or [])
    remaining = iter(sizes)

    def spec(leaf: Any) -> Any:
        rest = next(remaining)
        if not hasattr(leaf, "stop_gradient"):
            return leaf
        return InputSpec([-1, *rest] if len(leaf.shape) else [], leaf.dtype)

    # A rank that has had no rows has nothing to describe, and nothing to write.
    return tree.map_leaves(spec, seen.example) if seen.example else (InputSpec([]),)

"""The named inputs of an exported model."""

from collections.abc import Iterator, Mapping
from typing import Any

from paddle.static import InputSpec

from fleettrain.core.batch.fields import Fields
from fleettrain.core.batch.roles import Roles, is_numeric
from fleettrain.distributed.group import Group
from fleettrain.errors import ConfigError
from fleettrain.utils import tree


def named_leaves(node: Any, name: str) -> Iterator[tuple[str, Any]]:
    """The leaves of a tree, each under `name` and the keys or positions that lead to it."""
    if not isinstance(node, (tuple, list, Mapping)):
        yield name, node
        return
    keys = node if isinstance(node, Mapping) else getattr(node, "_fields", range(len(node)))
    for key, item in zip(keys, node.values() if isinstance(node, Mapping) else node, strict=True):
        yield from named_leaves(item, f"{name}_{key}" if name else str(key))


def input_specs(group: Group, fields: Fields, given: Any) -> tuple[Roles, Any]:
    """The roles of the inputs, and a tuple or dict of named `InputSpec`s. Call it on every rank."""
    for state_dict in group.gather(fields.state_dict()):
        fields.seen.load_state_dict(state_dict["seen"])
        if not fields.record():  # this rank has had no rows
            fields.adopt(state_dict)
    if given is None:
        inputs = fields.seen.specs()
    else:
        inputs = (given,) if isinstance(given, InputSpec) or hasattr(given, "_fields") else given
    if inputs is None:
        raise ConfigError(
            f"export cannot tell which fields are inputs: {fields.doubt}. Or pass input_spec="
            if fields.doubt
            else "export takes the shapes of the inputs from data, and has seen none. Call fit, "
            "evaluate, predict or load first, or pass input_spec=[paddle.static.InputSpec(...)]"
        )
    if given is None and isinstance(inputs, str):
        raise ConfigError(
            "an exported model takes only tensors, but this one was given none. "
            "Give its inputs as InputSpec in input_spec="
        )
    if not isinstance(inputs, (tuple, list, Mapping)):
        raise ConfigError(f"input_spec= takes a list or a dict of InputSpec, not {given!r:.80}")
    roles = fields.to_export(inputs)
    if isinstance(inputs, Mapping) and given is None:
        # A whole dict, or **kwargs, also gets file names, and fields that only a step reads.
        forward = fields.forward
        spare = [key for key in inputs if key not in (*forward.names, *forward.keys_read)]
        unread = roles.whole and forward.reads_no_more
        roles = roles.without([key for key in spare if unread or not is_numeric(inputs[key])])
    return roles, _named(roles.select(inputs), fields.forward.positional)


def raw_fields(inputs: Any, arguments: list[str], reader: Mapping[str, Any]) -> dict[str, str]:
    """For the name of each input, the field of the reader's batches that it is."""
    if not isinstance(inputs, Mapping):
        # The batches of a table or of texts go by name, and the others by place.
        by_format = {"table": arguments, "text": arguments, "pictures": ["pictures"]}
        names = by_format.get(reader["format"], ["dense", "ids"])
        inputs = dict(zip(names, inputs, strict=False))
    return {spec.name: field for field, spec in named_leaves(inputs, "") if spec}


def _named(inputs: Any, arguments: list[str]) -> Any:
    """`inputs`, with a name in each `InputSpec`."""
    if isinstance(inputs, Mapping):
        fields = inputs
    else:
        fields = dict(
            zip(
                [*arguments, *(f"input_{i}" for i in range(len(arguments), len(inputs)))],
                inputs,
                strict=False,
            )
        )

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

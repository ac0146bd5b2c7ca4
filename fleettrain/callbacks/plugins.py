"""Finding callbacks by name: the built-in ones, and those that other packages register."""

import inspect
from importlib import metadata
from typing import TYPE_CHECKING, Any

from fleettrain import callbacks
from fleettrain.errors import ConfigError, suggest

if TYPE_CHECKING:
    from fleettrain.callbacks.base import Callback

GROUP = "fleettrain.callbacks"


def make_callback(name: str, /, **arguments: Any) -> "Callback":
    """Build the callback called `name`. No plugin is imported but the one that is named."""
    factory = _find(name)
    signature = inspect.signature(factory)
    open_ended = any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())
    for key in arguments:
        if key not in signature.parameters and not open_ended:
            hint = suggest(key, signature.parameters) if signature.parameters else "It takes none."
            raise ConfigError(f"the callback {name} has no argument {key!r}. {hint}")
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise ConfigError(
            f"the callback {name} cannot be built: {error}. Correct the arguments under its name"
        ) from None
    callback = factory(**arguments)
    if not isinstance(callback, callbacks.Callback):
        raise ConfigError(
            f"the plugin {name} gave a {type(callback).__name__}, not a fleettrain.Callback. "
            "Point its entry point at a subclass of that"
        )
    return callback


def _find(name: str) -> Any:
    built_in = set(callbacks.__all__) - {"Callback", "Logger", "StandIn", "make_callback"}
    if name in built_in:
        return getattr(callbacks, name)
    plugins = metadata.entry_points(group=GROUP)
    matches = {entry.value: entry for entry in plugins.select(name=name)}
    if not matches:
        raise ConfigError(f"unknown callback {name!r}. {suggest(name, built_in | plugins.names)}")
    if len(matches) > 1:
        raise ConfigError(
            f"several packages register the callback {name}: {', '.join(sorted(matches))}. "
            "Uninstall all but one."
        )
    (entry,) = matches.values()
    try:
        return entry.load()
    except Exception as error:
        raise ConfigError(
            f"the plugin {name} ({entry.value}) does not load: {error!r}. "
            "Install it again, or correct its entry point"
        ) from error

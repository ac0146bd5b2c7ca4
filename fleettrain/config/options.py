"""A training script's options, from flags and an optional YAML file."""

import argparse
import math
from collections.abc import Callable, Sequence
from typing import Any

from fleettrain.callbacks.plugins import make_callback
from fleettrain.config.yaml_file import check_keys, read_yaml
from fleettrain.errors import ConfigError
from fleettrain.utils.redact import redact


def _number(kind: type, allowed: Callable[[Any], bool], wanted: str) -> Callable[[str], Any]:
    def convert(text: str) -> Any:
        try:
            if allowed(value := kind(text)):
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"{text!r} is not {wanted}")

    return convert


_COUNT = _number(int, lambda value: value >= 1, "a whole number of 1 or more")
_RATE = _number(float, lambda value: 0 <= value < math.inf, "a number of 0 or more")
_FRACTION = _number(float, lambda value: 0 <= value < 1, "a number from 0 to below 1")

_STANDARD = {
    "lr": (_RATE, 0.001, "learning rate"),
    "momentum": (_FRACTION, 0.9, "momentum of SGD"),
    "beta1": (_FRACTION, 0.9, "Adam's decay of the mean"),
    "beta2": (_FRACTION, 0.999, "Adam's decay of the variance"),
    "epsilon": (_RATE, 1e-8, "Adam's epsilon"),
    "batch_size": (_COUNT, 32, "rows in a batch, per process"),
    "epochs": (_COUNT, 1, "how often to go through the data"),
}


def parse_train_configs(
    parser: argparse.ArgumentParser | None = None,
    argv: Sequence[str] | None = None,
    **defaults: Any,
) -> argparse.Namespace:
    """Read the options: flags override the `--config` file, which overrides the defaults.

    The standard options are `lr`, `momentum`, `beta1`, `beta2`, `epsilon`, `batch_size` and
    `epochs`. They take effect only where the script passes them on.

    Args:
        parser: The script's own flags, for help texts, choices or required ones.
        argv: The arguments to read; by default the command line.
        **defaults: Each changes an option's default or, if there is no such option, adds one of
            the value's type. None stands for text.

    Returns:
        Each option as an attribute, and as `callbacks` those that the file lists.

    Raises:
        ConfigError: The file cannot be read, or has an unknown key or a wrong value.

    Example:
        >>> configs = parse_train_configs(argv=["--lr", "0.1"], epochs=10, dropout=0.5)
        >>> configs.lr, configs.epochs, configs.dropout
        (0.1, 10, 0.5)
    """
    parser = parser or argparse.ArgumentParser()
    _add_flags(parser, defaults)
    options = {
        action.dest: action
        for action in parser._actions
        if action.option_strings and action.dest not in ("help", "config")
    }

    first_look = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    first_look.add_argument("--config")
    path = first_look.parse_known_args(argv)[0].config
    settings = {} if path is None else read_yaml(path)
    check_keys(settings, [*options, "callbacks"], path)
    listed = settings.pop("callbacks", None)
    values = {key: _convert(options[key], raw, f"{path}: {key}") for key, raw in settings.items()}

    # The file satisfies a required flag. Its keys start as None, to show which ones a flag sets.
    required = [options[key] for key in values if options[key].required]
    for action in required:
        action.required = False
    try:
        configs = parser.parse_args(argv, argparse.Namespace(**dict.fromkeys(values)))
    finally:
        for action in required:
            action.required = True
    for key, value in values.items():
        if getattr(configs, key) is None:
            setattr(configs, key, value)
    configs.callbacks = _build_callbacks(listed or [], path)
    return configs


def _add_flags(parser: argparse.ArgumentParser, defaults: dict[str, Any]) -> None:
    parser.allow_abbrev = False  # or `--conf` would be accepted, and its file never read
    taken = {action.dest for action in parser._actions}
    flags: dict[str, dict[str, Any]] = {
        name: {"type": kind, "default": default, "help": f"{meaning} (default: %(default)s)"}
        for name, (kind, default, meaning) in _STANDARD.items()
    }
    flags["config"] = {"metavar": "FILE", "help": "a YAML file of options; flags override it"}
    for name, value in defaults.items():
        flags.setdefault(name, {**_flag_like(value), "help": "(default: %(default)s)"})
    for name, details in flags.items():
        if name not in taken:
            parser.add_argument(f"--{name}", **details)
    parser.set_defaults(**defaults)


def _flag_like(value: Any) -> dict[str, Any]:
    if isinstance(value, bool):
        return {"action": argparse.BooleanOptionalAction}
    if isinstance(value, list | tuple):
        return {"nargs": "*", "type": type(value[0]) if value else str}
    return {"type": str if value is None else type(value)}


def _shown(action: argparse.Action, value: object) -> str:
    return redact(repr(value), action.dest)


def _convert(action: argparse.Action, value: Any, where: str) -> Any:
    """Give a value from the file the checks and the type that it would get as a flag."""
    if value is None:
        if action.default is None and not action.required:
            return None
        raise ConfigError(f"{where} has no value. Give it one, or remove the key")
    if action.nargs == 0 or action.type is bool:
        kind = bool if action.const is None else type(action.const)
        kind = int if isinstance(action, argparse._CountAction) else kind
        if not isinstance(value, kind):
            wanted = "true or false" if kind is bool else f"of type {kind.__name__}"
            raise ConfigError(f"{where} must be {wanted}, not {_shown(action, value)}")
        return value
    if action.nargs in (None, "?") and not isinstance(action, argparse._AppendAction):
        return _convert_one(action, value, where)
    items = value if isinstance(value, list) else [value]
    if isinstance(action.nargs, int) and len(items) != action.nargs:
        raise ConfigError(f"{where} takes {action.nargs} values, not {len(items)}")
    return [_convert_one(action, item, where) for item in items]


def _convert_one(action: argparse.Action, value: Any, where: str) -> Any:
    kind: Any = action.type or str
    if not isinstance(value, str | int | float):
        raise ConfigError(f"{where} takes a single value, not {_shown(action, value)}")
    if kind is str and isinstance(value, bool | float):
        raise ConfigError(
            f"{where} is text, but YAML read {_shown(action, value)}. Put it in quotes."
        )
    if isinstance(value, float) and value.is_integer():
        value = int(value)  # so that 1e6 is a fine count
    try:
        value = kind(str(value))
    except (ValueError, TypeError, argparse.ArgumentTypeError) as error:
        raise ConfigError(f"{where}: {redact(error, action.dest)}") from None
    if action.choices is not None and value not in action.choices:
        raise ConfigError(
            f"{where} must be one of {list(action.choices)}, not {_shown(action, value)}"
        )
    return value


def _build_callbacks(listed: Any, path: str) -> list[Any]:
    if isinstance(listed, dict):
        listed = [{name: arguments} for name, arguments in listed.items()]
    callbacks = []
    for entry in listed if isinstance(listed, list) else [listed]:
        entry = {entry: None} if isinstance(entry, str) else entry
        match list(entry.items()) if isinstance(entry, dict) else None:
            case [(str(name), None | dict() as arguments)]:
                arguments = {str(key): value for key, value in (arguments or {}).items()}
            case _:
                raise ConfigError(
                    f"{path}: write a callback as `- Name` or `- Name: {{argument: value}}`, or "
                    f"indent its arguments further than its name. Found {redact(repr(entry))}."
                )
        try:
            callbacks.append(make_callback(name, **arguments))
        except (ValueError, TypeError) as error:
            raise ConfigError(f"{path}: {name}: {error}") from error
    return callbacks

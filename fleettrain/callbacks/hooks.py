"""Calling the callbacks."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, TypeVar

from fleettrain.callbacks.base import Around, Callback
from fleettrain.core.state import State
from fleettrain.errors import ConfigError, suggest
from fleettrain.utils.log import say

_PREFIXES = ("on_", "around_")
HOOKS = [name for name in vars(Callback) if name.startswith(_PREFIXES)]
_NOTHING = nullcontext()
Hook = TypeVar("Hook", bound=Callable[..., None])


class Hooks:
    """Finds the overridden hooks once, so that idle ones cost nothing."""

    def __init__(self, callbacks: Sequence[Callback], state: State) -> None:
        for callback in callbacks:
            _check(callback)
        self._state = state
        self._users = {name: [c for c in callbacks if _overrides(c, name)] for name in HOOKS}
        #: Whether gradients that are finite before `on_gradients` are sure to be so after it.
        self.keep_finite = all(
            hasattr(callback.on_gradients, "keeps_finite")
            for callback in self._users["on_gradients"]
        )

    def call(self, name: str) -> None:
        for callback in self._users[name]:
            invoke(callback, name, self._state)

    def has(self, name: str) -> bool:
        return bool(self._users[name])

    def around(self, name: str) -> Around:
        return self._around(name) if self._users[name] else _NOTHING

    @contextmanager
    def _around(self, name: str) -> Iterator[None]:
        with ExitStack() as stack:
            for callback in self._users[name]:
                stack.enter_context(self._blaming(callback, name))
            yield

    @contextmanager
    def _blaming(self, callback: Callback, name: str) -> Iterator[None]:
        inner: Exception | None = None
        try:
            with getattr(callback, name)(self._state):
                try:
                    yield
                except Exception as error:
                    inner = error
                    raise
        except Exception as error:
            if error is not inner:
                _blame(error, callback, name)
            raise


def keeps_finite(hook: Hook) -> Hook:
    """Mark an `on_gradients` after which the step need not look for NaN a second time."""
    vars(hook)["keeps_finite"] = True
    return hook


def invoke(callback: Callback, name: str, *arguments: Any) -> Any:
    """Call one method of one callback, and name both if it fails."""
    try:
        return getattr(callback, name)(*arguments)
    except Exception as error:
        _blame(error, callback, name)
        raise


def _overrides(callback: Callback, name: str) -> bool:
    return getattr(getattr(callback, name), "__func__", None) is not getattr(Callback, name)


def _check(callback: Any) -> None:
    if not isinstance(callback, Callback):
        raise ConfigError(f"callbacks= takes instances of fleettrain.Callback, not {callback!r}")
    for name in dir(callback):
        if name.startswith(_PREFIXES) and name not in HOOKS and callable(getattr(callback, name)):
            raise ConfigError(
                f"{type(callback).__name__}.{name} is not a hook. {suggest(name, HOOKS)}"
            )


def _blame(error: Exception, callback: Callback, name: str) -> None:
    """Name the hook in the error and keep its type, which the script may be catching."""
    where = f"{type(callback).__name__}.{name}"
    if len(error.args) <= 1 and all(isinstance(text, str) for text in error.args):
        error.args = (": ".join([f"in {where}", *error.args]),)
    else:
        say(f"{where} raised {error!r}")

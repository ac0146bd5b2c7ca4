"""Acting when the script imports a module, without importing it any earlier."""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from fleettrain.utils.patching import patched


def after_import(name: str, action: Callable[[], None]) -> None:
    """Call `action` as soon as the module `name` has been imported, which may be now."""
    if name in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, _Watcher(name, action))


class _Watcher:
    def __init__(self, name: str | None, action: Callable[[], None]) -> None:
        self._name, self._action = name, action

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name != self._name:
            return None
        with patched(self, "_name", None):
            spec: Any = importlib.util.find_spec(name)
        if spec and spec.loader:
            stock = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                spec.loader.exec_module = stock
                stock(module)
                self._name = None
                self._action()

            spec.loader.exec_module = exec_module
        return spec

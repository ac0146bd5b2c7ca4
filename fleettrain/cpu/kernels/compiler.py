"""From a kernel's source to machine code that runs without numba."""

import inspect
from collections.abc import Callable
from typing import Any

import numba
from numba.extending import register_jitable

from fleettrain.cpu.kernels.intrinsics import integers, reader, take_number

_OPTIONS = {"error_model": "numpy", "_nrt": False}  # so nothing raises, and nothing allocates

#: For kernels and the functions that they call.
compiled = register_jitable(fastmath={"contract"}, forceinline=True, **_OPTIONS)
#: The same, for a sum whose order is left to the compiler.
reordered = register_jitable(fastmath={"contract", "reassoc"}, forceinline=True, **_OPTIONS)


def translated(kernel: Callable[..., None]) -> tuple[str, str, str]:
    """The `struct` layout of a kernel's own arguments, and the name and LLVM text of its entry.

    Each thread enters with the address of three int64, followed by those arguments: how many
    threads have entered, how many tasks they have taken, and how many there are.
    """
    own = list(inspect.signature(kernel).parameters.values())[2:]
    layout = "".join({int: "q", float: "d"}[each.annotation] for each in own)
    read = reader(layout)

    def entry(shared: Any) -> None:
        thread, tasks, arguments = take_number(shared), integers(shared, 2)[0], read(shared + 24)
        while True:
            task = take_number(shared + 8)
            if task >= tasks:
                return
            kernel(task, thread, *arguments)

    function = numba.cfunc("void(int64)", **_OPTIONS)(entry)
    return layout, function.native_name, function.inspect_llvm()

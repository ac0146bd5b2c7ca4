"""oneDNN's primitives, made once for each shape and run on the memory of Paddle's tensors.

Example:
    a, b, c = Layout((8, 4)), Layout((4, 2), strides=(1, 4)), Layout((8, 2))  # b is transposed
    primitive("matmul", a, b, None, c).run({SRC: x, WEIGHTS: w, DST: y})
"""

import ctypes
import functools
import math
import threading
from collections.abc import Callable, Mapping
from ctypes import byref, c_char_p, c_float, c_int, c_int64, c_void_p
from typing import Any, NamedTuple

from paddle import Tensor

from fleettrain.compat.kernels import empty
from fleettrain.cpu import library
from fleettrain.cpu.kernel import thread_count
from fleettrain.cpu.library import Handle, call, check, create, dll

# The roles of a primitive's arguments.
SRC, DST, WEIGHTS, BIAS, WORKSPACE, _SCRATCHPAD = 1, 17, 33, 41, 64, 80
DIFF_SRC, DIFF_DST, DIFF_WEIGHTS, DIFF_BIAS = 129, 145, 161, 169
TRAINING, INFERENCE = 64, 96
#: As `strides`: the primitive chooses the order in memory.
ANY = "any"

_TYPES = {"bfloat16": 2, "float32": 3}
_QUERY_NAME, _QUERY_ARGUMENT, _TAG_ANY, _OUR_SCRATCHPAD, _RELU = 8, 255, 1, 1, 0x20
_KEPT = 2048  # primitives. ResNet-50 has about 200 for each shape of batch
_Dims = c_int64 * 12
# Primitives share their scratch memory, and each has one set of addresses.
_lock = threading.RLock()
_scratch: list[Tensor] = []


class _Chosen(Handle):
    """A description of memory that a primitive has chosen."""

    def __hash__(self) -> int:
        return dll().dnnl_memory_desc_get_size(self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Chosen) and bool(dll().dnnl_memory_desc_equal(self, other))


class Layout(NamedTuple):
    """An array's sizes and type, and its strides in elements: row-major if left out, or `ANY`."""

    dims: tuple[int, ...]
    dtype: str = "float32"
    strides: Any = None

    def describe(self) -> Handle:
        """The memory descriptor."""
        if isinstance(self.strides, _Chosen):
            return self.strides
        start = len(self.dims), _Dims(*self.dims), _TYPES[self.dtype]
        if self.strides == ANY:
            return create("memory_desc", *start, _TAG_ANY, by="create_with_tag")
        strides = self.strides or [math.prod(self.dims[i + 1 :]) for i in range(len(self.dims))]
        return create("memory_desc", *start, _Dims(*strides), by="create_with_strides")

    def empty(self) -> Tensor:
        """Enough bytes for the array, with any padding that its order needs."""
        return empty([dll().dnnl_memory_desc_get_size(self.describe())], "uint8")


class _Argument(ctypes.Structure):
    _fields_ = (("role", c_int), ("memory", c_void_p))


class Primitive:
    """One operation on fixed shapes. `name` is that of oneDNN's implementation."""

    def __init__(self, description: Handle) -> None:
        self.description = description
        name = c_char_p()
        call("primitive_desc_query", description, _QUERY_NAME, 0, byref(name))
        self.name = (name.value or b"").decode()
        self.scratch_bytes = self.bytes(_SCRATCHPAD)
        self._handle: Handle | None = None  # its code is generated when it first runs
        self._bound: dict[tuple[int, ...], tuple[list[Handle], Any]] = {}

    def _described(self, role: int) -> c_void_p:
        return c_void_p(dll().dnnl_primitive_desc_query_md(self.description, _QUERY_ARGUMENT, role))

    def bytes(self, role: int) -> int:
        """The size of an argument, such as the `WORKSPACE`."""
        return dll().dnnl_memory_desc_get_size(self._described(role))

    def chosen(self, role: int, asked: Layout) -> Layout:
        """The layout of an argument that was `asked` for with `ANY`, to `reorder` to or from."""
        clone = _Chosen("memory_desc")
        call("memory_desc_clone", byref(clone), self._described(role))
        return asked._replace(strides=clone)

    def run(self, arguments: Mapping[int, Tensor | int]) -> None:
        """Compute. Each role gets an address or a contiguous tensor, whose size is not checked."""
        addresses = {role: a if type(a) is int else a.data_ptr() for role, a in arguments.items()}  # type: ignore[union-attr]
        engine, stream = library.engine_and_stream()
        with _lock:
            if self.scratch_bytes:
                if not _scratch or _scratch[0].shape[0] < self.scratch_bytes:
                    _scratch[:] = [empty([self.scratch_bytes], "uint8")]
                addresses[_SCRATCHPAD] = _scratch[0].data_ptr()
            if (roles := tuple(addresses)) not in self._bound:
                self._handle = self._handle or create("primitive", self.description)
                memories = [create("memory", self._described(r), engine, None) for r in roles]
                pairs = map(_Argument, roles, [each.value for each in memories])
                self._bound[roles] = memories, (_Argument * len(roles))(*pairs)
            memories, listed = self._bound[roles]
            for memory, address in zip(memories, addresses.values(), strict=True):
                dll().dnnl_memory_set_data_handle(memory, address)
            check(dll().dnnl_primitive_execute(self._handle, stream, len(roles), listed), self.name)


def _for_c(value: Any) -> Any:
    if isinstance(value, Layout):
        return value.describe()
    if isinstance(value, Primitive):
        return value.description
    if isinstance(value, tuple):
        return _Dims(*value)
    return c_float(value) if isinstance(value, float) else value


def _make(kind: str, arguments: tuple[Any, ...], then: tuple[str, ...]) -> Primitive | None:
    """The one place that asks oneDNN for an implementation."""
    attributes, steps = create("primitive_attr"), create("post_ops")
    call("primitive_attr_set_scratchpad_mode", attributes, _OUR_SCRATCHPAD)
    for step in then:
        if step == "sum":
            call("post_ops_append_sum", steps, c_float(1), 0, 0)
        else:
            call("post_ops_append_eltwise", steps, {"relu": _RELU}[step], c_float(0), c_float(0))
    call("primitive_attr_set_post_ops", attributes, steps)
    engine, given = library.engine_and_stream()[0], [*map(_for_c, arguments)]
    given = [given[0], engine, given[1], engine] if kind == "reorder" else [engine, *given]
    description = Handle("primitive_desc")
    name = f"dnnl_{kind}_primitive_desc_create"
    status = getattr(dll(), name)(byref(description), *given, attributes)
    if status == library.UNIMPLEMENTED:
        return None
    check(status, name)
    return Primitive(description)


def per_thread_count(make: Callable[..., Any]) -> Any:
    """Cache `make`. A primitive divides its work when it is made, among the threads of the time."""
    cached = functools.lru_cache(_KEPT)(lambda _, *args, **kwargs: make(*args, **kwargs))

    @functools.wraps(make)
    def get(*args: Any, **kwargs: Any) -> Any:
        return cached(thread_count(), *args, **kwargs)

    get.cache_clear = cached.cache_clear  # type: ignore[attr-defined]
    return get


@per_thread_count
def primitive(kind: str, *arguments: Any, then: tuple[str, ...] = ()) -> Any:
    """The `Primitive`, or None if oneDNN has no optimised implementation for this CPU.

    Args:
        kind: what comes between `dnnl_` and `_primitive_desc_create`.
        arguments: that function's, between the engine and the attributes: a `Layout` for a memory
            descriptor, a tuple for dims, a `Primitive` for a hint, None for NULL.
        then: what is done to the result: "sum" adds what `DST` held, and "relu".
    """
    made = _make(kind, arguments, then)
    return None if made is None or (made.name.startswith("ref") and kind != "reorder") else made


def reorder(source: Tensor | int, layout: Layout, to: Layout, out: Tensor | None = None) -> Tensor:
    """A copy in another order or type, rounded to nearest even. Without `out` it is bare bytes."""
    out = to.empty() if out is None else out
    primitive("reorder", layout, to).run({SRC: source, DST: out})
    return out


def cast(tensor: Tensor, dtype: str) -> Tensor:
    """A contiguous float32 or bfloat16 tensor as `dtype`, with no gradient. Paddle's is slower."""
    if (own := dtype_of(tensor)) == dtype:
        return tensor
    dims = (math.prod(shape := tensor.shape),)
    return reorder(tensor, Layout(dims, own), Layout(dims, dtype), empty(shape, dtype))


def dtype_of(tensor: Tensor) -> str:
    """The type of a float32 or bfloat16 tensor, as a `Layout` names it."""
    return "float32" if tensor.element_size() == 4 else "bfloat16"

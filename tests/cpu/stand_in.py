"""bfloat16 for a CPU without the instructions: widen, run oneDNN's float32 primitive, round."""

import math
from contextlib import ExitStack, contextmanager

import numpy as np

from fleettrain.cpu import library, onednn
from fleettrain.cpu.onednn import ANY, Layout
from fleettrain.utils.patching import patched

# The roles of each kind's memory descriptors, in the order of its arguments.
ROLES = {
    "matmul": "SRC WEIGHTS BIAS DST",
    "convolution_forward": "SRC WEIGHTS BIAS DST",
    "convolution_backward_data": "DIFF_SRC WEIGHTS DIFF_DST",
    "convolution_backward_weights": "SRC DIFF_WEIGHTS DIFF_BIAS DIFF_DST",
    "pooling_forward": "SRC DST",
    "pooling_backward": "DIFF_SRC DIFF_DST",
}
RESULTS = {onednn.DST, onednn.DIFF_SRC, onednn.DIFF_WEIGHTS, onednn.DIFF_BIAS}


def rounded(array):
    """`array` as the nearest bfloat16 values, in float32."""
    bits = np.ascontiguousarray(array, np.float32).view(np.uint32)
    return ((bits + 0x7FFF + ((bits >> 16) & 1)) & 0xFFFF0000).view(np.float32)


def column_major(layout):
    """What the stand-in chooses for `ANY`, so that a forgotten reorder shows."""
    dims = layout.dims
    return layout._replace(strides=tuple(math.prod(dims[:i]) for i in range(len(dims))))


class Widened:
    def __init__(self, inner, layouts, sums):
        self.inner, self.sums, self.name, self.bytes = inner, sums, inner.name, inner.bytes
        self.narrow, self.wide = {}, {}
        for role, layout in layouts.items():
            wide, free = layout._replace(dtype="float32"), layout.strides == ANY
            self.narrow[role] = column_major(layout) if free else layout
            self.wide[role] = inner.chosen(role, wide) if free else wide

    def chosen(self, role, asked):
        assert asked.dims == self.narrow[role].dims and asked.dtype == self.narrow[role].dtype
        return self.narrow[role]

    def run(self, arguments):
        given = dict(arguments)
        for role, layout in self.narrow.items():
            if not isinstance(tensor := arguments[role], int):
                assert tensor.is_contiguous()
                assert tensor.size * tensor.element_size() >= layout.empty().size
            if role in RESULTS and not self.sums:
                given[role] = self.wide[role].empty()
            else:
                given[role] = onednn.reorder(tensor, layout, self.wide[role])
        self.inner.run(given)
        for role in RESULTS & set(self.narrow):
            onednn.reorder(given[role], self.wide[role], self.narrow[role], arguments[role])


def widening(make):
    def widened(value):
        if isinstance(value, Layout):
            return value._replace(dtype="float32")
        return value.inner if isinstance(value, Widened) else value

    def made(kind, arguments, then):
        if kind == "reorder" or not any(getattr(a, "dtype", "") == "bfloat16" for a in arguments):
            return make(kind, arguments, then)
        roles = [getattr(onednn, name) for name in ROLES[kind].split()]
        described = [a for a in arguments if a is None or isinstance(a, Layout)]
        layouts = {role: a for role, a in zip(roles, described, strict=False) if a}
        # The real kernels mix types only in their results and the bias.
        operands = [a for role, a in layouts.items() if role not in {*RESULTS, onednn.BIAS}]
        assert all(layout.dtype == "bfloat16" for layout in operands), layouts
        inner = make(kind, tuple(map(widened, arguments)), then)
        return inner and Widened(inner, layouts, "sum" in then)

    return made


@contextmanager
def bfloat16_cpu():
    """A CPU with bfloat16: the real one where it has the instructions, or else the stand-in."""
    with ExitStack() as stack:
        if not library.has_bfloat16():
            stack.enter_context(patched(library, "has_bfloat16", lambda: True))
            stack.enter_context(patched(onednn, "_make", widening(onednn._make)))
            onednn.primitive.cache_clear()
            stack.callback(onednn.primitive.cache_clear)
        yield

"""The state of Paddle's global generators."""

from collections.abc import Iterator
from contextlib import contextmanager

import paddle


@contextmanager
def paddle_generators_kept() -> Iterator[None]:
    """Put back all that `paddle.seed` sets. On 2.6, `set_rng_state` cannot name a device."""
    cpu, device = paddle.base.core.default_cpu_generator(), paddle.get_device()
    on_cpu, on_device = cpu.get_state(), None if device == "cpu" else paddle.get_rng_state()
    try:
        yield
    finally:
        cpu.set_state(on_cpu)
        if on_device and paddle.get_device() == device:
            paddle.set_rng_state(on_device)


def drawn_seed() -> int:
    """62 bits from the CPU's generator, so they follow `paddle.seed` and a recomputation."""
    return paddle.base.core.default_cpu_generator().random() >> 2

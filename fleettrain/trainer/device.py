"""Which device this process trains on."""

import os

import paddle

from fleettrain.compat.tensors import move
from fleettrain.distributed.role import Role
from fleettrain.errors import ConfigError


def choose_device(name: str, role: Role, gpus: int) -> str:
    """Resolve "auto", or a kind without a number, to a device such as "cpu" or "gpu:1"."""
    if name == "auto":
        name = "gpu" if gpus else "cpu"
    if name == "cpu" or role.kind == "server":
        return "cpu"
    if name.startswith("gpu") and not gpus:
        raise ConfigError(
            f"device={name!r}, but Paddle sees no GPU. `fleettrain doctor` may say why."
        )
    if ":" in name:
        return name
    if selected := os.environ.get(f"FLAGS_selected_{name}s"):  # fleetrun's choice
        return f"{name}:{selected.split(',')[0]}"
    # A scheduler may show each process only its own GPU.
    index = 0 if name == "gpu" and gpus == 1 else role.local_rank
    if name == "gpu" and index >= gpus:
        raise ConfigError(f"this is process {index + 1} on a host with {gpus} GPUs; start fewer")
    return f"{name}:{index}"


def use_device(name: str, role: Role, layer: paddle.nn.Layer) -> str:
    """Make the chosen device Paddle's current one, move `layer` there, and return its name."""
    gpus = paddle.device.cuda.device_count() if paddle.is_compiled_with_cuda() else 0
    device = choose_device(name, role, gpus)
    place = paddle.set_device(device)
    move(layer, place)
    return device

"""Which device this process trains on."""

import paddle

from fleettrain.compat.cuda import card_problems, nccl_problems
from fleettrain.compat.tensors import move
from fleettrain.distributed.card import count_cards, own_card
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
    return own_card(name, role, gpus if name == "gpu" else count_cards(name))


def use_device(name: str, role: Role, layer: paddle.nn.Layer) -> str:
    """Make the chosen device Paddle's current one, move `layer` there, and return its name."""
    device = choose_device(name, role, count_cards("gpu"))
    if device.startswith("gpu"):
        exchanges = role.world_size > 1 and not role.servers
        problems = [*card_problems(int(device[4:])), *(nccl_problems() if exchanges else ())]
        if problems:
            raise ConfigError(f"{problems[0]} To train without the GPU, pass device='cpu'.")
    move(layer, paddle.set_device(device))
    return device

"""Which of its host's cards a process uses. Importing this does not import Paddle."""

import os

from fleettrain.compat.cuda import card_problems
from fleettrain.distributed.environment import detect_role
from fleettrain.distributed.role import Role
from fleettrain.errors import ConfigError


def count_cards(kind: str) -> int:
    """How many devices of a kind, such as "gpu", Paddle sees."""
    import paddle

    if kind == "gpu":
        return paddle.device.cuda.device_count()
    return sum(name.partition(":")[0] == kind for name in paddle.device.get_available_device())


def own_card(kind: str, role: Role, count: int) -> str:
    """This worker's device, such as "gpu:1", among `count` of a kind."""
    if selected := os.environ.get(f"FLAGS_selected_{kind}s"):  # a launcher's choice
        return f"{kind}:{selected.split(',')[0]}"
    # A scheduler may show each process only its own card.
    index = 0 if count == 1 else role.local_rank
    if count and index >= count:
        raise ConfigError(
            f"this is process {index + 1} on a host with {count} {kind.upper()}s; start fewer"
        )
    return f"{kind}:{index}"


def claim_card() -> None:
    """Have the script build its model where it will train. Paddle's default is always card 0.

    Without a card that works, that is the CPU, so that the first error is the Trainer's.
    """
    import paddle

    kind, _, index = paddle.get_device().partition(":")
    if not index:
        return
    device = f"{kind}:{index}"
    try:
        role = detect_role()
        if role.kind == "server":
            device = "cpu"
        elif index == "0" and role.world_size > 1:
            device = own_card(kind, role, count_cards(kind))
            # `init_parallel_env` goes by this.
            os.environ.setdefault(f"FLAGS_selected_{kind}s", device.partition(":")[2])
    except ConfigError:
        device = "cpu"
    if device.startswith("gpu:") and (problem := next(card_problems(int(device[4:])), None)):
        from fleettrain.utils.log import say

        say(f"new tensors go to the CPU, as {problem}")
        device = "cpu"
    if device != f"{kind}:{index}":
        paddle.set_device(device)

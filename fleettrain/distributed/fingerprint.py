"""Telling the ranks of one job from those of another that was given the same port."""

import hashlib
import os
import sys
from contextlib import suppress
from pathlib import Path

from fleettrain.compat.store import Counters
from fleettrain.distributed.network import host_id
from fleettrain.distributed.role import Role
from fleettrain.distributed.secret import TOKEN_VARIABLE
from fleettrain.distributed.variables import JOB_ID, port_of

_JOB_IDS = (JOB_ID, "PADDLE_JOB_ID", "TORCHELASTIC_RUN_ID", "SLURM_HET_JOB_ID", "SLURM_JOB_ID")


def _script() -> bytes:
    with suppress(AttributeError, TypeError, OSError):  # a notebook has no file
        return Path(str(sys.modules["__main__"].__file__)).read_bytes()
    return b""


_SCRIPT = _script()  # now, since the user may edit the file while the job loads its data


def _digests(role: Role) -> dict[str, int]:
    """What the ranks have in common. A fact that one of two ranks lacks is not compared."""
    token, here = os.environ.get(TOKEN_VARIABLE, "").strip(), host_id()
    facts = {
        "world size": role.world_size,
        "job id": next(filter(None, map(os.environ.get, _JOB_IDS)), ""),
        "list of endpoints": [port_of(address) for address in role.workers],
        "script": _SCRIPT,
        # Without sparse tables, hosts need not share the secret that is in the home folder.
        "secret": token,
        f"secret or user/{here}": (token, os.getuid()),
    }
    # Whoever reaches the store can read these, so they are too short to give a secret away.
    return {
        name: 1 + int.from_bytes(hashlib.sha256(repr(fact).encode()).digest()[:3], "big")
        for name, fact in facts.items()
        if fact
    }


def publish(store: Counters, role: Role) -> None:
    """As rank 0, describe the job in its store."""
    for name, digest in _digests(role).items():
        store.add(f"fleettrain/job/{name}", digest)


def difference(store: Counters, role: Role) -> str | None:
    """The first thing in which the job of this store is not this process's job."""
    for name, digest in _digests(role).items():
        if store.add(f"fleettrain/job/{name}", 0) not in (0, digest):
            return name.partition("/")[0]
    return None

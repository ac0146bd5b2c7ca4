"""Typed access to a launcher's variables, with errors that name them."""

import re
from collections.abc import Mapping

from fleettrain.errors import ConfigError

JOB_ID = "FLEETTRAIN_JOB_ID"  # equal in the processes of one job, and in no others
_ADDRESS = re.compile(r"([A-Za-z0-9_][\w.-]*|\[[0-9a-fA-F:]+\]):([0-9]{1,5})", re.ASCII)


def is_address(text: str) -> bool:
    match = _ADDRESS.fullmatch(text)
    return match is not None and 0 < int(match[2]) < 65536


def host_of(address: str) -> str:
    return address.rpartition(":")[0]


def port_of(address: str) -> int:
    return int(address.rpartition(":")[2])


def canonical_host(address: str) -> str:
    """The host, under one name for all loopback addresses."""
    host = host_of(address).lower()
    return "localhost" if host.startswith("127.") or host == "[::1]" else host


def is_loopback(address: str) -> bool:
    """Whether `host:port` is written so that no other host could mean this one by it."""
    return canonical_host(address) == "localhost"


class Variables:
    """An environment in which an empty variable counts as unset."""

    def __init__(self, env: Mapping[str, str]) -> None:
        self._env = env

    def __contains__(self, name: str) -> bool:
        return bool(self.text(name))

    def text(self, name: str) -> str:
        return self._env.get(name, "").strip()

    def items(self, name: str) -> tuple[str, ...]:
        return tuple(item.strip() for item in self.text(name).split(",") if item.strip())

    def first_set(self, *names: str) -> str:
        """The first of these names that is set, or else the first."""
        return next((name for name in names if name in self), names[0])

    def error(self, problem: str, *names: str) -> ConfigError:
        values = (f"{n}={self.text(n)[:200]}" if n in self else f"{n} is not set" for n in names)
        return ConfigError(
            f"Cannot tell this process's role: {problem} ({'; '.join(values)}). "
            "Correct these variables, or unset them and start with `fleettrain launch`."
        )

    def number(self, name: str, default: int | None = None, least: int = 0) -> int:
        if default is not None and name not in self:
            return default
        if not re.fullmatch(r"[0-9]{1,10}", self.text(name)) or int(self.text(name)) < least:
            raise self.error(f"{name} must be a whole number, {least} or more", name)
        return int(self.text(name))

    def rank(self, name: str, size: int, size_name: str) -> int:
        """A rank below `size`. The only process of its kind may leave it unset."""
        if size > 1 and name not in self:
            raise self.error("each of several processes needs its rank", name, size_name)
        if self.number(name, 0) >= size:
            raise self.error(f"ranks run from 0 to {size - 1}", name, size_name)
        return self.number(name, 0)

    def address(self, address: str, *names: str) -> str:
        """Check an address that was made from these variables."""
        if not is_address(address):
            raise self.error(f"{address[:200]!r} is not host:port", *names)
        return address

    def addresses(self, name: str) -> tuple[str, ...]:
        addresses = tuple(self.address(item, name) for item in self.items(name))
        if len(set(addresses)) < len(addresses):
            raise self.error("each process needs an address of its own", name)
        return addresses

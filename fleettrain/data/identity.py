"""Telling whether two readers hold the same data, without reading much of it."""

from typing import Any

from fleettrain.data.plan import Reader
from fleettrain.distributed.group import Group
from fleettrain.errors import DataError


def identify(reader: Reader, group: Group) -> dict[str, Any]:
    """On every rank: plain values that stand for the data, the same on all of them."""
    return {"rows": reader.count()}


def difference(saved: dict[str, Any], present: dict[str, Any]) -> str | None:
    """A clause such as "it has 90 rows, not 100" if the two are other data, and else None."""
    return None if saved == present else f"it has {present['rows']} rows, not {saved['rows']}"


def check_ranks(reader: Reader, group: Group) -> None:
    """On every rank: refuse data that the Trainer is to shard, but that differs between ranks."""
    if len(set(counts := group.gather(reader.count()))) > 1:
        raise DataError(
            f"the ranks hold different numbers of rows: {counts}. Give every rank the whole "
            "data, as the Trainer shards it, or a stream of its own share."
        )

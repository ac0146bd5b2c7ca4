"""Telling whether two readers hold the same data, without reading much of it."""

from contextlib import closing
from itertools import islice
from typing import Any

from fleettrain.data.adapters.loader import SAMPLED_ROWS
from fleettrain.data.adapters.stream import Stream
from fleettrain.data.digests import alike
from fleettrain.data.plan import Plan, Reader
from fleettrain.data.probing import PROBED_ROWS, steady_fields
from fleettrain.data.reach import one_shot
from fleettrain.distributed.group import Group
from fleettrain.errors import DataError


def identify(reader: Reader, group: Group) -> dict[str, Any]:
    """On every rank: plain values that stand for the data, the same on all of them.

    "one_shot" is true for data that cannot be read again from its start.
    """
    found = reader.fingerprint()
    ranks = group.gather(
        {"rows": reader.count(), **(_first_batch(reader) if found is None else found)}
    )
    names = [name for name in ranks[0] if all(rank.get(name) is not None for rank in ranks)]
    agreed = {name: ranks[0][name] for name in names}
    if isinstance(reader, Stream) and any(difference(ranks[0], rank) for rank in ranks):
        # Shares compare only with those of as many ranks.
        shares = {f"{n} on {group.size} ranks": [rank[n] for rank in ranks] for n in names}
        return {**shares, "one_shot": agreed.get("one_shot")}
    return {n: value for n, value in agreed.items() if all(alike(value, r[n]) for r in ranks)}


def _first_batch(reader: Reader) -> dict[str, Any]:
    def read() -> list[Any]:
        with closing(reader.batches(Plan(2 * PROBED_ROWS))) as batches:
            return [batch.data for batch in islice(batches, 1)]

    if one_shot(reader):
        return {}
    return {f"{name} of the first batch": v for name, v in steady_fields(reader, read).items()}


def difference(saved: dict[str, Any], present: dict[str, Any]) -> str | None:
    """A clause such as "it has 90 rows, not 100" if the two are other data, and else None."""
    both = [name for name in saved if saved[name] is not None and present.get(name) is not None]
    names = [name for name in both if not alike(saved[name], present[name])]
    if "rows" in names:
        return f"it has {present['rows']} rows, not {saved['rows']}"
    return f"it differs in {names[0]}" if names else None


def check_ranks(reader: Reader, group: Group) -> None:
    """On every rank: refuse data that the Trainer is to shard, but that differs between ranks."""
    if group.size == 1 or isinstance(reader, Stream):  # streams are compared as they are read
        return
    own = {"rows": reader.count(), **(reader.fingerprint() or {})}
    own.pop(SAMPLED_ROWS, None)  # so are samplers, which may shard
    ranks = group.gather(own)
    if len(set(counts := [rank["rows"] for rank in ranks])) > 1:
        fault = f"the ranks hold different numbers of rows: {counts}"
    else:
        causes = [(number, difference(ranks[0], rank)) for number, rank in enumerate(ranks)]
        faults = (f"rank {n} holds other data than rank 0: {why}" for n, why in causes if why)
        if not (fault := next(faults, "")):
            return
    raise DataError(
        f"{fault}. Give every rank the whole data in one order, as the Trainer shards it: seed any "
        "split, shuffle or random data (random_state=0, np.random.seed(0), paddle.seed(0)), and "
        "take out the script's own sharding. To keep a share for each rank, pass it as an "
        "IterableDataset with sharded=True."
    )

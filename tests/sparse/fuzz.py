"""Damaged requests for a server. `python -m tests.sparse.fuzz SECONDS` keeps sending them."""

import random
import sys
import time
from collections import Counter

import numpy as np

from fleettrain.sparse.service import wire
from fleettrain.sparse.service.remote import RemoteTable
from fleettrain.sparse.service.transport import CALL, TOKEN_KEY, grpc
from fleettrain.sparse.table.distribution import Distribution
from fleettrain.sparse.table.protocol import Counts, Rows, Spec
from fleettrain.sparse.table.rules import Rule
from tests.sparse.service import TRANSPORT, connected, serving

IDS, ROWS, USAGE = np.arange(3), np.ones((3, 2), "f4"), np.ones((3, 2), "u4")
STATE, RULE = np.ones((3, 4), "f4"), Rule("adam", 0.1, beta1=0.9, beta2=0.9, epsilon=1e-8)
OPERATIONS = [
    ("open", "t", Spec(2)),
    ("restart", "t", 2, 0.0, 0),
    ("read", "t", IDS, True),
    ("export", "t", IDS, 0.0),
    ("chunk", "t", 0),
    ("write", "t", Rows(IDS, ROWS, STATE, USAGE)),
    ("assign", "t", IDS, ROWS, 0.0),
    ("prune", "t", 1, 5),
    ("has", "t", IDS),
    ("count", "t", IDS + 5, USAGE[:, 0], 0.0),
    ("write_waiting", "t", Counts(IDS + 9, USAGE[:, 0], USAGE[:, 1])),
    ("waiting_chunk", "t", 0),
    ("stage_counts", "t", IDS, USAGE[:, 0]),
    ("stage", "t", IDS, ROWS),
    ("norm", "t"),
    ("commit", "t", RULE),
    ("update", "t", IDS, ROWS, RULE),
    ("compensate", "t", IDS, ROWS, ROWS, RULE, 0.5),
    ("merge", "t", Rows(IDS, ROWS, STATE, USAGE), 4),
    ("status", "t"),
    ("checksum", "t"),
    ("open", "t", Spec(2, distribution=Distribution(0.0, 1.0, -1.0, 2.0))),
    ("agree", 1, True, ["stop"]),
]
ODD = [None, -1, 0, 2**31, 2**64, 1e308, float("nan"), "", "t", "_table", [], [[1]], {"a": 1}]
ODD += [IDS[:0], IDS * 0, IDS[:2], ROWS.T, ROWS[:0], ROWS[0], USAGE, np.array(1), IDS / 2]


def changed(value, rng):
    if isinstance(value, (tuple, list)) and value and rng.random() < 0.9:
        items, at = list(value), rng.randrange(len(value))
        items[at : at + 1] = [changed(items[at], rng)] * rng.choice([0, 1, 1, 1, 1, 1, 2])
        return items
    return rng.choice(ODD)


def damaged(message, rng):
    data = bytearray(message)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(data) + 1)
        patch = rng.choice([rng.randbytes(1), b"9", b"-", b"[", b"", b"1e9", b"[" * 2000])
        data[at : at + rng.choice([1, 1, len(patch), 1000])] = patch
    return bytes(data)


def fuzz(seeds):
    """Count the answers by kind. The server must give one each time, and work afterwards."""
    outcomes = Counter()
    with serving() as servers, connected(servers) as client:
        RemoteTable(client, "t", Spec(2))
        member = servers[0]._membership.members[0]
        with TRANSPORT.channel(servers[0].address) as channel:
            for seed in seeds:
                rng = random.Random(seed)
                operations = [*OPERATIONS[:2], *rng.sample(OPERATIONS, 2)]
                if seed % 2:
                    operations[2] = changed(operations[2], rng)
                request = wire.encode([0, member.process, member.sequence + 1, operations])
                request = request if seed % 2 else damaged(request, rng)
                try:
                    reply = channel.unary_unary(CALL)(request, 30, [(TOKEN_KEY, "secret")])
                    outcomes["refused" if wire.decode(reply)[0] else "done"] += 1
                except grpc.RpcError as error:
                    assert error.code() == grpc.StatusCode.INVALID_ARGUMENT, (seed, error)
                    outcomes["malformed"] += 1
        client._links[0].sequence = member.sequence
        table = RemoteTable(client, "afterwards", Spec(2))
        table.update(IDS, ROWS, Rule("sgd", 1.0))
        assert np.array_equal(table.read(IDS), -ROWS)
    return outcomes


if __name__ == "__main__":
    deadline, total, start = time.monotonic() + float(sys.argv[1]), Counter(), 0
    while time.monotonic() < deadline:
        total += fuzz(range(start, start := start + 2000))
    print(dict(total))

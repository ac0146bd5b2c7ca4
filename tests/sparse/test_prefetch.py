"""How many requests a batch takes on shared tables, and that the result is that of one process."""

from pathlib import Path

import numpy as np
import paddle
import pytest
from paddle import nn

from fleettrain import FTRL, Callback, Trainer
from fleettrain.callbacks import Checkpoint
from fleettrain.core.ragged import Ragged
from fleettrain.models import SlotEmbedding, SparseEmbedding
from fleettrain.sparse.service.client import Client
from fleettrain.strategies import ParameterServer
from fleettrain.utils.patching import patched
from tests import jobs
from tests.strategies.ps_jobs import colocated

RNG, SLOTS, ROWS = np.random.default_rng(0), 4, 65  # the last batch leaves a worker without rows
IDS, LABELS = RNG.integers(40, size=(ROWS, SLOTS)), RNG.integers(2, size=ROWS)
LENGTHS = RNG.integers(1, 4, size=(ROWS, SLOTS))
LISTS = Ragged(RNG.integers(40, size=LENGTHS.sum()), LENGTHS)

#: How each model looks up slot `s` in its tables.
WAYS = {
    "each slot": lambda tables, ids, s: tables[0](ids[:, s]),
    "each table": lambda tables, ids, s: tables[s](ids[:, s : s + 1]).squeeze(1),
    "offsets": lambda tables, ids, s: tables[0](ids[:, s] + 1000 * s),
    "lists": lambda tables, ids, s: tables[s % 2](ids.pick(s)),
    "salted": lambda tables, ids, s: tables[s](ids)[:, s],
    "hashed": lambda tables, ids, s: tables[0](ids[:, s] * 7 % 23),
}


class Slots(nn.Layer):
    def __init__(self, way, **table):
        super().__init__()
        paddle.seed(0)
        self.way, self.shift, self.out = WAYS[way], 0, nn.Linear(2 * SLOTS, 2)
        table = {"per_slot": way == "salted", "init_scale": 0.5, **table}
        self.tables = nn.LayerList([SparseEmbedding(2, **table) for _ in range(SLOTS)])

    def forward(self, ids):
        slots = [(s + self.shift * (s == 0)) for s in range(SLOTS)]
        return self.out(paddle.concat([self.way(self.tables, ids, s) for s in slots], 1))


class Requests(Callback):
    def __init__(self):
        self.count, self.by_step = 0, []

    def counting(self):
        def exchange(client):
            self.count += any(link.queue for link in client._links)
            return stock(client)

        stock = Client._exchange
        return patched(Client, "_exchange", exchange)

    def on_step_start(self, state):
        self.count = 0

    def on_step_end(self, state):
        self.by_step.append(self.count)


class Shift(Callback):
    """The model stops using a slot for a while, so what was learned in that time goes wrong."""

    def on_step_start(self, state):
        state.model.shift = int(state.step < 4)


def trained(model, data=IDS, *callbacks, make=None, mode="sync", **limits):
    requests = Requests()
    optimizer = (make or paddle.optimizer.Adagrad)(0.1, parameters=model.parameters())
    strategy, callbacks = ParameterServer(mode), [requests, *callbacks]
    trainer = Trainer(model, optimizer, strategy=strategy, callbacks=callbacks, progress=False)
    with requests.counting():
        trainer.fit((data, LABELS), batch_size=8 // trainer.world_size, **limits)
        result = {"steps": requests.by_step}
        for name, call in ("evaluate", trainer.evaluate), ("predict", trainer.predict):
            call((data, LABELS), 16 // trainer.world_size)
            requests.count = 0
            result["output"] = call((data, LABELS), 16 // trainer.world_size)
            result[name] = requests.count
    tables = [each for each in model.sublayers() if isinstance(each, SparseEmbedding)]
    result["ids"] = [[table.rows()[0].tolist(), table.num_waiting] for table in tables]
    return result


def clipped(rate, parameters):
    return FTRL(rate, parameters, l1=0.01, grad_clip=nn.ClipGradByGlobalNorm(0.1))


def scenarios(folder):
    found = {way: trained(Slots(way), LISTS if way == "lists" else IDS) for way in WAYS}
    found["changing"] = trained(Slots("each table"), IDS, Shift())
    found["clipped"] = trained(Slots("each table"), make=clipped)
    paddle.seed(0)
    found["dimensions"] = trained(nn.Sequential(SlotEmbedding([1, 2, 3, 2]), nn.Linear(8, 2)))

    def filtered():
        model = Slots("each slot", min_count=4, max_age=4)
        model.tables[0].set_rows([3, 77], np.ones((2, 2)))
        return model

    trained(filtered(), IDS, Checkpoint(Path(folder)), max_steps=5)
    found["filtered"] = trained(model := filtered(), IDS, Checkpoint(Path(folder)), max_steps=14)
    model.tables[0].set_rows(np.arange(40), np.arange(80).reshape(40, 2) / 80)
    found["set on shards"] = trained(model, max_steps=3)
    for mode in ("async", "geo"):
        found[mode] = trained(Slots("each table", min_count=2), make=FTRL, mode=mode)
    return found


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    shared = jobs.call(scenarios, colocated(2), str(tmp_path_factory.mktemp("shared")))
    return scenarios(tmp_path_factory.mktemp("alone")), shared[0]


def test_the_results_are_those_of_one_process(results):
    alone, shared = results
    for name in alone:
        assert shared[name]["ids"] == alone[name]["ids"], name
        if name not in ("async", "geo"):
            np.testing.assert_allclose(shared[name]["output"], alone[name]["output"], 0, 2e-5, name)


def test_after_the_first_step_one_request_reads_and_one_writes(results):
    shared = results[1]
    for name in ("each slot", "each table", "offsets", "lists", "salted", "dimensions"):
        assert shared[name]["steps"][0] > 3, name
        assert shared[name]["steps"][1:] == [2] * 8, name
        assert (shared[name]["evaluate"], shared[name]["predict"]) == (5, 5), name
    assert shared["clipped"]["steps"][1:] == [3] * 8
    assert set(shared["filtered"]["steps"][1:]) <= {1, 2}
    assert max(shared["async"]["steps"][1:]) == 2
    assert shared["geo"]["steps"][1:5] == [2, 2, 3, 2]  # the rows, the counts, and the exchange


def test_a_wrong_forecast_costs_a_request_and_is_revised(results):
    assert results[1]["changing"]["steps"][1:] == [2, 2, 2, 3, 2, 2, 2, 2]
    assert max(results[1]["hashed"]["steps"]) <= SLOTS + 2

"""Two ranks hold one model, and take the step of one big batch whatever the loss reduces by."""

import re

import numpy as np
import paddle
import pytest
from paddle import nn

from fleettrain import Callback, Trainer
from fleettrain.callbacks import Checkpoint
from fleettrain.core.weights import get_weights
from fleettrain.errors import ConfigError
from fleettrain.strategies import DataParallel, ParameterServer, Static
from tests import jobs, simulated
from tests.strategies import static_cases as cases
from tests.strategies.ps_jobs import colocated
from tests.strategies.static_cases import BATCH, ROWS, X, Y, assert_close

#: One object of each serves every Trainer. With plain SGD, an average in each step changes nothing.
STRATEGIES = {
    "default": None,
    "sharded": DataParallel(shard_optimizer=True),
    "local SGD": DataParallel(local_sgd_steps=1),
    "static": Static(),
}
SUMS = [(name, accumulate) for name in STRATEGIES for accumulate in (1, 3)]


class Losses(Callback):
    def __init__(self):
        self.seen = []

    def on_step_end(self, state):
        self.seen.append(state.loss)


def sgd(model):
    return paddle.optimizer.SGD(0.02, model.parameters())


def fit(model, data=(X, Y), epochs=1, **arguments):
    losses = Losses()
    callbacks = [losses, *arguments.pop("callbacks", ())]
    trainer = Trainer(model, sgd(model), callbacks=callbacks, progress=False, **arguments)
    trainer.fit(data, epochs=epochs, global_batch_size=BATCH, shuffle=False)
    return get_weights(model), losses.seen


def plain_loop(model, loss, batch):
    optimizer, losses = sgd(model), []
    for start in range(0, ROWS, batch):
        x, y = (paddle.to_tensor(field[start : start + batch]) for field in (X, Y))
        (value := loss(model(x), y)).backward()
        optimizer.step()
        optimizer.clear_grad()
        losses.append(value.item())
    return get_weights(model), losses


def summed(name, accumulate):
    loss = nn.CrossEntropyLoss(reduction="sum")
    return fit(cases.mlp(), loss=loss, strategy=STRATEGIES[name], accumulate=accumulate)


def assert_summed(result, accumulate):
    expected = plain_loop(cases.mlp(), nn.CrossEntropyLoss(reduction="sum"), BATCH * accumulate)
    assert_close(result[0], expected[0])
    assert result[1] == pytest.approx(expected[1], abs=1e-4)


def frozen_layers():
    model = cases.mlp(nn.BatchNorm1D(8), nn.Dropout(0.5), nn.BatchNorm(8))
    for index in (1, 2, 3):
        model[index].eval()
    model[1]._mean.set_value(np.full(8, 0.3, "float32"))
    return model


def assert_frozen(result):
    assert_close(result[0], plain_loop(frozen_layers(), nn.CrossEntropyLoss(), BATCH)[0])


class Buffered(nn.Layer):
    def __init__(self, rank):
        super().__init__()
        paddle.seed(rank)
        self.linear, self.unused = nn.Linear(5, 3), nn.GRU(2, 2)  # an RNN has an empty buffer
        self.register_buffer("projection", paddle.randn([5, 5]), persistable=False)
        self.turns = paddle.to_tensor(np.array([1j + rank], "complex64"))
        self.cache, self.nothing = paddle.full([rank + 1], rank), paddle.zeros([0])
        self.drift = paddle.zeros([])

    def forward(self, x):
        self.last, self.drift = x, self.drift + x.sum()
        return self.linear(x @ self.projection)


class Tempered(nn.Layer):
    def __init__(self):
        super().__init__()
        self.scale, self.shift = self.create_parameter([3]), paddle.randn([3])

    def forward(self, output, label):
        return nn.functional.cross_entropy(output * self.scale + self.shift, label)


def buffers(rank):
    model, loss, x = Buffered(rank), Tempered(), X[:20].copy()
    trainer = Trainer(model, sgd(model), loss=loss, progress=False)
    trainer.fit((x, Y[:20]), batch_size=5, shuffle=False)
    shared = model.projection, model.drift, model.turns.real(), loss.scale, loss.shift
    return {"shared": [t.numpy().tolist() for t in shared], "cache": model.cache.tolist(), "x": x}


def mismatch(model):
    with pytest.raises(ConfigError) as error:
        Trainer(model).evaluate((X, Y))
    return str(error.value)


def tagged(*callbacks, epochs):
    return fit(cases.Tagger(), cases.TAGS, epochs, callbacks=callbacks, accumulate=2)[0]


class Looked(nn.Layer):
    def __init__(self):
        super().__init__()
        paddle.seed(0)
        self.linear, self.table = nn.Linear(5, 3), None

    def forward(self, x):
        ids = (x[:, 0] > 0).astype("int64")
        return self.linear(x) + (self.table(ids) if self.table else 0)


def with_a_late_table(sparse):
    model = Looked()
    trainer = Trainer(model, sgd(model), strategy=ParameterServer(), progress=False)
    trainer.fit((X, Y), global_batch_size=BATCH, shuffle=False)
    model.table = nn.Embedding(2, 3, sparse=sparse, weight_attr=nn.initializer.Constant(0))
    trainer.state.optimizer = sgd(model)
    trainer.fit((X, Y), global_batch_size=BATCH, shuffle=False)
    return get_weights(model)


def two_ranks(folder):
    rank = Trainer(cases.mlp()).rank
    tagged(Checkpoint(folder), epochs=1)
    return {
        **{case: summed(*case) for case in SUMS},
        "buffers": buffers(rank),
        "shapes": mismatch(nn.Linear(5, 3 + rank)),
        "names": mismatch(nn.Linear(5, 3, bias_attr=None if rank else False)),
        "frozen": fit(frozen_layers(), strategy=DataParallel(sync_batch_norm=True)),
        "resumed": [tagged(Checkpoint(folder), epochs=2), tagged(epochs=2)],
        "late table": with_a_late_table(sparse=True),
    }


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return jobs.call(two_ranks, colocated(2), str(tmp_path_factory.mktemp("checkpoints")))


@pytest.mark.parametrize(("name", "accumulate"), SUMS)
def test_a_summed_loss_adds_up_over_micro_batches_and_ranks(ranks, name, accumulate):
    for result in [summed(name, accumulate), *(rank[name, accumulate] for rank in ranks)]:
        assert_summed(result, accumulate)


def test_unsaved_buffers_and_the_loss_are_the_main_ranks(ranks):
    first, second = (rank["buffers"] for rank in ranks)
    assert first["shared"] == second["shared"]
    assert first["shared"][0] == Buffered(0).projection.tolist()
    assert (first["cache"], second["cache"]) == ([0], [1, 1])


def test_a_buffer_that_holds_a_batch_leaves_the_data_alone(ranks):
    np.testing.assert_array_equal(ranks[1]["buffers"]["x"], X[:20])


def test_different_models_are_named_on_every_rank(ranks):
    for rank in ranks:
        assert re.search(r"weight is \w+ \[5, 3\] on rank 0 and \w+ \[5, 4\]", rank["shapes"])
        assert "different models: bias is missing on rank 0" in rank["names"]


def test_sync_batch_norm_respects_eval_mode(ranks):
    assert_frozen(ranks[1]["frozen"])


def test_static_respects_eval_mode():
    assert_frozen(fit(frozen_layers(), strategy=Static()))


def test_stated_weights_resume_exactly(ranks):
    assert_close(*ranks[1]["resumed"], 0)


def test_a_table_that_appears_between_fits_is_trained(ranks):
    assert_close(ranks[1]["late table"], with_a_late_table(sparse=False))
    assert ranks[1]["late table"]["table.weight"].any()


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_steady_weight_per_row_needs_no_rescaling(monkeypatch, accumulate):
    def loss(output, label):
        return {"loss": nn.functional.cross_entropy(output, label), "weight": 50176 * len(label)}

    scaled, stock = [], paddle.Tensor.scale_
    monkeypatch.setattr(paddle.Tensor, "scale_", lambda *a: scaled.append(0) or stock(*a))
    model = cases.mlp()
    weights, _ = fit(model, loss=loss, accumulate=accumulate)
    assert len(scaled) == len(model.parameters()) * (accumulate > 1)  # in the first step only
    assert_close(weights, plain_loop(cases.mlp(), nn.CrossEntropyLoss(), BATCH * accumulate)[0])


def padded(device):
    """The last batch is all padding: 0/0 for the script's own loss, and 0 for the default one."""
    labels, results = np.where(cases.MASK, cases.TOKENS, -100), []
    for accumulate in (1, 2):
        paddle.set_device("cpu")
        own, default = cases.Tagger(), nn.Embedding(9, 9)  # the first sets the seed
        for model, data in [(own, cases.TAGS), (default, (cases.TOKENS, labels))]:
            results.append(fit(model, data, accumulate=accumulate, device=device))
    return results


def test_a_weight_that_stays_on_the_device_gives_the_steps_of_the_cpu():
    found = jobs.call(padded, [simulated.variables()], "sim")[0]
    for (weights, losses), expected in zip(found, padded("cpu"), strict=True):
        assert_close(weights, expected[0])
        assert losses == pytest.approx(expected[1], abs=1e-5)


def test_a_row_sparse_gradient_is_weighted_too():
    class Functional(nn.Embedding):
        def forward(self, ids):
            return nn.functional.embedding(ids, self.weight, sparse=True)

    data, results = (cases.TOKENS, np.where(cases.MASK, cases.TOKENS, -100)), []
    for kind in (Functional, nn.Embedding):
        paddle.seed(0)
        results.append(fit(kind(9, 9), data, accumulate=2)[0])
    assert_close(*results)

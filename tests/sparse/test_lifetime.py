"""A table through loads, new optimizers and changes to the model, wherever it lives."""

import copy
import shutil
from pathlib import Path

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle import optimizer as opt
from paddle.nn import initializer as init

from fleettrain import Callback, Trainer
from fleettrain.callbacks import Checkpoint
from fleettrain.core.weights import get_weights
from fleettrain.distributed.group import Group
from fleettrain.errors import CheckpointError, ConfigError
from fleettrain.models import SparseEmbedding
from fleettrain.sparse.training.detect import table_digest
from fleettrain.sparse.training.header import checked_parts
from fleettrain.sparse.training.parts import load_parts, parts_of
from fleettrain.sparse.training.tables import Tables
from fleettrain.strategies import ParameterServer
from tests import jobs
from tests.sparse import format_1
from tests.sparse.towers import Towers, assert_close, rows
from tests.strategies import ps_jobs

FORMAT_1 = Path(__file__).with_name("format-1")


class Net(nn.Layer):
    def __init__(self, dim=2, **table):
        super().__init__()
        self.table = SparseEmbedding(dim, **table)
        self.bias = self.create_parameter([1], is_bias=True)

    def forward(self, ids):
        return self.table(ids) + self.bias

    def loss(self, output, label):
        return output.mean()


def trainer(model, kind=opt.Adam, rate=0.1, **options):
    optimizer = kind and kind(learning_rate=rate, parameters=model.parameters())
    return Trainer(model, optimizer, progress=False, **options)


def fit(made, *ids, size=2, **options):
    """By default, a step for each id, in which two workers both see it."""
    ids = np.repeat(ids, 2) if size == 2 else np.array(ids)
    made.fit((ids, np.zeros(len(ids))), global_batch_size=size, shuffle=False, **options)
    return made


def survivors(model):
    """The ids that are left as ever younger rows are dropped."""
    left, model = [], copy.deepcopy(model)  # or a worker that is ahead would prune for both
    for age in (5, 4, 3, 2, 1):
        model.table.prune(max_age=age)
        left.append(model.table.rows()[0].tolist())
    return left


def aged(folder):
    fit(trainer(Net(init_scale=0)), 1, 2).save(folder / "aged")
    model = Net(init_scale=0)
    second = trainer(model)
    second.load(folder / "aged")
    fit(second, 3)
    first_step = model.table.rows()[1][2]
    fit(second, 2)
    fit(trainer(model, opt.Momentum), 4).save(folder / "aged")
    counted = Net()
    trainer(counted).load(folder / "aged")
    digests = table_digest(model), table_digest(counted)
    counted = copy.deepcopy(counted)
    counted.table.prune(min_count=2)
    found = {"first_step": first_step, "counted": counted.table.rows()[0], "digests": digests}
    return {**found, "survivors": survivors(model)}


def aged_in_geo():
    model = Net()
    for ids in ((1, 2), (3, 2), (4,)):
        fit(trainer(model, strategy=ParameterServer("geo", geo_steps=1)), *ids)
    return survivors(model)


def drawn(initializer, count=40, dim=2):
    model = Net(dim, weight_attr=paddle.ParamAttr(initializer=initializer))
    fit(trainer(model, opt.SGD, 0.0), *range(count), size=count)
    return model


def replaced():
    model = Net()
    made = fit(trainer(model, None), 1)
    model.table = SparseEmbedding(2, init_scale=0)
    fit(made, 5)
    return model.table.rows()


def late():
    model = Net()
    model.table = nn.Embedding(9, 2)
    made = fit(trainer(model, None), 1)
    model.table = SparseEmbedding(2)
    return fit(made, 6).model.table.rows()[0]


def refused(folder):
    model = Net(per_slot=True)
    made = fit(trainer(model), 8)
    before = {**get_weights(model), "rows": model.table.rows()[1]}
    with pytest.raises(CheckpointError) as refusal:
        made.load(folder / "aged")
    return str(refusal.value), before, {**get_weights(model), "rows": model.table.rows()[1]}


def everything(folder):
    model = drawn(init.TruncatedNormal(0.5, 0.25))
    return {
        **aged(Path(folder)),
        "geo": aged_in_geo(),
        "drawn": (model.table.rows()[1], table_digest(model)),
        "replaced": replaced(),
        "late": late(),
        "refused": refused(Path(folder)),
    }


LAUNCHES = {
    "alone": None,
    "sharded": lambda: ps_jobs.colocated(2),
    "server": lambda: ps_jobs.with_servers(1, 1),
}


@pytest.fixture(scope="module", params=LAUNCHES)
def found(request, tmp_path_factory):
    folder, launch = str(tmp_path_factory.mktemp("job")), LAUNCHES[request.param]
    return jobs.call(everything, launch(), folder)[-1] if launch else everything(folder)


def test_ages_and_counts_outlast_loads_and_optimizers(found):
    assert found["survivors"] == found["geo"] == [[1, 2, 3, 4], [2, 3, 4], [2, 3, 4], [2, 4], [4]]
    assert found["counted"].tolist() == [2]


def test_adam_starts_its_correction_again_after_a_load(found):
    assert found["first_step"] == pytest.approx([-0.1, -0.1], 1e-4)


def test_first_values_and_digests_are_the_same_anywhere(found):
    model = drawn(init.TruncatedNormal(0.5, 0.25))
    assert np.array_equal(found["drawn"][0], model.table.rows()[1])
    assert found["drawn"][1] == table_digest(model) != found["digests"][0] == found["digests"][1]


def test_a_replaced_table_learns(found):
    ids, weights = found["replaced"]
    assert ids.tolist() == [5] and (weights < 0).all()


def test_a_first_table_that_comes_late_learns_too(found):
    assert found["late"].tolist() == [6]


def test_the_scripts_optimizer_cannot_miss_a_replaced_table():
    made = fit(trainer(Net()), 1)
    made.model.table = SparseEmbedding(2)
    with pytest.raises(ConfigError, match="optimizer"):
        fit(made, 5)


def test_a_refused_load_changes_nothing(found):
    message, before, after = found["refused"]
    assert "per_slot=False, but has per_slot=True" in message
    assert_close(after, before, 0)


def test_a_continued_checkpoint_keeps_ages_and_adams_count(tmp_path):
    whole = fit(trainer(Net(init_scale=0)), 1, 2, 3, 2, 4).model
    for day in ((1, 2), (3, 2), (4,)):
        checkpoint = Checkpoint(tmp_path, new_data="continue")
        model = fit(trainer(Net(init_scale=0), callbacks=[checkpoint]), *day).model
    assert table_digest(model) == table_digest(whole)
    assert survivors(model) == survivors(whole)


def test_a_checkpoint_keeps_ages_that_are_older_than_its_optimizer(tmp_path):
    fit(trainer(Net()), 1, 2).save(tmp_path / "saved")
    results = []
    for folder, steps in (("whole", 3), ("broken", 1), ("broken", 3)):
        made = trainer(Net(), callbacks=[Checkpoint(tmp_path / folder)])
        made.load(tmp_path / "saved")
        fit(made, 3, 2, 4, max_steps=steps)
        results.append((made.model.table.rows()[1].tolist(), survivors(made.model)))
    assert results[2] == results[0]
    assert results[2][1] == [[1, 2, 3, 4], [2, 3, 4], [2, 3, 4], [2, 4], [4]]


def step(tables, *layers):
    tables.begin_step()
    sum(layer(np.array([1])).sum() for layer in layers).backward()
    tables.update(1.0)


def test_state_of_another_optimizer_is_dropped_with_its_count():
    old, new = SparseEmbedding(1, init_scale=0), SparseEmbedding(1)
    before, after = Tables(old, 0, Group(), None), Tables(new, 0, Group(), None)
    with before.training(opt.Momentum(0.0, parameters=old.parameters()), False):
        step(before, old), step(before, old)
    with after.training(opt.Adam(0.1, parameters=new.parameters()), False):
        load_parts(after, parts_of(before, with_optimizer=True))
        step(after, new)
    assert new.rows()[1].item() == pytest.approx(-0.1, 1e-4)


def test_each_table_follows_the_optimizer_that_holds_it():
    model = nn.LayerList([SparseEmbedding(1, init_scale=0)])
    tables = Tables(model, 0, Group(), None)
    model.append(SparseEmbedding(1, init_scale=0))
    optimizers = [opt.SGD(rate, model[i].parameters()) for i, rate in enumerate((1.0, 2.0))]
    with tables.training(optimizers, False):
        step(tables, *model)
    assert [layer.rows()[1].item() for layer in model] == [-1, -2]
    both = tables.training([*optimizers, opt.SGD(1.0, model.parameters())], False)
    with pytest.raises(ConfigError, match="Two optimizers hold the table '0'"), both:
        pass


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: Net(pooling="mean"), "pooling='sum', but has pooling='mean'"),
        (lambda: Net(3, padding_idx=0), "2 columns, but has 3; and with padding_idx=None, but"),
        (lambda: nn.Sequential(Net()), "have no table '0.table'"),
        (lambda: nn.Linear(1, 1), "this one has no table 'table'"),
    ],
)
def test_saved_tables_must_fit_the_model(other, message):
    parts = list(parts_of(Tables(Net(), 0, Group(), None), with_optimizer=False))
    with pytest.raises(CheckpointError, match=message):
        checked_parts(other(), parts, resuming=False)
    assert list(checked_parts(Net(init_scale=1, max_bytes=999), parts, resuming=False)) == parts


def test_a_dense_embedding_takes_the_weights_of_a_sparse_one_but_not_its_state():
    model = Towers(True)
    trainer(model).fit(rows())
    parts = list(parts_of(Tables(model, 0, Group(), None), with_optimizer=True))
    assert len(list(checked_parts(Towers(False), parts, resuming=False))) == 3
    with pytest.raises(CheckpointError, match="'first' was trained with sparse=True"):
        checked_parts(Towers(False), parts, resuming=True)


def test_the_first_format_loads_and_resumes_bit_for_bit(tmp_path):
    def contents(made):
        ids, weights = made.model.table.rows()
        made.model.table.prune(max_age=2)
        young = made.model.table.rows()[0]
        return {**get_weights(made.model), "ids": ids, "rows": weights, "young": young}

    loaded = format_1.trainer()
    loaded.load(FORMAT_1 / "saved")
    assert_close(contents(loaded), contents(format_1.fit(4)), 0)
    shutil.copytree(FORMAT_1 / "checkpoints", tmp_path / "run")
    steps = []

    class Count(Callback):
        def on_step_start(self, state):
            steps.append(state.step)

    resumed = format_1.fit(8, Checkpoint(tmp_path / "run"), Count())
    assert steps == [4, 5, 6, 7]
    assert_close(contents(resumed), contents(format_1.fit(8)), 0)


@pytest.mark.parametrize(
    "initializer",
    [
        init.Constant(0.0),
        init.Constant(0.3),
        init.Uniform(-0.5, 0.5),
        init.Uniform(1.0, 3.0),
        init.Normal(-1.0, 0.5),
        init.TruncatedNormal(1.0, 0.5),
        init.TruncatedNormal(0.0, 3.0),
    ],
)
def test_first_values_are_distributed_as_paddles(initializer):
    paddle.seed(0)
    expected = paddle.create_parameter(
        [100_000], "float32", default_initializer=initializer
    ).numpy()
    model, shares = drawn(initializer, 1000, 100), np.linspace(0.01, 0.99, 30)
    gap = np.quantile(model.table.rows()[1], shares) - np.quantile(expected, shares)
    assert abs(gap).max() <= 0.05 * expected.std() + 1e-7
    model.eval()
    assert not model.table(np.array([-1])).numpy().any()


def test_an_initializer_leaves_the_rest_alone():
    attr = paddle.ParamAttr(initializer=init.Constant(2.0), learning_rate=0.5)
    for layer in (SparseEmbedding(1, weight_attr=attr), SparseEmbedding(1, weight_attr=attr)):
        assert layer(np.array([1])).item() == 0
        fit(trainer(layer, opt.SGD, 1.0, loss=lambda output, _: output.mean()), 1)
        assert layer.rows()[1].item() == 1.5
    with pytest.raises(ConfigError, match="XavierNormal cannot fill it"):
        SparseEmbedding(1, weight_attr=init.XavierNormal())
    with pytest.raises(ConfigError, match="drop one"):
        SparseEmbedding(1, init_scale=1, weight_attr=attr)


@pytest.mark.parametrize("way", ["left out", "not trainable"])
def test_a_table_that_cannot_learn_must_be_loaded(way, tmp_path):
    source = fit(trainer(Net()), 1, 2)
    source.save(tmp_path)
    model = Net(weight_attr=paddle.ParamAttr(trainable=way == "left out"))
    parameters = [model.bias] if way == "left out" else model.parameters()
    made, before = Trainer(model, opt.SGD(1.0, parameters), progress=False), model.bias.item()
    with pytest.raises(ConfigError, match=r"'table' is empty and .* trainer\.load"):
        fit(made, 1)
    assert model.bias.item() == before
    made.load(tmp_path)
    fit(made, 1, 3)
    assert table_digest(model) == table_digest(source.model)
    assert model.bias.item() == pytest.approx(source.model.bias.item() - 2)


def test_an_empty_table_may_wait_for_its_turn():
    class Thaw(Callback):
        def on_step_end(self, state):
            state.model.table.handle.stop_gradient = False

    model = Net()
    optimizer = opt.SGD(1.0, model.parameters())
    model.unused, model.table.handle.stop_gradient = SparseEmbedding(1), True
    fit(Trainer(model, optimizer, callbacks=[Thaw()], progress=False), 1, 2)
    assert model.table.rows()[0].tolist() == [2]

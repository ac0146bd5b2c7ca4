"""The accelerator path, on the simulated device and, where there is one, on a GPU."""

import tempfile

import numpy as np
import paddle
import pytest
from paddle import nn

from fleettrain import Callback, Trainer
from fleettrain.compat import tensors
from fleettrain.distributed.role import Role
from fleettrain.errors import ConfigError
from fleettrain.trainer.device import choose_device
from tests import jobs, plain, simulated

DATA = plain.classes()
KINDS = ["arrays", "dataset", "stream", "loader", "tensors"]


def train_each_kind(device):
    kinds = {
        "arrays": DATA,
        "dataset": plain.Rows(*DATA),
        "stream": plain.RowStream(*DATA),
        "loader": paddle.io.DataLoader(plain.Rows(*DATA), batch_size=10, num_workers=1),
        "tensors": paddle.io.TensorDataset([paddle.to_tensor(field) for field in DATA]),
    }
    results = {}
    for name, data in kinds.items():
        paddle.set_device("cpu")
        model, again, places = plain.mlp(nn.BatchNorm1D(8)), plain.mlp(nn.BatchNorm1D(8)), set()
        model.register_forward_pre_hook(lambda _, x, seen=places: seen.add(str(x[0].place)))
        optimizer = plain.momentum(model, grad_clip=nn.ClipGradByGlobalNorm(0.5))
        metrics = ["accuracy", "top5", paddle.metric.Accuracy()]
        trainer = Trainer(model, optimizer, device=device, metrics=metrics, accumulate=2)
        history = trainer.fit(data, data, epochs=2, batch_size=10, shuffle=False)
        with tempfile.TemporaryDirectory() as folder:
            trainer.save(f"{folder}/model")
            loaded = Trainer(again, device=device)
            loaded.load(f"{folder}/model")
        places |= {str(p.place) for p in [*model.parameters(), *again.parameters()]}
        results[name] = history[-1], loaded.predict(data), sorted(places)
    return results


def count_waits(device):
    """How often 20 steps read from the device, and how far the data runs ahead of them."""
    reads, fetched, ahead = [], [], []

    class Counted(plain.Rows):
        def __getitem__(self, row):
            fetched.append(row)
            return super().__getitem__(row)

    class Watch(Callback):
        def on_step_end(self, state):
            ahead.append(len(fetched) // 2 - state.step)
            if state.step in (2, 22):
                reads.append(f"step {state.step}")

    for name in ("numpy", "item", "__float__"):
        real = getattr(paddle.Tensor, name)

        def read(tensor, *arguments, real=real):
            if not tensor.place.is_cpu_place():
                reads.append("read")
            return real(tensor, *arguments)

        setattr(paddle.Tensor, name, read)
    Trainer(plain.mlp(), device=device, callbacks=[Watch()]).fit(Counted(*DATA), batch_size=2)
    return reads.index("step 22") - reads.index("step 2") - 1, ahead[:20]


def everything(device):
    return train_each_kind(device), count_waits(device)


@pytest.fixture(scope="module", params=["sim", pytest.param("gpu", marks=pytest.mark.gpu)])
def run(request):
    variables = simulated.variables() if request.param == "sim" else {}
    return request.param, *jobs.call(everything, [variables], request.param)[0]


@pytest.fixture(scope="module")
def on_cpu():
    return train_each_kind("cpu")


@pytest.mark.parametrize("kind", KINDS)
def test_a_device_gives_the_results_of_the_cpu(run, on_cpu, kind):
    device, results, _ = run
    entry, predictions, places = results[kind]
    assert places == [f"Place({device}:0)"]
    assert entry == pytest.approx(on_cpu[kind][0], abs=1e-4)
    np.testing.assert_allclose(predictions, on_cpu[kind][1], atol=1e-4)


def test_a_step_reads_only_what_guards_the_update_and_the_next_batch_is_ready(run):
    reads, ahead = run[2]
    assert reads == 20
    assert ahead == [1] * 20


def evaluate_on_ranks():
    trainer = Trainer(plain.mlp(), device="sim:0")
    return trainer.evaluate(DATA, 5), paddle.distributed.get_backend(), paddle.get_device()


def test_ranks_on_devices_exchange_their_metrics_on_the_host():
    """The simulated device has no collectives of its own, so any use of them would fail."""
    variables = [{**own, **simulated.variables()} for own in jobs.rank_variables(2)]
    expected = Trainer(plain.mlp()).evaluate(DATA)
    for results, backend, device in jobs.call(evaluate_on_ranks, variables):
        assert results == pytest.approx(expected, abs=1e-6)
        assert (backend.lower(), device) == ("xccl", "sim:0")


@pytest.mark.parametrize(
    ("name", "selected", "local_rank", "gpus", "expected"),
    [
        ("auto", None, 1, 0, "cpu"),
        ("auto", None, 3, 4, "gpu:3"),
        ("auto", None, 3, 1, "gpu:0"),
        ("auto", "2", 0, 4, "gpu:2"),
        ("cpu", "2", 0, 4, "cpu"),
        ("gpu:1", "2", 0, 4, "gpu:1"),
    ],
)
def test_each_rank_gets_its_own_gpu(monkeypatch, name, selected, local_rank, gpus, expected):
    monkeypatch.setenv("FLAGS_selected_gpus", selected or "")
    assert choose_device(name, Role(local_rank=local_rank), gpus) == expected


def test_more_ranks_than_gpus():
    with pytest.raises(ConfigError, match="2 GPUs"):
        choose_device("auto", Role(local_rank=2), 2)


def test_tensors_share_memory_on_the_way_in_and_bfloat16_comes_out_as_numbers():
    array = np.array([1.5, -2.0], "float32")
    tensor = tensors.wrap(array)
    assert tensor.data_ptr() == array.ctypes.data
    np.testing.assert_array_equal(tensors.to_numpy(tensor.astype("bfloat16")), array)

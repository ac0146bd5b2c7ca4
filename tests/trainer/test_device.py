"""The accelerator path, on the simulated device and, where there is one, on a GPU."""

import tempfile
from contextlib import ExitStack, contextmanager

import numpy as np
import paddle
import pytest
from paddle import nn

from fleettrain import Callback, Trainer
from fleettrain.callbacks import AMP, EMA
from fleettrain.compat import flags, tensors, upload
from fleettrain.compat.upload import QueuedUploader
from fleettrain.data import ImageFolder
from fleettrain.data.plan import Batch
from fleettrain.distributed.role import Role
from fleettrain.errors import ConfigError, NonFiniteError
from fleettrain.models import Bert
from fleettrain.trainer import feed
from fleettrain.trainer.device import choose_device
from fleettrain.utils.patching import patched
from tests import jobs, plain, simulated
from tests.callbacks.test_amp import NO_KERNEL
from tests.data.images import pictures

DATA = plain.classes()
SEARCH = "FLAGS_cudnn_exhaustive_search"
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


@contextmanager
def noting_reads(reads):
    """Note the name of each method that reads from the device."""
    with ExitStack() as stack:
        for name in ("numpy", "item", "__float__"):
            real = getattr(paddle.Tensor, name)

            def read(tensor, *arguments, real=real, name=name):
                if not tensor.place.is_cpu_place():
                    reads.append(name)
                return real(tensor, *arguments)

            stack.enter_context(patched(paddle.Tensor, name, read))
        yield


class Spoiler(Callback):
    def on_gradients(self, state):
        if state.step == 9:
            state.gradients()[0].scale_(float("nan"))


def count_reads(device):
    """What 6 steps of each kind read from the device, and what a whole evaluation does."""
    reads, results = [], {}

    class Marks(Callback):
        def on_step_end(self, state):
            state.log("rate", paddle.ones([]))
            reads.append(state.step)

    def fit(name, model, data=DATA, callbacks=(), **options):
        reads.clear()
        callbacks = [*callbacks, Marks()]
        trainer = Trainer(model, device=device, callbacks=callbacks, progress=False, **options)
        trainer.fit(data, batch_size=2, max_steps=8)
        steps = reads[reads.index(2) : reads.index(8)]
        results[name] = [read for read in steps if isinstance(read, str)], "item" in reads
        return trainer

    model, clip = plain.mlp(), nn.ClipGradByGlobalNorm(0.1)
    ids = np.random.default_rng(0).integers(1, 9, (16, 5))
    texts = {"input_ids": ids, "attention_mask": (ids > 2) * 1, "label": ids[:, 0] % 2}
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 9}
    with noting_reads(reads):
        fit("clipped", model, optimizer=plain.momentum(model, grad_clip=clip), accumulate=2)
        fit("AMP", plain.mlp(), callbacks=[AMP(black_list=NO_KERNEL), EMA()])
        fit("Bert", Bert(2, **sizes), texts)
        trainer = fit("plain", plain.mlp(), metrics=["accuracy", "top5"])
        reads.clear()
        trainer.evaluate(DATA, 1)
        results["evaluation"] = list(reads)
    with pytest.raises(NonFiniteError, match="gradients are not finite at step 10"):
        Trainer(plain.mlp(), device=device, callbacks=[Spoiler()]).fit(DATA, batch_size=2)
    return results


def look_ahead(device):
    """How many batches have been read beyond each step, and whether cuDNN would search in it."""
    fetched, seen = [], []

    class Counted(plain.Rows):
        def __getitem__(self, row):
            fetched.append(row)
            return super().__getitem__(row)

    class Watch(Callback):
        def on_step_end(self, state):
            seen.append((len(fetched) // 2 - state.step, flags.flag_is_on(SEARCH)))

    known = flags._VALUES if flags.has_flag(SEARCH) else {SEARCH: False}
    with patched(flags, "_VALUES", known):
        trainer = Trainer(plain.mlp(), device=device, callbacks=[Watch()])
        trainer.fit(Counted(*DATA), batch_size=2, max_steps=5)
    return seen


def some_floats(pixels, rng):
    return np.ones((3, 8, 8)) if rng.random() < 0.3 else pixels


def see_images(device, folder):
    """What a hook gets of each kind of image reader, and the types that were uploaded."""

    class Doubled(ImageFolder):
        def batches(self, plan):
            for batch in super().batches(plan):
                yield Batch((2 * batch.data[0], batch.data[1]), batch.rows)

    class Look(Callback):
        def on_batch(self, state):
            seen.append(state.batch[0].numpy())

    def noting(self, array, stock=QueuedUploader.upload):
        if array.ndim == 4:
            types.add(str(array.dtype))
        return stock(self, array)

    results = {}
    for name, reader in {
        "standard": ImageFolder(folder, size=8),
        "in turn": ImageFolder(folder, size=8, transform=lambda pixels: pixels[::-1]),
        "some floats": ImageFolder(folder, size=8, transform=some_floats),
        "subclass": Doubled(folder, size=8),
    }.items():
        seen, types, model = [], set(), nn.Sequential(nn.Flatten(), nn.Linear(192, 2))
        with patched(QueuedUploader, "upload", noting):
            Trainer(model, device=device, callbacks=[Look()]).fit(reader, batch_size=3)
        results[name] = np.concatenate(seen), sorted(types)
    return results


def use_buffers(device):
    """The bytes that are pinned after each of several uses."""
    paddle.set_device(device)
    uploader, pinned, tensors = feed.uploader_for.__wrapped__(device), {}, []
    arrays = [np.full((rows, 100), rows, "float32") for rows in range(21, 41)]
    for array in arrays:
        tensors.append(uploader.upload(array))
        paddle.device.synchronize()
    pinned["one by one"] = uploader.pinned_bytes
    shown = uploader.empty((30, 100), "float32")[:2]
    uploader.upload(arrays[0])
    pinned["one is shown"] = uploader.pinned_bytes
    del shown
    answers = iter([False] * 9)
    with patched(paddle.device.Event, "query", lambda _: next(answers, True)):
        uploader.upload(arrays[0])
        pinned["all are being copied"] = uploader.pinned_bytes
        with patched(upload, "_ENOUGH_BYTES", 1):
            uploader.upload(arrays[0])
    pinned["at the limit"] = uploader.pinned_bytes
    arrays += [np.array(True), np.zeros((0, 2), "int64"), np.arange(6).reshape(2, 3).T]
    tensors += map(uploader.upload, arrays[-3:])
    for tensor, array in zip(tensors, arrays, strict=True):
        np.testing.assert_array_equal(tensor.numpy(), array, strict=True)
    return pinned


def everything(device, folder):
    if device == "sim":
        feed.uploader_for = simulated.queued_uploader
    return {
        "kinds": train_each_kind(device),
        "reads": count_reads(device),
        "ahead": look_ahead(device),
        "images": see_images(device, folder),
        "pinned": use_buffers(f"{device}:0"),
    }


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("pictures")
    for number in range(20):
        pictures.save(root / "ab"[number % 2] / f"{number}.jpg", pictures.picture(12, 16, number))
    return str(root)


@pytest.fixture(scope="module", params=["sim", pytest.param("gpu", marks=pytest.mark.gpu)])
def run(request, folder):
    variables = simulated.variables() | simulated.NO_VIEWS if request.param == "sim" else {}
    return {"device": request.param, **jobs.call(everything, [variables], request.param, folder)[0]}


@pytest.fixture(scope="module")
def on_cpu():
    return train_each_kind("cpu")


@pytest.mark.parametrize("kind", KINDS)
def test_a_device_gives_the_results_of_the_cpu(run, on_cpu, kind):
    entry, predictions, places = run["kinds"][kind]
    assert places == [f"Place({run['device']}:0)"]
    assert entry == pytest.approx(on_cpu[kind][0], abs=1e-4)
    np.testing.assert_allclose(predictions, on_cpu[kind][1], atol=1e-4)


@pytest.mark.parametrize("case", ["plain", "clipped", "AMP", "Bert"])
def test_a_step_reads_from_the_device_once_and_never_by_item(run, case):
    assert run["reads"][case] == (["numpy"] * 6, False)


def test_an_evaluation_reads_many_batches_at_once(run):
    assert len(DATA[0]) > 30
    assert run["reads"]["evaluation"] == ["numpy"] * 6  # the labels, losses and outputs, twice each


def test_the_next_batch_is_ready_and_cudnn_searches_in_the_first_step(run):
    assert run["ahead"] == [(1, True)] + [(1, False)] * 4


def test_images_travel_as_bytes_and_arrive_as_on_the_cpu(run, folder):
    for name, (expected, _) in see_images("cpu", folder).items():
        np.testing.assert_allclose(run["images"][name][0], expected, atol=1e-5, strict=True)
    assert {name: types for name, (_, types) in run["images"].items()} == {
        "standard": ["uint8"],
        "in turn": ["uint8"],
        "some floats": ["float32", "uint8"],
        "subclass": ["float32"],
    }


def test_a_pinned_buffer_is_used_again_once_it_is_neither_shown_nor_being_copied(run):
    assert {use: size / (4 * 4096) for use, size in run["pinned"].items()} == {
        "one by one": 1,
        "one is shown": 2,
        "all are being copied": 3,
        "at the limit": 3,
    }


def evaluate_on_ranks():
    model = plain.mlp()
    built_on = str(model.parameters()[0].place)
    trainer = Trainer(model, device="sim")
    return trainer.evaluate(DATA, 5), paddle.distributed.get_backend(), built_on


def test_ranks_build_on_their_own_cards_and_exchange_their_metrics_on_the_host():
    """The simulated device has no collectives of its own, so any use of them would fail."""
    variables = [{**own, **simulated.variables(cards=2)} for own in jobs.rank_variables(2)]
    expected = Trainer(plain.mlp()).evaluate(DATA)
    for rank, (results, backend, place) in enumerate(jobs.call(evaluate_on_ranks, variables)):
        assert results == pytest.approx(expected, abs=1e-6)
        assert (backend.lower(), place) == ("xccl", f"Place(sim:{rank})")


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

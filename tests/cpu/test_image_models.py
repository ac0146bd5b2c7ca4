"""Whole models on the image kernels, and `AMP` on a CPU."""

import copy

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.vision.models import resnet

from fleettrain import Trainer
from fleettrain.callbacks import AMP, Checkpoint, Recompute
from fleettrain.compat.threads import set_threads
from fleettrain.cpu import library
from fleettrain.cpu.images import recording
from fleettrain.cpu.kernel import thread_count
from fleettrain.models import ResNet50
from fleettrain.models.vision import BottleneckBlock
from fleettrain.strategies import DataParallel
from tests import jobs
from tests.callbacks.runs import At, Crashed
from tests.cpu.stand_in import bfloat16_cpu
from tests.cpu.test_images import tapes  # noqa: F401

pytestmark = [
    pytest.mark.skipif(not library.available(), reason="needs oneDNN and AVX2"),
    pytest.mark.filterwarnings("ignore:When training"),
]


def test_resnet50_gives_what_paddles_layers_give(tapes, monkeypatch):  # noqa: F811
    def results():
        y = model(x)
        return [y.numpy(), paddle.grad(y[:, 0].sum(), x)[0].numpy()]  # as for a saliency map

    model, x, seen = ResNet50(10), paddle.randn([1, 3, 40, 33]), []
    model.eval()
    x.stop_gradient = False
    whole = results()
    assert len(tapes) == 1
    model.layer2[1].register_forward_post_hook(lambda _, __, y: seen.append(y.numpy()))
    cut = results()
    assert len(tapes) == 4  # before the block, the block, and after it
    monkeypatch.setenv("FLEETTRAIN_TUNE", "0")
    paddles = results()
    assert len(tapes) == 4
    for ours, theirs in zip([*whole, *cut, seen[0]], [*paddles, *paddles, seen[1]], strict=True):
        assert np.linalg.norm(ours - theirs) < 5e-3 * np.linalg.norm(theirs)


class Narrow(resnet.ResNet):
    """Paddle's own `forward`, on few weights."""

    def __init__(self):
        nn.Layer.__init__(self)
        self.conv1, self.bn1, self.relu = (
            nn.Conv2D(3, 64, 3, bias_attr=False),
            nn.BatchNorm2D(64),
            nn.ReLU(),
        )
        self.maxpool, self.avgpool = nn.MaxPool2D(2), nn.AdaptiveAvgPool2D(1)
        self.layer1, self.layer2 = (
            nn.Sequential(BottleneckBlock(64, 16)),
            nn.Sequential(BottleneckBlock(64, 16)),
        )
        self.layer3, self.layer4 = nn.Sequential(), nn.Dropout2D(0.1)
        self.fc, self.num_classes, self.with_pool = nn.Linear(64, 4), 4, True


def own_model():
    return nn.Sequential(
        *(nn.Conv2D(3, 16, 3, 2), nn.GELU(), nn.Flatten()),
        *(nn.Linear(16 * 49, 32), nn.Tanh(), nn.Linear(32, 4)),
    )


def trained(model, *callbacks, **options):
    rng, model = np.random.default_rng(0), copy.deepcopy(model)
    data = rng.normal(size=(16, 3, 16, 16)).astype("float32"), rng.integers(0, 4, 16)
    optimizer = paddle.optimizer.SGD(0.01, model.parameters())
    trainer = Trainer(
        model, optimizer, callbacks=callbacks, device="cpu", progress=False, **options
    )
    trainer.fit(data, global_batch_size=8)
    weights = np.concatenate([each.numpy().ravel() for each in model.parameters()])
    return weights, trainer.predict(data[0], batch_size=8), model


def test_the_trainer_runs_paddles_own_resnets_on_our_kernels(tapes, monkeypatch):  # noqa: F811
    model, forward = Narrow(), resnet.ResNet.forward
    ours = trained(model)
    assert [len(steps) for steps in tapes] == [15, 1] * 2 + [15, 1] * 2
    assert resnet.ResNet.forward is forward
    np.testing.assert_array_equal(trained(model, Recompute(BottleneckBlock))[0], ours[0])
    as_a_whole = trained(nn.Sequential(model), Recompute(Narrow))
    np.testing.assert_array_equal(as_a_whole[0], ours[0])
    monkeypatch.setenv("FLEETTRAIN_TUNE", "0")
    for own, paddles in zip(ours[:2], trained(model), strict=False):
        np.testing.assert_allclose(own, paddles, atol=1e-3)


def test_a_resume_is_exact(tmp_path):
    model = Narrow()
    with pytest.raises(Crashed):
        trained(model, Checkpoint(tmp_path, 1), At(2))
    np.testing.assert_array_equal(trained(model, Checkpoint(tmp_path))[0], trained(model)[0])


def with_shared_statistics():
    paddle.seed(0)
    model = Narrow()
    model.layer4 = nn.Sequential()  # dropout depends on the rank
    return trained(model, strategy=DataParallel(sync_batch_norm=True))[:2]


def test_three_ranks_equal_one_process():
    alone = with_shared_statistics()
    for result in jobs.call(with_shared_statistics, 3):
        for own, expected in zip(result, alone, strict=True):
            np.testing.assert_allclose(own, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("make", "part"), [(own_model, [nn.Conv2D, nn.Linear]), (Narrow, "layer1.0")]
)
def test_amp_trains_in_bfloat16_and_leaves_the_model_as_it_was(make, part, capsys):
    model, stock = make(), (nn.Conv2D.forward, nn.Linear.forward)
    start = np.concatenate([each.numpy().ravel() for each in model.parameters()])
    plain = trained(model)[0]
    with bfloat16_cpu():
        weights, scores, after = trained(model, AMP(dtype="bfloat16"))
        again = trained(model, AMP(dtype="bfloat16", evaluation=True), Recompute(part))
        kept = trained(model, AMP(dtype="bfloat16", black_list=["conv2d", "matmul_v2"]))[0]
        assert "float32" not in capsys.readouterr().err
        np.testing.assert_array_equal(trained(model, AMP())[0], plain)
        assert "needs dtype='bfloat16'" in capsys.readouterr().err
    assert 1e-5 < np.linalg.norm(weights - plain) / np.linalg.norm(plain - start) < 0.05
    np.testing.assert_array_equal(kept, plain)
    np.testing.assert_allclose(again[0], weights, atol=0 if make is own_model else 1e-3)
    assert 0 < abs(again[1] - scores).max() < 0.05 * abs(scores).max()
    assert {each.dtype for each in after.parameters()} == {paddle.float32}
    assert (nn.Conv2D.forward, nn.Linear.forward) == stock


def test_several_threads_give_the_same_bits_each_time():
    def gradients():
        own = copy.deepcopy(layers)
        recording.chain(own, x).square().sum().backward()
        return np.concatenate([p.grad.numpy().ravel() for p in own.parameters() if p.trainable])

    layers = nn.Sequential(nn.Conv2D(3, 64, 3), resnet.BasicBlock(64, 64), BottleneckBlock(64, 16))
    x, before = paddle.randn([4, 3, 22, 22]), thread_count()
    alone = gradients()
    set_threads(3)
    try:
        first, second = gradients(), gradients()
    finally:
        set_threads(before)
    np.testing.assert_array_equal(first, second)
    assert np.linalg.norm(first - alone) < 0.01 * np.linalg.norm(alone)

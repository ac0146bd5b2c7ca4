from types import SimpleNamespace

import numpy as np
import paddle
import pytest
from paddle import nn

from fleettrain.callbacks import AMP
from fleettrain.compat import cudnn, flags
from fleettrain.compat.tensors import gradient
from fleettrain.models import VGG16, ResNet50
from fleettrain.models.vision import BottleneckBlock, VGGStage

SEARCH, PERSISTENT = "FLAGS_cudnn_exhaustive_search", "FLAGS_cudnn_batchnorm_spatial_persistent"


@pytest.fixture
def values(monkeypatch):
    """The flags of a GPU build."""
    found = {name: flags._VALUES[name] for name in flags._VALUES.keys()}  # noqa: SIM118
    found |= dict.fromkeys([SEARCH, PERSISTENT, "FLAGS_cudnn_deterministic"], False)
    monkeypatch.setattr(flags, "_VALUES", found)
    return found


def narrow(kind):
    """A built-in model with small layers in place of its own, which take seconds to make."""
    model = kind.__new__(kind)
    nn.Layer.__init__(model)
    stem = nn.Conv2D(3, 8, 3), nn.BatchNorm2D(8), nn.ReLU(), nn.MaxPool2D(2)
    model.avgpool, model.with_pool, model.num_classes = nn.AdaptiveAvgPool2D(2), True, 3
    if kind is VGG16:
        model.features, model.classifier = nn.Sequential(VGGStage(*stem)), nn.Linear(32, 3)
        return model
    model.conv1, model.bn1, model.relu, model.maxpool = stem
    for number in range(1, 5):
        model.add_sublayer(f"layer{number}", nn.Sequential(BottleneckBlock(8, 2)))
    model.fc = nn.Linear(32, 3)
    return model


def state_of(model, **change):
    usual = {"model": model, "device": "gpu:0", "training": True, "compiled": False}
    return SimpleNamespace(**usual | change)


def is_last(model, dtype="float16", **change):
    with AMP(dtype=dtype).around_backward(state_of(model, **change)):
        return model.conv1._data_format == "NHWC"


@pytest.mark.parametrize("kind", [ResNet50, VGG16])
def test_channels_last_gives_the_same_output_and_gradients(kind, values, monkeypatch):
    monkeypatch.setattr("fleettrain.cpu.rules.applies", lambda *_: False)  # as on a GPU
    model, images, results = narrow(kind), paddle.randn([4, 3, 10, 14]), []
    convolution = next(layer for layer in model.sublayers() if isinstance(layer, nn.Conv2D))
    shapes, stock = [], convolution.forward
    convolution.forward = lambda x: shapes.append((list(x.shape), values[PERSISTENT])) or stock(x)
    amp = AMP()
    monkeypatch.setattr(amp, "_casts", lambda state: paddle.amp.auto_cast(False))
    for training in (True, False):
        with amp.around_forward(state_of(model, training=training)):
            output = kind.__mro__[1].forward(model, images)  # Paddle's, as on a GPU
        output.square().sum().backward()
        results.append([output.numpy(), gradient(convolution.weight).numpy()])
        model.clear_gradients()
    assert shapes == [([4, 10, 14, 3], True), ([4, 3, 10, 14], False)]
    for found, expected in zip(*results, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-3 * np.abs(expected).max())


def test_the_layout_stays_where_a_script_could_see_it_or_nothing_is_gained():
    model = narrow(ResNet50)
    assert is_last(model)
    assert not is_last(model, "bfloat16") and not is_last(model, compiled=True)
    hook = model.layer2[0].conv1.register_forward_post_hook(lambda *_: None)
    assert not is_last(model)
    hook.remove()
    model.layer3.add_sublayer("own", nn.Dropout2D())
    assert not is_last(model)
    assert not is_last(narrow(type("Own", (ResNet50,), {})))


def test_the_search_gives_way(values, monkeypatch):
    def searches(layer):
        with cudnn.searching(layer):
            return values[SEARCH]

    assert searches(nn.Conv2D(1, 1, 1)) and not values[SEARCH]
    assert not searches(nn.Conv2DTranspose(1, 1, 1))
    with flags.flag_on("FLAGS_cudnn_deterministic"):
        assert not searches(nn.Conv2D(1, 1, 1))
    monkeypatch.setenv(SEARCH, "0")
    assert not searches(nn.Conv2D(1, 1, 1))

import numpy as np
import paddle
import pytest

from fleettrain.core.recipe import Schedule
from fleettrain.errors import ConfigError
from fleettrain.models import VGG16, ResNet50
from fleettrain.models.schedules import WarmUpCosine


def rates(schedule, steps):
    scheduler, found = WarmUpCosine(1, schedule), []
    for _ in range(steps):
        found.append(scheduler())
        scheduler.step()
    return found


def test_the_rate_warms_up_for_five_epochs_then_follows_a_cosine():
    cosine = (1 + np.cos(np.linspace(0, np.pi, 171))) / 2
    expected = [*np.arange(1, 11) / 10, *cosine, 0]
    assert rates(Schedule(256, 2, 180), 182) == pytest.approx(expected)


@pytest.mark.parametrize("total", [1, 2, 7, 40])
def test_a_short_run_reaches_the_peak_and_wastes_no_step(total):
    found = rates(Schedule(32, 1000, total), total)
    assert min(found) > 0 and max(found[: total // 5 + 1]) == 1


def test_a_stream_warms_up_and_then_holds_the_rate():
    found = rates(Schedule(32, None, None), 600)
    assert (found[0], set(found[499:])) == (1 / 500, {1})


def test_a_restored_schedule_takes_the_length_of_the_new_run():
    before, after = (WarmUpCosine(1, Schedule(32, 1, total)) for total in (30, 60))
    before.step(30)
    after.set_state_dict(before.state_dict())
    after.step()
    assert after() == rates(Schedule(32, 1, 60), 32)[-1] > 0.5


@pytest.fixture(scope="module")
def resnet():
    paddle.seed(0)
    return ResNet50(num_classes=2)


def test_resnet_is_paddle_visions_network(resnet):
    stock = paddle.vision.models.resnet50(num_classes=2)
    assert stock.set_state_dict(resnet.state_dict()) == ([], [])
    assert sum(isinstance(layer, resnet.recompute_layers) for layer in resnet.sublayers()) == 16


def test_the_rate_follows_the_rows_of_an_update_unless_it_is_given(resnet, monkeypatch):
    assert resnet.make_optimizer(Schedule(1024, 1, 1)).get_lr() == pytest.approx(0.4)
    monkeypatch.setattr(resnet, "lr", 0.03)
    assert resnet.make_optimizer(Schedule(1024, 1, 1)).get_lr() == 0.03


def test_a_last_batch_of_two_rows_does_not_wreck_the_weights():
    paddle.seed(0)
    model = ResNet50(num_classes=2)
    optimizer = model.make_optimizer(Schedule(32, 1, 1))
    before = model.conv1.weight.numpy().copy()
    output = model(paddle.randn([2, 3, 32, 32]))
    paddle.nn.functional.cross_entropy(output, paddle.to_tensor([0, 1])).backward()
    assert np.linalg.norm(model.conv1.weight.grad.numpy()) > 1000
    optimizer.step()
    assert np.linalg.norm(model.conv1.weight.numpy() - before) < 0.02 * np.linalg.norm(before)


def test_resnet_learns_from_scratch_in_a_few_small_steps(resnet):
    """The classes differ only in the middle, which no shortcut path sees at this size."""
    rng, steps, losses = np.random.default_rng(0), 32, []
    optimizer = resnet.make_optimizer(Schedule(8, steps, steps))
    labels = np.arange(8) % 2
    for _ in range(steps):
        images = rng.normal(0, 0.1, (8, 3, 32, 32)).astype("float32")
        images[..., 10:, 10:] += labels[:, None, None, None]
        output = resnet(paddle.to_tensor(images))
        loss = paddle.nn.functional.cross_entropy(output, paddle.to_tensor(labels))
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        optimizer._learning_rate.step()
        losses.append(float(loss))
    assert losses[0] > 0.5 and max(losses[-3:]) < 0.2, losses


def test_vgg_has_the_published_size_and_starts_undecided():
    model = VGG16(batch_norm=False)
    assert sum(int(np.prod(p.shape)) for p in model.parameters()) == 138_357_544
    assert sum(isinstance(layer, model.recompute_layers) for layer in model.sublayers()) == 5
    assert model.metrics == ["accuracy", "top5"]
    output = model(paddle.randn([2, 3, 32, 32]))
    loss = paddle.nn.functional.cross_entropy(output, paddle.to_tensor([0, 999]))
    assert float(loss) == pytest.approx(np.log(1000), abs=2)


def test_few_classes(resnet):
    assert resnet.metrics == ["accuracy"]
    with pytest.raises(ConfigError, match="num_classes must be 2 or more"):
        ResNet50(num_classes=1)

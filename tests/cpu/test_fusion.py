"""Bert and the click models on our kernels, against the same models on Paddle's."""

import numpy as np
import paddle
import pytest
from paddle import nn

from fleettrain import Trainer
from fleettrain.callbacks import Checkpoint, Recompute
from fleettrain.core.weights import get_weights
from fleettrain.cpu import kernel, rows, rules, update
from fleettrain.models import Bert
from fleettrain.models.ctr.features import mlp
from tests.cpu.stand_in import bfloat16_cpu

pytestmark = pytest.mark.skipif(not rules.usable(), reason="needs the oneDNN of Linux on x86")
SIZES = {"vocab_size": 50, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}


@pytest.fixture(autouse=True)
def used(monkeypatch):
    """The modules whose kernels have run, which they do at any size."""
    names, stock = set(), kernel.Kernel.__call__
    monkeypatch.setattr(rows, "FEWEST_VALUES", 0)
    monkeypatch.setattr(update, "FEWEST_WEIGHTS", 1)
    monkeypatch.setattr(
        kernel.Kernel, "__call__", lambda self, *args: names.add(self._module) or stock(self, *args)
    )
    return names


def texts(count=6):
    rng = np.random.default_rng(0)
    real = np.arange(11) < rng.integers(1, 12, (count, 1))
    return rng.integers(1, 50, real.shape) * real, rng.integers(3, size=count)


def bert(task="classify", dropout=0.0):
    paddle.seed(0)
    classes = None if task == "mask" else 3
    options = {"num_attention_heads": 4, "initializer_range": 0.1, **SIZES}
    return Bert(classes, task=task, dropout=dropout, **options)


def gradients(model, *inputs):
    model.clear_gradients()
    out = model(*map(paddle.to_tensor, inputs))
    paddle.sin(out).sum().backward()
    return [out.numpy(), *(p.grad.numpy() for p in model.parameters() if not p.stop_gradient)]


def assert_close(found, wanted, within=1e-4):
    most = max(np.abs(each).max() for each in wanted)
    for got, expected in zip(found, wanted, strict=True):
        np.testing.assert_allclose(got, expected, rtol=within, atol=within * most / 10)


def on_paddle(monkeypatch, used, *arguments):
    monkeypatch.setenv("FLEETTRAIN_TUNE", "0")
    used.clear()
    found = gradients(*arguments)
    assert not used
    return found


@pytest.mark.parametrize("task", ["classify", "tag", "mask"])
def test_bert_with_frozen_layers(task, used, monkeypatch):
    model = bert(task)
    frozen = [model.blocks[0].attention, model.blocks[1].dense.norm] * (task == "tag")
    for layer in [model.embeddings, *frozen] if frozen else []:
        for parameter in layer.parameters():
            parameter.stop_gradient = True
    found = gradients(model, texts()[0])
    assert used == {"activation", "attention", "layer_norm"}
    assert_close(found, on_paddle(monkeypatch, used, model, texts()[0]))


def test_no_hook_and_no_replaced_layer_is_passed_by(used, monkeypatch):
    model = bert()
    first, second = model.blocks
    hooked = first.dense.up, first.dense.norm, first.attention.score_dropout, second.dense.dropout
    for layer in hooked:
        layer.register_forward_post_hook(lambda layer, inputs, output: output * 1.5)
    second.attention.query = nn.Sequential(second.attention.query, nn.Tanh())
    assert_close(gradients(model, texts()[0]), on_paddle(monkeypatch, used, model, texts()[0]))


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_a_feed_forward_network_drops_only_in_training(dropout, used, monkeypatch):
    model, x = mlp([9, 40, 20], dropout, 1), np.random.randn(5, 3, 9).astype(np.float32)
    assert np.array_equal(gradients(model, x)[0], gradients(model, x)[0]) == (not dropout)
    model.eval()
    assert_close(gradients(model, x), on_paddle(monkeypatch, used, model, x))


def test_bert_in_bfloat16_is_near_float32(used):
    wanted = gradients(bert(), texts()[0])
    with bfloat16_cpu(), rules.lowering({"matmul"}):
        found = gradients(bert(), texts()[0])
    assert "casting" in used and not np.array_equal(found[0], wanted[0])
    assert_close(found, wanted, within=0.2)


def test_dropout_is_the_same_after_a_resume_and_in_a_recomputation(tmp_path, used):
    def trained(*callbacks, **options):
        model = bert(dropout=0.2)
        optimizer = paddle.optimizer.AdamW(parameters=model.parameters())
        Trainer(model, optimizer, callbacks=callbacks).fit(texts(12), batch_size=4, **options)
        return get_weights(model)

    wanted = trained()
    assert used == {"activation", "attention", "layer_norm", "update"}
    trained(Checkpoint(tmp_path), max_steps=2)
    np.testing.assert_equal(trained(Checkpoint(tmp_path)), wanted)
    np.testing.assert_equal(trained(Recompute()), wanted)


def test_a_compiled_model_runs_on_paddles_kernels(used):
    x = np.random.randn(8, 9).astype(np.float32)
    model = mlp([9, 12], 0.1, 2)
    wanted = Trainer(model).predict(x)
    assert used == {"activation"}
    used.clear()
    np.testing.assert_allclose(Trainer(model, compile=True).predict(x), wanted, atol=1e-5)
    assert not used

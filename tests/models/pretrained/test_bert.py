import json
from importlib.metadata import version

import numpy as np
import paddle
import pytest
from safetensors.numpy import load_file

from fleettrain import Trainer, strategies
from fleettrain.callbacks import EMA, Checkpoint, Recompute
from fleettrain.core.recipe import Schedule
from fleettrain.data import Texts
from fleettrain.errors import CheckpointError, ConfigError, DataError
from fleettrain.models import Bert
from fleettrain.models.bert import model as bert
from fleettrain.models.bert.tokens import Packed, Padded
from tests import jobs, plain, simulated
from tests.models.pretrained import tiny

SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.fixture
def folder(tmp_path):
    return tiny.publish(tmp_path / "published")


def tensors(arrays):
    return {key: paddle.to_tensor(value) for key, value in arrays.items()}


def tastes(folder, rows=21, **options):
    return Texts(tiny.tastes(rows), "text", "taste", tokenizer=folder, **options)


@pytest.mark.parametrize(("family", "task"), tiny.MODELS)
def test_it_computes_and_saves_what_transformers_does(family, task, tmp_path):
    source, inputs = tiny.HERE / f"{family}-{task}", tiny.inputs(family)
    model, expected = Bert.from_pretrained(source), tiny.expected(f"{family}-{task}")
    assert (model.task, model.new_weights) == (task, [])
    expected = expected * (1 if task == "classify" else inputs["attention_mask"][..., None])
    model.eval()
    np.testing.assert_allclose(model(**tensors(inputs)).numpy(), expected, atol=1e-4)
    del inputs["attention_mask"]
    np.testing.assert_allclose(model(**tensors(inputs)).numpy(), expected, atol=1e-4)

    model.save_pretrained(tmp_path)
    ours, theirs = (load_file(each / "model.safetensors") for each in (tmp_path, source))
    assert ours.keys() == {name for name in theirs if not name.startswith("pooler")}
    assert all(np.array_equal(ours[name], theirs[name]) for name in ours)
    ours, theirs = (json.loads((each / "config.json").read_text()) for each in (tmp_path, source))
    assert {"architectures", "model_type", "vocab_size"} < (both := ours.keys() & theirs.keys())
    assert [key for key in both - {"label2id"} if ours[key] != theirs[key]] == []


@pytest.mark.parametrize("task", ["classify", "tag", "mask"])
def test_packing_changes_neither_outputs_nor_gradients(task, monkeypatch):
    rng = np.random.default_rng(0)
    lengths = np.array([40, 1, *rng.integers(1, 20, 20)])
    mask = np.arange(40) < lengths[:, None]
    mask[3] = mask[3, ::-1]  # padded on the left
    inputs = {"input_ids": rng.integers(1, 24, mask.shape), "attention_mask": mask.astype("int64")}
    if task == "mask":
        inputs["masked_positions"] = np.stack([mask.argmax(1), np.where(lengths == 40, 9, -1)], 1)
    assert len(Packed(paddle.to_tensor(mask)).every.biases) > 1
    model, found = Bert.from_pretrained(tiny.HERE / f"bert-{task}", dropout=0), []
    seen = []
    model.blocks[0].dense.register_forward_pre_hook(lambda _, args: seen.append(args[0].shape))
    for kind in (Packed, Padded):
        monkeypatch.setattr(bert, "Packed", kind)
        output = model(**tensors(inputs))
        output.sin().mean().backward()
        found.append([output.numpy(), *(p.grad.numpy() for p in model.parameters())])
        model.clear_gradients()
    assert seen == [[lengths.sum(), 8], [22, 40, 8]]
    for ours, theirs in zip(*found, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


def test_the_recipe_is_adamw_with_a_faster_new_head(folder):
    data = {key: value[:3] for key, value in tiny.inputs("bert").items()}
    ours, theirs = (Bert.from_pretrained(folder, 3, dropout=0, lr=0.01) for _ in range(2))
    Trainer(ours).fit({**data, "label": np.arange(3)}, epochs=3, shuffle=False)
    head = theirs.head.output.parameters()
    rest = [p for name, p in theirs.named_parameters() if not name.startswith("head.output")]
    optimizer = paddle.optimizer.AdamW(
        0.01,
        parameters=[{"params": rest}, {"params": head, "learning_rate": 20.0}],
        apply_decay_param_fun={p.name for p in theirs.parameters() if p.ndim > 1}.__contains__,
    )
    for step in range(3):
        optimizer.set_lr(0.01 * (3 - step) / 3)
        loss = paddle.nn.functional.cross_entropy(theirs(**tensors(data)), paddle.arange(3))
        loss.backward()
        paddle.nn.utils.clip_grad_norm_(theirs.parameters(), 1.0)
        optimizer.step()
        optimizer.clear_grad()
    assert_same(plain.weights(ours), plain.weights(theirs))

    scheduler, rates = ours.make_optimizer(Schedule(32, 10, 20))._learning_rate, []
    for _ in range(21):
        rates.append(scheduler() / 0.01)
        scheduler.step()
    assert rates == pytest.approx([0.5, 1, *np.linspace(1, 0, 19)])


def assert_same(ours, theirs):
    # A key's bias has no effect, so its gradient is rounding error, which Adam makes large.
    for name in (name for name in theirs if not name.endswith("key.bias")):
        np.testing.assert_allclose(ours[name], theirs[name], atol=2e-5, err_msg=name)


def tune(folder, task, **options):
    """Its last batch has one row, so that a second rank has none."""
    if task == "mask":
        data = Texts(tiny.tastes(17), tokenizer=folder, mask=0.3)
    else:
        table = tiny.tastes(17) | {"weight": np.arange(17) % 3}
        if task == "tag":
            table["taste"] = [[word[0] for word in text.split()] for text in table["text"]]
        data = Texts(table, "text", "taste", tokenizer=folder, weight="weight", words=task == "tag")
    classes = None if task == "mask" else data.num_classes
    model = Bert.from_pretrained(folder, classes, task=task, dropout=0, lr=1e-3)
    trainer = Trainer(model, **options)
    rows = 8 // options.get("accumulate", 1)
    history = trainer.fit(data, data, global_batch_size=rows)
    return plain.weights(model), history[0]["val_loss"]


def tune_all(folder, device="cpu"):
    return [tune(folder, task, device=device) for task in tiny.TASKS]


def test_accumulation_and_recomputation_give_the_same_weights(folder):
    options = {"accumulate": 2, "callbacks": [Recompute()]}
    assert_as_in_one_process([[tune(folder, task, **options) for task in tiny.TASKS]], folder)


def assert_as_in_one_process(runs, folder):
    expected = tune_all(folder)
    for results in runs:
        for (weights, loss), (their_weights, their_loss) in zip(results, expected, strict=True):
            assert_same(weights, their_weights)
            assert loss == pytest.approx(their_loss, abs=1e-5)


def test_a_device_gives_the_same_weights(folder):
    variables = simulated.variables() | {"FLAGS_use_stride_kernel": "0"}  # it cannot copy a view
    assert_as_in_one_process(jobs.call(tune_all, [variables], str(folder), "sim:0"), folder)


def test_a_static_graph_gives_the_same_weights(folder):
    assert_same(
        tune(folder, "classify", strategy=strategies.Static())[0], tune(folder, "classify")[0]
    )


def test_it_learns_classes_and_masked_words_from_scratch(folder):
    paddle.seed(0)
    data = tastes(folder, 60)
    options = {"tokenizer": folder, "lr": 0.02, "dropout": 0, "initializer_range": 0.2, **SMALL}
    history = Trainer(Bert(3, **options)).fit(data, data, epochs=20)
    assert history[-1]["val_accuracy"] > 0.9
    data = Texts({"text": ["the lemon is sour", "sweet honey"] * 16}, tokenizer=folder, mask=0.15)
    history = Trainer(Bert(**options)).fit(data, data, epochs=30)
    assert history[-1]["val_accuracy"] > 0.8


def test_texts_that_are_all_empty_train(folder):
    for options in ({"label": "label"}, {"mask": 0.15}):
        data = Texts({"text": ["", None], "label": [0, 1]}, tokenizer=folder, **options)
        model = Bert(2 if "label" in options else None, tokenizer=folder, **SMALL)
        Trainer(model).fit(data, data)
        assert all(np.isfinite(array).all() for array in plain.weights(model).values())


def test_a_saved_folder_keeps_the_evaluated_weights_the_classes_and_the_tokenizer(folder, tmp_path):
    train = tastes(folder, classes=tiny.CLASSES)
    trainer = Trainer(Bert.from_pretrained(folder, 3, lr=0.01), callbacks=[EMA()])
    trainer.fit(train, batch_size=8)
    for _ in range(2):
        trainer.save_pretrained(tmp_path / "tuned")
    with pytest.raises(CheckpointError, match="that save_pretrained did not write"):
        trainer.save_pretrained(folder)

    later = Trainer(Bert.from_pretrained(tmp_path / "tuned"))
    assert later.model.classes == tiny.CLASSES
    assert later.evaluate(tastes(tmp_path / "tuned")) == pytest.approx(trainer.evaluate(train))
    assert Bert.from_pretrained(tmp_path / "tuned", 3).new_weights == []
    assert Bert.from_pretrained(tmp_path / "tuned", 4).classes is None


def test_a_checkpoint_resumes_the_script_and_refuses_another_model(folder, tmp_path):
    def fit(source, seed, epochs):
        model = Bert.from_pretrained(source, 3, seed=seed)
        trainer = Trainer(model, callbacks=[Checkpoint(tmp_path / "run")])
        trainer.fit(tastes(folder), epochs=epochs)
        return plain.weights(model)

    assert_same(fit(folder, 0, 1), fit(folder, 1, 1))
    with pytest.raises(CheckpointError, match="did not start from the weights"):
        fit(tiny.HERE / "bert-mask", 0, 2)


@pytest.mark.parametrize(("family", "task"), [("bert", "classify"), ("roberta", "tag")])
def test_an_export_takes_padded_rows_of_any_length(family, task, tmp_path):
    trainer, inputs = (
        Trainer(Bert.from_pretrained(tiny.HERE / f"{family}-{task}")),
        tiny.inputs(family),
    )
    trainer.predict({"input_ids": inputs["input_ids"][:, :2]})
    if family == "bert":
        onnxruntime = pytest.importorskip("onnxruntime")
        if paddle.__version__ < "3" and version("paddle2onnx") >= "2":
            pytest.skip("Paddle 2.6 needs paddle2onnx 1")
        trainer.export(tmp_path / "model.onnx")
        (found,) = onnxruntime.InferenceSession(str(tmp_path / "model.onnx")).run(None, inputs)
    else:
        trainer.export(tmp_path / "model")
        found = paddle.jit.load(str(tmp_path / "model"))(*tensors(inputs).values()).numpy()
    np.testing.assert_allclose(found, trainer.predict(inputs), atol=1e-5)


def test_compile_is_left_off(folder, capsys):
    trainer = Trainer(Bert.from_pretrained(folder, 3), compile=True)
    trainer.predict(Texts(tiny.tastes(3), tokenizer=folder))
    assert not trainer.state.compiled and "compile=True is left off" in capsys.readouterr().err


def test_data_that_does_not_fit_the_model_is_refused(folder, tmp_path):
    trainer = Trainer(Bert.from_pretrained(folder, 3))
    other = tiny.word_piece(tmp_path / "other", tiny.WORDS[::-1])
    for data, message in [
        (Texts(tiny.tastes(3), tokenizer=other), "Give tokenizer= the model's own"),
        (Texts(tiny.tastes(3), tokenizer=folder, mask=0.2), "task='mask'"),
        (np.ones((2, 41), np.int64), r"Texts\(max_length=40\)"),
        (np.full((2, 4), 24), "the token id 24 is outside"),
        (np.ones((2, 4)), "int64 input_ids"),
    ]:
        with pytest.raises(DataError, match=message):
            trainer.predict(data)
    with pytest.raises(DataError, match="has no labels"):
        trainer.fit(Texts(tiny.tastes(3), tokenizer=folder))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": "tags"}, "Did you mean 'tag'"),
        ({"task": "tag"}, "needs num_classes="),
        ({"task": "mask", "num_classes": 2}, "takes no num_classes="),
        ({"hiden_size": 8}, "Did you mean 'hidden_size'"),
        ({"hidden_size": 10}, "a multiple of num_attention_heads"),
        ({"dropout": 2}, "from 0 to 1"),
    ],
)
def test_wrong_options_are_refused(options, message):
    with pytest.raises(ConfigError, match=message):
        Bert(**options)

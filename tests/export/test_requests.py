"""Raw texts, pictures and bare arrays as requests, under Paddle's predictor and ONNX Runtime."""

from importlib.metadata import version
from pathlib import Path

import numpy as np
import paddle
import pytest
from PIL import Image

from fleettrain import Trainer
from fleettrain.data import ImageFolder, Texts
from fleettrain.errors import CheckpointError, ConfigError, DataError
from fleettrain.models import Bert
from fleettrain.serving import Export, apply_increments
from tests import jobs
from tests.models.pretrained import tiny

TEXTS = [*tiny.TEXTS, "the honey is sweet " * 9]  # an empty one, and one that is cut


class Bag(paddle.nn.Layer):
    """A model of the script's own, which knows nothing of its tokenizer."""

    def __init__(self):
        super().__init__()
        self.words, self.types = paddle.nn.Embedding(64, 2), paddle.nn.Embedding(2, 2)

    def forward(self, token_type_ids, input_ids, attention_mask):
        vectors = self.words(input_ids) * self.types(token_type_ids)
        return (vectors * attention_mask.astype("float32").unsqueeze(2)).sum(1)


def test_pairs_are_served_raw_after_a_load_and_an_increment(tmp_path):
    table = {"ask": TEXTS, "reply": TEXTS[::-1], "fits": ["yes", "no"] * 2}
    options = {"tokenizer": tiny.word_piece(tmp_path / "words"), "max_length": 12}
    pairs = Texts(table, ["ask", "reply"], "fits", **options)
    first, trainer = Trainer(Bag(), progress=False), Trainer(Bag())
    first.fit(pairs)
    first.export(tmp_path / "first")
    first.fit(pairs)
    first.save(tmp_path / "saved")
    trainer.load(tmp_path / "saved")
    trainer.export(tmp_path / "second", since=tmp_path / "first")
    apply_increments(tmp_path / "first", tmp_path / "second")

    export, expected = Export(tmp_path / "first"), trainer.predict(pairs)
    assert export.classes == ["no", "yes"]
    for request in table, list(zip(TEXTS, TEXTS[::-1], strict=True)):
        np.testing.assert_allclose(export.predict(request), expected, atol=1e-5)
    one = export.predict({"ask": TEXTS[0], "reply": TEXTS[-1]})
    np.testing.assert_allclose(one, expected[:1], atol=1e-5)
    for request, message in (TEXTS, "takes pairs"), ([], "no texts"), ({"ask": TEXTS}, "reply"):
        with pytest.raises(DataError, match=message):
            export.predict(request)
    (tmp_path / "first.tokenizer.json").write_text("{}")
    with pytest.raises(CheckpointError, match="damaged"):
        Export(tmp_path / "first").predict(table)


WITHOUT_PADDLE = """
import sys, numpy as np
from fleettrain.serving import Export
np.savez("served", *Export("tagger.onnx").predict(sys.argv[1:]))
assert "paddle" not in sys.modules
"""


def test_a_tagger_gives_scores_by_word_without_paddle(tmp_path):
    pytest.importorskip("onnxruntime")
    if paddle.__version__ < "3" and version("paddle2onnx") >= "2":
        pytest.skip("Paddle 2.6 needs paddle2onnx 1")
    folder = tiny.publish(tmp_path / "published", task="tag")
    trainer = Trainer(Bert.from_pretrained(folder))
    trainer.export(tmp_path / "tagger.onnx")
    texts = Texts({"text": TEXTS}, tokenizer=folder, words=True)
    expected = texts.by_word(trainer.predict(texts))
    jobs.run(["-c", WITHOUT_PADDLE, *TEXTS], cwd=tmp_path)
    export = Export(tmp_path / "tagger.onnx")
    for found in (
        np.load(tmp_path / "served.npz").values(),
        export.predict([text.split() for text in TEXTS]),
        [export.predict(text)[0] for text in TEXTS],
    ):
        for own, right in zip(found, expected, strict=True):
            np.testing.assert_allclose(own, right, atol=1e-5)


def test_pictures_are_served_as_the_reader_prepares_them(tmp_path):
    rng = np.random.default_rng(0)
    for name, shape in ("cat/0.png", (90, 120)), ("cat/1.png", (40, 30)), ("dog/2.jpg", (400, 320)):
        (path := tmp_path / "pets" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(256, size=(*shape, 3), dtype="uint8")).save(path)
    pets = ImageFolder(tmp_path / "pets", 66, mean=np.full(3, 0.5), std=(0.1, 0.2, 0.3))
    trainer = Trainer(paddle.nn.Sequential(paddle.nn.Flatten(), paddle.nn.Linear(3 * 66 * 66, 2)))
    trainer.fit(pets)
    trainer.export(tmp_path / "model")
    export, expected = Export(tmp_path / "model"), trainer.predict(pets)
    assert export.classes == ["cat", "dog"]
    for request, rows in [
        (pets.paths, 3),
        ([Path(path).read_bytes() for path in pets.paths], 3),
        ([Image.open(path) for path in pets.paths[:2]], 2),
        (np.asarray(Image.open(pets.paths[0])), 1),
    ]:
        np.testing.assert_allclose(export.predict(request), expected[:rows], 1e-4, 1e-3)
    for bad in b"", b"no picture", tmp_path / "missing.png", np.zeros((9, 9, 3)):
        with pytest.raises(DataError, match="picture 1 of the request"):
            export.predict([pets.paths[0], bad])


def test_the_columns_of_a_data_frame_go_by_name(tmp_path):
    pandas, rng = pytest.importorskip("pandas"), np.random.default_rng(0)
    frame = pandas.DataFrame({"a": rng.random(9), "b": rng.random(9) > 0.5, "c": np.arange(9)})
    model, y, shuffled = paddle.nn.Linear(3, 2), np.arange(9) % 2, frame[["c", "a", "b"]]
    trainer = Trainer(model, progress=False)
    (entry,) = trainer.fit((frame, y), (shuffled, y))
    assert entry["val_loss"] == trainer.evaluate((frame.to_numpy(float), y))["loss"]
    trainer.fit((shuffled, y))
    trainer.export(tmp_path / "model")
    expected = frame.to_numpy(float) @ model.weight.numpy() + model.bias.numpy()
    for predict in trainer.predict, Export(tmp_path / "model").predict:
        for request in frame, shuffled:
            np.testing.assert_allclose(predict(request), expected, atol=1e-5)


def test_arrays_need_no_names_and_keep_their_values(tmp_path):
    ids, trainer = np.array([[1, 2], [3, 0]]), Trainer(paddle.nn.Embedding(4, 2))
    expected = trainer.predict(ids)
    trainer.export(tmp_path / "model")
    export = Export(tmp_path / "model")
    for request in ids, (ids,), {"x": ids}, ids.tolist(), ids.astype(float):
        np.testing.assert_equal(export.run(request), expected)
        np.testing.assert_equal(export.predict(request), expected)
    for request, message in [
        (ids / 2, "do not fit"),
        (ids * np.nan, "do not fit"),
        (ids + 2.0**60, "do not fit"),
        ((ids, ids), "and has 2"),
        (["a text"], "does not record how raw values"),
    ]:
        with pytest.raises(ConfigError, match=message):
            export.predict(request)

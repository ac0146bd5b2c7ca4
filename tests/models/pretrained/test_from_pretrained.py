"""Finding, downloading and checking published weights."""

import hashlib
import json
import os
import runpy
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import paddle
import pytest
from safetensors.numpy import load_file, save_file

from fleettrain import Trainer
from fleettrain.compat.loading import loaded
from fleettrain.data import Texts
from fleettrain.errors import CheckpointError, ConfigError
from fleettrain.models import Bert, ResNet50
from tests import jobs, plain
from tests.models.pretrained import tiny
from tests.models.pretrained.test_bert import assert_as_in_one_process, tune_all


def edited(folder, change, task="encode", **config):
    path = tiny.publish(folder, "bert", task, **config) / "model.safetensors"
    save_file(change(load_file(path)), path)
    return folder


def test_it_says_which_weights_are_new_and_marks_the_others_as_loaded(capsys):
    model = Bert.from_pretrained(tiny.HERE / "bert-encode", num_classes=5)
    assert capsys.readouterr().err.endswith("trained: head.output.weight, head.output.bias\n")
    assert [path for path, p in model.named_parameters() if not loaded(p)] == model.new_weights
    assert "head.dense.weight" in Bert.from_pretrained(tiny.HERE / "roberta-mask", 5).new_weights
    assert Bert.from_pretrained(tiny.HERE / "bert-tag", 5).task == "tag"


def test_old_names_half_precision_and_shards_load(tmp_path):
    def old(weights):
        return {
            name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): array
            for name, array in weights.items()
        }

    folder = edited(tmp_path / "model", old, "mask")
    weights, places = load_file(folder / "model.safetensors"), {}
    (folder / "model.safetensors").unlink()
    for shard, names in enumerate([list(weights)[:9], list(weights)[9:]]):
        name = f"model-{shard}-of-2.safetensors"
        save_file({key: weights[key].astype(np.float16) for key in names}, folder / name)
        places |= dict.fromkeys(names, name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    models = (Bert.from_pretrained(each) for each in (folder, tiny.HERE / "bert-mask"))
    plain.assert_close(*map(plain.weights, models), 2e-3)


@pytest.mark.parametrize(
    ("change", "config", "message"),
    [
        (dict, {"num_hidden_layers": 1}, "encoder.layer.1.attention.output.LayerNorm.bias has no"),
        (dict, {"num_hidden_layers": 3}, "encoder.layer.2.attention.self.query.weight is missing"),
        (dict, {"vocab_size": 30}, r"word_embeddings.weight is \[24, 8\], not \[30, 8\]"),
        (dict, {"architectures": ["BertForTokenClassification"]}, "classifier.weight is missing"),
        (dict, {"architectures": ["BertForMultipleChoice"]}, "a head that Bert lacks"),
        (dict, {"model_type": "mpnet"}, "of the type 'mpnet'"),
        (dict, {"position_embedding_type": "relative_key"}, "computes only 'absolute'"),
        (lambda weights: weights | {"adapter.weight": np.ones(2)}, {}, "adapter.weight has no"),
    ],
)
def test_any_other_mismatch_is_an_error(change, config, message, tmp_path):
    with pytest.raises((CheckpointError, ConfigError), match=message):
        Bert.from_pretrained(edited(tmp_path / "model", change, **config))


def test_a_folder_without_usable_files_says_what_to_do(tmp_path, monkeypatch):
    folder = tiny.publish(tmp_path / "model")
    weights = folder / "model.safetensors"
    for content, message in [
        (weights.read_bytes()[:-9], "is damaged"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ]:
        weights.write_bytes(content)
        with pytest.raises(CheckpointError, match=message):
            Bert.from_pretrained(folder)
    weights.rename(folder / "pytorch_model.bin")
    with pytest.raises(CheckpointError, match=r"Pickles.*BertModel.from_pretrained.*save_pretrai"):
        Bert.from_pretrained(folder)
    for source, message in [
        (tmp_path, "has no config.json"),
        (folder / "config.json", "is a file. Give its folder"),
        ("./absent", "there is no folder"),
    ]:
        with pytest.raises(ConfigError, match=message):
            Bert.from_pretrained(source)
    with pytest.raises(ConfigError, match=r"is a bert\. ResNet50 loads only"):
        ResNet50.from_pretrained(folder)
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(ConfigError, match="the extra `pretrained`"):
        Bert.from_pretrained("some/name")


@pytest.fixture
def hub(tmp_path):
    """A Hub on this host that has the model tiny/bert. It yields its variables and downloads."""
    files = {path.name: path.read_bytes() for path in tiny.publish(tmp_path / "served").iterdir()}
    commit, downloads = "1" * 40, []

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            path, status = self.path.partition("?")[0], 200
            if "/tiny/bert/" not in f"{path}/":
                status, body = 404, b"{}"
            elif "/resolve/" in path:
                body = files[name := path.rpartition("/")[2]]
                downloads.extend([name] * (self.command == "GET"))
            elif "/tree/" in path:
                listing = [
                    {"type": "file", "path": n, "size": len(c), "oid": hashlib.sha1(c).hexdigest()}
                    for n, c in files.items()
                ]
                body = json.dumps(listing).encode()
            else:
                siblings = [{"rfilename": name} for name in files]
                body = json.dumps({"id": "tiny/bert", "sha": commit, "siblings": siblings}).encode()
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("ETag", hashlib.sha1(body).hexdigest())
            self.send_header("X-Repo-Commit", commit)
            if status == 404:
                self.send_header("X-Error-Code", "RepoNotFound")
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        variables = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HOME": str(tmp_path / "home"),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "NO_PROXY": "127.0.0.1",
        }
        yield variables, downloads
        server.shutdown()


def use_the_hub(table, output):
    from huggingface_hub import constants

    def fault(name):
        with pytest.raises((ConfigError, CheckpointError)) as caught:
            Bert.from_pretrained(name)
        return str(caught.value)

    flags = f"--model tiny/bert --train_data {table} --val_data {table} --label taste --epochs 1"
    sys.argv[1:] = [*flags.split(), "--output", output]
    runpy.run_path(str(jobs.ROOT / "examples/bert.py"), run_name="__main__")
    missing = fault("tiny/absent")
    constants.HF_HUB_OFFLINE = True
    return missing, fault("tiny/absent"), tune_all("tiny/bert")


def test_two_ranks_download_once_run_the_example_and_tune_offline_as_one_does(hub, tmp_path):
    (variables, downloads), table = hub, tmp_path / "tastes.tsv"
    rows = zip(*tiny.tastes(9).values(), strict=True)
    table.write_text("text\ttaste\n" + "".join(f"{text}\t{taste}\n" for text, taste in rows))
    ranks = [variables | own for own in jobs.rank_variables(2)]
    results = jobs.call(use_the_hub, ranks, str(table), str(tmp_path / "out"))
    for missing, offline, _ in results:
        assert "Check the spelling" in missing and "hf download tiny/absent" in offline
    assert_as_in_one_process([tuned for *_, tuned in results], tmp_path / "served")
    assert sorted(downloads) == ["config.json", "model.safetensors", "vocab.txt"]
    assert Bert.from_pretrained(tmp_path / "out").classes == sorted(tiny.CLASSES)


def test_the_published_minilm_gives_what_transformers_does():
    try:
        model = Bert.from_pretrained(tiny.MINILM)
    except CheckpointError as error:
        if "cannot download" not in str(error):
            raise
        pytest.skip("the Hugging Face Hub is out of reach")
    found = Trainer(model).predict(Texts({"text": tiny.TEXTS}, tokenizer=tiny.MINILM))
    np.testing.assert_allclose(found[:, :2, :16], tiny.expected("minilm"), atol=1e-4)


def resnet(folder, publisher, *args, **options):
    config = {"architecture": "resnet50"} if publisher == "timm" else {"model_type": "resnet"}
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tiny.resnet(publisher), folder / "model.safetensors")
    model = ResNet50.from_pretrained(folder, *args, **options)
    os.remove(folder / "model.safetensors")  # it is large
    return model


@pytest.mark.parametrize("publisher", ["timm", "microsoft"])
def test_resnet_gives_what_transformers_does(publisher, tmp_path):
    found = Trainer(resnet(tmp_path, publisher)).predict(tiny.pictures())
    np.testing.assert_allclose(found, tiny.expected("resnet"), atol=1e-4)


def test_a_frozen_resnet_trains_only_its_new_head_until_it_is_thawed(tmp_path):
    model = resnet(tmp_path, "timm", 2, freeze=True)
    trainer, data = Trainer(model), (tiny.pictures(), np.arange(2))

    def moved():
        before = plain.weights(model)
        trainer.fit(data)
        return [k for k, v in plain.weights(model).items() if not np.array_equal(v, before[k])]

    model.eval()  # a model that is wholly in this mode is put in training mode by fit
    assert moved() == model.new_weights == ["fc.weight", "fc.bias"]
    assert type(trainer.optimizer) is paddle.optimizer.AdamW
    assert model.lr == 4e-4  # 1% of the deviation of a convolution with 576 inputs
    model.freeze(False)
    assert {"conv1.weight", "bn1._mean", "fc.bias"} < set(moved())

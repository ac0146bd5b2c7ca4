"""Each logger, read back with its own library's reader."""

import csv
import os
import shutil
import sys
from types import SimpleNamespace

import pytest

from fleettrain import Callback
from fleettrain.callbacks import CSV, Checkpoint, MLflow, ProgressBar, TensorBoard, VisualDL
from fleettrain.errors import ConfigError
from tests.callbacks import runs
from tests.callbacks.test_visualdl import curve as visualdl_curve

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"


def rows_of(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def csv_curve(folder, tag):
    name = tag.removeprefix("epoch/")
    return [
        (int(row["step"]), float(row[name])) for row in rows_of(folder / "log.csv") if row[name]
    ]


def events(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return EventAccumulator(str(folder), {"scalars": 0, "histograms": 0}).Reload()


def tensorboard_curve(folder, tag):
    return [(point.step, point.value) for point in events(folder).Scalars(tag)]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return f"sqlite:///{tmp_path_factory.mktemp('mlflow')}/mlflow.db"


def mlflow_run(store, folder):
    from mlflow import MlflowClient

    client = MlflowClient(store)
    (run,) = client.search_runs([client.get_experiment_by_name(str(folder)).experiment_id])
    return client, run


@pytest.fixture(params=["CSV", "TensorBoard", "MLflow", "VisualDL"])
def log(request, tmp_path, store, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = tmp_path / "log"

    def mlflow_curve(folder, tag):
        client, run = mlflow_run(store, folder)
        return [(p.step, p.value) for p in client.get_metric_history(run.info.run_id, tag)]

    make, read = {
        "CSV": (lambda: CSV(folder / "log.csv", 1), csv_curve),
        "TensorBoard": (lambda: TensorBoard(folder, 1), tensorboard_curve),
        "MLflow": (lambda: MLflow(str(folder), tracking_uri=store, every_steps=1), mlflow_curve),
        "VisualDL": (lambda: VisualDL(folder, 1), visualdl_curve),
    }[request.param]
    return SimpleNamespace(make=make, curve=lambda tag: read(folder, tag))


def test_each_point_comes_once_through_crashes_and_reruns(log, tmp_path):
    def script(*more):
        trainer = runs.trainer(log.make(), Checkpoint(tmp_path / "run", 4), *more)
        first = runs.fit(trainer, epochs=1, val_every_steps=3)["history"]
        return first + runs.fit(trainer, epochs=None, max_steps=8, val_every_steps=3)["history"]

    for step in (5, 11):  # the second time, the first fit is passed over
        with pytest.raises(runs.Crashed):
            script(runs.At(step))
    for _ in range(2):  # the second time, there is nothing left to do
        history = script()
        assert [entry["step"] for entry in history] == [3, 5, 6, 9, 10, 12, 13]
        for name in ("loss", "val_accuracy"):
            expected = [(entry["step"], pytest.approx(entry[name])) for entry in history]
            assert log.curve(f"epoch/{name}") == expected
        rates = [(step, pytest.approx(0.02 * 0.95 ** (step - 1))) for step in range(1, 14)]
        assert log.curve("train/learning_rate") == rates


def test_tensorboard_shows_only_the_newest_run_with_its_histograms(tmp_path):
    runs.run(TensorBoard(tmp_path), epochs=2)
    runs.run(TensorBoard(tmp_path, histograms=True, hparams={"api_key": "hunter2"}), epochs=1)
    assert [step for step, _ in tensorboard_curve(tmp_path, "epoch/loss")] == [5]
    assert events(tmp_path).Histograms("weights/0.weight")[0].histogram_value.num == 48
    written = b"".join(file.read_bytes() for file in tmp_path.iterdir())
    assert b"api_key" in written and b"hunter2" not in written


def test_mlflow_has_the_parameters_and_the_outcome(tmp_path, store, monkeypatch):
    monkeypatch.chdir(tmp_path)
    log = MLflow(str(tmp_path), tracking_uri=store, hparams={"api_key": "hunter2"})
    with pytest.raises(runs.Crashed):
        runs.run(log, runs.At(2))
    _, run = mlflow_run(store, tmp_path)
    assert (run.info.status, run.info.run_id) == ("FAILED", log.run_id)
    assert (run.data.params["optimizer"], run.data.params["api_key"]) == ("Adam", "<hidden>")


def test_mlflow_logs_to_the_scripts_own_run(tmp_path, store, monkeypatch):
    import mlflow

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", store)
    with mlflow.start_run() as own:
        (entry,) = runs.run(MLflow(), epochs=1)["history"]
        run = mlflow.get_run(own.info.run_id)
    assert (run.info.status, run.data.metrics["epoch/loss"]) == ("RUNNING", entry["loss"])


def test_csv_is_the_history_with_late_columns_and_harmless_text(tmp_path):
    class Notes(Callback):
        def on_epoch_end(self, state):
            if state.epoch:
                state.metrics.update({"=name": -1.5, "note": '=cmd("a,b")\n实验', "table": [[1]]})

    history = runs.run(CSV(tmp_path / "log.csv"), Notes(), epochs=2)["history"]
    first, second = rows_of(tmp_path / "log.csv")
    assert {name: float(value) for name, value in first.items() if value} == history[0]
    assert (second["'=name"], second["note"]) == ("-1.5", '\'=cmd("a,b")\n实验')


def test_csv_overwrites_nothing(tmp_path):
    runs.run(CSV(tmp_path / "log.csv"), epochs=2)
    runs.run(CSV(tmp_path / "log.csv"), epochs=1)
    assert [len(rows_of(tmp_path / name)) for name in ("log.1.csv", "log.csv")] == [2, 1]
    shutil.copy(__file__, tmp_path / "other.csv")
    with pytest.raises(ConfigError, match="another path"):
        runs.run(CSV(tmp_path / "other.csv"))


@pytest.mark.parametrize("logger, extra", [(TensorBoard, "tensorboard"), (MLflow, "mlflow")])
def test_a_missing_library_names_its_extra(logger, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, extra, None)
    with pytest.raises(ConfigError, match=rf"fleettrain\[{extra}\]"):
        logger("name")


def test_progress_has_a_line_for_each_entry(capsys):
    runs.run(ProgressBar(), epochs=1, val_every_steps=2)
    lines = [line for line in capsys.readouterr().err.splitlines() if "val_loss" in line]
    places = [line.split(": ")[1] for line in lines]
    assert places == ["epoch 1/1 step 2/5", "epoch 1/1 step 4/5", "epoch 1/1"]


def test_the_bar_is_a_live_widget_in_jupyter(monkeypatch):
    import IPython
    from tqdm import notebook

    shown, seen = [], []
    monkeypatch.setattr(IPython, "get_ipython", lambda: SimpleNamespace(kernel=object()))
    monkeypatch.setattr(notebook, "_display", shown.append, raising=False)
    monkeypatch.setattr(notebook, "display", shown.append, raising=False)  # its older name
    clock = iter(range(1000))
    monkeypatch.setattr(
        "fleettrain.callbacks.progress.time", SimpleNamespace(monotonic=lambda: next(clock))
    )
    look = runs.At(3, lambda _: seen.extend(child.value for child in shown[0].children))
    runs.run(ProgressBar(), look, epochs=1)
    assert seen[1] == 3 and "loss" in seen[2]

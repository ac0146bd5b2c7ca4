"""Curves for MLflow."""

import os
import re
import time
from collections.abc import Mapping
from typing import Any

from fleettrain.callbacks.loggers.base import Logger, require
from fleettrain.core.state import State

_SEND_SECONDS = 5  # each request waits for the server


class MLflow(Logger):
    """Logs what `VisualDL` does to one MLflow run, across resumes. It needs the extra `mlflow`.

    Inside the script's own `mlflow.start_run()`, it logs to that run and leaves it open.

    Args:
        experiment: its name. Left out, MLFLOW_EXPERIMENT_NAME, or MLflow's default experiment.
        run_name: left out, MLflow makes one up.
        tracking_uri: left out, MLflow's own setting, such as MLFLOW_TRACKING_URI.
        every_steps: the steps between two points.
        hparams: logged as parameters beside the run's own, with secrets hidden.

    Example:
        Trainer(model, callbacks=[MLflow("pets", tracking_uri="sqlite:///mlflow.db")])
    """

    def __init__(
        self,
        experiment: str | None = None,
        *,
        run_name: str | None = None,
        tracking_uri: str | None = None,
        every_steps: int | None = 10,
        hparams: Mapping[str, Any] | None = None,
    ) -> None:
        require("mlflow")
        super().__init__(every_steps, hparams=hparams)
        self.experiment, self.run_name, self.tracking_uri = experiment, run_name, tracking_uri
        #: MLflow's id of the run, on the main rank once `fit` has begun.
        self.run_id: str | None = None

    def open(self, state: State, mark: Mapping[str, Any]) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        import mlflow

        self._client: Any = mlflow.MlflowClient(self.tracking_uri)
        active = mlflow.active_run()
        self._is_ours = active is None
        run = self._saved_run(active.info.run_id if active else mark.get("run")) or self._new_run()
        self.run_id = run.info.run_id
        if self._is_ours:
            self._client.update_run(self.run_id, status="RUNNING")
        # MLflow can neither change a parameter nor take back a point.
        params = [
            mlflow.entities.Param(_key(name), str(value))
            for name, value in self.settings(state).items()
            if _key(name) not in run.data.params
        ]
        self._client.log_batch(self.run_id, params=params)
        self._last = {
            key: max(point.step for point in self._client.get_metric_history(self.run_id, key))
            for key in (run.data.metrics if mark.get("run") == self.run_id else ())
        }
        self._unsent: list[Any] = []
        self._sent_at = 0.0

    def write(self, values: Mapping[str, float], step: int) -> None:
        from mlflow.entities import Metric

        now = time.time()
        for tag, value in values.items():
            if step > self._last.get(key := _key(tag), -1):
                self._unsent.append(Metric(key, value, round(1000 * now), step))
        if now - self._sent_at > _SEND_SECONDS:
            self.mark()

    def write_results(self, state: State) -> None:
        super().write_results(state)
        self.mark()

    def mark(self) -> dict[str, Any]:
        unsent, self._unsent, self._sent_at = self._unsent, [], time.time()
        if unsent:
            self._client.log_batch(self.run_id, metrics=unsent)
        return {"run": self.run_id}

    def close(self, error: BaseException | None) -> None:
        if self._is_ours:
            ending = "FAILED" if isinstance(error, Exception) else "KILLED"
            self._client.set_terminated(self.run_id, "FINISHED" if error is None else ending)

    def _saved_run(self, run_id: str | None) -> Any:
        """The run, unless it has been deleted or is on another server."""
        from mlflow.exceptions import MlflowException

        try:
            run = self._client.get_run(run_id) if run_id else None
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            run = None
        return run if run and run.info.lifecycle_stage == "active" else None

    def _new_run(self) -> Any:
        self._is_ours = True
        number = os.environ.get("MLFLOW_EXPERIMENT_ID", "0")
        if name := self.experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME"):
            found = self._client.get_experiment_by_name(name)
            number = found.experiment_id if found else self._client.create_experiment(name)
        return self._client.create_run(number, run_name=self.run_name)


def _key(name: str) -> str:
    return re.sub(r"[^\w\-. /]", "_", name.replace("@", "_at_").replace("%", "percent"))

import re
import sys
from contextlib import contextmanager

import pytest

from fleettrain import Callback, Trainer
from fleettrain.callbacks import ProgressBar
from fleettrain.callbacks.hooks import HOOKS
from fleettrain.errors import ConfigError
from tests import plain

DATA = plain.classes()


def recorder(calls):
    def hook(name):
        def record(self, state):
            calls.append(name)
            return getattr(Callback, name)(self, state)

        return record

    return type("Recorder", (Callback,), {name: hook(name) for name in HOOKS})()


def test_the_order_of_the_hooks():
    calls = []
    Trainer(plain.mlp(), callbacks=[recorder(calls)]).fit(DATA, DATA, batch_size=99)
    boundary = ["around_communication", "on_boundary"]
    assert calls == [
        *("around_fit", "on_restore", "on_fit_start", "on_epoch_start", "around_data", *boundary),
        *("on_step_start", "on_batch", "around_communication"),
        *("around_forward", "on_backward_start", "around_backward"),
        *("on_gradients", "around_update", "on_step_end", "around_data", *boundary),
        *("around_eval", "around_forward", "on_eval_end", "on_epoch_end", "on_results"),
        *(*boundary, "on_fit_end"),
    ]


def test_an_error_names_its_hook_keeps_its_type_and_unwinds_the_others():
    seen = []

    class Tidy(Callback):
        @contextmanager
        def around_fit(self, state):
            try:
                yield
            finally:
                seen.append("left")

        def on_exception(self, state):
            seen.append(type(state.exception))

    class Broken(Callback):
        @contextmanager
        def around_update(self, state):
            yield
            raise LookupError("no such thing")

    with pytest.raises(LookupError, match=r"^in Broken\.around_update: no such thing$"):
        Trainer(plain.mlp(), callbacks=[Tidy(), Broken()]).fit(DATA)
    assert set(seen) == {"left", LookupError}


def test_a_misspelt_hook_is_reported():
    class Typo(Callback):
        def on_epoch_ends(self, state):
            pass

    with pytest.raises(ConfigError, match=r"Typo\.on_epoch_ends .* Did you mean 'on_epoch_end'"):
        Trainer(plain.mlp(), callbacks=[Typo()])


def test_a_log_file_gets_a_summary_and_plain_lines(capsys):
    Trainer(plain.mlp(), callbacks=[ProgressBar(log_seconds=0)]).fit(DATA, DATA)
    log = capsys.readouterr().err
    assert "\r" not in log
    assert "rank 0 of 1, on cpu" in log
    assert "loss cross-entropy, metrics accuracy, Adam" in log
    assert re.search(r"epoch 1/1 step 1/2: loss .*, accuracy .* rows/s, 00:\d\d left", log)
    assert re.search(r"epoch 1/1: loss .* val_accuracy", log)


def test_a_terminal_gets_a_bar(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    Trainer(plain.mlp()).fit(DATA)
    assert "\repoch 1/1   0%|" in capsys.readouterr().err


def test_no_progress_is_silent(capsys):
    Trainer(plain.mlp(), progress=False).fit(DATA)
    assert capsys.readouterr() == ("", "")

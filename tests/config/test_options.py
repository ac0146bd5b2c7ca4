import argparse
from pathlib import Path

import pytest

from fleettrain import parse_train_configs
from fleettrain.callbacks import EarlyStopping
from fleettrain.errors import ConfigError


@pytest.fixture
def parse(tmp_path):
    def parse(text, *flags, parser=None, **defaults):
        (tmp_path / "train.yml").write_text(text)
        argv = ["--config", str(tmp_path / "train.yml"), *flags]
        return parse_train_configs(parser, argv, **defaults)

    return parse


def test_fleetx_flags_come_from_the_command_line(monkeypatch):
    given = {"lr": 0.1, "momentum": 0.8, "beta1": 0.7, "beta2": 0.6, "epsilon": 1e-6}
    given |= {"batch_size": 8, "epochs": 3}
    monkeypatch.setattr("sys.argv", ["train.py", *(f"--{k}={v}" for k, v in given.items())])
    assert vars(parse_train_configs()) == {**given, "config": None, "callbacks": []}


def test_flags_override_the_file_which_overrides_the_defaults(parse):
    configs = parse("lr: 1e-8\nepochs: 1e2\nbatch_size: 7", "--batch_size", "32", lr=1, beta1=0.5)
    assert (configs.lr, configs.batch_size, configs.beta1, configs.beta2) == (1e-8, 32, 0.5, 0.999)
    assert repr(configs.epochs) == "100"


def test_keywords_add_options_of_their_own_type(parse):
    own = {"name": None, "hidden": [400], "amp": False, "dropout": 0.1}
    configs = parse("name: 007\nhidden: [8, 4]\namp: yes\ndropout: 0", **own)
    assert [repr(getattr(configs, key)) for key in own] == ["'007'", "[8, 4]", "True", "0.0"]
    configs = parse("hidden: [8, 4]\namp: yes", "--no-amp", "--hidden", "2", **own)
    assert (configs.amp, configs.hidden) == (False, [2])


def test_a_scripts_parser_is_set_by_the_file_and_can_be_used_again(parse):
    parser = argparse.ArgumentParser()
    parser.add_argument("--data-dir", type=Path, required=True)
    parser.add_argument("--tag", action="append")
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--lr", default="auto")
    configs = parse("data_dir: a\ntag: [x]\nquick: true", "--tag", "y", parser=parser)
    assert (configs.data_dir, configs.tag, configs.quick) == (Path("a"), ["y"], True)
    assert configs.lr == "auto"
    assert parse("data_dir: a", parser=parser).quick is False
    with pytest.raises(SystemExit):
        parse("", parser=parser)


@pytest.mark.parametrize(
    "text",
    [
        "callbacks:\n- EarlyStopping: {monitor: val_loss, patience: 7}\n- AMP",
        "callbacks:\n  EarlyStopping:\n    monitor: val_loss\n    patience: 7\n  AMP:",
    ],
)
def test_the_file_lists_callbacks(parse, text):
    stopping, amp = parse(text).callbacks
    assert isinstance(stopping, EarlyStopping) and stopping.patience == 7
    assert type(amp).__name__ == "AMP"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("batchsize: 8", "unknown key 'batchsize'.*'batch_size'"),
        ("lr: 0,1", "lr: '0,1' is not a number"),
        ("lr: .inf", "lr: 'inf' is not a number"),
        ("lr:", "lr has no value"),
        ("lr: [1]", "lr takes a single value"),
        ("epochs: 2.5", "epochs: '2.5' is not a whole number"),
        ("epochs: true", "epochs: 'True' is not a whole number"),
        ("amp: 'false'", "amp must be true or false"),
        ("mode: 1.10", "mode is text.*quotes"),
        ("mode: slow", r"mode must be one of \['fast'\]"),
        ("callbacks: [EarlyStoping]", "unknown callback.*'EarlyStopping'"),
        ("callbacks: [{EarlyStopping: {patient: 1}}]", "no argument 'patient'.*'patience'"),
        ("callbacks:\n- EarlyStopping:\n  patience: 1", "indent its arguments"),
    ],
)
def test_mistakes_name_the_file_and_the_key(parse, text, message):
    parser = argparse.ArgumentParser()
    parser.add_argument("--mode", choices=["fast"])
    with pytest.raises(ConfigError, match=rf"train\.yml: .*{message}"):
        parse(text, parser=parser, amp=False)


@pytest.mark.parametrize("flags", ["--batch_size 0", "--lr nan", "--conf a.yml", "--speed 9"])
def test_wrong_flags_end_the_script(flags, capsys):
    with pytest.raises(SystemExit, match="2"):
        parse_train_configs(argv=flags.split())
    assert flags.split()[0] in capsys.readouterr().err.splitlines()[-1]

import os
import random
import subprocess
import sys

import pytest

from fleettrain.config.yaml_file import MAX_BYTES, check_keys, read_yaml
from fleettrain.errors import ConfigError


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "settings.yml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_yaml(path)

    return read


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1e-8", 1e-8),
        ("-2.5E3", -2500.0),
        (".5", 0.5),
        ("10_000", 10000),
        ("'1e-8'", "1e-8"),
        ("12:30:00", "12:30:00"),
        ("010", "010"),
        ("2024-01-31", "2024-01-31"),
        ("10.0.0.1", "10.0.0.1"),
        ("yes", True),
        ("", None),
    ],
)
def test_values_mean_what_they_look_like(read, text, value):
    found = read(f"key: {text}")["key"]
    assert (found, type(found)) == (value, type(value))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_byte_order_marks_and_line_ends_change_nothing(read, encoding):
    assert read("name: 训练\r\nlr: 1 \r\n".encode(encoding)) == {"name": "训练", "lr": 1}


def test_an_ascii_locale_reads_utf8_without_importing_paddle(tmp_path):
    (tmp_path / "a.yml").write_text("name: 训练", encoding="utf-8")
    code = (
        "import sys; from fleettrain.config.yaml_file import read_yaml\n"
        "assert read_yaml('a.yml') == {'name': '\\u8bad\\u7ec3'} and 'paddle' not in sys.modules"
    )
    env = {**os.environ, "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=env, check=True, timeout=60)


def test_an_empty_file_has_no_settings(read):
    assert read("# nothing yet\n") == {}


def test_a_merged_key_may_be_overridden(read):
    assert read("a: &a {x: 1, y: 2}\nb: {<<: *a, x: 3}")["b"] == {"x": 3, "y": 2}


def bomb(template):
    levels = [f"a{i}: &a{i} " + template % ", ".join([f"*a{i - 1}"] * 9) for i in range(1, 12)]
    return "\n".join(["a0: &a0 {x: 1}", *levels])


REFUSED = {
    "duplicate": ("lr: 1\nb: 2\nlr: 3", "line 3: the key 'lr' appears twice"),
    "nested duplicate": ("a:\n  b: 1\n  b: 2", "line 3: the key 'b' appears twice"),
    "tab": ("a:\n\tb: 1", "line 2.*not tabs"),
    "list": ("- 1", "key: value"),
    "no space": ("lr:1", "space after each colon"),
    "object": ("a: !!python/name:os.getcwd", "line 1.*constructor"),
    "bad tag": ("a: !!bool 3", "cannot be read"),
    "gbk": ("name: 训练".encode("gbk"), "not UTF-8"),
    "large": ("#" * (MAX_BYTES + 1), "limit of 256 KiB"),
    "deep": ("a: " + "[" * 5000, "nested more than"),
    "cycle": ("a: &a [*a]", "aliases"),
    "alias bomb": (bomb("[%s]"), "aliases"),
    "merge bomb": (bomb("{<<: [%s]}"), "aliases"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_refusals_name_the_file_and_the_cause(read, case):
    content, message = REFUSED[case]
    with pytest.raises(ConfigError, match=rf"settings\.yml.*{message}"):
        read(content)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(ConfigError, match=r"gone\.yml: No such file"):
        read_yaml(tmp_path / "gone.yml")


def test_any_text_gives_settings_or_a_config_error(read):
    rng = random.Random(0)
    pieces = [*"[]{}:,-?|>'\"#\n\t \0", "a: ", "\n  ", "&x ", "*x", "<<: ", "1e5", "1_", "!!int "]
    outcomes = set()
    for _ in range(500):
        try:
            outcomes.add(type(read("k: " + "".join(rng.choices(pieces, k=rng.randrange(9))))))
        except ConfigError:
            outcomes.add(ConfigError)
    assert outcomes == {dict, ConfigError}


def test_an_unknown_key_suggests_the_nearest():
    check_keys({"lr": 1}, ["lr", "epochs"], "train.yml")
    with pytest.raises(ConfigError, match=r"train\.yml: unknown key 'epoch'.*'epochs'"):
        check_keys({"epoch": 1}, iter(["lr", "epochs"]), "train.yml")

from concurrent.futures import ThreadPoolExecutor

import pytest

from fleettrain.distributed.secret import job_token, token_path
from fleettrain.errors import ConfigError
from tests import jobs


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("FLEETTRAIN_TOKEN", raising=False)


def test_racing_callers_share_one_private_token():
    with ThreadPoolExecutor(16) as pool:
        tokens = set(pool.map(lambda _: job_token(), range(64)))
    assert tokens == {token_path().read_text()}
    assert len(tokens.pop()) == 64
    assert token_path().stat().st_mode & 0o777 == 0o600
    assert list(token_path().parent.iterdir()) == [token_path()]


def test_the_variable_wins_and_needs_no_file(monkeypatch):
    monkeypatch.setenv("FLEETTRAIN_TOKEN", "from a secret\n")
    assert job_token() == "from a secret"
    assert not token_path().exists()


def test_a_token_that_others_can_read_is_refused():
    job_token()
    token_path().chmod(0o644)
    with pytest.raises(ConfigError, match="Other users"):
        job_token()


def test_an_empty_file_is_no_token():
    job_token()
    token_path().write_text("\n")
    with pytest.raises(ConfigError, match="printable ASCII"):
        job_token()


def test_an_unusable_home_names_the_variable(tmp_path):
    (tmp_path / ".fleettrain").touch()
    with pytest.raises(ConfigError, match="FLEETTRAIN_TOKEN"):
        job_token()


def test_fleetrun_leaves_the_secret_in_no_file_that_others_can_read(tmp_path):
    (tmp_path / "a.py").write_text("import fleettrain; raise SystemExit(3)")
    fleetrun = ["-m", "paddle.distributed.launch", "a.py"]
    with jobs.started(fleetrun, [{"FLEETTRAIN_TOKEN": "hush"}], tmp_path) as (process,):
        jobs.wait([process], timeout=120, check=False)
        files = [process.log, *(tmp_path / "log").iterdir()]
        modes = {path.stat().st_mode & 0o777 for path in files if "hush" in path.read_text()}
    assert modes == {0o600}

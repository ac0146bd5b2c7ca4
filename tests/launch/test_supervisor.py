"""The launcher with real processes. The scripts leave Paddle out, so that they start quickly."""

import json
import os
import signal
import subprocess
import sys
import textwrap
from contextlib import suppress

import psutil
import pytest

from tests import jobs
from tests.launch.commands import AWKWARD, LAUNCH, alive, launch, until

PRELUDE = """
import json, os, signal, subprocess, sys, time
from pathlib import Path
from fleettrain.distributed.environment import detect_role
role = detect_role()
me = f"{role.kind}{role.rank}"
restarts = int(os.environ["FLEETTRAIN_RESTARTS"])

def ready(everyone=role.world_size + len(role.servers)):
    Path(f"{me}.draft").write_text(str(os.getpid()))
    Path(f"{me}.draft").rename(f"{me}.pid{restarts}")
    while len(list(Path().glob(f"*.pid{restarts}"))) < everyone:
        time.sleep(0.02)
"""

SAVES_SLOWLY = """
def save(number, _):
    time.sleep(1)
    for server in Path().glob("server*.pid0"):
        os.kill(int(server.read_text()), 0)
    Path(f"{me}.saved").write_text(str(number))
    sys.exit(128 + number)
if role.kind == "worker":
    signal.signal(signal.SIGTERM, save)
    signal.signal(signal.SIGINT, save)
ready()
while role.kind == "worker" or len(list(Path().glob("*.saved"))) < role.world_size:
    time.sleep(0.1)
"""


@pytest.fixture
def script(tmp_path):
    def write(body):
        (tmp_path / "script.py").write_text(PRELUDE + textwrap.dedent(body))
        return tmp_path / "script.py"

    return write


def pids(folder, count):
    until(lambda: len(list(folder.glob("*.pid0"))) >= count)
    return [int(path.read_text()) for path in folder.glob("*.pid0")]


def two_hosts(*arguments):
    """The arguments and variables that start a launcher on each of two loopback addresses."""
    port = 10_000 + os.getpid() % 200 * 20
    code = "import os, sys; from fleettrain.launch.cli import main; "
    code += "sys.exit(main(['launch', *os.environ['OWN'].split(), *sys.argv[1:]]))"
    endpoints = f"--endpoints=localhost:{port},127.0.0.2:{port + 10}"
    return ["-c", code, endpoints, *arguments], [{"OWN": f"--node_rank={n}"} for n in (0, 1)]


def test_roles_and_arguments_reach_the_script(script, tmp_path):
    path = script("""
        Path(me).write_text(json.dumps([sys.argv[1:], role.local_rank, role.local_size]))
        print("hello from", me, os.environ["OMP_NUM_THREADS"])
        ready()
    """)
    outer = {"OMP_NUM_THREADS": "3", "PADDLE_TRAINING_ROLE": "PSERVER", "PADDLE_NNODES": "2"}
    outer |= {"FLEETTRAIN_TOKEN": "hush", "TMPDIR": str(tmp_path)}
    code, output = launch(
        "--server_num=1", "--worker_num=2", path, *AWKWARD, cwd=tmp_path, env=outer
    )
    assert code == 0, output
    for name, local_rank in [("worker0", 0), ("worker1", 1), ("server0", 0)]:
        assert json.loads((tmp_path / name).read_text()) == [AWKWARD, local_rank, 3]
    assert "[worker 1] hello from worker1 3\n" in output
    assert not list(tmp_path.glob("fleettrain-*"))


def test_a_job_file_is_read_alike_in_an_ascii_locale(script, tmp_path):
    path = script("Path('note').write_bytes(os.environb[b'NOTE'])")
    ascii_locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    (tmp_path / "job.yml").write_bytes("nproc_per_node: 1\r\nenv: {NOTE: 数据}".encode("utf-8-sig"))
    launch("--conf=job.yml", path, cwd=tmp_path, env=ascii_locale)
    assert (tmp_path / "note").read_bytes() == "数据".encode()
    (tmp_path / "job.yml").write_bytes("slurm: {job_name: 数据}".encode())
    assert "数据" in launch("--conf=job.yml", "--dry-run", path, cwd=tmp_path, env=ascii_locale)[1]


def test_the_cause_is_shown_and_nothing_is_left(script, tmp_path):
    path = script("""
        import atexit
        from fleettrain.errors import PeerError
        if role.rank == 2:
            daemon = subprocess.Popen(["sleep", "300"], start_new_session=True)
            Path("daemon.pid0").write_text(str(daemon.pid))
        ready(4)
        if role.rank == 0:
            while not Path("raised").exists():
                time.sleep(0.02)
            raise PeerError("rank 1 is gone")
        if role.rank == 1:
            atexit.register(time.sleep, 300)
            atexit.register(Path("raised").touch)
            try:
                {}["the root"]
            except KeyError as error:
                raise ValueError("the cause") from error
        time.sleep(300)
    """)
    code, output = launch("--nproc_per_node=3", path, cwd=tmp_path)
    report = output.rpartition("fleettrain: ")[2]
    assert code != 0
    assert report.startswith("worker 1 ")
    assert "KeyError: 'the root'" in report and report.endswith("ValueError: the cause\n")
    assert not any(map(alive, pids(tmp_path, 4)))


def test_restarts_are_limited(script):
    path = script("os.kill(os.getpid(), signal.SIGKILL)")
    code, output = launch("--nproc_per_node=1", "--max_restarts=1", path)
    assert code == 137 and "restart 1 of 1" in output
    assert output.count("worker 0 was killed") == 2


@pytest.mark.parametrize(
    ("sent", "received", "code"),
    [
        (signal.SIGINT, signal.SIGINT, 130),
        (signal.SIGURG, signal.SIGTERM, 151),
    ],
)
def test_a_signal_lets_workers_save_while_servers_live(script, tmp_path, sent, received, code):
    arguments = [*LAUNCH, "--trainer_num=2", "--max_restarts=3", script(SAVES_SLOWLY)]
    with jobs.started(arguments, cwd=tmp_path) as (launcher,):
        started = pids(tmp_path, 3)
        launcher.popen.send_signal(sent)
        jobs.wait([launcher], check=False)
        assert launcher.code == code, launcher.output
    assert [int(path.read_text()) for path in tmp_path.glob("*.saved")] == [received] * 2
    assert not any(map(alive, started))


@pytest.mark.parametrize(
    ("count", "grace", "signals", "code"),
    [
        (1, 1, [signal.SIGURG], 143),
        (1, 300, [signal.SIGINT] * 2, 130),
        (2, 300, [signal.SIGKILL], -9),
    ],
)
def test_workers_that_do_not_stop_are_killed(script, tmp_path, count, grace, signals, code):
    path = script("""
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        ready()
        time.sleep(300)
    """)
    arguments = [*LAUNCH, f"--nproc_per_node={count}", f"--grace_period={grace}", path]
    with jobs.started(arguments, cwd=tmp_path) as (launcher,):
        pids(tmp_path, count)
        started = [child.pid for child in psutil.Process(launcher.popen.pid).children(True)]
        for number in signals:
            launcher.popen.send_signal(number)
            until(lambda: "stopping" in launcher.output or launcher.code)
        jobs.wait([launcher], timeout=60, check=False)
        assert launcher.code == code
        until(lambda: not any(map(alive, started)))


def test_the_first_worker_keeps_the_terminal(script):
    path = script("print(me, sys.stderr.isatty(), file=sys.stderr)")
    reader, writer = os.openpty()
    command = [sys.executable, *LAUNCH, "--nproc_per_node=1", path]
    subprocess.run(command, stdin=subprocess.DEVNULL, stderr=writer, check=True, timeout=60)
    os.close(writer)
    output = b""
    with open(reader, "rb", buffering=0) as terminal, suppress(OSError):
        while data := terminal.read(4096):
            output += data
    assert b"worker0 True" in output


def test_hosts_restart_together_even_if_one_had_finished(script, tmp_path):
    path = script("""
        ready()
        if restarts == 0 and role.rank == 3:
            time.sleep(0.5)
            sys.exit(7)
    """)
    arguments, variables = two_hosts("--nproc_per_node=2", "--max_restarts=1", path)
    (_, first), _ = jobs.run(arguments, variables, cwd=tmp_path, timeout=60)
    assert "on 127.0.0.2:" in first and "worker 3 exited with code 7" in first
    assert len(list(tmp_path.glob("*.pid1"))) == 4


def test_stopping_a_host_of_servers_lets_the_other_host_save(script, tmp_path):
    arguments, variables = two_hosts("--trainer_num=1", script(SAVES_SLOWLY))
    with jobs.started(arguments, variables, tmp_path) as launchers:
        pids(tmp_path, 2)
        launchers[1].popen.terminate()
        jobs.wait(launchers, check=False)
        assert [launcher.code for launcher in launchers] == [143, 143]
    assert (tmp_path / "worker0.saved").exists()


def test_a_replaced_pod_costs_no_restart_and_a_failure_does(script, tmp_path):
    path = script("""
        Path(f"{me}.{os.getpid()}.began").touch()
        while not Path("fail").exists() or role.rank == 0:
            time.sleep(0.02)
        sys.exit(143)
    """)
    arguments, variables = two_hosts("--nproc_per_node=1", "--join_timeout=1", path)
    variables = [own | {"FLEETTRAIN_POD": "1"} for own in variables]
    with jobs.started(arguments, variables, tmp_path) as (evicted, staying):
        until(lambda: len(list(tmp_path.glob("*.began"))) == 2)
        evicted.popen.terminate()
        assert evicted.popen.wait(60) == 143
        waited = staying.output.count("waiting for")
        until(lambda: staying.output.count("waiting for") > waited or staying.code)
        (tmp_path / "fail").touch()
        with jobs.started(arguments, variables[:1], tmp_path):
            assert staying.popen.wait(60) == 1, staying.output  # 143 would have it replaced
        assert len(list(tmp_path.glob("worker1.*.began"))) == 2


def test_hosts_with_different_options_are_refused(script):
    arguments, variables = two_hosts(script("time.sleep(300)"))
    variables[0]["OWN"] += " --nproc_per_node=1"
    variables[1]["OWN"] += " --nproc_per_node=2"
    for code, output in jobs.run(arguments, variables, check=False, timeout=60):
        assert code == 2 and "another number of processes" in output


def test_a_launcher_of_another_job_is_refused_and_does_no_harm(script, tmp_path):
    arguments, variables = two_hosts("--nproc_per_node=1", script("ready()"))
    (tmp_path / "other.py").touch()
    with jobs.started(arguments, variables[:1], tmp_path) as first:
        until(psutil.Process(first[0].popen.pid).net_connections)
        for code, output in jobs.run([*arguments[:-1], "other.py"], variables, tmp_path, 60, False):
            assert code == 2 and "another job" in output
        jobs.run(arguments, variables[1:], tmp_path, timeout=60)
        jobs.wait(first)


def test_a_missing_host_is_named(script):
    arguments, variables = two_hosts("--join_timeout=1", "--nproc_per_node=1", script(""))
    ((code, output),) = jobs.run(arguments, variables[1:], check=False)
    assert code == 1 and "waiting for the launcher on localhost:" in output

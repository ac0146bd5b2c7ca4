import random
import re
import socket

import pytest

from fleettrain.distributed.environment import detect_role
from fleettrain.distributed.secret import job_token
from fleettrain.errors import ConfigError
from fleettrain.launch import layout
from fleettrain.launch.cli import main
from fleettrain.launch.job import OPTIONS, make_job
from fleettrain.launch.local.hosts import Hosts
from fleettrain.launch.schedulers import kubernetes, slurm
from tests import jobs


@pytest.fixture
def dry_run(tmp_path, capfd, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").touch()

    def run(text, *flags):
        (tmp_path / "job.yml").write_text(text)
        code = main(["launch", "--conf=job.yml", "--dry-run", *flags, "train.py"])
        return code, "".join(capfd.readouterr())

    return run


def test_flags_override_the_file(dry_run):
    code, output = dry_run("nproc_per_node: 2\nenv: {NOTE: two words}", "--nproc_per_node=3")
    assert code == 0
    assert output.count("PADDLE_TRAINERS_NUM=3") == output.count("'NOTE=two words'") == 3


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("max_restart: 3", "Did you mean 'max_restarts'"),
        ("nproc_per_node: 0", "nproc_per_node must be a whole number from 1"),
        ("nproc_per_node: 1000000", "from 1 to 1024"),
        ("max_restarts: yes", "max_restarts must be a whole number"),
        ("gpus: 4", "could be a card or a count"),
        ("gpus: 0,0", "different card numbers"),
        ("gpus: [0, 1]\nnproc_per_node: 3", "one for each of the gpus"),
        ("trainer_num: 2\nnproc_per_node: 2", "either trainer_num or nproc_per_node"),
        ("endpoints: a,b", "host:port"),
        ("endpoints: 127.0.0.1:6170,b:6170", "other hosts can reach"),
        ("endpoints: 127.0.0.1:1,127.0.0.1:2\nnproc_per_node: 1", "List each host once"),
        ("endpoints: a:1,a:2\nnproc_per_node: 1\nnode_rank: 0", "room between the ports"),
        ("endpoints: a:1,b:1\nnode_rank: 2", "from 0 to 1"),
        ("endpoints: a:1,b:1,c:1\ntrainer_num: 1", "3 hosts are too many"),
        ("node_rank: 0", "needs endpoints"),
        ("env: {VERSION: 1.10}", "VERSION must be text in quotes"),
        ("env: {A: }", "A must be text in quotes"),
        ("env: {'A;B': x}", "not the name of a variable"),
        ("env: [A=1]", "`key: value` lines"),
        ("slurm:\nkubernetes:", "either"),
        ("slurm:\nendpoints: a:1", "slurm chooses the hosts"),
        ("slurm: {partion: a}", "Did you mean 'partition'"),
        ('slurm: {partition: "a\\nid"}', "one line"),
        ("slurm: {options: [-N 2]}", "--name=value"),
        ("slurm: {options: [--nodes=2]}", "use nodes"),
        ("slurm: {options: [--ntasks-per-node=8]}", "nproc_per_node"),
        ("slurm: {time: 3}", "more than grace_period, 120 s"),
        ("slurm: {time: 0-0:2:30}", "more than grace_period"),
        ("kubernetes:", "image must be"),
        ("kubernetes: {image: a, name: My_Job}", "small letters"),
        ("kubernetes: {image: a, memory: 32GB}", "32Gi"),
        ("kubernetes: {image: a, volumes: [{mount: /a}]}", "one source"),
        ("kubernetes: {image: a, volumes: [{mount: a, emptyDir: {}}]}", "absolute path"),
        ("kubernetes: {image: a, pod: {schedulerName: a}}", "metadata, spec"),
        ("kubernetes: {image: a, pod: {spec: {containers: {name: train}}}}", "must be a list"),
        ("kubernetes: {image: a, pod: {spec: {containers: [{tty: true}]}}}", "`name: train`"),
        ("kubernetes: {image: a, pod: {metadata: {labels: null}}}", "find each other"),
    ],
)
def test_a_mistake_is_named(dry_run, text, message):
    code, output = dry_run(text)
    assert code == 2 and message in output


@pytest.mark.parametrize("limit", ["0", "4", "3:01", "1:00:00", "0-1", "1-0:0", "UNLIMITED"])
def test_a_time_limit_that_leaves_room_to_train_is_passed_on(dry_run, limit):
    assert f"#SBATCH --time={limit}\n" in dry_run(f"slurm: {{time: '{limit}'}}")[1]


SECRETS = "env: {FLEETTRAIN_TOKEN: hush, DB_PASSWORD: hush, OUT: 's3://hush:hush@b', NOTE: shown}\n"


@pytest.mark.parametrize(
    "section",
    [
        "nproc_per_node: 1",
        "slurm: {setup: ['export HF_TOKEN=hush']}",
        "kubernetes: {image: a, tolerations: [{key: shown}]}",
        "kubernetes: {image: a, pod: {spec: {containers: [{name: train, args: [--token, hush], "
        "env: [{name: A_TOKEN, value: hush}]}]}}}",
    ],
)
def test_a_dry_run_shows_no_secret_and_says_so(dry_run, section):
    code, output = dry_run(SECRETS + section, "train.py", "--api_key", "hush", "a?token=hush")
    assert code == 0 and "hush" not in output and "shown" in output and "s3://<hidden>@b" in output
    assert output.count("Secrets are shown as <hidden>") == 2


def test_what_a_dry_run_printed_does_not_run_with_its_placeholders(dry_run, monkeypatch, capfd):
    assert 'token: "<hidden>"' in dry_run("kubernetes: {image: a}")[1]
    monkeypatch.setenv("FLEETTRAIN_TOKEN", "<hidden>")
    with pytest.raises(ConfigError, match="dry run"):
        job_token()
    assert main(["launch", "train.py", "s3://<hidden>@b"]) == 2
    assert "Fill it in" in capfd.readouterr().err


@pytest.mark.parametrize(
    "text", ["env: {A_TOKEN: [hush]}", "env: [A_TOKEN=hush]", f"env: s3://a:hush{'h' * 80}@b"]
)
def test_a_mistake_shows_no_secret(dry_run, text):
    code, output = dry_run(text)
    assert code == 2 and "hush" not in output


def test_a_missing_script_is_named(capfd):
    assert main(["launch", "absent.py"]) == main(["launch"]) == 2
    assert "absent.py does not exist" in capfd.readouterr().err


def test_cards_are_numbered_among_the_visible_ones(monkeypatch):
    monkeypatch.setattr(layout, "_gpu_count", lambda env: 3)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6,7")
    assert layout.select_gpus(make_job({"gpus": "7,4"}, ["a.py"], "job")) == ["2", "0"]
    assert layout.select_gpus(make_job({}, ["a.py"], "job")) == ["0", "1", "2"]
    with pytest.raises(ConfigError, match="card 0, but Paddle sees only 4,6,7"):
        layout.select_gpus(make_job({"gpus": "0"}, ["a.py"], "job"))


def test_a_replaced_pod_waits_until_its_name_gives_its_own_address(monkeypatch):
    names = {"job-0.job": "192.0.2.1", "job-1.job": "127.0.0.2"}  # neither is dialled
    monkeypatch.setattr("socket.gethostbyname", lambda name: names.get(name, name))
    hosts = Hosts([f"{name}:6170" for name in names], 0, "plan")
    assert not hosts.locate() and "job-0.job to be an address of this host" in hosts.missing
    names["job-0.job"] = "127.0.0.1"
    assert hosts.locate() and hosts.endpoints == [f"{name}:6170" for name in names]


def test_the_ports_of_a_local_job_are_held_for_its_own_servers():
    addresses = layout.assign_addresses([layout.Task("worker", rank, 0) for rank in (0, 1)], [])
    assert len(set(addresses)) == 3
    for address in addresses:
        place = "127.0.0.1", int(address.partition(":")[2])
        with socket.socket() as other, pytest.raises(OSError, match="in use"):
            other.bind(place)
        with socket.create_server(place), socket.create_connection(place):
            pass


def test_every_layout_gives_each_role_once():
    rng = random.Random(0)
    for _ in range(200):
        hosts, servers = rng.randint(1, 4), rng.randint(0, 3)
        workers = rng.randint(hosts, 6) if servers else hosts * 2
        counts = {"server_num": servers, "trainer_num": workers} if servers else {}
        job = make_job(counts | {"endpoints": [f"h{n}:6170" for n in range(hosts)]}, ["a"], "job")
        tasks = layout.make_tasks(job, ["0", "1"])
        addresses = layout.assign_addresses(tasks, job.endpoints)
        seen = []
        for node in range(hosts):
            local = layout.role_variables(tasks, addresses, node, ["0", "1"]).values()
            for variables in local:
                role = detect_role(variables)
                seen.append((role.kind, role.rank))
                if role.kind == "worker":
                    assert variables["FLAGS_selected_gpus"] == str(role.local_rank % 2)
                own = role.servers if role.kind == "server" else role.workers
                assert own[role.rank].startswith(f"h{node}:") and role.local_size == len(local)
        expected = [("server", n) for n in range(servers)] + [("worker", n) for n in range(workers)]
        assert sorted(seen) == expected


def test_any_job_file_gives_a_job_or_a_config_error():
    rng = random.Random(0)
    values = [None, 0, 2, -1, 1.5, True, "", "a", "a:1", "0,1", "\0", "\ud800", b"a", [], [[]], {}]
    values += [{1: 2}, {"a": None}, [{"mount": "/a", "nfs": {}}], [{"mount": 1}], [None]]
    for _ in range(3000):
        name, scheduler = rng.choice([("slurm", slurm), ("kubernetes", kubernetes)])
        section = {"image": "a"} if scheduler is kubernetes else {}
        section[rng.choice(scheduler.KEYS)] = rng.choice(values)
        settings = {name: section, rng.choice([*OPTIONS, "env", name]): rng.choice(values)}
        try:
            assert b"a.py" in scheduler.render(make_job(settings, ["a.py"], "job")).encode()
        except ConfigError as error:
            assert str(error)


def test_the_job_files_in_the_manual_work(dry_run):
    manual = (jobs.ROOT / "docs/launching.md").read_text("utf-8")
    outputs = [dry_run(text) for text in re.findall(r"```yaml\n(.*?)```", manual, re.DOTALL)]
    (_, script), (_, manifests), (_, amended) = outputs
    assert "schedulerName: volcano" in amended
    assert "#SBATCH --time=12:00:00\n" in script and "#SBATCH --gres=gpu:8\n" in script
    assert "--nproc_per_node=8" in script and "--nproc_per_node=8" in manifests
    for key in [*OPTIONS, *slurm.KEYS, *kubernetes.KEYS]:
        assert f"{key}`" in manual


@pytest.mark.parametrize(("gpus", "cores"), [(0, 1), (4, 20)])
def test_slurm_gets_enough_cores_to_feed_its_gpus(gpus, cores):
    script = slurm.render(make_job({"slurm": {"gpus_per_node": gpus}}, ["a.py"], "job"))
    assert f"--cpus-per-task={cores}\n" in script

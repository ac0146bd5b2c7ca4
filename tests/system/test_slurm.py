"""Jobs under a real Slurm, whose daemons run on the two test hosts."""

import json
import os
import re
import shlex
import shutil
import sys

import pytest

from tests.launch.commands import ALL_STEPS, AWKWARD, TRAIN, assert_trained, result, until
from tests.system.hosts import linked_hosts
from tests.system.test_one_host import open_ports

pytestmark = pytest.mark.system

CONFIG = """\
ClusterName=test
SlurmctldHost=alpha(10.77.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
NodeName=alpha NodeAddr=10.77.0.1 CPUs=4
NodeName=beta NodeAddr=10.77.0.2 CPUs=4
PartitionName=all Nodes=ALL Default=YES
"""
PRINT_ROLE = (
    "from fleettrain.distributed.environment import *; print('size', detect_role().world_size)"
)


class Cluster:
    def __init__(self, hosts, folder):
        self.hosts = hosts
        self.env = {"SLURM_CONF": str(folder / "slurm.conf"), "FLEETTRAIN_TOKEN": "shared"}
        self.disk = hosts[0].disk

    def run(self, *command, check=True):
        return self.hosts[0].run(*command, env=self.env, check=check)

    def submit(self, settings, *arguments):
        (self.disk / "job.yml").write_text(json.dumps(settings))
        launch = [sys.executable, "-m", "fleettrain", "launch", "--conf=job.yml"]
        return self.run(*launch, TRAIN, *arguments).split()[-1]

    def field(self, job, name):
        return re.search(rf"\b{name}=(.*?)( \w+=|\n)", self.run("scontrol", "show", "job", job))[1]

    def finish(self, job):
        until(lambda: self.field(job, "JobState") in ("COMPLETED", "FAILED", "TIMEOUT"))
        output = "".join(path.read_text() for path in self.disk.glob("*.out"))
        assert self.field(job, "JobState") == "COMPLETED", output
        return output


@pytest.fixture(scope="module")
def daemons(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slurm")
    (folder / "slurm.conf").write_text(CONFIG.format(folder=folder))
    (folder / "munge.key").write_bytes(os.urandom(128))
    (folder / "munge.key").chmod(0o600)
    files = {"key-file": "key", "socket": "socket", "pid-file": "pid", "seed-file": "seed"}
    with linked_hosts(folder) as hosts:
        cluster = Cluster(hosts, folder)
        paths = [f"--{option}={folder}/munge.{suffix}" for option, suffix in files.items()]
        hosts[0].start("munged", "--foreground", "--force", *paths)
        until((folder / "munge.socket").exists)
        hosts[0].start("slurmctld", "-D", env=cluster.env)
        for host in hosts:
            host.start("slurmd", "-D", env=cluster.env)
        until(lambda: cluster.run("sinfo", "-ho", "%t %D", check=False) == "idle 2\n")
        yield cluster


@pytest.fixture
def cluster(daemons):
    yield daemons
    daemons.run("scancel", "--partition=all")
    until(lambda: not daemons.run("squeue", "-h"))
    for path in [path for host in daemons.hosts for path in host.disk.iterdir()]:
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def test_a_job_on_one_node_gets_its_arguments_unchanged(cluster):
    name = 'it\'s "#1" $HOME `id` \\'
    slurm = {"job_name": name, "options": ["--nodelist=alpha"], "setup": ["echo set up"]}
    job = cluster.submit({"nproc_per_node": 2, "slurm": slurm}, *AWKWARD)
    assert "set up" in cluster.finish(job)
    assert cluster.field(job, "JobName") == name
    assert result(cluster.disk)["arguments"] == AWKWARD
    assert_trained(cluster.disk, 2)


def test_servers_on_two_nodes_restart_after_a_kill(cluster):
    settings = {"server_num": 2, "trainer_num": 2, "max_restarts": 1, "slurm": {"nodes": 2}}
    assert "restart 1 of 1" in cluster.finish(cluster.submit(settings, "--sparse", "--trouble=die"))
    assert_trained(cluster.disk, 2)


def test_a_job_saves_before_the_time_limit_and_is_requeued(cluster):
    settings = {"grace_period": 120, "slurm": {"nodes": 2, "time": 10}}
    job = cluster.submit(settings, "--trouble=crawl", "--every_steps=1000")
    until((cluster.disk / "troubled").exists)
    cluster.run("scontrol", "update", f"JobId={job}", "TimeLimit=2")
    until(lambda: cluster.field(job, "JobState") == "PENDING")
    cluster.run("scontrol", "update", f"JobId={job}", "TimeLimit=10")
    assert "saved before the time limit" in cluster.finish(job)
    assert result(cluster.disk)["steps"] < ALL_STEPS - 9
    assert_trained(cluster.disk, 2)


@pytest.mark.parametrize("nodes", ["alpha", "alpha,beta"])
def test_plain_srun(cluster, nodes):
    cluster.run("srun", f"--nodelist={nodes}", "--ntasks=3", sys.executable, TRAIN)
    assert_trained(cluster.disk, 3)


def test_a_step_on_one_node_takes_no_connection_from_the_other(cluster):
    step = ["srun", "--nodelist=alpha", "--ntasks=2", sys.executable, TRAIN, "--trouble=crawl"]
    cluster.hosts[0].start(*step, env=cluster.env)
    until((cluster.disk / "troubled").exists)
    assert not open_ports(*cluster.hosts)


def test_one_process_in_an_allocation_of_many_is_alone(cluster):
    python = shlex.join([sys.executable, "-c", PRINT_ROLE])
    cluster.finish(job := cluster.run("sbatch", "--parsable", "-n3", "--wrap", python).strip())
    assert (cluster.disk / f"slurm-{job}.out").read_text() == "size 1\n"
    assert cluster.run("salloc", "-n3", "sh", "-c", python) == "size 1\n"
    (cluster.disk / "typed").write_text(
        f"{python} > sizes; srun --overlap sh -c {shlex.quote(python + '; true')} >> sizes; exit\n"
    )
    keyboard = "(cat typed; until [ -e over ]; do sleep 0.1; done)"
    terminal = "(script -qec 'srun -N1 -n3 --pty sh' /dev/null; touch over)"
    cluster.run("sh", "-c", f"{keyboard} | {terminal}")
    assert (cluster.disk / "sizes").read_text() == "size 1\n" + "size 3\n" * 3


def test_a_batch_script_that_was_submitted_from_a_step_is_alone(cluster):
    python = shlex.join([sys.executable, "-c", PRINT_ROLE])
    submit = ["sbatch", "--parsable", "-walpha", "-n2", "--wrap", f"{python}; srun {python}"]
    first_task = '[ "$SLURM_PROCID" != 0 ] || exec "$@"'
    job = cluster.run("srun", "-walpha", "-n3", "sh", "-c", first_task, "sh", *submit).strip()
    assert cluster.finish(job) == "size 1\nsize 2\nsize 2\n"


@pytest.mark.parametrize(
    "around",
    [["env", "SBATCH_EXPORT=NONE"], ["srun", "-walpha", "--cpu-bind=map_cpu:0"]],
    ids=["without the environment", "from within a job"],
)
def test_a_job_gets_its_own_variables_however_it_is_submitted(cluster, around):
    (cluster.disk / "show.py").write_text(
        "import os; print('found', os.getenv('NOTE'), os.getenv('SLURM_CPU_BIND_LIST'))"
    )
    slurm = {"options": ["--nodelist=alpha"]}
    settings = {"nproc_per_node": 1, "env": {"NOTE": "set"}, "slurm": slurm}
    (cluster.disk / "job.yml").write_text(json.dumps(settings))
    launch = [sys.executable, "-m", "fleettrain", "launch", "--conf=job.yml", "show.py"]
    assert "found set None" in cluster.finish(cluster.run(*around, *launch).split()[-1])

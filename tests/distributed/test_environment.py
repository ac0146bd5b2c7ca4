import random

import pytest

from fleettrain.distributed.environment import detect_role
from fleettrain.distributed.role import Role
from fleettrain.distributed.slurm import first_host
from fleettrain.errors import ConfigError
from tests import jobs


def variables(text):
    return dict(item.split("=") for item in text.split())


BY_HAND = variables(
    "PADDLE_TRAINER_ID=2 PADDLE_TRAINERS_NUM=3 PADDLE_TRAINER_ENDPOINTS=a:1,b:1,b:2"
    " PADDLE_CURRENT_ENDPOINT=b:2"
)
PS = variables(
    "PADDLE_PSERVERS_IP_PORT_LIST=a:7,b:7,b:8 PADDLE_TRAINER_ENDPOINTS=a:1,b:1,b:2"
    " PADDLE_TRAINERS_NUM=3 TRAINING_ROLE=PSERVER POD_IP=b PADDLE_PORT=7"
)
FLUID = variables(
    "PADDLE_TRAINING_ROLE=PSERVER PADDLE_PSERVER_IPS=a,b PADDLE_TRAINERS=2 PADDLE_CURRENT_IP=b"
)
BATCH = variables("SLURM_JOB_ID=7 SLURM_NTASKS=7 SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NODEID=0")
SRUN = BATCH | variables(
    "SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=7 SLURM_PROCID=5 SLURM_LOCALID=1 SLURM_NODEID=2"
    " SLURM_STEP_TASKS_PER_NODE=2(x3),1 SLURM_STEP_NODELIST=gpu[07-09,12] SLURM_CPUS_ON_NODE=8"
)
TORCH = variables("RANK=1 WORLD_SIZE=2 MASTER_ADDR=job-master-0 MASTER_PORT=23456")
ON_ONE_HOST = variables("PADDLE_TRAINING_ROLE=TRAINER PADDLE_PSERVER_IPS=127.0.0.1")
AS_WORKER = variables("TRAINING_ROLE=TRAINER PADDLE_TRAINER_ID=2")


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        (BY_HAND, ("worker", 2, 3, 1, 2, "a:1")),
        (BY_HAND | {"PADDLE_MASTER": "m:9"}, ("worker", 2, 3, 1, 2, "m:9")),
        (BY_HAND | {"PADDLE_TRAINERS_NUM": ""}, ("worker", 2, 3, 1, 2, "a:1")),
        (BY_HAND | {"TRAINING_ROLE": "TRAINER"}, ("worker", 2, 3, 1, 2, "a:1")),
        (BY_HAND | SRUN | {"WORLD_SIZE": "x"}, ("worker", 2, 3, 1, 2, "a:1")),
        (PS, ("server", 1, 3, 0, 4, None)),
        (PS | {"POD_IP": "10.0.0.2", "PADDLE_PORT": "8"}, ("server", 2, 3, 0, 4, None)),
        (PS | AS_WORKER, ("worker", 2, 3, 1, 4, None)),
        (FLUID, ("server", 1, 2, 0, 1, None)),
        (FLUID | ON_ONE_HOST | {"PADDLE_TRAINER_ID": "1"}, ("worker", 1, 2, 1, 3, None)),
        (SRUN, ("worker", 5, 7, 1, 2, "gpu07:15119")),
        (
            SRUN | TORCH | {"RANK": "", "WORLD_SIZE": "7"},
            ("worker", 5, 7, 1, 2, "job-master-0:23456"),
        ),
        (TORCH, ("worker", 1, 2, 0, 1, "job-master-0:23456")),
        (TORCH | {"MASTER_ADDR": "localhost"}, ("worker", 1, 2, 1, 2, "localhost:23456")),
        (
            TORCH | {"LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2"},
            ("worker", 1, 2, 1, 2, "job-master-0:23456"),
        ),
    ],
)
def test_roles(env, expected):
    r = detect_role(env)
    assert (r.kind, r.rank, r.world_size, r.local_rank, r.local_size, r.master) == expected


def test_fluid_servers_get_the_default_port():
    assert detect_role(FLUID).servers == ("a:6174", "b:6174")


def test_slurm_hands_out_cores_by_task():
    assert detect_role(SRUN).cores == 4
    assert detect_role(SRUN | {"SLURM_CPUS_PER_TASK": "3"}).cores == 3


@pytest.mark.parametrize(
    "env",
    [
        {},
        {"RANK": "gold"},
        BATCH,
        BATCH | {"WORLD_SIZE": "7", "MASTER_ADDR": "gpu07"},
        BATCH | {"SLURM_STEP_NUM_TASKS": "1"},
        SRUN | {"PADDLE_TRAINERS_NUM": "1", "PADDLE_TRAINER_ID": "0"},
    ],
)
def test_a_process_without_peers_is_alone(env):
    role = detect_role(env)
    assert role == Role(source=role.source)


@pytest.mark.parametrize("env", [SRUN, TORCH, BY_HAND])
def test_exporting_the_role_for_paddle_does_not_change_it(env):
    role = detect_role(env)
    exported = {
        "PADDLE_TRAINER_ID": str(role.rank),
        "PADDLE_TRAINERS_NUM": str(role.world_size),
        "PADDLE_MASTER": role.master,
    }
    assert detect_role(env | exported) == role


@pytest.mark.parametrize(
    ("env", "name", "value"),
    [
        (BY_HAND, "PADDLE_TRAINER_ID", "3"),
        (BY_HAND, "PADDLE_TRAINER_ID", ""),
        (BY_HAND, "PADDLE_TRAINER_ID", "-1"),
        (BY_HAND, "PADDLE_TRAINERS_NUM", "4"),
        (BY_HAND, "PADDLE_TRAINERS_NUM", "0"),
        (BY_HAND, "PADDLE_TRAINER_ENDPOINTS", "a,b,c"),
        (BY_HAND, "PADDLE_TRAINER_ENDPOINTS", "a:1,b:2,b:2"),
        (BY_HAND, "PADDLE_TRAINER_ENDPOINTS", ""),
        (BY_HAND, "PADDLE_CURRENT_ENDPOINT", "a:1"),
        (BY_HAND, "PADDLE_LOCAL_SIZE", "1"),
        ({}, "PADDLE_TRAINER_ID", "1"),
        (PS, "TRAINING_ROLE", "HETER_TRAINER"),
        (PS, "TRAINING_ROLE", ""),
        (PS, "PADDLE_TRAINING_ROLE", "TRAINER"),
        (PS, "PADDLE_PSERVERS_IP_PORT_LIST", ""),
        (PS, "POD_IP", "c"),
        (PS, "PADDLE_PORT", "9"),
        (FLUID, "PADDLE_CURRENT_IP", ""),
        (FLUID, "PADDLE_TRAINERS", ""),
        (FLUID, "PADDLE_PSERVER_PORT", "70000"),
        (SRUN, "SLURM_NODEID", "4"),
        (TORCH, "RANK", "2"),
        (TORCH, "RANK", ""),
        (TORCH, "WORLD_SIZE", ""),
        (TORCH, "MASTER_PORT", ""),
    ],
)
def test_an_inconsistent_variable_is_named(env, name, value):
    with pytest.raises(ConfigError, match=rf"[( ]{name}(={value}| is not set)"):
        detect_role(env | {name: value})


def test_any_mix_of_variables_gives_a_sound_role_or_a_config_error():
    rng = random.Random(0)
    bases = [BY_HAND, PS, PS | AS_WORKER, FLUID, SRUN, TORCH]
    names = sorted({name for base in bases for name in base})
    values = ["", "0", "1", "5", "-1", "²", "a", "a:1", ",", "a:1,a:1", "[", "0(x0)", "TRAINER"]
    for _ in range(3000):
        env = rng.choice(bases) | {rng.choice(names): rng.choice(values) for _ in range(2)}
        try:
            role = detect_role(env)
        except ConfigError:
            continue
        assert role.rank < (len(role.servers) if role.kind == "server" else role.world_size)
        assert role.local_rank < role.local_size
        assert role.master or role.servers or role.world_size == 1


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("a", "a"), ("a,b[1-2]", "a"), ("n[001,005-7],m", "n001"), ("r[1-2]n[03-4]-ib", "r1n03-ib")],
)
def test_first_host(nodes, first):
    assert first_host(nodes) == first


@pytest.mark.parametrize(
    ("options", "servers"),
    [(["--nproc_per_node=2"], 0), (["--server_num=2", "--worker_num=2"], 2)],
)
def test_roles_under_the_real_fleetrun(tmp_path, options, servers):
    (tmp_path / "script.py").write_text(
        "import glob, time\n"
        "from fleettrain.distributed.environment import detect_role\n"
        "r = detect_role()\n"
        "open(f'{r.kind} {r.rank} of {r.world_size}, {r.local_size} here.role', 'w')\n"
        # fleetrun ends the servers with the workers.
        "while len(glob.glob('*.role')) < r.world_size + len(r.servers): time.sleep(0.02)\n"
    )
    jobs.run(["-m", "paddle.distributed.launch", *options, "script.py"], cwd=tmp_path)
    names = [f"server {rank}" for rank in range(servers)] + ["worker 0", "worker 1"]
    found = sorted(path.stem for path in tmp_path.glob("*.role"))
    assert found == [f"{name} of 2, {2 + servers} here" for name in names]

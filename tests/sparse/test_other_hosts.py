"""The shards of a job on one host, as a second network namespace finds them."""

import sys

import pytest

from tests import jobs
from tests.launch.commands import until
from tests.strategies import ps_jobs
from tests.system.hosts import ADDRESSES, linked_hosts

pytestmark = pytest.mark.system

HERE = ADDRESSES["alpha"]
TRAIN = f"""
import os, socket, time
import numpy as np
from fleettrain import Trainer
from fleettrain.models import DeepFM
from fleettrain.sparse.service import connection

trainer, data = Trainer(DeepFM(1, 0, hidden=())), (np.zeros((8, 0)), np.c_[:8], np.zeros(8))
trainer.fit(data)
if trainer.is_main:
    control = socket.create_server(("{HERE}", 0))
    shards = [link.address for link in connection._joined[0].client._links]
    with open("writing", "w") as file:
        print("{{}}:{{}}".format(*control.getsockname()), *shards, file=file)
    os.rename("writing", "addresses")
    while os.path.exists("addresses"):
        time.sleep(0.1)
trainer.fit(data)
"""
KNOCK = """
import socket, sys
for address in sys.argv[1:]:
    host, port = address.split(":")
    with socket.socket() as caller:
        caller.settimeout(1)
        print("closed" if caller.connect_ex((host, int(port))) else "open")
"""
FLEETRUN = "-m", "paddle.distributed.launch", f"--host={HERE}"
BY_HAND = {"PADDLE_PSERVER_IPS": HERE, "PADDLE_CURRENT_IP": HERE}


@pytest.mark.parametrize(
    "launcher",
    [(*FLEETRUN, "--nproc_per_node=2"), (*FLEETRUN, "--server_num=2", "--trainer_num=1"), ()],
    ids=["shards", "servers", "by hand"],
)
def test_they_take_no_connection_from_another_host(launcher, tmp_path):
    with linked_hosts(tmp_path) as (alpha, beta):
        (alpha.disk / "train.py").write_text(TRAIN)
        variables = [{}] if launcher else [{**own, **BY_HAND} for own in ps_jobs.fluid(1)]
        job = [alpha.start(sys.executable, *launcher, "train.py", env=own) for own in variables]
        addresses = alpha.disk / "addresses"
        until(lambda: addresses.exists() or any(each.code is not None for each in job))
        assert addresses.exists(), [each.output for each in job]
        control, *shards = addresses.read_text().split()
        assert shards and all(address.startswith(HERE) for address in shards)
        answers = beta.run(sys.executable, "-c", KNOCK, control, *shards).split()
        assert answers == ["open", *["closed"] * len(shards)]
        addresses.unlink()
        jobs.wait(job)

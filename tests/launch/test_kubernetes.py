import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from fleettrain.launch.cli import main
from fleettrain.launch.job import make_job
from fleettrain.launch.schedulers import kubernetes
from tests.launch.commands import AWKWARD

FULL = {
    "max_restarts": 2,
    "env": {"NOTE": "$(HOME) $$", "LEVEL": 3},
    "kubernetes": {
        "image": "example.com/train:1",
        "namespace": "research",
        "nodes": 2,
        "gpus_per_node": 4,
        "cpu": 1.5,
        "memory": "32Gi",
        "workdir": "/app",
        "volumes": [
            {"mount": "/data", "read_only": True, "nfs": {"server": "nas", "path": "/sets"}},
            {"mount": "/runs", "persistentVolumeClaim": {"claimName": "runs"}},
        ],
        "env_from_secrets": ["storage-keys"],
        "image_pull_secrets": "registry",
        "node_selector": {"pool": "a100"},
        "tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists"}],
        "service_account": "trainer",
    },
}


def render(settings, *command):
    return kubernetes.render(make_job(settings, [str(part) for part in command], "job.yml"))


def pods(text):
    """Each pod's command and variables as the kubelet makes them, with loopback for DNS."""
    secret, service, job = yaml.safe_load_all(text)
    pod, name = job["spec"]["template"], job["metadata"]["name"]
    assert pod["spec"]["subdomain"] == service["metadata"]["name"]
    assert service["spec"]["selector"].items() <= pod["metadata"]["labels"].items()
    assert pod["spec"]["enableServiceLinks"] is False  # or the kubelet would add variables
    (container,) = pod["spec"]["containers"]

    def expand(value, env):
        value = re.sub(r"\$\$|\$\((\w+)\)", lambda m: env.get(m[1], m[0]) if m[1] else "$", value)
        port = 14_000 + os.getpid() % 20 * 40
        dns_name = rf"{name}-(\d)\.{pod['spec']['subdomain']}:6170"
        return re.sub(dns_name, lambda m: f"127.0.0.1:{port + 10 * int(m[1])}", value)

    for index in range(job["spec"]["completions"]):
        env = {}
        for entry in container["env"]:
            if "value" in entry:
                env[entry["name"]] = expand(entry["value"], env)
            elif reference := entry["valueFrom"].get("secretKeyRef"):
                assert reference["name"] == secret["metadata"]["name"]
                env[entry["name"]] = secret["stringData"][reference["key"]]
            else:
                assert "job-completion-index" in entry["valueFrom"]["fieldRef"]["fieldPath"]
                env[entry["name"]] = str(index)
        yield [expand(part, env) for part in container["command"]], env


@pytest.mark.parametrize("version", [[], ["-k", "1.26"]], ids=["newest", "oldest"])
def test_manifests_are_valid(tmp_path, version):
    servers = {"server_num": 2, "trainer_num": 3, "kubernetes": {"image": "a"}}
    text = render(FULL, "Train_v2.py", *AWKWARD) + "---\n" + render(servers, "2.py")
    (tmp_path / "all.yml").write_text(text)
    validator = Path(sys.executable).with_name("kubernetes-validate")
    command = [validator, "--strict", *version, tmp_path / "all.yml"]
    report = subprocess.check_output(command, text=True, timeout=120)
    assert report.count("passed for resource") == 6


def test_gpus_volumes_and_variables_reach_the_pod():
    text = render(FULL, "train.py", "1e-3", "y")
    (container,) = list(yaml.safe_load_all(text))[2]["spec"]["template"]["spec"]["containers"]
    assert container["resources"]["limits"]["nvidia.com/gpu"] == "4"
    assert [m["mountPath"] for m in container["volumeMounts"]] == ["/data", "/runs", "/dev/shm"]
    assert '- "1e-3"' in text and '- "y"' in text  # kubectl would read a number and a boolean
    for command, env in pods(text):
        assert "--nproc_per_node=4" in command and "--max_restarts=2" in command
        assert (env["NOTE"], env["LEVEL"]) == ("$(HOME) $$", "3")


def test_each_job_gets_a_secret_of_its_own(monkeypatch):
    monkeypatch.setenv("FLEETTRAIN_TOKEN", "personal")
    tokens = {env["FLEETTRAIN_TOKEN"] for _ in "ab" for _, env in pods(render(FULL, "a.py"))}
    assert len(tokens) == 2 and "personal" not in tokens


def test_the_pod_can_be_amended():
    more = {"resources": {"limits": {"rdma/hca": 1}}, "env": [{"name": "LEVEL", "value": "4"}]}
    spec = {
        "schedulerName": "volcano",
        "nodeSelector": None,
        "tolerations": [{"key": "spot"}],
        "containers": [{"name": "train", **more}],
    }
    section = FULL["kubernetes"] | {"pod": {"metadata": {"labels": {"a": "b"}}, "spec": spec}}
    text = render(FULL | {"kubernetes": section}, "train.py")
    job = list(yaml.safe_load_all(text))[2]
    pod = job["spec"]["template"]["spec"]
    assert job["metadata"]["labels"]["a"] == job["spec"]["template"]["metadata"]["labels"]["a"]
    assert pod["schedulerName"] == "volcano" and "nodeSelector" not in pod
    assert [each["key"] for each in pod["tolerations"]] == ["nvidia.com/gpu", "spot"]
    assert {"rdma/hca", "nvidia.com/gpu"} < pod["containers"][0]["resources"]["limits"].keys()
    assert [env["LEVEL"] for _, env in pods(text)] == ["4", "4"]


def test_a_refusal_by_kubectl_is_passed_on(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    Path("job.yml").write_text(json.dumps(FULL))
    assert main(["launch", "--conf=job.yml", "a.py"]) == 2
    assert "kubectl is not installed" in capfd.readouterr().err
    Path("kubectl").write_text('#!/bin/sh\necho "no access with $1" >&2; exit 5\n')
    Path("kubectl").chmod(0o755)
    assert main(["launch", "--conf=job.yml", "a.py"]) == 1
    assert "no access with --namespace=research" in capfd.readouterr().err

"""A job as Kubernetes manifests: an Indexed Job with a launcher in each pod."""

import re
import secrets
from collections.abc import Iterable
from typing import Any

import yaml

from fleettrain.distributed.secret import TOKEN_VARIABLE
from fleettrain.errors import ConfigError
from fleettrain.launch.job import Job
from fleettrain.launch.schedulers.kubernetes import launcher
from fleettrain.launch.schedulers.kubernetes.patch import patched
from fleettrain.launch.settings import Settings

NAME_LABEL = "app.kubernetes.io/name"
KEYS = [
    "name",
    "namespace",
    "image",
    "nodes",
    "gpus_per_node",
    "cpu",
    "memory",
    "volumes",
    "env_from_secrets",
    "workdir",
    "python",
    "port",
    "node_selector",
    "tolerations",
    "image_pull_secrets",
    "service_account",
    "pod",
]
_VOLUME_SOURCES = [
    "persistentVolumeClaim",
    "hostPath",
    "nfs",
    "csi",
    "configMap",
    "secret",
    "emptyDir",
]
# What the `restricted` standard asks for. Elsewhere it would stop every image that runs as root.
_RESTRICTED = {
    "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
    "containers": [
        {
            "name": "train",
            "securityContext": {
                "allowPrivilegeEscalation": False,
                "capabilities": {"drop": ["ALL"]},
            },
        }
    ],
}


class _Dumper(yaml.SafeDumper):
    """Quotes all text but plain words: kubectl takes `1e-3` for a number and `y` for true."""

    def represent_text(self, text: str) -> yaml.Node:
        plain = re.fullmatch(r"[A-Za-z/][\w./-]+", text, re.ASCII)
        return self.represent_scalar("tag:yaml.org,2002:str", text, None if plain else '"')

    def ignore_aliases(self, data: Any) -> bool:
        return True


_Dumper.add_representer(str, _Dumper.represent_text)


def _literal(text: str) -> str:
    """Kubernetes expands $(NAME) in commands and variables, and reads $$ as $."""
    return text.replace("$", "$$")


def _given(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value}


def _volumes(settings: Settings) -> tuple[list[Any], list[Any]]:
    """The pod's volumes, and the container's mounts."""
    volumes, mounts = [], []
    entries = settings.entries("volumes")
    if not any(isinstance(entry, dict) and entry.get("mount") == "/dev/shm" for entry in entries):
        # NCCL and Paddle's loader workers need more than the default 64 MB.
        entries = [*entries, {"mount": "/dev/shm", "emptyDir": {"medium": "Memory"}}]
    for index, entry in enumerate(entries):
        volume = Settings(entry, ["mount", "read_only", *_VOLUME_SOURCES], "kubernetes: volumes")
        source = {key: volume.values[key] for key in _VOLUME_SOURCES if key in volume}
        if [type(value) for value in source.values()] != [dict]:
            raise ConfigError(
                "kubernetes: each of the volumes needs one source, written as in a pod, such as "
                "`persistentVolumeClaim: {claimName: data}`"
            )
        if not volume.text("mount").startswith("/"):
            raise volume.error("mount", "an absolute path")
        if not isinstance(read_only := volume.values.get("read_only", False), bool):
            raise volume.error("read_only", "true or false")
        name = f"volume-{index}"
        volumes.append({"name": name, **source})
        mounts.append(_given(name=name, mountPath=volume.text("mount"), readOnly=read_only))
    return volumes, mounts


def _resources(settings: Settings, gpus: int) -> dict[str, Any]:
    requests = {key: str(settings.values[key]) for key in ("cpu", "memory") if key in settings}
    for key, amount in requests.items():
        if not re.fullmatch(r"[0-9]+(\.[0-9]+)?([mkMGT]|[KMGT]i)?", amount):
            raise settings.error(key, "a Kubernetes quantity, such as 8, 500m or 32Gi")
    # As limits, they are also the requests, and the threads follow the CPU limit.
    return _given(limits=requests | ({"nvidia.com/gpu": str(gpus)} if gpus else {}))


def _pod(job: Job, settings: Settings, name: str, nodes: int) -> dict[str, Any]:
    if not settings.text("image"):
        raise settings.error("image", "a container image with fleettrain and the script")
    gpus = settings.number("gpus_per_node", len(job.gpus), least=0, most=1024)
    port = settings.number("port", 6170, most=60_000)
    endpoints = ",".join(f"{name}-{index}.{name}:{port}" for index in range(nodes))
    launch = [_literal(settings.text("python", "python3")), "-m", "fleettrain", "launch"]
    place = [f"--endpoints={endpoints}", "--node_rank=$(JOB_COMPLETION_INDEX)"] if nodes > 1 else []
    index = {"fieldPath": "metadata.annotations['batch.kubernetes.io/job-completion-index']"}
    token = {"secretKeyRef": {"name": name, "key": "token"}}
    volumes, mounts = _volumes(settings)
    container = _given(
        name="train",
        image=settings.text("image"),
        workingDir=settings.text("workdir"),
        command=[*launch, *place, *map(_literal, job.node_arguments(gpus))],
        env=[
            {"name": "JOB_COMPLETION_INDEX", "valueFrom": {"fieldRef": index}},
            {"name": launcher.VARIABLE, "value": "1"},
            {"name": TOKEN_VARIABLE, "valueFrom": token},
            *(
                {"name": key, "value": _literal(value)}
                for key, value in job.env.items()
                if key != TOKEN_VARIABLE
            ),
        ],
        envFrom=[{"secretRef": {"name": secret}} for secret in settings.split("env_from_secrets")],
        resources=_resources(settings, gpus),
        volumeMounts=mounts,
        terminationMessagePolicy="FallbackToLogsOnError",
    )
    pod = _given(
        subdomain=name,
        restartPolicy="Never",
        terminationGracePeriodSeconds=job.grace_period + 10,
        containers=[container],
        volumes=volumes,
        nodeSelector=settings.mapping("node_selector"),
        tolerations=settings.entries("tolerations"),
        imagePullSecrets=[{"name": secret} for secret in settings.split("image_pull_secrets")],
        serviceAccountName=settings.text("service_account"),
    )
    # Or a Service named `paddle-pserver` would set PADDLE_PSERVER_PORT to a URL, and so on.
    return pod | {"enableServiceLinks": False}


def _amended(template: dict[str, Any], settings: Settings) -> dict[str, Any]:
    where, labels = "kubernetes: pod", template["metadata"]["labels"]
    patch = Settings(settings.values.get("pod"), ["metadata", "spec"], where).values
    template = patched(template, patch, where)
    containers = template["spec"].get("containers", [])
    if not containers or not all(isinstance(c, dict) and "image" in c for c in containers):
        raise ConfigError(
            f"{where}: each of the containers needs `name: train`, to amend the script's "
            "container, or an image of its own"
        )
    if not labels.items() <= template["metadata"].get("labels", {}).items():
        raise ConfigError(f"{where}: the pods find each other by {' and '.join(labels)}. Keep them")
    return template


def manifests(job: Job, restricted: bool = False) -> list[dict[str, Any]]:
    """The job's Secret, Service and Job. `restricted` fits the pods to that security standard."""
    settings = Settings(job.scheduler_settings, KEYS, "kubernetes")
    name = settings.text("name", job.name)
    # A pod's host name is this and its index, in at most 63 characters.
    if not re.fullmatch(r"[a-z]([a-z0-9-]{0,55}[a-z0-9])?", name):
        raise settings.error("name", "up to 57 small letters, digits and `-`, led by a letter")
    nodes = settings.number("nodes", job.trainer_num + job.server_num if job.trainer_num else 1)
    job.check_nodes(nodes)
    labels = {NAME_LABEL: "fleettrain", "app.kubernetes.io/instance": name}
    metadata = _given(name=name, namespace=settings.text("namespace"), labels=labels)
    # The launchers restart the processes. Kubernetes only replaces a pod that was taken away.
    stopped = {"containerName": "train", "operator": "In", "values": [launcher.TAKEN_AWAY]}
    failed = {"operator": "NotIn", "values": [launcher.KILLED, launcher.TAKEN_AWAY]}
    replacing = [
        {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
        {"action": "Ignore", "onExitCodes": stopped, "onPodConditions": []},  # 1.26 wants both
        {"action": "FailJob", "onExitCodes": failed, "onPodConditions": []},
    ]
    pod = patched(_pod(job, settings, name, nodes), _RESTRICTED if restricted else {}, "")
    template = _amended({"metadata": {"labels": labels}, "spec": pod}, settings)
    metadata["labels"] = template["metadata"]["labels"]  # a queue, such as Kueue, reads the Job's
    token = job.env.get(TOKEN_VARIABLE) or secrets.token_hex(32)
    service = {"clusterIP": "None", "selector": labels, "publishNotReadyAddresses": True}
    indexed_job = {
        "completionMode": "Indexed",
        "completions": nodes,
        "parallelism": nodes,
        "backoffLimit": job.max_restarts,
        "podFailurePolicy": {"rules": replacing},
        "template": template,
    }
    return [
        _given(apiVersion="v1", kind="Secret", metadata=metadata, stringData={"token": token}),
        _given(apiVersion="v1", kind="Service", metadata=metadata, spec=service),
        _given(apiVersion="batch/v1", kind="Job", metadata=metadata, spec=indexed_job),
    ]


def dump(objects: Iterable[Any]) -> str:
    """The objects as `kubectl create` takes them."""
    return yaml.dump_all(objects, Dumper=_Dumper, sort_keys=False, width=10_000)


def render(job: Job) -> str:
    """The job's manifests as text."""
    return dump(manifests(job))

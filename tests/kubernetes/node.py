"""The first process in the cluster's namespaces. The cluster lives until its input is closed."""

import json
import os
import secrets
import signal
import socket
import subprocess
import sys
from pathlib import Path

from tests.kubernetes import image
from tests.kubernetes.isolation import run, shut_in
from tests.launch.commands import until

PROGRAMS = image.ROOT / ".kubernetes"
PATH = ":".join(f"{PROGRAMS}/{bin}" for bin in ("conda/bin", "debian/usr/bin", "debian/usr/sbin"))
ADDRESS = "10.88.0.1"
RUNTIME = "/run/containerd/containerd.sock"


def write(name, content):
    path = Path(name).absolute()
    path.parent.mkdir(exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    return path


def start(program, *arguments):
    with open(f"{program}.log", "w") as log:
        subprocess.Popen(
            [program, *map(str, arguments)], stdin=subprocess.DEVNULL, stdout=log, stderr=log
        )


def succeeds(*command):
    return subprocess.run(command, capture_output=True).returncode == 0


def start_runtime():
    network = {"type": "host-local", "subnet": "10.88.0.0/24", "gateway": ADDRESS}
    bridge = {"type": "bridge", "bridge": "pods", "ipam": network}
    cni = write("cni/pods.conflist", {"cniVersion": "0.4.0", "name": "pods", "plugins": [bridge]})
    start(
        "containerd",
        "--config",
        write(
            "containerd.toml",
            f"""version = 2
            disabled_plugins = ["io.containerd.internal.v1.opt"]
            [plugins."io.containerd.grpc.v1.cri"]
            sandbox_image = "{image.IMAGE}"
            restrict_oom_score_adj = true
            disable_apparmor = true
            cni = {{bin_dir = "{PROGRAMS}/debian/usr/lib/cni", conf_dir = "{cni.parent}"}}
            [plugins."io.containerd.grpc.v1.cri".containerd]
            snapshotter = "native"
            [plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
            runtime_type = "io.containerd.runc.v2"
            base_runtime_spec = "{write("container.json", container())}"
            """,
        ),
    )
    Path("image.tar").write_bytes(image.build())
    until(lambda: os.path.exists(RUNTIME))
    run("ctr", "--namespace=k8s.io", "images", "import", "--snapshotter=native", "image.tar")


def container():
    """What every container starts from: the usual, and this machine's Python."""
    standard = {
        "/proc": ["proc"],
        "/dev": ["tmpfs", "mode=755"],
        "/dev/pts": ["devpts", "newinstance", "ptmxmode=0666"],
        "/sys": ["sysfs", "ro"],
    }
    mounts = [
        {"destination": path, "type": kind, "source": kind, "options": options}
        for path, (kind, *options) in standard.items()
    ] + [
        {"destination": path, "type": "bind", "source": path, "options": ["rbind", "ro"]}
        for path in image.MOUNTED
    ]
    no_devices = {"allow": False, "access": "rwm"}
    namespaces = [{"type": kind} for kind in ("pid", "ipc", "uts", "mount", "network")]
    return {
        "ociVersion": "1.0.2",
        "process": {"cwd": "/", "user": {"uid": 0, "gid": 0}, "capabilities": {}},
        "root": {"path": "rootfs"},
        "mounts": mounts,
        "linux": {"namespaces": namespaces, "resources": {"devices": [no_devices]}},
    }


def start_control_plane():
    token, certificates = secrets.token_hex(16), Path("certificates").absolute()
    server = {"server": f"https://{ADDRESS}:6443"}
    server["certificate-authority"] = f"{certificates}/apiserver.crt"
    config = {
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
    }
    config |= {"apiVersion": "v1", "kind": "Config", "current-context": "test"}
    kubeconfig = f"--kubeconfig={write('kubeconfig', config)}"
    start("etcd", "--data-dir=/var/lib/etcd", "--log-level=error")
    start(
        "kube-apiserver",
        "--etcd-servers=http://127.0.0.1:2379",
        f"--advertise-address={ADDRESS}",
        f"--cert-dir={certificates}",
        f"--token-auth-file={write('tokens', f'{token},admin,admin,system:masters')}",
        "--service-cluster-ip-range=10.89.0.0/24",
        "--service-account-issuer=test",
        # It makes this key for itself, before it reads these options.
        f"--service-account-key-file={certificates}/apiserver.key",
        f"--service-account-signing-key-file={certificates}/apiserver.key",
        "--kubelet-preferred-address-types=InternalIP",
    )
    until(lambda: succeeds("kubectl", kubeconfig, "get", "--raw=/readyz"))
    alone = [kubeconfig, "--leader-elect=false", "--secure-port=0"]
    controllers = "job,garbagecollector,endpointslice,serviceaccount,resourcequota,podgc"
    controllers += ",root-ca-cert-publisher,persistentvolume-binder"
    quick = "--pvclaimbinder-sync-period=1s"
    start("kube-controller-manager", *alone, quick, f"--controllers={controllers}")
    start("kube-scheduler", *alone)
    zone = f"kubernetes cluster.local {{\nkubeconfig {Path('kubeconfig').absolute()} test\n}}"
    start("coredns", "-conf", write("Corefile", f".:53 {{\n{zone}\n}}\n"))
    return kubeconfig


def start_kubelet(kubeconfig):
    config = {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "containerRuntimeEndpoint": f"unix://{RUNTIME}",
        "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
        "authorization": {"mode": "AlwaysAllow"},
        "clusterDNS": [ADDRESS],
        "clusterDomain": "cluster.local",
        "resolvConf": "",
        "cgroupsPerQOS": False,
        "enforceNodeAllocatable": [],
        "makeIPTablesUtilChains": False,
        "failSwapOn": False,
        "evictionHard": {"memory.available": "1Mi"},
        "imageGCHighThresholdPercent": 100,
        "volumePluginDir": "/var/lib/volume-plugins",
    }
    start("kubelet", kubeconfig, f"--config={write('kubelet.json', config)}", "--node-ip", ADDRESS)


if __name__ == "__main__":
    shut_in(folder := sys.argv[1])
    os.chdir(folder)
    os.environ.update(HOME=folder, TMPDIR="/run")
    socket.sethostname("node")
    run("ip", "link", "set", "lo", "up")
    run("ip", "link", "add", "pods", "address", "02:00:00:00:00:01", "up", "type", "bridge")
    run("ip", "address", "add", f"{ADDRESS}/24", "dev", "pods")
    start_runtime()
    start_kubelet(start_control_plane())
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # orphans become ours, and need no waiting for
    Path("started").touch()
    sys.stdin.read()

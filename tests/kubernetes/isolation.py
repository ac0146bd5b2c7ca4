"""What keeps the cluster from changing the machine: namespaces, cgroups and mounts of its own."""

import os
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.launch.commands import until

UNSHARE = "unshare --net --mount --uts --ipc --cgroup --pid --fork --mount-proc --kill-child"
CGROUPS = Path("/sys/fs/cgroup")
#: The kubelet sets these to the values here. No namespace holds them, so it gets plain files.
MACHINE_WIDE = {
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "kernel/keys/root_maxkeys": 1_000_000,
    "kernel/keys/root_maxbytes": 25_000_000,
}


def run(*command):
    return subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE).stdout


def hierarchies():
    """The folder of each cgroup hierarchy, its controllers (none in version 2) and our cgroup."""
    mounts = [line.split() for line in Path("/proc/mounts").read_text().splitlines()]
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, own = line.split(":", 2)
        for _, folder, kind, options, *_ in mounts:
            old = kind == "cgroup" and set(controllers.split(",")) <= set(options.split(","))
            if old or (kind == "cgroup2" and not controllers):
                yield Path(folder), controllers, own.lstrip("/")
                break


def machine_state():
    """What the cluster's programs would change, were they not shut in."""
    made = ["/var/lib/kubelet", "/var/lib/cni", "/var/log/pods", "/run/containerd", "/opt/cni"]
    return (
        {name: Path("/proc/sys", name).read_text() for name in MACHINE_WIDE},
        [path for path in made if os.path.exists(path)],
        [path for name in ("k8s.io", "kubepods") for path in CGROUPS.glob(f"*/{name}")],
        sorted(os.listdir("/sys/class/net")),
    )


@contextmanager
def own_cgroups():
    """New cgroups, which the cluster will take for the roots. All that it made goes with them."""
    made = []
    try:
        for top, controllers, own in hierarchies():
            # In version 2 a cgroup with processes, such as ours, can hand down no controllers.
            parent = top if top == CGROUPS else top / own
            (cgroup := parent / f"fleettrain-test-{os.getpid()}").mkdir()
            made.append(cgroup)
            for name in ("cpuset.cpus", "cpuset.mems") if "cpuset" in controllers else ():
                (cgroup / name).write_text((parent / name).read_text())
            # On a busy machine a cgroup gets the time of one process, and this holds about eight.
            for name, weight in {"cpu.shares": 8 * 1024, "cpu.weight": 8 * 100}.items():
                if (cgroup / name).exists():
                    (cgroup / name).write_text(str(weight))
        yield made
    finally:
        for cgroup in made:
            until(lambda cgroup=cgroup: _remove(cgroup))


def _remove(cgroup):
    with suppress(OSError):  # until its last process has gone
        for folder, _, _ in os.walk(cgroup, topdown=False):
            os.rmdir(folder)
    return not cgroup.exists()


def shut_in(folder):
    """Inside the namespaces: leave only `folder` and scratch memory writable."""
    assert os.getpid() == 1, "this must run in namespaces of its own"
    found = list(hierarchies())
    run("mount", "--bind", folder, folder)
    for path in ("/run", "/var/lib", "/var/log"):
        run("mount", "-t", "tmpfs", "tmpfs", path)
    run("mount", "-o", "remount,bind,ro", "/")
    for name, value in MACHINE_WIDE.items():
        (stand_in := Path("/run", name.replace("/", "."))).write_text(f"{value}\n")
        run("mount", "--bind", stand_in, f"/proc/sys/{name}")
    run("mount", "-t", "sysfs", "-o", "ro", "sysfs", "/sys")
    run("mount", "-t", "tmpfs", "tmpfs", CGROUPS)
    for top, controllers, _ in found:
        top.mkdir(exist_ok=True)
        kind = ["cgroup", "-o", controllers] if controllers else ["cgroup2"]
        run("mount", "-t", *kind, "cgroup", top)
        for name in controllers.split(",") if "," in controllers else ():
            (CGROUPS / name).symlink_to(top)
    if (available := CGROUPS / "cgroup.controllers").exists():
        (CGROUPS / "node").mkdir()
        for pid in (CGROUPS / "cgroup.procs").read_text().split():
            (CGROUPS / "node/cgroup.procs").write_text(pid)
        wanted = " ".join(f"+{name}" for name in available.read_text().split())
        (CGROUPS / "cgroup.subtree_control").write_text(wanted)
    run("mount", "--make-rshared", "/")

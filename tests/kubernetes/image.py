"""The pods' image. It holds `sleep` alone; the runtime mounts this machine's Python into it."""

import hashlib
import io
import json
import os
import platform
import re
import subprocess
import sys
import tarfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
IMAGE = "fleettrain-test:1"
MOUNTED = sorted({"/usr", sys.base_prefix, sys.prefix, str(ROOT)})


def _archive(files, links=()):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            if content is None:
                entry.type, entry.mode = tarfile.DIRTYPE, 0o1777
            else:
                entry.size, entry.mode = len(content), 0o755
            tar.addfile(entry, io.BytesIO(content or b""))
        for name in links:
            entry = tarfile.TarInfo(name)
            entry.type, entry.linkname = tarfile.SYMTYPE, f"usr/{name}"
            tar.addfile(entry)
    return buffer.getvalue()


def build():
    """The image, as `docker save` would write it."""
    libraries = re.findall(r"/\S+", subprocess.check_output(["ldd", "/bin/sleep"], text=True))
    files = {
        "usr" + path.removeprefix("/usr"): Path(path).read_bytes()
        for path in ["/bin/sleep", *libraries]
    }
    layer = _archive(files | {"tmp": None}, ["bin", "lib", "lib64"])
    variables = [f"PATH={os.path.dirname(sys.executable)}:/usr/bin", f"PYTHONPATH={ROOT}"]
    config = {
        "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
        "os": "linux",
        "config": {"Cmd": ["/bin/sleep", "infinity"], "Env": variables},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]},
    }
    manifest = [{"Config": "config.json", "RepoTags": [IMAGE], "Layers": ["layer.tar"]}]
    documents = {"config.json": config, "manifest.json": manifest}
    return _archive(
        {name: json.dumps(value).encode() for name, value in documents.items()}
        | {"layer.tar": layer}
    )

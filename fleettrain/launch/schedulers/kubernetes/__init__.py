"""Jobs on Kubernetes: their `manifests`, their `submission`, and the `launcher` in each pod."""

from fleettrain.launch.schedulers.kubernetes.manifests import KEYS, render
from fleettrain.launch.schedulers.kubernetes.submission import submit

__all__ = ["KEYS", "render", "submit"]

"""How timm and Transformers publish ResNet-50."""

import re
from collections.abc import Callable

from fleettrain.core import hub
from fleettrain.core.weights import torch_name
from fleettrain.errors import ConfigError
from fleettrain.models.pretrained import Published

_IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
# These change what is computed, and not always the shapes of the weights.
_TRANSFORMERS = {
    "depths": [3, 4, 6, 3],
    "layer_type": "bottleneck",
    "hidden_act": "relu",
    "downsample_in_first_stage": False,
    "downsample_in_bottleneck": False,
}


def naming(source: Published) -> Callable[[str], str]:
    """From the name of one of our tensors to its published one. It refuses other networks."""
    config = source.config
    if config.get("model_type") == "resnet":
        others = [f"{k}={config[k]}" for k, v in _TRANSFORMERS.items() if config.get(k, v) != v]
        if not others:
            return _in_transformers
        kind = f"a ResNet with {others[0]}"
    elif config.get("architecture") == "resnet50":
        given = config.get("pretrained_cfg") or {}
        stated = {key: given.get(key, value) for key, value in _IMAGENET.items()}
        if stated != _IMAGENET:
            options = "mean={mean}, std={std}".format(**stated)
            hub.say_once(f"{source.name} expects images read with {options}")
        return torch_name
    else:
        kind = f"a {config.get('architecture') or config.get('model_type') or 'model of no type'}"
    raise ConfigError(
        f"{source.name} is {kind}. ResNet50 loads only ResNet-50 v1.5, as in "
        "'timm/resnet50.a1_in1k' or 'microsoft/resnet-50'"
    )


def _in_transformers(path: str) -> str:
    layer, _, kind = torch_name(path).rpartition(".")
    if layer == "fc":
        return f"classifier.1.{kind}"
    part = "convolution" if "conv" in layer or layer.endswith(".0") else "normalization"
    if not (found := re.fullmatch(r"layer(\d)\.(\d)\.(.*)", layer)):
        return f"resnet.embedder.embedder.{part}.{kind}"
    stage, block, name = found.groups()
    inner = "shortcut" if name.startswith("downsample") else f"layer.{int(name[-1]) - 1}"
    return f"resnet.encoder.stages.{int(stage) - 1}.layers.{block}.{inner}.{part}.{kind}"

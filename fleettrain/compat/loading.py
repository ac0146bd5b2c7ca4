"""Telling weights that a script has loaded from those that Paddle drew at random.

A rerun draws other first weights, and must still resume; one that loads other weights must not.
`Layer.set_state_dict` leaves no trace, so from this import on it marks the parameters that it sets.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import wraps
from typing import Any

import paddle

_MARK = "_fleettrain_loaded"
_stock = paddle.nn.Layer.set_state_dict


@dataclass
class Loaded:
    copy_of: str | None = None  # the name of the live parameter that gave the values, if one did
    digest: str | None = None  # of the values, taken before they are first trained


def mark_loaded(parameters: Iterable[paddle.Tensor]) -> None:
    for parameter in parameters:
        setattr(parameter, _MARK, Loaded())


def loaded(parameter: paddle.Tensor) -> Loaded | None:
    return getattr(parameter, _MARK, None)


@wraps(_stock)
def _set_state_dict(self: Any, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
    result = _stock(self, state_dict, *args, **kwargs)
    for path, parameter in self.named_parameters():
        source = state_dict.get(path, state_dict.get(parameter.name))
        if source is not None and source is not parameter:
            setattr(parameter, _MARK, Loaded(getattr(source, "name", None)))
    return result


for _name in ("set_state_dict", "set_dict", "load_dict"):
    setattr(paddle.nn.Layer, _name, _set_state_dict)

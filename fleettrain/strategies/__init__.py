"""How a step runs: in one process, data-parallel, against servers or as a static graph."""

from typing import TYPE_CHECKING

from fleettrain.utils.lazy import lazy_exports

if TYPE_CHECKING:
    from fleettrain.strategies.data_parallel import DataParallel as DataParallel
    from fleettrain.strategies.parameter_server import ParameterServer as ParameterServer
    from fleettrain.strategies.static import Static as Static

_MODULES = {
    "DataParallel": "data_parallel",
    "ParameterServer": "parameter_server",
    "Static": "static",
}
__all__ = list(_MODULES)
__getattr__ = lazy_exports(__name__, _MODULES)

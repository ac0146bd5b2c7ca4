"""How a step runs: in one process, data-parallel, against servers or as a static graph."""

from fleettrain.strategies.options import DataParallel, ParameterServer, Static, Strategy

__all__ = ["DataParallel", "ParameterServer", "Static", "Strategy"]

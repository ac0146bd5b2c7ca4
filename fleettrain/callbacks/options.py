"""Checking the options of callbacks."""

import numbers

from fleettrain.errors import ConfigError


def check_positive(**options: object) -> None:
    """Refuse any option that is neither None nor a positive number."""
    for name, value in options.items():
        if value is not None and not (isinstance(value, numbers.Real) and float(value) > 0):
            raise ConfigError(f"{name} must be a positive number, not {value!r}")

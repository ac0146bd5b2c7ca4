"""The errors that a script may want to catch, and help with wording them."""

import difflib
import numbers
from collections.abc import Iterable

from fleettrain.utils.redact import redact


class _Redacted(Exception):
    """Messages quote paths and options, in which a URL may hold a password."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(redact(each) if isinstance(each, str) else each for each in args))


class Advised(_Redacted):
    """An error with many causes and one remedy, which ends each message, also a quoted one."""

    advice: str

    def __str__(self) -> str:
        cause = super().__str__().replace(f". {self.advice}", "")
        return f"{cause.rstrip('.')}. {self.advice}"


class DataError(_Redacted, ValueError):
    """The data cannot be read, or does not fit the model."""


class ConfigError(_Redacted, ValueError):
    """An option, a configuration file or the launch environment is wrong."""


class CheckpointError(_Redacted, RuntimeError):
    """A checkpoint or saved model cannot be written, is damaged, or belongs to another model."""


class PeerError(Advised, RuntimeError):
    """Another process of the job is dead, frozen or missing."""

    advice = "Look for the cause in that process's output, then start the job again"


class NonFiniteError(FloatingPointError):
    """Training produced NaN or infinity."""


def check_counts(least: int = 1, **counts: object) -> None:
    """Refuse any option that is neither None nor a whole number of `least` or more."""
    for name, count in counts.items():
        whole = isinstance(count, numbers.Integral) and not isinstance(count, bool)
        if count is not None and not (whole and int(count) >= least):  # type: ignore[call-overload]
            raise ConfigError(
                f"{name} must be a whole number of {least} or more, not {count!r:.80}"
            )


def suggest(name: str, known: Iterable[str]) -> str:
    """Return the sentence that follows "unknown name": the nearest match, or else every choice."""
    choices = sorted(known)
    nearest = difflib.get_close_matches(name, choices, n=1)
    nearest = [each for each in choices if each.lower() == name.lower()] or nearest
    return f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(choices)}."

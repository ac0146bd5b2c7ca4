"""The secret that a job's processes show to each other."""

import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path

from fleettrain.errors import ConfigError
from fleettrain.utils.redact import HIDDEN

TOKEN_VARIABLE = "FLEETTRAIN_TOKEN"


def token_path() -> Path:
    """The file that holds the user's private token."""
    return Path.home() / ".fleettrain" / "token"


def job_token() -> str:
    """`FLEETTRAIN_TOKEN`, or else the user's private token, which the first caller creates."""
    if token := os.environ.get(TOKEN_VARIABLE, "").strip():
        return _checked(token, TOKEN_VARIABLE)
    try:
        path = token_path()
        if not path.exists():
            _create(path)
        if path.stat().st_mode & 0o077:
            raise ConfigError(f"Other users can open {path}. Delete it to get a new, private one.")
        return _checked(path.read_text("ascii", errors="replace").strip(), str(path))
    except (OSError, RuntimeError) as error:
        raise ConfigError(
            f"Cannot keep the job's secret in the home folder ({error}). "
            f"Set HOME to a private folder, or {TOKEN_VARIABLE} to the same random text everywhere."
        ) from error


def _create(path: Path) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
        draft.write(secrets.token_hex(32))
        draft.flush()
        os.fsync(draft.fileno())
        # A link appears whole and never replaces a file, on NFS too, so racing ranks agree.
        with suppress(FileExistsError):
            os.link(draft.name, path)


def _checked(token: str, source: str) -> str:
    if token == HIDDEN:
        raise ConfigError(
            f"{source} holds the placeholder of a dry run. Submit the job without --dry-run."
        )
    # The token travels as gRPC metadata, which allows nothing else.
    if not (0 < len(token) <= 1024 and token.isascii() and token.isprintable()):
        raise ConfigError(f"{source} must hold 1 to 1024 printable ASCII characters.")
    return token

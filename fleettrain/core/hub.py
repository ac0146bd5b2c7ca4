"""The files of a published model: in a local folder, or on the Hugging Face Hub."""

import importlib
import logging
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from tqdm import tqdm

from fleettrain.distributed.environment import detect_role
from fleettrain.errors import CheckpointError, ConfigError
from fleettrain.utils.log import say

_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")


def say_once(message: str) -> None:
    """Say what every process of a job finds out, before there is a Trainer, on the main one."""
    role = detect_role()
    if role.rank == 0 and role.kind == "worker":
        say(message)


def extra(module: str) -> ModuleType:
    """Import a library that the extra `pretrained` brings."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ConfigError(
            f"pretrained models and tokenizers need {module}. Install the extra `pretrained`: "
            "pip install 'fleettrain[pretrained]'"
        ) from error


def fetch(source: str | os.PathLike[str], patterns: Sequence[str], revision: str | None) -> Path:
    """A folder with those files of `source` that match `patterns`.

    The Hub's client locks each file in its cache, so the ranks on one host download it once.
    """
    name, folder = os.fspath(source), Path(source).expanduser()
    if folder.is_dir():
        if revision is not None:
            raise ConfigError(f"{name} is a folder, which has no revisions. Leave revision= out")
        return folder
    if folder.is_file():
        raise ConfigError(f"{name} is a file. Give its folder, {folder.absolute().parent}")
    if not isinstance(source, str) or not _NAME.fullmatch(name):
        raise ConfigError(
            f"there is no folder {name}. Give a local folder, or a name on the Hugging Face Hub "
            "such as 'google-bert/bert-base-uncased'"
        )
    hub, errors = extra("huggingface_hub"), extra("huggingface_hub.errors")
    try:
        with _quiet():
            options = {"revision": revision, "allow_patterns": list(patterns), "tqdm_class": _Bar}
            return Path(hub.snapshot_download(name, **options))
    except Exception as error:  # of the client, or of whichever HTTP library it uses
        raise _explained(name, revision, error, errors) from error


class _Bar(tqdm):
    """Shows only on a terminal, and only while a download takes time."""

    def __init__(self, *args: Any, **options: Any) -> None:
        options.pop("name", None)  # the client's own bars have one
        options.update(disable=None, leave=False, delay=1)
        super().__init__(*args, **options)


@contextmanager
def _quiet() -> Iterator[None]:
    """Paddle sets the root logger to INFO, at which the HTTP library prints every request."""
    with ExitStack() as stack:
        for logger in map(logging.getLogger, ("httpx", "httpx2")):
            if not logger.level:
                stack.callback(logger.setLevel, logging.NOTSET)
                logger.setLevel(logging.WARNING)
        yield


def _explained(name: str, revision: str | None, error: Exception, errors: Any) -> Exception:
    answers = (getattr(each, "response", None) for each in (error, error.__cause__))
    status = next((answer.status_code for answer in answers if answer is not None), None)
    log_in = "log in with `hf auth login` or set HF_TOKEN"
    if isinstance(error, errors.RevisionNotFoundError):
        return ConfigError(f"{name} has no revision {revision!r}. Give a branch, a tag or a commit")
    if isinstance(error, errors.GatedRepoError):
        return ConfigError(f"{name} is gated. Accept its terms on its page, then {log_in}")
    if isinstance(error, errors.HFValidationError) or status in (401, 403, 404):
        return ConfigError(
            f"{name} is neither a folder here nor a model that the Hugging Face Hub offers you. "
            f"Check the spelling, as in 'google-bert/bert-base-uncased'. If it is private, {log_in}"
        )
    if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
        return CheckpointError(f"cannot store {name}: {error}. Set HF_HOME to a folder with room")
    return CheckpointError(
        f"cannot download {name}, and it is not in the cache. Check the network, and that "
        f"HF_HUB_OFFLINE is not set; or set HF_ENDPOINT to a mirror; or run `hf download {name} "
        "--local-dir FOLDER` on another host, and give that folder in place of the name. The "
        f"client said: {str(error.__cause__ or error).strip().splitlines()[:1]}"
    )

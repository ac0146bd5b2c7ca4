"""Keeping secrets out of what is printed or logged."""

import re
from collections.abc import Sequence

HIDDEN = "<hidden>"

_SECRET_NAME = re.compile(
    r"""(secret|password|passwd|passphrase|apikey|authtoken|accesstoken)(_\w*key\w*|_\d+)?$
    | (^|_)(credentials?|signature|sig|auth|authorization|jwt|sas|sk|connection_string)$
    | _(pass|pwd)$
    | (^|_)(?<!pad_)(?<!eos_)(?<!bos_)(?<!cls_)(?<!sep_)(?<!unk_)(?<!mask_)(?<!per_)token$
    | (^|(api|access|account|private|license|encryption|app|wandb|aws|s3)_?)key(_?id)?$""",
    re.VERBOSE,
)
# A password may hold `/` and `@`. A port followed by a path is no password.
_LOGIN = re.compile(r"(?<=://)[^\s/:@]*:(?!\d{1,5}/)[^\s@]*@(?:[^\s/@]*@)*")
_WEB_TOKEN = re.compile(r"(https?://)[^\s/:@]+@")
_NAME = re.compile(r"""(?<![\w-])(?:(--[\w-]+)(?:=| +(?!-))|([\w-]+)(?:=|["']: *))""")
_VALUE = re.compile(r"""(["'])(?!\$).+?(?=\1)|[^\s&"'$][^\s&"']*""")


def is_secret(name: str) -> bool:
    """Whether a variable, flag or key of this name holds a secret, as `HF_TOKEN` does."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[-. ]", "_", name).lower()
    return bool(_SECRET_NAME.search(words) or name.endswith("_KEY"))


def redact(text: object, name: str = "") -> str:
    """`text` without the logins of its URLs, and without values that have a secret's name.

    `name` is the variable, flag or key whose value `text` is, if any.

        >>> redact("s3://KEY:SECRET@bucket/a?token=abc&part=1")
        's3://<hidden>@bucket/a?token=<hidden>&part=1'
    """
    if is_secret(name) and text:
        return HIDDEN
    shown = _WEB_TOKEN.sub(rf"\1{HIDDEN}@", _LOGIN.sub(f"{HIDDEN}@", str(text)))
    for key in reversed(list(_NAME.finditer(shown))):
        if is_secret(key[1] or key[2]) and (value := _VALUE.match(shown, key.end())):
            shown = shown[: key.end()] + (value[1] or "") + HIDDEN + shown[value.end() :]
    return shown


def redact_arguments(arguments: Sequence[str]) -> list[str]:
    """A command line without its secrets, also those in the argument after a flag."""
    shown, flag = [], ""
    for argument in arguments:
        name, equals, value = argument.partition("=")
        if equals and re.fullmatch(r"[\w.-]+", name) and not is_secret(flag):
            shown.append(f"{name}={redact(value, name)}")
        else:
            shown.append(redact(argument, "" if argument.startswith("--") else flag))
        flag = argument if argument.startswith("-") and not equals else ""
    return shown

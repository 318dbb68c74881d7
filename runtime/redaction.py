"""Keep the config's secrets out of all text that a process prints or logs.

settings/secrets.py finds the secrets and registers them here. Each is replaced by its placeholder, `${env:NAME}`.
"""

import functools
import json
import re
import sys
from collections.abc import Callable
from typing import NamedTuple
from urllib.parse import quote, unquote

SHORTEST_CREDENTIAL = 4  # A shorter one would match all over the logs.
LONG = 8  # A secret of this length is also replaced inside a word.
SHORTEST_PREFIX = 12  # Messages cut long values, so the start of a credential is replaced too.


class Secret(NamedTuple):
    value: str
    placeholder: str
    is_credential: bool  # False for a value from the environment that looks like none, such as a folder


_SECRETS: dict[str, Secret] = {}  # by each way to spell the value


def register(secret: Secret) -> None:
    value = secret.value
    if len(value) < (SHORTEST_CREDENTIAL if secret.is_credential else LONG):
        return
    escaped = json.dumps(value)[1:-1], repr(value)[1:-1], quote(value, safe="", errors="replace"), unquote(value)
    for spelling in (value, *escaped):
        if spelling not in _SECRETS or secret.is_credential:
            _SECRETS[spelling] = secret
    _pattern.cache_clear()


def registered() -> list[Secret]:
    return list(dict.fromkeys(_SECRETS.values()))


def forget_all() -> None:
    _SECRETS.clear()
    _pattern.cache_clear()


def redact(text: str) -> str:
    """The text, with a placeholder for each secret in it."""
    if not _SECRETS:
        return text
    pattern, placeholders = _pattern()
    return pattern.sub(lambda found: placeholders[found.lastindex or 0] or found[0], text)


def holds_secret(text: str) -> bool:
    return redact(text) != text


def redact_standard_streams() -> None:
    """Redact all that Python writes to stdout and stderr, including users' prints and libraries' loggers.

    The method is replaced, and not the stream, because loggers keep the stream that they were made with.
    """

    def write_redacted(write: Callable[[str], int], text: str) -> int:
        write(redact(text) if isinstance(text, str) else text)
        return len(text)

    for stream in (sys.stdout, sys.stderr):
        stream.write = functools.partial(write_redacted, stream.write)  # type: ignore[method-assign]


@functools.cache
def _pattern() -> tuple[re.Pattern[str], list[str]]:
    """A regular expression with a group for each secret, and each group's placeholder. A placeholder stays as it is."""
    groups, placeholders = [r"\$\{env:\w+\}"], [""]
    for spelling in sorted(_SECRETS, key=len, reverse=True):
        groups.append(f"({_whole(spelling)})")
        placeholders.append(_SECRETS[spelling].placeholder)
    for spelling, secret in _SECRETS.items():
        if secret.is_credential and len(spelling) > SHORTEST_PREFIX and re.fullmatch(r"[\w+=.~-]+", spelling[:24]):
            groups.append(rf"({re.escape(spelling[:SHORTEST_PREFIX])}[\w+/=.~-]*)")
            placeholders.append(secret.placeholder)
    return re.compile("|".join(groups)), placeholders


def _whole(spelling: str) -> str:
    if len(spelling) >= LONG:
        return re.escape(spelling)
    return rf"(?<![^\W_]){re.escape(spelling)}(?![^\W_])"

"""Find the secrets that a config spells out: by the name of their key, or by their shape.

Each gets the name of an environment variable. A saved config has `${env:NAME}` in its place.
"""

import os
import re
from collections.abc import Callable, Sequence
from typing import Any

from oneloop.runtime import redaction

KeyPath = tuple[str, ...]
PREFIX = "ONELOOP_"  # of the variables that stand for spelled-out secrets
REFERENCE = re.compile(r"(\$?)\$\{env:(\w+)\}")  # A second dollar sign makes it plain text.

# A key whose last word is one of these holds a secret, and so does everything below it.
SECRET_WORDS = re.compile(
    r"\w*(password|passwd|passphrase|secret|credential|apikey|cookie|webhook)s?|pass|pwd|auth|authorization|bearer|"
    r"jwt|sig|(access|auth|api|hf)token"
)
KINDS_OF_KEY = re.compile(r"\w*api|access|secret|private|auth|account|client|app|license|subscription|signing|master")
KINDS_OF_MODEL_TOKEN = re.compile(r"[be]os|pad|unk|sep|cls|mask|stop|start|end|think|image|special|answer|yes|no")
COLUMN_NAME = re.compile(r"([A-Za-z][a-z]{0,11}([_. ][A-Za-z][a-z]{0,11}){0,2}\d?)?")
# The keys below these are names that the user chose, such as a reward called `password`.
HOLDS_NAMES = ("rewards", "columns", "eval_file", "environment", "at_least", "at_most", "variants", "phases")
NO_SECRETS = ("", "empty", "none", "null", "unused", "dummy", "true", "false", "basic", "bearer")
NAMES_A_HASH = re.compile(r"revision|commit|sha\d*|hash|checksum|digest|id|seed|path|file|dir|name|model|phase")

# In each of these, the first group is the secret.
SHAPES = [
    re.compile(pattern)
    for pattern in (
        r"://[^\s/:@]*:([^\s/]+)@",  # a password in a URL
        r"://([^\s/:@]{12,})@",  # a token in place of the user's name
        r"\b(?:Bearer|Basic|Token) +((?=\S*[\d_=-])[\w+/=.~-]{6,})",
        r"(?<![\w/.-])((?:sk|rk|xai|tvly|pplx|glpat|xox\w)-[\w-]{4,})",
        r"(?<![\w/.-])((?:hf|gh[pousr]|github_pat|gsk|r8|sk_live|sk_test)_(?=\w*[A-Z\d])\w{8,})",
        r"\b(AKIA[A-Z\d]{16}|AIza[\w-]{30,}|eyJ[\w-]{8,}\.[\w-]+\.[\w-]*)",
        r"(?:hooks\.slack\.com/services|/api/webhooks)/([\w/-]+)",
        r"(?s)(-----BEGIN [A-Z ]*PRIVATE KEY-----.*)",
    )
]
# A name and a value within a text: a URL's query or a connection string, a command's flag, JSON, an HTTP header.
NAMED_VALUES = [
    re.compile(pattern)
    for pattern in (
        r"(?<![\w-])([\w-]+)=['\"]?([^\s&;,'\"]{4,})",
        r"(?<![\w-])--([\w-]+) +['\"]?([^\s'\"]+)",
        r"['\"]([\w-]+)['\"] *: *['\"]([^'\"]+)",
        r"(?i)(?<![\w-])(x-[\w-]+|authorization|cookie|api[_-]key): *([^\n'\"]+)",
    )
]
RANDOM_LOOKING = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[A-Za-z\d]{24,}={0,2}")

_VARIABLES: dict[str, str] = {}  # by secret


def map_values(settings: Any, change: Callable[[KeyPath, Any], Any], path: KeyPath = ()) -> Any:
    """A copy of nested settings, with `change(path, value)` for each value. In a list, the keys are numbers."""
    if isinstance(settings, dict):
        return {key: map_values(value, change, (*path, str(key))) for key, value in settings.items()}
    if isinstance(settings, list):
        return [map_values(value, change, (*path, str(number))) for number, value in enumerate(settings)]
    return change(path, settings)


def values_by_path(settings: Any) -> dict[KeyPath, Any]:
    values: dict[KeyPath, Any] = {}
    map_values(settings, values.__setitem__)
    return values


def without_secrets(settings: Any) -> Any:
    """A copy in which `${env:NAME}` stands for each secret. From now on, those are redacted from all output too."""
    flags = _flags_before_values(settings)

    def hide(path: KeyPath, value: Any) -> Any:
        if not isinstance(value, str | int) or isinstance(value, bool):
            return value
        found = secrets_in((*path, flags[path]) if path in flags else path, value)
        if not found:
            return value
        text = str(value)
        for secret in found:
            placeholder = f"${{env:{_variable_for(secret, path)}}}"
            redaction.register(redaction.Secret(secret, placeholder, is_credential=True))
            text = replace_secret(text, secret, placeholder)
        return text

    return map_values(settings, hide)


def register_secrets(settings: Any) -> None:
    """Redact these settings' secrets from all output, starting with any message about a mistake in them."""
    without_secrets(settings)


def variables() -> dict[str, str]:
    """The environment with which another process can read what `without_secrets` returned."""
    return {variable: secret for secret, variable in _VARIABLES.items()}


def secrets_in(path: KeyPath, value: str | int) -> list[str]:
    """The secrets in one value of the config, longest first."""
    text, keys = str(value), _keys_that_say_what_a_value_is(path)
    found = [text] if _is_named_a_secret(keys, value) else []
    if RANDOM_LOOKING.fullmatch(text) and keys and not NAMES_A_HASH.fullmatch(_words(keys[-1])[-1]):
        found.append(text)
    found += (match[1] for shape in SHAPES for match in shape.finditer(text))
    for pattern in NAMED_VALUES:
        found += (match[2] for match in pattern.finditer(text) if names_a_secret(match[1], match[2]))
    secrets = {secret for secret in found if secret.lower() not in NO_SECRETS and "${env" not in secret}
    return sorted(secrets, key=lambda secret: (-len(secret), secret))


def names_a_secret(name: str, value: str) -> bool:
    """Whether a key or an environment variable of this name holds a secret. `answer_key` and `eos_token` do not."""
    *_, kind, last = "", *_words(name)
    if last in ("key", "keys"):
        names_a_column = kind == "answer" or (COLUMN_NAME.fullmatch(value) and "secret" not in value)
        return bool(KINDS_OF_KEY.fullmatch(kind)) or not names_a_column
    if last == "token" or (last == "tokens" and KINDS_OF_KEY.fullmatch(kind)):
        return not (KINDS_OF_MODEL_TOKEN.fullmatch(kind) or re.fullmatch(r"[<\[].*[>\]]|\W*", value))
    if last == "signature":  # of a signed URL, and not of a function
        return "(" not in value and len(value) >= redaction.LONG
    return bool(SECRET_WORDS.fullmatch(last))


def _is_named_a_secret(keys: Sequence[str], value: str | int) -> bool:
    if isinstance(value, int):  # YAML reads a password of digits as a number.
        return bool(keys) and _words(keys[-1])[-1] in ("password", "passwd", "pwd")
    is_a_header = any(_words(key)[-1] == "headers" for key in keys[:-1])
    return is_a_header or any(names_a_secret(key, value) for key in keys)


def _keys_that_say_what_a_value_is(path: KeyPath) -> list[str]:
    keys = [key for part in path for key in part.split(".")]  # A sweep's keys may be dotted.
    is_in_arguments, kept = False, []
    for parent, key in zip(["", *keys], keys, strict=False):
        if not key.isdigit() and (is_in_arguments or parent not in HOLDS_NAMES):
            kept.append(key)
        is_in_arguments |= key.endswith("args")
    return kept


def _words(name: str) -> list[str]:
    """Of `api_key_2`, `X-API-Key` or `apiKey`, in lower case and without numbers."""
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)] or [""]


def _flags_before_values(settings: Any) -> dict[KeyPath, str]:
    """In a list such as `[--api-key, VALUE]` or `[X-Api-Key, VALUE]`, an item names the next one."""
    flags = {}
    for path, value in values_by_path(settings).items():
        is_in_a_list = bool(path) and path[-1].isdecimal()
        if is_in_a_list and isinstance(value, str) and re.fullmatch(r"(?i)(--|x-)[\w-]+|authorization", value):
            flags[*path[:-1], str(int(path[-1]) + 1)] = value
    return flags


def replace_secret(text: str, secret: str, placeholder: str) -> str:
    """Placeholders that the text has already stay as they are."""
    if len(secret) < redaction.LONG and f":{secret}@" in text:  # It may be a part of the host's name too.
        return text.replace(f":{secret}@", f":{placeholder}@")
    return re.sub(rf"\$\{{env:\w+\}}|({re.escape(secret)})", lambda found: placeholder if found[1] else found[0], text)


def _variable_for(secret: str, path: KeyPath) -> str:
    """Named after its key, as in ONELOOP_JUDGE_API_KEY."""
    if secret not in _VARIABLES:
        keys = [key for part in path for key in part.split(".") if key != "args" and not key.isdigit()]
        stem = name = PREFIX + re.sub(r"[^A-Z\d]+", "_", "_".join(keys[-2:]).upper())
        number = 1
        while name in _VARIABLES.values() or os.environ.get(name, secret) != secret:
            number += 1
            name = f"{stem}_{number}"
        _VARIABLES[secret] = name
    return _VARIABLES[secret]

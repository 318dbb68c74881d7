"""Take the secrets that a config spells out, as secret_forms.py finds them, out of what is saved.

Each gets the name of an environment variable. A saved config has `${env:NAME}` in its place.
"""

import functools
import hashlib
import os
import re
from collections.abc import Callable
from typing import Any

from oneloop.runtime import redaction
from oneloop.settings import secret_forms

KeyPath = tuple[str, ...]
PREFIX = "ONELOOP_"  # of the variables that stand for spelled-out secrets
REFERENCE = re.compile(r"(\$?)\$\{env:(\w+)\}")  # A second dollar sign makes it plain text.

# The keys below these are names that the user chose, such as a reward called `password`.
HOLDS_NAMES = ("rewards", "columns", "eval_file", "environment", "at_least", "at_most", "variants", "phases")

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
    return secret_forms.secrets_in(_keys_that_say_what_a_value_is(path), value)


@functools.cache
def fingerprint(secret: str) -> str:
    """Enough to notice that a secret has changed. Its 16 bits are too few to tell what it is."""
    return hashlib.pbkdf2_hmac("sha256", secret.encode(errors="replace"), b"oneloop", 20_000, 2).hex()


def _keys_that_say_what_a_value_is(path: KeyPath) -> list[str]:
    keys = [key for part in path for key in part.split(".")]  # A sweep's keys may be dotted.
    is_in_arguments, kept = False, []
    for parent, key in zip(["", *keys], keys, strict=False):
        if not key.isdigit() and (is_in_arguments or parent not in HOLDS_NAMES):
            kept.append(key)
        is_in_arguments |= key.endswith("args")
    return kept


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

"""Keeps the secrets that are written out in a config, such as API keys, out of everything that is saved or printed.

secret_forms.py finds them. Each secret gets the name of an environment variable, and a saved config has `${env:NAME}`
in its place.
"""

import functools
import hashlib
import itertools
import os
import re
from collections.abc import Callable
from typing import Any

from oneloop.runtime import redaction
from oneloop.settings import secret_forms

KeyPath = tuple[str, ...]  # the keys that lead to a value in nested settings. A list's keys are "0", "1" and so on.
PREFIX = "ONELOOP_"  # The names of the variables that stand for written-out secrets begin with this.
REFERENCE = re.compile(r"(?P<escape>\$?)\$\{env:(?P<name>\w+)\}")  # A second dollar sign makes it plain text.
FLAG_OR_HEADER = re.compile(r"(?i)(--|x-)[\w-]+|authorization")

# The keys directly below these are names that the user chose, such as a reward called `password`.
HOLDS_NAMES = ("rewards", "columns", "eval_file", "environment", "at_least", "at_most", "variants", "phases")

_VARIABLE_BY_SECRET: dict[str, str] = {}


def map_values(settings: Any, change: Callable[[KeyPath, Any], Any], path: KeyPath = ()) -> Any:
    """Return a copy of nested dicts and lists, with `change(path, value)` in place of each innermost value."""
    if isinstance(settings, dict):
        return {key: map_values(value, change, (*path, str(key))) for key, value in settings.items()}
    if isinstance(settings, list):
        return [map_values(value, change, (*path, str(number))) for number, value in enumerate(settings)]
    return change(path, settings)


def values_by_path(settings: Any) -> dict[KeyPath, Any]:
    """Return the innermost values of nested dicts and lists, each under the tuple of keys that leads to it."""
    values: dict[KeyPath, Any] = {}
    map_values(settings, values.__setitem__)
    return values


def without_secrets(settings: Any) -> Any:
    """Return a copy of the settings with `${env:NAME}` in place of each secret.

    From this call on, those secrets are also redacted from all output.
    """
    flags = _flags_before_values(settings)

    def hide(path: KeyPath, value: Any) -> Any:
        if not isinstance(value, str | int) or isinstance(value, bool):
            return value
        naming_keys = (*path, flags[path]) if path in flags else path
        secrets = secrets_in(naming_keys, value)
        if not secrets:
            return value
        text = str(value)
        for secret in secrets:
            placeholder = f"${{env:{_variable_for(secret, path)}}}"
            redaction.register(redaction.Secret(secret, placeholder, is_credential=True))
            text = replace_secret(text, secret, placeholder)
        return text

    return map_values(settings, hide)


def register_secrets(settings: Any) -> None:
    """Have these settings' secrets redacted from all output, starting with any message about a mistake in them."""
    without_secrets(settings)


def variables() -> dict[str, str]:
    """Return the environment variables with which another process can expand what `without_secrets` has returned."""
    return {variable: secret for secret, variable in _VARIABLE_BY_SECRET.items()}


def secrets_in(path: KeyPath, value: str | int) -> list[str]:
    """Return the secrets in the config's value at this key path, longest first."""
    return secret_forms.secrets_in(_descriptive_keys(path), value)


@functools.cache
def fingerprint(secret: str) -> str:
    """Return a 16-bit hash of a secret. That is enough to notice a change, and too little to tell what it is."""
    return hashlib.pbkdf2_hmac("sha256", secret.encode(errors="replace"), b"oneloop", iterations=20_000, dklen=2).hex()


def replace_secret(text: str, secret: str, placeholder: str) -> str:
    """Return the text with `placeholder` in place of the secret. Any `${env:NAME}` in the text stays as it is."""
    if len(secret) < redaction.LONG_SECRET_LENGTH and f":{secret}@" in text:
        # A short password in a URL may be a part of the host's name too, so only the password is replaced.
        return text.replace(f":{secret}@", f":{placeholder}@")
    reference_or_secret = rf"\$\{{env:\w+\}}|(?P<secret>{re.escape(secret)})"
    return re.sub(reference_or_secret, lambda match: placeholder if match["secret"] else match[0], text)


def _descriptive_keys(path: KeyPath) -> list[str]:
    """Return the keys of a path that say what its value is, without list indices and names that the user chose."""
    keys = [key for part in path for key in part.split(".")]  # A sweep's keys may be dotted.
    descriptive = []
    is_in_arguments = False
    for parent, key in itertools.pairwise(["", *keys]):
        is_chosen_name = parent in HOLDS_NAMES and not is_in_arguments
        if not key.isdigit() and not is_chosen_name:
            descriptive.append(key)
        if key.endswith("args"):
            is_in_arguments = True
    return descriptive


def _flags_before_values(settings: Any) -> dict[KeyPath, str]:
    """Return the flag or header name that precedes a list item, by the item's path.

    In a list such as `[--api-key, VALUE]` or `[X-Api-Key, VALUE]`, the first item says what the second one is.
    """
    flags = {}
    for path, value in values_by_path(settings).items():
        is_in_a_list = bool(path) and path[-1].isdecimal()
        if is_in_a_list and isinstance(value, str) and FLAG_OR_HEADER.fullmatch(value):
            next_item = (*path[:-1], str(int(path[-1]) + 1))
            flags[next_item] = value
    return flags


def _variable_for(secret: str, path: KeyPath) -> str:
    """Return the environment variable that stands for a secret. It is named after the key: ONELOOP_JUDGE_API_KEY."""
    if secret not in _VARIABLE_BY_SECRET:
        keys = [key for part in path for key in part.split(".") if key != "args" and not key.isdigit()]
        stem = PREFIX + re.sub(r"[^A-Z\d]+", "_", "_".join(keys[-2:]).upper())
        name = stem
        number = 1
        while name in _VARIABLE_BY_SECRET.values() or os.environ.get(name, secret) != secret:
            number += 1
            name = f"{stem}_{number}"
        _VARIABLE_BY_SECRET[secret] = name
    return _VARIABLE_BY_SECRET[secret]

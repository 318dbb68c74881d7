"""Handles `${env:NAME}` in a config, which this module calls a reference.

The run uses the environment variable's value, but every config that it saves or shows has the reference instead.
`$${env:NAME}`, with two dollar signs, stands for the plain text `${env:NAME}`.
"""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from pydantic import BaseModel

from oneloop.runtime import redaction
from oneloop.runtime.errors import UserError
from oneloop.settings import secrets
from oneloop.settings.secrets import REFERENCE, KeyPath, map_values, values_by_path
from oneloop.settings.yaml_text import Located

NUMBER_OR_FLAG = re.compile(r"(?i)[-+]?(\d{1,8}|\d*\.\d+)(e[-+]?\d+)?|true|false")
DECIMAL_FRACTION = re.compile(r"[-+]?\d*\.\d+(e[-+]?\d+)?")


def references_in(settings: Any) -> dict[KeyPath, str]:
    """Return the unexpanded values in nested settings that contain a `${env:NAME}`, by their key path."""
    return {path: str(value) for path, value in values_by_path(settings).items() if has_reference(value)}


def has_reference(value: Any) -> bool:
    """Whether the value is a string that contains a `${env:NAME}`."""
    return isinstance(value, str) and REFERENCE.search(value) is not None


def expand(settings: Any, path: KeyPath = ()) -> Any:
    """Return a copy of the settings with each variable's value in place of its `${env:NAME}`.

    `path` is the key under which `settings` stands in the config. A variable that is not set raises a UserError.
    """
    return map_values(settings, _expand_value, path)


def as_written(dump: Any, references: Mapping[KeyPath, str]) -> Any:
    """Return a validated config's values as they may be saved and shown: with `${env:NAME}` back, and no secrets.

    `references` is what `references_in` found in the settings before they were expanded.
    """
    values = values_by_path(dump)
    references = dict(references)
    for path in references.keys() - values.keys():  # Here a bare string stood for the first key of a section.
        first_key = next((other for other in values if other[: len(path)] == path), path)
        references[first_key] = references[path]

    def restore(path: KeyPath, value: Any) -> Any:
        return _with_references(value, references[path]) if path in references else value

    safe_settings = secrets.without_secrets(map_values(dump, restore))
    return map_values(safe_settings, lambda _, value: _without_copies_of_secrets(value))


def fingerprints(config: BaseModel, paths: Iterable[KeyPath]) -> dict[str, str]:
    """Return a short hash of the config's value at each of these key paths, by dotted key.

    A resume compares these hashes for the values that the saved config does not hold.
    """
    values = {".".join(path): _look_up(config, path).value for path in paths}
    return {key: secrets.fingerprint(str(value)) for key, value in values.items() if value is not None}


def may_be_a_secret(config: BaseModel, path: KeyPath) -> bool:
    """Whether the config's value at this key path could be a credential, wherever the value came from.

    Unless the value is recognised as a secret, this is false for a number, a flag, one of a fixed set of choices, the
    start model and the objective's name.
    """
    value, annotation = _look_up(config, path)
    if isinstance(value, str | int) and secrets.secrets_in(path, value):
        return True
    is_a_choice = "Literal" in repr(annotation) or path in (("model", "path"), ("objective", "name"))
    return not (is_a_choice or NUMBER_OR_FLAG.fullmatch(str(value)))


def could_be(written: Any, value: Any) -> bool:
    """Whether a saved value could expand to `value`, if each `${env:NAME}` in it may stand for any text.

    This is what lets a secret change between a run and its resume.
    """
    if isinstance(written, list) and isinstance(value, list):
        return len(written) == len(value) and all(map(could_be, written, value))
    if isinstance(written, dict) and isinstance(value, dict):
        return written.keys() == value.keys() and all(could_be(written[key], value[key]) for key in written)
    if not has_reference(written) or value is None:
        return written == value
    pattern = ""
    end = 0
    for match in REFERENCE.finditer(written):
        pattern += re.escape(written[end : match.start()])
        pattern += re.escape(match[0][1:]) if match["escape"] else ".*"
        end = match.end()
    pattern += re.escape(written[end:])
    return re.fullmatch(pattern, str(value), re.DOTALL) is not None


class _TypedValue(NamedTuple):
    """A value in a config, and the type annotation of the innermost pydantic field that holds it."""

    value: Any
    annotation: Any


def _look_up(config: BaseModel, path: KeyPath) -> _TypedValue:
    """Follow a key path through a config's sections, dicts and lists. The value is None if there is no such key."""
    value: Any = config
    annotation = None
    for key in path:
        if isinstance(value, list):
            value = {str(number): item for number, item in enumerate(value)}
        if isinstance(value, BaseModel) and key in type(value).model_fields:
            annotation = type(value).model_fields[key].annotation
            value = getattr(value, key)
        else:
            value = value.get(key) if isinstance(value, dict) else None
    return _TypedValue(value, annotation)


def _substitute(text: str, value_of: Callable[[str], str]) -> str:
    """Replace each `${env:NAME}` by `value_of(NAME)`, and take the extra dollar sign off each escaped one."""
    return REFERENCE.sub(lambda match: match[0][1:] if match["escape"] else value_of(match["name"]), text)


def _expand_value(path: KeyPath, value: Any) -> Any:
    """Return one value of a config with its `${env:NAME}` expanded."""
    if not has_reference(value):
        return value
    text = _substitute(value, lambda name: _read_variable(name, path))
    expanded = type(value)(text)  # The type is kept, since subclasses of str say where a path is to be looked for.
    if isinstance(value, Located):
        expanded.folder = value.folder
    return expanded


def _read_variable(name: str, path: KeyPath) -> str:
    """Return the environment variable that the config key at `path` names, and have its value redacted from output."""
    if name not in os.environ:
        key = ".".join(path)
        if name.startswith(secrets.PREFIX):
            cause = "this saved config lacks a secret, since none is ever saved"
        else:
            cause = f"the environment variable {name} is not set"
        raise UserError(f"{key}: {cause}. Export {name}, or give {key}=VALUE on the command line.")
    value = os.environ[name]
    placeholder = f"${{env:{name}}}"
    for credential in secrets.secrets_in(path, value) + secrets.secrets_in((name,), value):
        redaction.register(redaction.Secret(credential, placeholder, is_credential=True))
    if not DECIMAL_FRACTION.fullmatch(value):  # A learning rate would otherwise be redacted from the metrics.
        redaction.register(redaction.Secret(value, placeholder, is_credential=False))
    return value


def _with_references(value: Any, written: str) -> str:
    """Return a validated value with its unexpanded text, `written`, back in place of the expansion.

    Validation may have added to the expansion, as when it makes a path absolute. What it added is kept.
    """
    if not isinstance(value, str):
        return written
    expanded = _substitute(written, lambda name: os.environ.get(name, ""))
    if not expanded or expanded not in value:
        return written
    before, _, after = value.rpartition(expanded)
    return before + written + after


def _without_copies_of_secrets(value: Any) -> Any:
    """Replace known credentials in a value, since one may also stand under a key that does not look like a secret's."""
    if isinstance(value, str):
        for secret in redaction.registered():
            if secret.is_credential and len(secret.value) >= redaction.LONG_SECRET_LENGTH:
                value = secrets.replace_secret(value, secret.value, secret.placeholder)
    return value

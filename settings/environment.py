"""`${env:NAME}` in a config: the run gets the variable's value, and all that it writes has the reference."""

import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import BaseModel

from oneloop.runtime import redaction
from oneloop.runtime.errors import UserError
from oneloop.settings import secrets
from oneloop.settings.secrets import REFERENCE, KeyPath, map_values, values_by_path
from oneloop.settings.yaml_text import Located


def references_in(settings: Any) -> dict[KeyPath, str]:
    """The values that have a `${env:NAME}`, as they were written."""
    return {path: str(value) for path, value in values_by_path(settings).items() if has_reference(value)}


def has_reference(value: Any) -> bool:
    return isinstance(value, str) and REFERENCE.search(value) is not None


def expand(settings: Any, path: KeyPath = ()) -> Any:
    """A copy with each variable's value in place of its `${env:NAME}`. `path` is the key of `settings`."""
    return map_values(settings, _expand_value, path)


def as_written(dump: Any, references: Mapping[KeyPath, str]) -> Any:
    """A validated config's values as they may be saved and shown: with its `references`, and without secrets."""
    values, references = values_by_path(dump), dict(references)
    for path in references.keys() - values.keys():  # A bare string stood for the first key of a section.
        first_key = next((other for other in values if other[: len(path)] == path), path)
        references[first_key] = references[path]

    def restore(path: KeyPath, value: Any) -> Any:
        return _with_references(value, references[path]) if path in references else value

    hidden = secrets.without_secrets(map_values(dump, restore))
    return map_values(hidden, lambda _, value: _without_copies_of_secrets(value))


def fingerprints(config: BaseModel, paths: Iterable[KeyPath]) -> dict[str, str]:
    """Of the values at these keys. A resume compares them, since the saved config does not hold the values."""
    values = {".".join(path): _look_up(config, path)[0] for path in paths}
    return {key: secrets.fingerprint(str(value)) for key, value in values.items() if value is not None}


def may_be_a_secret(config: BaseModel, path: KeyPath) -> bool:
    """False for a number, a flag, one of a few choices or the start model, wherever its value came from."""
    value, annotation = _look_up(config, path)
    if isinstance(value, str | int) and secrets.secrets_in(path, value):
        return True
    is_a_choice = "Literal" in repr(annotation) or path in (("model", "path"), ("objective", "name"))
    is_a_number = re.fullmatch(r"(?i)[-+]?(\d{1,8}|\d*\.\d+)(e[-+]?\d+)?|true|false", str(value))
    return not (is_a_choice or is_a_number)


def _look_up(config: BaseModel, path: KeyPath) -> tuple[Any, Any]:
    """The value at that key, or None, and the annotation of the innermost field that holds it."""
    value: Any = config
    annotation = None
    for key in path:
        if isinstance(value, list):
            value = {str(number): item for number, item in enumerate(value)}
        if isinstance(value, BaseModel) and key in type(value).model_fields:
            value, annotation = getattr(value, key), type(value).model_fields[key].annotation
        else:
            value = value.get(key) if isinstance(value, dict) else None
    return value, annotation


def could_be(written: Any, value: Any) -> bool:
    """Whether a saved value gives `value` under some setting of its variables. So a secret may change."""
    if isinstance(written, list) and isinstance(value, list):
        return len(written) == len(value) and all(map(could_be, written, value))
    if isinstance(written, dict) and isinstance(value, dict):
        return written.keys() == value.keys() and all(could_be(written[key], value[key]) for key in written)
    if not has_reference(written) or value is None:
        return written == value
    pattern, end = "", 0
    for found in REFERENCE.finditer(written):
        pattern += re.escape(written[end : found.start()]) + (re.escape(found[0][1:]) if found[1] else ".*")
        end = found.end()
    return re.fullmatch(pattern + re.escape(written[end:]), str(value), re.DOTALL) is not None


def _expand_value(path: KeyPath, value: Any) -> Any:
    if not has_reference(value):
        return value
    text = REFERENCE.sub(lambda found: found[0][1:] if found[1] else _read(found[2], path), value)
    expanded = type(value)(text)  # Subclasses of str say where a path is to be looked for.
    if isinstance(value, Located):
        expanded.folder = value.folder
    return expanded


def _read(name: str, path: KeyPath) -> str:
    key, placeholder = ".".join(path), f"${{env:{name}}}"
    if name not in os.environ:
        cause = "this saved config lacks a secret, since none is ever saved"
        if not name.startswith(secrets.PREFIX):
            cause = f"the environment variable {name} is not set"
        raise UserError(f"{key}: {cause}. Export {name}, or give {key}=VALUE on the command line.")
    value = os.environ[name]
    credentials = secrets.secrets_in(path, value) + secrets.secrets_in((name,), value)
    for credential in credentials:
        redaction.register(redaction.Secret(credential, placeholder, is_credential=True))
    if not re.fullmatch(r"[-+]?\d*\.\d+(e[-+]?\d+)?", value):  # A rate would be redacted from the metrics.
        redaction.register(redaction.Secret(value, placeholder, is_credential=False))
    return value


def _with_references(value: Any, written: str) -> str:
    """Validation may have added to what was written, as when it makes a path absolute. That part stays."""
    if not isinstance(value, str):
        return written
    expanded = REFERENCE.sub(lambda found: found[0][1:] if found[1] else os.environ.get(found[2], ""), written)
    before, is_found, after = value.rpartition(expanded) if expanded else ("", "", "")
    return before + written + after if is_found else written


def _without_copies_of_secrets(value: Any) -> Any:
    """A credential may also stand under a key that does not look like one."""
    if isinstance(value, str):
        for secret in redaction.registered():
            if secret.is_credential and len(secret.value) >= redaction.LONG:
                value = secrets.replace_secret(value, secret.value, secret.placeholder)
    return value

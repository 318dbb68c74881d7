"""Valid JSON, without secrets, of whatever a user's code hands to the logs."""

import json
import math
import sys
from collections.abc import Mapping
from typing import Any

from oneloop.runtime.errors import text_of
from oneloop.runtime.redaction import redact

MAX_DEPTH = 64  # which also ends a value that holds itself


def to_json(value: Any, indent: int | None = None) -> str:
    return json.dumps(plain_data(value), indent=indent, allow_nan=False)


def plain_data(value: Any, depth: int = 0) -> Any:
    """Arrays become lists, a number that is not finite becomes None, and keys and other objects become text."""
    if hasattr(value, "tolist") and not isinstance(value, type):
        value = value.tolist()
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, int | None):
        return value if abs(value or 0) < sys.float_info.max else None
    if isinstance(value, Mapping | list | tuple) and depth == MAX_DEPTH:
        return "..."
    if isinstance(value, Mapping):
        return {_key(key): plain_data(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        if _is_finite_numbers(value):  # Token ids and log-probabilities are most of what is logged.
            return list(value)
        return [plain_data(item, depth + 1) for item in value]
    return redact(text_of(value))


def _key(key: Any) -> str:
    plain = plain_data(key, MAX_DEPTH - 1)
    return plain if isinstance(plain, str) else json.dumps(plain)


def _is_finite_numbers(items: list | tuple) -> bool:
    types = set(map(type, items))
    return types in ({int}, {float}) and sum(map(abs, items)) < sys.float_info.max

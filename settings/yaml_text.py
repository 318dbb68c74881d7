"""Reads and writes YAML. Unlike in plain PyYAML, `2e-6` is a number, `007` is text, and a duplicate key is an error."""

import json
import re
from pathlib import Path
from typing import Any

import yaml

from oneloop.runtime.errors import UserError, summarize_error

MAX_BYTES = 1 << 20
MAX_NODES = 100_000  # after aliases are expanded
MAX_DEPTH = 32
MAX_NUMBER = 1e300

_TAG = "tag:yaml.org,2002:"
_INT = re.compile(r"[-+]?(0|[1-9][0-9_]*)$")
_FLOAT = re.compile(r"[-+]?(([0-9][0-9_]*\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+|\.inf)$")


class Located(str):
    """A string that remembers the folder of the YAML file that it was read from, in case it is a relative path."""

    folder: Path | None = None


class _Loader(yaml.SafeLoader):
    """A safe YAML loader that refuses duplicate keys."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """Return a YAML mapping's node, and raise a YAML error if it has a key twice. Keys from `<<` do not count."""
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(None, None, f"duplicate key '{key.value}'", key.start_mark)
                seen.add(key.value)
        return node


class _Dumper(yaml.SafeDumper):
    """A safe YAML dumper that writes no anchors or aliases."""

    def ignore_aliases(self, data: Any) -> bool:
        """Have every value written out in full, even if it occurs twice."""
        return True


# The loader drops PyYAML's rules for numbers, dates and `=`. Then both classes get our rules for numbers, so that the
# dumper quotes any text that the loader would take for a number.
_Loader.yaml_implicit_resolvers = {
    first_character: [
        (tag, pattern) for tag, pattern in rules if tag.removeprefix(_TAG) not in ("int", "float", "timestamp", "value")
    ]
    for first_character, rules in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
for _class in (_Loader, _Dumper):
    _class.add_implicit_resolver(f"{_TAG}int", _INT, list("-+0123456789"))
    _class.add_implicit_resolver(f"{_TAG}float", _FLOAT, list("-+.0123456789"))
_Dumper.add_representer(Located, lambda dumper, text: dumper.represent_str(str(text)))


def parse(text: str | bytes, where: str, folder: Path | None = None) -> Any:
    """Parse YAML text and return its value. Raise a UserError if it is invalid, too large, or has a duplicate key.

    `where` names the text in that message. All keys become strings. Each string value becomes a `Located`, a str that
    remembers `folder` for resolving relative paths. Unlike in plain PyYAML, `2e-6` is a number.
    """
    nodes_left = MAX_NODES

    def convert(value: Any, depth: int) -> Any:
        """Return a copy of a parsed YAML value with string keys, and strings that remember the config's folder.

        Raises `RecursionError` for too deep or too many values, and `OverflowError` for a huge integer.
        """
        nonlocal nodes_left
        nodes_left -= 1
        if nodes_left < 0 or depth > MAX_DEPTH:
            raise RecursionError
        if isinstance(value, dict):
            return {str(key): convert(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list):
            return [convert(item, depth + 1) for item in value]
        if isinstance(value, int) and abs(value) > MAX_NUMBER:
            raise OverflowError
        if isinstance(value, str):
            # JSON writes an emoji as two surrogate escapes, which PyYAML leaves apart. The round trip joins them, and
            # raises for a lone surrogate.
            value = Located(value.encode("utf-16", "surrogatepass").decode("utf-16"))
            value.folder = folder
        return value

    try:
        return convert(yaml.load(text, _Loader), 0)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        # What YAML takes for an alias or a tag may be a password that begins with * or !, so the message omits it.
        problem = re.sub(r"(alias|tag) '.*", r"\1. Put a value that begins with * or ! in quotes", str(error.problem))
        raise UserError(f"{where}{line}: {problem}.{_whitespace_hint(text, error)}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"{where} is not YAML in UTF-8 or UTF-16 ({summarize_error(error)}).") from None
    except OverflowError:
        raise UserError(f"{where} holds a whole number of over 300 digits.") from None
    except RecursionError:
        raise UserError(f"{where} nests past {MAX_DEPTH} levels or holds over {MAX_NODES:,} values.") from None


def _whitespace_hint(text: str | bytes, error: yaml.MarkedYAMLError) -> str:
    """Return a sentence about a tab or no-break space that may have caused the error, or "" if there is none."""
    decoded = text if isinstance(text, str) else text.decode(json.detect_encoding(text), "replace")
    last_line = error.problem_mark.line + 1 if error.problem_mark else 0
    for number, line in enumerate(decoded.splitlines()[:last_line], 1):
        match = re.match(r"(?: *|[ \w-]+:)([\t\xa0])", line)
        if match:
            character = "tab" if match[1] == "\t" else "no-break space"
            return f" Line {number} has a {character}. Use plain spaces."
    return ""


def read(path: Path) -> dict[str, Any]:
    """Return the mapping in a YAML file, with each string value remembering the file's folder for relative paths.

    Raises a UserError if the file is unreadable, over 1 MiB, invalid, or holds anything but a mapping.
    """
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    if len(content) > MAX_BYTES:
        raise UserError(f"{path} is over {MAX_BYTES >> 20} MiB, too large for a config.")
    value = parse(content, str(path), path.absolute().parent)
    if not isinstance(value, dict):
        raise UserError(f"{path} must hold `key: value` settings.")
    return value


def dump(value: Any) -> str:
    """Return the value as YAML text that `parse` reads back, with the keys in their given order."""
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True)

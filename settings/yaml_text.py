"""YAML as people mean it: `2e-6` is a number, `007` is not octal, and a duplicate key is an error."""

import json
import re
from pathlib import Path
from typing import Any

import yaml

from oneloop.runtime.errors import UserError, brief

MAX_BYTES = 1 << 20
MAX_NODES = 100_000  # after aliases are expanded
MAX_DEPTH = 32
MAX_NUMBER = 1e300


class Located(str):
    """A string that remembers the folder of its file, in case it is a relative path."""

    folder: Path | None = None


class _Loader(yaml.SafeLoader):
    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """Checks the keys as they are written, before `<<` adds inherited ones."""
        node, seen = super().compose_mapping_node(anchor), set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(None, None, f"duplicate key '{key.value}'", key.start_mark)
                seen.add(key.value)
        return node


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


_TAG = "tag:yaml.org,2002:"
_INT = re.compile(r"[-+]?(0|[1-9][0-9_]*)$")
_FLOAT = re.compile(r"[-+]?(([0-9][0-9_]*\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+|\.inf)$")
_Loader.yaml_implicit_resolvers = {
    first: [rule for rule in rules if rule[0].removeprefix(_TAG) not in ("int", "float", "timestamp", "value")]
    for first, rules in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
for _side in (_Loader, _Dumper):
    _side.add_implicit_resolver(f"{_TAG}int", _INT, list("-+0123456789"))
    _side.add_implicit_resolver(f"{_TAG}float", _FLOAT, list("-+.0123456789"))


def parse(text: str | bytes, where: str, folder: Path | None = None) -> Any:
    budget = MAX_NODES

    def locate(value: Any, depth: int) -> Any:
        nonlocal budget
        budget -= 1
        if budget < 0 or depth > MAX_DEPTH:
            raise RecursionError
        if isinstance(value, dict):
            return {str(key): locate(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list):
            return [locate(item, depth + 1) for item in value]
        if isinstance(value, int) and abs(value) > MAX_NUMBER:
            raise OverflowError
        if isinstance(value, str):
            # JSON writes an emoji as two escapes, which PyYAML leaves apart. One alone raises.
            value = Located(value.encode("utf-16", "surrogatepass").decode("utf-16"))
            value.folder = folder
        return value

    try:
        return locate(yaml.load(text, _Loader), 0)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        # What YAML takes for an alias or a tag may be a password that begins with * or !.
        problem = re.sub(r"(alias|tag) '.*", r"\1. Put a value that begins with * or ! in quotes", str(error.problem))
        raise UserError(f"{where}{line}: {problem}.{_invisible_cause(text, error)}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"{where} is not YAML in UTF-8 or UTF-16 ({brief(error)}).") from None
    except OverflowError:
        raise UserError(f"{where} holds a whole number of over 300 digits.") from None
    except RecursionError:
        raise UserError(f"{where} nests past {MAX_DEPTH} levels or holds over {MAX_NODES:,} values.") from None


def _invisible_cause(text: str | bytes, error: yaml.MarkedYAMLError) -> str:
    decoded = text if isinstance(text, str) else text.decode(json.detect_encoding(text), "replace")
    lines = decoded.splitlines()[: error.problem_mark.line + 1 if error.problem_mark else 0]
    for number, line in enumerate(lines, 1):
        if found := re.match(r"(?: *|[ \w-]+:)([\t\xa0])", line):
            return f" Line {number} has a {'tab' if found[1] == chr(9) else 'no-break space'}. Use plain spaces."
    return ""


def read(path: Path) -> dict[str, Any]:
    """The mapping that a YAML file holds."""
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
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True)

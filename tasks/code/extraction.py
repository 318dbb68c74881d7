"""From a model's reply to the code in it, without fences, prose or example calls."""

import ast
import builtins
import re
import textwrap
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from oneloop.tasks.code import syntax

FENCE = re.compile(r"^[ \t]*(?:```|~~~).*$|```[ \t]*$", re.MULTILINE)
HEADER = re.compile(r"(?:async +)?def +(\w+) *\(")
STARTS_CODE = re.compile(r"(?:async +def|def|class|import|from) |@|\w+(?:, *\w+)* *(?::[^=]+)?=")
TOP_LEVEL = re.compile(r"^(?=[^\s#)\]}])", re.MULTILINE)
RETURN = re.compile(r"^[^#\n]*\breturn\b", re.MULTILINE)
STILL_OPEN = ("unterminated triple-quoted", "never closed")
MAX_JOINED = 50  # unindented lines within one statement. The bound keeps the work linear.
HARMLESS = frozenset(vars(builtins)) - {"input", "print", "open", "exit", "quit"}


@dataclass(frozen=True)
class Code:
    """One agent's function, with the imports, constants and helpers that came with it."""

    source: str
    tree: ast.FunctionDef | ast.AsyncFunctionDef | None  # None if the function does not parse
    returns: bool


def extract(reply: str, name: str, reserved: str | None = None, given: Iterable[str] = ()) -> Code | None:
    """None if the reply has no function `name`. `reserved` is the other agent's name, and `given` the problem's."""
    blocks = [block for part in _parts(reply) for block in _blocks(part)]
    found = {place: code for place, block in enumerate(blocks) if (code := _as_function(*block, name))}
    if not found:
        return None
    chosen = next((place for place, code in found.items() if code.returns), min(found))
    kept, known = [], {*HARMLESS, *given}
    for place, (text, statements) in enumerate(blocks):
        defined = syntax.names_defined(statements)
        is_support = statements and all(_is_support(statement, known) for statement in statements)
        if place == chosen or (is_support and not defined & {name, reserved}):
            kept.append(text)
            known |= defined - {name}
    return Code("\n\n".join(kept), found[chosen].tree, found[chosen].returns)


def _parts(reply: str) -> list[str]:
    reply = reply.replace("\r\n", "\n").replace("\r", "\n")
    reply = re.sub(r"\A (?=\S)", "", reply)  # a base model's first token often starts with a space
    parts = FENCE.split(reply) if isinstance(syntax.parse(reply), SyntaxError) else [reply]
    return [textwrap.dedent(part).strip() for part in parts]


def _blocks(text: str) -> Iterator[tuple[str, list[ast.stmt]]]:
    """Each stretch that looks like a top-level statement, with its tree if it parses."""
    pieces = TOP_LEVEL.split(text)
    start = 0
    while start < len(pieces):
        size, statements = 1, list[ast.stmt]()
        if STARTS_CODE.match(pieces[start]):
            for count in range(1, min(MAX_JOINED, len(pieces) - start) + 1):
                tree = syntax.parse("".join(pieces[start : start + count]))
                if isinstance(tree, ast.Module):
                    size, statements = count, tree.body
                    break
                if not (pieces[start + count - 1].startswith("@") or any(words in tree.msg for words in STILL_OPEN)):
                    break
            yield "".join(pieces[start : start + size]).rstrip(), statements
        start += size


def _as_function(text: str, statements: list[ast.stmt], name: str) -> Code | None:
    match statements:
        case [ast.FunctionDef() | ast.AsyncFunctionDef() as function] if function.name == name:
            return Code(text, function, _returns(function))
        case [] if (header := HEADER.match(text)) and header[1] == name:
            return Code(text, None, RETURN.search(text) is not None)
    return None


def _returns(function: ast.AST) -> bool:
    """With a value, and not from a nested function."""
    return any(isinstance(node, ast.Return) and node.value for node in syntax.own_nodes(function))


def _is_support(statement: ast.stmt, known: set[str]) -> bool:
    """An assignment counts only if it needs nothing unknown, which leaves out `result = solve(3)`."""
    if isinstance(statement, ast.Assign | ast.AnnAssign):
        return syntax.names_read(statement) <= known | syntax.names_bound(statement)
    if isinstance(statement, ast.ImportFrom):
        return statement.module != "__future__"  # only the first line of a program may be one
    return isinstance(statement, (*syntax.DEFINITIONS, ast.Import))

"""Extract a function from a model's reply, leaving out Markdown fences, prose and example calls."""

import ast
import builtins
import re
import textwrap
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from oneloop.tasks.code import syntax

FENCE = re.compile(r"^[ \t]*(?:```|~~~).*$|```[ \t]*$", re.MULTILINE)
HEADER = re.compile(r"(?:async +)?def +(\w+) *\(")
STARTS_CODE = re.compile(r"(?:async +def|def|class|import|from) |@|\w+(?:, *\w+)* *(?::[^=]+)?=")
TOP_LEVEL = re.compile(r"^(?=[^\s#)\]}])", re.MULTILINE)
RETURN = re.compile(r"^[^#\n]*\breturn\b", re.MULTILINE)
UNFINISHED_ERRORS = ("unterminated triple-quoted", "never closed")  # Later lines may finish such a statement.
MAX_UNINDENTED_LINES = 50  # One statement may have this many. The bound keeps the work linear in the reply's length.
HARMLESS_BUILTINS = frozenset(vars(builtins)) - {"input", "print", "open", "exit", "quit"}


@dataclass(frozen=True)
class ExtractedFunction:
    """One agent's function. `source` includes the imports, constants and helpers that came with the function."""

    source: str
    tree: ast.FunctionDef | ast.AsyncFunctionDef | None  # None if the function does not parse
    returns: bool  # whether the function has a `return` with a value


class _CodeBlock(NamedTuple):
    """A stretch of a reply that looks like a top-level statement."""

    text: str
    statements: list[ast.stmt]  # empty if the text does not parse


def extract_function(
    reply: str, name: str, reserved: str | None = None, given: Iterable[str] = ()
) -> ExtractedFunction | None:
    """Return the Python function called `name` from a model's reply, or None if the reply has none.

    Its source includes the reply's imports, constants and other definitions, except a definition named `reserved` (the
    other agent's function). Of several functions called `name`, this takes the first that returns a value, or else the
    first. `given` has the names that the problem's own code defines, which a kept constant may read.
    """
    blocks = [block for part in _split_at_fences(reply) for block in _code_blocks(part)]
    functions = {}
    for index, block in enumerate(blocks):
        function = _as_function(block, name)
        if function:
            functions[index] = function
    if not functions:
        return None
    returning = [index for index, function in functions.items() if function.returns]
    chosen = min(returning) if returning else min(functions)

    kept_texts = []
    known_names = {*HARMLESS_BUILTINS, *given}
    for index, (text, statements) in enumerate(blocks):
        defined = syntax.names_defined(statements)
        is_support = bool(statements) and all(_is_support(statement, known_names) for statement in statements)
        if index == chosen or (is_support and defined.isdisjoint({name, reserved})):
            kept_texts.append(text)
            known_names |= defined - {name}
    return ExtractedFunction("\n\n".join(kept_texts), functions[chosen].tree, functions[chosen].returns)


def _split_at_fences(reply: str) -> list[str]:
    """Split a reply at its Markdown code fences, and return all parts, prose too, each dedented and stripped.

    A reply that parses as Python stays one part. Line endings are normalized, and a single leading space is dropped.
    """
    reply = reply.replace("\r\n", "\n").replace("\r", "\n")
    reply = re.sub(r"\A (?=\S)", "", reply)  # A base model's first token often starts with a space.
    parts = FENCE.split(reply) if isinstance(syntax.parse(reply), SyntaxError) else [reply]
    return [textwrap.dedent(part).strip() for part in parts]


def _code_blocks(text: str) -> Iterator[_CodeBlock]:
    """Yield the text and parsed statements of each stretch that looks like top-level Python, skipping any prose.

    Only definitions, imports and assignments count. A stretch that does not parse is yielded with no statements.
    """
    pieces = TOP_LEVEL.split(text)  # Each piece is an unindented line with the indented lines that follow it.
    start = 0
    while start < len(pieces):
        if not STARTS_CODE.match(pieces[start]):
            start += 1
            continue
        num_pieces, statements = _parse_first_statement(pieces[start : start + MAX_UNINDENTED_LINES])
        yield _CodeBlock("".join(pieces[start : start + num_pieces]).rstrip(), statements)
        start += num_pieces


def _parse_first_statement(pieces: list[str]) -> tuple[int, list[ast.stmt]]:
    """Join pieces of source from the front until they parse. Return how many that took, and the parsed statements.

    A piece is an unindented line with the indented lines that follow it. A further piece is joined only after a
    decorator, an open bracket or an open triple-quoted string. If nothing parses, the result is `(1, [])`.
    """
    for count in range(1, len(pieces) + 1):
        tree = syntax.parse("".join(pieces[:count]))
        if isinstance(tree, ast.Module):
            return count, tree.body
        ends_with_decorator = pieces[count - 1].startswith("@")
        is_unfinished = any(words in tree.msg for words in UNFINISHED_ERRORS)
        if not (ends_with_decorator or is_unfinished):
            break
    return 1, []


def _as_function(block: _CodeBlock, name: str) -> ExtractedFunction | None:
    """Return the block as a function if it defines one called `name`, even with a syntax error, and otherwise None."""
    match block.statements:
        case [ast.FunctionDef() | ast.AsyncFunctionDef() as function] if function.name == name:
            return ExtractedFunction(block.text, function, _returns_value(function))
        case []:
            header = HEADER.match(block.text)
            if header and header[1] == name:
                return ExtractedFunction(block.text, None, RETURN.search(block.text) is not None)
    return None


def _returns_value(function: ast.AST) -> bool:
    """Return whether the function has a `return` with a value. One in a nested function does not count."""
    nodes = syntax.walk_without_nested_functions(function)
    return any(isinstance(node, ast.Return) and node.value for node in nodes)


def _is_support(statement: ast.stmt, known_names: set[str]) -> bool:
    """Return whether a statement is an import, a definition or a constant, which an extracted function may need.

    An assignment counts only if it reads no names but `known_names` and those that it binds, which leaves out an
    example such as `result = solve(3)`. A `__future__` import does not count.
    """
    if isinstance(statement, ast.Assign | ast.AnnAssign):
        return syntax.names_read(statement) <= known_names | syntax.names_bound(statement)
    if isinstance(statement, ast.ImportFrom):
        return statement.module != "__future__"  # Such an import is valid only at the start of a program.
    return isinstance(statement, (*syntax.DEFINITIONS, ast.Import))

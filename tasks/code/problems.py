"""Problems in the format of HumanEval and CoopHumanEval, with each `check` function split into tests."""

import ast
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from oneloop.data.files import read_rows
from oneloop.runtime import ranks
from oneloop.runtime.errors import UserError
from oneloop.tasks.code import syntax

COLUMNS = ("prompt", "test", "entry_point")


@dataclass(frozen=True)
class Test:
    source: str  # the statement that asserts
    code: str  # the same, behind the statements that set it up


@dataclass(frozen=True)
class Suite:
    """All that the checker needs. The tests know the function as `entry_point` and as `parameter`."""

    entry_point: str
    parameter: str
    preamble: str
    tests: tuple[Test, ...]


@dataclass(frozen=True)
class Problem:
    name: str
    origin: str
    prompt: str
    given: str  # the prompt's imports and helpers, which every program starts with
    given_names: frozenset[str]
    solution: str | None
    suite: Suite
    packages: frozenset[str]  # what it imports from outside the standard library

    @property
    def entry_point(self) -> str:
        return self.suite.entry_point


def read_problems(key: str, source: str) -> list[Problem]:
    """`key` is the config key that holds `source`, for messages."""
    try:
        problems = [make_problem(origin, row) for origin, row in read_rows(source)]
    except UserError as error:
        raise UserError(f"{key}: {error}") from None
    if not problems:
        raise UserError(f"{key}: {source} holds no problem. Check the file and its slice.")
    if lacking := [problem for problem in problems if problem.packages]:
        packages = ", ".join(sorted({package for problem in lacking for package in problem.packages}))
        ranks.print0_once(
            f"warning: {key}: {len(lacking)} of {len(problems)} problems, such as {lacking[0].name}, import "
            f"{packages}. The sandbox has only the standard library, so their tests can fail every program."
        )
    return problems


def make_problem(origin: str, row: dict[str, Any]) -> Problem:
    name = str(row.get("task_id") or origin)
    origin = origin if name == origin else f"{origin} ({name})"
    for column in COLUMNS:
        if not isinstance(row.get(column), str) or not row[column].strip():
            raise UserError(
                f"{origin}: no text in the column '{column}'. A problem needs {', '.join(COLUMNS)}, "
                f"and this row has {', '.join(row)}."
            )
    prompt, entry_point = row["prompt"], row["entry_point"].strip()
    is_bare = prompt.rstrip().endswith(":") and isinstance(syntax.parse(prompt), SyntaxError)
    signature, given = _take_function(origin, "prompt", prompt.rstrip() + " pass" * is_bare, entry_point)
    if signature is None:
        raise UserError(f"{origin}: the prompt defines no function '{entry_point}', which entry_point names.")
    if entry_point == "aux":
        raise UserError(f"{origin}: `aux` is the name of the helper. Rename the entry point.")
    check, around = _take_function(origin, "test", row["test"], "check")
    parameter = check.args.args[0].arg if check and check.args.args else None
    tests = tuple(dict.fromkeys(_split(check.body, {parameter, entry_point}, around))) if check and parameter else ()
    if not (check and parameter and tests):
        raise UserError(
            f"{origin}: this problem has no tests. Its `test` must define check(candidate), with an assert that "
            "calls `candidate`. Add one, or remove the row."
        )
    around = [part for part in around if not (_is_run(part) and "check" in syntax.names_read(part))]
    body = row.get("canonical_solution")
    solution = (prompt + body).strip() if isinstance(body, str) and body.strip() else None
    suite = Suite(entry_point, parameter, _source([*given, *around]), tests)
    given_names = frozenset(syntax.names_defined(given))
    packages = frozenset(syntax.packages_imported([*given, *around, check]) - sys.stdlib_module_names)
    return Problem(name, origin, prompt.strip("\n"), _source(given), given_names, solution, suite, packages)


def _take_function(origin: str, column: str, text: str, name: str) -> tuple[ast.FunctionDef | None, list[ast.stmt]]:
    """The function of that name, and all other statements."""
    if isinstance(tree := syntax.parse(text), SyntaxError):
        raise UserError(f"{origin}: the column '{column}' is not valid Python: {syntax.describe(tree)}.")
    found = [part for part in tree.body if isinstance(part, ast.FunctionDef) and part.name == name]
    return found[-1] if found else None, [part for part in tree.body if part not in found]


def _split(body: Sequence[ast.stmt], subjects: set[str], around: Sequence[ast.stmt]) -> Iterator[Test]:
    """A test is a statement that asserts something about the candidate. A loop of asserts is one test."""
    setup: list[ast.stmt] = []
    results: set[str] = set()  # names that may hold what the candidate returned
    functions = (part for part in (*around, *body) if isinstance(part, syntax.FUNCTIONS))
    checkers = {function.name for function in functions if any(map(_asserts, ast.walk(function)))}
    for statement in body:
        names = syntax.names_read(statement)
        depends = bool(names & (subjects | results))
        asserts = bool(names & checkers) or any(map(_asserts, ast.walk(statement)))
        if asserts and depends and _is_run(statement):
            yield Test(ast.unparse(statement), _source([*setup, statement]))
        elif not isinstance(statement, ast.Assert):
            setup.append(statement)
            results |= names | syntax.names_bound(statement) if depends else set()


def _asserts(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):  # such as assert_close
        return ast.unparse(node.func).rpartition(".")[2].startswith("assert")
    return isinstance(node, ast.Assert | ast.Raise)


def _is_run(statement: ast.stmt) -> bool:
    return not isinstance(statement, syntax.DEFINITIONS)


def _source(statements: Sequence[ast.stmt]) -> str:
    return "\n".join(map(ast.unparse, statements))

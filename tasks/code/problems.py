"""Problems in the format of HumanEval and CoopHumanEval."""

import ast
import sys
from dataclasses import dataclass
from typing import Any

from oneloop.data.files.sources import read_rows
from oneloop.runtime import ranks
from oneloop.runtime.errors import UserError
from oneloop.tasks.code import syntax
from oneloop.tasks.code.suites import Suite, make_suite

COLUMNS = ("prompt", "test", "entry_point")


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
        problems, columns = list[Problem](), dict[str, None]()
        for origin, row in read_rows(source, COLUMNS):
            problems.append(make_problem(origin, row))
            columns |= {column: None for column, value in row.items() if value not in (None, "", [])}
    except UserError as error:
        raise UserError(f"{key}: {error}") from None
    if not problems:
        raise UserError(f"{key}: {source} holds no problem. Check the file and its slice.")
    if unread := [column for column in columns if column not in (*COLUMNS, "task_id", "canonical_solution")]:
        ranks.print0_once(f"note: {source}: the code task does not read these columns: {', '.join(unread):.500}.")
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
    statements = _statements(origin, "prompt", prompt.rstrip() + " pass" * is_bare)
    given = [part for part in statements if not (isinstance(part, ast.FunctionDef) and part.name == entry_point)]
    if len(given) == len(statements):
        raise UserError(f"{origin}: the prompt defines no function '{entry_point}', which entry_point names.")
    if entry_point == "aux":
        raise UserError(f"{origin}: `aux` is the name of the helper. Rename the entry point.")
    module = _statements(origin, "test", row["test"])
    if not (suite := make_suite(entry_point, given, module)):
        raise UserError(
            f"{origin}: this problem has no tests. Its `test` must define check(candidate), with an assert that "
            "calls `candidate`. Add one, or remove the row."
        )
    body = row.get("canonical_solution")
    solution = (prompt + body).strip() if isinstance(body, str) and body.strip() else None
    given_names = frozenset(syntax.names_defined(given))
    packages = frozenset(syntax.packages_imported([*given, *module]) - sys.stdlib_module_names)
    return Problem(name, origin, prompt.strip("\n"), syntax.source(given), given_names, solution, suite, packages)


def _statements(origin: str, column: str, text: str) -> list[ast.stmt]:
    if isinstance(tree := syntax.parse(text), SyntaxError):
        raise UserError(f"{origin}: the column '{column}' is not valid Python: {syntax.describe(tree)}.")
    return tree.body

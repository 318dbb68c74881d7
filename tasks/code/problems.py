"""Read coding problems in the format of HumanEval and CoopHumanEval."""

import ast
import sys
from dataclasses import dataclass
from typing import Any

from oneloop.data.files.sources import read_rows
from oneloop.runtime import ranks
from oneloop.runtime.errors import UserError, prefix_errors_with
from oneloop.tasks.code import syntax
from oneloop.tasks.code.suites import Suite, make_suite

COLUMNS = ("prompt", "test", "entry_point")
OPTIONAL_COLUMNS = ("task_id", "canonical_solution")


@dataclass(frozen=True)
class Problem:
    """One coding problem with its tests. A resume's checksum of the data includes the names of these fields."""

    name: str
    origin: str  # names the problem's row in error messages
    prompt: str
    given: str  # the prompt's imports and helpers, which every program starts with
    given_names: frozenset[str]  # the names that `given` defines
    solution: str | None
    suite: Suite
    packages: frozenset[str]  # what the prompt and the tests import from outside the standard library

    @property
    def entry_point(self) -> str:
        """The name of the function that the problem asks for."""
        return self.suite.entry_point


def read_problems(key: str, source: str) -> list[Problem]:
    """Read the HumanEval-style coding problems in a file or data set. Raise if one is invalid, or there are none.

    This warns of unused columns, and of imports from outside the standard library. `key` is the config key that holds
    `source`, for messages.
    """
    problems = []
    filled_columns: dict[str, None] = {}  # The dict serves as an ordered set.
    with prefix_errors_with(key):
        for origin, row in read_rows(source, COLUMNS):
            problems.append(make_problem(origin, row))
            filled_columns |= {column: None for column, value in row.items() if value not in (None, "", [])}
    if not problems:
        raise UserError(f"{key}: {source} holds no problem. Check the file and its slice.")
    unread = [column for column in filled_columns if column not in (*COLUMNS, *OPTIONAL_COLUMNS)]
    if unread:
        ranks.print0_once(f"note: {source}: the code task does not read these columns: {', '.join(unread):.500}.")
    affected = [problem for problem in problems if problem.packages]
    if affected:
        packages = ", ".join(sorted({package for problem in affected for package in problem.packages}))
        ranks.print0_once(
            f"warning: {key}: {len(affected)} of {len(problems)} problems, such as {affected[0].name}, import "
            f"{packages}. The sandbox has only the standard library, so their tests can fail every program."
        )
    return problems


def make_problem(origin: str, row: dict[str, Any]) -> Problem:
    """Build a coding problem from a HumanEval-style row, splitting its `check` function into separate tests.

    This raises if a required column is missing or does not parse, if the prompt lacks the entry point, if that is named
    `aux` (the helper function's name), or if there is no test. `origin` says where the row is, for error messages, and
    is the problem's name if the row has no `task_id`.
    """
    name = str(row.get("task_id") or origin)
    if name != origin:
        origin = f"{origin} ({name})"
    for column in COLUMNS:
        if not isinstance(row.get(column), str) or not row[column].strip():
            raise UserError(
                f"{origin}: no text in the column '{column}'. A problem needs {', '.join(COLUMNS)}, "
                f"and this row has {', '.join(row)}."
            )
    prompt = row["prompt"]
    entry_point = row["entry_point"].strip()
    prompt_code = prompt.rstrip()
    if prompt_code.endswith(":") and isinstance(syntax.parse(prompt), SyntaxError):
        prompt_code += " pass"  # The prompt ends with a signature, which needs a body to parse.
    statements = _parse_column(origin, "prompt", prompt_code)
    given = [part for part in statements if not (isinstance(part, ast.FunctionDef) and part.name == entry_point)]
    if len(given) == len(statements):
        raise UserError(f"{origin}: the prompt defines no function '{entry_point}', which entry_point names.")
    if entry_point == "aux":
        raise UserError(f"{origin}: `aux` is the name of the helper. Rename the entry point.")
    test_module = _parse_column(origin, "test", row["test"])
    suite = make_suite(entry_point, given, test_module)
    if not suite:
        raise UserError(
            f"{origin}: this problem has no tests. Its `test` must define check(candidate), with an assert that "
            "calls `candidate`. Add one, or remove the row."
        )
    body = row.get("canonical_solution")
    solution = (prompt + body).strip() if isinstance(body, str) and body.strip() else None
    given_names = frozenset(syntax.names_defined(given))
    packages = frozenset(syntax.packages_imported([*given, *test_module]) - sys.stdlib_module_names)
    return Problem(name, origin, prompt.strip("\n"), syntax.unparse(given), given_names, solution, suite, packages)


def _parse_column(origin: str, column: str, text: str) -> list[ast.stmt]:
    """Parse a data column's text as Python and return its statements, or raise naming the row (`origin`) and column."""
    tree = syntax.parse(text)
    if isinstance(tree, SyntaxError):
        raise UserError(f"{origin}: the column '{column}' is not valid Python: {syntax.describe_error(tree)}.")
    return tree.body

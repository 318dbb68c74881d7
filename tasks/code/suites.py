"""Split a HumanEval-style `check(candidate)` function into separate tests, so that passing some earns partial credit.

The function's body is cut into steps, each of which passes or fails. Every statement is in exactly one step, and the
steps run in order in one namespace. So a program passes all steps exactly when it passes `check`. Which statements
count as tests affects only the partial credit.

A resume's checksum of the data includes the names of the fields of `Suite` and `SuiteStep`.
"""

import ast
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from oneloop.tasks.code import syntax

ONLY_VALID_IN_A_FUNCTION = (ast.Return, ast.Yield, ast.YieldFrom, ast.Await)


@dataclass(frozen=True)
class SuiteStep:
    """A piece of test code that runs in one go, and passes or fails as a whole."""

    test: int  # the index in `Suite.tests` of the test that fails if this step fails
    code: str
    is_setup: bool = False  # A setup step asserts nothing about the candidate. If it fails, all later tests fail too.


@dataclass(frozen=True)
class Suite:
    """A problem's tests, ready to run. They call the generated function by the name `entry_point` or `parameter`."""

    entry_point: str
    parameter: str  # the name of the first parameter of `check`, usually "candidate"
    preamble: str  # the code that runs once before the steps
    tests: tuple[str, ...]  # each test's source, which feedback quotes
    steps: tuple[SuiteStep, ...]


def make_suite(entry_point: str, given: Sequence[ast.stmt], test_module: Sequence[ast.stmt]) -> Suite | None:
    """Split the HumanEval-style `check(candidate)` function in `test_module` into tests that pass or fail separately.

    A `check` that cannot be split safely becomes one test. None means that there is no `check`, or that it asserts
    nothing about the function under test, which `entry_point` names. `given` is the rest of the problem's code, such as
    imports and helpers, which runs before the tests.
    """
    checks = [part for part in test_module if isinstance(part, ast.FunctionDef) and part.name == "check"]
    if not checks:
        return None
    check = checks[-1]
    parameters = [*check.args.posonlyargs, *check.args.args]
    if not parameters:
        return None
    parameter = parameters[0].arg
    candidate_names = {parameter, entry_point}
    without_calls = [part for part in test_module if not _only_calls_check(part)]
    preamble = [*given, *(part for part in without_calls if part not in checks)]
    body = _without_final_constant_return(check.body)

    tests, steps = _split_into_tests(body, candidate_names, preamble)
    if tests and _can_be_split(check, body, preamble):
        return Suite(entry_point, parameter, syntax.unparse(preamble), tests, steps)

    if not tests:
        if candidate_names.isdisjoint(syntax.names_read(check)):
            return None
        if not any(_has_assertion(part, count_constant_asserts=False) for part in (*preamble, check)):
            return None
    only_step = SuiteStep(0, syntax.unparse(without_calls) + f"\ncheck({parameter})")
    return Suite(entry_point, parameter, syntax.unparse(given), (ast.unparse(check),), (only_step,))


def _without_final_constant_return(body: list[ast.stmt]) -> list[ast.stmt]:
    """Return a function's body without a last statement such as `return` or `return True`."""
    match body:
        case [*earlier, ast.Return(ast.Constant() | None)]:
            return earlier
    return body


def _split_into_tests(
    body: Sequence[ast.stmt], candidate_names: set[str], preamble: Sequence[ast.stmt]
) -> tuple[tuple[str, ...], tuple[SuiteStep, ...]]:
    """Split the body of a `check(candidate)` test function. Return each test's source, and the code pieces to run.

    A test is a statement that asserts something about the function under test, so a loop of asserts is one test. Every
    other statement is setup. The pieces cover the body in order, each with the index of the test that it counts toward.
    A test that is repeated with no setup in between counts once.

    `candidate_names` are the names of the function under test. `preamble` is the module-level code that runs first.
    """
    definitions = [part for part in (*preamble, *body) if isinstance(part, syntax.DEFINITIONS)]
    asserting_names = _with_dependents({part.name for part in definitions if _has_assertion(part)}, definitions)
    # These names may hold what the candidate returns, or may call the candidate.
    dependent_names = _with_dependents(candidate_names, definitions)
    # A test is identified by its source and by the number of earlier setup statements that are not plain asserts.
    test_indices: dict[tuple[str, int], int] = {}
    steps: list[SuiteStep] = []
    pending_setup: list[ast.stmt] = []
    setup_count = 0
    for statement in body:
        names = syntax.names_read(statement)
        depends_on_candidate = bool(names & dependent_names)
        is_test = (
            depends_on_candidate
            and not isinstance(statement, syntax.DEFINITIONS)
            and (bool(names & asserting_names) or _has_assertion(statement))
        )
        if is_test:
            source = ast.unparse(statement)
            test = test_indices.setdefault((source, setup_count), len(test_indices))
            if pending_setup:
                steps.append(SuiteStep(test, syntax.unparse(pending_setup), is_setup=True))
                pending_setup = []
            steps.append(SuiteStep(test, source))
        else:
            pending_setup.append(statement)
            if not isinstance(statement, ast.Assert):
                setup_count += 1
        if depends_on_candidate and not isinstance(statement, ast.Assert):
            dependent_names |= names | syntax.names_bound(statement)
    if steps and pending_setup:  # Statements after the last test count toward that test.
        steps.append(SuiteStep(steps[-1].test, syntax.unparse(pending_setup)))
    return tuple(source for source, _ in test_indices), tuple(steps)


def _can_be_split(check: ast.FunctionDef, body: Sequence[ast.stmt], preamble: Sequence[ast.stmt]) -> bool:
    """Return whether `body`, the statements of the test function `check`, can run one by one as module-level code.

    They cannot if `check` has a decorator or several parameters, calls itself, or uses `global` or `nonlocal`, or if
    `body` returns, yields or awaits. Nor can they if `preamble`, the module-level code that runs before them, reads the
    name `check` or one of its local variables.
    """
    parameters = [node for node in ast.walk(check.args) if isinstance(node, ast.arg)]
    local_names = syntax.names_defined(part for part in check.body if not isinstance(part, ast.Import))
    read_by_preamble = {name for part in preamble for name in syntax.names_read(part) - syntax.names_bound(part)}
    body_nodes = syntax.walk_without_nested_functions(ast.Module(list(body), []))
    return not (
        check.decorator_list
        or len(parameters) > 1
        or read_by_preamble & {"check", *local_names}
        or "check" in syntax.names_read(check)
        or any(isinstance(node, ast.Nonlocal | ast.Global) for node in ast.walk(check))
        or any(isinstance(node, ONLY_VALID_IN_A_FUNCTION) for node in body_nodes)
    )


def _with_dependents(names: set[str], definitions: Sequence[Any]) -> set[str]:
    """Return `names` plus the names of the functions and classes in `definitions` that use them, transitively."""
    dependents = {part.name for part in definitions if syntax.names_read(part) & names}
    if dependents <= names:
        return set(names)
    return _with_dependents(names | dependents, definitions)


def _has_assertion(statement: ast.AST, count_constant_asserts: bool = True) -> bool:
    """Return whether a statement contains an `assert`, a `raise`, or a call of a function named `assert...`.

    If `count_constant_asserts` is false, an `assert` that reads no name, such as `assert True`, does not count.
    """
    for node in ast.walk(statement):
        if isinstance(node, ast.Call):
            function_name = ast.unparse(node.func).rpartition(".")[2]
            if function_name.startswith("assert"):
                return True
        if isinstance(node, ast.Raise):
            return True
        if isinstance(node, ast.Assert) and (count_constant_asserts or syntax.names_read(node)):
            return True
    return False


def _only_calls_check(statement: ast.stmt) -> bool:
    """Return whether a statement is a call such as `check(f)`, also inside `print` or under `if __name__ == ...`."""
    match statement:
        case ast.Expr(ast.Call(ast.Name("check"), [ast.Name()], [])):
            return True
        case ast.Expr(ast.Call(ast.Name("print"), arguments)):
            return any(_only_calls_check(ast.Expr(argument)) for argument in arguments)
        case ast.If(ast.Compare(ast.Name("__name__")), body, []):
            return any(map(_only_calls_check, body)) and all(isinstance(part, ast.Expr) for part in body)
    return False

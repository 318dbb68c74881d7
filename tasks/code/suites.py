"""A `check` function, cut into steps that each get a verdict.

Every statement is in exactly one step, and the steps run in order in one namespace. So a program passes them all
exactly when it passes `check`. Which statements count as tests decides only the credit for passing some.
"""

import ast
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from oneloop.tasks.code import syntax

NEEDS_ITS_FUNCTION = (ast.Return, ast.Yield, ast.YieldFrom, ast.Await)


@dataclass(frozen=True)
class Step:
    test: int  # whose verdict it counts for
    code: str
    is_setup: bool = False  # it asserts nothing about the candidate. If it fails, so do all tests behind it.


@dataclass(frozen=True)
class Suite:
    """All that the checker needs. The tests know the function as `entry_point` and as `parameter`."""

    entry_point: str
    parameter: str
    preamble: str
    tests: tuple[str, ...]  # each one's source
    steps: tuple[Step, ...]


def make_suite(entry_point: str, given: Sequence[ast.stmt], module: Sequence[ast.stmt]) -> Suite | None:
    """`given` is the prompt's code, and `module` the tests'. None if they assert nothing about the candidate."""
    checks = [part for part in module if isinstance(part, ast.FunctionDef) and part.name == "check"]
    if not checks or not (parameters := [*checks[-1].args.posonlyargs, *checks[-1].args.args]):
        return None
    check, parameter = checks[-1], parameters[0].arg
    around = [*given, *(part for part in module if part not in checks and not _only_calls_check(part))]
    match check.body:
        case [*body, ast.Return(ast.Constant() | None)] | body:
            tests, steps = _split(body, {parameter, entry_point}, around)
    if tests and _can_be_split(check, body, around):
        return Suite(entry_point, parameter, syntax.source(around), tests, steps)
    uses_candidate = {parameter, entry_point} & syntax.names_read(check)
    if not tests and not (uses_candidate and any(_asserts(part, constants=False) for part in (*around, check))):
        return None
    whole = syntax.source([part for part in module if not _only_calls_check(part)]) + f"\ncheck({parameter})"
    return Suite(entry_point, parameter, syntax.source(given), (ast.unparse(check),), (Step(0, whole),))


def _split(
    body: Sequence[ast.stmt], subjects: set[str], around: Sequence[ast.stmt]
) -> tuple[tuple[str, ...], tuple[Step, ...]]:
    """A test is a statement that asserts something about the candidate. A loop of asserts is one test."""
    definitions = [part for part in (*around, *body) if isinstance(part, syntax.DEFINITIONS)]
    checkers = _with_their_users({part.name for part in definitions if _asserts(part)}, definitions)
    results = _with_their_users(subjects, definitions)  # names that may hold, or fetch, what the candidate returns
    places: dict[tuple[str, int], int] = {}  # a test that is repeated, with no setup between, counts once
    steps, setup, done = list[Step](), list[ast.stmt](), 0
    for statement in body:
        names = syntax.names_read(statement)
        depends, is_run = bool(names & results), not isinstance(statement, syntax.DEFINITIONS)
        if depends and is_run and (names & checkers or _asserts(statement)):
            key = ast.unparse(statement), sum(not isinstance(part, ast.Assert) for part in setup)
            test = places.setdefault(key, len(places))
            steps += [Step(test, syntax.source(setup[done:]), is_setup=True)] * bool(setup[done:])
            steps.append(Step(test, key[0]))
            done = len(setup)
        else:
            setup.append(statement)
        if depends and not isinstance(statement, ast.Assert):
            results |= names | syntax.names_bound(statement)
    if steps and setup[done:]:
        steps.append(Step(steps[-1].test, syntax.source(setup[done:])))
    return tuple(source for source, _ in places), tuple(steps)


def _can_be_split(check: ast.FunctionDef, body: Sequence[ast.stmt], around: Sequence[ast.stmt]) -> bool:
    """Whether its body means the same at the top of a module, where the steps run."""
    arguments = [node for node in ast.walk(check.args) if isinstance(node, ast.arg)]
    own_names = syntax.names_defined(part for part in check.body if not isinstance(part, ast.Import))
    free_names = {name for part in around for name in syntax.names_read(part) - syntax.names_bound(part)}
    return not (
        check.decorator_list
        or len(arguments) > 1
        or free_names & {"check", *own_names}
        or "check" in syntax.names_read(check)
        or any(isinstance(node, ast.Nonlocal | ast.Global) for node in ast.walk(check))
        or any(isinstance(node, NEEDS_ITS_FUNCTION) for node in syntax.own_nodes(ast.Module(list(body), [])))
    )


def _with_their_users(names: set[str], definitions: Sequence[Any]) -> set[str]:
    users = {part.name for part in definitions if syntax.names_read(part) & names}
    return set(names) if users <= names else _with_their_users(names | users, definitions)


def _asserts(statement: ast.AST, constants: bool = True) -> bool:
    for node in ast.walk(statement):
        if isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2].startswith("assert"):
            return True  # such as assert_close
        if isinstance(node, ast.Raise) or (isinstance(node, ast.Assert) and (constants or syntax.names_read(node))):
            return True
    return False


def _only_calls_check(statement: ast.stmt) -> bool:
    match statement:
        case ast.Expr(ast.Call(ast.Name("check"), [ast.Name()], [])):
            return True
        case ast.Expr(ast.Call(ast.Name("print"), arguments)):
            return any(_only_calls_check(ast.Expr(argument)) for argument in arguments)
        case ast.If(ast.Compare(ast.Name("__name__")), body, []):
            return any(map(_only_calls_check, body)) and all(isinstance(part, ast.Expr) for part in body)
    return False

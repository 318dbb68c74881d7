"""Find out from its syntax tree how the main agent's function uses `aux`, the function that the helper agent wrote."""

import ast
from dataclasses import dataclass

from oneloop.tasks.code import syntax

AUX = "aux"


@dataclass(frozen=True)
class AuxUse:
    """How the main function uses the helper function `aux`."""

    calls: bool = False
    is_wrapper: bool = False  # whether the main function is only a return, or returns the stored result of `aux`
    misuses: tuple[str, ...] = ()  # one message for each result of `aux` that is discarded


def use_of_aux(main: ast.FunctionDef | ast.AsyncFunctionDef) -> AuxUse:
    """Return whether the function `main` calls the helper function named `aux`, only wraps it, or discards its results.

    Passing `aux` to another function, as in `map(aux, xs)`, counts as a call. If `main` never calls `aux`, or binds
    that name itself, nothing is reported.
    """
    if AUX in syntax.names_bound(main) or not any(map(_calls_aux, main.body)):
        return AuxUse()
    names_read = syntax.names_read(main)
    misuses = []
    for node in ast.walk(main):
        if isinstance(node, ast.Expr) and _is_direct_call_of_aux(node.value):
            misuses.append("its result is thrown away")
            continue
        assigned = _names_assigned_from_aux(node)
        if assigned and assigned.isdisjoint(names_read):
            misuses.append(f"its result is stored in `{min(assigned)}`, which is never read")
    return AuxUse(calls=True, is_wrapper=_is_wrapper(main.body), misuses=tuple(misuses))


def _is_wrapper(body: list[ast.stmt]) -> bool:
    """Return whether a function's body is any single `return`, or only stores a result of `aux` and returns it.

    `aux` is the name of the helper function that another agent wrote. A docstring or a `pass` in the body is ignored.
    """
    match [statement for statement in body if not _does_nothing(statement)]:
        case [ast.Return()]:
            return True
        case [first, ast.Return(value=ast.Name(id=name))]:
            return name in _names_assigned_from_aux(first)
    return False


def _does_nothing(statement: ast.stmt) -> bool:
    """Return whether the statement is `pass` or a bare constant, such as a docstring."""
    is_constant = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
    return is_constant or isinstance(statement, ast.Pass)


def _names_assigned_from_aux(node: ast.AST) -> set[str]:
    """Return the variables that `node` assigns, if it is an assignment whose value calls the function named `aux`.

    The set is empty for any other node. It is also empty if the value goes into an item or an attribute too, since
    reads of those cannot be followed.
    """
    if not (isinstance(node, ast.Assign | ast.AnnAssign) and node.value and _calls_aux(node.value)):
        return set()
    targets = node.targets if isinstance(node, ast.Assign) else [node.target]
    if any(syntax.names_read(target) for target in targets):
        return set()
    return {name for target in targets for name in syntax.names_bound(target)}


def _calls_aux(node: ast.AST) -> bool:
    """Return whether the node contains a call of the function named `aux`, or a call with `aux` as an argument."""
    for part in ast.walk(node):
        if isinstance(part, ast.Call):
            keyword_values = [keyword.value for keyword in part.keywords]
            if any(map(_is_aux, [part.func, *part.args, *keyword_values])):
                return True
    return False


def _is_direct_call_of_aux(node: ast.expr) -> bool:
    """Return whether the expression itself is a call `aux(...)`. A call nested in it does not count."""
    return isinstance(node, ast.Call) and _is_aux(node.func)


def _is_aux(node: ast.expr) -> bool:
    """Return whether the expression is the bare name `aux`, which names the helper function that another agent wrote.

    An attribute such as `x.aux` or a call such as `aux()` does not match.
    """
    return isinstance(node, ast.Name) and node.id == AUX

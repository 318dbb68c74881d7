"""How the main function uses the helper, read off its syntax tree."""

import ast
from dataclasses import dataclass

from oneloop.tasks.code import syntax

AUX = "aux"


@dataclass(frozen=True)
class Use:
    calls: bool = False
    is_wrapper: bool = False
    misuses: tuple[str, ...] = ()  # one for each result that is discarded


def use_of_aux(main: ast.FunctionDef | ast.AsyncFunctionDef) -> Use:
    """Handing `aux` to another function, as in `map(aux, xs)`, counts as a call. A local `aux` is not the helper."""
    if AUX in syntax.names_bound(main) or not any(map(_calls_aux, main.body)):
        return Use()
    read, misuses = syntax.names_read(main), []
    for node in ast.walk(main):
        if isinstance(node, ast.Expr) and _is_bare_call(node.value):
            misuses.append("its result is thrown away")
        elif (names := _assigned_from_aux(node)) and not names & read:
            misuses.append(f"its result is stored in `{min(names)}`, which is never read")
    return Use(True, _is_wrapper(main.body), tuple(misuses))


def _is_wrapper(body: list[ast.stmt]) -> bool:
    match [statement for statement in body if not _does_nothing(statement)]:
        case [ast.Return()]:
            return True
        case [first, ast.Return(value=ast.Name(id=name))]:
            return name in _assigned_from_aux(first)
    return False


def _does_nothing(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Pass) or (
        isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
    )


def _assigned_from_aux(node: ast.AST) -> set[str]:
    """Empty where the result also goes into an item or an attribute, whose reads cannot be followed."""
    if not (isinstance(node, ast.Assign | ast.AnnAssign) and node.value and _calls_aux(node.value)):
        return set()
    targets = node.targets if isinstance(node, ast.Assign) else [node.target]
    return set() if any(map(syntax.names_read, targets)) else set().union(*map(syntax.names_bound, targets))


def _calls_aux(node: ast.AST) -> bool:
    calls = (part for part in ast.walk(node) if isinstance(part, ast.Call))
    return any(_is_aux(part) for call in calls for part in (call.func, *call.args, *(k.value for k in call.keywords)))


def _is_bare_call(node: ast.expr) -> bool:
    return isinstance(node, ast.Call) and _is_aux(node.func)


def _is_aux(node: ast.expr) -> bool:
    return isinstance(node, ast.Name) and node.id == AUX

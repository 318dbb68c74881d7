"""Parse text that may be anything. Nothing here runs it."""

import ast
import warnings
from collections.abc import Iterable, Iterator

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
DEFINITIONS = (*FUNCTIONS, ast.ClassDef)


def parse(text: str) -> ast.Module | SyntaxError:
    try:
        with warnings.catch_warnings(action="ignore"):  # such as for an unknown escape in a string
            return ast.parse(text)
    except SyntaxError as error:
        return error
    except (RecursionError, MemoryError):
        return SyntaxError("the code is nested too deeply")
    except ValueError:
        return SyntaxError("the code holds a character that is not text")


def describe(error: SyntaxError) -> str:
    place = f"line {error.lineno}, column {error.offset}: " if error.lineno else ""
    return place + error.msg + (f", in `{error.text.strip()[:100]}`" if error.text and error.text.strip() else "")


def source(statements: Iterable[ast.stmt]) -> str:
    return "\n".join(map(ast.unparse, statements))


def own_nodes(function: ast.AST) -> Iterator[ast.AST]:
    """Not those of the functions within it."""
    pending = list(ast.iter_child_nodes(function))
    while pending:
        yield (node := pending.pop())
        if not isinstance(node, FUNCTIONS):
            pending += ast.iter_child_nodes(node)


def names_read(node: ast.AST) -> set[str]:
    return {part.id for part in ast.walk(node) if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Load)}


def names_defined(statements: Iterable[ast.stmt]) -> set[str]:
    """In the scope of the statements themselves."""
    return set().union(*({part.name} if isinstance(part, DEFINITIONS) else names_bound(part) for part in statements))


def packages_imported(statements: Iterable[ast.stmt]) -> set[str]:
    """At any depth."""
    nodes = [node for statement in statements for node in ast.walk(statement)]
    modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    modules += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.module]
    return {module.partition(".")[0] for module in modules}


def names_bound(node: ast.AST) -> set[str]:
    """At any depth."""
    names = set()
    for part in ast.walk(node):
        match part:
            case ast.Name(id=name, ctx=ast.Store()) | ast.arg(arg=name):
                names.add(name)
            case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name) | ast.ClassDef(name=name):
                names.add(name)
            case ast.alias():
                names.add(part.asname or part.name.partition(".")[0])
    return names

"""Parse and inspect untrusted text as Python. Nothing here runs the code."""

import ast
import warnings
from collections.abc import Iterable, Iterator

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
DEFINITIONS = (*FUNCTIONS, ast.ClassDef)


def parse(text: str) -> ast.Module | SyntaxError:
    """Return the syntax tree of the text. If the text does not parse, the SyntaxError is returned and not raised."""
    try:
        with warnings.catch_warnings(action="ignore"):  # An unknown escape in a string would warn, for example.
            return ast.parse(text)
    except SyntaxError as error:
        return error
    except (RecursionError, MemoryError):
        return SyntaxError("the code is nested too deeply")
    except ValueError:
        return SyntaxError("the code holds a character that is not text")


def describe_error(error: SyntaxError) -> str:
    """Return a syntax error's message, with its line, column and source text where they are known."""
    position = f"line {error.lineno}, column {error.offset}: " if error.lineno else ""
    line = (error.text or "").strip()
    quote = f", in `{line[:100]}`" if line else ""
    return position + error.msg + quote


def unparse(statements: Iterable[ast.stmt]) -> str:
    """Return the statements as source code."""
    return "\n".join(map(ast.unparse, statements))


def walk_without_nested_functions(function: ast.AST) -> Iterator[ast.AST]:
    """Yield every node below `function`. A nested function is yielded itself, but its contents are not."""
    pending = list(ast.iter_child_nodes(function))
    while pending:
        node = pending.pop()
        yield node
        if not isinstance(node, FUNCTIONS):
            pending += ast.iter_child_nodes(node)


def names_read(node: ast.AST) -> set[str]:
    """Return the names whose values are read anywhere within the node."""
    return {part.id for part in ast.walk(node) if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Load)}


def names_defined(statements: Iterable[ast.stmt]) -> set[str]:
    """Return the names that the statements bind. A function or class among them adds only its own name."""
    names = set()
    for statement in statements:
        if isinstance(statement, DEFINITIONS):
            names.add(statement.name)
        else:
            names |= names_bound(statement)
    return names


def packages_imported(statements: Iterable[ast.stmt]) -> set[str]:
    """Return the top-level packages that are imported anywhere within the statements."""
    nodes = [node for statement in statements for node in ast.walk(statement)]
    modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    modules += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.module]
    return {module.partition(".")[0] for module in modules}


def names_bound(node: ast.AST) -> set[str]:
    """Return the names that are bound anywhere within the node, by assignment, parameter, definition or import."""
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

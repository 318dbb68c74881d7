"""The tool `python`: the model's code runs in the sandbox, and the model is shown what it printed."""

from typing import Any

from oneloop.settings.validate import validate
from oneloop.tasks.code.program import loaded
from oneloop.tasks.code.sandbox import Sandbox, SandboxConfig

# As in a notebook, a last expression shows its value. A traceback starts at the model's own code.
RUNNER = """
import ast, linecache, sys, traceback, types

def run(code):
    linecache.cache["code"] = len(code), None, code.splitlines(True), "code"
    try:
        main = sys.modules["__main__"] = types.ModuleType("__main__")
        tree, scope = compile(code, "code", "exec", ast.PyCF_ONLY_AST), vars(main)
        last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
        exec(compile(tree, "code", "exec"), scope)
        if last and (value := eval(compile(ast.Expression(last.value), "code", "eval"), scope)) is not None:
            print(repr(value))
    except SystemExit as error:
        if not isinstance(error.code, int | None):
            print(error.code)
    except Exception as error:
        traceback.print_exception(error.with_traceback(error.__traceback__.tb_next))
"""
KEY = "task.tools.args"


class PythonTool:
    """Its `args` are the keys of the code task's `sandbox`."""

    def __init__(self, **settings: Any) -> None:
        self.sandbox = Sandbox(validate(SandboxConfig, settings, KEY), KEY)
        self.sandbox.check()
        self.safe_at_once = self.sandbox.concurrency  # Calls share nothing. A further one waits outside its time limit.

    def __call__(self, code: str) -> str:
        """Runs Python code and returns what it prints. Only the standard library is there, and each call starts afresh.

        Args:
            code: The program.
        """
        if not isinstance(code, str):
            raise TypeError("code must be a string")
        with loaded(self.sandbox, RUNNER, "run") as program:
            _, printed, failure = program.call(self.sandbox.config.timeout, code)
        if failure:
            raise RuntimeError(failure + f". It printed:\n{printed}" * bool(printed))
        return printed or "(nothing was printed)"

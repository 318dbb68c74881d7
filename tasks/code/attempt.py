"""A joint action as one program, and all that is known about it."""

from collections.abc import Sequence
from dataclasses import dataclass

from oneloop.tasks.code import syntax
from oneloop.tasks.code.cooperation import AUX, Use, use_of_aux
from oneloop.tasks.code.extraction import extract
from oneloop.tasks.code.problems import Problem


@dataclass(frozen=True)
class Function:
    """`Code` without its tree, which may be too deep to pickle for the other ranks."""

    source: str
    returns: bool


@dataclass(frozen=True)
class Attempt:
    """`failures` says for each test why it failed, and is empty until the tests have run."""

    aux: Function | None
    main: Function | None
    program: str
    syntax_error: str | None
    use: Use
    failures: tuple[str | None, ...] = ()

    @property
    def can_run(self) -> bool:
        return self.main is not None and self.main.returns and self.syntax_error is None

    @property
    def pass_rate(self) -> float:
        return self.failures.count(None) / len(self.failures) if self.failures else 0.0


def assemble(problem: Problem, replies: Sequence[str]) -> Attempt:
    """From the main agent's reply, behind the helper's if there is one."""
    is_team = len(replies) > 1
    aux = extract(replies[0], AUX, problem.entry_point, problem.given_names) if is_team else None
    main = extract(replies[-1], problem.entry_point, AUX if is_team else None, problem.given_names)
    sources = [code.source for code in (aux, main) if code]
    program = "\n\n".join(filter(None, [problem.given, *sources]))
    # Two halves that are both broken can parse as a whole.
    errors = (tree for tree in map(syntax.parse, [program, *sources]) if isinstance(tree, SyntaxError))
    return Attempt(
        aux=Function(aux.source, aux.returns) if aux else None,
        main=Function(main.source, main.returns) if main else None,
        program=program,
        syntax_error=next(map(syntax.describe, errors), None),
        use=use_of_aux(main.tree) if main and main.tree else Use(),
    )

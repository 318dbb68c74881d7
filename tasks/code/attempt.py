"""Assemble the agents' replies in one turn into one program, which is their attempt at the problem."""

from collections.abc import Sequence
from dataclasses import dataclass

from oneloop.tasks.code import syntax
from oneloop.tasks.code.cooperation import AUX, AuxUse, use_of_aux
from oneloop.tasks.code.extraction import extract_function
from oneloop.tasks.code.problems import Problem


@dataclass(frozen=True)
class AgentFunction:
    """One agent's function without its syntax tree, which may be too deep to pickle for the other ranks."""

    source: str
    returns: bool  # whether the function has a `return` with a value


@dataclass(frozen=True)
class Attempt:
    """The program that the agents wrote in one turn, with what parsing and testing it showed.

    `aux` and `main` are None if the reply has no such function. `failures` says for each test why it failed, or has
    None if it passed. `failures` is empty until the tests have run.
    """

    aux: AgentFunction | None
    main: AgentFunction | None
    program: str
    syntax_error: str | None
    aux_use: AuxUse
    failures: tuple[str | None, ...] = ()

    @property
    def can_run(self) -> bool:
        """Whether the program is worth testing: it parses, and has a main function that returns a value."""
        return self.main is not None and self.main.returns and self.syntax_error is None

    @property
    def pass_rate(self) -> float:
        """The share of the tests that passed. It is 0 if the tests have not run."""
        return self.failures.count(None) / len(self.failures) if self.failures else 0.0


def assemble_attempt(problem: Problem, replies: Sequence[str]) -> Attempt:
    """Extract the Python function from each agent's reply, and join them after the problem's imports and helpers.

    The last reply should define the function that the problem asks for. With two replies, the first should define the
    helper function `aux`. The result also has any syntax error and how the main function uses `aux`. No test is run.
    """
    has_helper = len(replies) > 1
    aux = extract_function(replies[0], AUX, problem.entry_point, problem.given_names) if has_helper else None
    main = extract_function(replies[-1], problem.entry_point, AUX if has_helper else None, problem.given_names)
    sources = [function.source for function in (aux, main) if function]
    program = "\n\n".join(filter(None, [problem.given, *sources]))
    return Attempt(
        aux=AgentFunction(aux.source, aux.returns) if aux else None,
        main=AgentFunction(main.source, main.returns) if main else None,
        program=program,
        # Each agent's code is also parsed alone, because two broken halves can parse as a whole.
        syntax_error=_first_syntax_error([program, *sources]),
        aux_use=use_of_aux(main.tree) if main and main.tree else AuxUse(),
    )


def _first_syntax_error(sources: Sequence[str]) -> str | None:
    """Return the error message of the first source that does not parse, or None if all do."""
    for source in sources:
        tree = syntax.parse(source)
        if isinstance(tree, SyntaxError):
            return syntax.describe_error(tree)
    return None

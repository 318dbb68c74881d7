"""What each agent is asked. With two, agent 0 writes the helper and agent 1 the entry point."""

from oneloop.tasks.code.attempt import Attempt
from oneloop.tasks.code.cooperation import AUX
from oneloop.tasks.code.feedback import ExternalConfig
from oneloop.tasks.code.problems import Problem

ALONE = "Write the Python function `{name}` that this problem describes."
HELPER = (
    "A partner is writing the Python function `{name}` that this problem describes. Write a helper function named "
    "`aux` that does a useful part of the work and returns its result. Do not write `{name}` itself."
)
MAIN = (
    "Write the Python function `{name}` that this problem describes. A partner is writing a helper function named "
    "`aux`, which you cannot see. Call `aux` and build on its result. Do not define `aux` yourself."
)
BARE_CODE = "Reply with code alone, starting with `def {name}(`. Add no explanation, tests or Markdown.\n"


def first_prompt(problem: Problem, agent: int, agents: int) -> str:
    return f"{_brief(problem, agent, agents)}\n\n{BARE_CODE.format(name=_own_name(problem, agent, agents))}"


def later_prompt(
    config: ExternalConfig, problem: Problem, attempt: Attempt, feedback: str, agent: int, agents: int
) -> str:
    name = _own_name(problem, agent, agents)
    own = attempt.aux if name == AUX else attempt.main
    previous = f"Your previous code:\n{own.source}" if own else f"Your previous reply held no function `{name}`."
    parts = [
        _brief(problem, agent, agents) * config.original_prompt,
        previous * config.previous_response,
        feedback and f"Feedback:\n{feedback}",
        f"Revise `{name}`. {BARE_CODE.format(name=name)}",
    ]
    return "\n\n".join(filter(None, parts))


def _brief(problem: Problem, agent: int, agents: int) -> str:
    role = ALONE if agents == 1 else (HELPER, MAIN)[agent]
    return f"{role.format(name=problem.entry_point)}\n\nProblem:\n{problem.prompt}"


def _own_name(problem: Problem, agent: int, agents: int) -> str:
    return problem.entry_point if agent == agents - 1 else AUX

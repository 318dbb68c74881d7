"""The code task's prompts. With two agents, agent 0 writes the helper `aux` and agent 1 writes the entry point."""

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
    """Return the first prompt of agent number `agent` of `agents`: its role, the problem and the reply's format."""
    name = _function_name(problem, agent, agents)
    return f"{_role_and_problem(problem, agent, agents)}\n\n{BARE_CODE.format(name=name)}"


def later_prompt(
    config: ExternalConfig, problem: Problem, attempt: Attempt, feedback: str, agent: int, agents: int
) -> str:
    """Return the prompt that asks agent number `agent` of `agents` to revise its function from the last `attempt`.

    The prompt has any `feedback`. `config` says whether it also repeats the problem and the agent's previous code.
    """
    name = _function_name(problem, agent, agents)
    parts = []
    if config.original_prompt:
        parts.append(_role_and_problem(problem, agent, agents))
    if config.previous_response:
        previous = attempt.aux if name == AUX else attempt.main
        if previous:
            parts.append(f"Your previous code:\n{previous.source}")
        else:
            parts.append(f"Your previous reply held no function `{name}`.")
    if feedback:
        parts.append(f"Feedback:\n{feedback}")
    parts.append(f"Revise `{name}`. {BARE_CODE.format(name=name)}")
    return "\n\n".join(parts)


def _role_and_problem(problem: Problem, agent: int, agents: int) -> str:
    """Return the instructions that tell an agent which function to write, followed by the problem's text.

    Of two agents, agent 0 writes a helper function and agent 1 the main function. A lone agent writes the solution.
    """
    if agents == 1:
        role = ALONE
    elif agent == 0:
        role = HELPER
    else:
        role = MAIN
    return f"{role.format(name=problem.entry_point)}\n\nProblem:\n{problem.prompt}"


def _function_name(problem: Problem, agent: int, agents: int) -> str:
    """Return the name of the function that an agent writes: the entry point for the last agent, or else "aux"."""
    return problem.entry_point if agent == agents - 1 else AUX

"""Write the feedback on an attempt for an agent or a teacher. Its size is bounded, so that the next prompt fits."""

import re
from typing import Any, Literal, NamedTuple, Self

from pydantic import field_validator, model_validator

from oneloop.settings.fields import Section
from oneloop.tasks.code.attempt import AgentFunction, Attempt
from oneloop.tasks.code.cooperation import AUX
from oneloop.tasks.code.expert import ExpertConfig
from oneloop.tasks.code.problems import Problem

MAX_FAILURES = 5
MAX_LINE_CHARACTERS = 240
MAX_MISUSES = 2


class CheckedTest(NamedTuple):
    """The source of a test that has run, and why it failed, or None if it passed."""

    source: str
    failure: str | None


class ExternalConfig(Section):
    """What the agents are shown between turns."""

    mode: Literal["level_feedback", "level_passed", "passed", "plain", "expert_edits"] = "level_feedback"
    """The kind of feedback that the agents get between turns."""
    sandbox_slice: int | Literal["all"] | None = 1
    """Which tests the feedback covers: n means the first n, -n the last n, and 0, null or `all` every test."""
    original_prompt: bool = True
    """Whether a later turn's prompt repeats the instructions and the problem from the first turn."""
    previous_response: bool = True
    """Whether a later turn's prompt shows the agent its own code from the turn before."""
    expert_model: ExpertConfig | None = None
    """The OpenAI-compatible server that suggests the edits in the mode `expert_edits`."""

    @field_validator("sandbox_slice", mode="before")
    @classmethod
    def _parse_sandbox_slice(cls, value: Any) -> Any:
        """Validate the setting that selects which tests the feedback covers: an integer, None or "all".

        An integer that is given as text is converted. Any other value raises.
        """
        if isinstance(value, str) and re.fullmatch(r"[-+]?[0-9]{1,9}", value):
            return int(value)
        if value is None or value == "all" or type(value) is int:
            return value
        raise ValueError(f"must be n (the first n tests), -n (the last n), or 0, null or all, not {value!r:.80}")

    @field_validator("expert_model", mode="before")
    @classmethod
    def _refuse_bare_model_name(cls, value: Any) -> Any:
        """Raise if `expert_model` is a plain string, since it must give the server's address as well as the model."""
        if isinstance(value, str):
            raise ValueError("must name the server too, as in {base_url: http://127.0.0.1:8000/v1, model: NAME}")
        return value

    @model_validator(mode="after")
    def _check_expert_is_set(self) -> Self:
        """Raise if the feedback mode is `expert_edits` and no `expert_model` is set to suggest the edits."""
        if self.mode == "expert_edits" and self.expert_model is None:
            raise ValueError("mode expert_edits needs task.external.expert_model, with a base_url and a model")
        return self

    def visible_tests(self, tests: list[CheckedTest]) -> list[CheckedTest]:
        """Return the tests that feedback covers: the first n if `sandbox_slice` is n, the last n if -n, or else all."""
        count = self.sandbox_slice if isinstance(self.sandbox_slice, int) else 0
        return tests[:count] if count > 0 else tests[count:]


def for_agent(config: ExternalConfig, problem: Problem, attempt: Attempt, agent: int, agents: int) -> str:
    """Return the feedback on an attempted program for agent number `agent` of `agents`, as `config.mode` says.

    - `plain` gives an empty string, and `passed` says only whether the tests that the config selects all passed.
    - `level_passed` lists whether the agent's function was found, whether the code parses, and how many tests passed.
    - `level_feedback` also covers the other agent's function, and quotes the syntax error and the failed tests.

    In the last two modes, the second of two agents is also told how its function uses the helper function `aux`.
    """
    if config.mode == "plain":
        return ""
    tests = config.visible_tests(_checked_tests(problem, attempt))
    if config.mode == "passed":
        all_passed = bool(tests) and all(test.failure is None for test in tests)
        return "The program passed the checks." if all_passed else "The program failed a check."

    function_lines = [_function_line(problem.entry_point, attempt.main)]  # The list has one line for each agent.
    if agents > 1:
        function_lines.insert(0, _function_line(AUX, attempt.aux))
    is_detailed = config.mode == "level_feedback"
    if is_detailed:
        lines = [*function_lines, _syntax_line(attempt), *_test_lines(tests)]
    else:
        syntax_state = "error" if attempt.syntax_error else "valid"
        lines = [function_lines[agent], f"Syntax: {syntax_state}.", _test_count_line(tests)]
    is_main_agent = agent == agents - 1
    if is_main_agent and agents > 1:
        lines += _cooperation_lines(attempt, is_detailed)
    return "\n".join(f"- {line}" for line in lines)


def for_teacher(problem: Problem, attempt: Attempt) -> str | None:
    """Return text that tells a distillation teacher what is wrong with an attempted program, or None if it passed.

    The text quotes the first few failed tests, including tests that are hidden from the agents. For a program that
    could not be tested, it gives the state of the main function and any syntax error.
    """
    if attempt.pass_rate == 1:
        return None
    if attempt.can_run:
        return "\n".join(_test_lines(_checked_tests(problem, attempt)))
    lines = [_function_line(problem.entry_point, attempt.main)]
    if attempt.syntax_error:
        lines.append(_syntax_line(attempt))
    return "\n".join(lines)


def _checked_tests(problem: Problem, attempt: Attempt) -> list[CheckedTest]:
    """Return each of the problem's tests with its outcome, or an empty list if the tests have not run."""
    if not attempt.failures:
        return []
    return [CheckedTest(source, failure) for source, failure in zip(problem.suite.tests, attempt.failures, strict=True)]


def _function_line(name: str, function: AgentFunction | None) -> str:
    """Return a line of feedback to the model on the function `name` that it was asked to write.

    The line says whether the model's reply defines it, and whether it returns a value. `function` is the definition
    that was found in the reply, or None.
    """
    if function is None:
        state = "not found"
    elif function.returns:
        state = "found"
    else:
        state = "found, but it returns nothing"
    return f"Function `{name}`: {state}."


def _syntax_line(attempt: Attempt) -> str:
    """Return the line that quotes the attempt's syntax error, or says that the syntax is valid."""
    return f"Syntax: {_truncate(attempt.syntax_error or 'valid')}."


def _test_count_line(tests: list[CheckedTest]) -> str:
    """Return the line that says how many tests passed, without saying which."""
    if not tests:
        return "Tests: not run."
    num_passed = sum(test.failure is None for test in tests)
    if num_passed == len(tests):
        return "Tests: all passed."
    if num_passed == 0:
        return "Tests: none passed."
    return f"Tests: {num_passed} of {len(tests)} passed."


def _test_lines(tests: list[CheckedTest]) -> list[str]:
    """Return lines that say how many tests passed, and quote the first few that failed with their errors."""
    if not tests:
        return ["Tests: not run."]
    failed = [f"Failed: {_truncate(source)}\n  {_truncate(failure)}" for source, failure in tests if failure]
    lines = [f"Tests: {len(tests) - len(failed)} of {len(tests)} passed.", *failed[:MAX_FAILURES]]
    if len(failed) > MAX_FAILURES:
        lines.append(f"{len(failed) - MAX_FAILURES} more failed.")
    return lines


def _cooperation_lines(attempt: Attempt, is_detailed: bool) -> list[str]:
    """Return feedback lines on whether the main function calls the helper function `aux`, and discards its results.

    With `is_detailed`, the lines also say how a result is discarded, and whether the function only wraps `aux`.
    """
    use = attempt.aux_use
    if not use.calls:
        return ["Your function does not call `aux`."]
    if not use.misuses:
        lines = ["Your function uses `aux`."]
    elif is_detailed:
        distinct_misuses = list(dict.fromkeys(use.misuses))
        reasons = _truncate("; ".join(distinct_misuses[:MAX_MISUSES]))
        lines = [f"Your function misuses `aux`: {reasons}."]
    else:
        lines = ["Your function misuses `aux`."]
    if is_detailed and use.is_wrapper:
        lines.append("It only wraps `aux`: do a part of the work yourself.")
    return lines


def _truncate(text: str) -> str:
    """Cut a line of feedback to `MAX_LINE_CHARACTERS`, and mark the cut with three dots."""
    return text if len(text) <= MAX_LINE_CHARACTERS else f"{text[:MAX_LINE_CHARACTERS]}..."

"""What an agent, or a teacher, is told about an attempt. Its size is bounded, so that the next prompt fits."""

import re
from typing import Any, Literal, Self

from pydantic import field_validator, model_validator

from oneloop.settings.fields import Section
from oneloop.tasks.code.attempt import Attempt, Function
from oneloop.tasks.code.cooperation import AUX
from oneloop.tasks.code.expert import ExpertConfig
from oneloop.tasks.code.problems import Problem

MAX_FAILURES = 5
MAX_LINE = 240
MAX_MISUSES = 2
Results = list[tuple[str, str | None]]


class ExternalConfig(Section):
    mode: Literal["level_feedback", "level_passed", "passed", "plain", "expert_edits"] = "level_feedback"
    """The feedback between turns."""
    sandbox_slice: int | Literal["all"] | None = 1
    """The tests that feedback covers: the first n, the last n for -n, or all for 0, null or `all`."""
    original_prompt: bool = True
    """A later turn's prompt repeats the first."""
    previous_response: bool = True
    """A later turn's prompt holds the agent's own code from the turn before."""
    expert_model: ExpertConfig | None = None
    """The OpenAI-compatible server that `expert_edits` asks."""

    @field_validator("sandbox_slice", mode="before")
    @classmethod
    def _a_count(cls, value: Any) -> Any:
        if isinstance(value, str) and re.fullmatch(r"[-+]?[0-9]{1,9}", value):
            return int(value)
        if value is None or value == "all" or type(value) is int:
            return value
        raise ValueError(f"must be n (the first n tests), -n (the last n), or 0, null or all, not {value!r:.80}")

    @field_validator("expert_model", mode="before")
    @classmethod
    def _has_an_address(cls, value: Any) -> Any:
        if isinstance(value, str):
            raise ValueError("must name the server too, as in {base_url: http://127.0.0.1:8000/v1, model: NAME}")
        return value

    @model_validator(mode="after")
    def _has_an_expert(self) -> Self:
        if self.mode == "expert_edits" and self.expert_model is None:
            raise ValueError("mode expert_edits needs task.external.expert_model, with a base_url and a model")
        return self

    def visible(self, results: Results) -> Results:
        count = self.sandbox_slice if isinstance(self.sandbox_slice, int) else 0
        return results[:count] if count > 0 else results[count:]


def for_agent(config: ExternalConfig, problem: Problem, attempt: Attempt, agent: int, agents: int) -> str:
    """In the modes that need no expert."""
    results, is_main = config.visible(_results(problem, attempt)), agent == agents - 1
    passed = sum(failure is None for _, failure in results)
    if config.mode == "plain":
        return ""
    if config.mode == "passed":
        return "The program passed the checks." if results and passed == len(results) else "The program failed a check."
    functions = [_found(AUX, attempt.aux), _found(problem.entry_point, attempt.main)][-agents:]
    is_detailed = config.mode == "level_feedback"
    if is_detailed:
        lines = [*functions, _syntax(attempt), *_tests(results)]
    else:
        count = {0: "none", len(results): "all"}.get(passed, f"{passed} of {len(results)}")
        lines = [functions[agent], f"Syntax: {'error' if attempt.syntax_error else 'valid'}."]
        lines.append(f"Tests: {count} passed." if results else "Tests: not run.")
    if is_main and agents > 1:
        lines += _cooperation(attempt, is_detailed)
    return "\n".join(f"- {line}" for line in lines)


def for_teacher(problem: Problem, attempt: Attempt) -> str | None:
    """What went wrong, over all tests. None if nothing did."""
    if attempt.pass_rate == 1:
        return None
    if attempt.can_run:
        return "\n".join(_tests(_results(problem, attempt)))
    return f"{_found(problem.entry_point, attempt.main)}\n{_syntax(attempt) * bool(attempt.syntax_error)}".strip()


def _results(problem: Problem, attempt: Attempt) -> Results:
    return list(zip(problem.suite.tests, attempt.failures, strict=True)) if attempt.failures else []


def _found(name: str, function: Function | None) -> str:
    state = "not found" if function is None else "found" if function.returns else "found, but it returns nothing"
    return f"Function `{name}`: {state}."


def _syntax(attempt: Attempt) -> str:
    return f"Syntax: {_cut(attempt.syntax_error or 'valid')}."


def _tests(results: Results) -> list[str]:
    if not results:
        return ["Tests: not run."]
    failed = [f"Failed: {_cut(test)}\n  {_cut(failure)}" for test, failure in results if failure]
    more = [f"{len(failed) - MAX_FAILURES} more failed."] * (len(failed) > MAX_FAILURES)
    return [f"Tests: {len(results) - len(failed)} of {len(results)} passed.", *failed[:MAX_FAILURES], *more]


def _cooperation(attempt: Attempt, is_detailed: bool) -> list[str]:
    use = attempt.use
    if not use.calls:
        return ["Your function does not call `aux`."]
    reasons = f": {_cut('; '.join(list(dict.fromkeys(use.misuses))[:MAX_MISUSES]))}" * is_detailed
    lines = [f"Your function misuses `aux`{reasons}." if use.misuses else "Your function uses `aux`."]
    return lines + ["It only wraps `aux`: do a part of the work yourself."] * (is_detailed and use.is_wrapper)


def _cut(text: str) -> str:
    return text if len(text) <= MAX_LINE else f"{text[:MAX_LINE]}..."

"""Ask a stronger model for an edit to each agent's code. It sees the problem and the program, and no test."""

import json
import re
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from pydantic import NonNegativeFloat, PositiveInt

from oneloop.records.thinking import answer_of
from oneloop.tasks.code.attempt import Attempt
from oneloop.tasks.code.problems import Problem
from oneloop.tasks.llm_client import LlmClient, ServerConfig

KEY = "task.external.expert_model"
TRIES = 3
MAX_EDIT = 2000  # characters
ROLES = {
    "aux": 'Under "aux", give the edit for the author of the helper `aux`.',
    "main": 'Under "main", give the edit for the author of `{entry_point}`.',
}
REQUEST = """Review an attempt at this Python problem.

Problem:
{problem}

Attempt:
{program}

Propose the smallest edits that make the attempt correct.{teamwork} Answer with one JSON object and nothing else. \
Each value is a string: a short instruction, or replacement code. {roles}"""
TEAMWORK = " The entry point should call `aux` and build on its result."


class ExpertConfig(ServerConfig):
    max_tokens: PositiveInt = 2048
    """The limit of the expert's reply."""
    temperature: NonNegativeFloat | None = 0.3
    """Null sends none, for servers that refuse one."""


class Expert:
    def __init__(self, config: ExpertConfig, agents: int) -> None:
        self.config, self.client = config, LlmClient(config, KEY)
        self.roles = list(ROLES)[-agents:]

    def check(self) -> None:
        """One short request, so that a wrong address, key or model shows before any weights load."""
        self._ask("Reply with the word ready.")

    def edits(self, attempts: Sequence[tuple[Problem, Attempt]]) -> list[list[str]]:
        """For each attempt, an edit per agent. A server that fails stops the run."""
        with ThreadPoolExecutor(self.config.concurrency) as pool:
            return list(pool.map(lambda pair: self._edits(*pair), attempts))

    def _edits(self, problem: Problem, attempt: Attempt) -> list[str]:
        request = REQUEST.format(
            problem=problem.prompt,
            program=attempt.program if attempt.aux or attempt.main else "(no code)",
            teamwork=TEAMWORK * (len(self.roles) > 1),
            roles=" ".join(ROLES[role].format(entry_point=problem.entry_point) for role in self.roles),
        )
        for _ in range(TRIES):
            if edits := parse_edits(self._ask(request), self.roles):
                return edits
        # Not `ranks.print0`: only this rank knows.
        print(f"warning: {KEY} gave no JSON in {TRIES} tries, so {problem.name} gets no edit.", file=sys.stderr)
        return [""] * len(self.roles)

    def _ask(self, request: str) -> str:
        sampling = self.config.model_dump(include={"max_tokens", "temperature"}, exclude_none=True)
        return self.client.complete([{"role": "user", "content": request}], **sampling)


def parse_edits(reply: str, roles: Sequence[str]) -> list[str] | None:
    """From the first JSON object with a string for each role, whatever text stands around it."""
    reply = answer_of(reply)  # reasoning holds drafts
    decoder = json.JSONDecoder(strict=False)  # models put real line breaks into strings
    for start in re.finditer(r'\{\s*"', reply):
        try:
            value = decoder.raw_decode(reply, start.start())[0]
        except (ValueError, RecursionError):
            continue
        if all(isinstance(value.get(role), str) for role in roles):
            return [value[role].strip()[:MAX_EDIT].encode(errors="replace").decode() for role in roles]
    return None

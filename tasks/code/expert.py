"""Ask a stronger model, the expert, to suggest edits to the agents' code. The expert does not see the tests."""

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
MAX_EDIT_CHARACTERS = 2000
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
    """The expert's server and sampling settings."""

    max_tokens: PositiveInt = 2048
    """The maximum number of tokens in the expert's reply."""
    temperature: NonNegativeFloat | None = 0.3
    """The expert's sampling temperature. Set it to null for a server that refuses this field."""


class Expert:
    """A model on a server that reads a problem and an attempt at it, and suggests an edit for each agent."""

    def __init__(self, config: ExpertConfig, agents: int) -> None:
        """Create a client for the server of the model that suggests code edits.

        `agents` is the number of agents that write code: 1 for a main function alone, or 2 for a helper function too.
        """
        self.config = config
        self.client = LlmClient(config, KEY)
        self.roles = list(ROLES)[-agents:]  # A single agent has the role "main".

    def check(self) -> None:
        """Send a short test request to the server of the model that suggests code edits, and raise if it fails."""
        self._ask("Reply with the word ready.")

    def edits(self, attempts: Sequence[tuple[Problem, Attempt]]) -> list[list[str]]:
        """Ask the expert model, in parallel, how to fix each attempted program. Return one suggested edit per agent.

        The result is indexed by attempt, then by agent. If the expert's replies on an attempt cannot be parsed, a
        warning is printed and those edits are empty. If the server fails, this raises.
        """
        with ThreadPoolExecutor(self.config.concurrency) as pool:
            return list(pool.map(lambda pair: self._request_edits(*pair), attempts))

    def _request_edits(self, problem: Problem, attempt: Attempt) -> list[str]:
        """Show the expert model a problem and an attempted program, and return its suggested edit for each agent.

        It is asked up to `TRIES` times. If no reply can be parsed, this prints a warning and returns empty strings.
        """
        request = REQUEST.format(
            problem=problem.prompt,
            program=attempt.program if attempt.aux or attempt.main else "(no code)",
            teamwork=TEAMWORK if len(self.roles) > 1 else "",
            roles=" ".join(ROLES[role].format(entry_point=problem.entry_point) for role in self.roles),
        )
        for _ in range(TRIES):
            edits = parse_edits(self._ask(request), self.roles)
            if edits:
                return edits
        # Only this rank knows of the failure, so `ranks.print0` could lose the warning.
        print(f"warning: {KEY} gave no JSON in {TRIES} tries, so {problem.name} gets no edit.", file=sys.stderr)
        return [""] * len(self.roles)

    def _ask(self, request: str) -> str:
        """Send one user message to the expert, and return the reply's text."""
        sampling = self.config.model_dump(include={"max_tokens", "temperature"}, exclude_none=True)
        return self.client.complete([{"role": "user", "content": request}], **sampling)


def parse_edits(reply: str, roles: Sequence[str]) -> list[str] | None:
    """Find the first JSON object in a model's reply with a string under every key in `roles`, and return those strings.

    Each string is a suggested code edit, and is stripped and cut to `MAX_EDIT_CHARACTERS`. The model's reasoning and
    any text around the object are ignored. None means that the reply has no such object.
    """
    reply = answer_of(reply)  # The model's reasoning may hold drafts of the object.
    decoder = json.JSONDecoder(strict=False)  # Models put unescaped line breaks into strings.
    for start in re.finditer(r'\{\s*"', reply):
        try:
            value = decoder.raw_decode(reply, start.start())[0]
        except (ValueError, RecursionError):
            continue
        if all(isinstance(value.get(role), str) for role in roles):
            edits = [value[role].strip()[:MAX_EDIT_CHARACTERS] for role in roles]
            # JSON can spell a lone surrogate, which is not valid UTF-8. The round trip replaces it.
            return [edit.encode(errors="replace").decode() for edit in edits]
    return None

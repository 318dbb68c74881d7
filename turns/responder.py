"""The loop over turns, in which the model writes and something responds to it: a task, or tools."""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from oneloop.records import ExampleState, Sample

# The episodes that wait for the model, each with one pending sample (a prompt without a completion) per agent.
Ready = list[tuple[ExampleState, list[Sample]]]


class Responder(Protocol):
    """What reacts to each of the model's turns, and supplies the next prompt: `TaskTurns` or `ToolTurns`."""

    @property
    def is_busy(self) -> bool:
        """Whether any episode is still waiting for the response to a model's turn, such as for a tool's result."""

    def begin(self, episodes: Sequence[ExampleState]) -> Ready:
        """Start the episodes, and return those whose first prompt is ready, each with one prompt-only sample per agent.

        The others are returned by later calls of `respond`.
        """

    def respond(self, answered: Sequence[ExampleState], wait: bool) -> Ready:
        """React to the model's new turn in each `answered` episode, such as by scoring it or running its tool calls.

        Returns the episodes whose next prompt is ready, each with one prompt-only sample per agent. With `wait`, this
        blocks until at least one is ready or all have ended.
        """


def run_turns(
    episodes: Sequence[ExampleState], write: Callable[[Ready], Sequence[ExampleState]], responder: Responder
) -> None:
    """Alternate between the model and `responder`, which is a task or tools, until every multi-turn episode has ended.

    `write` hands prompts to the model, and returns the episodes whose turn is finished. Either side may return only
    some of the episodes that it was given, and the rest in a later call, so that neither waits for the other.
    """
    ready = responder.begin(episodes)
    being_written = 0
    while ready or being_written or responder.is_busy:
        answered = write(ready)
        being_written += len(ready) - len(answered)
        ready = responder.respond(answered, wait=not being_written)


def last_turn(episode: ExampleState) -> Sample:
    """Return the sample of the episode's latest turn. If that turn has several samples, this is the first."""
    return episode.groups[-1].samples[0]


def next_prompt_ids(turn: Sample, new_ids: Sequence[int], keep: int | None = None) -> np.ndarray:
    """Return this turn's prompt ids, then its completion ids (or the first `keep` of them), and then `new_ids`."""
    parts = (turn.stored.prompt_ids, turn.stored.completion_ids[:keep], new_ids)
    return np.concatenate([np.asarray(part, np.int32) for part in parts])

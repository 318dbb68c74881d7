"""What the loop in rollout.py needs from whatever answers the model, and a turn before it is written."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from oneloop.plan.phase_spec import PhaseSpec
from oneloop.records import Episode, Prompt, Sample

Ready = list[tuple[Episode, list[Sample]]]  # episodes, each with a sample per agent that has no completion yet


class Responder(Protocol):
    @property
    def is_busy(self) -> bool:
        """Whether an episode is waiting for it."""

    def begin(self, episodes: Sequence[Episode]) -> Ready: ...

    def respond(self, answered: Sequence[Episode], wait: bool) -> Ready:
        """Take the episodes that have a new turn. Returns any that can go on; with `wait` at least one, if any will."""


def pending_sample(
    spec: PhaseSpec, episode: Episode, prompt: Prompt, ids: Sequence[int] | np.ndarray, agent: int = 0
) -> Sample:
    options = spec.config.rollout
    turn = len(episode.groups) // options.agents
    sample = Sample(episode.example, prompt, ids, [], "", agent=agent, turn=turn)
    sample.weight, sample.open_tag = (options.turn_weights[turn:] or [1.0])[0], spec.chat.open_tag(ids)  # type: ignore[arg-type]
    sample.opening = spec.chat.opening(ids, sample.open_tag)  # type: ignore[arg-type]
    sample.example_id, sample.trainer_state = episode.example_id, episode.trainer_state
    sample.image_token_id = spec.chat.image_token_id
    return sample


def last_turn(episode: Episode) -> Sample:
    return episode.groups[-1].samples[0]


def appended(turn: Sample, more: Sequence[int], keep: int | None = None) -> np.ndarray:
    """The next prompt: this turn's prompt, its completion or the first `keep` ids of that, and more."""
    prompt, completion = turn.stored.pair
    return np.concatenate([np.asarray(part, np.int32) for part in (prompt, completion[:keep], more)])

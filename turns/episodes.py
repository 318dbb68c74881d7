"""Episodes without a handoff. One rank plays and scores each, and then all ranks get it as one sample."""

import copy
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from statistics import mean
from typing import Any

import numpy as np

from oneloop.data import scoring
from oneloop.engines.engine import Engine, Request, Stream
from oneloop.models.packed.packing import stretches
from oneloop.plan.phase_spec import PhaseSpec
from oneloop.records import Episode, Group, JointAction, Sample, Score, join_turns, samples_of
from oneloop.runtime import ranks
from oneloop.runtime.errors import UserError
from oneloop.runtime.logs.metrics import Stopwatch, means
from oneloop.runtime.ranks import derive_seed
from oneloop.turns.responder import Ready
from oneloop.turns.tool_results import about_threads
from oneloop.turns.tool_turns import Played

OF_AN_EPISODE = ("score", "ended", "messages", "tool_use")


def split(episodes: Sequence[Episode], size: int) -> list[Episode]:
    """One for each of a group's samples."""
    return [
        Episode(
            episode.example_id, episode.example, derive_seed(episode.seed, "episode", number), episode.trainer_state
        )
        for episode in episodes
        for number in range(size)
    ]


def own_batches(episodes: Sequence[Episode], engine: Engine) -> Iterator[list[Episode]]:
    """This rank's, as many at a time as its engine takes. Groups stay whole unless an engine would then have none."""
    groups = [list(run) for _, run in itertools.groupby(episodes, lambda episode: episode.example_id)]
    (copy, place), copies = divmod(ranks.rank(), engine.ranks_per_copy), ranks.world_size() // engine.ranks_per_copy
    own = ranks.shard(groups, copy, copies) if len(groups) >= copies else [list(ranks.shard(episodes, copy, copies))]
    batch: list[Episode] = []
    for group in own if place == 0 else ():
        if len(batch) + len(group) > engine.most_episodes and batch:
            yield batch
            batch = []
        batch += group
        while len(batch) > engine.most_episodes:
            yield batch[: engine.most_episodes]
            batch = batch[engine.most_episodes :]
    yield from [batch] * bool(batch)


class StreamWriter:
    """Has the student write turns. A call returns the episodes whose turn has finished: in lock step, all."""

    def __init__(self, spec: PhaseSpec, stream: Stream, clock: Stopwatch, batch: Sequence[Episode]) -> None:
        self.spec, self.stream, self.clock, self.batch = spec, stream, clock, batch
        self.keys, self.blanks = {episode: key for key, episode in enumerate(batch)}, dict[int, Sample]()

    def __call__(self, ready: Ready) -> list[Episode]:
        spec, requests = self.spec, {}
        for episode, (blank,) in ready:
            ids = np.asarray(blank.stored.prompt_ids, np.int32)
            limit = min(spec.config.rollout.max_new_tokens, spec.max_model_len - len(ids))
            requests[self.keys[episode]] = Request(ids.tolist(), derive_seed(episode.seed, blank.turn), limit)
            self.blanks[self.keys[episode]], blank.prompt_ids = blank, ids
        with self.clock("sample"):
            finished = self.stream(requests)
            while spec.in_lock_step and len(finished) < len(self.blanks):
                finished |= self.stream({})
        for key, (completion_ids, logprobs, truncated) in finished.items():
            turn, episode = self.blanks.pop(key), self.batch[key]
            turn.completion_ids, turn.logprobs, turn.truncated = completion_ids, logprobs, truncated
            turn.text = spec.chat.decode(completion_ids)
            episode.groups.append(Group(episode.example_id, episode.example, [turn]))
        return [self.batch[key] for key in sorted(finished)]


def with_turns_added_up(episode: Episode) -> Sample:
    """A task has scored each turn. An earlier turn without a grade adds nothing, and the last one needs its own."""
    whole = _whole(episode)
    if scores := [turn.score for turn in whole.turns if turn.score]:
        graded = [score for score in scores if score.graded]
        names = dict.fromkeys(name for score in scores for name in score.rewards)
        parts = {name: [value for s in scores if (value := s.rewards.get(name)) is not None] for name in names}
        whole.score = dataclasses.replace(
            scores[-1],
            reward=sum(score.reward for score in graded),
            rewards={name: sum(values) if values else None for name, values in parts.items()},
            metrics=means(score.metrics for score in scores) | scores[-1].metrics,
            feedback=next(filter(None, (score.feedback for score in reversed(scores))), None),
        )
    return whole


def scored_at_the_end(spec: PhaseSpec, played: dict[Episode, Played]) -> list[Sample]:
    """By the task's rewards, and the environment's own."""
    wholes = list(map(_whole, played))
    for whole, own in zip(wholes, played.values(), strict=True):
        whole.messages, whole.environment, whole.tool_use = own.messages, own.environment, own.use
    scores = [Score(0.0, graded=False) for _ in wholes]
    if spec.task.has_rewards:
        try:
            scores = scoring.checked_scores(spec.task, [JointAction(whole.example, [whole]) for whole in wholes])
        except UserError as error:
            raise UserError(f"{error}{about_threads(str(error), spec.config.rollout)}") from None
    for whole, score, own in zip(wholes, scores if spec.has_rewards else (), played.values(), strict=False):
        earned, is_whole = [r for r in own.rewards.values() if r is not None], not any((score.failures or {}).values())
        whole.score = dataclasses.replace(
            score,
            reward=score.reward + sum(earned),
            rewards=score.rewards | own.rewards,
            graded=(score.graded or (bool(earned) and is_whole)) and not own.is_broken,
        )
    for whole in wholes:
        whole.environment = None
    _note_equal_problems(wholes)
    return wholes


def exchange(episodes: Sequence[Episode], own: Sequence[Sample], most_tokens: int) -> None:
    """Leave each episode with its one sample, on every rank. Collective."""
    sent = ranks.unshard(list(map(_to_send, own)), ranks.pieces_for(len(episodes) * most_tokens))
    for episode, (turns, histories, attributes) in zip(episodes, sent, strict=True):
        for turn, ids in zip(turns, histories, strict=True):
            turn.example, turn.prompt_ids = episode.example, ids[: len(turn.stored.prompt_ids)]
        vars(whole := join_turns(turns)).update(attributes)
        episode.groups, episode.ended = [Group(episode.example_id, episode.example, [whole])], whole.ended
        episode.history = (JointAction(episode.example, [whole], score=whole.score),)


def merge(episodes: Sequence[Episode], parts: Sequence[Episode]) -> None:
    """The inverse of `split`."""
    for number, episode in enumerate(episodes):
        samples = [part.groups[0].samples[0] for part in ranks.shard(parts, number, len(episodes))]
        episode.groups = [group := Group(episode.example_id, episode.example, samples)]
        for sample in samples:  # at the others' mean, an ungraded one stands out to no objective
            if sample.score and not sample.graded:
                sample.score = dataclasses.replace(sample.score, reward=mean(group.rewards or [0.0]))


def _note_equal_problems(wholes: Sequence[Sample]) -> None:
    has_rows = any(whole.example.prompt or whole.example.info for whole in wholes)
    if wholes[1:] and not has_rows and all(whole.prompt == wholes[0].prompt for whole in wholes):
        ranks.print0_once(
            "note: `reset` gave all episodes the same prompt. Each episode has a new instance, so a counter or a "
            "generator that __init__ sets up starts over every time. If problems should differ, keep it outside."
        )


def _whole(episode: Episode) -> Sample:
    whole = join_turns(samples_of(episode.groups))
    whole.ended = episode.ended
    return whole


def _to_send(whole: Sample) -> tuple[list[Sample], list[Any], dict[str, Any]]:
    """A history travels once, and each prompt as its length. Examples and environments stay where they are."""
    turns: list[Any] = list(map(copy.copy, whole.turns))
    for turn in turns:
        turn.example, turn.prompt_ids = None, range(len(turn.stored.prompt_ids))
    histories = [run[-1][0] for run in stretches([turn.stored.pair for turn in whole.turns]) for _ in run]
    return turns, histories, {name: getattr(whole, name) for name in OF_AN_EPISODE}

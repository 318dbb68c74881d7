"""Have the task score joint actions, check what it returns, and credit each sample."""

import dataclasses
import inspect
import math
import numbers
from collections import defaultdict
from collections.abc import Callable, Sequence
from statistics import fmean, mean
from typing import Any, TypeVar

from oneloop.data import reports
from oneloop.data.task import Task
from oneloop.records import Group, JointAction, Sample, Score
from oneloop.runtime import ranks
from oneloop.runtime.errors import UserError
from oneloop.runtime.faults.time_limits import Limit, TimeLimit, call_within
from oneloop.runtime.logs.metrics import means
from oneloop.settings import plugins
from oneloop.settings.fields import FLOAT32
from oneloop.settings.schema import RolloutConfig, TaskConfig

T = TypeVar("T")
WHAT_A_REWARD_IS = f"A reward is a finite number (not NaN) of at most {FLOAT32:g} in size"  # or no gradient holds it


def score_actions(task: Task, tables: Sequence[Sequence[JointAction]], by_all_ranks: bool = True) -> None:
    """Each rank scores whole examples. A sample gets the mean of the joint actions that it is part of."""
    own = [action for table in (ranks.shard(tables) if by_all_ranks else tables) for action in table]
    scores = checked_scores(task, own) if own else []
    scores = ranks.unshard(scores) if by_all_ranks else scores
    actions = [action for table in tables for action in table]
    earned = defaultdict(list)
    for action, score in zip(actions, scores, strict=True):
        action.score = score
    for table in tables:
        # At the others' mean, an ungraded action stands out to no objective, a user's own included.
        neutral = mean([action.reward for action in table if action.graded] or [0.0])
        for action in table:
            assert action.score
            action.score = action.score if action.graded else dataclasses.replace(action.score, reward=neutral)
            for sample in action.samples:
                earned[id(sample)].append(action.score)
    for sample in {id(sample): sample for action in actions for sample in action.samples}.values():
        first, *others = parts = [score for score in earned[id(sample)] if score.graded] or earned[id(sample)][:1]
        sample.score = first
        if others:
            rewards, metrics = means(part.rewards for part in parts), means(part.metrics for part in parts)
            reward = fmean(part.reward for part in parts)
            sample.score = dataclasses.replace(first, reward=reward, rewards=dict(rewards), metrics=metrics)


def needs_resampling(group: Group) -> bool:
    """Its rewards are all equal. One that a failed call left ungraded stays, so that the failure is counted."""
    return len(set(group.rewards)) == 1 or not (group.rewards or reports.failures(group.samples))


def penalize_length(sample: Sample, rollout: RolloutConfig) -> None:
    """DAPO's soft penalty, which grows linearly over the last tokens below the completion limit."""
    if rollout.overlong_buffer and sample.score and sample.graded:
        excess = max(turn.length for turn in sample.turns or [sample]) - (
            rollout.max_new_tokens - rollout.overlong_buffer
        )
        penalty = rollout.overlong_penalty * min(0, -excess) / rollout.overlong_buffer
        rewards = sample.score.rewards | {"overlong": penalty}
        sample.score = dataclasses.replace(sample.score, reward=sample.reward + penalty, rewards=rewards)


def call_task(task: Task, method: str, call: Callable[[], T]) -> T:
    """Within `task.timeout_seconds`. A user's own task fails in a few lines, and a built-in one keeps its traceback."""
    config, limit = getattr(task, "config", None), Limit()
    if isinstance(config, TaskConfig) and (seconds := config.timeout_seconds):
        late = f"{config.name}.{method} did not finish within {seconds:g} s."
        limit = Limit(seconds, "task", f"{late} Raise task.timeout_seconds, or make it faster.")
    try:
        return call_within(limit, call)
    except TimeLimit:
        raise UserError(limit.message) from None
    except (Exception, SystemExit) as error:
        if isinstance(error, UserError) or type(task).__module__.startswith("oneloop."):
            raise
        file = inspect.getfile(type(task))
        raise UserError(f"{type(task).__name__}.{method} failed: {plugins.blame(error, file)}") from None


def checked_scores(task: Task, actions: Sequence[JointAction]) -> list[Score]:
    def as_score(value: Score | float | None) -> Score:
        return value if isinstance(value, Score) else Score(0.0, graded=False) if value is None else Score(float(value))

    scores = call_task(task, "score", lambda: list(map(as_score, task.score_joint(actions))))
    name = f"{type(task).__name__}.score"
    if len(scores) != len(actions):
        raise UserError(f"{name} returned {len(scores)} scores, not {len(actions)}.")
    for action, score in zip(actions, scores, strict=True):
        if flaw := _flaw_of(score):
            raise UserError(f"{name} returned {flaw} for the completions {action.texts!r:.200}.")
    return scores


def is_reward(value: Any) -> bool:
    try:
        return abs(value) <= FLOAT32 and math.isfinite(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):  # text, or an array of several numbers
        return False


def _flaw_of(score: Score) -> str | None:
    """What in a task's score the loop could not add up or log."""
    if not is_reward(score.reward):
        return f"{score.reward!r:.80}, which is no finite number of at most {FLOAT32:g} in size,"
    for field, is_valid, rule in (
        ("rewards", lambda value: value is None or is_reward(value), "a finite number or None"),
        ("metrics", lambda value: value is None or isinstance(value, numbers.Real) or is_reward(value), "a number"),
        ("failures", lambda value: isinstance(value, str | None), "text or None"),
    ):
        table = getattr(score, field) or {}
        if not isinstance(table, dict) or not all(isinstance(key, str) and is_valid(table[key]) for key in table):
            return f"the {field} {table!r:.120}, which must be a dict from a name to {rule},"
    return None

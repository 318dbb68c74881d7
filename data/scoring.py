"""Call a task for its prompts and its scores, check what it returns, and give each sample its score."""

import dataclasses
import inspect
import math
import numbers
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from statistics import fmean, mean
from typing import Any, TypeVar

from oneloop.data import reports
from oneloop.data.task import Task
from oneloop.records import WHOLE_REWARD, ExampleState, Group, JointAction, Prompt, Sample, Score
from oneloop.runtime import ranks
from oneloop.runtime.errors import UserError, describe_error, did_you_mean
from oneloop.runtime.faults.time_limits import Limit, TimeLimitExceeded, call_within
from oneloop.runtime.logs.metrics import mean_by_key
from oneloop.settings.fields import FLOAT32
from oneloop.settings.schema import RolloutConfig, TaskConfig

T = TypeVar("T")
# A larger reward would overflow a gradient in fp32.
WHAT_A_REWARD_IS = f"A reward is a finite number (not NaN) of at most {FLOAT32:g} in size"


def get_prompts(task: Task, states: Sequence[ExampleState], agents: int) -> list[list[Prompt]]:
    """Ask the task for the next turn's prompts, and return for each example a list with one prompt per agent."""
    if not states:
        return []
    examples_and_histories = [(state.example, state.history) for state in states]
    return call_task(task, "prompt", lambda: list(task.prompts(examples_and_histories, agents)))


def score_actions(task: Task, actions_by_example: Sequence[Sequence[JointAction]], by_all_ranks: bool = True) -> None:
    """Have the task score each action, which is one completion from each agent, and set `score` on it and its samples.

    An action that cannot be graded gets the mean reward of its example's graded actions. With `by_all_ranks`, each rank
    scores a share of the examples and all get the results, so all must call this.
    """
    local_groups = ranks.shard(actions_by_example) if by_all_ranks else actions_by_example
    local_actions = [action for actions in local_groups for action in actions]
    scores = checked_scores(task, local_actions) if local_actions else []
    if by_all_ranks:
        scores = ranks.unshard(scores)

    all_actions = [action for actions in actions_by_example for action in actions]
    for action, score in zip(all_actions, scores, strict=True):
        action.score = score
    for actions in actions_by_example:
        give_ungraded_the_mean_reward(actions)
    _pass_scores_to_samples(all_actions)


def give_ungraded_the_mean_reward(group: Sequence[JointAction] | Sequence[Sample]) -> None:
    """Set the reward of each ungraded member of a group to the mean of the graded ones, or to 0 if there is none.

    At the mean, it stands out to no objective, not even to a user's that does not look at `graded`.
    """
    graded_mean = mean([member.reward for member in group if member.graded] or [0.0])
    for member in group:
        if member.score and not member.graded:
            member.score = dataclasses.replace(member.score, reward=graded_mean)


def _pass_scores_to_samples(actions: Sequence[JointAction]) -> None:
    """Set each sample's `score` to that of its joint action, which is one completion from each agent, scored together.

    A sample that is in several joint actions gets the mean of those that were graded.
    """
    scores_by_sample = defaultdict(list)
    for action in actions:
        assert action.score
        for sample in action.samples:
            scores_by_sample[id(sample)].append(action.score)
    samples = {id(sample): sample for action in actions for sample in action.samples}
    for key, scores in scores_by_sample.items():
        graded = [score for score in scores if score.graded]
        samples[key].score = _mean_score(graded) if graded else scores[0]


def _mean_score(scores: Sequence[Score]) -> Score:
    """Return the first score, with its total reward, named rewards and metrics averaged over all the scores."""
    if len(scores) == 1:
        return scores[0]
    return dataclasses.replace(
        scores[0],
        reward=fmean(score.reward for score in scores),
        rewards=dict(mean_by_key(score.rewards for score in scores)),
        metrics=mean_by_key(score.metrics for score in scores),
    )


def add_scores(task_score: Score, other: Score) -> Score:
    """Return the sum of a task's score and that of an environment or an agent, with the parts of both.

    It is graded if the task's score is, or if `other` is and none of the task's reward functions has failed.
    """
    has_failed_reward = any((task_score.failures or {}).values())
    return dataclasses.replace(
        task_score,
        reward=task_score.reward + other.reward,
        rewards=task_score.rewards | other.rewards,
        weights=((task_score.weights or {}) | (other.weights or {})) or None,
        metrics=task_score.metrics | other.metrics,
        feedback="\n".join(filter(None, (task_score.feedback, other.feedback))) or None,
        extra=((task_score.extra or {}) | (other.extra or {})) or None,
        graded=task_score.graded or (other.graded and not has_failed_reward),
    )


def needs_resampling(group: Group) -> bool:
    """Whether dynamic sampling should replace the group, because its rewards are all equal or it has none.

    A group that is ungraded because a reward's call failed is kept, so that the failure is counted.
    """
    if group.rewards:
        return len(set(group.rewards)) == 1
    return not reports.failures(group.samples)


def add_overlong_penalty(sample: Sample, rollout: RolloutConfig) -> None:
    """Add DAPO's soft length penalty to a graded sample's reward in place, and record it as the reward `overlong`.

    The penalty grows linearly over the last `overlong_buffer` tokens below `max_new_tokens`. In a sample of several
    turns, the longest turn counts.
    """
    if not (sample.score and sample.graded):
        return
    longest_turn = max(turn.length for turn in sample.turns or [sample])
    excess = longest_turn - (rollout.max_new_tokens - rollout.overlong_buffer)
    penalty = rollout.overlong_penalty * min(0, -excess) / rollout.overlong_buffer
    rewards = sample.score.rewards | {"overlong": penalty}
    sample.score = dataclasses.replace(sample.score, reward=sample.reward + penalty, rewards=rewards)


def call_task(task: Task, method: str, call: Callable[[], T]) -> T:
    """Return `call()`, which calls the task's method named `method`. Raises `UserError` after `task.timeout_seconds`.

    An exception in a user's task becomes a short `UserError`. One in a built-in task keeps its traceback.
    """
    config = getattr(task, "config", None)  # A user's __init__ may not have set it.
    limit = Limit()
    if isinstance(config, TaskConfig) and config.timeout_seconds:
        message = (
            f"{config.name}.{method} did not finish within {config.timeout_seconds:g} s. "
            "Raise task.timeout_seconds, or make it faster."
        )
        limit = Limit(config.timeout_seconds, "task", message)
    try:
        return call_within(limit, call)
    except TimeLimitExceeded:
        raise UserError(limit.message) from None
    except (Exception, SystemExit) as error:
        if isinstance(error, UserError) or type(task).__module__.startswith("oneloop."):
            raise
        file = inspect.getfile(type(task))
        raise UserError(f"{type(task).__name__}.{method} failed: {describe_error(error, file)}") from None


def checked_scores(task: Task, actions: Sequence[JointAction]) -> list[Score]:
    """Have the task score each action (one completion from each agent) on this rank, and return a `Score` for each.

    Raises `UserError` if the task returns the wrong number of scores, or an invalid one such as NaN.
    """
    scores = call_task(task, "score", lambda: [_as_score(value) for value in task.score_joint(actions)])
    method = f"{type(task).__name__}.score"
    if len(scores) != len(actions):
        raise UserError(f"{method} returned {len(scores)} scores, not {len(actions)}.")
    for action, score in zip(actions, scores, strict=True):
        invalid_part = describe_invalid_part(score)
        if invalid_part:
            raise UserError(f"{method} returned {invalid_part} for the completions {action.texts!r:.200}.")
    return scores


def _as_score(value: Score | float | None) -> Score:
    """Turn a task's reward for one sample into a `Score`. None gives a score of 0 that is marked as not `graded`."""
    if isinstance(value, Score):
        return value
    return Score(0.0, graded=False) if value is None else Score(float(value))


def check_reward_name(key: str, name: str, reward_names: Collection[str]) -> None:
    """Raise `UserError` if the config key `key` names a reward that the task lacks.

    The name of the whole reward always passes, and so does any name if the task names no rewards.
    """
    if reward_names and name not in (*reward_names, WHOLE_REWARD):
        raise UserError(f"{key}: the task has no reward '{name}'. {did_you_mean(name, reward_names)}")


def is_reward(value: Any) -> bool:
    """Whether the value is one finite number that fits into fp32."""
    try:
        return abs(value) <= FLOAT32 and math.isfinite(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):  # It is text, or an array of several numbers.
        return False


def describe_invalid_part(score: Score) -> str | None:
    """Return a phrase for an error message about a score's first invalid field, such as a NaN reward, or else None."""
    if not is_reward(score.reward):
        return f"{score.reward!r:.80}, which is no finite number of at most {FLOAT32:g} in size,"
    rules: list[tuple[str, Callable[[Any], bool], str]] = [
        ("rewards", is_reward, "a finite number or None"),
        ("metrics", lambda value: isinstance(value, numbers.Real) or is_reward(value), "a number"),
        ("failures", lambda value: isinstance(value, str), "text or None"),
    ]
    for field, is_valid, expected in rules:
        table = getattr(score, field) or {}
        is_well_formed = isinstance(table, dict) and all(
            isinstance(name, str) and (value is None or is_valid(value)) for name, value in table.items()
        )
        if not is_well_formed:
            return f"the {field} {table!r:.120}, which must be a dict from a name to {expected},"
    return None

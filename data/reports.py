"""The metrics that describe a training step's samples, or an evaluation's: rewards, lengths, endings and tool use."""

from collections import Counter
from collections.abc import Callable, Sequence
from statistics import fmean, pstdev
from typing import get_args

from oneloop.data.task import Task
from oneloop.records import (
    WHOLE_REWARD,
    Ending,
    ExampleState,
    Group,
    Row,
    Sample,
    Score,
    groups_of,
    of_task,
    rows_of_task,
    samples_of,
)
from oneloop.runtime.logs.metrics import Metrics, mean_by_key, mean_or_nan, with_prefix

ENTROPY_SAMPLES = 256  # `rollout/entropy` is estimated from at most this many samples.
Measure = Callable[[Sequence[Group], Sequence[Row]], Metrics]


def step_metrics(groups: Sequence[Group], rows: Sequence[Row]) -> Metrics:
    """Return the metrics of a training step's samples: rewards, lengths, entropy, tool use and how episodes ended.

    `rows` are the samples with their loss weights, and supply the metrics of a distillation teacher's inputs.
    """
    samples = samples_of(groups)
    metrics = with_prefix("rollout", _lengths(samples) | _endings(samples)) | _tool_use(samples)
    metrics |= _agent_requests(samples)
    if "tools/seconds" in metrics:
        metrics["time/in_tools"] = metrics.pop("tools/seconds")
    metrics["tokens/sampled"] = sum(sample.length for sample in samples if sample.author != "reference")
    metrics |= _sampled_entropy(samples) | _staleness(rows) | _reward_statistics(groups) | _teacher_metrics(rows)
    scores = [sample.score for sample in samples if sample.score]
    return metrics | _named_rewards(scores) | with_prefix("task", mean_by_key(score.metrics for score in scores))


def metrics_by_task(groups: Sequence[Group], rows: Sequence[Row], measure: Measure) -> Metrics:
    """Return `measure(groups, rows)` for the samples of each task of a mix, under `tasks/NAME/`."""
    metrics = Metrics()
    for name in sorted({str(group.example.mix_part) for group in groups}):
        metrics |= with_prefix(f"tasks/{name}", measure(of_task(name, groups), rows_of_task(name, rows)))
    return metrics


def eval_metrics(task: Task, episodes: Sequence[ExampleState], turns: int, prefix: str = "eval") -> Metrics:
    """Return the metrics of one evaluation set under `prefix`: rewards, task metrics, lengths, endings and tool use.

    Rewards come from each episode's last turn. If there are several `turns` and each is a sample of its own, each turn
    also gets metrics, over the episodes that reached it.
    """
    last_actions = [episode.history[-1] for episode in episodes]
    last_scores = [action.score for action in last_actions if action.score]
    metrics = _mean_scores(last_scores) | _unmeasured(last_scores)
    metrics |= task.summarize([action.samples[-1] for action in last_actions])

    samples = samples_of(groups_of(episodes))
    if turns > 1 and not samples[0].turns:
        for turn in range(turns):
            actions = [episode.history[turn] for episode in episodes if turn < len(episode.history)]
            scores = [action.score for action in actions if action.score]
            metrics[f"turn_{turn}/reached"] = len(scores) / len(episodes)
            if scores:
                metrics |= with_prefix(f"turn_{turn}", _mean_scores(scores))
    tool_use = _tool_use(samples)
    tool_use.pop("tools/seconds", None)
    return with_prefix(prefix, _endings(samples) | tool_use | _agent_requests(samples) | metrics | _lengths(samples))


def failures(samples: Sequence[Sample]) -> dict[str, str]:
    """Return the error message of each reward whose call failed on any of these samples, by the reward's name."""
    tables = (sample.score.failures for sample in samples if sample.score and sample.score.failures)
    return {name: cause for table in tables for name, cause in table.items() if cause}


def _sampled_entropy(samples: Sequence[Sample]) -> Metrics:
    """Return the metric `rollout/entropy`: minus the mean log-probability of the sampled tokens, or {} without any.

    It is estimated from at most `ENTROPY_SAMPLES` evenly spaced samples.
    """
    answered = [sample for sample in samples if not sample.requests or sample.requests.answered]
    logprobs = [sample.stored.logprobs for sample in answered if sample.stored.logprobs]
    if not logprobs:
        return {}
    subset = logprobs[:: 1 + len(logprobs) // ENTROPY_SAMPLES]
    return {"rollout/entropy": -sum(map(sum, subset)) / sum(map(len, subset))}


def _staleness(rows: Sequence[Row]) -> Metrics:
    """Return `rollout/staleness`: by how many steps the weights that sampled the rows' tokens lag, on average."""
    stretches = [stretch for row in rows for stretch in row.tokens_by_lag]
    tokens = sum(count for _, count in stretches)
    return {"rollout/staleness": sum(lag * count for lag, count in stretches) / tokens} if tokens else {}


def _reward_statistics(groups: Sequence[Group]) -> Metrics:
    """Return the rewards' mean and standard deviation, and the share of groups whose rewards are all equal.

    If the groups are from several conversation turns, each turn gets a mean too. Ungraded samples do not count.
    """
    scored = [group for group in groups if group.samples[0].score]
    if not scored:
        return {}
    rewards = [reward for group in scored for reward in group.rewards]
    metrics = {
        "reward/mean": mean_or_nan(rewards),
        "reward/std": pstdev(rewards or [0.0]),
        "reward/equal_groups": fmean(len(set(group.rewards)) < 2 for group in scored),
    }
    turns = {group.samples[0].turn for group in scored}
    if len(turns) > 1:
        graded = [sample for sample in samples_of(groups) if sample.graded]
        for turn in turns:
            metrics[f"reward/turn_{turn}"] = mean_or_nan(sample.reward for sample in graded if sample.turn == turn)
    return metrics


def _teacher_metrics(rows: Sequence[Row]) -> Metrics:
    """Return two distillation metrics, or {} if the teacher read none of these training samples.

    They are the share of completion tokens that are aligned with the teacher's tokens, and the number of samples for
    which the extra text in the teacher's prompt was truncated.
    """
    samples = [row.sample for row in rows if row.teacher_input]
    if not samples:
        return {}
    aligned_tokens = sum(sample.for_teacher.ends[-1] for sample in samples if sample.for_teacher.ends)
    return {
        "distill/aligned_tokens": aligned_tokens / sum(sample.length for sample in samples),
        "distill/cut_contexts": sum(row.teacher_input.was_cut for row in rows if row.teacher_input),
    }


def _mean_scores(scores: Sequence[Score]) -> Metrics:
    """Return the means of the total reward (over graded samples), of each task metric and of each named reward.

    It also returns the shares of samples that were ungraded, or on which a reward failed or gave None.
    """
    task_metrics = dict(sorted(mean_by_key(score.metrics for score in scores).items()))
    reward = mean_or_nan(score.reward for score in scores if score.graded)
    return {"reward": reward} | task_metrics | _named_rewards(scores)


def _unmeasured(scores: Sequence[Score]) -> Metrics:
    """Return the metrics `unmeasured/NAME`: the share of samples on which each reward, or the total, gave no value.

    A sample does not count against a reward for which it has no usable reference answer.
    """
    counts = Counter[str]()
    for score in scores:
        missing = {name for name, value in score.rewards.items() if value is None} - set(score.no_reference)
        counts.update(missing - {WHOLE_REWARD})
        if not score.graded and (missing or not score.no_reference):
            counts[WHOLE_REWARD] += 1
    return with_prefix("unmeasured", {name: count / len(scores) for name, count in sorted(counts.items())})


def _named_rewards(scores: Sequence[Score]) -> Metrics:
    """Return each named reward's mean, the shares of samples where it failed or gave None, and the ungraded share."""
    metrics = with_prefix("rewards", mean_by_key(score.rewards for score in scores))
    ungraded_count = sum(not score.graded for score in scores)
    if ungraded_count:
        metrics["reward/ungraded"] = ungraded_count / len(scores)
    failed = mean_by_key({name: bool(cause) for name, cause in (score.failures or {}).items()} for score in scores)
    gave_none = mean_by_key({name: value is None for name, value in score.rewards.items()} for score in scores)
    metrics |= with_prefix("failed", failed)
    return metrics | with_prefix("ungraded", {name: share for name, share in gave_none.items() if share})


def _endings(samples: Sequence[Sample]) -> Metrics:
    """Return the share of multi-turn episodes that ended for each reason, and their mean number of turns.

    `outgrown` repeats the share that ran out of context length. Without episodes the result is empty.
    """
    episodes = [sample for sample in samples if sample.ended]
    if not episodes:
        return {}
    shares = {f"ended/{ending}": fmean(sample.ended == ending for sample in episodes) for ending in get_args(Ending)}
    turns = fmean(sample.requests.answered if sample.requests else len(sample.turns) for sample in episodes)
    return shares | {"turns": turns, "outgrown": shares["ended/context"]}


def _tool_use(samples: Sequence[Sample]) -> Metrics:
    """Return the `tools/` metrics: the means of tool calls, errors and seconds over the samples that had tools."""
    return with_prefix("tools", mean_by_key(sample.tool_use for sample in samples if sample.tool_use))


def _agent_requests(samples: Sequence[Sample]) -> Metrics:
    """Return the share of an outside agent's answered requests that continued a history, and refusals per episode."""
    counts = [sample.requests for sample in samples if sample.requests]
    if not counts:
        return {}
    metrics = {"agent/refused": fmean(count.refused for count in counts)}
    answered = sum(count.answered for count in counts)
    if answered:
        metrics["agent/continued"] = sum(count.continued for count in counts) / answered
    return metrics


def _lengths(samples: Sequence[Sample]) -> Metrics:
    """Return the completions' mean length in tokens, and the share of them that were truncated."""
    return {
        "length": fmean(sample.length for sample in samples),
        "truncated": fmean(sample.truncated for sample in samples),
    }

"""A batch's or an evaluation's metrics."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean, pstdev
from typing import get_args

from oneloop.data.task import Task
from oneloop.records import WHOLE_REWARD, Ending, Episode, Group, Row, Sample, Score, groups_of, samples_of
from oneloop.runtime.logs.metrics import Metrics, mean_or_nan, means, under

ENTROPY_SAMPLES = 256


def step_metrics(groups: Sequence[Group], rows: Sequence[Row]) -> Metrics:
    samples = samples_of(groups)
    metrics = under("rollout", _lengths(samples) | _endings(samples)) | _tool_use(samples)
    if "tools/seconds" in metrics:
        metrics["time/in_tools"] = metrics.pop("tools/seconds")
    metrics["tokens/sampled"] = sum(s.length for s in samples if s.author != "reference")
    if sampled := [logprobs for sample in samples if (logprobs := sample.stored.logprobs)]:
        some = sampled[:: 1 + len(sampled) // ENTROPY_SAMPLES]
        metrics["rollout/entropy"] = -sum(map(sum, some)) / sum(map(len, some))
    if scored := [group for group in groups if group.samples[0].score]:
        rewards = [reward for group in scored for reward in group.rewards]
        metrics["reward/mean"], metrics["reward/std"] = mean_or_nan(rewards), pstdev(rewards or [0.0])
        metrics["reward/equal_groups"] = fmean(len(set(group.rewards)) < 2 for group in scored)
        if len(turns := {group.samples[0].turn for group in scored}) > 1:
            for turn in turns:
                metrics[f"reward/turn_{turn}"] = mean_or_nan(s.reward for s in samples if s.graded and s.turn == turn)
    if taught := [(row.sample, row.teacher_input.was_cut) for row in rows if row.teacher_input]:
        aligned = sum(ends[-1] for sample, _ in taught if (ends := sample.for_teacher.ends))
        metrics["distill/aligned_tokens"] = aligned / sum(sample.length for sample, _ in taught)
        metrics["distill/cut_contexts"] = sum(was_cut for _, was_cut in taught)
    scores = [sample.score for sample in samples if sample.score]
    return metrics | _named_rewards(scores) | under("task", means(score.metrics for score in scores))


def eval_metrics(task: Task, episodes: Sequence[Episode], turns: int, prefix: str = "eval") -> Metrics:
    """Of each episode's last turn. Where there are several turns, also of each, over the episodes that reached it."""

    def of(scores: Sequence[Score]) -> Metrics:
        own = dict(sorted(means(score.metrics for score in scores).items()))
        return {"reward": mean_or_nan(score.reward for score in scores if score.graded)} | own | _named_rewards(scores)

    last = [episode.history[-1] for episode in episodes]
    last_scores = [action.score for action in last if action.score]
    metrics = of(last_scores) | _unmeasured(last_scores)
    metrics |= task.summarize([action.samples[-1] for action in last])
    samples = samples_of(groups_of(episodes))
    for turn in range(turns if turns > 1 and not samples[0].turns else 0):
        scores = [action.score for episode in episodes for action in episode.history[turn : turn + 1] if action.score]
        metrics |= under(f"turn_{turn}", {"reached": len(scores) / len(episodes)} | (of(scores) if scores else {}))
    tools = {name: value for name, value in _tool_use(samples).items() if name != "tools/seconds"}
    return under(prefix, _endings(samples) | tools | metrics | _lengths(samples))


def failures(samples: Sequence[Sample]) -> dict[str, str]:
    """A cause for each reward that failed and left samples ungraded."""
    tables = (sample.score.failures for sample in samples if sample.score and sample.score.failures)
    return {name: cause for table in tables for name, cause in table.items() if cause}


def _unmeasured(scores: Sequence[Score]) -> Metrics:
    """The share of samples that the whole reward, and each named one, should have graded and did not."""
    counts = Counter[str]()
    for score in scores:
        missing = {name for name, value in score.rewards.items() if value is None} - {*score.no_reference}
        counts.update(missing - {WHOLE_REWARD})
        if not score.graded and (missing or not score.no_reference):
            counts[WHOLE_REWARD] += 1
    return under("unmeasured", {name: count / len(scores) for name, count in sorted(counts.items())})


def _named_rewards(scores: Sequence[Score]) -> Metrics:
    ungraded = means({name: value is None for name, value in score.rewards.items()} for score in scores)
    named = under("rewards", means(score.rewards for score in scores))
    if left_out := sum(not score.graded for score in scores):
        named["reward/ungraded"] = left_out / len(scores)
    failed = means({name: bool(why) for name, why in (score.failures or {}).items()} for score in scores)
    return (
        named | under("failed", failed) | under("ungraded", {name: share for name, share in ungraded.items() if share})
    )


def _endings(samples: Sequence[Sample]) -> Metrics:
    if not (played := [sample for sample in samples if sample.ended]):
        return {}
    shares = {f"ended/{ending}": fmean(sample.ended == ending for sample in played) for ending in get_args(Ending)}
    return shares | {"turns": fmean(len(sample.turns) for sample in played), "outgrown": shares["ended/context"]}


def _tool_use(samples: Sequence[Sample]) -> Metrics:
    return under("tools", means(sample.tool_use for sample in samples if sample.tool_use))


def _lengths(samples: Sequence[Sample]) -> Metrics:
    return {
        "length": fmean(sample.length for sample in samples),
        "truncated": fmean(sample.truncated for sample in samples),
    }

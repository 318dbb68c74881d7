"""A step's groups as metrics, and as the lines of a file of samples."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean, pstdev
from typing import Any

from oneloop.data.chat import ChatFormat
from oneloop.records import Group, Row, Sample
from oneloop.runtime.logs import Metrics


def score_metrics(samples: Sequence[Sample]) -> tuple[Metrics, Metrics]:
    """The means of the named rewards, and of the task's own metrics."""
    rewards, own = defaultdict(list), defaultdict(list)
    for score in filter(None, (sample.score for sample in samples)):
        for name, value in score.rewards.items():
            rewards[f"ungraded/{name}"].append(float(value is None))
            if value is not None:
                rewards[f"rewards/{name}"].append(value)
        for name, value in score.metrics.items():
            own[name].append(value)
    named = {name: fmean(values) for name, values in rewards.items() if name.startswith("rewards/") or any(values)}
    return named, {name: fmean(own[name]) for name in sorted(own)}


def length_metrics(samples: Sequence[Sample]) -> Metrics:
    return {
        "length": fmean(len(sample.completion_ids) for sample in samples),
        "truncated": fmean(sample.truncated for sample in samples),
    }


def rollout_metrics(groups: Sequence[Group]) -> Metrics:
    samples = [sample for group in groups for sample in group.samples]
    metrics = under("rollout", length_metrics(samples))
    if scored := [[s.reward for s in group.samples] for group in groups if group.samples and group.samples[0].score]:
        rewards = [reward for group in scored for reward in group]
        metrics["reward/mean"], metrics["reward/std"] = fmean(rewards), pstdev(rewards)
        metrics["reward/equal_groups"] = fmean(min(group) == max(group) for group in scored)
    named, own = score_metrics(samples)
    return metrics | named | under("task", own)


def under(prefix: str, metrics: Metrics) -> Metrics:
    return {f"{prefix}/{name}": value for name, value in metrics.items()}


def sample_records(groups: Sequence[Group], rows: Sequence[Row], chat: ChatFormat) -> list[dict[str, Any]]:
    row_of = {id(row.sample): row for row in rows}
    records = []
    for group in groups:
        for sample in group.samples:
            row, score = row_of.get(id(sample), Row(sample)), sample.score
            record = {
                "example_id": group.example_id,
                "prompt": chat.tokenizer.decode(sample.prompt_ids),
                "completion": sample.text,
                "reward": score.reward if score else None,
                "rewards": score.rewards if score else {},
                "advantage": row.advantage,
                "truncated": sample.truncated,
                "author": sample.author,
                "info": group.example.info,
                "prompt_ids": sample.prompt_ids,
                "completion_ids": sample.completion_ids,
                "logprobs": sample.logprobs,
            }
            records.append(record)
    return records

"""What is shown of a run: its headline, a step's or an evaluation's metrics, and the lines of a file of samples."""

from collections.abc import Collection, Sequence
from statistics import fmean, pstdev
from typing import Any

from oneloop.engines.engine import Engine
from oneloop.loop.engines import engine_kind, plan_memory
from oneloop.loop.job import Job
from oneloop.loop.memory import Hardware
from oneloop.loop.prepare import check_ranks
from oneloop.loop.scoring import means
from oneloop.models import linear
from oneloop.models.loading import shard_group_size
from oneloop.models.model_spec import ModelSpec
from oneloop.models.network import Network
from oneloop.records import Group, Row, Sample, Score
from oneloop.rollout import Episode
from oneloop.runtime import ranks
from oneloop.runtime.logs import Metrics
from oneloop.settings import yaml_text
from oneloop.settings.load import Run


def headline(job: Job, network: Network, engine: Engine, other_model: Network | None = None) -> str:
    config, teaching, why = job.config, job.teaching, engine_kind(job.config)[1]
    weights = f"LoRA rank {network.spec.lora.r}" if network.spec.lora else "full weights"
    parts = [
        f"model {network.spec.name} ({weights}, {str(network.dtype).removeprefix('torch.')})",
        f"engine {engine.name}{f' ({why})' if why else ''}" if job.samples else "engine none (no sampling)",
        f"attention {_attention(network)}",
        f"{ranks.world_size()} rank{'s' * (ranks.world_size() > 1)} on {network.device.type}",
    ]
    if network.device.type == "cpu" and not linear.HAS_BOTH:
        parts[-1] += " (no oneDNN matmuls: this torch lacks MKL or oneDNN)"
    if (shards := shard_group_size(config.train)) < ranks.world_size():
        parts[-1] += f", sharded in groups of {shards}"
    if config.rollout.agents > 1:
        parts.append(f"{config.rollout.agents} agents ({config.rollout.sharing or 'own weights'})")
    if teaching.kind:
        details = [f"context {job.objective.context_kind}"]
        details += [f"attention {_attention(other_model)}"] if other_model else []
        details += ["aligned by bytes"] * bool(teaching.aligner)
        details += ["writes with the torch engine"] * ("teacher" in job.objective.authors)
        parts.append(f"teacher {teaching.source.name if other_model else teaching.kind} ({'; '.join(details)})")
    return f"{config.phase or 'oneloop'}: {' | '.join(parts)}"


def dry_run(
    run: Run, source: ModelSpec, jobs: Sequence[Job], left: Collection[str | None], hardware: Hardware | None
) -> str:
    """The resolved config, and then comments, so that the whole is a config too."""
    lines = []
    for job in jobs:
        if hardware:
            check_ranks(job.config, hardware.ranks, "--gpus")
        counts = f"{len(job.train_examples)} training and {len(job.eval_examples)} held-out examples"
        state = "" if job.config.phase in left else " (finished)"
        lines += ["", f"{job.config.phase or 'run'}: {job.steps} steps, {counts}{state}"]
        lines += plan_memory(job, source, hardware).describe()
    return yaml_text.dump(run.resolved()) + "\n".join(f"# {line}" if line else "" for line in lines)


def _attention(network: Network) -> str:
    layout = "" if network.attn_backend == "padded" else ", shared prompts" if network.share_prefix else ", packed"
    return network.attn_backend + layout + (f" ({network.attn_note})" if network.attn_note else "")


def step_metrics(groups: Sequence[Group], rows: Sequence[Row]) -> Metrics:
    samples = [sample for group in groups for sample in group.samples]
    metrics = under("rollout", _lengths(samples))
    metrics["tokens/sampled"] = sum(len(s.completion_ids) for s in samples if s.author != "reference")
    if scored := [group.samples for group in groups if group.samples[0].score]:
        rewards = [sample.reward for group in scored for sample in group]
        metrics["reward/mean"], metrics["reward/std"] = fmean(rewards), pstdev(rewards)
        metrics["reward/equal_groups"] = fmean(len({sample.reward for sample in group}) == 1 for group in scored)
        if len(turns := {group[0].turn for group in scored}) > 1:
            for turn in turns:
                metrics[f"reward/turn_{turn}"] = fmean(s.reward for group in scored for s in group if s.turn == turn)
    if taught := [(row.lesson, len(row.sample.completion_ids)) for row in rows if row.lesson]:
        aligned = sum(lesson.ends[-1][0] for lesson, _ in taught if lesson.ends)
        metrics["distill/aligned_tokens"] = aligned / sum(length for _, length in taught)
        metrics["distill/cut_contexts"] = sum(lesson.was_cut for lesson, _ in taught)
    scores = [sample.score for sample in samples if sample.score]
    return metrics | _named_rewards(scores) | under("task", means(score.metrics for score in scores))


def eval_metrics(job: Job, episodes: Sequence[Episode]) -> Metrics:
    """Of each episode's last turn. Where there are several turns, also of each, over the episodes that reached it."""

    def of(scores: Sequence[Score]) -> Metrics:
        own = dict(sorted(means(score.metrics for score in scores).items()))
        return {"reward": fmean(score.reward for score in scores)} | own | _named_rewards(scores)

    last = [episode.history[-1] for episode in episodes]
    metrics = of([action.score for action in last if action.score])
    metrics |= job.task.summarize([action.samples[-1] for action in last])
    for turn in range(job.config.rollout.turns if job.config.rollout.turns > 1 else 0):
        scores = [action.score for episode in episodes for action in episode.history[turn : turn + 1] if action.score]
        metrics |= under(f"turn_{turn}", {"reached": len(scores) / len(episodes)} | (of(scores) if scores else {}))
    samples = [sample for episode in episodes for group in episode.groups for sample in group.samples]
    return under("eval", metrics | _lengths(samples))


def under(prefix: str, metrics: Metrics) -> Metrics:
    return {f"{prefix}/{name}": value for name, value in metrics.items()}


def _named_rewards(scores: Sequence[Score]) -> Metrics:
    ungraded = means({name: value is None for name, value in score.rewards.items()} for score in scores)
    named = under("rewards", means(score.rewards for score in scores))
    return named | under("ungraded", {name: share for name, share in ungraded.items() if share})


def _lengths(samples: Sequence[Sample]) -> Metrics:
    return {
        "length": fmean(len(sample.completion_ids) for sample in samples),
        "truncated": fmean(sample.truncated for sample in samples),
    }


def sample_records(groups: Sequence[Group], rows: Sequence[Row], job: Job) -> list[dict[str, Any]]:
    row_of = {id(row.sample): row for row in rows}
    is_team = job.config.rollout.agents * job.config.rollout.turns > 1
    records = []
    for group, sample in ((owner, member) for owner in groups for member in owner.samples):
        row, score = row_of.get(id(sample), Row(sample)), sample.score
        where_they_apply = {
            "agent": sample.agent if is_team else None,
            "turn": sample.turn if is_team else None,
            "route": row.route,
            "feedback": score and score.feedback,
            "teacher_prompt_ids": row.lesson and row.lesson.prompt_ids,
            "teacher_completion_ids": row.lesson.completion_ids if row.lesson and job.teaching.aligner else None,
        }
        record = {
            "example_id": group.example_id,
            "prompt": job.chat.tokenizer.decode(sample.prompt_ids),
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
        records.append(record | {key: value for key, value in where_they_apply.items() if value is not None})
    return records

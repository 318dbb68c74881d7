"""Score a model on a task's held-out examples."""

from oneloop import report
from oneloop.prepare import Job
from oneloop.records import Group
from oneloop.runtime.logs import Metrics


def eval_metrics(job: Job, groups: list[Group]) -> Metrics:
    samples = [sample for group in groups for sample in group.samples]
    named, own = report.score_metrics(samples)
    mean = sum(sample.reward for sample in samples) / len(samples)
    return report.under(
        "eval", {"reward": mean} | own | job.task.summarize(samples) | named | report.length_metrics(samples)
    )

"""Decide whether a held-out score is valid. `best/`, gates, sweeps and evaluate.py all use this one definition.

A score is valid if it is a finite number, and was measured on all of its held-out samples. A sample is unmeasured if
its reward failed, was late or was None. Rows whose reference a built-in reward cannot read do not count, since they are
left out whatever the model writes.

This module reads only an evaluation's metrics, and imports no torch, so that a sweep's `status` can use it.
"""

import math
from collections.abc import Mapping

EvalMetrics = Mapping[str, float | None]  # an evaluation's metrics, or a line of metrics.jsonl
ABOUT_UNMEASURED = (
    "The other samples' rewards failed, were late or were None. Mend the reward, take those rows out of the held-out "
    "set, or accept such scores with eval.max_unmeasured_share."
)


def valid_score(metrics: EvalMetrics, name: str, max_unmeasured_share: float) -> float | None:
    """Return the held-out metric `name`, or None if it is missing, is not finite, or leaves out too many samples.

    `max_unmeasured_share` is the largest allowed fraction of samples whose reward failed, timed out or was None.
    """
    if why_invalid(metrics, name, max_unmeasured_share):
        return None
    return metrics[name]


def why_invalid(metrics: EvalMetrics, name: str, max_unmeasured_share: float) -> str | None:
    """Return a phrase that says why the held-out metric `name` is not a valid score, or None if it is valid.

    A score is invalid if it is missing or not finite, or if the fraction of samples whose reward failed, timed out or
    was None exceeds `max_unmeasured_share`.
    """
    share = unmeasured_share(metrics, name)
    if share > max_unmeasured_share:
        covered_per_mille = math.floor(round(1000 * (1 - share), 6))
        return f"{name} covers only {covered_per_mille / 10:g}% of the held-out samples"
    value = metrics.get(name)
    if value is None or not math.isfinite(value):
        return f"{name} is no finite number"
    return None


def unmeasured_share(metrics: EvalMetrics, name: str) -> float:
    """Return the fraction of held-out samples left out of the metric `name`, as a reward failed, timed out or was None.

    The result is the largest relevant fraction that `metrics` logs for the held-out set of `name`, or 0 for a loss.
    Samples with no total reward count against every other metric of the set. Samples that lack only one reward
    function's value count only against that function's own metric.
    """
    shares = [0.0]
    for key, share in metrics.items():
        for kind in ("unmeasured", "failed"):
            eval_set, separator, reward = key.partition(f"/{kind}/")
            if not separator or not share:
                continue
            if not name.startswith(f"{eval_set}/") or name == f"{eval_set}/loss":
                continue
            if kind == "unmeasured":
                misses_whole_samples = reward == "reward"
            else:  # A failed reward without a weight leaves its samples graded.
                ungraded_share = metrics.get(f"{eval_set}/reward/ungraded") or 0
                misses_whole_samples = ungraded_share >= share
            if misses_whole_samples or name == f"{eval_set}/rewards/{reward}":
                shares.append(share)
    return max(shares)

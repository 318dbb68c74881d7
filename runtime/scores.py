"""The one definition of a valid score. `best/`, gates, sweeps and evaluate.py decide by no other.

A score is valid if it is a finite number, and was measured on all of its held-out samples. A sample is unmeasured if
its reward failed, was late or was None. Rows whose reference a built-in reward cannot read do not count, since they are
left out whatever the model writes.

This reads an evaluation's metrics alone, and imports no torch, so that a sweep's `status` can use it.
"""

import math
from collections.abc import Mapping

Line = Mapping[str, float | None]  # an evaluation's metrics, or a line of metrics.jsonl
ABOUT_UNMEASURED = (
    "The other samples' rewards failed, were late or were None. Mend the reward, take those rows out of the held-out "
    "set, or accept such scores with eval.max_unmeasured_share."
)


def valid_score(metrics: Line, name: str, max_unmeasured_share: float) -> float | None:
    """The metric's value, or None if it may decide nothing."""
    return None if why_invalid(metrics, name, max_unmeasured_share) else metrics[name]


def why_invalid(metrics: Line, name: str, max_unmeasured_share: float) -> str | None:
    share = unmeasured_share(metrics, name)
    if share > max_unmeasured_share:
        return f"{name} covers only {math.floor(round(1000 * (1 - share), 6)) / 10:g}% of the held-out samples"
    value = metrics.get(name)
    if value is None or not math.isfinite(value):
        return f"{name} is no finite number"
    return None


def unmeasured_share(metrics: Line, name: str) -> float:
    """The share of its held-out set's samples that a metric misses."""
    shares = [0.0]
    for key, share in metrics.items():
        for kind in ("unmeasured", "failed"):
            prefix, is_kind, reward = key.partition(f"/{kind}/")
            if not (is_kind and share and name.startswith(f"{prefix}/")) or name == f"{prefix}/loss":
                continue
            if kind == "unmeasured":
                misses_whole_samples = reward == "reward"
            else:  # A failed reward without a weight leaves its samples graded.
                misses_whole_samples = (metrics.get(f"{prefix}/reward/ungraded") or 0) >= share
            if misses_whole_samples or name == f"{prefix}/rewards/{reward}":
                shares.append(share)
    return max(shares)

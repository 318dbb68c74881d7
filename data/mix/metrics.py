"""The means over a mix's tasks in an evaluation, which are logged as `eval/mean/...`."""

from collections.abc import Sequence

from oneloop.data.eval_sets import eval_prefix
from oneloop.data.mix.config import MEAN
from oneloop.records import WHOLE_REWARD
from oneloop.runtime.logs.metrics import Metrics, mean_or_nan, with_prefix, without_prefix
from oneloop.runtime.scores import unmeasured_share

ABOUT_MISSING_REWARDS = ("unmeasured/", "failed/", "ungraded/", "reward/ungraded")


def means_over_tasks(metrics: Metrics, set_names: Sequence[str]) -> Metrics:
    """Return the mean of each metric that all of these held-out sets report, in which each set counts the same.

    A mean is only as valid as its worst part. So `eval/mean/unmeasured/NAME` is the largest share of samples that any
    of the sets left out of that reward.
    """
    prefixes = [eval_prefix(name) for name in set_names]
    by_set = [without_prefix(prefix, metrics) for prefix in prefixes]
    means = Metrics()
    for name in by_set[0]:
        if name.startswith(ABOUT_MISSING_REWARDS) or not all(name in of_set for of_set in by_set):
            continue
        means[name] = mean_or_nan(of_set[name] for of_set in by_set)
        if name == WHOLE_REWARD or name.startswith("rewards/"):
            share = max(unmeasured_share(metrics, f"{prefix}/{name}") for prefix in prefixes)
            if share:
                means[f"unmeasured/{name.removeprefix('rewards/')}"] = share
    return with_prefix(eval_prefix(MEAN), means)

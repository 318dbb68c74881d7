"""Warn when the metrics show that training is going wrong, as a colleague who watched the curves would."""

import re
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any

from oneloop.runtime import ranks
from oneloop.runtime.errors import UserError

# Each of these is the number of recent steps that one check looks at.
FAILURE_STEPS = 20
EQUAL_REWARD_STEPS = 10
TRUNCATED_STEPS = 5
ENTROPY_STEPS = 5

MAX_TRUNCATED_SHARE = 0.5
# Entropy has collapsed if it is below both LOW_ENTROPY and LOW_SHARE_OF_START of what it was at the start, or if it is
# below NEAR_ZERO_ENTROPY, whatever it started at. Entropies are in nats per token.
LOW_ENTROPY = 0.05
LOW_SHARE_OF_START = 0.1
NEAR_ZERO_ENTROPY = 0.002

WHY_REWARDS_ARE_NONE = (
    "Most often the references are missing or unreadable (task.columns.completion), or no function of task.rewards "
    "applies to these rows. --dry-run tries the rewards on the references."
)


class Health:
    """Watches one phase's metrics, and prints each kind of warning once. After a restart it warns again.

    `history` holds the lines of metrics.jsonl that the phase logged before this start. `max_failed_shares` has the
    `max_failed_share` of each reward, by the reward's name.
    """

    def __init__(
        self,
        history: Iterable[Mapping[str, Any]],
        max_new_tokens: int,
        max_failed_shares: Mapping[str, float],
        agents_max_failed_share: float | None = None,
    ) -> None:
        """Set up the checks that warn when a training phase's metrics look wrong.

        `history` has the metrics lines from before a resume, from which the starting entropy is taken.
        `max_failed_shares` has, for each reward function, the fraction of samples on which it may fail.
        `agents_max_failed_share` is the same for `task.agent`, if the task has one.
        """
        self.max_new_tokens = max_new_tokens
        self.max_failed_shares = max_failed_shares
        self.agents_max_failed_share = agents_max_failed_share
        self.kinds_warned_of: set[str] = set()
        self.recent_metrics = deque[Mapping[str, float]](maxlen=FAILURE_STEPS)
        logged_entropies = [line["rollout/entropy"] for line in history if line.get("rollout/entropy")]
        self.first_entropies = logged_entropies[:ENTROPY_STEPS]
        self.steps_with_equal_rewards = 0  # in a row, up to the latest step

    def watch(self, step: int, metrics: Mapping[str, float], needs_differences: bool, has_sampled: bool) -> None:
        """Record a step's metrics, and warn of missing or equal rewards, truncated samples or collapsed entropy.

        Each kind of warning is printed only once. `needs_differences` says that the step could learn only from
        differences between a group's rewards, as in plain GRPO. `has_sampled` says that a model wrote some of the
        step's completions.
        """
        self.recent_metrics.append(metrics)
        if are_all_rewards_none(metrics):
            self._warn_once(
                "none",
                f"step {step}: every reward is None for a whole batch, so it teaches nothing. {WHY_REWARDS_ARE_NONE}",
            )
        self._warn_if_rewards_stay_equal(step, metrics, needs_differences)
        if has_sampled:
            self._warn_if_samples_are_truncated(step)
        self._warn_if_entropy_has_collapsed(step, metrics)

    def check_failures(self, causes: Mapping[str, str]) -> None:
        """Warn, once for each, of the reward functions that failed in the latest step, or raise if one fails too often.

        `causes` has each such function's error message, by its name. `UserError` is raised if a function has failed on
        more than its `max_failed_share` of the last 20 steps' samples. A resume starts that count afresh.
        """
        for name, cause in causes.items():
            failed_share = sum(line.get(f"failed/{name}", 0) for line in self.recent_metrics) / FAILURE_STEPS
            # A task's own scores may name failures too, and those have no `max_failed_share`.
            max_failed_share = self.max_failed_shares.get(name, 1)
            key = f"task.rewards.{name}"
            outcome = "That call's samples are ungraded."
            if name == "agent" and self.agents_max_failed_share is not None:
                max_failed_share = self.agents_max_failed_share
                key = "task.agent"
                outcome = "That episode is ungraded. If the model can cause this, set task.agent.failure_reward."
            if failed_share > max_failed_share:
                raise UserError(
                    f"{cause}\nIt has failed on {failed_share:.0%} of {FAILURE_STEPS} steps' samples, and "
                    f"{key}.max_failed_share is {max_failed_share:g}."
                )
            self._warn_once(f"failed/{name}", f"{cause}\n{outcome} failed/{name} counts all such.")

    def _warn_if_rewards_stay_equal(self, step: int, metrics: Mapping[str, float], needs_differences: bool) -> None:
        """Count the consecutive steps in which all samples of each prompt got equal rewards, and warn once at 10.

        The count is reset by a step that graded no sample, or that can learn without differences between rewards
        (`needs_differences` is false).
        """
        if needs_differences and metrics.get("reward/equal_groups") == 1 and metrics.get("reward/ungraded") != 1:
            self.steps_with_equal_rewards += 1
        else:
            self.steps_with_equal_rewards = 0
        if self.steps_with_equal_rewards == EQUAL_REWARD_STEPS:
            self._warn_once(
                "equal",
                f"step {step}: no group has had differing rewards for {EQUAL_REWARD_STEPS} steps "
                f"(reward/equal_groups), so nothing is learned. The mean is {metrics['reward/mean']:.3g}. If that is "
                "failure, the task is too hard or task.rewards cannot read the answers: look at rollouts/, start with "
                "SFT, or raise rollout.group_size or rollout.temperature. If it is success, the examples are too easy.",
            )

    def _warn_if_samples_are_truncated(self, step: int) -> None:
        """Warn, once, if over half of the last 5 steps' completions were cut off at the token limit."""
        share = self._recent_mean("rollout/truncated", TRUNCATED_STEPS)
        if share is not None and share > MAX_TRUNCATED_SHARE:
            self._warn_once(
                "truncated",
                f"step {step}: {share:.0%} of the last {TRUNCATED_STEPS} steps' samples were cut off at "
                f"{self.max_new_tokens} tokens (rollout/truncated). Raise rollout.max_new_tokens. If they run on "
                "past the answer, the model does not know where to end its turn: set task.stop, or start with SFT.",
            )

    def _warn_if_entropy_has_collapsed(self, step: int, metrics: Mapping[str, float]) -> None:
        """Warn, once, if the last 5 steps' mean entropy is near 0, or is both low and under a tenth of its start value.

        The start value is the mean of the first 5 steps' entropies, which this method also records.
        """
        if "rollout/entropy" in metrics and len(self.first_entropies) < ENTROPY_STEPS:
            self.first_entropies.append(metrics["rollout/entropy"])
        entropy = self._recent_mean("rollout/entropy", ENTROPY_STEPS)
        if entropy is None:
            return
        start_entropy = fmean(self.first_entropies)
        threshold = max(NEAR_ZERO_ENTROPY, min(LOW_ENTROPY, LOW_SHARE_OF_START * start_entropy))
        if entropy < threshold:
            self._warn_once(
                "entropy",
                f"step {step}: entropy has collapsed to {entropy:.2g} nats a token, from {start_entropy:.2g} at the "
                "start (rollout/entropy). Samples hardly differ, so little more can be learned. Unless the task is "
                "solved, lower train.lr, or raise rollout.temperature or objective.kl_beta.",
            )

    def _recent_mean(self, name: str, steps: int) -> float | None:
        """Return the mean of the metric's last `steps` values, or None while it has fewer values than that."""
        values = [line[name] for line in self.recent_metrics if name in line][-steps:]
        return fmean(values) if len(values) == steps else None

    def _warn_once(self, kind: str, text: str) -> None:
        """Print `text` as a warning on rank 0, unless a warning of this `kind` has been printed before."""
        if kind not in self.kinds_warned_of:
            self.kinds_warned_of.add(kind)
            ranks.print0(f"warning: {text}")


def warn_if_gradient_was_zero(history: Sequence[Mapping[str, Any]]) -> None:
    """Warn if `grad_norm` is 0 in every logged step of `history`. A phase may be too short for any other warning."""
    norms = [line["grad_norm"] for line in history if "grad_norm" in line]
    if norms and all(norm == 0 for norm in norms):
        ranks.print0(f"warning: the gradient was 0 in all {len(norms)} steps, so the model has learned nothing.")


def why_no_update_succeeded(history: Iterable[Mapping[str, Any]]) -> str | None:
    """Return an error message if a trained model skipped every optimizer step for a non-finite gradient, or else None.

    `history` holds all lines of a finished training phase's metrics.jsonl. In a multi-agent run, each model is checked.
    """
    training_lines = [line for line in history if "skipped" in line]
    all_names = {name for line in training_lines for name in line}
    skip_metrics = sorted(name for name in all_names if re.fullmatch(r"(agent_\d+/)?skipped", name))
    for name in skip_metrics:
        if all(line.get(name) == 1 for line in training_lines):
            return (
                f"The gradient was not finite in all {len(training_lines)} steps ({name}), so the weights are still "
                "the start weights, and final/ is not written. Look at train.precision, the size of the rewards and "
                "the model's files, and start again in another output_dir."
            )
    return None


def warn_if_held_out_is_ungraded(metrics: Mapping[str, float], prefix: str) -> None:
    """Warn, once, if every reward was None on the held-out set whose metrics start with `prefix/`."""
    if are_all_rewards_none(metrics, f"{prefix}/"):
        ranks.print0_once(
            f"warning: every reward is None on held-out data, so {prefix}/reward is no number and can choose no "
            f"best/. {WHY_REWARDS_ARE_NONE}"
        )


def are_all_rewards_none(metrics: Mapping[str, float], prefix: str = "") -> bool:
    """Whether no sample was graded although no reward failed, which means that every reward returned None.

    `prefix` selects a held-out set's metrics, and ends with a slash.
    """
    has_failed = any(share for name, share in metrics.items() if name.startswith(f"{prefix}failed/"))
    return metrics.get(f"{prefix}reward/ungraded") == 1 and not has_failed

"""What a colleague who watched the curves would say. Each warning comes once per phase and start."""

import re
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any

from oneloop.runtime import ranks
from oneloop.runtime.errors import UserError

FAILURE_STEPS = 20
EQUAL_STEPS = 10
TRUNCATED_STEPS, TRUNCATED_SHARE = 5, 0.5
ENTROPY_STEPS, LOW_ENTROPY, ENTROPY_LEFT = 5, 0.05, 0.1  # collapsed: below both this and that share of its start
NO_ENTROPY = 0.002  # nats per token, whatever it started at
WHY_NONE = (
    "Most often the references are missing or unreadable (task.columns.completion), or no function of task.rewards "
    "applies to these rows. --dry-run tries the rewards on the references."
)


class Health:
    """`history` are the lines that the phase has logged before this start."""

    def __init__(self, history: Iterable[Mapping[str, Any]], max_new_tokens: int, caps: Mapping[str, float]) -> None:
        self.max_new_tokens, self.caps, self.said = max_new_tokens, caps, set[str]()
        self.recent = deque[Mapping[str, float]](maxlen=FAILURE_STEPS)
        self.first_entropies = [value for line in history if (value := line.get("rollout/entropy"))][:ENTROPY_STEPS]
        self.idle_steps = 0

    def watch(self, step: int, metrics: Mapping[str, float], needs_differences: bool, has_sampled: bool) -> None:
        """`needs_differences`: whether all that this step could teach came from comparing rewards."""
        self.recent.append(metrics)
        if is_all_none(metrics):
            self._warn(
                "none", f"step {step}: every reward is None for a whole batch, so it teaches nothing. {WHY_NONE}"
            )
        is_idle = needs_differences and metrics.get("reward/equal_groups") == 1 and metrics.get("reward/ungraded") != 1
        self.idle_steps = self.idle_steps + 1 if is_idle else 0
        if self.idle_steps == EQUAL_STEPS:
            self._warn(
                "equal",
                f"step {step}: no group has had differing rewards for {EQUAL_STEPS} steps (reward/equal_groups), so "
                f"nothing is learned. The mean is {metrics['reward/mean']:.3g}. If that is failure, the task is too "
                "hard or task.rewards cannot read the answers: look at rollouts/, start with SFT, or raise "
                "rollout.group_size or rollout.temperature. If it is success, the examples are too easy.",
            )
        if has_sampled and (cut := self._mean("rollout/truncated", TRUNCATED_STEPS) or 0) > TRUNCATED_SHARE:
            self._warn(
                "truncated",
                f"step {step}: {cut:.0%} of the last {TRUNCATED_STEPS} steps' samples were cut off at "
                f"{self.max_new_tokens} tokens (rollout/truncated). Raise rollout.max_new_tokens. If they run on "
                "past the answer, the model does not know where to end its turn: set task.stop, or start with SFT.",
            )
        if "rollout/entropy" in metrics and len(self.first_entropies) < ENTROPY_STEPS:
            self.first_entropies.append(metrics["rollout/entropy"])
        if (entropy := self._mean("rollout/entropy", ENTROPY_STEPS)) is not None:
            if entropy < max(NO_ENTROPY, min(LOW_ENTROPY, ENTROPY_LEFT * (start := fmean(self.first_entropies)))):
                self._warn(
                    "entropy",
                    f"step {step}: entropy has collapsed to {entropy:.2g} nats a token, from {start:.2g} at the start "
                    "(rollout/entropy). Samples hardly differ, so little more can be learned. Unless the task is "
                    "solved, lower train.lr, or raise rollout.temperature or objective.kl_beta.",
                )

    def check_failures(self, causes: Mapping[str, str]) -> None:
        """`causes` are the latest step's, by reward. A resume starts the count afresh."""
        for name, cause in causes.items():
            share = sum(line.get(f"failed/{name}", 0) for line in self.recent) / FAILURE_STEPS
            if share > self.caps.get(name, 1):  # A task's own scores may name failures too, and have no such key.
                raise UserError(
                    f"{cause}\nIt has failed on {share:.0%} of {FAILURE_STEPS} steps' samples, and "
                    f"task.rewards.{name}.max_failed_share is {self.caps[name]:g}."
                )
            self._warn(f"failed/{name}", f"{cause}\nThat call's samples are ungraded. failed/{name} counts all such.")

    def at_the_end(self, history: Sequence[Mapping[str, Any]]) -> None:
        """A phase may be too short for any other warning."""
        norms = [line["grad_norm"] for line in history if "grad_norm" in line]
        if norms and all(norm == 0 for norm in norms) and not self.said:
            self._warn("zero", f"the gradient was 0 in all {len(norms)} steps, so the model has learned nothing.")

    def _mean(self, name: str, steps: int) -> float | None:
        """None until there are that many."""
        values = [line[name] for line in self.recent if name in line][-steps:]
        return fmean(values) if len(values) == steps else None

    def _warn(self, kind: str, text: str) -> None:
        if kind not in self.said:
            self.said.add(kind)
            ranks.print0(f"warning: {text}")


def check_updates(history: Iterable[Mapping[str, Any]]) -> str | None:
    """At the end of a phase, from all of its metrics: why it has failed, if no update reached some set of weights."""
    steps = [line for line in history if "skipped" in line]
    for name in sorted({name for line in steps for name in line if re.fullmatch(r"(agent_\d+/)?skipped", name)}):
        if all(line.get(name) == 1 for line in steps):
            return (
                f"The gradient was not finite in all {len(steps)} steps ({name}), so the weights are still the start "
                "weights, and final/ is not written. Look at train.precision, the size of the rewards and the model's "
                "files, and start again in another output_dir."
            )
    return None


def check_held_out(metrics: Mapping[str, float], prefix: str) -> None:
    if is_all_none(metrics, f"{prefix}/"):
        ranks.print0_once(
            f"warning: every reward is None on held-out data, so {prefix}/reward is no number and can choose no "
            f"best/. {WHY_NONE}"
        )


def is_all_none(metrics: Mapping[str, float], prefix: str = "") -> bool:
    has_failed = any(share for name, share in metrics.items() if name.startswith(f"{prefix}failed/"))
    return metrics.get(f"{prefix}reward/ungraded") == 1 and not has_failed

"""The built-in curriculum, which trains on the prompts that the model solves only some of the time.

A group whose samples all pass, or all fail, gives GRPO no gradient. Dynamic sampling finds that out by sampling. This
curriculum remembers it. A prompt is unseen, in range, or set aside as too easy, too hard or ungraded.
"""

import math
from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np
import torch

from oneloop.data.curriculum.curriculum import Curriculum
from oneloop.records import Example, Sample
from oneloop.runtime import ranks
from oneloop.settings.schema import CurriculumConfig

KINDS = ("in_range", "unseen", "set_aside")  # If a kind has too few prompts, the others fill in, in this order.
TRIES_BEFORE_WARNING = 100  # It warns if so many prompts have been tried, or all, and each is too hard.


class PassRateCurriculum(Curriculum):
    """Draws prompts whose recent pass rate lies in a range, tries unseen ones, and revisits those set aside.

    Unseen prompts are tried in one shuffled order, and the table has a row for each place in that order. So the first
    `num_seen` rows are all that a step scans, and all that a checkpoint holds. Within a kind, the prompt that has
    waited longest comes first. `reward` names the reward that says whether a sample passes.
    """

    def __init__(self, examples: Sequence[Example], seed: int, config: CurriculumConfig, reward: str) -> None:
        super().__init__(examples, seed)
        self.config = config
        self.reward = reward
        self.index_by_row = torch.randperm(len(examples), generator=torch.Generator().manual_seed(seed)).numpy()
        self.row_by_index = np.argsort(self.index_by_row)
        self.pass_rates = np.full(len(examples), np.nan)  # NaN until a sample of the prompt has been graded
        self.last_draws = np.zeros(len(examples), np.int64)  # the value of `num_draws` at the prompt's last draw
        self.num_seen = 0
        self.num_draws = 0
        self._step: int | None = None  # the step that is drawing
        self._draws_before_step = 0
        self._drawn_in_step = Counter[str]()

    def choose(self, count: int, step: int) -> list[int]:
        """Return the indices of the next `count` prompts. A step repeats a prompt only once it has drawn them all."""
        if step != self._step:
            self._step = step
            self._draws_before_step = self.num_draws
        rows: list[int] = []
        while len(rows) < count:
            new_rows = self._draw_rows(count - len(rows))
            if not new_rows:
                self._draws_before_step = self.num_draws
            rows += new_rows
        return self.index_by_row[rows].tolist()

    def observe(self, index: int, samples: Sequence[Sample]) -> None:
        """Update the prompt's pass rate by the samples of its last turn. Ungraded samples do not count."""
        last_turn = max((sample.turn for sample in samples), default=0)
        values = [sample.final_value_of(self.reward) for sample in samples if sample.turn == last_turn]
        passes = [value >= self.config.pass_threshold for value in values if value is not None]
        if not passes:
            return
        row = self.row_by_index[index]
        earlier_rate = self.pass_rates[row]
        rate = fmean(passes)
        if not math.isnan(earlier_rate):
            rate += self.config.memory * (earlier_rate - rate)
        self.pass_rates[row] = rate

    def metrics(self) -> dict[str, float]:
        """Return how many prompts are of each kind, and how many of each were drawn since the last call."""
        rates = self.pass_rates[: self.num_seen]
        lowest, highest = self.config.pass_rate
        counts = {
            "in_range": int(self._is_in_range().sum()),
            "too_easy": int((rates > highest).sum()),
            "too_hard": int((rates < lowest).sum()),
            "ungraded": int(np.isnan(rates).sum()),
            "unseen": len(self.examples) - self.num_seen,
        }
        num_graded = self.num_seen - counts["ungraded"]  # A prompt that is still in flight has no grade.
        if counts["too_hard"] == num_graded >= min(TRIES_BEFORE_WARNING, len(self.examples)):
            ranks.print0_once(
                f"warning: train.curriculum: every prompt so far is too hard, so there is nothing to choose by. A "
                f"sample passes if its `{self.reward}` reaches {self.config.pass_threshold:g}. If that is not what "
                "passing means, set train.curriculum.reward or train.curriculum.pass_threshold."
            )
        drawn = {f"drawn/{kind}": self._drawn_in_step[kind] for kind in KINDS}
        self._drawn_in_step.clear()
        return {**counts, **drawn}

    def state_dict(self) -> dict[str, Any]:
        """Return the rows of the prompts that have been seen, and the number of draws so far."""
        return {
            "pass_rates": torch.from_numpy(self.pass_rates[: self.num_seen]),
            "last_draws": torch.from_numpy(self.last_draws[: self.num_seen]),
            "num_draws": self.num_draws,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` has returned."""
        self.num_seen = len(state["pass_rates"])
        self.pass_rates[: self.num_seen] = state["pass_rates"].numpy()
        self.last_draws[: self.num_seen] = state["last_draws"].numpy()
        self.num_draws = state["num_draws"]

    def _draw_rows(self, count: int) -> list[int]:
        """Draw up to `count` prompts that this step has not drawn yet, and return their rows."""
        is_in_range = self._is_in_range()
        is_free = self.last_draws[: self.num_seen] < self._draws_before_step
        waiting = {
            "in_range": self._longest_waiting(is_free & is_in_range, count),
            "unseen": list(range(self.num_seen, min(self.num_seen + count, len(self.examples)))),
            "set_aside": self._longest_waiting(is_free & ~is_in_range, count),
        }
        rows: list[int] = []
        while len(rows) < count and any(waiting.values()):
            kind = next(kind for kind in (self._kind_that_is_due(), *KINDS) if waiting[kind])
            row = waiting[kind].pop(0)
            rows.append(row)
            self.last_draws[row] = self.num_draws
            self.num_draws += 1
            self.num_seen = max(self.num_seen, row + 1)
            self._drawn_in_step[kind] += 1
        return rows

    def _kind_that_is_due(self) -> str:
        """Return the kind of the next draw. Multiples of the golden ratio spread evenly, which keeps the shares."""
        place = self.num_draws * (math.sqrt(5) - 1) / 2 % 1
        if place < self.config.unseen_share:
            return "unseen"
        return "set_aside" if place < self.config.unseen_share + self.config.revisit_share else "in_range"

    def _is_in_range(self) -> np.ndarray:
        """Return, for each prompt that has been seen, whether its pass rate is in range. NaN is in no range."""
        lowest, highest = self.config.pass_rate
        rates = self.pass_rates[: self.num_seen]
        return (rates >= lowest) & (rates <= highest)

    def _longest_waiting(self, is_candidate: np.ndarray, count: int) -> list[int]:
        """Return the rows of the `count` candidates whose last draws were longest ago, in that order."""
        rows = np.flatnonzero(is_candidate)
        if len(rows) > count:
            rows = rows[np.argpartition(self.last_draws[rows], count)[:count]]
        return rows[np.argsort(self.last_draws[rows])].tolist()

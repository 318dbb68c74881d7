"""Train on a few groups of earlier steps again, beside each step's new ones. Their ratios are clipped as usual.

objective: {name: examples/replay.py:Replay, replayed: 4}
"""

import random
from collections.abc import Sequence

from oneloop import Group, Grpo, Row


class Replay(Grpo):
    """GRPO that adds `replayed` groups to each step, from the last `capacity` groups whose rewards differed."""

    class Config(Grpo.Config):
        replayed: int = 4
        capacity: int = 64

    buffer: Sequence[Group] = ()

    def rows(self, groups: Sequence[Group]) -> list[Row]:
        step = groups[0].samples[0].trainer_state.global_step  # As a seed, it gives every rank the same choice.
        old_groups = random.Random(step).sample(self.buffer, min(self.config.replayed, len(self.buffer)))
        return super().rows([*groups, *old_groups])

    def metrics(self, groups: Sequence[Group], rows: Sequence[Row]) -> dict[str, float]:
        """Fill the buffer. Unlike `rows`, this runs once after each training step, and never on held-out examples."""
        useful = [group for group in groups if len(set(group.rewards)) > 1]
        self.buffer = [*self.buffer, *useful][-self.config.capacity :]
        return {"replay/groups": len(self.buffer)}

    def state_dict(self) -> dict:
        return {"buffer": self.buffer}

    def load_state_dict(self, state: dict) -> None:
        self.buffer = state["buffer"]

"""Objects with state, as users write them. Each one's state changes the weights or the metrics."""

import collections
import dataclasses
import functools
import os
import random
import zlib

import numpy as np
import torch

from oneloop import Curriculum, Example, Grpo, Task


def noise(ids):
    return zlib.crc32(repr(list(ids)).encode()) % 1000 / 1000


def fail_if_told(place):
    """FAIL_AT names a place, and the last rank fails there."""
    if os.environ.get("FAIL_AT") == place and torch.distributed.get_rank() == torch.distributed.get_world_size() - 1:
        raise ConnectionError(f"failed at {place}")


@dataclasses.dataclass
class Tally:
    calls: int = 0


class RunningBaseline(Grpo):
    """Every rank sees all groups, so the ranks have the same state."""

    def __init__(self, run):
        super().__init__(run)
        self.baseline, self.steps = torch.zeros(()), 0

    def advantages(self, groups):
        rewards = torch.tensor([group.rewards for group in groups])
        self.baseline.lerp_(rewards.mean(), 0.5)
        return ((rewards - self.baseline) * (1 + self.steps)).tolist()

    def metrics(self, groups, rows):
        self.steps += 1
        return {"baseline": float(self.baseline)}

    def state_dict(self):
        return {"baseline": self.baseline, "steps": self.steps}

    def load_state_dict(self, state):
        self.baseline, self.steps = state["baseline"], state["steps"]


class Novelty:
    """A reward that sees only its rank's samples, so the ranks have different states."""

    def __init__(self):
        self.counts, self.tally = collections.defaultdict(int), Tally()
        self.generator = np.random.default_rng(0)

    def __call__(self, completion_ids, trainer_state, **_):
        self.tally.calls += 1
        for ids in completion_ids:
            self.counts[ids[0]] += 1
        fail_if_told(f"reward {trainer_state.global_step + 1}")
        if os.environ.get("CRASH_AT") == str(trainer_state.global_step + 1):
            os._exit(1)
        draws = self.generator.random(len(completion_ids))
        return [
            draw / self.counts[ids[0]] + self.tally.calls / 100 for ids, draw in zip(completion_ids, draws, strict=True)
        ]

    def state_dict(self):
        return vars(self)

    def load_state_dict(self, state):
        vars(self).update(state)


SHARED = Novelty()
SHARED_METHOD = SHARED.__call__


class Forgetful(Task):
    def __init__(self, config, seed):
        super().__init__(config, seed)
        self.rng = random.Random(seed)
        self.unchanged = [lambda: 0, {"a": np.ones(3)}, torch.ones(2), self]

    @functools.cached_property
    def scale(self):
        return 0.5

    def examples(self, split):
        return [Example(f"Say {n}.") for n in range(6 if split == "train" else 0)]

    def score(self, samples):
        return [noise(sample.completion_ids) + self.scale * self.rng.random() for sample in samples]


class Remembering(Forgetful):
    def state_dict(self):
        return self.rng.getstate()

    def load_state_dict(self, state):
        self.rng.setstate(state)


class Counting:
    def __init__(self):
        self.steps = self.evaluations = 0

    def on_step_end(self, step, metrics):
        self.steps += 1
        metrics["counted/steps"] = torch.tensor(self.steps)
        fail_if_told(f"callback {step}")

    def on_evaluate(self, step, metrics):
        self.evaluations += 1
        metrics["eval/counted"] = self.evaluations
        fail_if_told(f"evaluation {step}")

    def state_dict(self):
        return {"steps": self.steps, "evaluations": self.evaluations}

    def load_state_dict(self, state):
        vars(self).update(state)


class LowestRewardFirst(Curriculum):
    def __init__(self, examples, seed, start=0.0):
        super().__init__(examples, seed)
        self.rewards = [start] * len(examples)

    def choose(self, count, step):
        return np.argsort(self.rewards, kind="stable")[:count]

    def observe(self, index, samples):
        self.rewards[index] = sum(sample.reward for sample in samples) / len(samples)

    def metrics(self):
        return {"lowest": min(self.rewards)}

"""The plain computation for tokens of several versions of the weights, and under top-p and top-k.

It reads no log-probability and no kept set from the run. Both come from stock models with each step's saved weights.
"""

import functools
import itertools
from typing import NamedTuple

import torch

from tests.support import mixes, plain
from tests.support.runs import NO_EXPORT

EVERY_STEP = {"checkpoint": NO_EXPORT["checkpoint"] | {"every": 1, "keep": 100}}


def in_flight(steps, multiple=2, prompts=2, **rollout):
    train = {"steps": steps, "prompts_per_step": prompts}
    return {"rollout": {"in_flight": multiple, "max_new_tokens": 40} | rollout, "train": train}


def kept_mask(logits, top_p, top_k):
    """By the definitions, for one position."""
    order = sorted(range(len(logits)), key=logits.tolist().__getitem__, reverse=True)[:top_k]
    mass_before = [0.0, *itertools.accumulate(logits[order].double().softmax(-1).tolist())]
    kept = [token for token, mass in zip(order, mass_before, strict=False) if mass < top_p or top_p == 1]
    return torch.zeros(len(logits), dtype=torch.bool).index_fill(0, torch.tensor(kept), True)


class PlainStep(NamedTuple):
    distance: float  # of the run's gradient from the plain one
    clipped: int  # tokens
    most_versions: int  # in one sample


class Versions:
    """A finished run that has kept every step's checkpoint."""

    def __init__(self, run):
        self.run, self.model = run, functools.cache(self._load)
        rollout = run.settings["rollout"]
        self.temperature = rollout.get("temperature", 1.0)
        self.cut = rollout.get("top_p", 1), rollout.get("top_k")

    def _load(self, version):
        model = plain.load(self.run.model)
        if version:
            assert not model.load_state_dict(self.run.checkpoint_weights(version), strict=False).unexpected_keys
        return model

    def logits(self, version, turn):
        return plain.logits(self.model(version), turn["prompt_ids"], turn["completion_ids"]) / self.temperature

    def logprobs(self, turn, versions, others):
        """Under the weights that wrote each token, and under the versions `others`. All use the writer's kept sets."""
        with torch.no_grad():
            by_version = {version: self.logits(version, turn) for version in set(versions)}
        sampled = torch.stack([by_version[version][at] for at, version in enumerate(versions)])
        mask = torch.stack([kept_mask(row, *self.cut) for row in sampled])
        ids = turn["completion_ids"]
        assert mask[range(len(ids)), ids].all()
        everything = [sampled, *(self.logits(version, turn) for version in others)]
        return [logits.masked_fill(~mask, -torch.inf).log_softmax(-1)[range(len(ids)), ids] for logits in everything]

    def check(self, step, replayed=(), kl_beta=0.0):
        """DAPO's loss of this step. `replayed` has the (step, example id) of further groups."""
        lines = [line | {"step": step} for line in self.run.samples(step)]
        for old_step, example_id in replayed:
            lines += [s | {"step": old_step} for s in self.run.samples(old_step) if s["example_id"] == example_id]
        losses, clipped, most_versions = [], 0, 0
        for _, group in itertools.groupby(mixes.whole_samples(lines), lambda turns: turns[0]["example_id"]):
            samples = list(group)
            for turns, a in zip(samples, plain.advantages([t[-1] | {"turn": 0} for t in samples]), strict=True):
                seen = set()
                for turn in turns:
                    versions = turn.get("versions") or [turn["step"] - 1] * len(turn["completion_ids"])
                    old, now, reference = self.logprobs(turn, versions, (step - 1, 0))
                    ratio, log_ratio = (now - old).exp(), reference.detach() - now
                    loss = -torch.minimum(ratio * a, ratio.clamp(0.8, 1.28) * a)
                    clipped += int((loss != -ratio * a).sum())
                    losses.append(loss + kl_beta * (log_ratio.exp() - log_ratio - 1))
                    seen.update(versions)
                most_versions = max(most_versions, len(seen))
        expected = plain.gradient(self.model(step - 1), torch.cat(losses).mean())
        return PlainStep(plain.distance(self.run.gradient(step), expected), clipped, most_versions)

    def assert_right(self, steps, most_versions, **options):
        """Each of these steps has the plain gradient. Some token is clipped, and some sample spans so many versions."""
        checked = [self.check(step, **options) for step in steps]
        print(checked)
        assert max(step.distance for step in checked) < 1e-4, checked
        assert any(step.clipped for step in checked), checked
        assert max(step.most_versions for step in checked) >= most_versions, checked


def trained(run):
    """Each sample's lines of all steps, with the step that trained on them."""
    steps = [line["step"] for line in run.metrics() if line["step"]]
    return [line | {"step": step} for step in steps for line in run.samples(step)]


def lags(lines):
    return [line["step"] - 1 - version for line in lines for version in line["versions"]]

"""GRPO behind a sampler whose log-probabilities are far off, so that every correction for it acts."""

from collections.abc import Sequence

from oneloop import Group, Grpo, Row


class SkewedSampler(Grpo):
    def rows(self, groups: Sequence[Group]) -> list[Row]:
        for sample in (sample for group in groups for sample in group.samples):
            pairs = zip(sample.logprobs or (), sample.completion_ids, strict=True)
            sample.logprobs = [logp + 0.6 * (token % 7 - 3) for logp, token in pairs]
        return super().rows(groups)

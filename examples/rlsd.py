"""RLSD (arXiv 2604.03128): the reward gives the sign of each token's advantage, and a teacher rescales it.

objective: {name: examples/rlsd.py:Rlsd, teacher: live}
"""

from collections.abc import Sequence

from torch import Tensor

from oneloop import Context, DistillOptions, Group, Grpo, Row, Tokens, UserError


class Rlsd(Grpo):
    """GRPO in which a teacher that is shown the reference answer reweights each token's advantage."""

    class Config(Grpo.Config, DistillOptions):
        mix: float = 0.5  # the paper's lambda
        weight_clip: float = 0.2

    skips_zero_advantage = True

    def rows(self, groups: Sequence[Group]) -> list[Row]:
        """Return GRPO's rows, with each example's reference answer added to the teacher's prompt."""
        rows = super().rows(groups)
        if not any(group.example.completion for group in groups):
            raise UserError("Rlsd shows its teacher each example's completion, and these have none.")
        for row in rows:
            row.context = Context(row.sample.example.completion or "", template="The answer is: {context}")
        return rows

    def token_losses(self, tokens: Tokens) -> dict[str, Tensor]:
        """Scale each advantage by the clipped ratio of teacher to student, inverted for negative advantages."""
        mix, clip = self.config.mix, self.config.weight_clip
        evidence = tokens.advantage.sign() * (tokens.teacher_logp - tokens.logp.detach())
        weight = evidence.exp().clamp(1 - clip, 1 + clip)
        tokens.log_metric("teacher_weight", weight)
        tokens.advantage = tokens.advantage * (1 - mix + mix * weight)
        return super().token_losses(tokens)

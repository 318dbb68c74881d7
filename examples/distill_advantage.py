"""On-policy distillation as an advantage: each token is rewarded by how much likelier the teacher finds it.

objective: {name: examples/distill_advantage.py:DistillAdvantage, teacher: {path: A_LARGER_MODEL}}
"""

from collections.abc import Sequence

from torch import Tensor

from oneloop import DistillOptions, Group, Grpo, Tokens, UserError


class DistillAdvantage(Grpo):
    """GRPO in which a token's advantage is the teacher's log-probability minus the student's."""

    class Config(Grpo.Config, DistillOptions):
        pass  # Subclassing DistillOptions gives the objective a teacher.

    needs_rewards = False

    def prepare(self, task: object) -> None:
        """Refuse a config that names no teacher model."""
        if not self.config.teacher.path:
            raise UserError("objective.teacher.path: DistillAdvantage needs a teacher.")

    def advantages(self, groups: Sequence[Group]) -> list[list[float]]:
        """Return zeros as placeholders. `token_losses` replaces them with the teacher's advantages."""
        return [[0.0] * len(group.samples) for group in groups]

    def token_losses(self, tokens: Tokens) -> dict[str, Tensor]:
        """Set each token's advantage from the teacher, and return GRPO's losses."""
        tokens.advantage = tokens.teacher_logp - tokens.logp.detach()
        tokens.log_metric("reverse_kl", -tokens.advantage)
        return super().token_losses(tokens)

"""On-policy distillation as an advantage: each token is rewarded by how much likelier the teacher finds it.

objective: {name: examples/distill_advantage.py:DistillAdvantage, teacher: {path: A_LARGER_MODEL}}
"""

from collections.abc import Sequence

from torch import Tensor

from oneloop import DistillOptions, Group, Grpo, Tokens, UserError


class DistillAdvantage(Grpo):
    class Config(Grpo.Config, DistillOptions):
        pass

    needs_rewards = False

    def prepare(self, task: object) -> None:
        if not self.config.teacher.path:
            raise UserError("objective.teacher.path: DistillAdvantage needs a teacher.")

    def advantages(self, groups: Sequence[Group]) -> list[list[float]]:
        return [[0.0] * len(group.samples) for group in groups]  # the teacher gives them, below

    def token_losses(self, tokens: Tokens) -> dict[str, Tensor]:
        tokens.advantage = tokens.teacher_logp - tokens.logp.detach()
        tokens.log_metric("reverse_kl", -tokens.advantage)
        return super().token_losses(tokens)

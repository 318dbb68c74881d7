"""Find out how a model scales and soft-caps its logits, so that our own head can do the same.

Each model family has its own config keys for these, and some keys go unused. So they are measured instead: hooks feed
known numbers through the model's own forward pass.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from oneloop.models import parts

# Two test logits. Under a soft cap, the first is still on the linear part of tanh, and the second is at the cap.
TINY = 2.0**-30
HUGE = 2.0**60


class LogitRule(NamedTuple):
    """What a model does around its head's matmul: it multiplies the hidden states by `scale`, and caps the logits."""

    scale: float = 1.0
    softcap: float | None = None


def read_logit_rule(model: Any, device: torch.device) -> LogitRule:
    """Measure the factor by which the model scales its logits, and any soft cap, by hooks in one dummy forward pass.

    The LM head's weights must be all-gathered. Raise NotImplementedError if the head has several layers, or has a bias
    and is scaled afterwards. If the model does anything else to its logits, the result is wrong, and a later check
    fails.
    """
    head = model.get_output_embeddings()
    other_modules = {*model.modules()} - {*model.base_model.modules(), *head.modules()}
    if any(isinstance(module, nn.Linear) for module in other_modules) and parts.language_model(model) is model:
        raise NotImplementedError("its head has several layers")
    scales_before_head: list[float] = []

    def set_states_to_one(module: Any, inputs: Any, output: Any) -> None:
        output.last_hidden_state = torch.ones_like(output.last_hidden_state, dtype=torch.float64)

    def record_scale(module: Any, inputs: tuple[Tensor]) -> Tensor:
        states = inputs[0]
        scales_before_head.append(float(states.flatten()[0]) if states.dtype == torch.float64 else 1.0)
        return states.to(head.weight.dtype)

    def set_test_logits(module: Any, inputs: Any, output: Tensor) -> Tensor:
        logits = torch.full_like(output, TINY, dtype=torch.float64)
        logits[..., 1] = HUGE
        return logits

    with (
        model.base_model.register_forward_hook(set_states_to_one),
        head.register_forward_pre_hook(record_scale),
        head.register_forward_hook(set_test_logits),
    ):
        logits = model(input_ids=torch.zeros(1, 2, dtype=torch.long, device=device), use_cache=False).logits
    tiny, huge = logits[0, 0, :2].tolist()
    scale_after_head = float(f"{tiny / TINY:.7g}")  # It is rounded, since some models return fp32.
    if scale_after_head != 1 and head.bias is not None:
        raise NotImplementedError("it scales the logits of a head that has a bias")
    is_capped = huge < HUGE**0.5
    return LogitRule(scales_before_head[0] * scale_after_head, huge if is_capped else None)

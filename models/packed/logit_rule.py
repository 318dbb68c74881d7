"""What a model does around its head's matmul: a factor before or behind it, and a soft cap.

Each family has its own config keys for these, and some keys go unused. So they are read off the stock forward pass,
which is fed known numbers.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from oneloop.models import parts

TINY, HUGE = 2.0**-30, 2.0**60  # under a soft cap, one is still on the straight part and the other at the cap


class LogitRule(NamedTuple):
    scale: float = 1.0  # of the final states
    softcap: float | None = None


def read_logit_rule(model: Any, device: torch.device) -> LogitRule:
    """The head's weights must be whole. A rule that has another form is misread, and then fails the start-up check."""
    head, factors = model.get_output_embeddings(), list[float]()
    outside = {*model.modules()} - {*model.base_model.modules(), *head.modules()}
    if any(isinstance(module, nn.Linear) for module in outside) and parts.language_model(model) is model:
        raise NotImplementedError("its head has several layers")

    def ones(module: Any, inputs: Any, output: Any) -> None:
        output.last_hidden_state = torch.ones_like(output.last_hidden_state, dtype=torch.float64)

    def note_factor(module: Any, inputs: tuple[Tensor]) -> Tensor:
        factors.append(float(inputs[0].flatten()[0]) if inputs[0].dtype == torch.float64 else 1.0)
        return inputs[0].to(head.weight.dtype)

    def marks(module: Any, inputs: Any, output: Tensor) -> Tensor:
        logits = torch.full_like(output, TINY, dtype=torch.float64)
        logits[..., 1] = HUGE
        return logits

    with (
        model.base_model.register_forward_hook(ones),
        head.register_forward_pre_hook(note_factor),
        head.register_forward_hook(marks),
    ):
        logits = model(input_ids=torch.zeros(1, 2, dtype=torch.long, device=device), use_cache=False).logits
    tiny, huge = logits[0, 0, :2].tolist()
    behind = float(f"{tiny / TINY:.7g}")  # some models return fp32
    if behind != 1 and head.bias is not None:
        raise NotImplementedError("it scales the logits of a head that has a bias")
    return LogitRule(factors[0] * behind, huge if huge < HUGE**0.5 else None)

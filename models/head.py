"""From final states to logits.

Shapes: C tokens of a chunk, V vocabulary, W model width.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from oneloop.models.linear import linear


class Head(NamedTuple):
    """Gives fp32 logits over the tokenizer's vocabulary. With no weight, states are logits."""

    vocab_size: int
    weight: Tensor | None = None
    bias: Tensor | None = None
    softcap: float | None = None
    total: list[Tensor] | None = None  # during the backward pass of a `summing` head: the weight's gradient so far

    def __call__(self, states: Tensor) -> Tensor:
        if self.weight is None:
            logits = states
        elif self.total is None:
            logits = linear(states, self.weight, self.bias)
        else:
            logits = _Project.apply(states, self.weight, self.total)
            logits = logits if self.bias is None else logits + self.bias
        if logits.shape[-1] > self.vocab_size:
            logits = logits[..., : self.vocab_size]
        logits = logits.float()
        return torch.tanh(logits / self.softcap) * self.softcap if self.softcap else logits

    def summing(self) -> "Head":
        """A head for many chunks, which add to one gradient in place.

        Left to autograd, each chunk would allocate, fill and add a gradient as large as the weight.
        """
        if self.weight is None or not (self.weight.requires_grad and torch.is_grad_enabled()):
            return self
        total: list[Tensor] = []
        return self._replace(weight=_Deliver.apply(self.weight, total), total=total)

    def kept(self) -> "Head":
        """A copy that outlives the pass, at whose end FSDP frees the gathered weights."""
        weight, bias = (None if tensor is None else tensor.detach().clone() for tensor in (self.weight, self.bias))
        return self._replace(weight=weight, bias=bias)


class _Project(torch.autograd.Function):
    """The head's matmul. Its weight's gradient goes into `total`, not to autograd."""

    @staticmethod
    def forward(ctx: Any, states_CW: Tensor, weight_VW: Tensor, total: list[Tensor]) -> Tensor:
        ctx.save_for_backward(states_CW, weight_VW)
        ctx.total = total
        return linear(states_CW, weight_VW)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        (states_CW, weight_VW), (gradient_CV,) = ctx.saved_tensors, gradients
        if ctx.total:
            ctx.total[0].addmm_(gradient_CV.T, states_CW)
        else:
            ctx.total.append(gradient_CV.T @ states_CW)
        return linear(gradient_CV, weight_VW.T), None, None


class _Deliver(torch.autograd.Function):
    """The weight as it is. Autograd comes back to it after every matmul that used it, and is given their total."""

    @staticmethod
    def forward(ctx: Any, weight_VW: Tensor, total: list[Tensor]) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.total = total
        return weight_VW.view_as(weight_VW)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor, None]:
        assert gradients[0] is None, "only _Project may use this weight"
        return ctx.total.pop(), None


def tempered_logprobs(logits: Tensor, temperature: float) -> Tensor:
    return (logits if temperature == 1 else logits / temperature).log_softmax(-1)

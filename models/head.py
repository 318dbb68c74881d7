"""From final states to logits.

Shapes: C tokens of a chunk, V vocabulary, W model width.
"""

from collections.abc import Callable, Iterator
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


# The chosen tokens' log-probabilities and their gradient, in one pass over each chunk of logits.
#
# A token's log-probability has the slope onehot - softmax in its logits, whatever the loss. So the forward pass
# writes that over the logits, and the backward pass is two matmuls. Under a frozen head the first of them is done at
# once, and nothing of a chunk is kept. A trained head's gradient needs the loss first, so it keeps one chunk
# and makes any others again. The entropy's slope is another, so a loss that uses it has every chunk made again.
#
# Shapes: T completion tokens, C those of a chunk, B those of a block, V vocabulary, W model width.

# Logits that are in fp32 at once: on the CPU what its cache holds, on a GPU enough to outlast a kernel's launch.
BLOCK_LOGITS = {"cpu": 2**19, "cuda": 2**26}


def to_slopes(logits_BV: Tensor, ids_B: Tensor, temperature: float, softcap: float | None) -> tuple[Tensor, ...]:
    """Each chosen token's log-probability, its distribution's entropy, and the former's slope in the logits."""
    bounded_BV = (logits_BV.float() / softcap).tanh() if softcap else logits_BV.float()
    scale = (softcap or 1.0) / temperature
    logp_BV = (bounded_BV if scale == 1 else bounded_BV * scale).log_softmax(-1)
    p_BV = logp_BV.exp()
    entropy_B = -torch.linalg.vecdot(p_BV, logp_BV)
    slopes_BV = p_BV.mul_(-1 / temperature)
    slopes_BV.scatter_add_(1, ids_B[:, None], torch.full_like(entropy_B[:, None], 1 / temperature))
    if softcap:
        slopes_BV *= 1 - bounded_BV.square()
    return logp_BV.gather(1, ids_B[:, None])[:, 0], entropy_B, slopes_BV.to(logits_BV.dtype)


def to_gradient(
    logits_BV: Tensor, ids_B: Tensor, temperature: float, softcap: float | None, of_logp_B: Tensor, of_entropy_B: Tensor
) -> Tensor:
    """The loss's gradient in the logits, from those in each token's log-probability and entropy."""
    bounded_BV = (logits_BV.float() / softcap).tanh() if softcap else logits_BV.float()
    logp_BV = (bounded_BV * ((softcap or 1.0) / temperature)).log_softmax(-1)
    p_BV = logp_BV.exp()
    # The entropy H has the slope -p (log p + H).
    logp_BV -= torch.linalg.vecdot(p_BV, logp_BV)[:, None]
    gradient_BV = p_BV.mul_(logp_BV.mul_(of_entropy_B[:, None]).add_(of_logp_B[:, None])).mul_(-1 / temperature)
    gradient_BV.scatter_add_(1, ids_B[:, None], of_logp_B[:, None] / temperature)
    return gradient_BV * (1 - bounded_BV.square()) if softcap else gradient_BV


class ChosenLogprobs(NamedTuple):
    head: Head
    temperature: float
    chunk_tokens: int
    to_slopes: Callable[..., tuple[Tensor, ...]] = to_slopes  # or its compiled twin

    def __call__(self, states_TW: Tensor, ids_T: Tensor) -> tuple[Tensor, Tensor]:
        """The log-probabilities and the entropies."""
        return _OnePass.apply(states_TW, self.head.weight, self.head.bias, ids_T, self, torch.is_grad_enabled())

    def of_chunk(self, states_CW: Tensor, ids_C: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        (logits_CV, blocks), results = self._logits(states_CW, ids_C), []
        for logits_BV, ids_B in blocks:
            *result, slopes_BV = self.to_slopes(logits_BV, ids_B, self.temperature, self.head.softcap)
            logits_BV.copy_(slopes_BV)
            results.append(result)
        logp_C, entropy_C = map(torch.cat, zip(*results, strict=True))
        return logp_C, entropy_C, logits_CV

    def gradient_of_chunk(self, states_CW: Tensor, ids_C: Tensor, of_logp_C: Tensor, of_entropy_C: Tensor) -> Tensor:
        logits_CV, blocks = self._logits(states_CW, ids_C, of_logp_C, of_entropy_C)
        for logits_BV, ids_B, *gradients in blocks:
            logits_BV.copy_(to_gradient(logits_BV, ids_B, self.temperature, self.head.softcap, *gradients))
        return logits_CV

    def _logits(self, states_CW: Tensor, *beside_C: Tensor) -> tuple[Tensor, Iterator[tuple[Tensor, ...]]]:
        """A chunk's, and their blocks to be overwritten, each with its part of the other tensors."""
        head = self.head
        assert head.weight is not None
        logits_CV = linear(states_CW, head.weight, head.bias)
        logits_CV[:, head.vocab_size :] = 0  # the head's padding rows
        rows = max(2, BLOCK_LOGITS[logits_CV.device.type] // head.vocab_size)
        return logits_CV, zip(*(t.split(rows) for t in (logits_CV[:, : head.vocab_size], *beside_C)), strict=True)


class _OnePass(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, states_TW: Tensor, weight_VW: Tensor, bias_V: Any, ids_T: Tensor, work: ChosenLogprobs, learns: bool
    ) -> tuple[Tensor, Tensor]:
        ctx.work, ctx.is_frozen, ctx.kept = work, not weight_VW.requires_grad, []
        results: list[list[Tensor]] = []
        ctx.chunks = [slice(first, first + work.chunk_tokens) for first in range(0, len(ids_T), work.chunk_tokens)]
        for chunk in reversed(ctx.chunks):  # so that the one which stays is a whole one
            *result, slopes_CV = work.of_chunk(states_TW[chunk], ids_T[chunk])
            results.insert(0, result)
            if learns and (ctx.is_frozen or chunk is ctx.chunks[0]):
                ctx.kept.insert(0, linear(slopes_CV, weight_VW.T) if ctx.is_frozen else slopes_CV)
            del slopes_CV
        logp_T, entropy_T = map(torch.cat, zip(*results, strict=True))
        ctx.save_for_backward(states_TW, weight_VW, ids_T)
        ctx.set_materialize_grads(False)
        return logp_T, entropy_T

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        (states_TW, weight_VW, ids_T), (of_logp_T, of_entropy_T) = ctx.saved_tensors, gradients
        of_logp_T = torch.zeros_like(ids_T, dtype=torch.float32) if of_logp_T is None else of_logp_T
        gradient_T1 = of_logp_T[:, None]
        if of_entropy_T is not None:  # the slopes below are then the whole gradient
            gradient_T1, ctx.kept = torch.ones_like(gradient_T1), []
        elif ctx.is_frozen:
            return gradient_T1 * torch.cat(ctx.kept), None, None, None, None, None
        of_states, of_weight, of_bias = [], None, []
        for chunk in ctx.chunks:
            inputs = states_TW[chunk], ids_T[chunk]
            if of_entropy_T is not None:
                slopes_CV = ctx.work.gradient_of_chunk(*inputs, of_logp_T[chunk], of_entropy_T[chunk])
            else:
                slopes_CV = ctx.kept.pop() if ctx.kept else ctx.work.of_chunk(*inputs)[2]
            of_states.append(linear(slopes_CV, weight_VW.T))
            if not ctx.is_frozen:
                scaled_CW = (gradient_T1[chunk] * states_TW[chunk]).to(slopes_CV.dtype)
                of_weight = slopes_CV.T @ scaled_CW if of_weight is None else of_weight.addmm_(slopes_CV.T, scaled_CW)
            if ctx.needs_input_grad[2]:
                of_bias.append(gradient_T1[chunk].T.to(slopes_CV.dtype) @ slopes_CV)
            del slopes_CV
        return gradient_T1 * torch.cat(of_states), of_weight, sum(of_bias)[0] if of_bias else None, None, None, None  # type: ignore[index]

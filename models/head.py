"""The language-model head: from final hidden states to logits and log-probabilities.

A micro-batch's logits would take much memory, so they exist for one chunk of tokens at a time. `ChosenLogprobs` is
the fast path, for losses that need only the sampled tokens' log-probabilities and the entropies. Losses that need
whole distributions, such as distillation, call `Head` on each chunk and leave the rest to autograd.

Shapes: T completion tokens, C tokens of a chunk, B tokens of a block within a chunk, V vocabulary, W model width.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from oneloop.models.linear import linear

# The number of logits that are in fp32 at once: on the CPU what its cache holds, and on a GPU enough to outlast a
# kernel's launch.
BLOCK_LOGITS = {"cpu": 2**19, "cuda": 2**26}


class Head(NamedTuple):
    """The model's output layer. Call it on hidden states to get fp32 logits over the tokenizer's vocabulary.

    With no `weight`, its inputs are logits already, as they are on the padded path.
    """

    vocab_size: int
    weight: Tensor | None = None
    bias: Tensor | None = None
    softcap: float | None = None
    # `with_summed_gradient` sets this. In the backward pass it holds the weight's gradient so far.
    total: list[Tensor] | None = None

    def __call__(self, states: Tensor) -> Tensor:
        """Return the fp32 logits for these hidden states, after any soft cap and without the vocabulary's padding.

        If this head has no weight, `states` are logits already, and the matmul is skipped.
        """
        if self.weight is None:
            logits = states
        elif self.total is None:
            logits = linear(states, self.weight, self.bias)
        else:
            logits = _MatmulIntoTotal.apply(states, self.weight, self.total)
            if self.bias is not None:
                logits = logits + self.bias
        if logits.shape[-1] > self.vocab_size:  # The weight has rows of padding.
            logits = logits[..., : self.vocab_size]
        logits = logits.float()
        if self.softcap:
            return torch.tanh(logits / self.softcap) * self.softcap
        return logits

    def with_summed_gradient(self) -> "Head":
        """Return a version of this LM head whose backward passes add the weight's gradient into one tensor in place.

        Use it on many chunks of tokens. Left to autograd, each chunk would allocate a gradient as large as the weight.
        If the weight needs no gradient, the head itself is returned.
        """
        if self.weight is None or not (self.weight.requires_grad and torch.is_grad_enabled()):
            return self
        total: list[Tensor] = []
        return self._replace(weight=_TotalAsGradient.apply(self.weight, total), total=total)

    def detached_copy(self) -> "Head":
        """Return this LM head with detached clones of its weight and bias, which stay valid after FSDP reshards."""
        weight = None if self.weight is None else self.weight.detach().clone()
        bias = None if self.bias is None else self.bias.detach().clone()
        return self._replace(weight=weight, bias=bias)


def tempered_logprobs(logits: Tensor, temperature: float) -> Tensor:
    """Return log_softmax(logits / temperature)."""
    if temperature != 1:
        logits = logits / temperature
    return logits.log_softmax(-1)


def logprobs_and_slopes(
    logits_BV: Tensor, ids_B: Tensor, temperature: float, softcap: float | None
) -> tuple[Tensor, ...]:
    """Return the log-probability of each token in `ids_B`, each distribution's entropy, and d logp / d logits.

    The logits [tokens, vocabulary] first get any tanh soft cap, and are divided by the temperature. The derivative,
    called the slopes, is (onehot - softmax) / temperature, times the derivative of the soft cap.
    """
    capped_BV = (logits_BV.float() / softcap).tanh() if softcap else logits_BV.float()
    scale = (softcap or 1.0) / temperature
    logp_BV = (capped_BV if scale == 1 else capped_BV * scale).log_softmax(-1)
    p_BV = logp_BV.exp()
    entropy_B = -torch.linalg.vecdot(p_BV, logp_BV)
    slopes_BV = p_BV.mul_(-1 / temperature)
    slopes_BV.scatter_add_(1, ids_B[:, None], torch.full_like(entropy_B[:, None], 1 / temperature))
    if softcap:
        slopes_BV *= 1 - capped_BV.square()
    logp_B = logp_BV.gather(1, ids_B[:, None])[:, 0]
    return logp_B, entropy_B, slopes_BV.to(logits_BV.dtype)


def loss_gradient_in_logits(
    logits_BV: Tensor,
    ids_B: Tensor,
    temperature: float,
    softcap: float | None,
    grad_logp_B: Tensor,
    grad_entropy_B: Tensor,
) -> Tensor:
    """Return d loss / d logits, given the loss's gradients for each token's log-probability and entropy H.

    `logits_BV` are the logits before the temperature and any tanh soft cap, and the chain rule covers both. It uses d
    logp / d logits = onehot - p, and d H / d logits = -p (log p + H).
    """
    capped_BV = (logits_BV.float() / softcap).tanh() if softcap else logits_BV.float()
    scale = (softcap or 1.0) / temperature
    logp_BV = (capped_BV * scale).log_softmax(-1)
    p_BV = logp_BV.exp()
    factor_BV = logp_BV.sub_(torch.linalg.vecdot(p_BV, logp_BV)[:, None])  # log p + H
    factor_BV.mul_(grad_entropy_B[:, None]).add_(grad_logp_B[:, None])
    grad_logits_BV = p_BV.mul_(factor_BV).mul_(-1 / temperature)
    grad_logits_BV.scatter_add_(1, ids_B[:, None], grad_logp_B[:, None] / temperature)
    if softcap:
        return grad_logits_BV * (1 - capped_BV.square())
    return grad_logits_BV


class ChosenLogprobs(NamedTuple):
    """Computes given tokens' log-probabilities and the entropies from hidden states, one chunk of logits at a time."""

    head: Head
    temperature: float
    chunk_tokens: int
    block_function: Callable[..., tuple[Tensor, ...]] = logprobs_and_slopes  # The caller may pass a compiled version.

    def __call__(self, states_TW: Tensor, ids_T: Tensor) -> tuple[Tensor, Tensor]:
        """Return the log-probability of each token in `ids_T` and each position's entropy, both with gradient.

        `states_TW` are the final hidden states that predict those tokens. The logits are computed for one chunk of
        tokens at a time, and divided by the temperature.
        """
        head = self.head
        return _ChunkedLogprobs.apply(states_TW, head.weight, head.bias, ids_T, self, torch.is_grad_enabled())

    def forward_chunk(self, states_CW: Tensor, ids_C: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Compute the logits for one chunk of hidden states, and return three things for the chunk's tokens `ids_C`.

        They are the log-probabilities and the entropies, after the soft cap and the temperature, and d logp / d logits
        [tokens, head's rows]. To save memory, the derivative is written over the logits. If the head is padded beyond
        the vocabulary, those columns hold no derivative.
        """
        logits_CV = self._raw_logits(states_CW)
        logps, entropies = [], []
        for block in self._blocks(logits_CV):
            logits_BV = logits_CV[block, : self.head.vocab_size]
            logp_B, entropy_B, slopes_BV = self.block_function(
                logits_BV, ids_C[block], self.temperature, self.head.softcap
            )
            logits_BV.copy_(slopes_BV)
            logps.append(logp_B)
            entropies.append(entropy_B)
        return torch.cat(logps), torch.cat(entropies), logits_CV

    def logit_gradient(self, states_CW: Tensor, ids_C: Tensor, grad_logp_C: Tensor, grad_entropy_C: Tensor) -> Tensor:
        """Recompute the logits for one chunk of hidden states, and return d loss / d logits [tokens, vocabulary].

        `grad_logp_C` and `grad_entropy_C` are the loss's gradients for the log-probabilities of `ids_C` and for the
        entropies.
        """
        logits_CV = self._raw_logits(states_CW)
        for block in self._blocks(logits_CV):
            logits_BV = logits_CV[block, : self.head.vocab_size]
            gradients = grad_logp_C[block], grad_entropy_C[block]
            logits_BV.copy_(
                loss_gradient_in_logits(logits_BV, ids_C[block], self.temperature, self.head.softcap, *gradients)
            )
        return logits_CV

    def _raw_logits(self, states_CW: Tensor) -> Tensor:
        """Apply the LM head to hidden states, and return the logits with the vocabulary's padding columns set to 0.

        Those are the columns beyond the tokenizer's size. The logits are in the model's dtype, with no soft cap or
        temperature.
        """
        head = self.head
        assert head.weight is not None
        logits_CV = linear(states_CW, head.weight, head.bias)
        logits_CV[:, head.vocab_size :] = 0  # This gives the weight's rows of padding a gradient of 0.
        return logits_CV

    def _blocks(self, logits_CV: Tensor) -> list[slice]:
        """Return slices that cut the logits' tokens into blocks of about 2**19 logits on the CPU, or 2**26 on a GPU."""
        block_tokens = max(2, BLOCK_LOGITS[logits_CV.device.type] // self.head.vocab_size)
        return _slices(len(logits_CV), block_tokens)


def _slices(length: int, size: int) -> list[slice]:
    """Cut `range(length)` into slices of `size`. The last may be shorter."""
    return [slice(start, start + size) for start in range(0, length, size)]


class _ChunkedLogprobs(torch.autograd.Function):
    """The forward and backward pass of `ChosenLogprobs`.

    The slopes, d logp / d logits, do not depend on the loss. So the forward pass writes them over the logits, and the
    backward pass is two matmuls: one for the gradient of the states, and one for that of the weight.

    - With a frozen head, the forward pass does the first matmul at once, and saves no chunk.
    - With a trained head, the second matmul has to wait for the loss. The forward pass saves one chunk's slopes, and
      the backward pass computes the other chunks again.
    - The entropy has another derivative. If the loss uses it, the backward pass computes every chunk again.
    """

    @staticmethod
    def forward(
        ctx: Any,
        states_TW: Tensor,
        weight_VW: Tensor,
        bias_V: Tensor | None,  # It is an argument only so that autograd gives it a gradient.
        ids_T: Tensor,
        chosen: ChosenLogprobs,
        needs_backward: bool,
    ) -> tuple[Tensor, Tensor]:
        """Return the log-probability of each token in `ids_T` and each entropy, computing the logits chunk by chunk.

        `chosen` holds the LM head, the temperature and the chunk size. If `needs_backward`, this also saves d logp / d
        states for a frozen head, or the first chunk's d logp / d logits for a trained head.
        """
        ctx.chosen = chosen
        ctx.is_frozen = not weight_VW.requires_grad
        ctx.chunks = _slices(len(ids_T), chosen.chunk_tokens)
        ctx.state_slopes = []  # with a frozen head: d logp / d states, for each chunk
        ctx.saved_slopes_CV = None  # with a trained head: the first chunk's slopes
        logps: list[Tensor] = []
        entropies: list[Tensor] = []
        for chunk in reversed(ctx.chunks):  # The chunk that is saved comes last, and is a full one.
            logp_C, entropy_C, slopes_CV = chosen.forward_chunk(states_TW[chunk], ids_T[chunk])
            logps.insert(0, logp_C)
            entropies.insert(0, entropy_C)
            if needs_backward and ctx.is_frozen:
                ctx.state_slopes.insert(0, linear(slopes_CV, weight_VW.T))
            elif needs_backward and chunk.start == 0:
                ctx.saved_slopes_CV = slopes_CV
            del slopes_CV  # Free this chunk before the next one is allocated.
        ctx.save_for_backward(states_TW, weight_VW, ids_T)
        ctx.set_materialize_grads(False)  # An output that the loss does not use gets the gradient None.
        return torch.cat(logps), torch.cat(entropies)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        """Return the gradients of the hidden states and of the LM head's weight and bias.

        `gradients` are those of the log-probabilities and of the entropies, or None for one that the loss does not use.
        Where the forward pass has not saved the derivative that is needed, the logits are recomputed chunk by chunk.
        """
        states_TW, weight_VW, ids_T = ctx.saved_tensors
        grad_logp_T, grad_entropy_T = gradients
        if grad_logp_T is None:
            grad_logp_T = torch.zeros_like(ids_T, dtype=torch.float32)

        # d loss / d logits = factor * slopes
        factor_T1 = grad_logp_T[:, None]
        if grad_entropy_T is not None:
            factor_T1 = torch.ones_like(factor_T1)  # The slopes below are then d loss / d logits itself.
            ctx.state_slopes = []
            ctx.saved_slopes_CV = None
        elif ctx.is_frozen:
            return factor_T1 * torch.cat(ctx.state_slopes), None, None, None, None, None

        state_slopes = []
        grad_weight_VW = None
        grad_bias_V = None
        for chunk in ctx.chunks:
            states_CW, ids_C, factor_C1 = states_TW[chunk], ids_T[chunk], factor_T1[chunk]
            if grad_entropy_T is not None:
                slopes_CV = ctx.chosen.logit_gradient(states_CW, ids_C, grad_logp_T[chunk], grad_entropy_T[chunk])
            elif ctx.saved_slopes_CV is not None:
                slopes_CV = ctx.saved_slopes_CV
                ctx.saved_slopes_CV = None
            else:
                _, _, slopes_CV = ctx.chosen.forward_chunk(states_CW, ids_C)
            state_slopes.append(linear(slopes_CV, weight_VW.T))
            if not ctx.is_frozen:
                scaled_states_CW = (factor_C1 * states_CW).to(slopes_CV.dtype)
                if grad_weight_VW is None:
                    grad_weight_VW = slopes_CV.T @ scaled_states_CW
                else:
                    grad_weight_VW.addmm_(slopes_CV.T, scaled_states_CW)
            if ctx.needs_input_grad[2]:  # The bias is trained.
                chunk_sum_V = (factor_C1.T.to(slopes_CV.dtype) @ slopes_CV)[0]
                grad_bias_V = chunk_sum_V if grad_bias_V is None else grad_bias_V + chunk_sum_V
            del slopes_CV  # Free this chunk before the next one is allocated.
        return factor_T1 * torch.cat(state_slopes), grad_weight_VW, grad_bias_V, None, None, None


class _MatmulIntoTotal(torch.autograd.Function):
    """The matmul of `Head.with_summed_gradient`. Its backward pass adds the weight's gradient to `total`."""

    @staticmethod
    def forward(ctx: Any, states_CW: Tensor, weight_VW: Tensor, total: list[Tensor]) -> Tensor:
        """Return `states_CW @ weight_VW.T`. The backward pass will add the weight's gradient into `total[0]`."""
        ctx.save_for_backward(states_CW, weight_VW)
        ctx.total = total
        return linear(states_CW, weight_VW)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        """Return the hidden states' gradient. Add the weight's gradient in place to the running sum `ctx.total[0]`.

        Autograd gets no gradient for the weight from here.
        """
        states_CW, weight_VW = ctx.saved_tensors
        (grad_logits_CV,) = gradients
        if ctx.total:
            ctx.total[0].addmm_(grad_logits_CV.T, states_CW)
        else:
            ctx.total.append(grad_logits_CV.T @ states_CW)
        return linear(grad_logits_CV, weight_VW.T), None, None


class _TotalAsGradient(torch.autograd.Function):
    """The identity on the head's weight. Its backward pass runs after that of every matmul that used the weight."""

    @staticmethod
    def forward(ctx: Any, weight_VW: Tensor, total: list[Tensor]) -> Tensor:
        """Return the weight unchanged. The backward pass will return the sum in the list `total` as its gradient."""
        ctx.set_materialize_grads(False)
        ctx.total = total
        return weight_VW.view_as(weight_VW)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor, None]:
        """Pop and return the weight's gradient, which the matmuls' backward passes have summed in `ctx.total`."""
        assert gradients[0] is None, "only _MatmulIntoTotal may use this weight"
        return ctx.total.pop(), None

"""The start-up check of vLLM's LoRA support: with a random adapter, its log-probabilities must match the trainer's.

On some layers vLLM silently ignores an adapter, or applies it wrongly. The log-probability gap of a training step does
not show this while the adapter is still small. So each kind of layer is tested alone, with an adapter that is large
enough to have a clear effect.

Shapes: T completion tokens, V vocabulary.
"""

import contextlib
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from oneloop.engines.engine import Completion, Request
from oneloop.engines.vllm.staged_adapter import Factors
from oneloop.models.head import tempered_logprobs
from oneloop.models.network import Network
from oneloop.runtime import ranks

PROMPTS = ("The river ran low", "Two and two make", "def main(): return", "Once, in a town")
PROMPT_TOKENS = 8
NEW_TOKENS = 8
# These are the sizes of the adapter's output relative to its input. The first one with a clear effect decides.
SCALES = (0.1, 0.5, 2.5)
MIN_CLEAR_EFFECT = 0.02  # in nats per token
# The gap may be NOISE_FACTOR times the base model's gap, plus ERROR_SHARE times the adapter's effect.
NOISE_FACTOR = 3
ERROR_SHARE = 0.1

# A function that samples from vLLM with these LoRA matrices as its adapter. With none, it samples from the base model.
Sampler = Callable[[Factors, Sequence[Request]], list[Completion]]


class _Measurement(NamedTuple):
    """Two differences between log-probabilities, with one adapter.

    Both are medians over tokens, since in bf16 a router may choose other experts for a few tokens.
    """

    gap: float  # between vLLM and the trainer
    effect: float  # between the trainer with the adapter and the trainer without it


def first_unserved_layer(network: Network, sample: Sampler) -> str | None:
    """Return the name of a layer on which vLLM gets a LoRA adapter wrong, or None. All ranks must call this.

    Each kind of layer, such as `q_proj`, gets a random adapter in turn, and vLLM's log-probabilities are compared with
    the trainer's. The result is the first layer of a kind that fails. `sample` loads LoRA matrices into vLLM, and
    samples with them.
    """
    requests = [Request(network.spec.tokenizer.encode(text)[:PROMPT_TOKENS], seed) for seed, text in enumerate(PROMPTS)]
    noise = _measure(network, {}, requests, sample).gap
    layers_by_kind = defaultdict[str, list[str]](list)
    for layer in network.shapes.adapted:
        kind = layer.rpartition(".")[2]
        layers_by_kind[kind].append(layer)

    for layers in layers_by_kind.values():
        for scale in SCALES:
            gap, effect = _measure(network, _random_factors(network, layers, scale), requests, sample)
            if effect > max(MIN_CLEAR_EFFECT, 4 * NOISE_FACTOR * noise):
                break
        allowed_gap = NOISE_FACTOR * noise + ERROR_SHARE * effect + 1e-4
        if not gap <= allowed_gap:  # A gap of NaN fails too.
            return layers[0]
    return None


def zero_factors(network: Network) -> Factors:
    """Return LoRA matrices (A, B) of zeros for every adapted layer, by its name: an adapter that has no effect."""
    zeros = functools.partial(torch.zeros, device=network.device, dtype=network.dtype)
    rank = network.shapes.rank
    factors: Factors = {}
    for layer in network.shapes.adapted:
        module = network.model.get_submodule(layer)
        factors[layer] = zeros(rank, module.in_features), zeros(module.out_features, rank)
    return factors


def _measure(network: Network, factors: Factors, requests: Sequence[Request], sample: Sampler) -> _Measurement:
    """Sample from vLLM with the LoRA matrices `factors`, and return two median absolute log-probability differences.

    `gap` is between vLLM and the trainer, both with these matrices. `effect` is between the trainer with them and
    without them. All ranks must call this, and all get the result of the rank with the largest gap.
    """
    completions = sample(factors, requests)
    vllm_logp_T = torch.tensor([logprob for completion in completions for logprob in completion.logprobs])
    with _adapter_as_hooks(network.model, factors):
        adapted_logp_T = _trainer_logprobs(network, requests, completions)
    base_logp_T = _trainer_logprobs(network, requests, completions) if factors else adapted_logp_T
    gap = (vllm_logp_T - adapted_logp_T).abs().median().item()
    effect = (base_logp_T - adapted_logp_T).abs().median().item()
    measurements = ranks.all_gather(_Measurement(gap, effect))
    return max(measurements, key=lambda measurement: (math.isnan(measurement.gap), measurement))  # NaN is the worst.


@torch.no_grad()
def _trainer_logprobs(network: Network, requests: Sequence[Request], completions: Sequence[Completion]) -> Tensor:
    """Return the trainer's log-probability of each completion token, at temperature 1, as one flat tensor on the CPU.

    The trained LoRA adapter is turned off for this. Any forward hooks, such as those of a test adapter, still apply.
    """
    pairs = [(request.prompt_ids, completion.ids) for request, completion in zip(requests, completions, strict=True)]
    ids_T = torch.tensor([token for _, ids in pairs for token in ids], device=network.device)
    with network.without_adapter(), torch.compiler.set_stance("force_eager"):
        logits_TV = network.forward_packed(pairs, lambda states, head: head(states))
    logp_TV = tempered_logprobs(logits_TV, 1.0)
    return logp_TV.gather(1, ids_T[:, None])[:, 0].float().cpu()


def _random_factors(network: Network, layers: Sequence[str], scale: float) -> Factors:
    """Return random LoRA matrices (A, B) by layer name, whose output is about `scale` times as large as their input.

    The seed is fixed, so every rank gets the same matrices.
    """
    generator = torch.Generator().manual_seed(0)
    rank = network.shapes.rank
    factors: Factors = {}
    for layer in layers:
        module = network.model.get_submodule(layer)
        a = torch.randn(rank, module.in_features, generator=generator) / module.in_features**0.5
        b = torch.randn(module.out_features, rank, generator=generator) * scale / rank**0.5
        factors[layer] = a.to(network.device, network.dtype), b.to(network.device, network.dtype)
    return factors


@contextlib.contextmanager
def _adapter_as_hooks(model: nn.Module, factors: Factors) -> Iterator[None]:
    """For the block, add the output of the LoRA matrices `factors` to their layers' outputs, through forward hooks.

    `factors` has (A, B) by layer name. The model's weights stay as they are.
    """
    with contextlib.ExitStack() as hooks:
        for layer, (a, b) in factors.items():
            hook = functools.partial(_add_lora_output, a, b)
            hooks.enter_context(model.get_submodule(layer).register_forward_hook(hook))
        yield


def _add_lora_output(a: Tensor, b: Tensor, module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    """Return a linear layer's output plus that of the LoRA matrices. With `a` and `b` bound, this is a forward hook."""
    return output + (inputs[0].to(a.dtype) @ a.T @ b.T).to(output.dtype)

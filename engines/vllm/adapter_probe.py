"""The start-up probe of vLLM's adapters: with a random adapter, its log-probabilities must be the trainer's.

vLLM passes over the adapter of some layers, or applies it wrongly, and says neither. A training step's gap does not
show that while the adapter is still small. So each kind of layer is tried alone, with an adapter large enough to see.
"""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn

from oneloop.engines.engine import Completion, Request
from oneloop.engines.vllm.staged_adapter import Factors
from oneloop.models.head import tempered_logprobs
from oneloop.models.network import Network
from oneloop.runtime import ranks

PROMPTS = ("The river ran low", "Two and two make", "def main(): return", "Once, in a town")
PROMPT_TOKENS, NEW_TOKENS = 8, 8
SCALES = (0.1, 0.5, 2.5)  # of the adapter's output over its input. The first whose effect can be seen decides.
LEAST_EFFECT = 0.02  # nats a token
NOISE_FACTOR = 3  # The gap may be this many times that of the base model,
ERROR_SHARE = 0.1  # and this share of the adapter's effect on top.

# Has vLLM sample with these factors as its adapter. Without any, it samples from the base.
Sampler = Callable[[Factors, Sequence[Request]], list[Completion]]


def first_unserved_layer(network: Network, sample: Sampler) -> str | None:
    """A layer of the first kind whose adapter vLLM gets wrong. Collective."""
    requests = [Request(network.spec.tokenizer.encode(text)[:PROMPT_TOKENS], seed) for seed, text in enumerate(PROMPTS)]
    noise, _ = _gap_and_effect(network, {}, requests, sample)
    by_kind = defaultdict[str, list[str]](list)
    for layer in network.shapes.adapted:
        by_kind[layer.rpartition(".")[2]].append(layer)
    for layers in by_kind.values():
        for scale in SCALES:
            gap, effect = _gap_and_effect(network, _random_factors(network, layers, scale), requests, sample)
            if effect > max(LEAST_EFFECT, 4 * NOISE_FACTOR * noise):
                break
        if not gap <= NOISE_FACTOR * noise + ERROR_SHARE * effect + 1e-4:
            return layers[0]
    return None


def zero_factors(network: Network) -> Factors:
    """An adapter that has no effect."""
    zeros, factors = functools.partial(torch.zeros, device=network.device, dtype=network.dtype), Factors()
    for layer in network.shapes.adapted:
        module, rank = network.model.get_submodule(layer), network.shapes.rank
        factors[layer] = zeros(rank, module.in_features), zeros(module.out_features, rank)
    return factors


def _gap_and_effect(
    network: Network, factors: Factors, requests: Sequence[Request], sample: Sampler
) -> tuple[float, float]:
    """How far vLLM's log-probabilities are from the trainer's, and how far the adapter moves the trainer's.

    Both are medians over tokens, since in bf16 a router may choose other experts for a few. All ranks get the same.
    """
    completions = sample(factors, requests)
    sampled_T = torch.tensor([value for completion in completions for value in completion.logprobs])
    with _added(network.model, factors):
        adapted_T = _logprobs(network, requests, completions)
    base_T = _logprobs(network, requests, completions) if factors else adapted_T
    gap, effect = ((other_T - adapted_T).abs().median().item() for other_T in (sampled_T, base_T))
    return max(ranks.all_gather((gap, effect)))


@torch.no_grad()
def _logprobs(network: Network, requests: Sequence[Request], completions: Sequence[Completion]) -> Tensor:
    """Of the base model with any hooks, on the host."""
    pairs = [(request.prompt_ids, completion.ids) for request, completion in zip(requests, completions, strict=True)]
    ids_T = torch.tensor([token for _, ids in pairs for token in ids], device=network.device)
    with network.without_adapter(), torch.compiler.set_stance("force_eager"):
        logits_TV = network.forward_packed(pairs, lambda states, head: head(states))
    return tempered_logprobs(logits_TV, 1.0).gather(1, ids_T[:, None])[:, 0].float().cpu()


def _random_factors(network: Network, layers: Sequence[str], scale: float) -> Factors:
    generator, rank, factors = torch.Generator().manual_seed(0), network.shapes.rank, Factors()
    for layer in layers:
        module = network.model.get_submodule(layer)
        a = torch.randn(rank, module.in_features, generator=generator) / module.in_features**0.5
        b = torch.randn(module.out_features, rank, generator=generator) * scale / rank**0.5
        factors[layer] = a.to(network.device, network.dtype), b.to(network.device, network.dtype)
    return factors


@contextlib.contextmanager
def _added(model: nn.Module, factors: Factors) -> Iterator[None]:
    """Add the adapter with hooks, so that the trained weights stay as they are."""
    with contextlib.ExitStack() as hooks:
        for layer, (a, b) in factors.items():

            def add(_: nn.Module, inputs: tuple[Tensor, ...], output: Tensor, a: Tensor = a, b: Tensor = b) -> Tensor:
                return output + (inputs[0].to(a.dtype) @ a.T @ b.T).to(output.dtype)

            hooks.enter_context(model.get_submodule(layer).register_forward_hook(add))
        yield

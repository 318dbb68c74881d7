"""The built-in engine's fallback decoder, for models that run on the `padded` attention backend.

Shapes: B unfinished samples, V vocabulary.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from oneloop.models.network import Network
from oneloop.models.packed.attn_backend import MODEL_ERRORS, TOLERANCE
from oneloop.runtime import ranks
from oneloop.runtime.errors import summarize_error

CACHE_NAMES = ("cache", "past_key_values", "cache_params")  # what models call the cache that they take and return


class StockDecoder:
    """Runs the unmodified transformers model one token at a time, with the methods of `SharedPromptDecoder`.

    It takes the samples of a single prompt, so nothing needs padding. If `uses_cache` is false, each step runs the
    model over all tokens so far.
    """

    def __init__(self, network: Network, uses_cache: bool) -> None:
        """Set up token-by-token decoding with the unmodified transformers model.

        If `uses_cache` is false, the model's own cache is not used, and each step runs over all tokens so far.
        """
        self.network = network
        self.uses_cache = uses_cache
        self.cache_kwargs: dict[str, Any] = {}  # the model's own cache, under the name of its argument
        self.cached_ids: list[int] = []  # the prompt, and a 0 for each later token. Position ids follow from these.
        self.all_tokens = torch.empty(1, 0, dtype=torch.long, device=network.device)  # used only without a cache

    def prefill(self, prompts: Sequence[Sequence[int]], prompt_index_B: Tensor) -> Tensor:
        """Run the model over the one prompt, copy its cache for each sample, and return the logits [samples, vocab].

        `prompts` must hold exactly one prompt, and `prompt_index_B` has a 0 for each sample.
        """
        (prompt,) = prompts
        logits_1V = self._next_logits(torch.tensor([prompt], device=self.network.device))
        self.keep_rows(prompt_index_B)  # This repeats the prompt's row for each sample.
        self.cached_ids = list(prompt)
        return logits_1V[prompt_index_B]

    def step(self, tokens_B: Tensor) -> Tensor:
        """Append each sample's newest token, run the model, and return the logits [batch, vocab] for the next token."""
        logits_BV = self._next_logits(tokens_B[:, None])
        self.cached_ids.append(0)
        return logits_BV

    def keep_rows(self, rows: Tensor) -> None:
        """Keep only the samples at these batch indices, in the KV cache or the stored tokens. An index may repeat."""
        for cache in self.cache_kwargs.values():
            cache.reorder_cache(rows)
        if not self.uses_cache:
            self.all_tokens = self.all_tokens[rows]

    def _next_logits(self, new_tokens: Tensor) -> Tensor:
        """Append these tokens [batch, any length] to the samples, and return the last position's logits [batch, vocab].

        With `uses_cache`, only the new tokens are run, and the cache that the model returns is stored. A model that
        returns none raises `NotImplementedError`. Without `uses_cache`, all tokens so far are run again.
        """
        network = self.network
        if not self.uses_cache:
            self.all_tokens = torch.cat([self.all_tokens, new_tokens], 1)
            output = network.model(**network.stock_inputs(self.all_tokens), use_cache=False)
            return network.head(output.logits[:, -1])
        inputs = network.stock_inputs(new_tokens, self.cached_ids)
        output = network.model(**inputs, use_cache=True, **self.cache_kwargs)
        self.cache_kwargs = {name: output[name] for name in CACHE_NAMES if name in output}
        if not self.cache_kwargs:
            raise NotImplementedError("it returns no cache")
        return network.head(output.logits[:, -1])


def has_usable_cache(network: Network) -> bool:
    """Whether the transformers model decodes the same logits with its own KV cache as without it.

    This runs a few forward passes, and warns once that sampling is slow if the cache fails.
    """
    problem = _find_cache_problem(network)
    if problem:
        ranks.print0_once(f"warning: sampling is slow, since {network.spec.name} has no usable cache ({problem}).")
    return not problem


def _find_cache_problem(network: Network) -> str | None:
    """Decode a few tokens with and without the model's KV cache, and return None if the logits agree within tolerance.

    Otherwise return a phrase with their relative difference, or with the error that the cache caused.
    """
    expected_BV = _trial_logits(network, uses_cache=False)
    try:
        actual_BV = _trial_logits(network, uses_cache=True)
        relative_error = (actual_BV - expected_BV).norm() / expected_BV.norm()
    except MODEL_ERRORS as error:
        return summarize_error(error)
    if relative_error <= TOLERANCE[network.dtype]:
        return None
    return f"its logits are {relative_error:.1%} off"


def _trial_logits(network: Network, uses_cache: bool) -> Tensor:
    """Decode two fixed tokens after a fixed prompt, with or without the model's KV cache, and return the last logits.

    Three samples share the prompt, and one is dropped after its first token. The result is [2, vocab], with each row's
    mean subtracted.
    """
    decoder = StockDecoder(network, uses_cache)
    tokens = torch.arange(1, 4, device=network.device)
    decoder.prefill([range(4, 12)], torch.zeros_like(tokens))
    decoder.step(tokens)
    kept_rows = torch.arange(1, 3, device=network.device)
    decoder.keep_rows(kept_rows)
    logits_BV = decoder.step(tokens[:2])
    return logits_BV - logits_BV.mean(-1, keepdim=True)

"""Continuous batching in the built-in engine, for multi-turn episodes and for samples in flight.

A request may join the batch at any step, and continues from the KV cache of its episode's previous turn.

Shapes: B unfinished samples, V vocabulary.
"""

import random
from array import array
from collections import deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from oneloop.engines.builtin.decoding import (
    has_stopped,
    record_kept_sets,
    sample_next_tokens,
    sampling_logprobs,
    token_generator,
)
from oneloop.engines.builtin.histories import CachedHistory, EpisodeDecoder, prefill_histories
from oneloop.engines.engine import Completion, Engine, Request, Sampling, Stream
from oneloop.models.network import Network
from oneloop.models.packed.packing import MIN_SHARED_PREFIX, common_prefix_length
from oneloop.records import KeptSets

PREFIX_CACHE_SIZE = 16


class _RunningSample(NamedTuple):
    """A request that is being decoded, with the tokens that it has so far."""

    episode_key: int
    prompt: np.ndarray
    max_new_tokens: int
    sampling: Sampling
    generator: random.Random
    ids: "array[int]"
    logprobs: "array[float]"
    kept_sets: KeptSets | None

    def completion(self, truncated: bool) -> Completion:
        """Return the tokens so far as a completion."""
        return Completion(self.ids, self.logprobs, truncated, self.kept_sets)


class _PendingPrefill(NamedTuple):
    """A prompt that needs a forward pass, with its longest cached prefix if it has one."""

    prompt: np.ndarray
    prefix: CachedHistory | None


class TorchStream(Stream):
    """The running batch of `TorchEngine.stream`, and the KV caches of episodes that are between two turns."""

    def __init__(self, engine: Engine, network: Network, sampling: Sampling, prefill_tokens: int) -> None:
        """Set up an empty batch for continuous batching. A prefill pass takes about `prefill_tokens` prompt tokens."""
        self.engine = engine  # It has the counters of prefilled tokens and of decoding iterations.
        self.network = network
        self.sampling = sampling
        self.prefill_tokens = prefill_tokens  # about how many prompt tokens one forward pass may take
        self.decoder = EpisodeDecoder(network)
        self.running: list[_RunningSample] = []  # in the order of the decoder's rows
        self.logits_BV = torch.empty(0)  # for the next token of each running sample
        self.between_turns: dict[int, CachedHistory] = {}  # by episode
        # Recent first-turn prompts and their common prefixes are kept for the episodes that start a moment later.
        self.prefix_cache = deque[CachedHistory](maxlen=PREFIX_CACHE_SIZE)

    @torch.inference_mode()
    def __call__(self, requests: Mapping[int, Request]) -> dict[int, Completion]:
        """Prefill and add these requests, sample one token for each running sample, and return finished completions.

        Both dicts are keyed by episode. A finished sample leaves the batch, and its KV cache is kept for the episode's
        next turn.
        """
        if requests:
            self._add_requests(requests)
        if not self.running:
            return {}
        uniforms = [sample.generator.random() for sample in self.running]
        logp_BV = sampling_logprobs(self.logits_BV, self.sampling)
        tokens_B, logprob_B = sample_next_tokens(logp_BV, uniforms, self.sampling)
        if self.sampling.reports_kept_sets:
            record_kept_sets(logp_BV, [sample.kept_sets for sample in self.running])
        self.engine.decode_steps += 1
        tokens = tokens_B.tolist()
        logprobs = logprob_B.tolist()

        finished = {}
        kept_rows = []
        for row, sample in enumerate(self.running):
            sample.ids.append(tokens[row])
            sample.logprobs.append(logprobs[row])
            stopped = has_stopped(sample.ids, self.network, sample.sampling)
            if stopped or len(sample.ids) == sample.max_new_tokens:
                finished[sample.episode_key] = sample.completion(truncated=not stopped)
                cached_ids = np.concatenate([sample.prompt, sample.ids])[:-1]  # The model has not read the last token.
                self.between_turns[sample.episode_key] = self.decoder.copy_history(row, cached_ids)
            else:
                kept_rows.append(row)

        if finished:
            old_rows = self.decoder.keep_rows(kept_rows)
            self.running = [self.running[row] for row in old_rows]
            tokens_B = tokens_B[old_rows]
        if self.running:
            self.logits_BV = self.decoder.step(tokens_B)
        return finished

    @torch.inference_mode()
    def pause(self, keys: Collection[int]) -> dict[int, Completion]:
        """Take the samples with these keys out of the batch, free their KV caches, and return their tokens so far."""
        for key in keys:
            self.between_turns.pop(key, None)
        paused = {sample.episode_key: sample.completion(False) for sample in self.running if sample.episode_key in keys}
        if paused:
            kept_rows = [row for row, sample in enumerate(self.running) if sample.episode_key not in paused]
            old_rows = self.decoder.keep_rows(kept_rows)
            self.running = [self.running[row] for row in old_rows]
            self.logits_BV = self.logits_BV[old_rows]
        return paused

    def _add_requests(self, requests: Mapping[int, Request]) -> None:
        """Prefill the requests' prompts, and append the requests, which are keyed by episode, to the running batch.

        A prompt continues from the KV cache of its episode's previous turn if it can. The other prompts, and any long
        prefix that they share, are also stored in the prefix cache.
        """
        prompts = [np.array(request.prompt_ids, np.int32) for request in requests.values()]
        previous_turns = [self._pop_previous_turn(key, prompt) for key, prompt in zip(requests, prompts, strict=True)]
        starting = [index for index, previous in enumerate(previous_turns) if previous is None]
        if starting:
            self._cache_common_prefix([prompts[index] for index in starting])
        histories = self._prefill(prompts, previous_turns)
        self._add_to_prefix_cache([histories[index] for index in starting])

        self.decoder.add_rows(histories)
        logits = [history.logits_V[None] for history in histories if history.logits_V is not None]
        if self.running:
            logits.insert(0, self.logits_BV)
        self.logits_BV = torch.cat(logits)
        for (episode_key, request), prompt in zip(requests.items(), prompts, strict=True):
            max_new_tokens = request.max_new_tokens or self.sampling.max_new_tokens
            sampling = request.sampling or self.sampling
            kept_sets = KeptSets.joined() if self.sampling.reports_kept_sets else None
            generator = token_generator(request)
            self.running.append(
                _RunningSample(
                    episode_key, prompt, max_new_tokens, sampling, generator, array("i"), array("f"), kept_sets
                )
            )

    def _pop_previous_turn(self, episode_key: int, prompt: np.ndarray) -> CachedHistory | None:
        """Pop the KV cache of the episode's previous turn. Return it if `prompt` can continue from it, else None."""
        history = self.between_turns.pop(episode_key, None)
        if history is not None and _is_usable_prefix(history, prompt):
            return history
        return None

    def _cache_common_prefix(self, prompts: Sequence[np.ndarray]) -> None:
        """Prefill the tokens that all these prompts start with, such as tool schemas, and add them to the prefix cache.

        Nothing happens if they are fewer than 16.
        """
        length = min(common_prefix_length(prompts[0], prompt) for prompt in prompts)
        if length >= MIN_SHARED_PREFIX:
            self.prefix_cache.extend(self._prefill([prompts[0][:length]], [None]))

    def _add_to_prefix_cache(self, histories: Sequence[CachedHistory]) -> None:
        """Add the last 15 distinct prefilled prompts in `histories` to the prefix cache, unless they are already in it.

        The cache holds 16 entries and drops its oldest, so one more entry, such as their common prefix, can stay.
        """
        distinct = list({id(history): history for history in histories}.values())
        for history in distinct[-(PREFIX_CACHE_SIZE - 1) :]:
            if not any(history is cached for cached in self.prefix_cache):
                self.prefix_cache.append(history)

    def _prefill(
        self, prompts: Sequence[np.ndarray], previous_turns: Sequence[CachedHistory | None]
    ) -> list[CachedHistory]:
        """Return each prompt's KV cache and next-token logits, computing each distinct prompt only once.

        A prompt continues from its entry of `previous_turns` (the KV cache of its episode's last turn), or else from
        its longest prefix in the prefix cache. The number of computed tokens is added to the counter `prefilled`.
        """
        distinct = {
            prompt.tobytes(): (prompt, previous) for prompt, previous in zip(prompts, previous_turns, strict=True)
        }
        histories: dict[bytes, CachedHistory] = {}
        passes: dict[tuple[bool, int], list[_PendingPrefill]] = {}
        num_new_tokens = 0
        for prompt_bytes, (prompt, previous_turn) in distinct.items():
            prefix = previous_turn or _longest_usable_prefix(self.prefix_cache, prompt)
            num_cached = len(prefix.ids) if prefix else 0
            if prefix and num_cached == len(prompt):
                histories[prompt_bytes] = prefix
                continue
            num_new_tokens += len(prompt) - num_cached
            # In one forward pass, either all prompts have a cached prefix or none has.
            pass_key = (prefix is not None, num_new_tokens // self.prefill_tokens)
            passes.setdefault(pass_key, []).append(_PendingPrefill(prompt, prefix))

        for batch in passes.values():
            prefixes = [pending.prefix for pending in batch if pending.prefix]
            for history in prefill_histories(self.network, prefixes, [pending.prompt for pending in batch]):
                histories[history.ids.tobytes()] = history
        self.engine.prefilled += num_new_tokens
        return [histories[prompt.tobytes()] for prompt in prompts]


def _longest_usable_prefix(histories: Iterable[CachedHistory], prompt: np.ndarray) -> CachedHistory | None:
    """Return the longest of these cached token sequences from whose KV cache the prompt can continue, or else None."""
    usable = [history for history in histories if _is_usable_prefix(history, prompt)]
    return max(usable, key=lambda history: len(history.ids), default=None)


def _is_usable_prefix(history: CachedHistory, prompt: np.ndarray) -> bool:
    """Whether the prompt starts with the cached tokens `history.ids`, and its prefill can continue from their KV cache.

    It cannot if the rest of the prompt has an image, or if there is no rest and no next-token logits were cached.
    """
    length = len(history.ids)
    if common_prefix_length(history.ids, prompt) < length:
        return False
    if (prompt[length:] < 0).any():  # Negative ids are an image, which must be in one pass with all tokens before it.
        return False
    # The next token's logits must come from a pass over new tokens, or from the history.
    return length < len(prompt) or history.logits_V is not None

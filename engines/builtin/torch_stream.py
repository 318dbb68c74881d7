"""The built-in engine for episodes: a request joins the batch at any step, and goes on from its last turn's cache.

Shapes: B live samples, V vocabulary.
"""

import random
from array import array
from collections import deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from oneloop.engines.builtin.decoding import choose, has_stopped
from oneloop.engines.builtin.histories import CachedHistory, Slots, extended
from oneloop.engines.engine import Completion, Request, Sampling
from oneloop.models.network import Network
from oneloop.models.packed.packing import MIN_COMMON_START, shared_length

RECENT = 16  # first prompts and common starts that are kept for the episodes that come a moment later


class _Live(NamedTuple):
    key: int
    prompt: np.ndarray
    limit: int
    uniforms: random.Random
    ids: "array[int]"
    logprobs: "array[float]"


class TorchStream:
    def __init__(self, network: Network, sampling: Sampling, prefill_tokens: int) -> None:
        self.network, self.sampling, self.prefill_tokens, self.prefilled = network, sampling, prefill_tokens, 0
        self.slots, self.live, self.logits_BV = Slots(network), list[_Live](), torch.empty(0)
        self.resting: dict[int, CachedHistory] = {}  # by episode, between its turns
        self.recent = deque[CachedHistory](maxlen=RECENT)

    @torch.inference_mode()
    def step(self, requests: Mapping[int, Request]) -> dict[int, Completion]:
        """One token for each live sample."""
        if requests:
            self._admit(requests)
        if not self.live:
            return {}
        tokens_B, logprob_B = choose(self.logits_BV, [live.uniforms.random() for live in self.live], self.sampling)
        finished, going = {}, []
        for row, (live, token, logprob) in enumerate(
            zip(self.live, tokens_B.tolist(), logprob_B.tolist(), strict=True)
        ):
            live.ids.append(token)
            live.logprobs.append(logprob)
            if (has_ended := has_stopped(live.ids, self.network, self.sampling)) or len(live.ids) == live.limit:
                finished[live.key] = Completion(live.ids, live.logprobs, truncated=not has_ended)
                self.resting[live.key] = self.slots.history(row, np.concatenate([live.prompt, live.ids])[:-1])
            else:
                going.append(row)
        if finished:
            order = self.slots.keep(going)
            self.live, tokens_B = [self.live[row] for row in order], tokens_B[order]
        if self.live:
            self.logits_BV = self.slots.step(tokens_B)
        return finished

    def _admit(self, requests: Mapping[int, Request]) -> None:
        prompts = [np.array(request.prompt_ids, np.int32) for request in requests.values()]
        pasts = [_longest(prompt, [self.resting.pop(key, None)]) for key, prompt in zip(requests, prompts, strict=True)]
        if fresh := [prompt for prompt, past in zip(prompts, pasts, strict=True) if not past]:
            common = min(shared_length(fresh[0], prompt) for prompt in fresh)  # such as the tools' schemas
            if common >= MIN_COMMON_START:
                self.recent.extend(self._computed([fresh[0][:common]], [None]))
        histories = self._computed(prompts, pasts)
        firsts = {id(history): history for history, past in zip(histories, pasts, strict=True) if not past}
        self.recent.extend(h for h in list(firsts.values())[1 - RECENT :] if not any(h is own for own in self.recent))
        self.slots.join(histories)
        logits = [self.logits_BV] * bool(self.live) + [h.logits_V[None] for h in histories if h.logits_V is not None]
        self.logits_BV = torch.cat(logits)
        for (key, request), prompt in zip(requests.items(), prompts, strict=True):
            limit = request.max_new_tokens or self.sampling.max_new_tokens
            self.live.append(_Live(key, prompt, limit, random.Random(request.seed), array("i"), array("f")))

    def _computed(self, prompts: Sequence[np.ndarray], pasts: Sequence[CachedHistory | None]) -> list[CachedHistory]:
        """Each distinct prompt once, from the longest history that it continues."""
        done, passes = (
            dict[bytes, CachedHistory](),
            dict[tuple[bool, int], list[tuple[np.ndarray, CachedHistory | None]]](),
        )
        tokens = 0
        for name, (prompt, own) in {p.tobytes(): (p, own) for p, own in zip(prompts, pasts, strict=True)}.items():
            past = own or _longest(prompt, self.recent)
            if past and len(past.ids) == len(prompt):
                done[name] = past
                continue
            tokens += len(prompt) - (len(past.ids) if past else 0)
            passes.setdefault((bool(past), tokens // self.prefill_tokens), []).append((prompt, past))
        for members in passes.values():
            histories = extended(self.network, [past for _, past in members if past], [ids for ids, _ in members])
            done |= {history.ids.tobytes(): history for history in histories}
        self.prefilled += tokens
        return [done[prompt.tobytes()] for prompt in prompts]


def _longest(prompt: np.ndarray, histories: Sequence[CachedHistory | None]) -> CachedHistory | None:
    def serves(history: CachedHistory) -> bool:
        is_start = shared_length(history.ids, prompt) == len(history.ids)
        is_start &= bool((prompt[len(history.ids) :] >= 0).all())  # an image is read in one pass with all before it
        return is_start and (len(history.ids) < len(prompt) or history.logits_V is not None)

    return max(filter(serves, filter(None, histories)), key=lambda history: len(history.ids), default=None)

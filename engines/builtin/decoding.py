"""KV caches for the built-in engine. Each prefills a prompt once, however many samples continue it.

Shapes: B live samples, P prompts, S most samples of a prompt, L longest prompt, G key-value heads,
R query heads per key-value head, D head size, V vocabulary.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from oneloop.engines.engine import Sampling
from oneloop.models.network import Network
from oneloop.models.packed import recurrence
from oneloop.models.packed.attn_backend import MODEL_ERRORS, TOLERANCE
from oneloop.models.packed.cascade import attend_on_cpu
from oneloop.models.packed.packing import pack, places
from oneloop.models.packed.varlen import AttentionArgs
from oneloop.runtime.errors import brief

CACHE_BLOCK = 64


class SharedPromptDecoder:
    """Holds one copy of each prompt's keys, which all of its samples read in one matmul. A recurrent layer's state is
    copied for each sample.

    Keys are held in fp32, for the reason that `AttentionArgs.scores` gives.
    """

    def __init__(self, network: Network) -> None:
        self.network = network
        self.prompt_cache: dict[int, list[Tensor]] = {}  # by layer: keys and values [P, G, L, D], right-aligned
        self.own_cache: dict[int, list[Tensor]] = {}  # by layer: keys and values [B, G, capacity, D]
        self.written = 0

    def prefill(self, prompts: Sequence[Sequence[int]], owner_B: Tensor) -> Tensor:
        """`owner_B` holds each sample's prompt number, in ascending order. Returns logits [B, V]."""
        network = self.network
        rows = pack([(prompt, [0]) for prompt in prompts], True, network.device)
        self.length_P = torch.tensor([len(prompt) for prompt in prompts], device=network.device)
        self.position_P = torch.tensor(list(map(network.next_position, prompts)), device=network.device)
        self.age_L = torch.arange(max(map(len, prompts)), device=network.device).flip(0)
        indices = [torch.from_numpy(places(path)) for path in rows.paths]
        index_PL = pad_sequence(indices, batch_first=True, padding_side="left").to(network.device)

        def remember(key: Tensor, value: Tensor, rule: AttentionArgs) -> None:
            held = key.float(), value
            self.prompt_cache[rule.layer] = [t[0][:, index_PL].transpose(0, 1).contiguous() for t in held]

        over_prompts = recurrence.PackedRecurrence(rows, network.scan_kernel, remembers=True)
        states = network.picked_states(rows, remember, over_prompts)
        self.recur = recurrence.Stepping(over_prompts.windows, over_prompts.states)
        self.recur.keep(owner_B)
        self._assign(owner_B)
        return network.head(states)[owner_B]

    def keep(self, live: Tensor) -> None:
        """Drop all other samples, and the prompts that they leave without one."""
        self.own_cache = {layer: [t[live] for t in cache] for layer, cache in self.own_cache.items()}
        self.recur.keep(live)
        prompts, owner_B = self.owner_B[live].unique(return_inverse=True)
        if len(prompts) < len(self.length_P):
            self.prompt_cache = {layer: [t[prompts] for t in cache] for layer, cache in self.prompt_cache.items()}
            self.length_P, self.position_P = self.length_P[prompts], self.position_P[prompts]
        self._assign(owner_B)

    @torch.inference_mode()
    def step(self, tokens_B: Tensor) -> Tensor:
        positions_B = self.position_P[self.owner_B] + self.written
        self.written += 1
        output = self.network.backbone(tokens_B[:, None], positions_B[:, None], self._attend, self.recur)
        return self.network.head(output.last_hidden_state[:, 0])

    def _assign(self, owner_B: Tensor) -> None:
        self.owner_B = owner_B
        self.slot_B = torch.arange(len(owner_B), device=owner_B.device) - torch.searchsorted(owner_B, owner_B)
        self.slots = int(self.slot_B.max()) + 1
        self.padding_P11L = torch.where(self.age_L >= self.length_P[:, None], -torch.inf, 0.0)[:, None, None]
        self.padding_B11L = self.padding_P11L[owner_B]
        self.is_even = len(owner_B) == len(self.length_P) * self.slots  # the prompts have equally many samples

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, rule: AttentionArgs) -> Tensor:
        own_keys, own_values = self._append(rule.layer, key.float(), value)
        prompt_keys, prompt_values = self.prompt_cache[rule.layer]
        query_BGRD = query[:, :, 0].float().unflatten(1, (key.shape[1], -1))
        is_plain = not (rule.window or rule.softcap) and rule.sinks_H is None and key.shape == value.shape
        if value.is_cpu and value.dtype == torch.float32 and is_plain:
            return self._in_two_calls(query_BGRD, own_keys, own_values, rule).flatten(1, 2)[:, None]
        scores = rule.scaled(
            torch.cat([self._by_sample(self._by_prompt(query_BGRD) @ prompt_keys.mT), query_BGRD @ own_keys.mT], -1)
        )
        scores[..., : len(self.age_L)] += self.padding_B11L
        if rule.window:
            scores[..., : -rule.window] = -torch.inf
        on_prompt, on_own = rule.weights(scores, 1).to(value.dtype).split([len(self.age_L), self.written], dim=-1)
        output_BGRD = self._by_sample(self._by_prompt(on_prompt) @ prompt_values) + on_own @ own_values
        return output_BGRD.flatten(1, 2)[:, None]

    def _in_two_calls(self, query_BGRD: Tensor, own_keys: Tensor, own_values: Tensor, rule: AttentionArgs) -> Tensor:
        """The same through the CPU's attention kernel, with the two results merged by their log-sum-exps."""
        own, own_total = attend_on_cpu(query_BGRD, own_keys, own_values, scale=rule.scale)
        inputs = self._by_prompt(query_BGRD), *self.prompt_cache[rule.layer]
        shared, total = map(self._by_sample, attend_on_cpu(*inputs, attn_mask=self.padding_P11L, scale=rule.scale))
        return own.lerp_(shared, (total - own_total).sigmoid_()[..., None])

    def _by_prompt(self, values: Tensor) -> Tensor:
        """[B, G, R, x] to [P, G, S * R, x], so that a prompt's samples meet its keys at once."""
        if self.is_even:
            return values.unflatten(0, (-1, self.slots)).transpose(1, 2).flatten(2, 3)
        dense = values.new_zeros(len(self.length_P), values.shape[1], self.slots, *values.shape[2:])
        dense[self.owner_B, :, self.slot_B] = values
        return dense.flatten(2, 3)

    def _by_sample(self, values: Tensor) -> Tensor:
        dense = values.unflatten(2, (self.slots, -1))
        return dense.transpose(1, 2).flatten(0, 1) if self.is_even else dense[self.owner_B, :, self.slot_B]

    def _append(self, layer: int, key: Tensor, value: Tensor) -> list[Tensor]:
        cache = self.own_cache.get(layer) or [key[:, :, :0], value[:, :, :0]]
        if cache[0].shape[2] < self.written:
            cache = self.own_cache[layer] = [F.pad(t, (0, 0, 0, CACHE_BLOCK)) for t in cache]
        for held, new in zip(cache, (key, value), strict=True):
            held[:, :, self.written - 1] = new[:, :, 0]
        return [held[:, :, : self.written] for held in cache]


class StockDecoder:
    """For architectures on the padded path. It takes one prompt, so nothing is padded."""

    def __init__(self, network: Network, uses_cache: bool) -> None:
        self.network, self.uses_cache = network, uses_cache
        self.cache: dict[str, Any] = {}  # the model's own
        self.rows = torch.empty(1, 0, dtype=torch.long, device=network.device)  # in its place
        self.read: list[int] = []  # the prompt, and a 0 for each token behind it

    def prefill(self, prompts: Sequence[Sequence[int]], owner_B: Tensor) -> Tensor:
        (prompt,) = prompts
        logits = self._forward(torch.tensor([prompt], device=self.network.device))
        self.keep(owner_B)
        self.read = list(prompt)
        return logits[owner_B]

    def keep(self, live: Tensor) -> None:
        for cache in self.cache.values():
            cache.reorder_cache(live)
        self.rows = self.rows if self.uses_cache else self.rows[live]

    def step(self, tokens_B: Tensor) -> Tensor:
        logits = self._forward(tokens_B[:, None])
        self.read.append(0)
        return logits

    def _forward(self, tokens: Tensor) -> Tensor:
        if not self.uses_cache:
            self.rows = torch.cat([self.rows, tokens], 1)
            inputs = self.network.stock_inputs(self.rows)
            return self.network.head(self.network.model(**inputs, use_cache=False).logits[:, -1])
        output = self.network.model(**self.network.stock_inputs(tokens, self.read), use_cache=True, **self.cache)
        self.cache = {name: output[name] for name in ("cache", "past_key_values", "cache_params") if name in output}
        if not self.cache:
            raise NotImplementedError("it returns no cache")
        return self.network.head(output.logits[:, -1])


def cache_flaw(network: Network) -> str | None:
    """Why the model's own cache cannot serve samples that fork from a prompt and end at different times."""

    def logits(uses_cache: bool) -> Tensor:
        decoder, ids = StockDecoder(network, uses_cache), torch.arange(1, 4, device=network.device)
        decoder.prefill([range(4, 12)], torch.zeros_like(ids))
        decoder.step(ids)
        decoder.keep(ids[:2])
        last_BV = decoder.step(ids[:2])
        return last_BV - last_BV.mean(-1, keepdim=True)

    expected = logits(uses_cache=False)
    try:
        distance = (logits(uses_cache=True) - expected).norm() / expected.norm()
    except MODEL_ERRORS as error:
        return brief(error)
    return None if distance <= TOLERANCE[network.dtype] else f"its logits are {distance:.1%} off"


# How the built-in engine draws a token, and when a sample ends.
#
# Shapes: B live samples, V vocabulary.


def choose(logits_BV: Tensor, uniforms: list[float], sampling: Sampling) -> tuple[Tensor, Tensor]:
    """A token for each row, by inverting the cumulative distribution, and its log-probability."""
    logits_BV = logits_BV / (sampling.temperature or 1.0)
    if sampling.top_k and sampling.top_k < logits_BV.shape[1]:
        logits_BV = logits_BV.masked_fill(logits_BV < logits_BV.topk(sampling.top_k).values[:, -1:], -torch.inf)
    if sampling.top_p < 1:
        ranked, order = logits_BV.softmax(-1).sort(descending=True)
        outside = ranked.cumsum(-1) - ranked >= sampling.top_p
        logits_BV = logits_BV.masked_fill(outside.scatter(1, order, outside), -torch.inf)
    logp_BV = logits_BV.log_softmax(-1)
    if sampling.temperature == 0:
        tokens_B1 = logp_BV.argmax(-1, keepdim=True)
    else:
        total_BV = logp_BV.exp().cumsum(-1, dtype=torch.float64)
        point_B1 = total_BV.new_tensor(uniforms)[:, None] * total_BV[:, -1:]
        tokens_B1 = torch.searchsorted(total_BV, point_B1, right=True).clamp(max=logp_BV.shape[1] - 1)
    return tokens_B1[:, 0], logp_BV.gather(1, tokens_B1)[:, 0]


def has_stopped(ids: Sequence[int], network: Network, sampling: Sampling) -> bool:
    if ids[-1] in sampling.stop_ids:
        return True
    if not sampling.stop_strings:
        return False
    reach = max(len(stop.encode()) for stop in sampling.stop_strings) + 1  # a token is at least a byte
    tail = network.spec.tokenizer.decode(list(ids[-reach:]), clean_up_tokenization_spaces=False)
    return any(stop in tail for stop in sampling.stop_strings)

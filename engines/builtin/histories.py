"""The built-in engine's cache for episodes: each has a history of its own, which grows and is never read twice.

Shapes: B live samples, L tokens of a history, G key-value heads, R query heads per key-value head, D head size,
V vocabulary.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from oneloop.engines.builtin.decoding import CACHE_BLOCK
from oneloop.models.network import Network
from oneloop.models.packed import recurrence, varlen
from oneloop.models.packed.packing import Segment, pack
from oneloop.models.packed.recurrence import Stepping
from oneloop.models.packed.varlen import AttentionArgs
from oneloop.runtime.ranks import upload

# By layer: keys and values. Keys are in fp32, for the reason that `AttentionArgs.scores` gives.
Caches = dict[int, list[Tensor]]


class CachedHistory(NamedTuple):
    """What the model has computed of some ids. It is never changed, so several may go on from one."""

    ids: np.ndarray
    caches: Caches  # [G, L, D]
    recur: Stepping
    logits_V: Tensor | None = None  # behind its last token


def extended(network: Network, pasts: Sequence[CachedHistory], prompts: Sequence[np.ndarray]) -> list[CachedHistory]:
    """One pass over what each prompt adds to its past. With no `pasts`, over all of each."""
    starts = [len(past.ids) for past in pasts] or [0] * len(prompts)
    sizes = [len(prompt) - start for prompt, start in zip(prompts, starts, strict=True)]
    rows = pack([(p[start:].tolist(), [0]) for p, start in zip(prompts, starts, strict=True)], False, network.device)
    calls = varlen.calls_for(
        [Segment((range(len(prompt)),), size) for prompt, size in zip(prompts, sizes, strict=True)], network.device
    )
    caches = [defaultdict[int, list[Tensor]](list) for _ in prompts]

    def attend(query: Tensor, key: Tensor, value: Tensor, rule: AttentionArgs) -> Tensor:
        wholes = []
        for side, new in enumerate((key[0].float(), value[0])):
            for number, own in enumerate(new.split(sizes, 1)):
                earlier = [pasts[number].caches[rule.layer][side]] if pasts else []
                caches[number][rule.layer].append(torch.cat([*earlier, own], 1))
            wholes.append(torch.cat([own[rule.layer][side].transpose(0, 1) for own in caches]).to(value.dtype))
        kernel = varlen.kernel_for(network.attn_backend, query)
        return varlen.attend(kernel, calls, query[0].transpose(0, 1), wholes[0], wholes[1], rule, lean=False)[None]

    before = Stepping.joined([past.recur for past in pasts]) if pasts else None
    recur = recurrence.PackedRecurrence(rows, network.scan_kernel, remembers=True, before=before)
    firsts = [network.next_position(past.ids) for past in pasts] or starts
    rows.positions_N = upload(rows.positions + np.repeat(firsts, sizes), network.device)
    output = network.over_pack(rows, attend, recur)
    logits_BV, after = network.head(output.last_hidden_state[0, rows.picks_T]), Stepping(recur.windows, recur.states)
    return [CachedHistory(ids, caches[n], after.row(n), logits_BV[n].clone()) for n, ids in enumerate(prompts)]


class Slots:
    """The histories that are being decoded, in the first rows of one cache. They join and leave at any step."""

    def __init__(self, network: Network) -> None:
        self.network, self.lengths, self.recur = network, list[int](), Stepping([], [])
        self.caches: Caches = {}  # [rows, G, capacity, D]
        self.rows = self.capacity = 0
        self.positions: list[int] = []  # of each one's next token

    def join(self, histories: Sequence[CachedHistory]) -> None:
        first = len(self.lengths)
        self.recur = Stepping.joined([self.recur] * bool(first) + [history.recur for history in histories])
        self.lengths += [len(history.ids) for history in histories]
        self.positions += [self.network.next_position(history.ids) for history in histories]
        self.caches = self.caches or {
            layer: [own[None, :, :0][:0] for own in cache] for layer, cache in histories[0].caches.items()
        }
        self._make_room()
        for row, history in enumerate(histories, first):
            for layer, cache in history.caches.items():
                for held, own in zip(self.caches[layer], cache, strict=True):
                    held[row, :, : own.shape[1]] = own

    def history(self, row: int, ids: np.ndarray) -> CachedHistory:
        caches = {layer: [held[row, :, : len(ids)].clone() for held in own] for layer, own in self.caches.items()}
        return CachedHistory(ids, caches, self.recur.row(row))

    def keep(self, rows: Sequence[int]) -> list[int]:
        """The last of them move into the others' places, so few are copied. Returns them in their new order."""
        kept, moving = set(rows), (row for row in rows if row >= len(rows))
        order = [place if place in kept else next(moving) for place in range(len(rows))]
        for place, row in ((place, row) for place, row in enumerate(order) if place != row):
            for held in (held for cache in self.caches.values() for held in cache):
                held[place, :, : self.lengths[row]] = held[row, :, : self.lengths[row]]
        self.lengths, self.positions = ([own[row] for row in order] for own in (self.lengths, self.positions))
        self.recur.keep(upload(np.array(order, np.int64), self.network.device))
        return order

    def step(self, tokens_B: Tensor) -> Tensor:
        network = self.network
        place_B, positions_B = upload(np.array([self.lengths, self.positions]), network.device)
        self.lengths, self.positions = ([value + 1 for value in own] for own in (self.lengths, self.positions))
        self._make_room()
        count, longest = len(self.lengths), max(self.lengths)
        row_B = torch.arange(count, device=network.device)
        age_B11L = (place_B[:, None] - torch.arange(longest, device=network.device))[:, None, None]
        masks: dict[int | None, Tensor] = {}  # by window

        def attend(query: Tensor, key: Tensor, value: Tensor, rule: AttentionArgs) -> Tensor:
            for held, new in zip(self.caches[rule.layer], (key.float(), value), strict=True):
                held[row_B, :, place_B] = new[:, :, 0]
            if rule.window not in masks:
                masks[rule.window] = torch.where((age_B11L < 0) | (age_B11L >= (rule.window or longest)), -torch.inf, 0)
            keys, values = (held[:count, :, :longest] for held in self.caches[rule.layer])
            query_BGRD, mask_B11L = query[:, :, 0].float().unflatten(1, (key.shape[1], -1)), masks[rule.window]
            if rule.softcap or rule.sinks_H is not None or values.dtype != torch.float32:
                output_BGRD = rule.weights(rule.scores(query_BGRD, keys) + mask_B11L, 1).to(values.dtype) @ values
            else:
                output_BGRD = F.scaled_dot_product_attention(query_BGRD, keys, values, mask_B11L, scale=rule.scale)
            return output_BGRD.flatten(1, 2)[:, None]

        output = network.backbone(tokens_B[:, None], positions_B[:, None], attend, self.recur)
        return network.head(output.last_hidden_state[:, 0])

    def _make_room(self) -> None:
        rows, longest = len(self.lengths), max(self.lengths)
        more_rows = max(rows - self.rows, self.rows // 4) * (rows > self.rows)
        more_tokens = (longest - self.capacity + max(CACHE_BLOCK, longest // 8)) * (longest > self.capacity)
        if more_rows or more_tokens:
            for cache in self.caches.values():
                cache[:] = [F.pad(held, (0, 0, 0, more_tokens, 0, 0, 0, more_rows)) for held in cache]
            self.rows, self.capacity = self.rows + more_rows, self.capacity + more_tokens

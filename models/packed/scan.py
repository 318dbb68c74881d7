"""Linear recurrences over a tree of segments. Each segment starts from a copy of its parent's last state.

For each head and token,  S = exp(g) S + k u^T  and the output is  S^T q.  In Mamba-2, u is the value. Under the delta
rule it is  beta (v - S^T k),  with S already decayed.

Shapes: N tokens, n chunks, C tokens of a chunk, B samples, H heads, K key size, V value size.
"""

import importlib.util
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from oneloop.models.packed.packing import Segment, places
from oneloop.runtime.ranks import upload

Scanned = tuple[Tensor, dict[range, Tensor]]  # the outputs, and the last state of each wanted segment
CHUNKS = (16, 32, 64)
STATE_COST = 32  # moving a chunk's state takes about as long as so many of its tokens


class ScanInputs(NamedTuple):
    query_NHK: Tensor  # this and the key may have fewer heads
    key_NHK: Tensor
    value_NHV: Tensor
    g_NH: Tensor
    beta_NH: Tensor | None  # None without the delta rule
    scale: float  # of the output
    normalizes: bool  # queries and keys, to unit length

    def repeated(self, tensor: Tensor) -> Tensor:
        repeats = self.value_NHV.shape[1] // tensor.shape[1]
        return tensor.repeat_interleave(repeats, 1) if repeats > 1 else tensor

    def in_fp32(self) -> Iterator[Tensor]:
        """The queries and keys, as the recurrence uses them."""
        for tensor in (self.query_NHK.float(), self.key_NHK.float()):
            unit = tensor * torch.rsqrt(tensor.square().sum(-1, keepdim=True) + 1e-6) if self.normalizes else tensor
            yield self.repeated(unit)


class ScanSchedule:
    """The segments, cut into pieces of at most `size` tokens. A piece continues one of the wave before its own."""

    def __init__(self, segments: Sequence[Segment], size: int, device: torch.device) -> None:
        self.pieces: list[list[range]] = []
        self.ends: dict[range, tuple[int, int]] = {}  # the wave and place of each segment's last piece
        parents: list[list[int]] = []
        for (*ancestors, own), _ in segments:
            wave, place = self.ends[ancestors[-1]] if ancestors else (-1, 0)
            for start in range(0, len(own), size):
                if (wave := wave + 1) == len(self.pieces):
                    self.pieces.append([])
                    parents.append([])
                parents[wave].append(place)
                place = len(self.pieces[wave])
                self.pieces[wave].append(own[start : start + size])
            self.ends[own] = wave, place
        self._parents = [
            None if own == list(range(len(before))) else upload(np.array(own), device)
            for before, own in zip(self.pieces, parents[1:], strict=False)
        ]

    def inherited(self, wave: int, states: Tensor) -> Tensor:
        """What a wave starts from, given the states that the one before it left."""
        parents = self._parents[wave - 1]
        return states if parents is None else states.index_select(0, parents)

    def last_states(self, wave: int, states: Tensor, wanted: Sequence[range]) -> dict[range, Tensor]:
        return {own: states[self.ends[own][1]] for own in wanted if self.ends[own][0] == wave}


class Chunked:
    """In plain torch and fp32. Within a chunk the recurrence is a few matmuls, so only the waves are a loop."""

    def __init__(self, segments: Sequence[Segment], device: torch.device) -> None:
        lengths = [len(segment.path[-1]) for segment in segments]
        self.size = min(CHUNKS, key=lambda size: (size + STATE_COST) * sum(math.ceil(n / size) for n in lengths))
        self.waves = ScanSchedule(segments, self.size, device)
        pieces = list(itertools.chain(*self.waves.pieces))
        slots = places([range(n * self.size, n * self.size + len(piece)) for n, piece in enumerate(pieces)])
        self.count, self.slot_N = len(pieces), upload(slots[np.argsort(places(pieces))], device)

    def __call__(self, inputs: ScanInputs, wanted: Sequence[range], first: Tensor | None = None) -> Scanned:
        """`first` holds the state that each root starts from, in place of zeros."""
        query_nHCK, key_nHCK, value_nHCV = map(self._cut, (*inputs.in_fp32(), inputs.value_NHV))
        total_nHC1 = self._cut(inputs.g_NH[..., None]).cumsum(2)
        is_later = torch.ones(self.size, self.size, dtype=torch.bool, device=total_nHC1.device).triu(1)
        decay_nHCC = (total_nHC1 - total_nHC1.mT).masked_fill(is_later, -torch.inf).exp()
        parts = [query_nHCK, key_nHCK, value_nHCV, total_nHC1, query_nHCK @ key_nHCK.mT * decay_nHCC]
        if inputs.beta_NH is not None:  # each u depends on the earlier ones of its chunk: a triangular system
            beta_nHC1 = self._cut(inputs.beta_NH[..., None])
            system, sides = key_nHCK @ key_nHCK.mT * decay_nHCC * beta_nHC1, beta_nHC1[..., 0].diag_embed()
            parts.append(torch.linalg.solve_triangular(system, sides, upper=False, unitriangular=True))

        counts, outputs, last = [len(pieces) for pieces in self.waves.pieces], [], dict[range, Tensor]()
        state = query_nHCK.new_zeros(counts[0], *key_nHCK.shape[1::2], value_nHCV.shape[3]) if first is None else first
        for wave, (query, key, value, total, scores, *solved) in enumerate(
            zip(*(part.split(counts) for part in parts), strict=True)
        ):
            state, left = self.waves.inherited(wave, state) if wave else state, total.exp()
            written = solved[0] @ (value - key @ state * left) if solved else value
            outputs.append(query @ state * left + scores @ written)
            if wanted or wave < len(counts) - 1:
                state = state * left[:, :, -1:] + key.mT @ (written * (total[:, :, -1:] - total).exp())
                last |= self.waves.last_states(wave, state, wanted)
        output_NHV = torch.cat([own.transpose(1, 2) for own in outputs]).flatten(0, 1).index_select(0, self.slot_N)
        return (output_NHV * inputs.scale).to(inputs.value_NHV.dtype), last

    def _cut(self, tensor: Tensor) -> Tensor:
        """[N, H, x] to [n, H, C, x]. The zeros that fill a chunk leave the state as it is."""
        padded = tensor.new_zeros(self.count * self.size, *tensor.shape[1:], dtype=torch.float32)
        padded = padded.index_put_((self.slot_N,), tensor.float())
        return padded.unflatten(0, (self.count, self.size)).transpose(1, 2).contiguous()


class Fla:
    """Through flash-linear-attention: one varlen call for each depth of the tree."""

    def __init__(self, segments: Sequence[Segment], device: torch.device) -> None:
        self.waves = ScanSchedule(segments, max(segment.seen for segment in segments), device)
        order = places(list(itertools.chain(*self.waves.pieces)))
        self.order_N, self.back_N = upload(order, device), upload(np.argsort(order), device)
        bounds = [np.cumsum([0, *map(len, pieces)]) for pieces in self.waves.pieces]
        self.counts = [int(own[-1]) for own in bounds]
        self.bounds = [{"cu_seqlens": upload(own, device), "cu_seqlens_cpu": torch.from_numpy(own)} for own in bounds]

    def __call__(self, inputs: ScanInputs, wanted: Sequence[range], first: Tensor | None = None) -> Scanned:
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule
        from fla.ops.simple_gla import chunk_simple_gla

        query, key = map(inputs.repeated, (inputs.query_NHK, inputs.key_NHK))
        tensors = {"q": query, "k": key, "v": inputs.value_NHV.to(key.dtype), "g": inputs.g_NH}
        kernel, options = chunk_simple_gla, {"scale": inputs.scale}
        if inputs.beta_NH is not None:
            kernel, tensors["beta"] = chunk_gated_delta_rule, inputs.beta_NH
            options["use_qk_l2norm_in_kernel"] = inputs.normalizes
        parts = {name: tensor.index_select(0, self.order_N).split(self.counts) for name, tensor in tensors.items()}
        outputs, last, state = [], dict[range, Tensor](), first
        for wave, bounds in enumerate(self.bounds):
            output, state = kernel(
                **{name: own[wave][None] for name, own in parts.items()},
                initial_state=self.waves.inherited(wave, state) if wave and state is not None else state,
                output_final_state=bool(wanted) or wave < len(self.bounds) - 1,
                **bounds,
                **options,
            )
            outputs.append(output[0])
            last |= self.waves.last_states(wave, state, wanted)
        return torch.cat(outputs).index_select(0, self.back_N).to(inputs.value_NHV.dtype), last


def why_not_fla(is_cuda: bool, is_bf16: bool) -> str | None:
    if not is_cuda:
        return "no GPU"
    if not is_bf16:
        return "flash-linear-attention needs bf16"
    return None if importlib.util.find_spec("fla") else "flash-linear-attention is not installed"


def step(state_BHKV: Tensor, inputs: ScanInputs) -> Tensor:
    """One token of each sample. It changes the state in place, and reads it only once."""
    query_BHK, key_BHK = inputs.in_fp32()
    decay_BH1, written_BHV = inputs.g_NH.float().exp()[..., None], inputs.value_NHV.float()
    by_query, by_key = (torch.stack([query_BHK, key_BHK], 2) @ state_BHKV * decay_BH1[..., None]).unbind(2)
    if inputs.beta_NH is not None:
        written_BHV = inputs.beta_NH[..., None] * (written_BHV - by_key)
    state_BHKV.mul_(decay_BH1[..., None]).addcmul_(key_BHK[..., None], written_BHV[:, :, None])
    output_BHV = by_query + torch.linalg.vecdot(query_BHK, key_BHK)[..., None] * written_BHV
    return (output_BHV * inputs.scale).to(inputs.value_NHV.dtype)


KERNELS = {"torch": Chunked, "fla": Fla}

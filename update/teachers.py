"""Every kind of teacher behind one interface. Their passes are packed and share prompts, like the student's.

A pass keeps final states only. Logits are made from them later, a chunk at a time.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from oneloop.models.head import Head, tempered_logprobs
from oneloop.models.network import Network
from oneloop.records import Ids, Spans, pairs_of
from oneloop.runtime import ranks
from oneloop.runtime.ranks import upload

Pass = tuple[float, Tensor, Head | None]  # share of the logits, final states, head unless the student's


class TeacherOutput(NamedTuple):
    passes: Sequence[Pass]
    swapped_ids: list[int]
    divergence: Callable[[Spans, Spans], Tensor]

    @torch.no_grad()
    def logits(self, positions: slice, student_head: Head) -> Tensor:
        first, *others = ((head or student_head)(states[positions]).mul(share) for share, states, head in self.passes)
        logits = sum(others, first)
        if self.swapped_ids:
            one, other = self.swapped_ids
            logits[:, one], logits[:, other] = logits[:, other].clone(), logits[:, one].clone()
        return logits

    def logprobs(
        self, ids_T: Tensor, student_head: Head, temperature: float, chunk_tokens: int, start: int = 0
    ) -> Tensor:
        """Of the tokens `ids_T`, which stand at `start` of those that it read."""
        parts = []
        for ids in ids_T.split(chunk_tokens):
            logits = self.logits(slice(start, start := start + len(ids)), student_head)
            parts.append(tempered_logprobs(logits, temperature).gather(1, ids[:, None])[:, 0])
        return torch.cat(parts)


@dataclass
class Teacher:
    kind: str
    network: Network  # the student's own, but for the kind `model`. Under LoRA no kind holds a second base.
    rate: float
    swapped_ids: list[int]  # two end tokens whose logits trade places, where the models end turns differently
    divergence: Callable[[Spans, Spans], Tensor]  # of the student from it, for each span of a chunk

    def __post_init__(self) -> None:
        self.weights = self.network.snapshot() if self.kind in ("ema", "trust_region") else {}

    @torch.no_grad()
    def forward(self, batches: Sequence[Sequence[Ids]], keep_head: bool = False) -> list[TeacherOutput]:
        """Several micro-batches in one turn, so that its weights are swapped in and gathered once. Collective.

        Without `keep_head`, logits may only be asked for during a pass of the student.
        """
        network = self.network

        def run(share: float, weights: AbstractContextManager, own_head: bool) -> list[Pass]:
            heads: list[Head | None] = [] if own_head or keep_head else [None]

            def consume(states: Tensor, head: Head) -> Tensor:
                heads.extend([] if heads else [head.kept()])
                return states

            with weights, network.several_passes():
                return [(share, network.forward_packed(pairs, consume), heads[0]) for pairs in batches]

        match self.kind:
            case "ema" | "trust_region":
                share = 1.0 if self.kind == "ema" else 1 - self.rate
                runs = [run(share, network.swapped_weights(self.weights), own_head=not network.spec.lora)]
                runs += [run(self.rate, nullcontext(), own_head=False)] if self.kind == "trust_region" else []
            case "frozen_base":
                runs = [run(1.0, network.without_adapter(), own_head=False)]
            case _:
                runs = [run(1.0, nullcontext(), own_head=self.kind == "model")]
        return [TeacherOutput(passes, self.swapped_ids, self.divergence) for passes in zip(*runs, strict=True)]

    @property
    def batches_per_turn(self) -> int:
        """On the padded path its states are whole logits, so fewer fit."""
        network, shapes = self.network, self.network.shapes
        share = shapes.width / shapes.vocabulary if network.attn_backend == "padded" else 1
        return max(1, int(share * network.choices.teacher_batches))

    def logprobs(self, pairs: Sequence[Ids], temperature: float) -> list[float]:
        """Of each whole completion, on all ranks. Collective."""
        network, totals = self.network, torch.zeros(len(pairs), dtype=torch.float64, device=self.network.device)
        size = network.choices.distill_chunk_tokens
        batches = [one_round[ranks.rank()] for one_round in network.schedule(pairs)]
        for first in range(0, len(batches), self.batches_per_turn):
            turn = batches[first : first + self.batches_per_turn]
            outputs = self.forward([[pairs[number] for number in own] for own in turn], keep_head=True)
            for own, output in zip(turn, outputs, strict=True):
                start = 0
                for number in own:
                    completion = upload(
                        np.array([t for _, ids in pairs_of(pairs[number]) for t in ids]), network.device
                    )
                    logp = output.logprobs(completion, network.head, temperature, size, start)
                    totals[number] += logp.sum(dtype=torch.float64)
                    start += len(completion)
        return [sum(parts) for parts in zip(*ranks.all_gather(totals.tolist()), strict=True)]

    @torch.no_grad()
    def update_ema(self) -> None:
        """Once per batch."""
        if self.kind == "ema":
            ours, students = (list(map(ranks.local, side.values())) for side in (self.weights, self.network.trained()))
            torch._foreach_lerp_(ours, students, self.rate)

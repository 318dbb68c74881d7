"""Every kind of teacher behind one interface. Their passes are packed and share prompts, like the student's.

A pass keeps final states only. Logits are made from them later, a chunk at a time.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from oneloop.models import lora
from oneloop.models.head import Head, tempered_logprobs
from oneloop.models.network import Network
from oneloop.models.packing import Pair
from oneloop.records import Spans
from oneloop.runtime import ranks
from oneloop.settings.schema import Config


class TeacherOutput(NamedTuple):
    passes: list[tuple[float, Tensor, Head | None]]  # share of the logits, final states, head unless the student's
    swapped_ids: list[int]

    @torch.no_grad()
    def logits(self, positions: slice, student_head: Head) -> Tensor:
        first, *others = ((head or student_head)(states[positions]).mul(share) for share, states, head in self.passes)
        logits = sum(others, first)
        if self.swapped_ids:
            logits[:, self.swapped_ids] = logits[:, self.swapped_ids[::-1]]
        return logits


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
    def forward(self, pairs: Sequence[Pair], keep_head: bool = False) -> TeacherOutput:
        """Without `keep_head`, logits may only be asked for during a pass of the student. Collective."""
        network = self.network

        def run(share: float, weights: AbstractContextManager, own_head: bool) -> tuple[float, Tensor, Head | None]:
            keeps = own_head or keep_head
            with weights:
                return share, *network.forward_packed(pairs, lambda s, head: (s, head.kept() if keeps else None))

        match self.kind:
            case "ema" | "trust_region":
                share = 1.0 if self.kind == "ema" else 1 - self.rate
                passes = [run(share, network.swapped_weights(self.weights), own_head=not network.spec.lora)]
                passes += [run(self.rate, nullcontext(), own_head=False)] if self.kind == "trust_region" else []
            case "frozen_base":
                passes = [run(1.0, lora.switched_off(network.model), own_head=False)]
            case _:
                passes = [run(1.0, nullcontext(), own_head=self.kind == "model")]
        return TeacherOutput(passes, self.swapped_ids)

    def logprobs(self, pairs: Sequence[Pair], config: Config) -> list[float]:
        """Of each whole completion, on all ranks. Collective."""
        totals = [0.0] * len(pairs)
        for one_round in self.network.schedule(pairs, config.train.micro_batch_tokens):
            own = one_round[ranks.rank()]
            output, start = self.forward([pairs[number] for number in own], keep_head=True), 0
            for number in own:
                completion = torch.tensor(pairs[number][1], device=self.network.device)
                for ids in completion.split(config.train.logit_chunk_tokens):
                    logits = output.logits(slice(start, start := start + len(ids)), self.network.head)
                    logp = tempered_logprobs(logits, config.rollout.temperature)
                    totals[number] += float(logp.gather(1, ids[:, None]).sum())
        return [sum(parts) for parts in zip(*ranks.all_gather(totals), strict=True)]

    @torch.no_grad()
    def update_ema(self) -> None:
        """Once per batch."""
        if self.kind == "ema":
            for name, weight in self.network.trained().items():
                self.weights[name].to_local().lerp_(weight.to_local(), self.rate)

"""Every kind of teacher behind one interface. Their passes are packed and share prompts, like the student's.

A pass keeps final states only. Logits are made from them later, a chunk at a time.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from oneloop.models import lora
from oneloop.models.head import Head
from oneloop.models.network import Network, Weights
from oneloop.models.packing import Pair


class Pass(NamedTuple):
    share: float
    states: Tensor
    head: Head | None  # None if the student's is the same


class Reading(NamedTuple):
    """What a teacher made of some rows."""

    passes: list[Pass]
    swapped_ids: list[int]

    @torch.no_grad()
    def logits(self, positions: slice, student_head: Head) -> Tensor:
        first, *others = ((head or student_head)(states[positions]).mul(share) for share, states, head in self.passes)
        logits = sum(others, first)
        if self.swapped_ids:
            logits[:, self.swapped_ids] = logits[:, self.swapped_ids[::-1]]
        return logits


class Teacher:
    """`network` is the student's own, but for the kind `model`. Under LoRA no kind holds a second base."""

    def __init__(self, kind: str, network: Network, update_rate: float, swapped_ids: Sequence[int] = ()) -> None:
        """`swapped_ids` are two end tokens whose logits trade places, where the models end turns differently."""
        self.kind, self.network, self.rate, self.swapped_ids = kind, network, update_rate, list(swapped_ids)
        self.weights: Weights = network.snapshot() if kind in ("ema", "trust_region") else {}

    @torch.no_grad()
    def read(self, pairs: Sequence[Pair], keep_head: bool = False) -> Reading:
        """Without `keep_head`, logits may only be asked for during a pass of the student. Collective."""
        network = self.network

        def run(share: float, guise: Callable[[], AbstractContextManager], own_head: bool) -> Pass:
            with guise():
                states, head = network.forward_packed(
                    pairs, lambda s, head: (s, head.kept() if own_head or keep_head else None)
                )
            return Pass(share, states, head)

        match self.kind:
            case "ema" | "trust_region":
                share = 1.0 if self.kind == "ema" else 1 - self.rate
                passes = [run(share, lambda: network.swapped_weights(self.weights), own_head=not network.spec.lora)]
                passes += [run(self.rate, nullcontext, own_head=False)] if self.kind == "trust_region" else []
            case "frozen_base":
                passes = [run(1.0, lambda: lora.switched_off(network.model), own_head=False)]
            case _:
                passes = [run(1.0, nullcontext, own_head=self.kind == "model")]
        return Reading(passes, self.swapped_ids)

    @torch.no_grad()
    def update_ema(self) -> None:
        """Once per batch."""
        if self.kind == "ema":
            for name, weight in self.network.trained().items():
                self.weights[name].to_local().lerp_(weight.to_local(), self.rate)

"""Run the teacher's forward pass for distillation, with one interface for every kind of teacher.

The kinds are:
- `model`: another model.
- `ema`: an exponential moving average of the student's weights.
- `trust_region`: a weighted sum of the logits of the start weights and of the current weights.
- `frozen_base`: the student with its LoRA adapter switched off.
- `live`: the student's current weights.

A teacher's passes pack sequences and share prompts, as the student's do. A pass keeps only the final hidden states.
Logits are computed from those later, a chunk of tokens at a time.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from oneloop.losses.kept_sets import KeptMasks, chosen_logprobs
from oneloop.models.head import Head, tempered_logprobs
from oneloop.models.network import Network
from oneloop.records import Ids, Spans, pairs_of
from oneloop.runtime import ranks
from oneloop.runtime.ranks import upload


class TeacherPass(NamedTuple):
    """The result of one forward pass over a micro-batch. A `trust_region` teacher makes two, and all others one."""

    logit_weight: float  # the factor on this pass's logits in the teacher's logits
    states: Tensor  # the final hidden states
    head: Head | None  # a copy of the LM head, or None if the student's head is to be used

    def weighted_logits(self, positions: slice, student_head: Head) -> Tensor:
        """Return one teacher forward pass's logits at these positions, times that pass's share in the teacher's logits.

        The share is 1 unless the teacher mixes two sets of weights. The logits come from the stored hidden states and
        the teacher's own LM head, or `student_head` if the teacher has none.
        """
        head = self.head or student_head
        return head(self.states[positions]).mul(self.logit_weight)


class TeacherOutput(NamedTuple):
    """The teacher's hidden states for one micro-batch, from which its logits are computed on request."""

    passes: Sequence[TeacherPass]
    swapped_ids: list[int]
    divergence: Callable[[Spans, Spans], Tensor]

    @torch.no_grad()
    def logits(self, positions: slice, student_head: Head) -> Tensor:
        """Compute the teacher's logits for this slice of the micro-batch's completion tokens, without gradient.

        A teacher that mixes two sets of weights gives the weighted sum of their logits. If student and teacher end a
        turn with different tokens, those two logits are swapped. `student_head` serves a teacher with no LM head of its
        own.
        """
        logits = self.passes[0].weighted_logits(positions, student_head)
        for other_pass in self.passes[1:]:
            logits = logits + other_pass.weighted_logits(positions, student_head)
        if self.swapped_ids:
            first_id, second_id = self.swapped_ids
            logits[:, first_id], logits[:, second_id] = logits[:, second_id].clone(), logits[:, first_id].clone()
        return logits

    def logprobs(
        self,
        ids_T: Tensor,
        student_head: Head,
        temperature: float,
        chunk_tokens: int,
        start: int = 0,
        kept: KeptMasks | None = None,
    ) -> Tensor:
        """Return the teacher's log-probability of each token in `ids_T`, computed `chunk_tokens` positions at a time.

        `start` is the position of the first of these tokens among the micro-batch's completion tokens. `student_head`
        serves a teacher with no LM head of its own. With `kept`, they are normalised over the student's kept sets.
        """
        chunks = []
        for ids in ids_T.split(chunk_tokens):
            logits = self.logits(slice(start, start + len(ids)), student_head)
            kept_CV = kept.mask(start, logits) if kept else None
            chunks.append(chosen_logprobs(tempered_logprobs(logits, temperature), ids, kept_CV))
            start += len(ids)
        return torch.cat(chunks)


@dataclass
class Teacher:
    """The model that the student is distilled from: another model, or the student's own network with other weights."""

    kind: str
    network: Network  # the student's, unless the kind is `model`. So under LoRA there is no second copy of the base.
    rate: float  # `objective.teacher.update_rate`
    swapped_ids: list[int]  # two end tokens whose logits are swapped, if the two models end their turns differently
    divergence: Callable[[Spans, Spans], Tensor]  # of the student from the teacher, for each span of a chunk

    def __post_init__(self) -> None:
        """Copy the student's present trained weights as the teacher's own, if its kind is `ema` or `trust_region`."""
        self.weights = self.network.snapshot() if self.kind in ("ema", "trust_region") else {}

    @torch.no_grad()
    def forward(self, batches: Sequence[Sequence[Ids]], keep_head: bool = False) -> list[TeacherOutput]:
        """Run the teacher without gradient on several micro-batches, and return the final hidden states of each.

        The teacher's weights are swapped in and all-gathered once for them all. With `keep_head`, each output has a
        copy of the LM head, and can compute logits at any time. Without, it may need the student's LM head, and so can
        compute them only during the student's forward pass. All ranks must call this.
        """
        network = self.network

        def run(logit_weight: float, weights: AbstractContextManager, has_own_head: bool) -> list[TeacherPass]:
            """Run the network on all micro-batches inside the context manager `weights`, which swaps weights in.

            `logit_weight` is the factor on these passes' logits. The LM head is copied if `has_own_head` or
            `keep_head`.
            """
            with weights:
                return self._run_passes(batches, logit_weight, copy_head=has_own_head or keep_head)

        match self.kind:
            case "ema":
                runs = [run(1.0, network.swapped_weights(self.weights), has_own_head=not network.spec.lora)]
            case "trust_region":
                runs = [
                    run(1 - self.rate, network.swapped_weights(self.weights), has_own_head=not network.spec.lora),
                    run(self.rate, nullcontext(), has_own_head=False),
                ]
            case "frozen_base":
                runs = [run(1.0, network.without_adapter(), has_own_head=False)]
            case _:
                runs = [run(1.0, nullcontext(), has_own_head=self.kind == "model")]
        return [TeacherOutput(passes, self.swapped_ids, self.divergence) for passes in zip(*runs, strict=True)]

    def _run_passes(self, batches: Sequence[Sequence[Ids]], logit_weight: float, copy_head: bool) -> list[TeacherPass]:
        """Run the network with its present weights on each micro-batch, and return the final hidden states of each.

        Each result also holds `logit_weight`, the factor on its logits. With `copy_head`, they all hold one shared copy
        of the LM head.
        """
        head_copy: Head | None = None

        def keep_states(states: Tensor, head: Head) -> Tensor:
            """Return the hidden states unchanged. With `copy_head`, the first call also stores a copy of the head."""
            nonlocal head_copy
            if copy_head and head_copy is None:
                head_copy = head.detached_copy()
            return states

        passes = []
        with self.network.gathering_once():
            for batch in batches:
                states = self.network.forward_packed(batch, keep_states)
                passes.append(TeacherPass(logit_weight, states, head_copy))
        return passes

    @property
    def max_batches_per_forward(self) -> int:
        """How many micro-batches one call of `forward` may take, so that their outputs fit in memory.

        With padded attention the outputs are whole logits instead of hidden states, so fewer fit.
        """
        network = self.network
        shapes = network.shapes
        size_ratio = shapes.width / shapes.vocabulary if network.attn_backend == "padded" else 1
        return max(1, int(size_ratio * network.choices.teacher_batches))

    def summed_logprobs(self, sequences: Sequence[Ids], temperature: float) -> list[float]:
        """Return the teacher's summed log-probability of each sequence's completion. All ranks must call this.

        All ranks pass the same sequences, share the work, and get all results.
        """
        network = self.network
        chunk_tokens = network.choices.distill_chunk_tokens
        totals = torch.zeros(len(sequences), dtype=torch.float64, device=network.device)
        # Each of this rank's micro-batches is a list of indices into `sequences`.
        local_batches = [indices_by_rank[ranks.rank()] for indices_by_rank in network.schedule(sequences)]
        for first in range(0, len(local_batches), self.max_batches_per_forward):
            batches = local_batches[first : first + self.max_batches_per_forward]
            outputs = self.forward([[sequences[index] for index in batch] for batch in batches], keep_head=True)
            for batch, output in zip(batches, outputs, strict=True):
                start = 0
                for index in batch:
                    completion_ids = [token for _, ids in pairs_of(sequences[index]) for token in ids]
                    ids_T = upload(np.array(completion_ids), network.device)
                    logp_T = output.logprobs(ids_T, network.head, temperature, chunk_tokens, start)
                    totals[index] += logp_T.sum(dtype=torch.float64)
                    start += len(ids_T)
        totals_by_rank = ranks.all_gather(totals.tolist())
        return [sum(parts) for parts in zip(*totals_by_rank, strict=True)]

    @torch.no_grad()
    def update_ema(self) -> None:
        """Move an EMA teacher's weights toward the student's by `rate`, in place. For other teachers, do nothing."""
        if self.kind == "ema":
            teacher_shards = [ranks.local_shard(weight) for weight in self.weights.values()]
            student_shards = [ranks.local_shard(weight) for weight in self.network.trainable_parameters().values()]
            torch._foreach_lerp_(teacher_shards, student_shards, self.rate)

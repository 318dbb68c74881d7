"""The forward pass of one micro-batch: from rows to what a loss needs of each token. Nothing here waits for the device.

Shapes: T completion tokens of the micro-batch, C tokens of a chunk, S its distilled spans, V vocabulary, W width.
"""

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from oneloop.models.head import ChosenLogprobs, Head, tempered_logprobs, to_slopes
from oneloop.models.network import Network
from oneloop.models.routing import Routing
from oneloop.records import TERMS, ExpertUse, Ids, Row, Spans, Tokens
from oneloop.runtime.logs.metrics import MetricSums
from oneloop.runtime.ranks import upload
from oneloop.update.chunks import Chunk, chunks_of
from oneloop.update.teachers import TeacherOutput

GAP = "rollout/logprob_gap"


class Extras(NamedTuple):
    untempered: bool
    entropy_gradient: bool


@dataclass
class MicroBatch:
    """One rank's rows in one round. With no rows, it holds one token of weight zero."""

    rows: Sequence[Row]
    network: Network
    temperature: float
    requested: Collection[str] = ()  # the objective's `requested_inputs`
    needs_teacher: bool = False  # on all ranks, if any of them does in this round
    taught: TeacherOutput | None = None  # from the teacher's turn until this micro-batch's
    old_logp_T: Tensor | None = None  # stays None if the weights have not moved since sampling
    reference_logp_T: Tensor | None = None
    chosen_E: Tensor | None = None  # how often the whole optimizer step chooses each expert, for a balancing loss

    @property
    def taught_rows(self) -> dict[Row, Ids]:
        """With the teacher's input for each."""
        return {
            row: row.teacher_input.ids for row in self.rows if row.teacher_input and row.needs_teacher(self.requested)
        }

    def forward(self, sums: MetricSums) -> Tokens:
        """Collective."""
        assert self.taught or not self.needs_teacher, "Learner.one_by_one gives the teacher its turn"
        routing = None if self.chosen_E is None else Routing(self.network.model)
        rows, out, (sampler_logp_T, sampled_T) = self.rows, self._forward(self.taught, routing), self._from_sampler()
        sums.mean("entropy", out["entropy"][: sum(row.sample.length for row in rows)])
        if self.old_logp_T is None:
            sums.mean(GAP, (out["logp"] - sampler_logp_T).abs(), where=sampled_T)
        old_logp_T = out["logp"].detach() if self.old_logp_T is None else self.old_logp_T
        advantages = [0.0 if row.advantage is None else row.advantage for row in rows]
        lacks_one = any(row.advantage is None and row.trains("policy") for row in rows)
        return Tokens(
            rows=rows,
            row=self._per_token(range(len(rows)), np.int64),
            logp=out["logp"],
            entropy=out["entropy"],
            untempered_logp=out["logp"] if self.temperature == 1 else out.get("untempered_logp"),
            divergence=out.get("divergence") if self._distils else None,
            old_logp=old_logp_T,
            sampler_logp=sampler_logp_T.where(sampled_T, old_logp_T),
            reference_logp=self.reference_logp_T,
            teacher_logp=out.get("teacher_logp"),
            sampled=sampled_T,
            advantage=None if lacks_one else self._per_token(advantages),  # type: ignore[arg-type]
            weights={name: self._per_token([_weights(row, name) for row in rows]) for name in TERMS},
            add_mean=sums.mean,
            experts=routing and ExpertUse(routing.probability_E, self.chosen_E, routing.top_k),  # type: ignore[arg-type]
        )

    @torch.no_grad()
    def count_experts(self) -> Tensor:
        """How often its rows choose each. Collective."""
        routing = Routing(self.network.model)
        self.network.forward_packed([row.ids for row in self.rows], lambda *_: None, routing)
        return routing.chosen_E

    @torch.no_grad()
    def logprobs(self) -> Tensor:
        """Collective."""
        return self._forward(None)["logp"]

    def add_gap(self, sums: MetricSums, logp_T: Tensor) -> None:
        sampler_logp_T, sampled_T = self._from_sampler()
        sums.mean(GAP, (logp_T - sampler_logp_T).abs(), where=sampled_T)

    def _forward(self, taught: TeacherOutput | None, routing: Routing | None = None) -> dict[str, Tensor]:
        network, ids_T = (
            self.network,
            self._per_token([row.sample.stored.completion_ids for row in self.rows], np.int64),
        )
        wanted = {*self.requested, *["untempered_logp"] * any(row.cross_entropy for row in self.rows)}
        extras = Extras(self.temperature != 1 and "untempered_logp" in wanted, "entropy" in wanted)
        # A teacher that is asked for the sampled tokens alone leaves the student on the faster path.
        distils = taught and ("teacher_logp" not in wanted or self._distils)
        distilled = self.taught_rows if distils else {}

        def chosen_only(states_TW: Tensor, head: Head) -> dict[str, Tensor]:
            work = ChosenLogprobs(head, self.temperature, network.choices.chunk_tokens, network.compiled(to_slopes))
            return dict(zip(("logp", "entropy"), work(states_TW, ids_T), strict=True))

        def whole_distributions(states_TW: Tensor, head: Head) -> dict[str, Tensor]:
            chunks = chunks_of(self.rows, distilled, network.choices.distill_chunk_tokens, network.device)
            outputs, head, sizes = [], head.summing(), [chunk.size for chunk in chunks]
            for chunk, *inputs in zip(chunks, states_TW.split(sizes), ids_T.split(sizes), strict=True):
                compute = functools.partial(self._of_chunk, chunk, head, taught, extras)
                # Logits are made again in the backward pass, but for the last chunk's, which it needs first.
                if chunk is not chunks[-1] and torch.is_grad_enabled():
                    compute = functools.partial(checkpoint, compute, use_reentrant=False, preserve_rng_state=False)
                outputs.append(compute(*inputs))
            return {name: torch.cat([output[name] for output in outputs]) for name in outputs[0]}

        def consume(states_TW: Tensor, head: Head) -> dict[str, Tensor]:
            out = {}
            if taught and "teacher_logp" in wanted:
                size = network.choices.distill_chunk_tokens
                out["teacher_logp"] = taught.logprobs(ids_T, head, self.temperature, size)
            is_plain = not (distils or extras.untempered or network.attn_backend == "padded")
            return out | (chosen_only if is_plain else whole_distributions)(states_TW, head)

        return network.forward_packed([row.ids for row in self.rows], consume, routing)

    @property
    def _distils(self) -> bool:
        return "divergence" in self.requested or any(row.is_distilled for row in self.rows)

    def _of_chunk(
        self, chunk: Chunk, head: Head, taught: TeacherOutput | None, extras: Extras, states_CW: Tensor, ids_C: Tensor
    ) -> dict[str, Tensor]:
        teacher = None
        if taught and len(chunk.teacher_ids):
            teacher = taught.divergence, taught.logits(chunk.taught, head), chunk.teacher_ids, *chunk.spans_4S
        return self.network.compiled(of_logits)(head(states_CW), ids_C, self.temperature, extras, teacher)

    def _from_sampler(self) -> tuple[Tensor, Tensor]:
        """Each token's log-probability as the engine reported it, and whether the student wrote it."""
        reported = [row.sample.stored.logprobs for row in self.rows]
        sampled_T = self._per_token([values is not None for values in reported], np.bool_)
        return self._per_token([0.0 if values is None else values for values in reported]), sampled_T

    def _per_token(self, values: Sequence, dtype: type = np.float32) -> Tensor:
        """From a number for each row, or a number for each of its tokens."""
        lengths = [row.sample.length for row in self.rows]
        if all(isinstance(own, int | float | np.number) for own in values):
            whole: np.ndarray = np.array(values or [0], dtype).repeat(lengths or 1)
        else:
            whole = np.concatenate([np.full(n, own, dtype) for n, own in zip(lengths, values, strict=True)])
        return upload(whole, self.network.device)


def of_logits(
    logits_CV: Tensor, ids_C: Tensor, temperature: float, extras: Extras, teacher: tuple | None
) -> dict[str, Tensor]:
    logp_CV = tempered_logprobs(logits_CV, temperature)
    out = {"logp": logp_CV.gather(1, ids_C[:, None])[:, 0], "divergence": torch.zeros_like(logp_CV[:, 0])}
    if extras.untempered:
        out["untempered_logp"] = logits_CV.log_softmax(-1).gather(1, ids_C[:, None])[:, 0]
    if extras.entropy_gradient:
        out["entropy"] = -(logp_CV.exp() * logp_CV).sum(-1)
    else:
        out["entropy"] = -logp_CV.detach().exp().mul_(logp_CV.detach()).sum(-1)
    if teacher:
        divergence: Callable[[Spans, Spans], Tensor] = teacher[0]
        teacher_logits, teacher_ids, first_S, last_S, *teacher_bounds = teacher[1:]
        theirs = Spans(tempered_logprobs(teacher_logits, temperature), teacher_ids, *teacher_bounds)
        divergence_S = divergence(Spans(logp_CV, ids_C, first_S, last_S), theirs)
        out["divergence"] = out["divergence"].index_copy(0, last_S, divergence_S)
    return out


def _weights(row: Row, name: str) -> np.ndarray | float:
    term = getattr(row, name)
    return np.asarray(term.weight, np.float32) * np.float32(row.sample.weight) if term else 0.0

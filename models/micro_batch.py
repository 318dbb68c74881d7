"""The forward pass of one micro-batch: from rows to what a loss needs of each token, with logits a chunk at a time.

Shapes: T completion tokens of the micro-batch, C tokens of a chunk, S its distilled spans, V vocabulary, W width.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from oneloop.models.head import Head, tempered_logprobs
from oneloop.models.network import Network
from oneloop.models.teachers import Teacher, TeacherOutput
from oneloop.records import TERMS, Row, Spans, Tokens
from oneloop.runtime.metrics import MetricSums

GAP = "rollout/logprob_gap"
DISTILL_CHUNK_DIVISOR = 4  # a divergence holds about four times the logit-sized tensors of a log-probability


@dataclass
class Chunk:
    """Consecutive student tokens, with the teacher's tokens for their spans. No span crosses into another chunk."""

    teacher_start: int
    size: int = 0
    teacher_ids: list[int] = field(default_factory=list)
    spans: list[tuple[int, int, int, int]] = field(default_factory=list)  # first and last of student, then teacher


@dataclass
class MicroBatch:
    """One rank's rows in one round. With no rows, it holds one token of weight zero."""

    rows: Sequence[Row]
    network: Network
    temperature: float
    chunk_tokens: int
    teacher: Teacher | None  # on all ranks, if any of them distils in this round
    old_logp_T: Tensor | None = None  # stays None if the weights have not moved since sampling
    reference_logp_T: Tensor | None = None

    def __post_init__(self) -> None:
        samples = [row.sample for row in self.rows]
        self.lengths = [sample.length for sample in samples]
        self.ids_T = self._per_token([sample.raw_ids for sample in samples], torch.long)
        self.row_T = self._per_token([[number] * length for number, length in enumerate(self.lengths)], torch.long)
        self.sampled_T = self._per_row([sample.raw_logprobs is not None for sample in samples]).bool()
        self.sampler_logp_T = self._per_token([s.raw_logprobs or [0.0] * s.length for s in samples])

    def forward(self, sums: MetricSums) -> Tokens:
        """Collective."""
        inputs = [row.teacher_input.ids for row in self.rows if row.teacher_input and row.is_distilled]
        out = self._forward(self.teacher.forward(inputs) if self.teacher else None)
        sums.mean("entropy", out["entropy"][: sum(self.lengths)])
        if self.old_logp_T is None:
            self.add_gap(sums, out["logp"].detach())
        return Tokens(
            logp=out["logp"],
            untempered_logp=out.get("untempered_logp", out["logp"]),
            divergence=out["divergence"],
            old_logp=out["logp"].detach() if self.old_logp_T is None else self.old_logp_T,
            reference_logp=self.reference_logp_T,
            sampler_logp=self.sampler_logp_T,
            sampled=self.sampled_T,
            advantage=self._per_row([row.advantage or 0.0 for row in self.rows]),
            row=self.row_T,
            weights={name: self._weights(name) for name in TERMS},
        )

    @torch.no_grad()
    def logprobs(self) -> Tensor:
        """Collective."""
        return self._forward(None)["logp"]

    def add_gap(self, sums: MetricSums, logp_T: Tensor) -> None:
        sums.mean(GAP, (logp_T - self.sampler_logp_T).abs()[self.sampled_T])

    def _forward(self, taught: TeacherOutput | None) -> dict[str, Tensor]:
        chunks = self._chunks(distilling=taught is not None)
        sizes = [chunk.size for chunk in chunks]

        def consume(states_TW: Tensor, head: Head) -> dict[str, Tensor]:
            outputs, head = [], head.summing()
            for chunk, *inputs in zip(chunks, states_TW.split(sizes), self.ids_T.split(sizes), strict=True):
                compute = functools.partial(self._compute, chunk, head, taught)
                # Logits are made again in the backward pass, but for the last chunk's, which it needs first.
                if chunk is not chunks[-1] and torch.is_grad_enabled():
                    compute = functools.partial(checkpoint, compute, use_reentrant=False, preserve_rng_state=False)
                outputs.append(compute(*inputs))
            return {name: torch.cat([output[name] for output in outputs]) for name in outputs[0]}

        return self.network.forward_packed([row.ids for row in self.rows], consume)

    def _compute(
        self, chunk: Chunk, head: Head, taught: TeacherOutput | None, states_CW: Tensor, ids_C: Tensor
    ) -> dict[str, Tensor]:
        logits_CV = head(states_CW)
        logp_CV = tempered_logprobs(logits_CV, self.temperature)
        out = {"logp": logp_CV.gather(1, ids_C[:, None])[:, 0], "divergence": logp_CV.new_zeros(chunk.size)}
        if self.temperature != 1 and any(row.cross_entropy for row in self.rows):
            out["untempered_logp"] = logits_CV.log_softmax(-1).gather(1, ids_C[:, None])[:, 0]
        del logits_CV
        with torch.no_grad():
            out["entropy"] = -logp_CV.exp().mul_(logp_CV).sum(-1)
        if not (chunk.spans and taught and self.teacher):
            return out

        first_S, last_S, *teacher_bounds = ids_C.new_tensor(chunk.spans).T
        positions = slice(chunk.teacher_start, chunk.teacher_start + len(chunk.teacher_ids))
        logq = tempered_logprobs(taught.logits(positions, head), self.temperature)
        theirs = Spans(logq, ids_C.new_tensor(chunk.teacher_ids), *teacher_bounds)
        divergence_S = self.teacher.divergence(Spans(logp_CV, ids_C, first_S, last_S), theirs)
        return out | {"divergence": out["divergence"].index_copy(0, last_S, divergence_S)}

    def _chunks(self, distilling: bool) -> list[Chunk]:
        limit = max(1, self.chunk_tokens // (DISTILL_CHUNK_DIVISOR if distilling else 1))
        chunks = [Chunk(teacher_start=0)]
        for size, teacher_ids in self._spans(distilling):
            chunk = chunks[-1]
            if chunk.size and max(chunk.size + size, len(chunk.teacher_ids) + len(teacher_ids)) > limit:
                chunks.append(chunk := Chunk(chunk.teacher_start + len(chunk.teacher_ids)))
            if teacher_ids:
                taught = len(chunk.teacher_ids)
                chunk.spans.append((chunk.size, chunk.size + size - 1, taught, taught + len(teacher_ids) - 1))
            chunk.size += size
            chunk.teacher_ids += teacher_ids
        return chunks if self.rows else [Chunk(teacher_start=0, size=1)]

    def _spans(self, distilling: bool) -> Iterator[tuple[int, list[int]]]:
        """Student tokens and the teacher's ids for them. A token that is not distilled is a span without any."""
        for row, length in zip(self.rows, self.lengths, strict=True):
            covered = 0
            if distilling and row.teacher_input and row.is_distilled:
                teacher_ids, *ends = row.sample.for_teacher
                bounds = itertools.pairwise([(0, 0), *zip(*ends, strict=True)])
                for (start, teacher_start), (covered, teacher_end) in bounds:
                    yield covered - start, list(teacher_ids[teacher_start:teacher_end])
            yield from itertools.repeat((1, []), length - covered)

    def _weights(self, name: str) -> Tensor:
        terms = zip((getattr(row, name) for row in self.rows), self.lengths, strict=True)
        weights_T = self._per_token([term.weights(length) if term else [0.0] * length for term, length in terms])
        return weights_T * self._per_row([row.sample.weight for row in self.rows])

    def _per_token(self, rows: Sequence[Sequence[float]], dtype: torch.dtype = torch.float32) -> Tensor:
        values = [value for row in rows for value in row] or [0]
        return torch.tensor(values, dtype=dtype, device=self.network.device)

    def _per_row(self, values: Sequence[float]) -> Tensor:
        return self._per_token([values])[self.row_T]

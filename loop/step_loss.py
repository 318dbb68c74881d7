"""The loss of one micro-batch: the three terms over its rows, with logits made a chunk at a time.

Shapes: T completion tokens of the micro-batch, C tokens of a chunk, S its distilled spans, V vocabulary, W width.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from oneloop.losses.cross_tokenizer import VocabularyMatch, cross_tokenizer_loss, merge
from oneloop.losses.divergence import importance_weight, same_vocabulary_loss
from oneloop.losses.options import DistillOptions, PolicyOptions
from oneloop.losses.policy import kl_estimate, policy_loss, sampler_correction
from oneloop.models.head import Head
from oneloop.models.network import Network
from oneloop.models.teachers import Reading, Teacher
from oneloop.records import TERMS, Row
from oneloop.runtime.tally import Tally

GAP = "rollout/logprob_gap"
DISTILL_CHUNK_DIVISOR = 4  # a divergence holds about four times the logit-sized tensors of a log-probability


@dataclass
class LossSetup:
    """What all of an agent's micro-batches share."""

    network: Network
    temperature: float
    chunk_tokens: int
    policy: PolicyOptions
    distill: DistillOptions | None = None
    teacher: Teacher | None = None
    match: VocabularyMatch | None = None  # if the teacher has another vocabulary


@dataclass
class Chunk:
    """Consecutive student tokens, with the teacher's tokens for their spans. No span crosses into another chunk."""

    teacher_start: int
    size: int = 0
    teacher_ids: list[int] = field(default_factory=list)
    spans: list[tuple[int, int, int, int]] = field(default_factory=list)  # first and last of student, then teacher


class MicroBatch:
    """One rank's rows in one round. With no rows, it holds one token of weight zero."""

    def __init__(self, rows: Sequence[Row], setup: LossSetup, needs_teacher: bool) -> None:
        """`needs_teacher` is true on all ranks if any of them distils in this round."""
        self.rows, self.setup, self.needs_teacher = rows, setup, needs_teacher
        self.lengths = [len(row.sample.completion_ids) for row in rows]
        self.tokens_T = self._per_token([row.sample.completion_ids for row in rows], torch.long)
        self.row_T = self._per_token([[number] * length for number, length in enumerate(self.lengths)], torch.long)
        self.sampled_T = self._per_row([row.sample.logprobs is not None for row in rows]).bool()
        self.sampler_logp_T = self._per_token(
            [row.sample.logprobs or [0.0] * length for row, length in zip(rows, self.lengths, strict=True)]
        )
        self.old_logp_T: Tensor | None = None  # stays None if the weights have not moved since sampling
        self.reference_logp_T: Tensor | None = None

    @torch.no_grad()
    def logprobs(self) -> Tensor:
        """Collective."""
        return self._forward(None)["logp"]

    def loss(self, counts: dict[str, float], tally: Tally) -> Tensor:
        """This micro-batch's share of the step's loss, given each term's denominator. Collective."""
        setup, options, reading = self.setup, self.setup.policy, None
        if self.needs_teacher and setup.teacher:
            reading = setup.teacher.read([row.lesson.ids for row in self.rows if row.lesson and row.is_distilled])
        out = self._forward(reading)
        logp_T = out["logp"]
        old_logp_T = logp_T.detach() if self.old_logp_T is None else self.old_logp_T
        weights = {name: self._weights(name) / (counts[name] or 1) for name in TERMS}

        def corrected(losses_T: Tensor, cap: float | None) -> Tensor:
            return losses_T * sampler_correction(cap, old_logp_T, self.sampler_logp_T).where(self.sampled_T, 1.0)

        advantage_T = self._per_row([row.advantage or 0.0 for row in self.rows])
        policy_T, clipped_T = policy_loss(options, logp_T, old_logp_T, advantage_T, self.row_T)
        losses = {"policy": corrected(policy_T, options.sampler_correction)}
        if self.reference_logp_T is not None:
            kl_T = kl_estimate(logp_T, self.reference_logp_T)
            losses["policy"] = losses["policy"] + options.kl_beta * kl_T
            tally.mean("policy/kl", kl_T[weights["policy"] != 0])
        losses["cross_entropy"] = -out.get("untempered_logp", logp_T)
        losses["distill"] = out["divergence"]
        if setup.distill:
            moved_T = importance_weight(setup.distill.importance_clip, logp_T, old_logp_T).where(self.sampled_T, 1.0)
            losses["distill"] = corrected(out["divergence"] * moved_T, setup.distill.sampler_correction)

        terms = {name: (weights[name] * losses[name]).sum() for name in TERMS}
        for name in (name for name in TERMS if counts[name]):
            tally.sum(f"loss/{name}", terms[name])
        tally.mean("entropy", out["entropy"][: sum(self.lengths)])
        tally.mean("policy/clipped", clipped_T[weights["policy"] != 0])
        if self.old_logp_T is None:
            self.add_gap(tally, old_logp_T)
        loss = torch.stack(list(terms.values())).sum()
        tally.sum("loss", loss)
        return loss

    def add_gap(self, tally: Tally, logp_T: Tensor) -> None:
        tally.mean(GAP, (logp_T - self.sampler_logp_T).abs()[self.sampled_T])

    def _forward(self, reading: Reading | None) -> dict[str, Tensor]:
        chunks = self._chunks(distilling=reading is not None)
        sizes = [chunk.size for chunk in chunks]

        def consume(states_TW: Tensor, head: Head) -> dict[str, Tensor]:
            outputs, head = [], head.summing()
            for chunk, *inputs in zip(chunks, states_TW.split(sizes), self.tokens_T.split(sizes), strict=True):
                compute = functools.partial(self._compute, chunk, head, reading)
                # Logits are made again in the backward pass, but for the last chunk's, which it needs first.
                if chunk is not chunks[-1] and torch.is_grad_enabled():
                    compute = functools.partial(checkpoint, compute, use_reentrant=False, preserve_rng_state=False)
                outputs.append(compute(*inputs))
            return {name: torch.cat([output[name] for output in outputs]) for name in outputs[0]}

        return self.setup.network.forward_packed([row.ids for row in self.rows], consume)

    def _compute(
        self, chunk: Chunk, head: Head, reading: Reading | None, states_CW: Tensor, tokens_C: Tensor
    ) -> dict[str, Tensor]:
        setup, logits_CV = self.setup, head(states_CW)
        logp_CV = tempered_logprobs(logits_CV, setup.temperature)
        out = {"logp": logp_CV.gather(1, tokens_C[:, None])[:, 0], "divergence": logp_CV.new_zeros(chunk.size)}
        if setup.temperature != 1 and any(row.cross_entropy for row in self.rows):
            out["untempered_logp"] = logits_CV.log_softmax(-1).gather(1, tokens_C[:, None])[:, 0]
        del logits_CV
        with torch.no_grad():
            out["entropy"] = -logp_CV.exp().mul_(logp_CV).sum(-1)
        if not (chunk.spans and reading and setup.distill):
            return out

        first_S, last_S, teacher_first_S, teacher_last_S = tokens_C.new_tensor(chunk.spans).T
        positions = slice(chunk.teacher_start, chunk.teacher_start + len(chunk.teacher_ids))
        logq = tempered_logprobs(reading.logits(positions, head), setup.temperature)
        if setup.match:
            logq_SV = merge(logq, tokens_C.new_tensor(chunk.teacher_ids), teacher_first_S, teacher_last_S)
            loss_S = cross_tokenizer_loss(
                setup.distill, setup.match, merge(logp_CV, tokens_C, first_S, last_S), logq_SV
            )
        else:
            logp_SV = logp_CV if len(last_S) == chunk.size else logp_CV[last_S]
            loss_S = same_vocabulary_loss(setup.distill, logp_SV, logq, tokens_C[last_S])
        return out | {"divergence": out["divergence"].index_copy(0, last_S, loss_S)}

    def _chunks(self, distilling: bool) -> list[Chunk]:
        limit = max(1, self.setup.chunk_tokens // (DISTILL_CHUNK_DIVISOR if distilling else 1))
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
            if distilling and row.lesson and row.is_distilled:
                for (start, teacher_start), (covered, teacher_end) in itertools.pairwise([(0, 0), *row.lesson.ends]):
                    yield covered - start, row.lesson.completion_ids[teacher_start:teacher_end]
            yield from itertools.repeat((1, []), length - covered)

    def _weights(self, name: str) -> Tensor:
        terms = zip((getattr(row, name) for row in self.rows), self.lengths, strict=True)
        weights_T = self._per_token([term.weights(length) if term else [0.0] * length for term, length in terms])
        return weights_T * self._per_row([row.sample.weight for row in self.rows])

    def _per_token(self, rows: Sequence[Sequence[float]], dtype: torch.dtype = torch.float32) -> Tensor:
        values = [value for row in rows for value in row] or [0]
        return torch.tensor(values, dtype=dtype, device=self.setup.network.device)

    def _per_row(self, values: Sequence[float]) -> Tensor:
        return self._per_token([values])[self.row_T]


def tempered_logprobs(logits: Tensor, temperature: float) -> Tensor:
    return (logits if temperature == 1 else logits / temperature).log_softmax(-1)

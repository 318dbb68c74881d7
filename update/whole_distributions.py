"""Per-token outputs that need the distribution over the whole vocabulary, such as the divergence from a teacher.

Autograd differentiates these, so they take more memory than the sampled tokens' log-probabilities alone (head.py).
The logits are therefore computed a chunk of tokens at a time. A span is a run of the student's tokens together with
the teacher's tokens for the same text. With one tokenizer each token is a span. No span crosses into another chunk.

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

from oneloop.losses.kept_sets import KeptMasks, chosen_logprobs
from oneloop.models.head import Head, tempered_logprobs
from oneloop.models.network import Network
from oneloop.records import Row, Spans
from oneloop.runtime.ranks import upload
from oneloop.update.teachers import TeacherOutput


class Chunk(NamedTuple):
    """Consecutive completion tokens of the student, with the teacher's tokens for the same text."""

    first: int  # the index of its first token in the micro-batch
    size: int
    teacher_positions: slice  # among all of the teacher's completion tokens
    teacher_ids: Tensor
    spans_4S: Tensor  # Each distilled span's first and last token within the chunk: the student's, then the teacher's.


class TeacherChunk(NamedTuple):
    """The teacher's side of a chunk, and where the spans lie on both sides."""

    divergence: Callable[[Spans, Spans], Tensor]
    logits: Tensor
    ids: Tensor
    student_first_S: Tensor
    student_last_S: Tensor
    first_S: Tensor
    last_S: Tensor


@dataclass
class WholeDistributions:
    """Computes `logp`, `entropy`, `divergence` and, if it is needed, `untempered_logp` from final hidden states."""

    network: Network
    temperature: float
    needs_untempered: bool
    needs_entropy_gradient: bool
    teacher_output: TeacherOutput | None
    kept: KeptMasks | None  # set under top-p or top-k

    def __call__(
        self, rows: Sequence[Row], distilled_rows: Collection[Row], states_TW: Tensor, ids_T: Tensor, head: Head
    ) -> dict[str, Tensor]:
        """Return a dict of each completion token's `logp`, `entropy`, `divergence` and, if needed, `untempered_logp`.

        They are computed from the final hidden states and the LM head, a chunk of tokens at a time, with activation
        checkpointing. The divergence is from the teacher, and is 0 outside `distilled_rows`.
        """
        chunks = cut_into_chunks(rows, distilled_rows, self.network.choices.distill_chunk_tokens, self.network.device)
        head = head.with_summed_gradient()
        sizes = [chunk.size for chunk in chunks]
        outputs = []
        for chunk, states_CW, ids_C in zip(chunks, states_TW.split(sizes), ids_T.split(sizes), strict=True):
            compute = functools.partial(self._compute_chunk, chunk, head)
            # The backward pass computes the logits again. It needs the last chunk's first, so those are kept.
            if chunk is not chunks[-1] and torch.is_grad_enabled():
                compute = functools.partial(checkpoint, compute, use_reentrant=False, preserve_rng_state=False)
            outputs.append(compute(states_CW, ids_C))
        return {name: torch.cat([output[name] for output in outputs]) for name in outputs[0]}

    def _compute_chunk(self, chunk: Chunk, head: Head, states_CW: Tensor, ids_C: Tensor) -> dict[str, Tensor]:
        """Compute a chunk of tokens' logits, and return their `logp`, `entropy` and `divergence` from any teacher.

        The dict also has `untempered_logp` if that is needed.
        """
        teacher = None
        if self.teacher_output and len(chunk.teacher_ids):
            teacher_logits = self.teacher_output.logits(chunk.teacher_positions, head)
            teacher = TeacherChunk(self.teacher_output.divergence, teacher_logits, chunk.teacher_ids, *chunk.spans_4S)
        logits_CV = head(states_CW)
        kept_CV = self.kept.mask(chunk.first, logits_CV) if self.kept else None
        return self.network.compiled(outputs_from_logits)(
            logits_CV, ids_C, self.temperature, self.needs_untempered, self.needs_entropy_gradient, teacher, kept_CV
        )


def outputs_from_logits(
    logits_CV: Tensor,
    ids_C: Tensor,
    temperature: float,
    needs_untempered: bool,
    needs_entropy_gradient: bool,
    teacher: TeacherChunk | None,
    kept_CV: Tensor | None,
) -> dict[str, Tensor]:
    """Return a dict of each token's `logp`, `entropy` and `divergence` from the teacher, given a chunk of logits.

    `needs_untempered` adds `untempered_logp`, which is at temperature 1. The entropy is detached unless
    `needs_entropy_gradient`. Where several tokens are compared with the teacher as one span, the divergence is on the
    last. It is 0 at the others, and at tokens that are not distilled. The mask `kept_CV` applies only to `logp`.
    """
    logp_CV = tempered_logprobs(logits_CV, temperature)
    outputs = {"logp": chosen_logprobs(logp_CV, ids_C, kept_CV), "divergence": torch.zeros_like(logp_CV[:, 0])}
    if needs_untempered:
        outputs["untempered_logp"] = logits_CV.log_softmax(-1).gather(1, ids_C[:, None])[:, 0]
    if needs_entropy_gradient:
        outputs["entropy"] = -(logp_CV.exp() * logp_CV).sum(-1)
    else:
        outputs["entropy"] = -logp_CV.detach().exp().mul_(logp_CV.detach()).sum(-1)
    if teacher:
        teacher_logp = tempered_logprobs(teacher.logits, temperature)
        divergence_S = teacher.divergence(
            Spans(logp_CV, ids_C, teacher.student_first_S, teacher.student_last_S),
            Spans(teacher_logp, teacher.ids, teacher.first_S, teacher.last_S),
        )
        outputs["divergence"] = outputs["divergence"].index_copy(0, teacher.student_last_S, divergence_S)
    return outputs


def cut_into_chunks(
    rows: Sequence[Row], distilled_rows: Collection[Row], max_tokens: int, device: torch.device
) -> list[Chunk]:
    """Cut the samples' completion tokens into chunks of at most `max_tokens`, for student and teacher alike.

    Each chunk has its size and, for `distilled_rows`, the teacher's tokens for the same text and how the two line up.
    No cut falls inside a span, which is a run of tokens that covers the same text in both tokenizations. A span of over
    `max_tokens` becomes a chunk of its own.
    """
    span_sizes, teacher_ids = _span_sizes_and_teacher_ids(rows, distilled_rows)
    bounds = np.pad(span_sizes.cumsum(1), [(0, 0), (1, 0)])  # where each span starts, for student and teacher
    teacher_ids_T = upload(teacher_ids, device)
    chunks = []
    first = 0
    while first < span_sizes.shape[1]:
        stop = min(int(side.searchsorted(side[first] + max_tokens, "right")) - 1 for side in bounds)
        stop = max(stop, first + 1)
        student, teacher = bounds[:, first : stop + 1] - bounds[:, [first]]
        spans = np.stack([student[:-1], student[1:] - 1, teacher[:-1], teacher[1:] - 1])
        distilled_spans = np.ascontiguousarray(spans[:, np.diff(teacher) > 0])
        positions = slice(int(bounds[1, first]), int(bounds[1, stop]))
        spans_4S = upload(distilled_spans, device)
        chunks.append(Chunk(int(bounds[0, first]), int(student[-1]), positions, teacher_ids_T[positions], spans_4S))
        first = stop
    return chunks


def _span_sizes_and_teacher_ids(rows: Sequence[Row], distilled_rows: Collection[Row]) -> tuple[np.ndarray, np.ndarray]:
    """Return a [2, spans] array of each span's student and teacher token counts, and the teacher's completion ids.

    A span is a run of tokens that covers the same text in both tokenizations. A token that the teacher does not read,
    as outside `distilled_rows`, is a span of 1 student token and 0 teacher tokens.
    """
    unread_token = np.array([[1], [0]])
    sizes = [np.zeros((2, 0), int) if rows else unread_token]  # A micro-batch without rows has one filler token.
    teacher_ids = [np.zeros(0, int)]
    for row in rows:
        covered_tokens = 0
        if row in distilled_rows:
            alignment = row.sample.for_teacher
            sizes.append(np.diff(np.array([alignment.ends, alignment.teacher_ends], int), prepend=0))
            teacher_ids.append(np.array(alignment.ids, int))
            covered_tokens = alignment.ends[-1]
        sizes.append(np.tile(unread_token, row.sample.length - covered_tokens))
    return np.concatenate(sizes, 1), np.concatenate(teacher_ids)

"""Distillation between two vocabularies, over spans of tokens that cover the same bytes (GOLD and ULD).

Unlike TRL's GOLD: merging is Bayesian only, stop tokens are matched and trained, and the matched term has a
bucket for the remaining mass, so it is never negative.

Shapes: C tokens of one side, S spans, V that side's vocabulary, M matched entries.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from oneloop.losses.distill.divergence import divergence, with_tail
from oneloop.losses.options import DistillOptions

LOG_FLOOR = math.log(1e-8)


@dataclass(frozen=True)
class VocabularyMatch:
    """The ids that mean the same on both sides, pair by pair, and those that are left on each."""

    student_M: Tensor
    teacher_M: Tensor
    student_rest: Tensor
    teacher_rest: Tensor

    @staticmethod
    def of(pairs: dict[int, int], student_size: int, teacher_size: int, device: torch.device) -> "VocabularyMatch":
        rests = sorted({*range(student_size)} - {*pairs}), sorted({*range(teacher_size)} - {*pairs.values()})
        columns = (list(pairs), list(pairs.values()), *rests)
        return VocabularyMatch(*(torch.tensor(ids, dtype=torch.long, device=device) for ids in columns))


def merge(logp_CV: Tensor, tokens_C: Tensor, first_S: Tensor, last_S: Tensor) -> Tensor:
    """Each span's last distribution, times the probabilities of its earlier tokens. In logs, and unnormalised."""
    own_C = logp_CV.gather(1, tokens_C[:, None])[:, 0].clamp(min=LOG_FLOOR).double()
    before_C = own_C.cumsum(0) - own_C
    return logp_CV[last_S] + (before_C[last_S] - before_C[first_S]).to(logp_CV.dtype)[:, None]


def uld(logp: Tensor, logq: Tensor) -> Tensor:
    """The distance between the sorted probabilities. It sees their shape, not which token has which."""
    width = max(logp.shape[1], logq.shape[1])
    p, q = (F.pad(side.exp().sort(descending=True).values, (0, width - side.shape[1])) for side in (logp, logq))
    return (p - q).abs().sum(-1)


def cross_tokenizer_loss(options: DistillOptions, match: VocabularyMatch, logp_SV: Tensor, logq_SV: Tensor) -> Tensor:
    """Of merged distributions."""
    if options.cross_tokenizer_loss == "uld":
        return uld(logp_SV, logq_SV)
    share = len(match.teacher_M) / logq_SV.shape[1]
    matched_weight, unmatched_weight = options.hybrid_weights or (share, 1 - share)
    matched = with_tail(logp_SV[:, match.student_M]), with_tail(logq_SV[:, match.teacher_M])
    loss_S = matched_weight * divergence(*matched, options.alpha)
    if len(match.student_rest) and len(match.teacher_rest):
        loss_S = loss_S + unmatched_weight * uld(logp_SV[:, match.student_rest], logq_SV[:, match.teacher_rest])
    return loss_S

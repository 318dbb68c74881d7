"""Distillation from a teacher with another tokenizer, by universal logit distillation (ULD) or GOLD's hybrid loss.

The two models are compared span by span. A span is a run of tokens that covers the same bytes in both tokenizations.

Unlike in TRL's GOLD, a span's tokens are merged only in the Bayesian way, and stop tokens are matched and trained.
The term over shared tokens also has a bucket for the remaining probability, so that it is never negative.

Shapes: C tokens of one model, S spans, V that model's vocabulary, M tokens that both vocabularies have.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from oneloop.losses.distill.divergence import divergence, with_tail
from oneloop.losses.options import DistillOptions

MIN_LOGPROB = math.log(1e-8)


@dataclass(frozen=True)
class VocabularyMatch:
    """Which tokens two vocabularies share. `student_M[i]` and `teacher_M[i]` are the two ids of the same token."""

    student_M: Tensor
    teacher_M: Tensor
    student_unmatched: Tensor  # the ids of tokens that the teacher's vocabulary lacks
    teacher_unmatched: Tensor

    @staticmethod
    def from_pairs(
        pairs: dict[int, int], student_size: int, teacher_size: int, device: torch.device
    ) -> "VocabularyMatch":
        """Return id tensors of the tokens that student and teacher share, and of each vocabulary's other tokens.

        `pairs` maps the student's id of each shared token to the teacher's. The sizes are those of the two
        vocabularies.
        """

        def to_tensor(ids: list[int]) -> Tensor:
            return torch.tensor(ids, dtype=torch.long, device=device)

        return VocabularyMatch(
            student_M=to_tensor(list(pairs)),
            teacher_M=to_tensor(list(pairs.values())),
            student_unmatched=to_tensor(sorted(set(range(student_size)) - set(pairs))),
            teacher_unmatched=to_tensor(sorted(set(range(teacher_size)) - set(pairs.values()))),
        )


def merge_spans(logp_CV: Tensor, tokens_C: Tensor, first_S: Tensor, last_S: Tensor) -> Tensor:
    """Merge the next-token distributions within each span of tokens, and return [spans, vocabulary] log-probabilities.

    A span's result is the distribution at its last token, times the probabilities of its earlier tokens, so it is not
    normalised. `tokens_C` are the token ids, and `first_S` and `last_S` the positions of each span's first and last
    token.
    """
    token_logp_C = logp_CV.gather(1, tokens_C[:, None])[:, 0].clamp(min=MIN_LOGPROB).double()
    sum_before_C = token_logp_C.cumsum(0) - token_logp_C
    earlier_tokens_logp_S = sum_before_C[last_S] - sum_before_C[first_S]
    return logp_CV[last_S] + earlier_tokens_logp_S.to(logp_CV.dtype)[:, None]


def uld(logp: Tensor, logq: Tensor) -> Tensor:
    """Return the ULD loss: the L1 distance between two distributions, each sorted by probability.

    It compares their shapes, and ignores which token has which probability. The shorter one is padded with zeros.
    """
    width = max(logp.shape[1], logq.shape[1])

    def sorted_probabilities(logprobs: Tensor) -> Tensor:
        return F.pad(logprobs.exp().sort(descending=True).values, (0, width - logprobs.shape[1]))

    return (sorted_probabilities(logp) - sorted_probabilities(logq)).abs().sum(-1)


def cross_tokenizer_loss(options: DistillOptions, match: VocabularyMatch, logp_SV: Tensor, logq_SV: Tensor) -> Tensor:
    """Return the distillation loss between a student (p) and a teacher (q) with different vocabularies, for each span.

    A span is a stretch of text at whose ends both tokenizations line up, and the inputs have one distribution for each.
    The `uld` loss is the L1 distance of the sorted probabilities. The `hybrid` loss is a weighted sum of the KL or
    Jensen-Shannon divergence over the tokens that both vocabularies have, and of `uld` over the others.
    """
    if options.cross_tokenizer_loss == "uld":
        return uld(logp_SV, logq_SV)
    matched_share = len(match.teacher_M) / logq_SV.shape[1]
    matched_weight, unmatched_weight = options.hybrid_weights or (matched_share, 1 - matched_share)
    matched_logp = with_tail(logp_SV[:, match.student_M])
    matched_logq = with_tail(logq_SV[:, match.teacher_M])
    loss_S = matched_weight * divergence(matched_logp, matched_logq, options.alpha)
    if len(match.student_unmatched) and len(match.teacher_unmatched):
        unmatched_loss_S = uld(logp_SV[:, match.student_unmatched], logq_SV[:, match.teacher_unmatched])
        loss_S = loss_S + unmatched_weight * unmatched_loss_S
    return loss_S

"""The plain forward pass that check_gradient.py compares the training loop with.

It runs the stock transformers model on one sequence at a time, with unsharded weights in one process. It uses none of
the loop's packing, attention kernels, chunked logits or FSDP.

Shapes: L completion tokens of the row, V vocabulary.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from oneloop.models import lora
from oneloop.models.network import Network
from oneloop.models.vision.vision_check import stock_model_inputs
from oneloop.records import Ids, Pair, Row, Spans, pairs_of
from oneloop.runtime import ranks
from oneloop.update.teachers import Teacher


class UnpackedModel:
    """An unsharded copy of a network as it is now, which runs as the stock transformers model.

    `replaced_weights` take the place of the network's weights of the same names. All ranks must construct it, since
    that all-gathers the weights. Only rank 0 keeps them, so only rank 0 may call the methods.
    """

    def __init__(self, network: Network, replaced_weights: Mapping[str, Tensor] | None = None) -> None:
        """Build a plain transformers model, and all-gather the network's weights for it. All ranks must call this.

        Only rank 0 keeps the weights, and the trainable ones are clones that collect their own gradients.
        `replaced_weights` take the place of the network's weights of the same names.
        """
        self.vocab_size = network.spec.vocab_size
        self.device = network.device
        self.images = network.images
        self.model = network.spec.skeleton()
        if network.spec.lora:
            lora.inject(self.model, network.spec.lora)
        if getattr(self.model.config, "attn_logit_softcapping", None):  # SDPA would leave the soft-capping out.
            self.model.set_attn_implementation("eager")
        self.model.eval()

        replacements = network.by_name(dict(replaced_weights or {}))
        self.tensors = {}
        for name, tensor in itertools.chain(network.model.named_parameters(), network.model.named_buffers()):
            gathered = ranks.full_tensor(replacements.get(name, tensor).detach())
            if ranks.is_rank0():
                self.tensors[name] = gathered.clone().requires_grad_() if tensor.requires_grad else gathered

    def logits(self, ids: Ids) -> Tensor:
        """Return the fp32 logits that predict a sample's completion tokens, with one forward pass for each turn.

        `ids` is one pair of prompt ids and completion ids, or a list with such a pair for each turn.
        """
        return torch.cat([self._turn_logits(pair) for pair in pairs_of(ids)])

    def _turn_logits(self, pair: Pair) -> Tensor:
        """Return the fp32 logits that predict the completion tokens of one pair of prompt and completion."""
        prompt_ids, completion_ids = pair
        ids = np.array([*prompt_ids, *completion_ids])
        with stock_model_inputs(self.model, self.images, ids, self.device) as inputs:
            output = torch.func.functional_call(self.model, self.tensors, (), inputs | {"use_cache": False})
        return output.logits[0, len(prompt_ids) - 1 : -1, : self.vocab_size].float()

    @torch.no_grad()
    def logprobs(self, row: Row, temperature: float) -> Tensor:
        """Return the log-probability of each of the row's completion tokens at this temperature, without gradient."""
        return logprobs_as_sampled(self.logits(row.ids) / temperature, row)


def logprobs_as_sampled(logits_LV: Tensor, row: Row) -> Tensor:
    """Return the log-probabilities of the row's completion tokens, each within any set that the sampler kept for it."""
    kept_sets = row.sample.kept_sets
    if kept_sets:
        offsets_LV = torch.full_like(logits_LV, -torch.inf)
        kept_ids = iter(kept_sets.ids)
        for position, token in enumerate(row.sample.stored.completion_ids):
            offsets_LV[position, [token, *itertools.islice(kept_ids, kept_sets.sizes[position])]] = 0
        logits_LV = logits_LV + offsets_LV
    return completion_logprobs(logits_LV.log_softmax(-1), row)


def completion_logprobs(logp_LV: Tensor, row: Row) -> Tensor:
    """Pick the log-probabilities of the row's completion tokens out of those of the whole vocabulary."""
    return logp_LV[range(row.sample.length), list(row.sample.stored.completion_ids)]


def unpacked_teacher(teacher: Teacher) -> Callable[[Ids], Tensor]:
    """Return a function from a sample's token ids to the teacher's logits for the completion, without gradient.

    It runs a plain, unsharded transformers model on one sequence at a time, for the gradient check. All ranks must call
    this, since it all-gathers the teacher's weights. Only rank 0 may call the function that it returns.
    """
    network = teacher.network
    if teacher.kind == "trust_region":
        weighted_models = [
            (1 - teacher.rate, UnpackedModel(network, teacher.weights)),
            (teacher.rate, UnpackedModel(network)),
        ]
    elif teacher.kind == "frozen_base":
        zero_adapter = {name: torch.zeros_like(weight) for name, weight in network.trainable_parameters().items()}
        weighted_models = [(1.0, UnpackedModel(network, zero_adapter))]
    else:
        weighted_models = [(1.0, UnpackedModel(network, teacher.weights))]

    @torch.no_grad()
    def logits(ids: Ids) -> Tensor:
        """Return the teacher's logits for a completion: a weighted sum over its models, with end tokens swapped.

        The swap applies only if student and teacher end a turn with different tokens.
        """
        logits_LV = torch.stack([weight * model.logits(ids) for weight, model in weighted_models]).sum(0)
        logits_LV[:, teacher.swapped_ids] = logits_LV[:, teacher.swapped_ids[::-1]]
        return logits_LV

    return logits


def divergence(teacher: Teacher, row: Row, logp_LV: Tensor, teacher_logp_LV: Tensor) -> Tensor:
    """Return the student's divergence from the teacher at each completion token of one sample, without chunking.

    The inputs are both models' full-vocabulary log-probabilities. If the tokenizers differ, there is one divergence for
    each run of tokens that covers the same text in both. It is on the run's last token, and the others get 0.
    """
    alignment = row.sample.for_teacher
    student_spans = _spans(logp_LV, row.sample.stored.completion_ids, alignment.ends)
    teacher_spans = _spans(teacher_logp_LV, alignment.ids, alignment.teacher_ends)
    divergence_by_span = teacher.divergence(student_spans, teacher_spans)
    return logp_LV.new_zeros(row.sample.length).index_copy(0, student_spans.last_S, divergence_by_span)


def _spans(logp_LV: Tensor, ids: Sequence[int], span_ends: Sequence[int]) -> Spans:
    """Bundle a completion's log-probabilities and token ids with the first and last position of each span of tokens.

    The spans are consecutive, and `span_ends` has the position after each span's last token.
    """

    def to_tensor(values: np.ndarray) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=logp_LV.device)

    ends = np.array(span_ends)
    starts = np.r_[0, ends[:-1]]
    return Spans(logp_LV, ids_C=to_tensor(np.array(ids)), first_S=to_tensor(starts), last_S=to_tensor(ends - 1))

"""The stock model on one row at a time, with whole weights in one process. `check_gradient.py` holds the loop to it.

It uses nothing of the packing, the attention kernels, the chunks or FSDP.

Shapes: L completion tokens of the row, V vocabulary.
"""

import itertools
from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor

from oneloop.models import lora
from oneloop.models.network import Network
from oneloop.models.vision.vision_check import as_the_stock_model_takes_it
from oneloop.records import Ids, Pair, Row, Spans, pairs_of
from oneloop.runtime import ranks
from oneloop.update.teachers import Teacher


class Unpacked:
    def __init__(self, network: Network, others: Mapping[str, Tensor] | None = None) -> None:
        """A copy of the network as it is now, but for the weights in `others`. Only rank 0 may call it. Collective."""
        self.vocab_size, self.device, self.model = network.spec.vocab_size, network.device, network.spec.skeleton()
        if network.spec.lora:
            lora.inject(self.model, network.spec.lora)
        if getattr(self.model.config, "attn_logit_softcapping", None):  # which SDPA leaves out
            self.model.set_attn_implementation("eager")
        self.model.eval()
        self.tensors, self.images, others = {}, network.images, network.by_name(dict(others or {}))
        for name, own in itertools.chain(network.model.named_parameters(), network.model.named_buffers()):
            whole = ranks.whole(others.get(name, own).detach())
            if ranks.is_rank0():
                self.tensors[name] = whole.clone().requires_grad_() if own.requires_grad else whole

    def logits(self, ids: Ids) -> Tensor:
        return torch.cat(list(map(self._of_turn, pairs_of(ids))))

    def _of_turn(self, pair: Pair) -> Tensor:
        with as_the_stock_model_takes_it(
            self.model, self.images, np.array([*pair[0], *pair[1]]), self.device
        ) as inputs:
            output = torch.func.functional_call(self.model, self.tensors, (), inputs | {"use_cache": False})
        return output.logits[0, len(pair[0]) - 1 : -1, : self.vocab_size].float()

    @torch.no_grad()
    def logprobs(self, row: Row, temperature: float) -> Tensor:
        return chosen((self.logits(row.ids) / temperature).log_softmax(-1), row)


def chosen(logp_LV: Tensor, row: Row) -> Tensor:
    return logp_LV[range(row.sample.length), list(row.sample.stored.completion_ids)]


def unpacked_teacher(teacher: Teacher) -> Callable[[Ids], Tensor]:
    """Its logits for a row's ids. Collective."""
    network = teacher.network
    others = teacher.weights
    if teacher.kind == "frozen_base":
        others = {name: torch.zeros_like(weight) for name, weight in network.trained().items()}
    mixed = [(1 - teacher.rate if teacher.kind == "trust_region" else 1.0, Unpacked(network, others))]
    mixed += [(teacher.rate, Unpacked(network))] if teacher.kind == "trust_region" else []

    @torch.no_grad()
    def logits(ids: Ids) -> Tensor:
        logits_LV = torch.stack([share * model.logits(ids) for share, model in mixed]).sum(0)
        logits_LV[:, teacher.swapped_ids] = logits_LV[:, teacher.swapped_ids[::-1]]
        return logits_LV

    return logits


def divergence(teacher: Teacher, row: Row, logp_LV: Tensor, teacher_logp_LV: Tensor) -> Tensor:
    """Of a whole row at once."""

    def spans(logp: Tensor, ids: object, ends: object) -> Spans:
        bounds = np.array(ids), np.r_[0, np.array(ends)[:-1]], np.array(ends) - 1
        return Spans(logp, *(torch.tensor(part, dtype=torch.long, device=logp.device) for part in bounds))

    teacher_ids, ends, teacher_ends = row.sample.for_teacher
    student = spans(logp_LV, row.sample.stored.completion_ids, ends)
    values = teacher.divergence(student, spans(teacher_logp_LV, teacher_ids, teacher_ends))
    return logp_LV.new_zeros(row.sample.length).index_copy(0, student.last_S, values)

"""What `update` in train.py works with: one set of weights' optimizer, KL reference and teacher, and its batches."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from oneloop.models.hf.weight_files import stored_buffers
from oneloop.models.network import Network, Weights
from oneloop.models.parts import tower_weights
from oneloop.records import Row
from oneloop.runtime import ranks
from oneloop.runtime.checkpoint import prefixed
from oneloop.runtime.errors import UserError
from oneloop.runtime.logs.metrics import Metrics, MetricSums
from oneloop.settings.schema import Config
from oneloop.update.micro_batch import GAP, MicroBatch
from oneloop.update.optimizer import Optimizer
from oneloop.update.teachers import Teacher

MAX_GAP = {torch.float32: 0.01, torch.bfloat16: 0.15}
MAX_SKIPS_IN_A_ROW = 5


class Minibatch(NamedTuple):
    """What one optimizer step trains on."""

    rows: list[Row]  # of all ranks
    micro_batches: list[MicroBatch]  # of this rank


class Learner:
    """Every rank has all rows, so each works out the same division of labour."""

    def __init__(
        self, network: Network, config: Config, temperature: float, requested: Collection[str], teacher: Teacher | None
    ) -> None:
        """`requested` are the objective's `requested_inputs`."""
        self.network, self.config, self.temperature, self.teacher = network, config, temperature, teacher
        self.requested, self.skips_in_a_row = requested, 0
        self.reference = network.snapshot() if "reference_logp" in requested else {}
        self.optimizer = Optimizer(network, config.train)
        self.tower = {} if network.spec.lora else tower_weights(network.model)  # saved, though no resume reads it

    def minibatches(self, rows: Sequence[Row]) -> list[Minibatch]:
        """Contiguous parts that keep each group's rows together. An example that is drawn twice makes two groups."""
        families, count = defaultdict(list), self.config.train.minibatches
        for row in rows:
            families[row.sample.example_id, id(row.sample.example)].append(row)
        shards = (ranks.shard(list(families.values()), part, count) for part in range(count))
        parts = [[row for family in shard for row in family] for shard in shards if shard] or [[]]
        return [Minibatch(part, self.micro_batches([row for row in part if row.active])) for part in parts]

    def micro_batches(self, rows: Sequence[Row]) -> list[MicroBatch]:
        """This rank's. All ranks have equally many, and at least one."""
        batches = []
        for one_round in self.network.schedule([row.ids for row in rows]):
            own = [rows[number] for number in one_round[ranks.rank()]]
            is_taught = any(rows[n].needs_teacher(self.requested) for numbers in one_round for n in numbers)
            batches.append(MicroBatch(own, self.network, self.temperature, self.requested, is_taught))
        return batches or [MicroBatch([], self.network, self.temperature)]

    def one_by_one(self, batches: Sequence[MicroBatch]) -> Iterator[MicroBatch]:
        """Where they fit, weights are gathered before the first, and gradients reduced in the last one's backward pass.

        A teacher reads them first: all in one turn, if its states fit. Collective.
        """
        if self.config.train.router_aux_loss_coef and torch.is_grad_enabled():
            self._count_experts(batches)
        size = self.teacher.batches_per_turn if self.teacher else len(batches)
        for turn in (batches[first : first + size] for first in range(0, len(batches), size)):
            inputs = [list(batch.taught_rows.values()) for batch in turn if batch.needs_teacher]
            outputs = self.teacher.forward(inputs) if self.teacher and inputs else []
            with self.network.several_passes():
                for batch in turn:
                    self.network.reduce_gradients(now=batch is batches[-1])
                    batch.taught = outputs.pop(0) if batch.needs_teacher else None
                    yield batch
                    batch.taught = None

    def _count_experts(self, batches: Sequence[MicroBatch]) -> None:
        """A pass of its own, since each micro-batch's gradient depends on the choices of all the others."""
        with self.network.several_passes():
            chosen_E = torch.stack([batch.count_experts() for batch in batches]).sum(0)
        torch.distributed.all_reduce(chosen_E)
        for batch in batches:
            batch.chosen_E = chosen_E

    def old_and_reference_logprobs(self, minibatches: Sequence[Minibatch]) -> Metrics:
        """The passes without gradient that come before any step. With one step per batch, p_old needs none."""
        rows = [row for minibatch in minibatches for row in minibatch.rows]
        batches = [batch for minibatch in minibatches for batch in minibatch.micro_batches]
        self.add_reference_logprobs(batches)
        sampled = [row for row in rows if row.sample.stored.logprobs is not None]
        moves = len(minibatches) * self.config.train.passes > 1
        is_idle = bool(sampled) and not any(row.active for row in sampled)
        is_read = "old_logp" in self.requested or any(row.trains("policy") for row in rows) or (sampled and not is_idle)
        # A broken sampler earns equal rewards, so nothing is trained on. Check it on one row all the same.
        batches = batches * bool(moves and is_read) + (self.micro_batches(sampled[:1]) if is_idle else [])
        if not batches:
            return {}
        sums = MetricSums()
        with self.network.several_passes(), torch.compiler.set_stance("force_eager" if is_idle else "default"):
            for batch in batches:
                batch.old_logp_T = batch.logprobs()
                batch.add_gap(sums, batch.old_logp_T)
        self.check_sampler(metrics := sums.total())
        return metrics

    def add_reference_logprobs(self, batches: Sequence[MicroBatch]) -> None:
        if self.reference:
            with self.network.swapped_weights(self.reference), self.network.several_passes():
                for batch in batches:
                    batch.reference_logp_T = batch.logprobs()

    def check_sampler(self, metrics: Metrics) -> None:
        limit = self.config.rollout.max_logprob_gap or MAX_GAP[self.network.dtype]
        if metrics.get(GAP, 0.0) > limit:
            raise UserError(
                f"The sampler and the trainer disagree: {GAP} is {metrics[GAP]:.3g}, over the limit of {limit:g}. "
                "The step was not applied.\nThe engine has stale weights, or computes this model differently. "
                "Try rollout.engine=torch to tell which; rollout.max_logprob_gap sets the limit."
            )

    def after_step(self, applied: bool) -> None:
        if applied:
            self.network.mark_changed()
            self.skips_in_a_row = 0
            return
        self.skips_in_a_row += 1
        ranks.print0("warning: the gradient is not finite, so this update is skipped.")
        if self.skips_in_a_row == MAX_SKIPS_IN_A_ROW:
            raise UserError(
                f"The gradient was not finite {MAX_SKIPS_IN_A_ROW} times in a row; none reached the weights. "
                "Look at train.lr, train.precision and the size of the rewards."
            )

    def tensors(self, resting: Weights | None) -> dict[str, Tensor]:
        """What a checkpoint holds beside the optimizer's state. `resting` are its weights, if not in the network."""
        network = self.network
        buffers = {} if network.spec.lora else stored_buffers(network.model)
        tensors = prefixed("weights", network.by_name(resting or network.trained()) | buffers)
        tensors |= prefixed("reference", network.by_name(self.reference))
        return tensors | prefixed("teacher", network.by_name(self.teacher.weights) if self.teacher else {})

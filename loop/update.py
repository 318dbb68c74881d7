"""From a step's rows to new weights: micro-batches, the gradient, its checks, and AdamW."""

import math
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from oneloop.loop.scoring import means
from oneloop.loop.step_loss import GAP, LossSetup, MicroBatch, tempered_logprobs
from oneloop.models.loading import stored_buffers
from oneloop.models.network import Network, Weights
from oneloop.models.packing import Pair, schedule
from oneloop.records import TERMS, Row
from oneloop.runtime import ranks
from oneloop.runtime.checkpoint import prefixed
from oneloop.runtime.errors import UserError
from oneloop.runtime.logs import Metrics
from oneloop.runtime.tally import Tally
from oneloop.settings.schema import Config, TrainConfig

MAX_GAP = {torch.float32: 0.01, torch.bfloat16: 0.15}
MAX_SKIPS_IN_A_ROW = 5


def learning_rate(train: TrainConfig, step: int, steps: int) -> float:
    """Steps count from 1. The first step after warm-up has the peak rate, and the last one is not wasted on zero."""
    if step <= train.warmup_steps:
        return train.lr * step / train.warmup_steps
    done = (step - 1 - train.warmup_steps) / (steps - train.warmup_steps)
    left = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[train.schedule]
    return train.lr * (train.min_lr_ratio + (1 - train.min_lr_ratio) * left)


class Learner:
    """Every rank has all rows, so each works out the same denominators and the same division of labour."""

    def __init__(self, config: Config, setup: LossSetup) -> None:
        network, train = setup.network, config.train
        self.network, self.config, self.setup = network, config, setup
        self.reference = network.snapshot() if setup.policy.kl_beta else None
        self.skips_in_a_row = 0
        betas = train.betas[0], train.betas[1]
        self.optimizer = torch.optim.AdamW(
            network.trained().items(), train.lr, betas, weight_decay=train.weight_decay, fused=True
        )
        # The state that AdamW would make at its first step, so that saving and loading need no special case.
        for weight in network.trained().values():
            moments = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
            self.optimizer.state[weight] = {"step": torch.zeros((), device=network.device), **moments}

    def tensors(self, resting: Weights | None) -> dict[str, Tensor]:
        """What a checkpoint holds of this learner. `resting` are its weights, if they are not in the network."""
        network, teacher = self.network, self.setup.teacher
        buffers = {} if network.spec.lora else stored_buffers(network.model)
        tensors = prefixed("weights", (resting or network.trained()) | buffers)
        for name, weight in network.trained().items():
            tensors |= {f"adam/{part}/{name}": value for part, value in self.optimizer.state[weight].items()}
        return (
            tensors
            | prefixed("reference", self.reference or {})
            | prefixed("teacher", teacher.weights if teacher else {})
        )

    def update(self, rows: Sequence[Row], lr: float) -> Metrics:
        """One optimizer step per minibatch and pass. Metrics are their means. Collective."""
        train = self.config.train
        parts = [(_counts(part), self._micro_batches(part)) for part in _split(rows, train.minibatches)]
        micro_batches = [batch for _, batches in parts for batch in batches]
        before = self._look_before_moving(rows, micro_batches, moves_again=len(parts) * train.passes > 1)

        results = []
        for counts, batches in parts * train.passes:
            tally = Tally()
            for batch in batches:
                # FSDP averages over ranks, and the loss is already divided by global counts.
                (batch.loss(counts, tally) * ranks.world_size()).backward()
            results.append(self._check_gap(tally.total()) | self._step(lr))
        if self.setup.teacher and not all(result["skipped"] for result in results):
            self.setup.teacher.update_ema()
        forwarded, self.network.tokens_forwarded = self.network.tokens_forwarded, 0
        return means(results) | before | {"lr": lr, "tokens/forwarded": sum(ranks.all_gather(forwarded))}

    @torch.no_grad()
    def held_out_loss(self, rows: Sequence[Row]) -> float:
        tally, counts = Tally(), _counts(rows)
        for batch in self._micro_batches(rows):
            batch.loss(counts, tally)
        return tally.total()["loss"]

    def teacher_gains(self, rows: Sequence[Row]) -> dict[Row, float]:
        """The teacher's log-probability of each row's lesson less the sampler's, per student token. Collective."""
        teacher, step = self.setup.teacher, self.setup.chunk_tokens
        assert teacher
        taught = [(row, row.lesson) for row in rows if row.lesson and row.lesson.ends]
        gains = []
        for one_round in self._schedule([lesson.ids for _, lesson in taught], teacher.network):
            own = one_round[ranks.rank()]
            reading, start = teacher.read([taught[number][1].ids for number in own], keep_head=True), 0
            for number in own:
                (row, lesson), total = taught[number], 0.0
                for ids in torch.tensor(lesson.completion_ids, device=self.network.device).split(step):
                    logits = reading.logits(slice(start, start := start + len(ids)), self.network.head)
                    total += float(tempered_logprobs(logits, self.setup.temperature).gather(1, ids[:, None]).sum())
                covered = lesson.ends[-1][0]
                gains.append((number, (total - sum((row.sample.logprobs or [])[:covered])) / covered))
        return {taught[number][0]: gain for number, gain in ranks.unshard(gains)}

    def _schedule(self, pairs: Sequence[Pair], network: Network) -> list[list[list[int]]]:
        padded, budget = network.attn_backend == "padded", self.config.train.micro_batch_tokens
        return schedule(pairs, ranks.world_size(), budget, network.share_prefix and not padded, padded)

    def _micro_batches(self, rows: Sequence[Row], skip_idle: bool = True) -> list[MicroBatch]:
        rows = [row for row in rows if row.active or not skip_idle]
        return [
            MicroBatch(
                [rows[number] for number in one_round[ranks.rank()]],
                self.setup,
                needs_teacher=any(rows[number].is_distilled for numbers in one_round for number in numbers),
            )
            for one_round in self._schedule([row.ids for row in rows], self.network)
        ] or [MicroBatch([], self.setup, needs_teacher=False)]

    def _look_before_moving(self, rows: Sequence[Row], batches: Sequence[MicroBatch], moves_again: bool) -> Metrics:
        """The passes without gradient that need the weights as they were when the batch was sampled."""
        if self.reference:
            with self.network.swapped_weights(self.reference):
                for batch in batches:
                    batch.reference_logp_T = batch.logprobs()
        sampled = [row for row in rows if row.sample.logprobs is not None]
        if sampled and not any(row.active for row in sampled):
            # A broken sampler earns equal rewards, so nothing is trained on. Check it on one row all the same.
            batches = self._micro_batches(sampled[:1], skip_idle=False)
        elif not (moves_again and (sampled or any(row.policy for row in rows))):
            return {}
        tally = Tally()
        for batch in batches:
            batch.old_logp_T = batch.logprobs()
            batch.add_gap(tally, batch.old_logp_T)
        return self._check_gap(tally.total())

    def _check_gap(self, metrics: Metrics) -> Metrics:
        limit = self.config.rollout.max_logprob_gap or MAX_GAP[self.network.dtype]
        if metrics.get(GAP, 0.0) > limit:
            raise UserError(
                f"The sampler and the trainer disagree: {GAP} is {metrics[GAP]:.3g}, over the limit of {limit:g}. "
                "The step was not applied.\nThe engine has stale weights, or computes this model differently. "
                "Try rollout.engine=torch to tell which; rollout.max_logprob_gap sets the limit."
            )
        return metrics

    def _step(self, lr: float) -> Metrics:
        gradients = [weight.grad for weight in self.network.trained().values() if weight.grad is not None]
        total = torch.nn.utils.get_total_norm(gradients)
        norm = float(total.full_tensor())  # type: ignore[attr-defined]
        if math.isfinite(norm):
            limit = self.config.train.max_grad_norm
            if limit and norm > limit:
                torch._foreach_mul_(gradients, limit / (norm + 1e-6))
            self.optimizer.param_groups[0]["lr"] = lr
            self.optimizer.step()
            self.network.version, self.skips_in_a_row = object(), 0
        else:
            self.skips_in_a_row += 1
            ranks.print0("warning: the gradient is not finite, so this update is skipped.")
            if self.skips_in_a_row == MAX_SKIPS_IN_A_ROW:
                raise UserError(
                    f"The gradient was not finite {MAX_SKIPS_IN_A_ROW} times in a row; none reached the weights. "
                    "Look at train.lr, train.precision and the size of the rewards."
                )
        self.optimizer.zero_grad()
        return {"grad_norm": norm, "skipped": float(not math.isfinite(norm))}


def _split(rows: Sequence[Row], parts: int) -> list[list[Row]]:
    """Contiguous minibatches that keep each example's rows together."""
    families = defaultdict(list)
    for row in rows:
        families[id(row.sample.example)].append(row)
    shares = (ranks.shard(list(families.values()), part, parts) for part in range(parts))
    return [[row for family in share for row in family] for share in shares if share] or [[]]


def _counts(rows: Sequence[Row]) -> dict[str, float]:
    """Each term's denominator, over all rows, forwarded or not."""
    return {name: sum(term.count for row in rows if (term := getattr(row, name))) for name in TERMS}

"""From a step's rows to new weights: micro-batches, the gradient, its checks, and AdamW."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import fmean

import torch
from torch import Tensor

from oneloop.configs.schema import TrainConfig
from oneloop.models.loading import stored_buffers
from oneloop.models.network import Network
from oneloop.models.packing import schedule
from oneloop.prepare import Job
from oneloop.records import Row
from oneloop.runtime import ranks
from oneloop.runtime.checkpoint import prefixed
from oneloop.runtime.errors import UserError
from oneloop.runtime.logs import Metrics
from oneloop.step_loss import MicroBatch, term_counts

GAP = "rollout/logprob_gap"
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

    def __init__(self, job: Job, network: Network) -> None:
        self.network, self.config, self.options = network, job.config, job.objective.policy_options
        train = job.config.train
        self.temperature = job.config.rollout.temperature if set(job.objective.authors) != {"reference"} else 1.0
        self.reference = network.snapshot() if self.options.kl_beta else None
        self.skips_in_a_row = 0
        betas = train.betas[0], train.betas[1]
        self.optimizer = torch.optim.AdamW(
            network.trained().items(), train.lr, betas, weight_decay=train.weight_decay, fused=True
        )
        # The state that AdamW would make at its first step, so that saving and loading need no special case.
        for weight in network.trained().values():
            moments = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
            self.optimizer.state[weight] = {"step": torch.zeros((), device=network.device), **moments}

    def tensors(self) -> dict[str, Tensor]:
        """All that a checkpoint holds, to be read or filled in place."""
        network = self.network
        tensors = prefixed(
            "weights", network.trained() | ({} if network.source.lora else stored_buffers(network.model))
        )
        for name, weight in network.trained().items():
            tensors |= {f"adam/{part}/{name}": value for part, value in self.optimizer.state[weight].items()}
        return tensors | prefixed("reference", self.reference or {})

    def update(self, rows: Sequence[Row], lr: float) -> Metrics:
        """One optimizer step per minibatch and pass. Metrics are their means. Collective."""
        train, network = self.config.train, self.network
        parts = [(term_counts(part), self._micro_batches(part)) for part in _split(rows, train.minibatches)]
        micro_batches = [batch for _, batches in parts for batch in batches]
        before = self._look_before_moving(rows, micro_batches, moves_again=len(parts) * train.passes > 1)

        network.tokens_forwarded = 0
        results = []
        for counts, batches in parts * train.passes:
            sums = Counter[str]()
            for batch in batches:
                # FSDP averages over ranks, and the loss is already divided by global counts.
                (batch.loss(self.options, counts, sums) * ranks.world_size()).backward()
            metrics = self._check_gap(_total(sums))
            results.append(metrics | self._step(lr))
        names = dict.fromkeys(name for result in results for name in result)
        metrics = {name: fmean(result[name] for result in results if name in result) for name in names}
        return metrics | before | {"lr": lr, "tokens/forwarded": sum(ranks.gather(network.tokens_forwarded))}

    @torch.no_grad()
    def held_out_loss(self, rows: Sequence[Row]) -> float:
        sums, counts = Counter[str](), term_counts(rows)
        for batch in self._micro_batches(rows):
            batch.loss(self.options, counts, sums)
        return _total(sums)["loss"]

    def _micro_batches(self, rows: Sequence[Row], skip_idle: bool = True) -> list[MicroBatch]:
        train, network = self.config.train, self.network
        rows = [row for row in rows if row.active or not skip_idle]
        is_plain = network.path == "plain"
        pairs = [row.ids for row in rows]
        rounds = schedule(
            pairs, ranks.world_size(), train.micro_batch_tokens, train.share_prefix and not is_plain, is_plain
        )
        own = [[rows[number] for number in one_round[ranks.rank()]] for one_round in rounds] or [[]]
        return [MicroBatch(part, network, self.temperature, train.logit_chunk_tokens) for part in own]

    def _look_before_moving(self, rows: Sequence[Row], batches: Sequence[MicroBatch], moves_again: bool) -> Metrics:
        """The passes without gradient that need the weights as they were when the batch was sampled."""
        if self.reference:
            with self.network.wearing(self.reference):
                for batch in batches:
                    batch.reference_logp_T = batch.logprobs()
        sampled = [row for row in rows if row.sample.logprobs is not None]
        if sampled and not any(row.active for row in sampled):
            # A broken sampler earns equal rewards, so nothing is trained on. Check it on one row all the same.
            batches = self._micro_batches(sampled[:1], skip_idle=False)
        elif not (moves_again and (sampled or any(row.policy for row in rows))):
            return {}
        sums = Counter[str]()
        for batch in batches:
            batch.old_logp_T = batch.logprobs()
            batch.add_gap(sums, batch.old_logp_T)
        return {name: value for name, value in self._check_gap(_total(sums)).items() if name == GAP}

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
        weights = [weight for weight in self.network.trained().values() if weight.grad is not None]
        total = torch.nn.utils.get_total_norm([weight.grad for weight in weights])
        norm = float(total.full_tensor())  # type: ignore[attr-defined]
        if math.isfinite(norm):
            limit = self.config.train.max_grad_norm
            if limit and norm > limit:
                torch._foreach_mul_([weight.grad for weight in weights], limit / (norm + 1e-6))
            self.optimizer.param_groups[0]["lr"] = lr
            self.optimizer.step()
            self.network.version, self.skips_in_a_row = object(), 0
        else:
            self.skips_in_a_row += 1
            ranks.say("warning: the gradient is not finite, so this update is skipped.")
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
    shares = (ranks.share(list(families.values()), part, parts) for part in range(parts))
    return [[row for family in share for row in family] for share in shares if share] or [[]]


def _total(sums: Counter[str]) -> Metrics:
    """Add up all ranks' sums, and divide the means among them by their counts."""
    total = Counter[str]()
    for part in ranks.gather(sums):
        total.update(part)
    means = {name: total[name] / total[f"{name}#"] for name in total if total.get(f"{name}#")}
    losses = {name: float(value) for name, value in total.items() if name.startswith("loss/")}
    return {"loss": sum(losses.values(), 0.0)} | losses | means

"""The packed pass beside the stock model, in a process of its own: `-m benchmarks.gpu_gradient CONFIG [key=value ...]`.

Rank 0 prints a line of JSON with their distances from the stock model in fp32. In bf16, what the stock model itself
loses to rounding is the yardstick.
"""

import json
import random
import sys

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from oneloop.models.loading import load_network
from oneloop.plan.memory.choosing import plan_memory
from oneloop.plan.prepare import prepare_run
from oneloop.records import Example, Row, Sample
from oneloop.runtime import ranks
from oneloop.runtime.faults.failure import run_ranks
from oneloop.runtime.logs.metrics import MetricSums
from oneloop.settings.load import load_run
from oneloop.update.forward_backward import set_up_for_accumulation, split_into_micro_batches
from oneloop.update.learner import Learner

Result = tuple[Tensor, dict[str, Tensor]]  # the log-probabilities, and the gradient of their sum


def stock(folder: str, rows: list[Row], vocabulary: int, dtype: torch.dtype, attention: str) -> Result:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, attn_implementation=attention).to(ranks.device())
    names, weights = zip(*model.eval().named_parameters(), strict=True)
    logps, sums = [], [torch.zeros_like(weight, dtype=torch.float32) for weight in weights]
    for prompt, completion in (row.sample.stored.pair for row in rows):
        ids = torch.tensor([[*prompt, *completion]], device=ranks.device())
        logits = model(input_ids=ids).logits[0, len(prompt) - 1 : -1, :vocabulary].float()
        logp = logits.log_softmax(-1).gather(1, ids[0, len(prompt) :, None])[:, 0]
        for total, gradient in zip(sums, torch.autograd.grad(logp.sum(), weights), strict=True):
            total += gradient
        logps.append(logp.detach())
    return torch.cat(logps), dict(zip(names, sums, strict=True))


def distances(actual: Result, expected: Result) -> tuple[float, float]:
    apart = sum(float((actual[1][name] - gradient).square().sum()) for name, gradient in expected[1].items())
    size = sum(float(gradient.square().sum()) for gradient in expected[1].values())
    return float((actual[0] - expected[0]).abs().mean()), (apart / size) ** 0.5


def main() -> int:
    (spec,) = prepare_run(load_run(sys.argv[1], sys.argv[2:]))
    rng, vocabulary, length = random.Random(0), spec.model.vocab_size, spec.prompt_limit
    start = rng.choices(range(vocabulary), k=length // 3)
    prompts = [start + rng.choices(range(vocabulary), k=length // 2 + 3 * number) for number in range(3)]
    pairs = [(prompt, rng.choices(range(vocabulary), k=rng.randint(2, 40))) for prompt in prompts for _ in range(4)]
    rows = [Row(Sample(Example(""), "", *pair, "")) for pair in pairs]

    network = load_network(spec.model, spec.config, plan_memory(spec).choices)
    learner = Learner(network, spec.config, 1.0, (), None)
    local_logps: dict[int, Tensor] = {}  # by the row's number
    learner.optimizer.parts.clear()
    for batch in set_up_for_accumulation(learner, split_into_micro_batches(learner, rows)):
        logp = batch.forward(MetricSums()).logp
        scale = ranks.world_size() if batch.rows else 0  # FSDP averages, and a rank without rows forwards a filler
        (scale * logp.sum()).backward()
        parts = logp.detach().cpu().split([row.sample.length for row in batch.rows] or [1])
        local_logps |= dict(zip(map(rows.index, batch.rows), parts, strict=False))
    by_row = {number: part for table in ranks.all_gather(local_logps) for number, part in table.items()}
    gradients = {name: ranks.full_tensor(shard) for name, shard in network.gradients().items()}
    ours = torch.cat([by_row[number] for number in range(len(rows))]).to(network.device), gradients

    has_cap = getattr(spec.model.architecture, "attn_logit_softcapping", None)
    kernel = "sdpa" if network.model._supports_sdpa and not has_cap else "eager"
    expected = stock(spec.model.base, rows, vocabulary, torch.float32, kernel)
    rounded = stock(spec.model.base, rows, vocabulary, network.dtype, kernel)
    result = {"ours": distances(ours, expected), "stock": distances(rounded, expected), "backend": network.attn_backend}
    ranks.print0(f"RESULT {json.dumps(result | {'note': network.attn_note})}")
    return 0


if __name__ == "__main__":
    run_ranks(main)

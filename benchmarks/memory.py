"""Peak memory on one and the same batch: LoRA GRPO against LoRA self-distillation, and both against the plan."""

import json
import os
import re

from . import workloads
from .runs import RUNS, train, write_rows

# glibc then returns each freed tensor at once. Otherwise its slack adds up to a third, differently in every run.
os.environ["MALLOC_MMAP_THRESHOLD_"] = str(2**18)

DISTILL = "name: self_distill, context: column, context_column: privileged_context"
LORA = "model.lora.rank=32"
CASES = {
    "lora-grpo": [LORA],
    "lora-frozen-base": [LORA, f"objective={{{DISTILL}, teacher: frozen_base}}"],
    "lora-frozen-base-whole-vocabulary": [LORA, f"objective={{{DISTILL}, teacher: frozen_base, top_k: null}}"],
    "full-grpo": [],
    "full-grpo-selective": ["train.activation_checkpointing=selective"],
    "full-ema-recomputed": [f"objective={{{DISTILL}}}", "train.activation_checkpointing=true"],
}
data = write_rows("memory/rows.jsonl", workloads.sudoku(4, common_start=False))
COMMON = (
    "phases=null",
    f"model.path={workloads.MODEL}",
    f"task={{name: prompts, train_file: {data}, rewards: {{varied: {workloads.REWARD}}}}}",
    "rollout={engine: torch, max_new_tokens: 24, max_prompt_tokens: 240}",
    "train.steps=1",
    "checkpoint={every: 0, save_final: false}",
    "log.rollouts_every=1",
)

print("| Run | Peak GiB | Against LoRA GRPO | Planned GiB |\n|---|---|---|---|")
peaks, batches = {}, set()
for name, overrides in CASES.items():
    train("configs/quickstart.yaml", "memory/plan", *COMMON, *overrides, "--dry-run")
    planned = max(map(float, re.findall(r"peak while \w+ +([\d.]+)", (RUNS / "memory/plan.log").read_text())))
    peaks[name] = train("configs/quickstart.yaml", f"memory/{name}", *COMMON, *overrides).peak_mb / 1024
    samples = map(json.loads, (RUNS / f"memory/{name}/rollouts/step-1.jsonl").read_text().splitlines())
    batches.add(repr([(sample["prompt_ids"], sample["completion_ids"]) for sample in samples]))
    print(f"| {name} | {peaks[name]:.2f} | {peaks[name] / peaks['lora-grpo'] - 1:+.1%} | {planned:.2f} |", flush=True)
assert len(batches) == 1, "the runs did not sample the same batch"

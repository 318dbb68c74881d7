"""A behaviour moves from the teacher's context into the weights. Evaluation has new countries, and no context."""

from . import capitals
from .runs import curve, plot, train, write_rows

CONTEXT = {"context": "Answer with a Python print statement."}
train_file = write_rows("self_distill/train.jsonl", (row | CONTEXT for row in capitals.questions(held_out=False)))
eval_file = write_rows("self_distill/eval.jsonl", capitals.questions(held_out=True))
train(
    "configs/self_distill.yaml",
    "self_distill/run",
    "model={path: HuggingFaceTB/SmolLM2-135M-Instruct, lora: {rank: 16}}",
    f"task={{train_file: {train_file}, eval_file: {eval_file}, system_prompt: Be brief.}}",
    f"task.rewards={{accuracy: {capitals.__file__}:prints_in_python}}",  # read by evaluation, never by the loss
    "objective={context: column, teacher: frozen_base}",
    "rollout={group_size: 2, max_new_tokens: 12}",
    "train={steps: 30, prompts_per_step: 4, lr: 1e-3, warmup_steps: 0}",
    "eval.every=5",
    "checkpoint.every=0",
)
points = curve("self_distill/run", "eval/reward")
print(f"Held-out answers that are a print statement: {points}")
loss = curve("self_distill/run", "loss")
plot("self_distill.png", {"Held-out answers in Python, no context": {"share": points}, "Divergence": {"loss": loss}})

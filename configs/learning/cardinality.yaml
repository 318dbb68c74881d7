# SmolLM2-135M names the digits that a string lacks: a little SFT, then GRPO on the set reward. See docs/learning.md.
#   python train.py configs/learning/cardinality.yaml
output_dir: runs/learning/cardinality
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
task:
  name: examples/missing_digits.py:MissingDigits
  held_out: validation
  penalty_singleton: 0   # it would work against small sets too, and hide what the three terms below do
  penalty_malformed: 10  # below any list of digits, with the terms or without
  penalty_missing: 0.75
  exact_match_bonus: 2.0
  cardinality_mismatch_penalty: 1.0
rollout: {group_size: 8, max_new_tokens: 8}
checkpoint: {every: 12, keep: 1}
phases:
  - name: sft   # it stops early, so that GRPO has something left to teach
    objective: {name: sft}
    train: {steps: 25, prompts_per_step: 16, lr: 2e-4, warmup_steps: 5}
    eval: {every: 0}
  - name: grpo
    train: {steps: 24, prompts_per_step: 8, lr: 2e-5}
    eval: {every: 8}

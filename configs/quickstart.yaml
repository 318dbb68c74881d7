# A tiny model learns 4x4 sudoku candidates from scratch on the CPU: SFT, then GRPO. Nothing is downloaded.
output_dir: runs/quickstart
model:
  path: models/tiny.yaml
task:
  name: sudoku
  size: 4
  empties: 8
  stage: 1
  prompt_style: compact
  train_puzzles: 5000
  eval_puzzles: 100
rollout: {group_size: 8, max_new_tokens: 12}
eval: {every: 100}
phases:
  - name: sft
    objective: {name: sft}
    train:
      steps: 2500
      gate: {at_least: {eval/exact_match: 0.8}}   # hand over to GRPO once the answers are mostly right
      prompts_per_step: 32
      lr: 3e-3
      warmup_steps: 20
  - name: grpo
    objective: {name: grpo}
    train: {steps: 300, prompts_per_step: 32, lr: 3e-4, schedule: linear, warmup_steps: 10}

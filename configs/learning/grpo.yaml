# SmolLM2-135M learns with GRPO to say where a thing is after it has moved. See docs/learning.md.
#   python examples/moves.py && python train.py configs/learning/grpo.yaml
output_dir: runs/learning/grpo
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
task:
  name: prompts
  train_file: runs/data/moves/train.jsonl
  eval_file: runs/data/moves/validation.jsonl
  rewards: {accuracy: examples/moves.py:right_place}
objective: {name: grpo}
rollout: {group_size: 8, max_new_tokens: 12}
train: {steps: 16, prompts_per_step: 8, lr: 5e-5}
eval: {every: 4}
checkpoint: {every: 4, keep: 1}

# GRPO on an adapter for Gemma 3 27B, for 8 GPUs of 80 GiB. For your own file, take gsm8k.yaml's `task`.
#   torchrun --nproc_per_node=8 train.py configs/gemma.yaml [model.path=google/gemma-4-31B-it]
output_dir: runs/gemma
model:
  path: google/gemma-3-27b-it
  lora: {rank: 32}
task:
  name: sudoku
  size: 9
  train_puzzles: 10000
  eval_puzzles: 100
rollout:
  group_size: 8
  max_prompt_tokens: 1024
  max_new_tokens: 512
  vllm: {tensor_parallel: 4}  # one copy of the weights would take most of a GPU
train: {steps: 500, prompts_per_step: 32, lr: 1e-5, warmup_steps: 10}
eval: {every: 50}

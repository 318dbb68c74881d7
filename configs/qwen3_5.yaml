# GRPO on all of Qwen3.5-9B's text weights, for 8 GPUs of 80 GiB. For your own file, take gsm8k.yaml's `task`.
#   pip install vllm flash-linear-attention
#   torchrun --nproc_per_node=8 train.py configs/qwen3_5.yaml
output_dir: runs/qwen3_5
model:
  path: Qwen/Qwen3.5-9B
task:
  name: sudoku
  size: 9
  train_puzzles: 10000
  eval_puzzles: 100
  chat_template_kwargs: {enable_thinking: false}  # to let it think, drop this and raise max_new_tokens
rollout: {group_size: 8, max_prompt_tokens: 1024, max_new_tokens: 512}
train: {steps: 500, prompts_per_step: 32, lr: 1e-6, warmup_steps: 10}
eval: {every: 50}

# An agent that may run Python, on generated problems. It needs `pip install reasoning-gym`, and bubblewrap.
#   torchrun --nproc_per_node=8 train.py configs/tools.yaml
output_dir: runs/tools
model:
  path: Qwen/Qwen3-4B-Instruct-2507
task:
  name: reasoning_gym
  datasets:
    products: {min_digits: 5, max_digits: 8}
    count_primes: {}
  train_size: 4000
  tools: [python]                   # or your own: tools.py:search, or environment: env.py:Class
objective: {name: grpo}
rollout: {group_size: 8, turns: 4, max_new_tokens: 1024, max_model_len: 8192}
train: {steps: 200, prompts_per_step: 32, lr: 1e-6, warmup_steps: 10}
eval: {every: 25}

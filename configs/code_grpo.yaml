# One agent, one turn: GRPO on HumanEval. Needs bubblewrap, and `datasets` for the hub. See docs/code.md.
#   python train.py configs/code_grpo.yaml
output_dir: runs/code_grpo
model:
  path: Qwen/Qwen2.5-Coder-3B
task:
  name: code
  train_file: openai/openai_humaneval:test[33:163]   # or HumanEval.jsonl.gz[33:163]
  eval_file: openai/openai_humaneval:test[:32]
  chat_template: false
objective: {name: grpo, scale_rewards: none}
rollout:
  group_size: 4
  temperature: 0.8
  max_new_tokens: 256
  max_prompt_tokens: 2048
  stop_reward: 2.1   # full marks for one agent
train: {epochs: 8, prompts_per_step: 1, lr: 1e-5, max_grad_norm: null}
eval: {every: 65}
checkpoint: {every: 130, save_final: true}

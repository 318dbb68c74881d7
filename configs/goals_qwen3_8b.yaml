# Goal-context distillation with full weights and an EMA teacher. configs/goals/wildchat.yaml makes its files.
#   torchrun --nproc_per_node=8 train.py configs/goals_qwen3_8b.yaml
output_dir: runs/goals_qwen3_8b
model:
  path: Qwen/Qwen3-8B
task:
  name: conversations
  train_file: runs/goals/wildchat/train.json
  eval_file: runs/goals/wildchat/eval.json
  contexts_file: runs/goals/wildchat/contexts.json
  chat_template_kwargs: {enable_thinking: false}
objective:
  name: self_distill
  context: goals
  teacher: {kind: ema, update_rate: 0.01}
rollout: {group_size: 4, max_prompt_tokens: 2048, max_new_tokens: 1024}
train: {epochs: 1, prompts_per_step: 32, lr: 1e-6, warmup_steps: 10}
eval: {every: 50}
checkpoint: {every: 50}

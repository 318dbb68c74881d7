# Self-distillation: the model follows itself after seeing a sibling's correct answer, or feedback.
#   torchrun --nproc_per_node=8 train.py configs/self_distill.yaml task.train_file=train.jsonl task.eval_file=test.jsonl
# The files have the columns `prompt` and `completion`; task.columns renames others.
output_dir: runs/self_distill
model:
  path: Qwen/Qwen3-8B
task:
  name: prompts
  train_file: train.jsonl
  chat_template_kwargs: {enable_thinking: false}
  rewards: {accuracy: final_number}
objective:
  name: self_distill
  context: demonstration
  teacher: {kind: ema, update_rate: 0.05}
  alpha: 0.5
  top_k: 100
rollout: {group_size: 8, max_prompt_tokens: 2048, max_new_tokens: 2048}
train: {steps: 500, prompts_per_step: 32, lr: 1e-5, warmup_steps: 10}
eval: {every: 50}

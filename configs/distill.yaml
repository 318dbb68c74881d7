# Distillation from another model. Its tokenizer differs here, so the two are aligned by bytes.
#   torchrun --nproc_per_node=8 train.py configs/distill.yaml task.train_file=train.jsonl
# The file has the columns `prompt` and `completion`. With objective.seq_kd=true it needs no completions.
output_dir: runs/distill
model:
  path: HuggingFaceTB/SmolLM2-360M-Instruct
task:
  name: prompts
  train_file: train.jsonl
  chat_template_kwargs: {enable_thinking: false}
objective:
  name: distill
  teacher: {path: Qwen/Qwen3-4B}
  on_policy_fraction: 0.5
  alpha: 0.5
rollout: {group_size: 1, max_new_tokens: 256, temperature: 0.9}
train: {steps: 1000, prompts_per_step: 64, lr: 1e-5, warmup_steps: 10}

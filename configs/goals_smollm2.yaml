# Goal-context distillation on the CPU. configs/goals/smollm2.yaml makes its files, and lists the commands.
output_dir: runs/goals_smollm2
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {rank: 8}
task:
  name: conversations
  train_file: runs/goals/smollm2/train.json
  eval_file: runs/goals/smollm2/eval.json
  contexts_file: runs/goals/smollm2/contexts.json
objective: {name: self_distill, context: goals}
rollout: {group_size: 2, max_new_tokens: 24, max_prompt_tokens: 256}
train: {steps: 15, prompts_per_step: 2, lr: 1e-3}
eval: {every: 5}
checkpoint: {every: 5, keep: 1}
log: {rollouts_every: 5}

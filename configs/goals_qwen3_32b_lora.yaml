# Goal-context distillation with LoRA. The teacher is the same weights with the adapter off, so it costs no memory.
#   torchrun --nproc_per_node=8 train.py configs/goals_qwen3_32b_lora.yaml
extends: goals_qwen3_8b.yaml
output_dir: runs/goals_qwen3_32b_lora
model:
  path: Qwen/Qwen3-32B
  lora: {rank: 32, alpha: 64}
objective: {teacher: frozen_base}
rollout:
  max_model_len: 3072         # prompt and completion; vLLM's cache must hold this much beside the weights
  vllm: {tensor_parallel: 4}
train: {lr: 1e-5}

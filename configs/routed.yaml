# Routing: GRPO where some sample is right, and distillation from a teacher that sees the answer where none is.
#   torchrun --nproc_per_node=8 train.py configs/routed.yaml task.train_file=train.jsonl task.eval_file=test.jsonl
extends: gsm8k.yaml
output_dir: runs/routed
objective:
  name: routed
  mode: opsd_on_wrong
  context: reference
  teacher: ema
  opsd_weight: 2.0

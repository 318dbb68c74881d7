# On-policy distillation on grpo.yaml's task. SmolLM2-360M is poor at it as published, so train the teacher first:
#   python train.py configs/learning/teacher.yaml && python train.py configs/learning/distill.yaml
extends: grpo.yaml
output_dir: runs/learning/distill
objective:
  name: distill
  teacher: {path: runs/learning/teacher/final}
  on_policy_fraction: 1
  alpha: 1   # the reverse KL
eval: {every: 8}

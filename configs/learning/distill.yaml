# On-policy distillation on grpo.yaml's task. This teacher is poor at it. For one that is good, run teacher.yaml, then:
#   python train.py configs/learning/distill.yaml objective.teacher.path=runs/learning/teacher/final
extends: grpo.yaml
output_dir: runs/learning/distill
objective:
  name: distill
  teacher: {path: HuggingFaceTB/SmolLM2-360M-Instruct}
  on_policy_fraction: 1
  alpha: 1   # the reverse KL
eval: {every: 8}

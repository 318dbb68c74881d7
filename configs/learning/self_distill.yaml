# Self-distillation on grpo.yaml's task: the teacher is the model's own average, and sees the reference answer.
extends: grpo.yaml
output_dir: runs/learning/self_distill
objective:
  name: self_distill
  context: reference
  alpha: 1   # the reverse KL
eval: {every: 8}

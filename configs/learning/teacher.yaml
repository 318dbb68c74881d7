# grpo.yaml with a larger model, to make a teacher for distill.yaml.
extends: grpo.yaml
output_dir: runs/learning/teacher
model:
  path: HuggingFaceTB/SmolLM2-360M-Instruct
eval: {every: 16}

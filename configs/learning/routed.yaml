# Routing on grpo.yaml's task: GRPO where some sample is right, and SFT on the reference where none is.
extends: grpo.yaml
output_dir: runs/learning/routed
objective: {name: routed, mode: dyme}

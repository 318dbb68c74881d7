# GRPO on pictures: SmolVLM learns which bin a part goes in. `python -m benchmarks.images data` draws the pictures.
model:
  path: HuggingFaceTB/SmolVLM-256M-Instruct
  lora: {rank: 16}
task:
  name: prompts
  train_file: runs/benchmarks/images/train.jsonl   # {"image": "parts/0.png", "prompt": "…", "completion": "B"}
  eval_file: runs/benchmarks/images/held_out.jsonl
  processor_kwargs: {do_image_splitting: false}    # 64 tokens for an image, and not 1,088
  rewards: {accuracy: exact_match}
rollout: {group_size: 16, max_new_tokens: 1}
train: {steps: 60, prompts_per_step: 4, lr: 3e-4}
eval: {every: 30}
log: {rollouts_every: 10}

# GRPO on pictures: SmolVLM learns which bin a part goes in. `python -m benchmarks.images data` draws the pictures.
output_dir: runs/images
model:
  path: HuggingFaceTB/SmolVLM-256M-Instruct
  lora: {rank: 16}
task:
  name: prompts
  train_file: runs/benchmarks/images/train.jsonl   # {"image": "parts/0.png", "prompt": "…", "completion": "Answer: B"}
  eval_file: runs/benchmarks/images/held_out.jsonl
  processor_kwargs: {do_image_splitting: false}    # 64 tokens for an image, and not 1,088
  rewards: {accuracy: exact_match}
rollout: {group_size: 16, max_new_tokens: 3, temperature: 1.5}
train: {steps: 80, prompts_per_step: 8, lr: 1e-4}
eval: {every: 20}
log: {rollouts_every: 10}

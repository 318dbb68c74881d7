# SmolVLM learns new names for the colours of shapes. `python -m benchmarks.images data` draws the pictures.
output_dir: runs/images
model:
  path: HuggingFaceTB/SmolVLM-256M-Instruct
  lora: {rank: 16}
task:
  name: prompts
  train_file: runs/benchmarks/images/train.jsonl   # {"image": "train/0.png", "prompt": "…", "completion": "Yellow."}
  eval_file: runs/benchmarks/images/held_out.jsonl
  processor_kwargs: {do_image_splitting: false}    # 64 tokens for an image, and not 1,088
  rewards: {accuracy: exact_match}
objective: {name: routed}                          # GRPO, and SFT on a picture that no sample gets right
rollout: {group_size: 8, max_new_tokens: 3}
train: {steps: 70, prompts_per_step: 8, lr: 2e-4, warmup_steps: 3}
eval: {every: 10}
log: {rollouts_every: 10}

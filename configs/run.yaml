# The sudoku curriculum: SFT then GRPO for stages 1, 2 and 3, on one LoRA adapter. Sized for 8 GPUs.
#   torchrun --nproc_per_node=8 train.py configs/run.yaml
output_dir: runs/sudoku
model:
  path: Qwen/Qwen2.5-1.5B-Instruct
  lora: {rank: 32, alpha: 64}
task:
  name: sudoku
  size: 9
  train_puzzles: 10000
  eval_puzzles: 100
  # Stages 1 and 2 leave out the three cardinality terms. The last phase turns them on.
  reward_good: 1.25
  penalty_bad: 1.0
  penalty_missing: 0.0
  exact_match_bonus: 0.0
  cardinality_mismatch_penalty: 0.0
rollout: {group_size: 8, max_new_tokens: 24, max_prompt_tokens: 1024}
train:
  # Perfect one-digit answers already pass this gate in stages 2 and 3: read eval/exact_match_size_2 too.
  gate: {at_least: {eval/precision: 0.98, eval/recall: 0.98}, min_steps: 50}
eval: {every: 250}
checkpoint: {every: 200, keep: 2}
phases:
  - name: s1_sft
    task: {stage: 1}
    objective: {name: sft}
    train: {steps: 2500, prompts_per_step: 256, lr: 2e-4}
  - name: s1_grpo
    task: {stage: 1}
    train: {steps: 1500, prompts_per_step: 32, lr: 1e-6}
  - name: s2_sft
    task: {stage: 2}
    objective: {name: sft}
    train: {steps: 2500, prompts_per_step: 256, lr: 5e-5}
  - name: s2_grpo
    task: {stage: 2}
    train: {steps: 1500, prompts_per_step: 32, lr: 1e-6}
  - name: s3_sft
    task: {stage: 3, oversample: 5}
    objective: {name: sft}
    train: {steps: 2500, prompts_per_step: 256, lr: 5e-5}
  - name: s3_grpo
    task: {stage: 3, penalty_missing: 0.75, exact_match_bonus: 2.0, cardinality_mismatch_penalty: 1.0}
    train: {steps: 2000, prompts_per_step: 32, lr: 2e-6, gate: null}

# Eight ways to go on with stage 3 of the sudoku curriculum, one per GPU. They start from two earlier runs:
#   torchrun --nproc_per_node=8 train.py configs/run.yaml
#   torchrun --nproc_per_node=8 train.py configs/run.yaml seed=1 output_dir=runs/sudoku-seed1
#   launch/sweep.sh configs/sweeps/sudoku.yaml
config: ../run.yaml
overrides:
  phases.s3_sft.train: {steps: 2500, prompts_per_step: 16, lr: 2e-6, gate: null}   # the start weights may pass the gate
  phases.s3_grpo.train: {steps: 1500, prompts_per_step: 4, lr: 2e-6}
  # The cardinality terms, which `card` in a name stands for. `sharp` weighs them more.
  phases.s3_grpo.task: {penalty_missing: 0.75, exact_match_bonus: 2.0, cardinality_mismatch_penalty: 1.0}
variants:
  card:
    start_phase: s3_grpo
    model.path: &best_grpo runs/sudoku/s3_grpo/best
    train.steps: 2000
  sharp:
    start_phase: s3_grpo
    model.path: *best_grpo
    train.steps: 2000
    task: {penalty_missing: 1.0, exact_match_bonus: 4.0, cardinality_mismatch_penalty: 3.0}
  card_from_sft:
    start_phase: s3_grpo
    model.path: &sft runs/sudoku/s3_sft/final
    train: {steps: 2000, lr: 5e-6}
  card_other_lineage:
    start_phase: s3_grpo
    model.path: runs/sudoku-seed1/s3_sft/final
    train: {steps: 2000, lr: 5e-6}
  oversample_5:
    start_phase: s3_sft
    model.path: *sft
    phases.s3_sft.task.oversample: 5
  oversample_8:
    start_phase: s3_sft
    model.path: *sft
    phases.s3_sft.task.oversample: 8
  multi_valued_only:
    start_phase: s3_sft
    model.path: *sft
    phases.s3_sft.task: {oversample: 5, min_target_size: 2}
    phases.s3_sft.train: {steps: 2000, lr: 1e-6}
  card_long:
    start_phase: s3_grpo
    model.path: *best_grpo
    train.steps: 3000
    objective.kl_beta: 0.01

# Three rates for GRPO on the quickstart's tiny model, with three seeds each, on the CPU. Nothing is downloaded.
# The variants differ only in their last phase, so each seed's SFT is trained once.
#   launch/sweep.sh configs/sweeps/tiny.yaml --wait
config: ../quickstart.yaml
overrides:
  task: {train_puzzles: 500, eval_puzzles: 20}
  phases.sft.train.steps: 300
  phases.grpo.train: {steps: 30, prompts_per_step: 16}
  phases.grpo.eval.every: 10
grid:
  phases.grpo.train.lr: [3e-4, 1e-3, 1e-2]
seeds: [0, 1, 2]

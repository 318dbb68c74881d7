# Four short runs of the quickstart's tiny model on the CPU. Nothing is downloaded.
#   launch/sweep.sh configs/sweeps/tiny.yaml --wait
config: ../quickstart.yaml
overrides:
  task: {train_puzzles: 500, eval_puzzles: 20}
  eval.every: 50
  phases.sft.train.steps: 150
  phases.grpo.train: {steps: 10, prompts_per_step: 8}
grid:
  phases.sft.train.lr: [3e-4, 3e-3]
  seed: [0, 1]

# Two agents, one turn: MAGRPO on HumanEval. Agent 0 writes the helper `aux`, and agent 1 the entry point.
extends: code_grpo.yaml
output_dir: runs/code_magrpo
rollout:
  agents: 2
  temperature: 0.7
  stop_reward: 4.0   # full marks for two agents
train: {lr: 2e-5}

# Two agents, two turns: each revises its own function on feedback from the first test.
extends: code_magrpo.yaml
output_dir: runs/code_magrpo_two_turns
task:
  external: {mode: level_feedback, sandbox_slice: 1, original_prompt: true, previous_response: true}
rollout: {turns: 2, handoff: random, turn_weights: [1.2, 0.8]}
train: {epochs: 6}

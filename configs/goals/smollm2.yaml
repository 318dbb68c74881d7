# Goal contexts with no server and no GPU, on a few short conversations. It shows that the steps work;
# a model this small infers goals and judges replies badly.
#   python goal_contexts.py prepare configs/goals/smollm2.yaml prepare.source=chats.jsonl
#   python goal_contexts.py precompute configs/goals/smollm2.yaml
#   python train.py configs/goals_smollm2.yaml
#   python goal_contexts.py judge configs/goals/smollm2.yaml
output_dir: runs/goals/smollm2
prepare: {max_characters: 430, max_conversations: 20, eval_conversations: 6}
precompute:
  chat: {local: HuggingFaceTB/SmolLM2-135M-Instruct}
  embedding: {local: sentence-transformers/all-MiniLM-L6-v2}
  good:
    new_goals: 3
    fresh_sets: 1
    set_size: 3
    set_comparisons: 2
    comparison_leader_weight: 2.0
    max_goals: 12
    goal_comparisons: 2
    max_sets: 3
    other_goals: 2
    max_tokens: 26
    attempts: 20
judge:
  run: runs/goals_smollm2
  chat: {local: HuggingFaceTB/SmolLM2-135M-Instruct}
  items: 12
  max_new_tokens: 24

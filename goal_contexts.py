"""The steps around goal-context distillation. Training itself is `train.py`, between `precompute` and `judge`.

python goal_contexts.py prepare configs/goals/smollm2.yaml prepare.source=chats.jsonl
python goal_contexts.py precompute|merge|judge configs/goals/smollm2.yaml [dotted.key=value ...]
"""

from oneloop.tasks.goals.command import main

if __name__ == "__main__":
    main()

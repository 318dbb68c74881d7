"""Prepare data for goal-context distillation, and judge the trained model.

A goal context is a model's guess at what the user of a conversation wants, which only the teacher sees. The training
itself is a run of `train.py`, between the steps `precompute` and `judge`.

python goal_contexts.py prepare configs/goals/smollm2.yaml prepare.source=chats.jsonl
python goal_contexts.py precompute|merge|judge configs/goals/smollm2.yaml [dotted.key=value ...]
"""

from oneloop.tasks.goals.command import main

if __name__ == "__main__":
    main()

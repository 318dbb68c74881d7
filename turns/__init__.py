"""What happens between the model's turns: a task's prompts and handoff, or tools. rollout.py has the loop."""

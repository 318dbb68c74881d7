"""Goal-context distillation: prepare conversations, infer their users' goals, and judge the distilled model.

A turn's goal context is a short text with a model's guess at what the user wants. The teacher sees that text, and the
student does not.
"""

"""The state of users' objects, such as tasks and callbacks: saving it with checkpoints, and noticing when it is not."""

"""A task with any number of agents and turns, whose rewards vary whatever a random model writes."""

import zlib

from oneloop import Example, Score, Task

RELAY = {
    "task": {"name": f"{__file__}:Relay"},
    "rollout": {"agents": 2, "turns": 2, "stop_reward": 1.0, "max_new_tokens": 6},
    "train": {"prompts_per_step": 2},
    "eval": {"every": 0},
}


def joint_reward(number, replies):
    """Example 0 is solved at once, so it leaves the batch before the others."""
    return zlib.crc32(repr(replies).encode()) % 1000 / 1000 + (number == 0)


class Relay(Task):
    reward_names = ("accuracy",)

    def examples(self, split):
        return [Example(f"Problem {number}", info={"number": number}) for number in range(2)]

    def prompt(self, example, agent, history):
        said = " ".join(f"<{sample.completion_ids[0]}>" for action in history for sample in action.samples)
        return f"Agent {agent}. {example.prompt}. {said}"

    def score_joint(self, actions):
        values = [joint_reward(a.example.info["number"], [s.completion_ids for s in a.samples]) for a in actions]
        return [
            Score(value, {"accuracy": value}, {"depth": len(a.history)})
            for value, a in zip(values, actions, strict=True)
        ]

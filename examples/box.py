"""An environment in which only a tool knows the answer. The same file runs under TRL, as `environment_factory=Box`.

task: {environment: examples/box.py:Box, rewards: {accuracy: examples/box.py:named}}
"""

from typing import Any


class Box:
    """A box with a hidden label. Each episode gets an instance, whose method `look` is the model's tool."""

    def reset(self, label: str, **row: Any) -> str:
        """Begin an episode from a row of the data, and return text that is appended to the prompt."""
        self.label, self.looks = label, 0
        return " Answer with the digit alone."

    def look(self, side: str) -> str:
        """Reads the box's label.

        Args:
            side: Which side to read.
        """
        self.looks += 1
        return f"{side}: {self.label}"


def named(completions: list[list[dict[str, Any]]], environments: list[Box], **_: Any) -> list[float]:
    """Give each episode a reward of 1 if its last message is the box's label, and 0 otherwise."""
    pairs = zip(completions, environments, strict=True)
    return [float(messages[-1]["content"].strip() == box.label) for messages, box in pairs]

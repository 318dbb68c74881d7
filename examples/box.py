"""An environment in which only a tool knows the answer. The same file runs under TRL, as `environment_factory=Box`.

task: {environment: examples/box.py:Box, rewards: {accuracy: examples/box.py:named}}
"""

from typing import Any


class Box:
    def reset(self, label: str, **row: Any) -> str:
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
    """1 if the episode's last message is the label."""
    pairs = zip(completions, environments, strict=True)
    return [float(messages[-1]["content"].strip() == box.label) for messages, box in pairs]

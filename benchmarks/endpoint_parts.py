"""What the ranks load in `benchmarks.endpoint overhead`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from openai import AsyncOpenAI

from examples.box_agent import play
from oneloop import Group, Grpo, Row


async def with_own_client(row: dict[str, Any], base_url: str, api_key: str, model: str) -> float:
    """The agent of examples/box_agent.py, with a new client in each episode."""
    async with AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        return await play(client, model, row)


class Untrained(Grpo):
    """Gives every episode the advantage 0, so that the update skips it."""

    def rows(self, groups: Sequence[Group]) -> list[Row]:
        return [replace(row, advantage=0.0) for row in super().rows(groups)]

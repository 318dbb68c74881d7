"""The task of box.py as an ordinary OpenAI client, which knows nothing of oneloop.

task: {agent: examples/box_agent.py:run}
"""

import json
from typing import Any

from openai import AsyncOpenAI

SIDE = {"type": "string", "description": "Which side to read."}
PARAMETERS = {"type": "object", "properties": {"side": SIDE}, "required": ["side"]}
LOOK = {"name": "look", "description": "Reads the box's label.", "parameters": PARAMETERS}
TOOLS: Any = [{"type": "function", "function": LOOK}]
CLIENT = AsyncOpenAI(api_key="unset")  # Making a client takes 25 ms, so all episodes share this one's connections.


async def run(row: dict[str, Any], base_url: str, api_key: str, model: str) -> float:
    return await play(CLIENT.with_options(base_url=base_url, api_key=api_key), model, row)


async def play(client: AsyncOpenAI, model: str, row: dict[str, Any]) -> float:
    """Let the model look at the box for up to three turns, and return 1 if it then names the label."""
    messages: list[Any] = [{"role": "user", "content": row["prompt"] + " Answer with the digit alone."}]
    for _ in range(3):
        response = await client.chat.completions.create(model=model, messages=messages, tools=TOOLS)
        reply: Any = response.choices[0].message
        if not reply.tool_calls:
            return float(reply.content.strip() == row["label"])
        messages.append(reply)
        for call in reply.tool_calls:
            side = json.loads(call.function.arguments).get("side")
            messages.append({"role": "tool", "tool_call_id": call.id, "content": f"{side}: {row['label']}"})
    return 0.0

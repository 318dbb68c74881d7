"""The `openenv` task: an environment on an OpenEnv server, played through OpenEnv's client."""

import asyncio
import contextlib
import importlib.util
import json
import time
import urllib.request
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from typing import Annotated, Any, NamedTuple

from pydantic import Field, NonNegativeInt, PositiveFloat

from oneloop.data.prompts import PromptsConfig, PromptsTask
from oneloop.data.task import Split
from oneloop.records import Example, Message, Prompt
from oneloop.runtime import ranks
from oneloop.runtime.errors import UserError, summarize_error
from oneloop.settings.schema import AgentConfig
from oneloop.settings.schema import Config as RunConfig

SCHEMA_SECONDS = 30.0
SESSION_RETRY_SECONDS = 0.1
IN_FLIGHT_WAIT_SECONDS = 5.0  # A server takes a moment to free the session of an episode that has ended.
MCP_ACTIONS = ("Action", "CallToolAction", "ListToolsAction")  # A server with such an action class offers tools.
NOT_FOR_RESET = ("prompt", "messages", "completion", "tools")
LIMIT_CODES = ("turn_limit_exceeded", "context_length_exceeded")
BAD_ACTION_CODE = "VALIDATION_ERROR"


class OpenEnvAgentConfig(AgentConfig):
    """`task.agent` for `openenv`."""

    timeout_seconds: PositiveFloat | None = None
    """A limit on the time between two replies of the model. It includes the wait for a free session."""


class OpenEnvConfig(PromptsConfig):
    """The keys of the `task` section for `openenv`. It also has those of `prompts`."""

    base_url: Annotated[str, Field(pattern=r"^https?://")]
    """The address of a running OpenEnv server, such as `http://localhost:8000`."""
    train_size: Annotated[int, Field(gt=0, le=10**6)] = 1000
    """Without `train_file`, the number of seeds to train on. Each is passed to the environment's `reset`."""
    eval_size: Annotated[NonNegativeInt, Field(le=10**6)] = 0
    """Without `eval_file`, the number of other seeds that are held out for evaluation."""
    step_timeout_seconds: PositiveFloat = 600.0
    """The time limit of one `reset` or `step`, after which the episode has failed."""
    agent: OpenEnvAgentConfig = Field(default_factory=OpenEnvAgentConfig)


class _Step(NamedTuple):
    """What has come of one action."""

    text: str  # for the model
    reward: float | None = None
    done: bool = False


class OpenEnvTask(PromptsTask):
    """Plays each row in a session of its own. The reward is the sum of the steps' rewards, plus any `task.rewards`."""

    Config = OpenEnvConfig
    config: OpenEnvConfig

    def prepare(self, run: RunConfig, fits: Callable[[Prompt], bool]) -> None:
        """Ask the server for the schema of its actions. Raises `UserError` if it does not answer."""
        if not importlib.util.find_spec("openenv"):
            raise UserError("task.name: openenv needs `pip install openenv`.")
        super().prepare(run, fits)
        self.has_episodes_in_flight = run.rollout.in_flight > 1
        url = f"{self.config.base_url.rstrip('/')}/schema"
        try:
            with urllib.request.urlopen(url, timeout=SCHEMA_SECONDS) as response:
                self.action_schema = json.load(response)["action"]
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UserError(f"task.base_url: no OpenEnv server answers at {url} ({summarize_error(error)}).") from None
        self.action_schema.get("properties", {}).pop("metadata", None)  # Every action has it, and none needs it.
        # Importing takes seconds, and on the event loop it would hold up all episodes.
        from openenv import GenericEnvClient

        self.client_class = GenericEnvClient

    def examples(self, split: Split) -> Sequence[Example] | Mapping[str, Sequence[Example]]:
        """Return the rows of the split's files, or else rows that each have only a seed."""
        config = self.config
        if config.train_file if split == "train" else config.eval_file:
            return super().examples(split)
        seeds = range(config.eval_size + config.train_size)
        own_seeds = seeds[config.eval_size :] if split == "train" else seeds[: config.eval_size]
        return [Example("", info={"seed": seed}, origin=f"The seed {seed}") for seed in own_seeds]

    async def run_agent(self, row: dict[str, Any], base_url: str, api_key: str, model: str) -> float:
        """Play one episode, and return the sum of its steps' rewards, which is 0 if none gives any.

        It ends when the environment is done, at the limit on turns or context, or with tools when a reply calls none.
        """
        import aiohttp

        rewards: list[float | None] = []
        headers = {"Authorization": f"Bearer {api_key}"}
        async with (
            self._session(row) as (env, observation),
            aiohttp.ClientSession(headers=headers, timeout=aiohttp.ClientTimeout()) as http,
        ):
            tools = await self._list_tools(env)
            messages = self._first_messages(row, observation, has_tools=bool(tools))
            is_done = False
            while not is_done:
                request = {"model": model, "messages": messages, "tools": tools}
                async with http.post(f"{base_url}/chat/completions", json=request) as response:
                    body = await response.json()
                if "error" in body:
                    if body["error"]["code"] in LIMIT_CODES and rewards:
                        break
                    raise RuntimeError(body["error"]["message"])
                reply = body["choices"][0]["message"]
                messages.append(reply)
                actions = _calls_as_actions(reply) if tools else [({"role": "user"}, self._text_as_action(reply))]
                is_done = not actions
                for message, action in actions:
                    step = await _take_step(env, action)
                    messages.append(message | {"content": step.text})
                    rewards.append(step.reward)
                    if step.done:
                        is_done = True
                        break
        return sum(filter(None, rewards), 0.0)

    @contextlib.asynccontextmanager
    async def _session(self, row: dict[str, Any]) -> AsyncIterator[tuple[Any, Any]]:
        """Open a session and reset it with the row's columns. Yield its client and the first observation.

        A server has a limited number of sessions, often one. This waits for a free one.
        """
        arguments = {name: value for name, value in row.items() if name not in NOT_FOR_RESET}
        start_time = time.monotonic()
        while True:
            client = self.client_class(
                self.config.base_url,
                connect_timeout_s=self.config.step_timeout_seconds,
                message_timeout_s=self.config.step_timeout_seconds,
                websocket_ping_interval_s=None,  # A busy rank may read the answer to a ping too late.
            )
            async with client as env:
                try:
                    result = await env.reset(**arguments)
                except RuntimeError as error:
                    if "CAPACITY_REACHED" not in str(error):
                        raise
                else:
                    yield env, result.observation
                    return
            if self.has_episodes_in_flight and time.monotonic() - start_time > IN_FLIGHT_WAIT_SECONDS:
                raise UserError(
                    "task.base_url: the server has no free session. With rollout.in_flight, paused episodes keep "
                    "theirs, so it needs twice task.agent.concurrency for each rank. Raise its max_concurrent_envs."
                )
            ranks.print0_once("note: the OpenEnv server has no free session (max_concurrent_envs), so episodes wait.")
            await asyncio.sleep(SESSION_RETRY_SECONDS)

    async def _list_tools(self, env: Any) -> list[dict[str, Any]]:
        """Return the tools of an MCP environment as OpenAI's schemas, or [] for any other environment."""
        if self.action_schema.get("title") not in MCP_ACTIONS:
            return []
        result = await env.step({"type": "list_tools"})
        return [
            {
                "type": "function",
                "function": {
                    "name": tool["name"],
                    "description": tool["description"],
                    "parameters": tool["input_schema"],
                },
            }
            for tool in result.observation["tools"]
        ]

    def _first_messages(self, row: dict[str, Any], observation: Any, has_tools: bool) -> list[Message]:
        """Return the row's messages, with the first observation and any form of an action in the last user message."""
        messages = list(row.get("messages", ()))
        parts = [_as_text(observation)]
        if messages and messages[-1]["role"] == "user":
            parts.insert(0, messages.pop()["content"])
        if not has_tools and not self._only_text_field:
            parts.append(f"Give your next action as one JSON object with this schema: {json.dumps(self.action_schema)}")
        return [*messages, {"role": "user", "content": "\n\n".join(filter(None, parts))}]

    @property
    def _only_text_field(self) -> str | None:
        """The name of the action's field, if it has just one and that is text. A whole reply is then its value."""
        fields = self.action_schema.get("properties", {})
        is_one_text = len(fields) == 1 and all(field.get("type") == "string" for field in fields.values())
        return next(iter(fields)) if is_one_text else None

    def _text_as_action(self, reply: Message) -> dict[str, Any] | None:
        """Return the action that a reply's text spells, or None if it spells none."""
        text = reply["content"].strip()
        if self._only_text_field:
            return {self._only_text_field: text}
        try:
            return json.loads(text[text.index("{") : text.rindex("}") + 1])
        except (ValueError, RecursionError):
            return None


def _calls_as_actions(reply: Message) -> list[tuple[Message, dict[str, Any] | None]]:
    """Return, for each of the reply's tool calls, the start of the message that will answer it, and its MCP action."""
    actions: list[tuple[Message, dict[str, Any] | None]] = []
    for call in reply.get("tool_calls", ()):
        arguments = json.loads(call["function"]["arguments"])
        action = {"type": "call_tool", "tool_name": call["function"]["name"], "arguments": arguments}
        actions.append(({"role": "tool", "tool_call_id": call["id"]}, action))
    return actions


async def _take_step(env: Any, action: dict[str, Any] | None) -> _Step:
    """Send the action to the environment. An action that is missing or does not fit the schema gets an error text."""
    if action is None:
        return _Step("Error: the reply has no JSON object.")
    try:
        result = await env.step(action)
    except RuntimeError as error:
        if BAD_ACTION_CODE not in str(error):
            raise
        return _Step("Error: the action does not fit the schema.")
    return _Step(_as_text(result.observation), result.reward, result.done)


def _as_text(observation: dict[str, Any]) -> str:
    """Return an observation for the model: a tool's text, the value of its only text field, or else JSON.

    Its `metadata` is left out, since that is meant for the trainer and may give the answer away.
    """
    result = observation.get("result") if "tool_name" in observation else None
    if isinstance(result, dict) and isinstance(result.get("content"), list):
        return "\n".join(part.get("text", "") for part in result["content"])
    fields = {name: value for name, value in observation.items() if name != "metadata" and value is not None}
    values = list(fields.values())
    if len(values) == 1 and isinstance(values[0], str):
        return values[0]
    return json.dumps(fields, ensure_ascii=False) if fields else ""

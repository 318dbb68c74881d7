"""The `verifiers` task: an environment of the verifiers package, which runs its own harness and its own rewards."""

import asyncio
import contextlib
import contextvars
import copy
import importlib.util
import os
import uuid
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from typing import Any

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator

from oneloop.data.task import Split, Task
from oneloop.records import Example, Prompt, Score
from oneloop.runtime import ranks
from oneloop.runtime.errors import UserError, safe_str
from oneloop.settings.schema import AgentConfig, TaskConfig
from oneloop.settings.schema import Config as RunConfig

# While an environment is being served, it keeps an HTTP client for each key that it has seen.
EPISODES_PER_SERVED_ENV = 1024


class VerifiersConfig(TaskConfig):
    """The keys of the `task` section for `verifiers`."""

    env: dict[str, Any]
    """The `env` section of a verifiers config, such as
    `{taskset: {id: my-taskset}, agent: {harness: {id: bash}, runtime: {type: docker}}}`."""
    train_size: PositiveInt | None = None
    """The most tasks to train on. If unset, all are. An endless taskset needs it."""
    eval_size: NonNegativeInt = 0
    """How many of the taskset's first tasks are held out for evaluation."""
    agent: AgentConfig = Field(default_factory=AgentConfig)

    @field_validator("env")
    @classmethod
    def _name_the_null_harness(cls, env: dict[str, Any]) -> dict[str, Any]:
        """Take `harness: {id: null}` for the harness of that name. For YAML's null, verifiers would give a shell."""
        env = copy.deepcopy(env)
        for section in env.values():
            harness = section.get("harness") if isinstance(section, dict) else None
            if isinstance(harness, dict) and harness.get("id", "") is None:
                harness["id"] = "null"
        return env


class EpisodeFailed(Exception):
    """verifiers has recorded an error in an episode."""


class _ServedEnv:
    """An environment whose servers are up, for as long as any of its episodes runs."""

    def __init__(self, env: Any) -> None:
        """Begin to start the environment's servers, on the running event loop."""
        self.env = env
        self.begun = 0
        self.running = 0
        self.is_up = asyncio.get_running_loop().create_future()
        self.is_over = asyncio.Event()
        # In an episode's context, the servers' processes would be killed if that episode timed out.
        self.holder = asyncio.create_task(self._hold(), context=contextvars.Context())

    @property
    def takes_episodes(self) -> bool:
        """Whether a new episode may join."""
        return not self.is_over.is_set() and self.begun < EPISODES_PER_SERVED_ENV

    @contextlib.asynccontextmanager
    async def episode(self) -> AsyncIterator[Any]:
        """Yield the environment when its servers are up. The last episode to leave waits until they have stopped."""
        self.begun += 1
        self.running += 1
        try:
            await asyncio.shield(self.is_up)
            yield self.env
        finally:
            self.running -= 1
            if not self.running:
                self.is_over.set()
                await asyncio.shield(self.holder)

    async def _hold(self) -> None:
        """Keep the servers up until `is_over` is set. The task that enters their contexts must also leave them."""
        try:
            async with self.env.serving():
                self.is_up.set_result(None)
                await self.is_over.wait()
        except Exception as error:
            if self.is_up.done():
                raise
            self.is_up.set_exception(error)


class VerifiersTask(Task):
    """Trains on the tasks of a verifiers taskset. An episode's reward is that of its trace."""

    Config = VerifiersConfig
    config: VerifiersConfig

    def __init__(self, config: VerifiersConfig, seed: int) -> None:
        """Load the environment and its tasks, or raise `UserError`. A note says where its harnesses will run."""
        super().__init__(config, seed)
        if not (importlib.util.find_spec("verifiers") and importlib.util.find_spec("verifiers.v1")):
            raise UserError("task.name: verifiers needs `pip install 'verifiers>=0.4,<0.5'`.")
        from verifiers.v1.utils.loaders import load_environment, resolve_env_config

        with _blaming_the_env():
            self.env_config = resolve_env_config(config.env)
            taskset = load_environment(self.env_config).taskset
            if config.train_size:
                taskset = taskset.take(config.eval_size + config.train_size)
            if not taskset.bounded:
                raise UserError("task.train_size: required, since the taskset is endless.")
            self.tasks = list(taskset)
            if self.tasks:
                self.reward_names = [hook.__name__ for hook in self.tasks[0].hooks("reward")]
        self.served_envs: dict[asyncio.AbstractEventLoop, _ServedEnv] = {}
        for name, harness in self.env_config.agent_harnesses().items():
            runtime = getattr(self.env_config, name).runtime.type
            ranks.print0_once(f"note: task.env.{name} runs the harness `{harness.id}` in the runtime `{runtime}`.")

    def prepare(self, run: RunConfig, fits: Callable[[Prompt], bool]) -> None:
        """Give verifiers the limit on turns. It grades an episode at its own limit, and fails one that is refused."""
        agents = {name: getattr(self.env_config, name) for name in self.env_config.agent_harnesses()}
        limited = {
            name: agent.model_copy(update={"max_turns": run.rollout.turns})
            for name, agent in agents.items()
            if agent.client is None and agent.max_turns is None
        }
        self.env_config = self.env_config.model_copy(update=limited)

    def examples(self, split: Split) -> Sequence[Example]:
        """Return an example for each of the split's tasks. Its `info` has the task's position and a hash of it."""
        positions = range(len(self.tasks))
        size = self.config.eval_size
        examples = []
        for position in positions[size:] if split == "train" else positions[:size]:
            task = self.tasks[position]
            info = {"position": position, "hash": task.hash}
            examples.append(Example(task.data.prompt_text, info=info, origin=f"Task {position} of the taskset"))
        return examples

    async def run_agent(self, row: dict[str, Any], base_url: str, api_key: str, model: str) -> Score:
        """Have the environment play one episode with the endpoint as its model, and return the episode's score."""
        from verifiers.v1.clients import ModelContext
        from verifiers.v1.configs.client import EvalClientConfig

        with _in_environment_variable(api_key) as variable:
            context = ModelContext(model, EvalClientConfig(base_url=base_url, api_key_var=variable))
            async with self._served_env().episode() as env:
                (slot,) = env.slots(self.tasks[row["position"]])
                episode = await env.run_slot(slot, context)
        if not env.complete(episode):
            errors = [*episode.errors, *(error for trace in episode.traces for error in trace.errors)]
            raise EpisodeFailed(" ".join(f"{errors[-1].type}: {errors[-1].message}".split()) if errors else "")
        return _score_of(_trained_trace(episode, base_url))

    def _served_env(self) -> _ServedEnv:
        """Return the served environment that a new episode on the running event loop is to use."""
        from verifiers.v1.utils.loaders import load_environment

        loop = asyncio.get_running_loop()
        if loop not in self.served_envs or not self.served_envs[loop].takes_episodes:
            self.served_envs[loop] = _ServedEnv(load_environment(self.env_config))
        return self.served_envs[loop]


@contextlib.contextmanager
def _blaming_the_env() -> Iterator[None]:
    """Within this context, re-raise an error of verifiers or of a taskset as a `UserError` about `task.env`."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"task.env: {type(error).__name__}: {safe_str(error):.1000}") from None


@contextlib.contextmanager
def _in_environment_variable(api_key: str) -> Iterator[str]:
    """Yield the name of a new environment variable that holds the key, since verifiers reads keys only from those.

    It passes no variable with API_KEY in its name on to a harness.
    """
    variable = f"ONELOOP_API_KEY_{uuid.uuid4().hex}"
    os.environ[variable] = api_key
    try:
        yield variable
    finally:
        del os.environ[variable]


def _trained_trace(episode: Any, base_url: str) -> Any:
    """Return the trace of the agent that has used the endpoint. Raises `UserError` unless it is one trainable agent.

    All of an episode's requests get one advantage, which would be wrong for a judge, a simulated user or an opponent.
    """
    traces = [trace for trace in episode.traces if trace.agent.config.client.base_url == base_url]
    if len(traces) != 1 or not traces[0].agent.trainable:
        names = ", ".join(trace.agent.name for trace in traces) or "none"
        raise UserError(
            f"task.env: one run of one trainable agent must use the trained model in an episode, and these did: "
            f"{names}. Give each other agent a `client` and a `model` of its own."
        )
    return traces[0]


def _score_of(trace: Any) -> Score:
    """Return a trace's reward, with its named parts and its metrics. Without any reward, it is ungraded."""
    parts = {name: reward for name, reward in trace.rewards.items() if reward is not None}
    return Score(
        trace.reward,
        rewards={name: parts[name].score if name in parts else None for name in trace.rewards},
        metrics={name: value for name, value in trace.metrics.items() if value is not None},
        weights={name: reward.weight for name, reward in parts.items()},
        graded=bool(parts),
    )

"""Problems that reasoning-gym generates and scores (arXiv 2505.24760). The package runs only in the sandbox.

There, strings hash the same on every rank, so all ranks get the same problems.
"""

import contextlib
import importlib.util
import json
import site
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, NonNegativeInt, field_validator

from oneloop.data.eval_sets import one_or_named
from oneloop.data.rewards.final_answer import within_answer_tags
from oneloop.data.task import Split, Task
from oneloop.records import Example, Prompt, Sample, Score
from oneloop.runtime import ranks
from oneloop.runtime.errors import UserError, nearest
from oneloop.runtime.ranks import derive_seed
from oneloop.settings.schema import Config as RunConfig
from oneloop.settings.schema import TaskConfig
from oneloop.tasks.code.isolation import PATIENCE, SandboxError
from oneloop.tasks.code.program import Program, Reply, loaded
from oneloop.tasks.code.sandbox import Sandbox, SandboxConfig

PROBLEMS_PER_CALL, NONSENSE = 16, "a banana"


class GymSandboxConfig(SandboxConfig):
    memory_mb: Annotated[int, Field(ge=64, le=2**20)] = 2048
    """Address space of each process, in MiB."""
    processes: Annotated[int, Field(ge=2, le=256)] = 4
    """Processes and threads that the package and a scorer may have at once."""


class GymConfig(TaskConfig):
    system_prompt: str | None = "End your reply with the final answer alone, between <answer> and </answer>."
    datasets: Annotated[dict[str, dict[str, Any] | None], Field(min_length=1)]
    """By name, each with its own settings, such as `{chain_sum: {max_terms: 4}}`. A name or a list of names will do."""
    train_size: Annotated[int, Field(gt=0, le=10**6)] = 1000
    """Training problems of each data set. Any that is also held out is dropped."""
    eval_size: NonNegativeInt = 100
    """Held-out problems of each. With several data sets, each is an evaluation set of its own."""
    sandbox: GymSandboxConfig = Field(default_factory=GymSandboxConfig)

    @field_validator("datasets", mode="before")
    @classmethod
    def _from_names(cls, value: Any) -> Any:
        names = [value] if isinstance(value, str) else value
        return dict.fromkeys(map(str, names)) if isinstance(names, list) else value


class GymTask(Task):
    Config = GymConfig
    config: GymConfig
    headline = "rewards/accuracy"
    reward_names = ("score", "accuracy")

    def __init__(self, config: GymConfig, seed: int) -> None:
        super().__init__(config, seed)
        if not (found := importlib.util.find_spec("reasoning_gym")):
            raise UserError("task.name: reasoning_gym needs `pip install reasoning-gym`.")
        self.folders = list(dict.fromkeys([str(Path(found.origin or "").parents[1]), *site.getsitepackages()]))
        self.sandbox, self.stack = Sandbox(config.sandbox), contextlib.ExitStack()
        self.program: Program | None = None
        own = {"seed": derive_seed(seed, "reasoning_gym") % 2**31, "size": config.eval_size + config.train_size}
        self.descriptions = {
            name: json.dumps({"name": name} | own | (settings or {})) for name, settings in config.datasets.items()
        }

    def prepare(self, run: RunConfig, fits: Callable[[Prompt], bool]) -> None:
        self.sandbox.check()
        known = self._start()
        for name in (name for name in self.descriptions if name not in known):
            raise UserError(f"task.datasets: reasoning-gym has no '{name}'. {nearest(name, known)}")

    def examples(self, split: Split) -> Sequence[Example] | Mapping[str, Sequence[Example]]:
        first, size = self.config.eval_size, self.config.train_size
        held_out = {name: self._generated(name, 0, first) for name in self.descriptions}
        if split == "eval":
            return one_or_named(held_out if len(held_out) > 1 else {"": next(iter(held_out.values()))}) if first else []
        for name, description in self.descriptions.items():
            if self._call("score", description, 0, NONSENSE, self.config.sandbox.timeout).value == 1:
                ranks.print0_once(
                    f"warning: the scorer of {name} gives full marks to {NONSENSE!r}, so it rewards nonsense."
                )
        seen = {example.prompt for own in held_out.values() for example in own}
        examples = [example for name in self.descriptions for example in self._generated(name, first, first + size)]
        if dropped := sum(example.prompt in seen for example in examples):
            ranks.print0_once(f"note: dropped {dropped} of {len(examples)} training problems that are also held out.")
        return [example for example in examples if example.prompt not in seen]

    def score(self, samples: Sequence[Sample]) -> list[Score]:
        """The package's own score, which may give a part for a near miss. An answer that breaks a scorer earns 0."""
        asked = [
            (s.example.info["dataset"], s.example.info["number"], within_answer_tags(s.answer).strip()) for s in samples
        ]
        seconds, values = self.config.sandbox.timeout, {}
        for name, number, answer in dict.fromkeys(asked):
            values[name, number, answer] = self._call("score", self.descriptions[name], number, answer, seconds).value
        return [
            Score(
                value or 0.0,
                {"score": value or 0.0, "accuracy": float(value == 1)},
                {"scorer_failed": float(value is None)},
                weights={"score": 1.0, "accuracy": 0.0},
            )
            for value in map(values.get, asked)
        ]

    def unload(self) -> None:
        self.program = None
        self.stack.close()

    def _generated(self, name: str, first: int, stop: int) -> list[Example]:
        problems = []
        for start in range(first, stop, PROBLEMS_PER_CALL):
            reply = self._call("problems", self.descriptions[name], start, min(stop, start + PROBLEMS_PER_CALL))
            if reply.failure:
                raise UserError(f"task.datasets.{name}: it cannot generate problems ({reply.failure}).")
            problems += reply.value
        return [
            Example(question, answer and f"<answer>{answer}</answer>", {"dataset": name, "number": n}, f"{name} {n}")
            for n, (question, answer) in enumerate(problems, first)
        ]

    def _start(self) -> list[str]:
        source = Path(__file__).with_name("inside.py").read_text(encoding="utf-8")
        self.program = self.stack.enter_context(loaded(self.sandbox, source, "serve", self.folders))
        if (reply := self.program.call(PATIENCE, "start", self.folders)).failure:
            raise SandboxError(f"reasoning-gym does not load in it ({reply.failure}).")
        return reply.value

    def _call(self, *arguments: Any) -> Reply:
        """After a failure, the next call starts a new sandbox."""
        if not self.program:
            self._start()
        assert self.program
        if (reply := self.program.call(PATIENCE + self.config.sandbox.timeout, *arguments)).failure:
            self.unload()
        return reply

"""Write a Python function, alone or as a helper and a main agent, and revise it on feedback."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from pydantic import Field

from oneloop.data.eval_sets import EvalSources, each_set, one_or_named
from oneloop.data.files.sources import DataSource
from oneloop.data.task import History, Split, Task
from oneloop.records import Example, JointAction, Prompt, Score
from oneloop.runtime.errors import UserError
from oneloop.settings.schema import Config as RunConfig
from oneloop.settings.schema import TaskConfig
from oneloop.tasks.code import feedback, roles
from oneloop.tasks.code.attempt import Attempt, assemble
from oneloop.tasks.code.expert import Expert
from oneloop.tasks.code.feedback import ExternalConfig
from oneloop.tasks.code.levels import Levels
from oneloop.tasks.code.problems import Problem, read_problems
from oneloop.tasks.code.sandbox import Sandbox, SandboxConfig, is_limit

SHORTEST_FEEDBACK = 100  # characters


class CodeConfig(TaskConfig):
    train_file: DataSource
    """Problems with HumanEval's columns: `prompt`, `test` and `entry_point`."""
    eval_file: EvalSources = None
    """Held-out problems, or several sets by name. Unset: no evaluation."""
    levels: Levels = Field(default_factory=Levels)
    external: ExternalConfig = Field(default_factory=ExternalConfig)
    sandbox: SandboxConfig = Field(default_factory=SandboxConfig)


@dataclass(slots=True)
class CodeExample(Example):
    """The problem is not in `info`, which is logged with every sample."""

    problem: Problem = field(kw_only=True)


class CodeTask(Task):
    Config = CodeConfig
    config: CodeConfig
    headline = "pass_rate"
    reward_names = (*Levels.model_fields, "accuracy", "format")

    def __init__(self, config: CodeConfig, seed: int) -> None:
        super().__init__(config, seed)
        files = {"train_file": config.train_file} | {key: file for _, key, file in each_set(config.eval_file)}
        self.problems = {key: read_problems(f"task.{key}", file) for key, file in files.items()}
        self.sandbox = Sandbox(config.sandbox)
        self.agents = 1
        self.fits: Callable[[Prompt], bool] = lambda _: True
        self.expert: Expert | None = None

    def prepare(self, run: RunConfig, fits: Callable[[Prompt], bool]) -> None:
        self.agents, self.fits, external = run.rollout.agents, fits, self.config.external
        if self.agents > 2:
            raise UserError(f"rollout.agents: the code task has roles for 1 or 2 agents, not {self.agents}.")
        self.sandbox.check()
        if external.mode == "expert_edits" and external.expert_model and run.rollout.turns > 1:
            self.expert = Expert(external.expert_model, self.agents)
            self.expert.check()

    def examples(self, split: Split) -> Sequence[Example] | Mapping[str, Sequence[Example]]:
        if split == "train":
            return self._examples("train_file")
        return one_or_named({name: self._examples(key) for name, key, _ in each_set(self.config.eval_file)})

    def contents_by_key(self) -> Mapping[str, Sequence[Problem]]:
        return self.problems

    def _examples(self, key: str) -> list[Example]:
        """A canonical solution is a reference only for an agent that works alone."""
        return [
            CodeExample(
                roles.first_prompt(problem, self.agents - 1, self.agents),
                problem.solution if self.agents == 1 else None,
                {"task_id": problem.name, "entry_point": problem.entry_point},
                problem.origin,
                problem=problem,
            )
            for problem in self.problems[key]
        ]

    def prompt(self, example: Example, agent: int, history: History) -> Prompt:
        return self.prompts([(example, history)], self.agents)[0][agent]

    def prompts(self, states: Sequence[tuple[Example, History]], agents: int) -> Sequence[list[Prompt]]:
        later = [(_problem(example), _attempt(history[-1])) for example, history in states if history]
        revisions = iter(self._revisions(later))
        return [
            next(revisions) if history else [roles.first_prompt(_problem(example), a, agents) for a in range(agents)]
            for example, history in states
        ]

    def score_joint(self, actions: Sequence[JointAction]) -> Sequence[Score]:
        answers = [(_problem(action.example), [sample.answer for sample in action.samples]) for action in actions]
        pairs = [(problem, assemble(problem, replies)) for problem, replies in answers]
        results = iter(self.sandbox.run([(attempt.program, p.suite) for p, attempt in pairs if attempt.can_run]))
        return [
            self._score(problem, dataclasses.replace(attempt, failures=next(results) if attempt.can_run else ()))
            for problem, attempt in pairs
        ]

    def _revisions(self, attempts: Sequence[tuple[Problem, Attempt]]) -> list[list[Prompt]]:
        external, agents = self.config.external, self.agents
        if self.expert:
            notes = self.expert.edits(attempts)
        else:
            notes = [[feedback.for_agent(external, *pair, a, agents) for a in range(agents)] for pair in attempts]
        return [
            [self._revision(*pair, note, agent) for agent, note in enumerate(row)]
            for pair, row in zip(attempts, notes, strict=True)
        ]

    def _revision(self, problem: Problem, attempt: Attempt, note: str, agent: int) -> Prompt:
        """A prompt over the limit would end the episode, so the feedback gives way first."""
        while True:
            prompt = roles.later_prompt(self.config.external, problem, attempt, note, agent, self.agents)
            if len(note) <= SHORTEST_FEEDBACK or self.fits(prompt):
                return prompt
            note = f"{note[: len(note) * 3 // 4]}..."

    def _score(self, problem: Problem, attempt: Attempt) -> Score:
        points = self.config.levels.points(attempt)
        metrics = {"pass_rate": attempt.pass_rate, "solved": float(attempt.pass_rate == 1)}
        metrics["hit_limit"] = float(any(map(is_limit, attempt.failures)))
        if self.agents > 1:
            cooperates = attempt.can_run and attempt.aux and attempt.use.calls and not attempt.use.misuses
            metrics["cooperation"] = float(bool(cooperates))
        rewards: dict[str, float | None] = {**points, "accuracy": metrics["solved"], "format": float(attempt.can_run)}
        reward = round(math.fsum(points.values()), 12)  # so that full marks reach `rollout.stop_reward`
        return Score(reward, rewards, metrics, feedback.for_teacher(problem, attempt), details=attempt)


def _problem(example: Example) -> Problem:
    assert isinstance(example, CodeExample)
    return example.problem


def _attempt(action: JointAction) -> Attempt:
    assert action.score is not None
    return action.score.details

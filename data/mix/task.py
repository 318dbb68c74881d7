"""The task `mix`: a `Task` that holds tasks, and hands each example and sample to the task that it came from."""

import bisect
import copy
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from oneloop.data import scoring
from oneloop.data.mix.config import MixConfig
from oneloop.data.mix.schedule import Schedule
from oneloop.data.task import History, Task
from oneloop.records import Example, JointAction, Prompt, Score
from oneloop.runtime.task_names import keys_in_mix, naming_task

if TYPE_CHECKING:
    from oneloop.data.rewards.reward_model import RewardModel

T = TypeVar("T")
R = TypeVar("R")


class MixTask(Task):
    """Several tasks by name. Each example that it gets has the name of its task in `mix_part`.

    plan/task_specs.py builds and checks each task as it would a task alone, with its own config and chat format.
    """

    Config = MixConfig

    def __init__(self, config: MixConfig, seed: int, tasks: Mapping[str, Task]) -> None:
        """Hold the tasks. The mix itself has no time limit, since each of its tasks has one."""
        super().__init__(config.model_copy(update={"timeout_seconds": None}), seed)
        self.tasks = tasks
        self.schedule = Schedule({name: entry.weight for name, entry in config.tasks.items()})

    def prompts(self, states: Sequence[tuple[Example, History]], agents: int) -> list[list[Prompt]]:
        """Ask each task for the prompts of its own examples."""

        def ask(task: Task, own_states: list[tuple[Example, History]]) -> list[list[Prompt]]:
            return scoring.call_task(task, "prompt", lambda: list(task.prompts(own_states, agents)))

        return self._call_each_task(ask, states, [example for example, _ in states])

    def score_joint(self, actions: Sequence[JointAction]) -> list[Score]:
        """Have each task score its own samples, and no others."""
        return self._call_each_task(scoring.checked_scores, actions, [action.example for action in actions])

    def unload(self) -> None:
        """Free the models of all tasks."""
        for task in self.tasks.values():
            task.unload()

    @property
    def has_rewards(self) -> bool:
        """Whether any of the tasks can score samples."""
        return any(task.has_rewards for task in self.tasks.values())

    def reward_models_by_key(self) -> dict[str, "RewardModel"]:
        """Return the reward models of all tasks, by their keys in the mix's config."""
        return {
            keys_in_mix(key, name): model
            for name, task in self.tasks.items()
            for key, model in task.reward_models_by_key().items()
        }

    def _call_each_task(
        self, call: Callable[[Task, list[T]], Sequence[R]], items: Sequence[T], examples: Sequence[Example]
    ) -> list[R]:
        """Call `call(task, its items)` once for each task that has items, and return the results in the items' order.

        `examples` has the example of each item.
        """
        results: dict[int, R] = {}
        for name, task in self.tasks.items():
            indices = [index for index, example in enumerate(examples) if example.mix_part == name]
            if indices:
                with naming_task(name):
                    results.update(zip(indices, call(task, [items[index] for index in indices]), strict=True))
        return [results[index] for index in range(len(items))]


def as_part_of_mix(example: Example, name: str) -> Example:
    """Return a shallow copy of the example that has the name of its task. Two tasks may share the original."""
    labelled = copy.copy(example)
    labelled.mix_part = name
    return labelled


class MixedExamples(Sequence[Example]):
    """The examples of several tasks, end to end. None is read before it is asked for, since a task may make it then."""

    def __init__(self, examples_by_task: Mapping[str, Sequence[Example]]) -> None:
        self.names = list(examples_by_task)
        self.parts = list(examples_by_task.values())
        self.starts = [0, *itertools.accumulate(map(len, self.parts))]

    def __len__(self) -> int:
        return self.starts[-1]

    def __getitem__(self, index: Any) -> Any:
        """Return the example at this index with the name of its task, or a list of such examples for a slice."""
        position = range(len(self))[index]
        if isinstance(position, range):
            return [self[each] for each in position]
        part = bisect.bisect_right(self.starts, position) - 1
        return as_part_of_mix(self.parts[part][position - self.starts[part]], self.names[part])

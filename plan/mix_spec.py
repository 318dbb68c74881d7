"""The spec of a phase that trains on a mix. It holds a whole `PhaseSpec` for each task, and adds up what they need."""

import difflib
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from oneloop.data.eval_sets import eval_prefix
from oneloop.data.mix.config import MEAN, MixConfig
from oneloop.data.mix.schedule import Schedule
from oneloop.data.mix.task import MixedExamples, MixTask
from oneloop.plan.phase_spec import PhaseSpec
from oneloop.runtime.errors import UserError, did_you_mean
from oneloop.settings.schema import Config


@dataclass(frozen=True, eq=False)
class MixSpec(PhaseSpec):
    """A phase with several tasks, whose specs are in `parts`.

    Its own limits are the largest of theirs. Its `chat` and `teacher` are one task's, and serve only for what all tasks
    have in common, such as the tokenizer. A held-out set is called `TASK`, or `TASK/SET` if the task has several.
    """

    task: MixTask

    @property
    def schedule(self) -> Schedule:
        """Which task each position in the stream of training prompts belongs to."""
        return self.task.schedule

    @functools.cached_property
    def epoch_size(self) -> int:
        """The number of draws until each task's examples have all been drawn. Smaller tasks repeat."""
        if not self.train_examples:
            return 0
        return self.schedule.epoch_size({name: len(part.train_examples) for name, part in self.parts.items()})

    @functools.cached_property
    def batch_specs(self) -> list[PhaseSpec]:
        """The specs under which a step's examples are sampled, one after another.

        Tasks of single replies share a spec if they stop at the same tokens and strings, so that the engine writes all
        their replies in one batch. Any other task has its own.
        """
        members_by_kind: dict[object, dict[str, PhaseSpec]] = {}
        for name, part in self.parts.items():
            can_share = part.mode == "plain" and tuple(self.objective.authors) == ("student",)
            kind = (part.chat.stop_ids, *part.config.task.stop, part.has_rewards) if can_share else name
            members_by_kind.setdefault(kind, {})[name] = part

        specs = []
        for members in members_by_kind.values():
            first, *others = members.values()
            if others:
                config = with_largest_limits(first.config, [member.config for member in members.values()])
                task = _mix_task(self.config, members)
                first = replace(first, config=config, task=task, task_name=None, parts=members)
            specs.append(first)
        return specs

    @property
    def has_rewards(self) -> bool:
        """Whether any task has a reward function."""
        return any(part.has_rewards for part in self.task_specs)

    @property
    def needs_engine(self) -> bool:
        """Whether the model generates text for any task."""
        return any(part.needs_engine for part in self.task_specs)

    @property
    def reports_loss(self) -> bool:
        """Whether evaluations compute the loss. If one task needs it, all get it, so that it has a mean."""
        return any(part.reports_loss for part in self.task_specs if part.eval_sets)

    @property
    def default_best_metric(self) -> str:
        """The mean over tasks of the reward, or of the loss if a task that is evaluated has no rewards."""
        return "reward" if all(part.has_rewards for part in self.task_specs if part.eval_sets) else "loss"

    @property
    def sets_in_the_mean(self) -> list[str]:
        """The name of each task's first held-out set. The metrics `eval/mean/...` are the means over these."""
        return [_set_name(name, next(iter(part.eval_sets))) for name, part in self.parts.items() if part.eval_sets]

    def logged_metric_name(self, name: str) -> str:
        """Expand an evaluation metric's name in a config to its name in the logs.

        `TASK/accuracy` means that task's first held-out set, and a name without a task means the mean over tasks.
        """
        name = name.removeprefix("eval/")
        task_name, _, within_task = name.partition("/")
        if task_name not in self.parts:
            return f"{eval_prefix(MEAN)}/{name.removeprefix(f'{MEAN}/')}"
        within_task = self.parts[task_name].logged_metric_name(within_task).removeprefix("eval/")
        return f"{eval_prefix(task_name)}/{within_task}"

    def is_loss(self, logged_name: str) -> bool:
        """Whether the logged metric is the objective's loss on a held-out set, or its mean over tasks."""
        return logged_name == f"{eval_prefix(MEAN)}/loss" or super().is_loss(logged_name)


def combine(config: Config, specs: Sequence[PhaseSpec]) -> MixSpec:
    """Return the spec of the mix that `config` describes, given the specs of its tasks.

    Raises `UserError` if the tasks cannot share the run's teacher, or if none of them uses the run's `rollout.turns`.
    """
    parts = {str(spec.task_name): spec for spec in specs}
    if len({tuple(spec.teacher.swapped_ids) for spec in specs if spec.teacher}) > 1:
        raise UserError("task.chat_template: with a teacher whose turns end in another token, all tasks must agree.")
    if config.rollout.turns > 1 and all(spec.config.rollout.turns == 1 for spec in specs):
        raise UserError("rollout.turns: each task of the mix has one turn. A task would need `prompt`, or tools.")
    # An export stops at the tokens that end a turn in its chat template, so one with a template speaks for all.
    chat = next((spec.chat for spec in specs if spec.chat.uses_chat_template), specs[0].chat)
    return MixSpec(
        config,
        specs[0].model,
        _mix_task(config, parts),
        specs[0].objective,
        chat,
        max_model_len=max(spec.max_model_len for spec in specs),
        prompt_limit=max(spec.prompt_limit for spec in specs),
        train_examples=MixedExamples({name: part.train_examples for name, part in parts.items()}),
        eval_sets={
            _set_name(name, set_name): MixedExamples({name: examples})
            for name, part in parts.items()
            for set_name, examples in part.eval_sets.items()
        },
        teacher=next((spec.teacher for spec in specs if spec.teacher), None),
        images=next((spec.images for spec in specs if spec.images), None),
        parts=parts,
    )


def check_metrics_name_evaluated_tasks(spec: MixSpec) -> None:
    """Raise `UserError` if `eval.metric` or `train.gate` names a task without held-out sets, or misspells a task."""
    config, parts = spec.config, spec.parts
    gate = config.train.gate
    keys_by_metric = dict.fromkeys(gate.at_least | gate.at_most if gate else (), "train.gate")
    if config.eval.metric:
        keys_by_metric[config.eval.metric] = "eval.metric"
    for metric, key in keys_by_metric.items():
        first_word, _, rest = metric.removeprefix("eval/").partition("/")
        if first_word in parts and not parts[first_word].eval_sets:
            raise UserError(f"{key}: the task {first_word} has no held-out examples, so there is no {metric}.")
        is_known = first_word in (*parts, MEAN, "rewards", "tools", "ended")
        if rest and not is_known and difflib.get_close_matches(first_word, parts, cutoff=0.75):
            raise UserError(f"{key}: there is no task '{first_word}'. {did_you_mean(first_word, parts)}")


def with_largest_limits(config: Config, task_configs: Sequence[Config]) -> Config:
    """Return a shallow copy of the config whose `rollout` section has the largest length limits of these tasks."""
    limits = {
        key: max(getattr(task_config.rollout, key) for task_config in task_configs)
        for key in ("max_new_tokens", "max_prompt_tokens", "overlong_buffer")
    }
    return config.model_copy(update={"rollout": config.rollout.model_copy(update=limits)})


def _mix_task(config: Config, parts: Mapping[str, PhaseSpec]) -> MixTask:
    """Return a task that holds the tasks of these specs."""
    assert isinstance(config.task, MixConfig)
    return MixTask(config.task, config.seed, {name: part.task for name, part in parts.items()})


def _set_name(task_name: str, name_within_task: str) -> str:
    """Return the name of a task's held-out set in the mix. A task's only set has the name "" within the task."""
    return f"{task_name}/{name_within_task}" if name_within_task else task_name

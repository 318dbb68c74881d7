"""The `task` section of a mix, and the complete config that each of its tasks gets."""

from collections.abc import Iterable
from typing import Any

from pydantic import Field, SerializeAsAny, SerializerFunctionWrapHandler, field_validator, model_serializer

from oneloop.data.eval_sets import name_problem
from oneloop.runtime.errors import UserError, did_you_mean
from oneloop.runtime.task_names import ROLLOUT_KEYS_OF_A_TASK, naming_task
from oneloop.settings.fields import Factor, Section
from oneloop.settings.schema import TOOL_TURNS, Config, RolloutConfig, TaskConfig
from oneloop.settings.validate import section_name, section_schema, validate, validate_section

MEAN = "mean"  # `eval/mean/...` are the means over the tasks, so no task can have this name.
ENTRY_KEYS = ("weight", "rollout")  # what an entry of `task.tasks` has beyond a `task` section
SHARED_KEYS = [key for key in TaskConfig.model_fields if key != "name"]  # A mix passes these on to its tasks.


class MixEntry(Section):
    """One entry of `task.tasks`. In a config, the keys of `task` stand directly beside `weight` and `rollout`."""

    task: SerializeAsAny[TaskConfig]
    weight: Factor = 1.0
    """The task's share of the training prompts, relative to the other tasks. With 0, it is only evaluated."""
    rollout: dict[str, Any] = Field(default_factory=dict)
    """The task's own limits, such as `{max_new_tokens: 512, turns: 6}`, in place of those in the `rollout` section."""

    @model_serializer(mode="wrap")
    def _as_in_a_config(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Return the entry as one flat mapping, without the keys that it leaves to the mix."""
        settings = dump(self)
        task_settings = _without_unset_shared_keys(settings.pop("task"), self.task)
        return task_settings | {key: value for key, value in settings.items() if value != {}}


class MixConfig(TaskConfig):
    """The `task` section of the task `mix`. The keys that every task has are the defaults for its tasks."""

    tasks: dict[str, MixEntry]
    """The tasks by name. Each is a whole `task` section, with a `weight` and its own `rollout` limits. Null removes an
    inherited one."""

    @field_validator("tasks", mode="before")
    @classmethod
    def _validate_each_task(cls, value: Any) -> dict[str, MixEntry]:
        """Validate each task's settings against the `Config` of its own class. Null entries are left out."""
        if not isinstance(value, dict) or all(settings is None for settings in value.values()):
            raise ValueError("give the tasks by name, such as {maths: {name: prompts, ...}, code: {name: code, ...}}")
        entries = {}
        for name, settings in value.items():
            if name == MEAN or name_problem(name):
                raise ValueError(
                    f"{name!r} cannot name a task. Use letters, digits, _ and -, and no metric's name, such as reward "
                    f"or {MEAN}"
                )
            if settings is not None:
                with naming_task(name):
                    entries[name] = _validate_entry(settings, [str(other) for other in value if other != name])
        if not any(entry.weight for entry in entries.values()):
            raise ValueError("at least one task needs a weight above 0")
        return entries

    @model_serializer(mode="wrap")
    def _as_in_a_config(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Return the section without the keys that it leaves to its tasks."""
        return _without_unset_shared_keys(dump(self), self)

    @property
    def plays_with_tools(self) -> bool:
        """Whether the model can call tools in any of the tasks."""
        return any(self.config_of(name).plays_with_tools for name in self.tasks)

    def config_of(self, name: str) -> TaskConfig:
        """Return the named task's `task` section. A key that it does not set has any value that the mix gives."""
        own = self.tasks[name].task
        inherited_keys = self.model_fields_set.intersection(SHARED_KEYS) - own.model_fields_set
        return own.model_copy(update={key: getattr(self, key) for key in inherited_keys})

    def apply_rollout_defaults(self, rollout: RolloutConfig) -> None:
        """Validate each task's own limits, and give a task with tools or an agent 8 turns if nothing sets any."""
        for name, entry in self.tasks.items():
            if self.config_of(name).always_has_episodes and "turns" not in rollout.model_fields_set:
                entry.rollout.setdefault("turns", TOOL_TURNS)
            with naming_task(name):
                merged = validate(RolloutConfig, rollout.model_dump() | entry.rollout, "rollout")
            entry.rollout = {key: getattr(merged, key) for key in entry.rollout}


def _without_unset_shared_keys(settings: dict[str, Any], config: TaskConfig) -> dict[str, Any]:
    """Return a dumped `task` section without the shared keys that it does not set.

    Whether such a key is set decides whether a task inherits it, so a saved config must not spell out their defaults.
    """
    return {key: value for key, value in settings.items() if key in config.model_fields_set or key not in SHARED_KEYS}


def _validate_entry(settings: Any, other_names: list[str]) -> MixEntry:
    """Validate one entry of `task.tasks`. An error names its keys as if it were the config's `task` section."""
    if not isinstance(settings, dict):
        raise UserError(f"task: should be a mapping with a `name`, not {settings!r:.80}.")
    if section_name("task", settings) == "mix":
        raise UserError("task.name: a mix cannot hold a mix. Put its tasks into the outer one.")
    if "name" not in settings:
        others = f" Or did you mean one of the other tasks, {', '.join(other_names)}?" if other_names else ""
        raise UserError(f"task.name: required, such as `prompts`, `code` or file.py:Class.{others}")
    task_keys = section_schema("task", settings).model_fields
    for key in settings:
        if key in ENTRY_KEYS and key in task_keys:
            raise UserError(f"task.{key}: a mix reads this key, and the task's Config has it too. Rename it there.")
        if key not in task_keys and key not in ENTRY_KEYS:
            raise UserError(f"task.{key}: unknown key. {_unknown_key_hint(str(key), task_keys)}")
    entry_settings = {key: value for key, value in settings.items() if key in ENTRY_KEYS}
    task = validate_section("task", {key: value for key, value in settings.items() if key not in entry_settings})
    if task.processor_kwargs:
        raise UserError("task.processor_kwargs: the tasks share one image processor. Set this key beside `tasks`.")

    entry = validate(MixEntry, entry_settings | {"task": task}, "task")
    for key in entry.rollout:
        if key in RolloutConfig.model_fields and key not in ROLLOUT_KEYS_OF_A_TASK:
            raise UserError(
                f"task.rollout.{key}: all tasks share this key. Set it in the run's own `rollout` section. "
                f"A task can set {', '.join(ROLLOUT_KEYS_OF_A_TASK)}."
            )
        if key not in ROLLOUT_KEYS_OF_A_TASK:
            raise UserError(f"task.rollout.{key}: unknown key. {did_you_mean(str(key), ROLLOUT_KEYS_OF_A_TASK)}")
    return entry


def _unknown_key_hint(key: str, task_keys: Iterable[str]) -> str:
    """Return a hint for a key that an entry of a mix cannot have. A limit belongs in the entry's `rollout`."""
    if key in ROLLOUT_KEYS_OF_A_TASK:
        return f"Did you mean 'rollout.{key}'?"
    return did_you_mean(key, [*task_keys, *ENTRY_KEYS])


def config_for_task(run: Config, name: str, has_turns: bool) -> Config:
    """Return the config that the named task of a mix would have if it were trained on alone.

    The run's `rollout` section applies where the task sets no limit of its own, as far as it can. A task takes the
    run's `turns` only if it `has_turns`, and one with tools or an agent always plays episodes. The sections other than
    `task` and `rollout` are the very objects that `run` has.
    """
    assert isinstance(run.task, MixConfig)
    task = run.task.config_of(name)
    implied: dict[str, Any] = {}
    if task.always_has_episodes:
        implied = {"handoff": "none", "stop_reward": None}
    elif not has_turns:
        implied = {"turns": 1}
    rollout = run.rollout.model_copy(update=implied | run.task.tasks[name].rollout)
    task.apply_rollout_defaults(rollout)
    return run.model_copy(update={"task": task, "rollout": rollout})

"""Builds a phase's callbacks, and finds all of its objects whose state a checkpoint must hold."""

import inspect
from collections.abc import Iterator
from typing import Any

from oneloop.losses.objective import is_built_in
from oneloop.plan.phase_spec import PhaseSpec
from oneloop.plan.resume.inputs import checksum_of_examples
from oneloop.runtime import ranks
from oneloop.runtime.callbacks import Callbacks
from oneloop.runtime.errors import UserError, reporting_errors_of
from oneloop.runtime.state.keeper import Keeper, ObjectKeeper
from oneloop.runtime.state.user_state import UserState
from oneloop.runtime.task_names import keys_in_mix, naming_task
from oneloop.settings import plugins
from oneloop.settings.schema import CallbackConfig, Config


def build_callbacks(config: Config) -> Callbacks | None:
    """Import, construct and check the config's callbacks. Returns None if it has none."""
    by_name = {name: _build_callback(name, callback, config) for name, callback in config.callbacks_by_name.items()}
    return Callbacks(by_name) if by_name else None


def _build_callback(name: str, callback: CallbackConfig, config: Config) -> Any:
    """Call the callback's class with its `args`, and with the phase's config as `run` if it has such a parameter."""
    cls = plugins.load("callbacks", callback.name, {})
    if not inspect.isclass(cls):
        raise UserError(f"callbacks: {callback.name} is not a class.")
    with reporting_errors_of(cls, f"callbacks: {name}"):
        takes_run = "run" in inspect.signature(cls).parameters
        return cls(**({"run": config} if takes_run else {}) | callback.args)


def find_user_state(spec: PhaseSpec) -> UserState:
    """Return the state of the phase's tasks, rewards, curricula, objective and callbacks.

    Raises `UserError` for an object whose state cannot be saved. All ranks must call this.
    """
    keepers: dict[str, Keeper] = {}
    for part in spec.task_specs:
        with naming_task(part.task_name):
            keepers |= dict(_keepers_of_task(part))
    if not is_built_in(type(spec.objective)) or hasattr(spec.objective, "state_dict"):
        keepers["objective"] = ObjectKeeper("objective", spec.objective)
    callbacks = spec.callbacks.by_name if spec.callbacks else {}
    for name, callback in callbacks.items():
        keepers[f"callbacks.{name}"] = ObjectKeeper(f"callbacks.{name}", callback)
    return UserState(keepers)


def _keepers_of_task(spec: PhaseSpec) -> Iterator[tuple[str, Keeper]]:
    """Yield the keepers of one task, its rewards and its curriculum, with their keys in a checkpoint."""
    task_key = f"task.tasks.{spec.task_name}" if spec.task_name else "task"
    if not is_built_in(type(spec.task)) or hasattr(spec.task, "state_dict"):
        yield task_key, ObjectKeeper(task_key, spec.task)
    for key, keeper in spec.task.reward_keepers_by_key().items():
        yield keys_in_mix(key, spec.task_name), keeper
    if spec.chooser:
        key = f"train.curriculum.{spec.task_name}" if spec.task_name else "train.curriculum"
        checksum = ranks.on_rank0(lambda: checksum_of_examples(spec, spec.train_examples))
        yield key, spec.chooser.keeper(key, checksum)

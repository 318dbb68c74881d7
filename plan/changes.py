"""How a phase's config, and what it names, differ from those that its folder was trained with. Most may not."""

import fnmatch
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from oneloop.models.model_spec import ModelSpec
from oneloop.plan import inputs
from oneloop.plan.as_run import Inputs, saved_inputs, saved_settings
from oneloop.plan.phase_spec import PhaseSpec
from oneloop.runtime import ranks
from oneloop.runtime.errors import UserError
from oneloop.runtime.folder import PhaseFolder
from oneloop.settings.load import flatten
from oneloop.settings.schema import Config

# Keys that say how long, how fast or how visibly a run trains, and what it does about a failure.
MAY_CHANGE = (
    "output_dir",
    "model.base",
    "log.*",
    "checkpoint.*",
    "eval.every",
    "train.lr",
    "train.steps",
    "train.epochs",
    "train.gate*",
    "train.sharding",
    "train.compile",
    "train.micro_batch_tokens",
    "train.logit_chunk_tokens",
    "train.share_prefix",
    "train.activation_checkpointing",
    "train.attention",
    "train.shard_group_size",
    "rollout.engine",
    "rollout.batch_size",
    "rollout.max_logprob_gap",
    "rollout.vllm.*",
    *(f"task.rewards.NAME.{key}" for key in ("retries", "retry_seconds", "on_error", "max_failed_share", "isolated")),
    "*timeout*",
    "*concurrency*",
)
DATA_KEYS = ("task.train_file", "task.eval_file", "task.contexts_file")
EDITED = "(edited)"


class Change(NamedTuple):
    key: str
    then: Any  # EDITED, if the content of what the key names has changed
    now: Any

    def __str__(self) -> str:
        if self.then == EDITED:
            return f"{self.key}: the content{f' of {self.now}' if self.now else ''} is not what it was"
        return f"{self.key}: {self.then!r:.200} then, {self.now!r:.200} now"


class Changes(NamedTuple):
    harmless: list[Change]
    of_data: list[Change]  # which checkpoint.allow_changed_data has let pass


def allowed_changes(spec: PhaseSpec, start: ModelSpec | None, is_later: bool) -> Changes:
    """Raises at any other. Frozen weights are compared only if there is a `start`."""
    folder, config = PhaseFolder(spec.config.output_dir), spec.config
    saved, now = _settings_then_and_now(folder, config)
    changes = [
        Change(key, saved.get(key), now.get(key)) for key in sorted(saved | now) if saved.get(key) != now.get(key)
    ]
    if not (then := saved_inputs(folder)):
        ranks.print0_once(f"note: {folder.path} has no checksums yet, so its data and models are compared by name.")
    present = inputs.of_phase(spec, start) if then else None
    same, edited = _compare_contents(then, present, start) if then and present else (set(), [])

    def is_harmless(change: Change) -> bool:
        if change.key == "model.path" and is_later:  # NAME/final beside it, wherever the run has moved
            return Path(change.then).parts[-2:] == Path(change.now).parts[-2:]
        if change.key.startswith("task.eval_file.") and None in (change.then, change.now):  # a set more, or less
            return then is not None
        if change.key in same:  # a file of code may hold another function
            return not inputs.is_code(change.key, change.now) or change.then.endswith(
                f":{change.now.rpartition(':')[2]}"
            )
        return _may_change(change.key) or _has_moved(change, saved["output_dir"], config.output_dir)

    harmless = [change for change in changes if is_harmless(change)]
    data_keys = (*DATA_KEYS, *(then.data if then else ()))
    of_data = [change for change in changes if change not in harmless and change.key.startswith(data_keys)]
    if others := [change for change in changes if change not in harmless + of_data]:
        raise UserError(
            f"{folder.path} holds a run with other settings:\n{_listed(others)}\n"
            "Choose another output_dir. To start from this run's weights, give model.path one of its checkpoints."
        )
    if then and present:
        for key in edited:
            if key in present.weights:
                raise _other_weights(key, start.base if start and key == "model.path" else now[key], folder)
            (harmless if key in present.code else of_data).append(Change(key, EDITED, now.get(key)))
        if then.best_metric and present.best_metric not in ("", then.best_metric):  # another set comes first
            of_data.append(Change("eval.metric", then.best_metric, present.best_metric))
    if of_data and not config.checkpoint.allow_changed_data:
        raise UserError(
            f"{folder.path} holds a run on other data:\n{_listed(of_data)}\n"
            "Put it back, choose another output_dir, or go on with checkpoint.allow_changed_data=true."
        )
    return Changes(harmless, of_data)


def _settings_then_and_now(folder: PhaseFolder, config: Config) -> tuple[dict[str, Any], dict[str, Any]]:
    """Keys that were added after the folder was written count as having had their defaults."""
    saved = _by_key(saved_settings(folder))
    now, given = (_by_key(config.model_dump(mode="json", exclude_defaults=only_set)) for only_set in (False, True))
    null_sections = tuple(f"{key}." for key, value in saved.items() if value is None)  # their keys were off, not new
    return {key: now[key] for key in now if key not in given and not key.startswith(null_sections)} | saved, now


def _compare_contents(then: Inputs, now: Inputs, start: ModelSpec | None) -> tuple[set[str], list[str]]:
    """The keys that name the same content as before, wherever it is, and those that name another."""
    old, new = (side.data | side.code | side.weights for side in (then, now))
    same = {key for key in old if old[key] == new.get(key)}
    edited = [key for key in old if key in new and key not in same]
    if start and (start.adapter or start.checkpoint or then.description != now.description):
        same.discard("model.path")  # its checksum is of the base's weights alone
    return same, edited


def _other_weights(key: str, model: str, folder: PhaseFolder) -> UserError:
    use = "on, and its adapter fits no others" if key == "model.path" else "with"
    return UserError(
        f"{key}: the weights of {model} are not those that {folder.path} was trained {use}. "
        "Put them back, or choose another output_dir."
    )


def _by_key(settings: dict[str, Any]) -> dict[str, Any]:
    """The files of a mix are `task.train_file.0.file` and so on."""
    flat: dict[str, Any] = {}
    for key, value in flatten(settings).items():
        is_parts = isinstance(value, list) and value and all(isinstance(part, dict) for part in value)
        flat |= _by_key({key: {str(n): part for n, part in enumerate(value)}}) if is_parts else {key: value}
    return flat


def _has_moved(change: Change, old_run: str, new_run: str) -> bool:
    """The same name, and it has left its old place, or lies beside the run folder as it did before."""
    then, now = change.then, change.now
    if not (isinstance(then, str) and isinstance(now, str) and Path(then).name == Path(now).name):
        return False
    if not Path(then).is_absolute():  # where a start model was deleted, its relative path stays as it is
        return Path(now).is_absolute() and change.key == "model.path"
    file = Path(re.sub(r"(:[\w.-]+)*(\[[^/]*\])?$", "", then))  # without a function's name, a split or a slice
    return not file.exists() or os.path.relpath(then, old_run) == os.path.relpath(now, new_run)


def _may_change(key: str) -> bool:
    key = re.sub(r"^task\.rewards\.[^.]+", "task.rewards.NAME", key)  # a reward may be named `timeout_penalty`
    return any(fnmatch.fnmatch(key, free) for free in MAY_CHANGE)


def _listed(changes: Sequence[Change]) -> str:
    return "\n".join(f"  {change}" for change in changes[:5])

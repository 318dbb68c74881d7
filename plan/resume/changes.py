"""How a phase's config, and what it names, differ from those that its folder was trained with. Most may not."""

import fnmatch
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from oneloop.models.hf.model_spec import ModelSpec
from oneloop.plan.phase_spec import PhaseSpec
from oneloop.plan.resume import inputs
from oneloop.plan.resume.as_run import InputChecksums, saved_inputs, saved_settings
from oneloop.runtime import ranks
from oneloop.runtime.errors import UserError
from oneloop.runtime.folder import PhaseFolder
from oneloop.settings import environment, secrets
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
    "train.cuda_graph",
    "train.micro_batch_tokens",
    "train.logit_chunk_tokens",
    "train.share_prefix",
    "train.activation_checkpointing",
    "train.attention",
    "train.shard_group_size",
    "rollout.engine",
    "rollout.batch_size",
    "rollout.lock_step",
    "rollout.max_logprob_gap",
    "rollout.vllm.*",
    *(f"task.rewards.NAME.{key}" for key in ("retries", "retry_seconds", "on_error", "max_failed_share", "isolated")),
    "task.rewards.NAME.model.batch_tokens",
    "rollout.tool_timeout_seconds",
    "rollout.tool_concurrency",
    "eval.accuracy_reward",
    "eval.max_unmeasured_share",
)
# The same for keys at any depth, such as a reward's `args`, by their whole name. `timeout_penalty` is none of them.
MAY_CHANGE_ANYWHERE = re.compile(
    r"((request|read|connect|http|client|api|tool)_)?timeout(_(seconds|secs?|s|ms))?|(max_)?concurrency|"
    r"(\w+_)?url"  # A grader may come back at another address.
)
DATA_KEYS = ("task.train_file", "task.eval_file", "task.contexts_file")
EDITED = "(edited)"
ANOTHER_VALUE = "(another value)"  # for one that was not saved


class Change(NamedTuple):
    key: str
    then: Any  # EDITED, if the content of what the key names has changed
    now: Any

    def __str__(self) -> str:
        if self.then == EDITED:
            return f"{self.key}: the content{f' of {self.now}' if self.now else ''} is not what it was"
        if self.then == ANOTHER_VALUE:
            return f"{self.key}: its value, which is not saved, is not what it was"
        return f"{self.key}: {self.then!r:.200} then, {self.now!r:.200} now"


class Changes(NamedTuple):
    accepted: Sequence[Change] = ()
    keeps_best: bool = True  # whether `best/` was chosen on the same held-out data as now

    @property
    def has_new_grader(self) -> bool:
        return any(
            c.then == EDITED and c.key.startswith("task.") and inputs.is_code(c.key, c.now) for c in self.accepted
        )


def allowed_changes(spec: PhaseSpec, start: ModelSpec | None, is_later: bool) -> Changes:
    """Raises at any other. Frozen weights are compared only if there is a `start`."""
    folder, config = PhaseFolder(spec.config.output_dir), spec.config
    saved, given = _settings_then_and_now(folder, config)
    changes = _changed_settings(saved, given, config)
    contents = None
    if then := saved_inputs(folder):
        changes += _changed_hidden_values(then, given, config)
        contents = _Contents(then, inputs.of_phase(spec, start), start)
    else:
        ranks.print0_once(f"note: {folder.path} has no checksums yet, so its data and models are compared by name.")

    def is_harmless(change: Change) -> bool:
        if change.key == "model.path" and is_later:  # NAME/final beside it, wherever the run has moved
            return change.then == ANOTHER_VALUE or Path(change.then).parts[-2:] == Path(change.now).parts[-2:]
        if change.then == ANOTHER_VALUE and environment.may_be_a_secret(config, tuple(change.key.split("."))):
            return True
        if contents and (verdict := contents.is_harmless(change)) is not None:
            return verdict
        return may_change(change.key) or _has_moved(change, saved["output_dir"], config.output_dir)

    harmless = [change for change in changes if is_harmless(change)]
    data_keys = (*DATA_KEYS, *(then.data if then else ()))
    of_data = [change for change in changes if change not in harmless and change.key.startswith(data_keys)]
    if others := [change for change in changes if change not in harmless + of_data]:
        raise UserError(
            f"{folder.path} holds a run with other settings:\n{_listed(others)}\n"
            "Choose another output_dir. To start from this run's weights, give model.path one of its checkpoints."
        )
    if contents:
        for key in contents.edited("weights"):
            raise _other_weights(key, start.base if start and key == "model.path" else given[key], folder)
        harmless += [Change(key, EDITED, given.get(key)) for key in contents.edited("code")]
        of_data += [Change(key, EDITED, given.get(key)) for key in contents.edited("data")]
        if contents.has_new_basis and contents.then.best_metric != contents.now.best_metric:  # another set comes first
            of_data.append(Change("eval.metric", contents.then.best_metric, contents.now.best_metric))
    if of_data and not config.checkpoint.allow_changed_data:
        raise UserError(
            f"{folder.path} holds a run on other data:\n{_listed(of_data)}\n"
            "Put it back, choose another output_dir, or go on with checkpoint.allow_changed_data=true."
        )
    is_new = contents.has_new_basis if contents else any(c.key.startswith("task.eval_file") for c in of_data)
    return Changes(harmless + of_data, keeps_best=not (of_data and is_new))


class _Contents(NamedTuple):
    """The checksums of what the config names."""

    then: InputChecksums
    now: InputChecksums
    start: ModelSpec | None

    def edited(self, kind: Literal["data", "code", "weights"]) -> list[str]:
        then, now = getattr(self.then, kind), getattr(self.now, kind)
        return [key for key in then if now.get(key, then[key]) != then[key]]

    @property
    def has_new_basis(self) -> bool:
        return 0 != self.then.best_basis != self.now.best_basis != 0

    def is_harmless(self, change: Change) -> bool | None:
        """None if the checksums do not settle it."""
        key, (then, now) = change.key, (side.data | side.code | side.weights for side in (self.then, self.now))
        is_same = key in then and then[key] == now.get(key)  # wherever it is now
        if key == "model.path":
            if is_same and self._is_bare_base:
                return True
            return self.then.start == self.now.start if self.now.start else None
        if key.startswith("task.eval_file") and None in (change.then, change.now):  # a set more, or less
            return True
        if is_same and inputs.is_code(key, change.now):  # the file may hold another function
            return change.then.rpartition(":")[2] == change.now.rpartition(":")[2]
        return is_same or None

    @property
    def _is_bare_base(self) -> bool:
        """The checksum under `model.path` covers the base's weights, and no adapter or tokenizer."""
        is_trained = self.start and (self.start.adapter or self.start.checkpoint)
        return not is_trained and self.then.description == self.now.description


def _changed_settings(saved: dict[str, Any], given: dict[str, Any], config: Config) -> list[Change]:
    """A secret is saved as `${env:NAME}`, which matches any value. So it may change, and is in no message."""
    values, changes = _by_key(config.model_dump(mode="json")), []
    for key in sorted(saved | given):
        then, now = saved.get(key), given.get(key)
        if then != now and not environment.could_be(then, values.get(key)):
            changes.append(Change(key, then, now))
    return changes


def _changed_hidden_values(then: InputChecksums, given: dict[str, Any], config: Config) -> list[Change]:
    """The secrets, and the values from the environment, that are others now."""
    now = environment.fingerprints(config, (tuple(key.split(".")) for key in then.hidden))
    changed = (key for key, fingerprint in then.hidden.items() if now.get(key, fingerprint) != fingerprint)
    return [Change(key, ANOTHER_VALUE, given.get(key)) for key in changed]


def _settings_then_and_now(folder: PhaseFolder, config: Config) -> tuple[dict[str, Any], dict[str, Any]]:
    """Keys that were added after the folder was written count as having had their defaults."""
    saved = _by_key(secrets.without_secrets(saved_settings(folder)))  # Earlier releases saved them.
    now, given = _by_key(config.as_written()), _by_key(config.model_dump(mode="json", exclude_defaults=True))
    null_sections = tuple(f"{key}." for key, value in saved.items() if value is None)  # their keys were off, not new
    return {key: now[key] for key in now if key not in given and not key.startswith(null_sections)} | saved, now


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


def may_change(key: str) -> bool:
    """Whether a run that has trained may resume with another value."""
    key = re.sub(r"^task\.rewards\.[^.]+", "task.rewards.NAME", key)
    is_listed = any(fnmatch.fnmatch(key, pattern) for pattern in MAY_CHANGE)
    return is_listed or MAY_CHANGE_ANYWHERE.fullmatch(key.rpartition(".")[2]) is not None


def _listed(changes: Sequence[Change]) -> str:
    return "\n".join(f"  {change}" for change in changes[:5])

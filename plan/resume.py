"""Whether a config may go on from what its run folder holds, and which phases are left."""

import fnmatch
import re
from collections.abc import Sequence
from pathlib import Path

from oneloop.plan.phase_spec import PhaseSpec
from oneloop.runtime.errors import UserError
from oneloop.runtime.folder import PhaseFolder
from oneloop.runtime.progress import Progress
from oneloop.settings import yaml_text
from oneloop.settings.load import flatten
from oneloop.settings.schema import Config

# Keys that say how long, how fast or how visibly a run trains, but not what it learns.
MAY_CHANGE = (
    "output_dir",
    "log.*",
    "checkpoint.*",
    "eval.every",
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
    "*timeout*",
    "*concurrency*",
)


def unfinished(specs: Sequence[PhaseSpec]) -> list[str | None]:
    """The names of the phases that have work left. Refuses a config that contradicts what their folders hold."""
    left: list[str | None] = []
    for spec in specs:
        folder = PhaseFolder(spec.config.output_dir)
        finished = Progress.at_finish(folder.path)
        if folder.has_trained():
            if left:
                raise UserError(
                    f"{folder.path} was trained from the weights that {left[0]} ended with, and that "
                    "phase would now go on. Remove the later phases' folders, or choose another output_dir."
                )
            _check_same_run(folder, spec.config, is_later=spec is not specs[0])
        has_export = folder.final.exists() or not spec.config.checkpoint.save_final
        if not (finished and finished.is_complete(spec.steps, spec.has_gate) and has_export):
            if finished and not folder.checkpoints():
                raise UserError(
                    f"{folder.path} finished at step {finished.step} and kept no checkpoint to go on from. "
                    "Choose another output_dir, with model.path set to its final/."
                )
            left.append(spec.config.phase)
    return left


def _check_same_run(folder: PhaseFolder, config: Config, is_later: bool) -> None:
    saved = flatten(yaml_text.read(folder.config_as_run if folder.config_as_run.exists() else folder.config))
    now, changed = (flatten(config.model_dump(mode="json", exclude_defaults=only_set)) for only_set in (False, True))
    # Keys that were added after the folder was written count as having had their defaults.
    null_sections = tuple(f"{key}." for key, value in saved.items() if value is None)  # their keys were off, not new
    saved = {key: now[key] for key in now if key not in changed and not key.startswith(null_sections)} | saved
    # A later phase's model is NAME/final beside it, wherever the run has moved.
    if is_later and Path(str(saved["model.path"])).parts[-2:] == Path(now["model.path"]).parts[-2:]:
        saved["model.path"] = now["model.path"]
    changes = [
        f"  {key}: {saved.get(key)!r:.200} then, {now.get(key)!r:.200} now"
        for key in sorted(saved.keys() | now.keys())
        if saved.get(key) != now.get(key) and not _may_change(key)
    ]
    if changes:
        raise UserError(
            f"{folder.path} holds a run with other settings:\n" + "\n".join(changes[:5]) + "\n"
            "Choose another output_dir. To start from this run's weights, give model.path one of its checkpoints."
        )


def _may_change(key: str) -> bool:
    key = re.sub(r"^task\.rewards\.[^.]+", "task.rewards.NAME", key)  # a reward may be named `timeout_penalty`
    return any(fnmatch.fnmatch(key, free) for free in MAY_CHANGE)

"""Finds the model that a training phase starts from.

Once the phase has saved a checkpoint or `final/`, those files can stand in for a start model that is gone or changed.
"""

import contextlib
import tempfile
from collections.abc import Sequence
from pathlib import Path

from oneloop.models.hf.model_spec import ModelSpec, read_model_spec
from oneloop.plan.phase_spec import PhaseSpec
from oneloop.plan.resume.as_run import saved_inputs, saved_settings
from oneloop.plan.resume.inputs import description_checksum
from oneloop.runtime import ranks
from oneloop.runtime.errors import UserError
from oneloop.runtime.folder import PhaseFolder
from oneloop.settings import environment
from oneloop.settings.schema import Config, ModelConfig


def start_model_of_phase(spec: PhaseSpec, specs: Sequence[PhaseSpec]) -> ModelSpec:
    """Return the model that this one of the run's phases starts from. All ranks must call this."""
    if spec is specs[0]:
        return spec.model
    return start_model(spec.config, _adapter_base(spec, specs))


def _adapter_base(spec: PhaseSpec, specs: Sequence[PhaseSpec]) -> str | None:
    """Return the base model of the LoRA adapter that a later phase starts from, or None if it starts from none.

    The adapter itself names the path that its base had when it was saved, but the project may have moved since.
    """
    if spec.model.lora:
        return spec.model.base
    for earlier in specs:
        if earlier.config.phase == spec.config.phase:
            break
        if earlier.config.model.lora:
            return earlier.config.model.path
    return None


def start_model(config: Config, base: str | None = None, dry_run: bool = False) -> ModelSpec:
    """Return the model at `model.path`, or the run's saved copy if that model is gone. All ranks must call this.

    The saved copy is also taken if the model's config or tokenizer has changed since the run last started. If
    `model.path` is a LoRA adapter, `base` says where its base model is.
    """
    folder = PhaseFolder(config.output_dir)
    model_config = config.model.model_copy(update={"base": base or config.model.base})
    copies = ranks.on_rank0(lambda: _saved_copies(folder, config))
    cannot_open = f"{model_config.path} cannot be opened any more"
    try:
        model = read_model_spec(model_config, config.seed, dry_run=dry_run)
    except UserError:
        saved_model = _open_saved_copy(copies, model_config.base, cannot_open, dry_run)
        if saved_model:
            return saved_model
        raise
    if Path(model.base).is_dir() and (model.lacks_weights or model.lacks_tokenizer):
        # A dry run accepts such a folder, but a real run could not open it.
        return _open_saved_copy(copies, model_config.base, cannot_open, dry_run) or model
    saved_checksums = ranks.on_rank0(lambda: saved_inputs(folder)) if copies else None
    if saved_checksums and ranks.on_rank0(lambda: saved_checksums.description != description_checksum(model)):
        reason = f"the config or tokenizer of {model_config.path} is not what this run last had"
        return _open_saved_copy(copies, model.base if model.lora else None, reason, dry_run) or model
    return model


def _saved_copies(folder: PhaseFolder, config: Config) -> list[Path]:
    """Return the phase's checkpoints, newest first, and then its `final/` if it has finished.

    The list is empty if the config names another model than the run was trained from. changes.py refuses that.
    """
    copies = list(reversed(folder.checkpoints()))
    if folder.is_finished and folder.final.exists():
        copies.append(folder.final)
    if not (copies and folder.is_ours):
        return []
    saved_name = Path(saved_settings(folder)["model"]["path"]).name
    return copies if environment.could_be(saved_name, Path(config.model.path).name) else []


def _open_saved_copy(copies: Sequence[Path], base: str | None, reason: str, dry_run: bool) -> ModelSpec | None:
    """Return the first of these saved models that can be opened, or None. Print a note that gives `reason`."""
    for path in copies:
        with contextlib.suppress(UserError):
            model = read_model_spec(ModelConfig(path=str(path), base=base))
            model.is_for_dry_run = dry_run
            if model.checkpoint and not model.lora:
                # vLLM may start only in a later phase, when this checkpoint has been pruned. So the model's config and
                # tokenizer are copied to a temporary folder.
                model.temporary = tempfile.TemporaryDirectory(prefix="oneloop-")
                model.base = model.temporary.name
                model.save_config_and_tokenizer(Path(model.base))
            ranks.print0_once(f"note: {reason}. The run goes on with its own copy, in {path}.")
            return model
    return None

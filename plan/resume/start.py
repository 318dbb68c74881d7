"""The model that a phase starts from. Once the phase has saved, its own files can stand in for that model's."""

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


def start_of(spec: PhaseSpec, specs: Sequence[PhaseSpec]) -> ModelSpec:
    """An earlier phase's adapter names the place that its base had then, and the project may have moved. Collective."""
    if spec is specs[0]:
        return spec.model
    earlier = specs[: [other.config.phase for other in specs].index(spec.config.phase)]
    bases = (other.config.model.path for other in earlier if other.config.model.lora)
    return start_model(spec.config, spec.model.base if spec.model.lora else next(bases, None))


def start_model(config: Config, base: str | None = None, dry_run: bool = False) -> ModelSpec:
    """`base` is for where `model.path` is an adapter. Collective."""
    folder, wanted = PhaseFolder(config.output_dir), config.model.model_copy(update={"base": base or config.model.base})
    own = ranks.on_rank0(lambda: _own_copies(folder, config))
    cannot_open = f"{wanted.path} cannot be opened any more"
    try:
        model = read_model_spec(wanted, config.seed, dry_run=dry_run)
    except UserError:
        if stand_in := _stand_in(own, wanted.base, cannot_open, dry_run):
            return stand_in
        raise
    if Path(model.base).is_dir() and (model.lacks_weights or model.lacks_tokenizer):  # a real run could not open it
        return _stand_in(own, wanted.base, cannot_open, dry_run) or model
    then = ranks.on_rank0(lambda: saved_inputs(folder)) if own else None
    if then and ranks.on_rank0(lambda: then.description != description_checksum(model)):
        reason = f"the config or tokenizer of {wanted.path} is not what this run last had"
        return _stand_in(own, model.base if model.lora else None, reason, dry_run) or model
    return model


def _own_copies(folder: PhaseFolder, config: Config) -> list[Path]:
    """None, if the config names another model than the run's. resume.py refuses that."""
    copies = [
        *reversed(folder.checkpoints()),
        *([folder.final] if folder.is_finished and folder.final.exists() else []),
    ]
    if not (copies and folder.is_ours):
        return []
    saved_name = Path(saved_settings(folder)["model"]["path"]).name
    return copies if environment.could_be(saved_name, Path(config.model.path).name) else []


def _stand_in(copies: Sequence[Path], base: str | None, reason: str, dry_run: bool) -> ModelSpec | None:
    for path in copies:
        with contextlib.suppress(UserError):
            model = read_model_spec(ModelConfig(path=str(path), base=base))
            model.is_for_dry_run = dry_run
            if model.checkpoint and not model.lora:  # vLLM may start in a later phase, when that folder is pruned
                model.temporary = tempfile.TemporaryDirectory(prefix="oneloop-")
                model.base = model.temporary.name
                model.describe_in(Path(model.base))
            ranks.print0_once(f"note: {reason}. The run goes on with its own copy, in {path}.")
            return model
    return None

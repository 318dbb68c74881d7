"""What a run says of its choices: a phase's first line, and the output of --dry-run."""

import contextlib
import functools
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from torch.nn.attention import current_flash_attention_impl

from oneloop.engines.engine import Engine, engine_kind
from oneloop.losses.objective import is_overridden
from oneloop.models import linear
from oneloop.models.loading import shard_group_size
from oneloop.models.network import Network
from oneloop.models.precision import choose_precision, lowest_capability
from oneloop.models.vision.vision_network import VisionNetwork
from oneloop.plan.memory.advice import advise
from oneloop.plan.memory.choosing import Planner, describe_choices
from oneloop.plan.memory.estimate import GIB, Hardware, MemoryPlan
from oneloop.plan.phase_spec import PhaseSpec
from oneloop.plan.prepare import check_ranks, prepare_run
from oneloop.plan.preview import preview
from oneloop.plan.resume.ownership import check_folders
from oneloop.plan.resume.phases_left import unfinished
from oneloop.runtime import ranks
from oneloop.runtime.errors import UserError
from oneloop.settings import yaml_text
from oneloop.settings.load import Run

DOES_NOT_FIT = 3  # a dry run's exit status. A mistake in the config gives 1, and one in the flags 2.


def headline(spec: PhaseSpec, network: Network, engine: Engine, teacher: Network | None = None) -> str:
    config, why = spec.config, engine_kind(spec.config)[1]
    weights = f"LoRA rank {network.spec.lora.r}" if network.spec.lora else "full weights"
    parts = [
        f"model {network.spec.name} ({weights}, {str(network.dtype).removeprefix('torch.')})",
        f"engine {engine.describe(network)}{f' ({why})' if why else ''}"
        if spec.needs_engine
        else "engine none (no sampling)",
        f"attention {_attention(network)}",
        f"{ranks.world_size()} rank{'s' * (ranks.world_size() > 1)} on {network.device.type}",
    ]
    if network.device.type == "cpu" and not linear.HAS_BOTH:
        parts[-1] += " (no oneDNN matmuls: this torch lacks MKL or oneDNN)"
    if (shards := shard_group_size(config.train)) < ranks.world_size():
        parts[-1] += f", sharded in groups of {shards}"
    if isinstance(network, VisionNetwork):
        parts.append(
            f"{len(network.images.files)} images (tower {'trained' if network.tower.is_trained else 'frozen'})"
        )
    if config.rollout.agents > 1:
        parts.append(f"{config.rollout.agents} agents ({config.rollout.sharing or 'own weights'})")
    if config.rollout.has_episodes and spec.needs_engine:
        details = [f"calls read as {spec.call_reader.name}"] if spec.call_reader else []
        details += ["in lock step"] * spec.in_lock_step
        if spec.toolbox and config.rollout.tool_concurrency is None:
            details.append("plain calls one at a time")
        parts.append(
            f"episodes ({'; '.join([f'{config.rollout.turns} turns, {spec.max_model_len} tokens', *details])})"
        )
    if spec.teacher:
        other = teacher if spec.teacher.kind == "model" else None
        is_own = spec.objective.context_kind == "none" and is_overridden(spec.objective, "rows")
        details = [f"context {'from the objective' if is_own else spec.objective.context_kind}"]
        details += [f"attention {_attention(other)}"] if other else []
        details += ["aligned by bytes"] * bool(spec.teacher.aligner)
        details += ["writes with the torch engine"] * ("teacher" in spec.objective.authors)
        parts.append(f"teacher {other.spec.name if other else spec.teacher.kind} ({'; '.join(details)})")
    parts += [f"optimizer {config.train.optimizer}"] * (config.train.optimizer != "adamw" and bool(spec.train_examples))
    parts += ["compiled"] * network.compiles
    precision = choose_precision(config.train.precision, lowest_capability())
    choices = describe_choices(spec, network.choices, engine.choices, precision)
    return f"{config.phase or 'oneloop'}: {' | '.join(parts)}\n{choices}"


def dry_run(run: Run, hardware: Hardware | None) -> int:
    """Prints the resolved config, and all else as comments behind it, so that the whole is a config too.

    Returns the exit status, which agrees with the verdict on the last line.
    """
    # Start-up's notes, and whatever a user's code prints. That code may treat it as a real file.
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="backslashreplace", newline="\n") as said:
        try:
            with contextlib.redirect_stdout(said):
                specs = prepare_run(run, dry_run=True)
                check_folders(run, specs)
                fits = _print_plans(specs, hardware)
            ranks.print0(yaml_text.dump(run.resolved()))
        finally:
            said.seek(0)
            ranks.print0("\n".join(f"# {_visible(line)}" if line else "" for line in said.read().strip().split("\n")))
    return 0 if fits else DOES_NOT_FIT


def _print_plans(specs: Sequence[PhaseSpec], hardware: Hardware | None) -> bool:
    """Returns whether every phase fits. Collective."""
    left = unfinished(specs)
    for spec in specs if hardware else ():
        check_ranks(spec.config, hardware and hardware.ranks, "--gpus")
        if hardware and spec.config.train.shard_group_size == "node" and hardware.ranks % hardware.node_size:
            raise UserError(
                f"train.shard_group_size: nodes of {hardware.node_size} GPUs do not divide --gpus, which is "
                f"{hardware.ranks}. Give --gpus-per-node."
            )
    planner = Planner(hardware)
    plans = planner.plan(specs)
    for line in _described(specs, plans, left):
        ranks.print0(line)

    unchecked = list(_unchecked(specs))
    too_large = [spec.config.phase for spec, plan in zip(specs, plans, strict=True) if plan.problems()]
    advice = ranks.on_rank0(lambda: advise(specs, planner)) if too_large else []
    verdict = f"Verdict: the run {'does not fit' if too_large else 'should fit'} on {planner.hardware.describe()}"
    if too_large and len(specs) > 1:
        verdict += f" (in {', '.join(map(str, too_large))})"
    verdict += ". Some checks were left out, as said above." if unchecked else "."
    ranks.print0("\n".join(["", *unchecked, *advice, verdict]))
    return not too_large


def _unchecked(specs: Sequence[PhaseSpec]) -> Iterator[str]:
    """What the dry run could not check, for lack of a model's files."""
    student = specs[0].model
    teachers = {spec.teacher.model.name: spec.teacher.model for spec in specs if spec.teacher}
    for model in (teachers | {student.name: student}).values():
        if model.lacks_weights:
            outcome = "A real run needs them in that folder" if Path(model.base).is_dir() else "A real run fetches them"
            yield f"Not checked: the weights of {model.base}, which are not on disk. {outcome}."
        if model.lacks_tokenizer:
            what = "the chat template, the examples' lengths, the rewards" if model is student else "its prompts"
            yield f"Not checked: {what} and all else that needs the tokenizer of {model.base}, which is not on disk."


def _described(specs: Sequence[PhaseSpec], plans: Sequence[MemoryPlan], left: Sequence[str | None]) -> Iterator[str]:
    for spec, plan in zip(specs, plans, strict=True):
        held_out = " + ".join(f"{len(own)} {name}".strip() for name, own in spec.eval_sets.items()) or 0
        counts = f"{len(spec.train_examples)} training and {held_out} held-out examples"
        state = "" if spec.config.phase in left else " (finished)"
        yield f"\n{spec.config.phase or 'run'}: {spec.steps} steps, {counts}{state}"
        yield from memory_table(plan)
        yield describe_choices(spec, plan.choices, plan.vllm, plan.hardware.precision(spec.config.train.precision))
        yield " ".join(["It does not fit.", *plan.problems()]) if plan.problems() else "It should fit."
        yield ""
        yield from ranks.on_rank0(functools.partial(list, preview(spec)))


def memory_table(plan: MemoryPlan) -> list[str]:
    has_images = bool(plan.images.most_tokens)
    rows = {
        "weights": plan.weights,
        "optimizer": plan.optimizer,
        "teacher and KL reference": plan.teacher,
        **({"reward models": plan.reward_models} if plan.reward_models else {}),
        **({"images: kept features": plan.images.kept} if has_images else {}),
        **({"CUDA graphs": plan.graphs} if plan.graphs else {}),
        "overhead": plan.hardware.overhead,
        "update: gradients": plan.gradients,
        "update: gathered weights": plan.gathered,
        "update: activations": plan.activations,
        **({"update: vision tower": plan.images.updating} if has_images else {}),
        **({"teacher's sampling": plan.teacher_writing} if plan.teacher_writing else {}),
        "sampling: engine's weights": plan.engine_weights,
        "sampling: engine's cache": plan.engine_cache,
        "sampling: room to sync": plan.syncing,
        "peak while updating": plan.updating,
        "peak while sampling": plan.sampling,
    }
    lines = [f"estimated GiB on each of {plan.hardware.describe()}:"]
    lines += [f"  {name:28}{size / GIB:8.2f}" for name, size in rows.items()]
    if has_images:
        lines.append(f"  An image takes up to {plan.images.most_tokens} tokens of a prompt.")
    if plan.vllm:
        lines.append(f"  vLLM takes {plan.vllm.share:.2f} of each GPU.")
    return lines


def _visible(line: str) -> str:
    """A row's control characters would steer the terminal, or end the comment."""
    return "".join(c if c.isprintable() or c == "\t" else repr(c)[1:-1] for c in line)


def _attention(network: Network) -> str:
    layout = "" if network.attn_backend == "padded" else ", shared prompts" if network.share_prefix else ", packed"
    kernel = current_flash_attention_impl() if network.attn_backend == "varlen" else None
    layout = (f" ({kernel})" if kernel else "") + layout
    return network.attn_backend + layout + (f" ({network.attn_note})" if network.attn_note else "")

"""What a run says of its choices: a phase's first line, and the output of --dry-run."""

import contextlib
import functools
import tempfile
from collections.abc import Iterator, Sequence

from torch.nn.attention import current_flash_attention_impl

from oneloop.engines.engine import Engine, engine_kind
from oneloop.models import linear
from oneloop.models.loading import shard_group_size
from oneloop.models.network import Network
from oneloop.models.precision import choose_precision, lowest_capability
from oneloop.models.vision import VisionNetwork
from oneloop.plan.choosing import describe_choices, plan_run
from oneloop.plan.memory import Hardware
from oneloop.plan.phase_spec import PhaseSpec
from oneloop.plan.prepare import check_ranks, prepare_run
from oneloop.plan.preview import preview
from oneloop.plan.resume import unfinished
from oneloop.runtime import ranks
from oneloop.runtime.errors import UserError
from oneloop.settings import yaml_text
from oneloop.settings.load import Run
from oneloop.settings.own_code import names_in


def headline(spec: PhaseSpec, network: Network, engine: Engine, teacher: Network | None = None) -> str:
    config, why = spec.config, engine_kind(spec.config)[1]
    weights = f"LoRA rank {network.spec.lora.r}" if network.spec.lora else "full weights"
    parts = [
        f"model {network.spec.name} ({weights}, {str(network.dtype).removeprefix('torch.')})",
        f"engine {engine.describe(network)}{f' ({why})' if why else ''}"
        if spec.samples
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
    if config.rollout.handoff == "none" and spec.samples:
        details = [f"calls read as {spec.calls.name}"] if spec.calls else []
        details += ["in lock step"] * spec.in_lock_step
        parts.append(
            f"episodes ({'; '.join([f'{config.rollout.turns} turns, {spec.max_model_len} tokens', *details])})"
        )
    if spec.teacher:
        other = teacher if spec.teacher.kind == "model" else None
        is_own = spec.objective.context_kind == "none" and "Context" in names_in(type(spec.objective))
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


def dry_run(run: Run, hardware: Hardware | None) -> None:
    """Prints the resolved config, and all else as comments behind it, so that the whole is a config too."""
    # Start-up's notes, and whatever a user's code prints. That code may treat it as a real file.
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="backslashreplace", newline="\n") as said:
        try:
            with contextlib.redirect_stdout(said):
                for line in _described(prepare_run(run), hardware):
                    ranks.print0(line)
            ranks.print0(yaml_text.dump(run.resolved()))
        finally:
            said.seek(0)
            ranks.print0("\n".join(f"# {_visible(line)}" if line else "" for line in said.read().strip().split("\n")))


def _described(specs: Sequence[PhaseSpec], hardware: Hardware | None) -> Iterator[str]:
    left = unfinished(specs)
    for spec in specs if hardware else ():
        check_ranks(spec.config, hardware and hardware.ranks, "--gpus")
        if hardware and spec.config.train.shard_group_size == "node" and hardware.ranks % hardware.node_size:
            raise UserError(
                f"train.shard_group_size: nodes of {hardware.node_size} GPUs do not divide --gpus, which is "
                f"{hardware.ranks}. Give --gpus-per-node."
            )
    for spec, plan in zip(specs, plan_run(specs, hardware), strict=True):
        held_out = " + ".join(f"{len(own)} {name}".strip() for name, own in spec.eval_sets.items()) or 0
        counts = f"{len(spec.train_examples)} training and {held_out} held-out examples"
        state = "" if spec.config.phase in left else " (finished)"
        yield f"\n{spec.config.phase or 'run'}: {spec.steps} steps, {counts}{state}"
        yield from plan.describe()
        yield describe_choices(spec, plan.choices, plan.vllm, plan.hardware.precision(spec.config.train.precision))
        yield from plan.problems() or ["It should fit."]
        yield ""
        yield from ranks.on_rank0(functools.partial(list, preview(spec)))


def _visible(line: str) -> str:
    """A row's control characters would steer the terminal, or end the comment."""
    return "".join(c if c.isprintable() or c == "\t" else repr(c)[1:-1] for c in line)


def _attention(network: Network) -> str:
    layout = "" if network.attn_backend == "padded" else ", shared prompts" if network.share_prefix else ", packed"
    kernel = current_flash_attention_impl() if network.attn_backend == "varlen" else None
    layout = (f" ({kernel})" if kernel else "") + layout
    return network.attn_backend + layout + (f" ({network.attn_note})" if network.attn_note else "")

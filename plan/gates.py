"""Whether an evaluation meets `train.gate`, and what follows when a phase ends without having met it."""

from collections.abc import Sequence

from oneloop.plan.phase_spec import PhaseSpec, logged_metric_name
from oneloop.runtime.errors import UserError
from oneloop.runtime.folder import PhaseFolder
from oneloop.runtime.progress import Progress, read_metrics
from oneloop.runtime.scores import Line, why_invalid


def missed_bounds(spec: PhaseSpec, metrics: Line) -> list[str]:
    """For each bound of the gate that these metrics do not meet, by how much."""
    gate, missed = spec.config.train.gate, []
    assert gate
    for bounds, side, sign in ((gate.at_least, "below", 1), (gate.at_most, "above", -1)):
        for given_name, bound in bounds.items():
            name = logged_metric_name(spec, given_name)
            value = metrics.get(name) or 0.0
            if reason := why_invalid(metrics, name, spec.config.eval.max_unmeasured_share):
                missed.append(reason)
            elif sign * value < sign * bound:
                missed.append(f"{name} is {value:.4g}, which is {abs(bound - value):.4g} {side} {bound:g}")
    return missed


def how_gate_was_missed(spec: PhaseSpec, progress: Progress) -> str | None:
    """Of a phase that has ended. None if it has no gate, or has met it."""
    gate = spec.config.train.gate
    if not gate or progress.gated:
        return None
    if progress.step < gate.min_steps:
        return f"train.gate.min_steps is {gate.min_steps}"
    lines = read_metrics(PhaseFolder(spec.config.output_dir).metrics)
    evaluations = [line for line in lines if any(name.startswith("eval/") for name in line)]
    return "; ".join(missed_bounds(spec, evaluations[-1] if evaluations else {})) or None


def stop_at_a_missed_gate(specs: Sequence[PhaseSpec]) -> None:
    """Raises for the first of these phases that has finished without meeting a gate that is `required`."""
    for spec in specs:
        gate, finished = spec.config.train.gate, Progress.at_finish(PhaseFolder(spec.config.output_dir).path)
        if not (gate and gate.required and finished and finished.is_complete(spec.steps, has_gate=True)):
            continue
        if missed := how_gate_was_missed(spec, finished):
            raise UserError(
                f"train.gate.required: {spec.config.phase or 'the run'} missed its gate at step {finished.step}: "
                f"{missed}.\nRaise its train.steps to go on training, or set train.gate.required=false."
            )

"""Check evaluations against `train.gate`, a set of bounds on evaluation metrics that ends a phase once all are met."""

from collections.abc import Sequence

from oneloop.plan.phase_spec import PhaseSpec
from oneloop.runtime.errors import UserError
from oneloop.runtime.folder import PhaseFolder
from oneloop.runtime.progress import Progress, evaluations_in, read_metrics
from oneloop.runtime.scores import EvalMetrics, why_invalid


def missed_bounds(spec: PhaseSpec, metrics: EvalMetrics) -> list[str]:
    """Return a description of each early-stopping threshold in `train.gate` that these evaluation metrics miss.

    An empty list means that all are met. A metric also misses its threshold if it is absent or not finite, or was
    measured on too few of the held-out samples.
    """
    gate = spec.config.train.gate
    assert gate
    missed = []
    for bounds, wrong_side in ((gate.at_least, "below"), (gate.at_most, "above")):
        for configured_name, bound in bounds.items():
            name = spec.logged_metric_name(configured_name)
            reason = why_invalid(metrics, name, spec.config.eval.max_unmeasured_share)
            if reason:
                missed.append(reason)
                continue
            value = metrics.get(name) or 0.0
            is_missed = value < bound if wrong_side == "below" else value > bound
            if is_missed:
                missed.append(f"{name} is {value:.4g}, which is {abs(bound - value):.4g} {wrong_side} {bound:g}")
    return missed


def how_gate_was_missed(spec: PhaseSpec, progress: Progress) -> str | None:
    """Return why a training phase that has ended did not meet its early-stopping thresholds, `train.gate`.

    The reason is too few steps, or else the thresholds that the last evaluation in the metrics log missed. Returns None
    if the phase has no thresholds, or has met them.
    """
    gate = spec.config.train.gate
    if not gate or progress.gated:
        return None
    if progress.step < gate.min_steps:
        return f"train.gate.min_steps is {gate.min_steps}"
    evaluations = evaluations_in(read_metrics(PhaseFolder(spec.config.output_dir).metrics))
    last_evaluation = evaluations[-1] if evaluations else {}
    return "; ".join(missed_bounds(spec, last_evaluation)) or None


def stop_at_a_missed_gate(specs: Sequence[PhaseSpec]) -> None:
    """Raise `UserError` if one of these training phases has finished without reaching its required evaluation scores.

    Those are the thresholds in `train.gate`, and only a phase with `train.gate.required` is checked. Progress and
    scores are read from the output folders.
    """
    for spec in specs:
        gate = spec.config.train.gate
        progress = Progress.at_finish(PhaseFolder(spec.config.output_dir).path)
        if not (gate and gate.required and progress and spec.is_complete(progress)):
            continue
        reason = how_gate_was_missed(spec, progress)
        if reason:
            raise UserError(
                f"train.gate.required: {spec.config.phase or 'the run'} missed its gate at step {progress.step}: "
                f"{reason}.\nRaise its train.steps to go on training, or set train.gate.required=false."
            )

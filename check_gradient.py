"""Check an objective: one step's gradient against a plain computation of the same `token_losses`, row by row.

python check_gradient.py CONFIG [dotted.key=value ...]

It runs in fp32, writes nothing, and exits with 1 if a comparison fails. Under torchrun it checks those ranks.
"""

import copy
import dataclasses
import functools
import math
import random
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from oneloop.engines.builtin.torch_engine import TorchEngine
from oneloop.losses.objective import Objective
from oneloop.losses.terms import denominators, micro_batch_loss, trained_losses
from oneloop.models.network import Network
from oneloop.phase import draw_examples, load_learners
from oneloop.plan.memory.choosing import plan_memory
from oneloop.plan.phase_spec import PhaseSpec
from oneloop.plan.prepare import check_ranks, prepare_run
from oneloop.plan.report import headline
from oneloop.records import ON_REQUEST, TERMS, Group, Ids, Row, Tokens, samples_of
from oneloop.rollout import Rollout
from oneloop.runtime import ranks
from oneloop.runtime.device import check_gpus_are_used
from oneloop.runtime.errors import UserError
from oneloop.runtime.faults.failure import run_ranks
from oneloop.runtime.logs.metrics import MetricSums, Stopwatch
from oneloop.runtime.progress import Progress
from oneloop.settings.load import ArgumentParser, Run, load_run
from oneloop.update import unpacked
from oneloop.update.agents import Agents
from oneloop.update.learner import Learner
from oneloop.update.unpacked import Unpacked

WITH_GRADIENT = ("logp", "entropy", "untempered_logp", "divergence")
FROM_MODELS = (*WITH_GRADIENT, "old_logp", "reference_logp", "teacher_logp")
NUDGE = 0.02  # of a tensor's typical entry
BATCHING_TOLERANCE = 1e-5  # both sides start from the same numbers
Inputs = dict[str, Tensor]  # one row's part of `Tokens`


def check(run: Run, tolerance: float) -> int:
    check_gpus_are_used()
    (config,) = run.phases
    config.train.precision, config.rollout.engine, config.eval.every, config.train.gate = "fp32", "torch", 0, None
    if config.train.attention in ("flash-attn", "varlen"):  # they need bf16
        config.train.attention = "auto"
    if config.train.router_aux_loss_coef:
        ranks.print0("note: the routers' balancing loss is no part of the objective, so the check leaves it out.")
        config.train.router_aux_loss_coef = 0.0
    (spec,) = prepare_run(run)
    check_ranks(config)
    choices, engine = plan_memory(spec).choices, TorchEngine.of(config)
    agents = Agents(spec.model, config, choices, images=spec.images)
    learners = load_learners(spec, agents, choices)
    teachers = [learner.teacher for learner in learners if learner.teacher]
    ranks.print0(headline(spec, agents.network, engine, teachers[0].network if teachers else None))

    for agent, _ in agents.in_turn():  # or the reference and a teacher would equal the student, and prove nothing
        _nudge(agents.network, agent)
    draw, step = functools.partial(draw_examples, spec, Progress()), 1 + math.ceil(spec.steps / 2)  # past any warm-up
    groups, _ = Rollout(spec, agents, engine, Stopwatch(), teachers).sample_and_score(draw, step)
    _vary_equal_rewards(groups)
    _skew_the_sampler(groups)
    rows = spec.ready_to_train(spec.objective.rows(groups))
    described = [
        (list(row.sample.stored.completion_ids), row.advantage, *(getattr(row, name) for name in TERMS)) for row in rows
    ]
    if len(set(ranks.all_gather(zlib.crc32(repr(described).encode())))) > 1:
        raise UserError(
            f"{type(spec.objective).__name__}.rows gives the ranks different rows. Derive any random choice from "
            "the samples, or from self.run.seed and sample.trainer_state.global_step."
        )
    problems = [
        problem for agent, own in agents.in_turn(rows) for problem in _compare(spec, learners[agent], own, tolerance)
    ]
    if problems := ranks.all_gather(problems)[0]:
        raise UserError(f"{type(spec.objective).__name__} fails the check.\n" + "\n".join(dict.fromkeys(problems)))
    ranks.print0(f"{type(spec.objective).__name__} passes the check.")
    return 0


def _compare(spec: PhaseSpec, learner: Learner, rows: Sequence[Row], tolerance: float) -> list[str]:
    """What is wrong, on rank 0. Collective."""
    counts, rows, network = denominators(rows), [row for row in rows if row.active], learner.network
    if not rows:
        raise UserError("No row of this step has a weight, so there is no gradient to check. Try another seed.")

    def logprobs(weights: Mapping[str, Tensor]) -> list[Tensor]:
        model = Unpacked(network, weights)
        return [model.logprobs(row, spec.temperature) for row in rows if ranks.is_rank0()]

    before = {"old_logp": logprobs({})} | ({"reference_logp": logprobs(learner.reference)} if learner.reference else {})
    inputs, batches = _backward_in_the_loop(spec, learner, rows, counts)
    model, teach = Unpacked(network), unpacked.unpacked_teacher(learner.teacher) if learner.teacher else None
    apart = dict.fromkeys(FROM_MODELS, 0.0)
    for number, row in enumerate(rows if ranks.is_rank0() else ()):
        plain = _plain_inputs(spec, learner, row, model, teach) | {name: own[number] for name, own in before.items()}
        loops = {name: inputs[number][name].to(network.device) for name in plain if name in inputs[number]}
        apart |= {name: max(apart[name], _distance([(loops[name], plain[name])], floor=1)) for name in loops}
        # At the loop's values, with the plain gradient: rounding must not move a token across a clip or a mask.
        same = {name: loops[name] + (plain[name] - plain[name].detach()) for name in loops}
        _loss(spec.objective, [row], [inputs[number] | same], counts, network.device).backward()

    sharded = network.by_name({name: _gradient(weight) for name, weight in network.trained().items()})
    gradients = ((ranks.whole(gradient), model.tensors.get(name)) for name, gradient in sharded.items())
    pairs = [(ours.cpu(), _gradient(theirs).cpu()) for ours, theirs in gradients if theirs is not None]
    learner.optimizer.zero_grad()
    if not ranks.is_rank0():
        return []
    if not any(theirs.any() for _, theirs in pairs):
        return ["Its gradient is zero, so it trains nothing."]
    name, worst = f"{type(spec.objective).__name__}.token_losses", max(apart, key=apart.__getitem__)
    results = {
        "each row alone, against all in one call": (
            _batching(spec.objective, rows, inputs, counts, network.device),
            BATCHING_TOLERANCE,
            f"{name} depends on which rows share a call, and so on the ranks and on train.micro_batch_tokens. Look "
            "for a mean, sum, deviation, sort or random draw over all of `tokens`. tokens.row_mean, row_sum and by_row "
            "work within a row, and rows(groups) sees the whole step.",
        ),
        "the loop's inputs, against the stock model's": (
            apart[worst],
            tolerance,
            f"tokens.{worst} is not the stock model's. A `divergence` must treat each token on its own. Otherwise try "
            "train.attention=padded.",
        ),
        "the loop's gradient, against the plain one": (
            _distance(pairs),
            tolerance,
            "The gradient is not that of the plain computation.",
        ),
    }
    print(f"{len(rows)} rows in {batches} micro-batch{'es' * (batches > 1)}. Relative distances:")
    for label, (distance, limit, _) in results.items():
        print(f"  {label:48}{distance:8.1e}  {'within' if distance <= limit else 'OVER'} {limit:g}", flush=True)
    return [problem for distance, limit, problem in results.values() if not distance <= limit]


def _backward_in_the_loop(
    spec: PhaseSpec, learner: Learner, rows: Sequence[Row], counts: dict[str, float]
) -> tuple[dict[int, Inputs], int]:
    """As `update` in train.py does it. Returns each row's inputs, and the number of micro-batches. Collective."""
    batches, train, sums = learner.micro_batches(rows), spec.config.train, MetricSums()
    learner.add_reference_logprobs(batches)
    if train.minibatches * train.passes > 1:  # a later update of the batch, whose ratios are not 1
        with learner.network.several_passes():
            for batch in batches:
                batch.old_logp_T = batch.logprobs()
        _nudge(learner.network, -1)
    numbers, inputs = {row: number for number, row in enumerate(rows)}, dict[int, Inputs]()
    for batch in learner.one_by_one(batches):
        tokens = batch.forward(sums)
        for name in (*FROM_MODELS, "sampler_logp") if batch.rows else ():
            if (values := getattr(tokens, name)) is not None:
                for row, part in zip(batch.rows, tokens.by_row(values.detach().cpu()), strict=True):
                    inputs.setdefault(numbers[row], {})[name] = part.clone()
        (micro_batch_loss(spec.objective, tokens, counts, sums) * ranks.world_size()).backward()
    everyones = ranks.all_gather((inputs, sum(bool(batch.rows) for batch in batches)))
    return {n: own for table, _ in everyones for n, own in table.items()}, sum(count for _, count in everyones)


def _plain_inputs(
    spec: PhaseSpec, learner: Learner, row: Row, model: Unpacked, teach: Callable[[Ids], Tensor] | None
) -> Inputs:
    logits_LV, requested = model.logits(row.ids), learner.requested
    logp_LV = (logits_LV / spec.temperature).log_softmax(-1)
    inputs = {"logp": unpacked.chosen(logp_LV, row), "entropy": -(logp_LV.exp() * logp_LV).sum(-1)}
    if row.cross_entropy or "untempered_logp" in requested or spec.temperature == 1:
        inputs["untempered_logp"] = unpacked.chosen(logits_LV.log_softmax(-1), row)
    if teach and learner.teacher and row.teacher_input and row.needs_teacher(requested):
        teacher_logp_LV = (teach(row.teacher_input.ids) / spec.temperature).log_softmax(-1)
        if "teacher_logp" in requested:
            inputs["teacher_logp"] = unpacked.chosen(teacher_logp_LV, row)
        if row.is_distilled or "divergence" in requested:
            inputs["divergence"] = unpacked.divergence(learner.teacher, row, logp_LV, teacher_logp_LV)
    return inputs


def _loss(
    objective: Objective, rows: Sequence[Row], inputs: Sequence[Inputs], counts: dict[str, float], device: torch.device
) -> Tensor:
    def per_token(values: Iterable, dtype: torch.dtype = torch.float32) -> Tensor:
        pairs = zip(rows, values, strict=True)
        return torch.cat([torch.tensor(own, dtype=dtype).expand(row.sample.length) for row, own in pairs]).to(device)

    given: dict[str, Any] = dict.fromkeys(ON_REQUEST)
    for name in {name for own in inputs for name in own}:  # a row has some only beside a row that needs them
        given[name] = torch.cat([own.get(name, torch.zeros_like(own["logp"])).to(device) for own in inputs])
    weights = {
        name: per_token(term.scaled(row.sample.weight).weight if (term := getattr(row, name)) else 0 for row in rows)
        for name in TERMS
    }
    tokens = Tokens(
        **given,
        rows=rows,
        row=per_token(range(len(rows)), torch.long),
        sampled=per_token((row.sample.stored.logprobs is not None for row in rows), torch.bool),
        advantage=per_token(0 if row.advantage is None else row.advantage for row in rows),
        weights=weights,
        add_mean=lambda *_: None,
    )
    losses = trained_losses(objective, tokens)
    return torch.stack(
        [(tokens.weights[name] * loss).sum() / (counts[name] or 1) for name, loss in losses.items()]
    ).sum()


def _batching(
    objective: Objective, rows: Sequence[Row], inputs: dict[int, Inputs], counts: dict[str, float], device: torch.device
) -> float:
    """Between the loss's gradients in its inputs. The step's own micro-batches may be too few or too small to tell."""
    results = []
    for calls in ([[number] for number in range(len(rows))], [range(len(rows))]):
        fresh = copy.deepcopy(inputs)
        leaves = [own[name].requires_grad_() for own in fresh.values() for name in WITH_GRADIENT if name in own]
        for numbers in calls:
            _loss(objective, [rows[n] for n in numbers], [fresh[n] for n in numbers], counts, device).backward()
        results.append(list(map(_gradient, leaves)))
    return _distance(list(zip(results[1], results[0], strict=True)))


def _gradient(leaf: Tensor) -> Tensor:
    return torch.zeros_like(leaf) if leaf.grad is None else leaf.grad


@torch.no_grad()
def _distance(pairs: Sequence[tuple[Tensor, Tensor]], floor: float = 1e-30) -> float:
    """Relative to the second of each pair."""
    apart = math.hypot(*(float((actual - expected).norm()) for actual, expected in pairs))
    return math.inf if math.isnan(apart) else apart / max(floor, math.hypot(*(float(t.norm()) for _, t in pairs)))


@torch.no_grad()
def _nudge(network: Network, seed: int) -> None:
    generator = torch.Generator(network.device).manual_seed(seed)
    for weight in map(ranks.local, network.by_name(network.trained()).values()):
        size = weight.square().mean().sqrt().nan_to_num().clamp(min=0.02)  # a new adapter has zeros
        weight += NUDGE * size * torch.randn(weight.shape, generator=generator, device=weight.device)
    network.mark_changed()


def _skew_the_sampler(groups: Sequence[Group]) -> None:
    """In fp32 it agrees with the trainer, and vLLM in bf16 will not."""
    generator = random.Random(0)
    for sample in (sample for sample in samples_of(groups) if sample.logprobs):
        sample.logprobs = [logp + generator.gauss(0, sample.length**-0.5) for logp in sample.logprobs or ()]


def _vary_equal_rewards(groups: Sequence[Group]) -> None:
    """A small model in place of the real one may earn nothing, and its advantages would all be 0."""
    if not any(group.rewards for group in groups) or any(len(set(group.rewards)) > 1 for group in groups):
        return
    ranks.print0("note: no group's rewards differ, so the check draws them at random.")
    generator = random.Random(0)
    for sample in samples_of(groups):
        if score := sample.score:
            rewards: dict[str, Any] = {name: generator.random() for name in score.rewards}
            sample.score = dataclasses.replace(
                score, reward=sum(rewards.values()) or generator.random(), rewards=rewards
            )


def main(argv: Sequence[str] | None = None) -> NoReturn:
    parser = ArgumentParser(description="Compare one step's gradient with a plain computation of its loss.")
    parser.add_argument("config", help="a YAML file; of its phases the last counts, or start_phase=NAME")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="such as model.path=A_SMALL_MODEL")
    parser.add_argument("--tolerance", type=float, default=1e-3, help="relative to the plain result (default 1e-3)")
    args = parser.parse_intermixed_args(argv)
    if not args.tolerance > 0:
        parser.error("--tolerance takes a positive number")
    run_ranks(lambda: check(load_run(args.config, args.overrides, only_one_phase=True), args.tolerance))


if __name__ == "__main__":
    main()

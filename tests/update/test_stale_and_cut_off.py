"""Replayed samples, and sampling with top-p and top-k, against the plain computation."""

import random
from types import SimpleNamespace

import pytest

from oneloop import Example, Row, Sample, Term, UserError, check_gradient
from oneloop.records import TrainerState
from oneloop.settings.load import load_run
from oneloop.update.forward_backward import check_logprob_gap
from tests.support import plain
from tests.support.on_gpu import TWO_RANKS
from tests.support.pool import in_pool
from tests.support.ranks import ROOT
from tests.support.runs import NO_EXPORT, reward
from tests.support.stale import EVERY_STEP, Versions, in_flight

REPLAY = {"objective": {"name": f"{ROOT}/examples/replay.py:Replay", "replayed": 2, "capacity": 6}}


@pytest.mark.parametrize(("world", "rollout"), [(1, {}), (TWO_RANKS, {"top_p": 0.8})])
def test_the_example_replays_groups_that_are_clipped(trial, world, rollout):
    run = trial(EVERY_STEP, REPLAY, {"train": {"steps": 3}, "rollout": rollout}).run(world=world)
    buffer = [(1 + example_id // 4, example_id) for example_id in range(8)][-6:]
    Versions(run).assert_right(steps=[3], most_versions=1, replayed=random.Random(2).sample(buffer, 2))
    assert [line["policy/clipped"] > 0 for line in run.metrics()] == [False, True, True]
    assert max(line["rollout/logprob_gap"] for line in run.metrics()) < 1e-4
    assert "warning" not in run.output


def report_wrong_logprobs_from_the_second_step():
    from oneloop.engines.builtin.torch_engine import TorchEngine

    generate, calls = TorchEngine.generate, []

    def wrong(*arguments):
        completions = generate(*arguments)
        for completion in completions if calls else ():
            completion.logprobs[0] -= 1
        calls.append(None)
        return completions

    TorchEngine.generate = wrong


def test_a_broken_engine_is_caught_when_only_replayed_rows_train(trial):
    run = trial(NO_EXPORT, REPLAY, reward("equal_after_the_first_step"), {"train": {"steps": 2}})
    run.attempt(setup=[report_wrong_logprobs_from_the_second_step]).refused("rollout/logprob_gap")
    assert len(run.metrics()) == 1


@pytest.mark.parametrize(
    ("cut", "world"),
    [({"top_p": 0.7}, 1), ({"top_k": 20}, TWO_RANKS), ({"top_p": 0.9, "top_k": 60, "temperature": 0.7}, TWO_RANKS)],
)
def test_every_version_is_normalised_over_the_set_that_the_sampler_kept(trial, tiny, cut, world):
    """The head has rows of padding, and a micro-batch has several chunks of logits."""
    others = {"objective": {"kl_beta": 0.1}, "train": {"logit_chunk_tokens": 64}}
    run = trial(EVERY_STEP, in_flight(3, multiple=3, **cut), others, model=tiny("qwen2")).run(world=world)
    Versions(run).assert_right(steps=(1, 2, 3), most_versions=2, kl_beta=0.1)
    assert max(line.get("rollout/logprob_gap", 0) for line in run.metrics()) < 1e-4


@pytest.mark.parametrize(
    "objective",
    [
        {"name": f"{ROOT}/examples/rlsd.py:Rlsd"},
        {"name": "routed", "mode": "grpo_opsd_joint", "kl_beta": 0.1},
        {"name": "routed", "mode": "dyme", "teach_bare_answers": True},
    ],
    ids=["a teacher's log-probabilities", "distillation", "references"],
)
def test_other_objectives_pass_the_gradient_check_under_top_p(trial, objective):
    run = trial(reward("by_prompt"), {"objective": objective, "rollout": {"top_p": 0.6}, "train": {"passes": 2}})
    assert "passes the check" in in_pool(check_gradient.main, [str(run.config)], 1, run.folder).succeeded().output


def test_text_that_an_objective_puts_into_a_sample_has_no_kept_sets(trial):
    run = trial(NO_EXPORT, {"objective": {"name": "tests.support.own_objectives:Reverses"}, "rollout": {"top_k": 3}})
    model, samples = plain.load(run.model), run.run().samples()
    reversed_samples = [sample | {"completion_ids": sample["completion_ids"][::-1]} for sample in samples]
    assert plain.distance(run.gradient(), plain.gradient(model, plain.grpo_loss(model, reversed_samples))) < 1e-4


@pytest.mark.parametrize(("fresh", "stale", "most"), [(4, 0, 0.01), (64, 9, 0.01), (4, 9, 0.04), (1, 9, 0.08)])
def test_the_gaps_limit_widens_only_where_stale_tokens_leave_few_to_measure(fresh, stale, most):
    starts = ((0, 0), (stale, 1)) if stale else ((0, 1),)
    sample = Sample(Example(""), "", [0], [0] * (stale + fresh), "", [0.0] * (stale + fresh), version_starts=starts)
    rows = [Row(sample, policy=Term(1.0, 1), trainer_state=TrainerState(1))]
    learner = SimpleNamespace(config=SimpleNamespace(rollout=SimpleNamespace(max_logprob_gap=0.01)))
    check_logprob_gap(learner, {"rollout/logprob_gap": 0.99 * most}, rows)
    with pytest.raises(UserError, match="disagree"):
        check_logprob_gap(learner, {"rollout/logprob_gap": 1.01 * most}, rows)


@pytest.mark.parametrize("value", [0, -1])
def test_the_peers_values_for_no_top_k_are_taken(trial, value):
    (config,) = load_run(str(trial({"rollout": {"top_k": value}}).config), []).phases
    assert config.rollout.top_k is None


def test_the_teachers_gain_is_refused_under_a_cut_off(trial):
    run = trial({"objective": {"name": "routed", "recoverable": "logprob_gain"}, "rollout": {"top_k": 5}})
    run.attempt("--dry-run").refused("objective.recoverable", "rollout.top_k")

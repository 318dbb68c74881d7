"""Replayed samples, and sampling with top-p and top-k, against the plain computation."""

import random

import pytest

from oneloop import check_gradient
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


def test_the_teachers_gain_is_refused_under_a_cut_off(trial):
    run = trial({"objective": {"name": "routed", "recoverable": "logprob_gain"}, "rollout": {"top_k": 5}})
    run.attempt("--dry-run").refused("objective.recoverable", "rollout.top_k")

"""Several agents over several turns, in the real trainer."""

import functools
import itertools
import json
import re

import pytest

from oneloop import evaluate
from tests.support import kills, plain
from tests.support.pool import in_pool
from tests.support.tasks import RELAY, joint_reward

NO_SAVING = ("checkpoint.every=0", "checkpoint.save_final=false")


def of(samples, **wanted):
    return [
        sample for sample in samples if all((sample | sample["info"])[key] == value for key, value in wanted.items())
    ]


def weighted_loss(model, samples, turn_weights):
    pairs = zip(samples, plain.advantages(samples), strict=True)
    return -sum(turn_weights[s["turn"]] * a * plain.logprobs(model, s).sum() for s, a in pairs) / plain.tokens(samples)


@pytest.mark.parametrize(("sharing", "world"), [("adapters", 2), ("separate", 2), ("shared", 1)])
def test_each_agents_gradient(trial, tiny, adapter, sharing, world):
    """At the second step, when the agents differ. One example stops after a turn, so one rank has no second."""
    layer = {"rollout": {"sharing": sharing, "turn_weights": [1.2, 0.8]}, "checkpoint": {"every": 1}}
    first = trial(RELAY, layer, model=adapter if sharing == "adapters" else tiny()).run(world=world, record=False)
    folders = [first.out / "final"] if sharing == "shared" else [first.out / f"final/agent_{n}" for n in (0, 1)]
    models = [plain.load(tiny(), folder) if sharing == "adapters" else plain.load(folder) for folder in folders]
    samples = first.run("train.steps=2", *NO_SAVING, world=world).samples(2)
    assert {(sample["info"]["number"], sample["turn"]) for sample in samples} == {(0, 0), (1, 0), (1, 1)}
    for agent, model in enumerate(models):
        own = samples if sharing == "shared" else of(samples, agent=agent)
        expected = plain.gradient(model, weighted_loss(model, own, [1.2, 0.8]))
        assert plain.distance(first.gradient(agent + 1), expected) < 1e-4
        assert all(plain.logprobs(model, s).tolist() == pytest.approx(s["logprobs"], abs=1e-4) for s in own)
    if sharing != "shared":
        other = of(samples, agent=1)[0]
        assert plain.logprobs(models[0], other).tolist() != pytest.approx(other["logprobs"], abs=1e-2)
        assert first.metrics()[-1]["agent_1/rollout/logprob_gap"] < 1e-4


@pytest.mark.parametrize(
    ("joint", "handoff", "world"),
    [("aligned", "best", 1), ("aligned", "random", 2), ("cross", "best", 2), ("cross", "random", 1)],
)
def test_joint_rewards_and_handoff_with_three_agents(trial, joint, handoff, world):
    rollout = {"agents": 3, "joint": joint, "handoff": handoff, "stop_reward": None, "group_size": 3}
    run = trial(RELAY, {"rollout": rollout, "train": {"prompts_per_step": 6}})
    run.run(*NO_SAVING, world=world, record=False)
    was_best = []
    for example in range(6):
        samples = of(run.samples(), example_id=example)
        replies = [of(samples, turn=0, agent=agent) for agent in range(3)]
        actions = list(itertools.product(*replies) if joint == "cross" else zip(*replies, strict=True))
        rewards = [
            joint_reward(samples[0]["info"]["number"], [s["completion_ids"] for s in action]) for action in actions
        ]
        for sample in of(samples, turn=0):
            own = [value for value, action in zip(rewards, actions, strict=True) if any(s is sample for s in action)]
            assert sample["reward"] == pytest.approx(sum(own) / len(own))
        (shown,) = {tuple(map(int, re.findall(r"<(\d+)>", s["prompt"]))) for s in of(samples, turn=1)}
        openings = [tuple(s["completion_ids"][0] for s in action) for action in actions]
        assert shown in openings
        was_best.append(shown == openings[rewards.index(max(rewards))])
    assert all(was_best) == (handoff == "best")


def test_evaluation_per_turn_and_agents_as_start_weights(trial):
    layer = {"eval": {"every": 1}, "checkpoint": {"every": 1}, "objective": {"name": "self_distill"}}
    phases = [{"name": "a"}, {"name": "b", "checkpoint": {"every": 0}}]
    run = trial(RELAY, layer, {"phases": phases}).run(world=2, record=False)
    last = {name: value for name, value in run.metrics("a")[-1].items() if name.startswith("eval/")}
    assert (last["eval/turn_0/reached"], last["eval/turn_1/reached"], last["eval/depth"]) == (1, 0.5, 0.5)
    assert last.items() <= run.metrics("b")[0].items()
    arguments = [
        str(run.config),
        f"model.path={run.out / 'a/checkpoints/step-1'}",
        "--output",
        str(run.folder / "scores"),
    ]
    in_pool(evaluate.main, arguments).succeeded()
    assert json.loads((run.folder / "scores/results.json").read_text())["metrics"]["greedy"] == last
    trial(model=run.out / "a/final").attempt().refused("2 agents", "agent_0")


def test_agents_resume_bit_for_bit(trial):
    """Killed in the second step, between the two agents' updates."""
    layer = {
        "train": {"steps": 2},
        "checkpoint": {"every": 1},
        "objective": {"kl_beta": 0.1},
        "model": {"lora": {"rank": 2}},
    }
    unbroken, run = trial(RELAY, layer).run("checkpoint.every=0", world=2, record=False), trial(RELAY, layer)
    assert kills.run_with_kills(run, iter([functools.partial(kills.die_at, "step", "return", 3, 1)]), 1)
    for export in ("final/agent_0", "final/agent_1"):
        assert plain.distance(run.weights(export), unbroken.weights(export)) == 0


def test_a_later_prompt_over_the_limit_ends_its_episode_and_says_so(trial):
    run = trial(RELAY, {"rollout": {"max_prompt_tokens": 24}}).run(*NO_SAVING, record=False)
    assert "over the limit" in run.output
    assert (run.metrics()[0]["rollout/outgrown"], run.metrics()[0]["rollout/turns"]) == (0.5, 1)


@pytest.mark.parametrize(
    ("later", "words"), [({"model": {"lora": {}}}, "one base"), ({"rollout": {"sharing": "shared"}}, "2 agents'")]
)
def test_a_later_phase_cannot_lose_an_agents_weights(trial, later, words):
    trial(RELAY, {"phases": [{"name": "a"}, {"name": "b"} | later]}).attempt().refused("in phase b", words)


def test_sharing_must_suit_the_weights(trial):
    trial(RELAY, {"rollout": {"sharing": "adapters"}}).attempt().refused("rollout.sharing", "model.lora")

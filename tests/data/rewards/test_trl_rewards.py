"""Reward functions as they are written for TRL, its own among them."""

import pytest
from trl import rewards as theirs

from oneloop import UserError
from oneloop.plan.prepare import prepare_run
from oneloop.settings.load import load_run
from tests.support.runs import NO_EXPORT, read_jsonl, write_jsonl

GRADERS = """
def Curriculum(completions, trainer_state, log_metric, **kwargs):
    for text in completions:
        log_metric("characters", len(text))
    log_metric("reward", 9)
    kwargs["log_extra"]("shouted", [text.upper() for text in completions])
    return [trainer_state.global_step / trainer_state.max_steps + 10 * trainer_state.epoch] * len(completions)

def longer_than(limit, bonus=1.0):
    async def reward(completion_ids, **_):
        return [bonus * (len(ids) > limit) for ids in completion_ids]
    return reward

class Constant:
    def __init__(self, value): self.value = value
    def __call__(self, prompts, **_): return [self.value] * len(prompts)

def takes_everything(**kwargs):
    columns = {"prompts", "completions", "completion_ids", "completion", "number"}
    assert kwargs.keys() == columns | {"trainer_state", "log_metric", "log_extra"}
    return kwargs["number"]

def wrapped(completions, **kwargs):
    return by_step(completions, **kwargs)

def by_step(completions, trainer_state, **_):
    return [trainer_state.max_steps] * len(completions)

def forgot_to_return(limit): pass

def bare_factory(): return takes_everything
"""


@pytest.fixture
def graded(trial):
    def with_rewards(rewards, *layers):
        run = trial(NO_EXPORT, {"task": {"rewards": {"accuracy": None} | rewards}}, *layers)
        (run.folder / "my_package").mkdir()
        (run.folder / "my_package/graders.py").write_text(GRADERS)
        return run

    return with_rewards


@pytest.mark.parametrize("isolated", [False, True])
def test_the_state_and_both_ways_to_log_on_two_ranks(graded, isolated):
    rewards = {"own": {"function": "my_package.graders.Curriculum", "isolated": isolated}}
    run = graded(rewards, {"train": {"steps": 2, "prompts_per_step": 3}, "task": {"eval_file": "train.jsonl"}})
    run.attempt(world=2).succeeded()
    before, first, last = run.metrics()
    assert [before["eval/reward"], first["reward/mean"], last["reward/mean"], last["eval/reward"]] == [0, 0, 8, 16]
    samples = run.samples(2)
    assert last["task/characters"] == pytest.approx(sum(len(sample["completion"]) for sample in samples) / 12)
    assert last["task/own/reward"] == 9
    for sample in (*samples, *read_jsonl(run.out / "eval_rollouts/step-2.jsonl")):
        assert sample["extra"] == {"shouted": sample["completion"].upper()}


def test_factories_and_a_function_whose_kwargs_get_what_they_get_in_trl(graded):
    rewards = {
        "long": {"function": "my_package/graders.py:longer_than", "args": {"limit": 11}},
        "apart": {"function": "my_package.graders:longer_than", "args": {"limit": 11, "bonus": 2}, "isolated": True},
        "class": {"function": "my_package.graders.Constant", "args": {"value": 0.5}},
        "wrapped": "my_package.graders.wrapped",
        "all": "my_package.graders.takes_everything",
    }
    run = graded(rewards)
    run.attempt().succeeded()
    assert {sample["rewards"]["long"] for sample in run.samples()} == {0, 1}
    for sample in run.samples():
        is_long = len(sample["completion_ids"]) > 11
        expected = {"long": is_long, "apart": 2 * is_long, "class": 0.5, "all": sample["info"]["number"]}
        assert sample["rewards"] == expected | {"wrapped": 1}


def test_a_factory_that_looks_like_a_reward_function_is_named(graded):
    graded({"own": "my_package.graders.bare_factory"}).attempt().refused("task.rewards.own", "returned a function")


def test_trls_own_rewards_give_what_they_give_when_called_directly(graded):
    made = {
        "get_soft_overlong_punishment": {"max_completion_len": 12, "soft_punish_cache": 8},
        "get_repetition_penalty_reward": {"ngram_size": 1},
    }
    rewards = {name: {"function": f"trl.rewards.{name}", "args": args} for name, args in made.items()}
    run = graded(rewards | {name: f"trl.rewards.{name}" for name in ("think_format_reward", "accuracy_reward")})
    write_jsonl(run.data, [{"prompt": [{"role": "user", "content": "2+2?"}], "solution": "$4$"}])
    run.attempt().succeeded()
    samples = run.samples()
    for name, args in made.items():
        expected = getattr(theirs, name)(**args)(completion_ids=[sample["completion_ids"] for sample in samples])
        assert [sample["rewards"][name] for sample in samples] == expected and any(expected)
    assert all(s["extra"]["solution"] == "$4$" and s["rewards"]["think_format_reward"] == 0 for s in samples)


@pytest.mark.parametrize(
    ("reward", "words"),
    [
        ("my_package/graders.py:longer_than", "needs 'limit'"),
        ({"function": "my_package/graders.py:forgot_to_return", "args": {"limit": 1}}, "It returned None"),
        ({"function": "my_package/graders.py:Constant", "args": {"valu": 1}}, "raised TypeError"),
        ("no_such_package.reward", "No module named 'no_such_package'"),
        ("json.lods", "Did you mean 'loads'"),
        ("__main__.reward", "Put reward into a file"),
        ("some-org/reward-model", "model: NAME"),
    ],
)
def test_a_wrong_name_or_factory_is_refused_before_weights_load(graded, reward, words):
    with pytest.raises(UserError, match=f"(?s)task.rewards.own.*{words}"):
        prepare_run(load_run(graded({"own": reward}).config))

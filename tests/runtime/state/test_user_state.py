"""The state of users' objects, through the real trainer."""

import collections
import functools
import json
import random
import re
import threading

import numpy as np
import pytest
import torch

from oneloop import UserError
from oneloop.runtime.state.keeper import ObjectKeeper
from tests.support import kills, stateful
from tests.support.mixes import BOX, SHORT, mix_trial
from tests.support.runs import NO_EXPORT

FILE = stateful.__file__
TASKS = {
    "novel": SHORT | {"eval_file": "train.jsonl", "rewards": {"accuracy": f"{FILE}:Novelty"}},
    "own": {"name": f"{FILE}:Remembering"},
    "box": BOX,
}
EVERYTHING = {
    "objective": {"name": f"{FILE}:RunningBaseline"},
    "callbacks": [f"{FILE}:Counting"],
    "train": {"steps": 5, "prompts_per_step": 6, "lr": 1e-3, "curriculum": {"pass_threshold": 0.6}},
    "checkpoint": {"every": 2},
    "eval": {"every": 2},
}


def everything(trial, caller):
    return mix_trial(trial, TASKS, EVERYTHING, model=caller())


def novelty(samples, calls):
    """What `Novelty` gives the last 16 of these samples, which are all that it has seen."""
    counts = collections.Counter(sample["completion_ids"][0] for sample in samples)
    pairs = list(zip(samples, np.random.default_rng(0).random(len(samples)), strict=True))
    return [draw / counts[sample["completion_ids"][0]] + calls / 100 for sample, draw in pairs[-16:]]


def test_a_resume_from_a_regular_checkpoint_is_bit_for_bit(trial, caller):
    unbroken, run = everything(trial, caller).run(world=2, record=False), everything(trial, caller)
    run.run("train.steps=2", world=2, record=False)
    index = json.loads((run.out / "checkpoints/step-2/state/index.json").read_text())
    differing = {key for key, files in index.items() if len(set(files)) > 1}
    assert differing >= {"task.tasks.novel.rewards.accuracy"} and not differing & {"objective", "train.curriculum.box"}
    assert "Resuming" in run.run(world=2, record=False).output and "state of" not in run.output
    kills.assert_same_run(run, unbroken, [""])
    assert [line["counted/steps"] for line in run.metrics()[1:]] == [1, 2, 3, 4, 5]


@pytest.mark.processes
def test_kills_and_failures_resume_bit_for_bit_and_on_another_world_size(trial, caller):
    unbroken, run = everything(trial, caller).run(world=2, record=False), everything(trial, caller)
    for place, saved_step in (("reward 2", 1), ("callback 2", 2), ("evaluation 2", 2)):
        run.attempt(world=2, env={"FAIL_AT": place}, record=False).refused(f"failed at {place}")
        assert (run.out / f"checkpoints/step-{saved_step}/state").exists()
    for function, visit, rank in (("step", 1, 1), ("write_data", 1, 0), ("sample_and_score", 3, 1)):
        kill = functools.partial(kills.die_at, function, "return", visit, rank)
        assert "<killed at" in run.attempt(world=2, setup=[kill], record=False).output
    kills.assert_same_run(run.run(world=2, record=False), unbroken, [""])

    for world, steps in ((3, 6), (1, 7)):
        output = run.run(f"train.steps={steps}", world=world, record=False).output
        assert "different states of task.tasks.novel.rewards.accuracy. All ranks now get rank 0's" in output
        unbroken.run(f"train.steps={steps}", world=2, record=False)
        for name in ("counted/steps", "eval/counted", "tasks/own/curriculum/unseen", "tasks/box/curriculum/unseen"):
            assert run.metrics()[-1][name] == unbroken.metrics()[-1][name]


@pytest.mark.processes
def test_on_another_world_size_state_that_all_ranks_share_gives_the_same_steps(trial, caller):
    tasks = {"short": SHORT, "box": BOX}
    unbroken, run = (mix_trial(trial, tasks, EVERYTHING, NO_EXPORT, model=caller()) for _ in range(2))
    unbroken.run(world=2, record=False)
    run.run("train.steps=2", world=2, record=False).run(world=1, record=False)
    assert "rank 0's" not in run.output
    for ours, theirs in zip(run.metrics(), unbroken.metrics(), strict=True):
        names = [name for name in theirs if "curriculum" in name or name in ("baseline", "grad_norm")]
        assert {name: ours[name] for name in names} == pytest.approx({name: theirs[name] for name in names}, rel=1e-3)


@pytest.mark.processes
def test_an_isolated_reward_keeps_its_state_over_a_resume_and_a_crash(trial):
    def with_reward(**settings):
        rewards = {"accuracy": {"function": f"{FILE}:Novelty"} | settings}
        return trial({"task": {"rewards": rewards}, "train": {"steps": 4}, "checkpoint": {"every": 1}})

    unbroken, run = with_reward().run(record=False), with_reward(isolated=True)
    run.attempt(env={"CRASH_AT": "3"}, record=False).refused("died")
    kills.assert_same_run(run.run(env={"CRASH_AT": "never"}, record=False), unbroken, [""])

    goes_on = with_reward(isolated=True, on_error="ungraded").run(env={"CRASH_AT": "3"}, record=False)
    assert goes_on.metrics()[2]["reward/ungraded"] == 1
    # The new process has the state after step 2, so step 4 gets the third batch of random numbers.
    samples = [sample for step in (1, 2, 4) for sample in goes_on.samples(step)]
    assert [sample["reward"] for sample in samples[32:]] == pytest.approx(novelty(samples, calls=3))


def test_each_phase_starts_a_shared_reward_object_afresh(trial):
    layer = {"task": {"rewards": {"accuracy": f"{FILE}:SHARED_METHOD"}}, "checkpoint": {"every": 1}}
    layer["phases"] = [{"name": "a", "train": {"steps": 2}}, {"name": "b"}]
    run = trial(layer).run(record=False)
    samples = run.samples(1, "b")
    assert [sample["reward"] for sample in samples] == pytest.approx(novelty(samples, calls=1))


def test_an_object_that_changes_and_has_no_state_dict_gets_one_warning(trial):
    layer = {"task": {"name": f"{FILE}:Forgetful"}, "train": {"steps": 2}, "checkpoint": {"every": 1}}
    layer["train"]["curriculum"] = f"{FILE}:LowestRewardFirst"
    layer["objective"] = {"name": "unchanged.py:Unchanged"}
    run = trial(NO_EXPORT, layer)
    (run.folder / "unchanged.py").write_text(
        "from oneloop import Grpo\nclass Unchanged(Grpo):\n def token_losses(self, t): return super().token_losses(t)"
    )
    warnings = re.findall(r"warning: (\S+) has changed during training \((.*?)\)", run.run(world=2).output)
    assert warnings == [("task", "rng"), ("train.curriculum", "rewards")]


def test_a_checkpoint_without_an_objects_state_resumes_and_says_so(trial):
    run = trial(NO_EXPORT, {"checkpoint": {"every": 1}}).run(record=False)
    assert not (run.out / "checkpoints/step-1/state").exists()
    output = run.run("train.steps=2", f"callbacks=[{FILE}:Counting]", record=False).output
    assert "holds no state of callbacks.Counting" in output and run.metrics()[-1]["counted/steps"] == 1
    assert "holds the state of callbacks.Counting, which is gone" in run.run("train.steps=3", record=False).output


@pytest.mark.processes
@pytest.mark.parametrize(
    ("methods", "words"),
    [
        ("def state_dict(self): return {}", "needs both"),
        ("state_dict = lambda self: {'f': lambda: 0}; load_state_dict = print", "cannot be saved"),
        ("state_dict = lambda self: None; load_state_dict = print", "returned None"),
        ("state_dict = lambda self: 1 / 0; load_state_dict = print", "state_dict raised ZeroDivisionError"),
    ],
)
def test_a_state_that_cannot_be_saved_is_refused_before_training(trial, methods, words):
    run = trial({"task": {"rewards": {"accuracy": "grader.py:Grader"}}})
    (run.folder / "grader.py").write_text(f"class Grader:\n def __call__(self, prompts, **_): pass\n {methods}")
    run.attempt().refused("task.rewards.accuracy", words)
    assert not run.out.exists()


class Holder:
    table = {}  # noqa: RUF012

    def __init__(self, value):
        self.value = value


@pytest.mark.parametrize(
    ("value", "change"),
    [
        (0, lambda holder: setattr(holder, "value", 1)),
        ({"a": [1]}, lambda holder: holder.value["a"].append(2)),
        (collections.defaultdict(lambda: 0.5), lambda holder: holder.value["a"]),
        (collections.deque([1], maxlen=1), lambda holder: holder.value.append(2)),
        (np.zeros(100_000), lambda holder: holder.value.put(777, 1)),
        (np.random.default_rng(0), lambda holder: holder.value.random()),
        (random.Random(0), lambda holder: holder.value.random()),
        (torch.Generator(), lambda holder: torch.rand(1, generator=holder.value)),
        (stateful.Counting(), lambda holder: holder.value.on_evaluate(0, {})),
        (torch.zeros(3), lambda holder: holder.value.add_(1)),
        (torch.nn.Linear(2, 2), lambda holder: holder.value.bias.data.add_(1)),
        (stateful.Tally(), lambda holder: setattr(holder.value, "calls", 1)),
        ([threading.Lock(), Holder([])], lambda holder: holder.value[1].value.append(1)),
    ],
)
def test_a_change_is_noticed_and_no_change_is_not(value, change):
    keeper = ObjectKeeper("holder", Holder(value))
    keeper.watch()
    assert keeper.changed_attributes() == []
    change(keeper.owner)
    assert keeper.changed_attributes() == ["value"]


def test_a_change_in_a_class_attribute_or_a_closure_is_noticed():
    calls = []
    keepers = [ObjectKeeper("holder", Holder(0)), ObjectKeeper("function", lambda: calls.append(1))]
    for keeper in keepers:
        keeper.watch()
    Holder.table["a"] = keepers[1].owner()
    assert [keeper.changed_attributes() for keeper in keepers] == [["table"], ["calls"]]


def test_a_change_in_a_slot_or_a_partial_is_noticed():
    class Slotted:
        __slots__ = ("count",)

    keepers = [ObjectKeeper("slotted", Slotted()), ObjectKeeper("partial", functools.partial(list.append, []))]
    for keeper in keepers:
        keeper.watch()
    assert [keeper.changed_attributes() for keeper in keepers] == [[], []]
    keepers[0].owner.count = 1
    keepers[1].owner(1)
    assert [keeper.changed_attributes() for keeper in keepers] == [["count"], ["args"]]


def test_a_torch_module_is_saved_by_its_inherited_methods_unless_it_is_large():
    small, other = ObjectKeeper("small", torch.nn.Linear(2, 2)), ObjectKeeper("other", torch.nn.Linear(2, 2))
    other.load(small.save())
    assert small.has_state and other.owner.weight.equal(small.owner.weight)
    judge = torch.nn.Linear(4200, 4200, device="meta")
    wrapper = type("Wrapper", (), {"__getattr__": lambda _, name: getattr(judge, name)})()
    assert not ObjectKeeper("judge", judge).has_state and not ObjectKeeper("wrapper", wrapper).has_state
    with pytest.raises(UserError, match="wide: loading its state raised RuntimeError"):
        ObjectKeeper("wide", torch.nn.Linear(3, 2)).load(small.save())

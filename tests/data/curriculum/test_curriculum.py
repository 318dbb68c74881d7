"""The built-in curriculum on scripted pass rates, and curricula in the real trainer."""

import random
from collections import Counter
from statistics import fmean

import pytest

from oneloop import Example, Sample, Score
from oneloop.data.curriculum.pass_rate import PassRateCurriculum
from oneloop.settings.schema import CurriculumConfig
from tests.support import stateful
from tests.support.mixes import LONG, SHORT, mix_trial, of_task
from tests.support.runs import NO_EXPORT, ROWS, reward, write_jsonl


def build(size, seed=0, **settings):
    examples = [Example(str(index)) for index in range(size)]
    return PassRateCurriculum(examples, seed, CurriculumConfig(**settings), "reward")


def group(passes, size=8):
    return [Sample(Example(""), "", score=Score(float(number < passes))) for number in range(size)]


def play(curriculum, passes_of, steps, count):
    """Returns the indices that each step drew."""
    drawn = []
    for step in steps:
        drawn.append(curriculum.choose(count, step))
        for index in drawn[-1]:
            curriculum.observe(index, group(passes_of(index)))
    return drawn


@pytest.mark.parametrize(("unseen_share", "revisit_share"), [(0.25, 0.1), (0.5, 0.0), (0.0, 0.4)])
def test_draws_follow_the_shares_and_the_counts_are_those_of_the_draws(unseen_share, revisit_share):
    curriculum = build(5000, unseen_share=unseen_share, revisit_share=revisit_share)
    passes_of = lambda index: (0, 8, 4, 0)[index % 4]  # noqa: E731
    seen = {index for step in play(curriculum, passes_of, range(40), 40) for index in step}
    curriculum.metrics()
    kinds = Counter()
    for step in play(curriculum, passes_of, range(40, 140), 10):
        assert len(set(step)) == 10
        kinds.update("unseen" if i not in seen else "in_range" if i % 4 == 2 else "set_aside" for i in step)
        seen.update(step)
    assert (kinds["unseen"], kinds["set_aside"]) == pytest.approx((1000 * unseen_share, 1000 * revisit_share), abs=5)
    by_passes = Counter(map(passes_of, seen))
    counts = {"too_hard": by_passes[0], "too_easy": by_passes[8], "in_range": by_passes[4], "ungraded": 0}
    drawn = {f"drawn/{kind}": kinds[kind] for kind in ("unseen", "in_range", "set_aside")}
    assert curriculum.metrics() == counts | {"unseen": 5000 - len(seen)} | drawn


def test_a_prompt_that_was_set_aside_comes_back_and_one_that_is_learned_leaves():
    curriculum = build(40)
    play(curriculum, lambda index: 4 if index < 20 else 0, range(50), 4)
    play(curriculum, lambda index: 8 if index < 20 else 4, range(50, 150), 4)
    late = [
        index for step in play(curriculum, lambda index: 8 if index < 20 else 4, range(150, 200), 4) for index in step
    ]
    assert fmean(index >= 20 for index in late) == pytest.approx(0.9, abs=0.02) and set(range(20, 40)) <= set(late)


@pytest.mark.parametrize(
    ("settings", "kind"),
    [
        ({"memory": 0.0}, "too_easy"),
        ({"memory": 0.25}, "in_range"),  # 0.75 * 1 + 0.25 * 0.5
        ({"pass_rate": [0.1, 0.85]}, "too_easy"),
        ({"pass_threshold": 1.5}, "too_hard"),
    ],
)
def test_the_keys_that_say_what_is_in_range(settings, kind):
    curriculum = build(1, **settings)
    play(curriculum, lambda _: 4, [1], 1), play(curriculum, lambda _: 8, [2], 1)
    assert curriculum.metrics()[kind] == 1


def test_ungraded_samples_do_not_count():
    curriculum, ungraded = build(2), [Sample(Example(""), "", score=Score(0.0, graded=False))] * 7
    first, second = curriculum.choose(2, step=1)
    curriculum.observe(first, ungraded)
    curriculum.observe(second, group(1, size=1) + ungraded)
    assert [curriculum.metrics()[kind] for kind in ("ungraded", "too_easy")] == [1, 1]


@pytest.mark.parametrize("seed", range(10))
def test_a_step_repeats_no_prompt_before_it_has_all_and_a_saved_state_goes_on_alike(seed):
    rng = random.Random(seed)
    size, passes = rng.randint(1, 30), [rng.randint(0, 8) for _ in range(30)]
    curriculum = build(size, seed)
    for step in range(15):
        resumed = build(size, seed)
        resumed.load_state_dict(curriculum.state_dict())
        drawn = []
        for count in [rng.randint(1, 12) for _ in range(rng.randint(1, 3))]:  # as with dynamic sampling
            (ours,), (theirs,) = (play(each, passes.__getitem__, [step], count) for each in (curriculum, resumed))
            assert ours == theirs and len(ours) == count
            drawn += ours
        assert len(set(drawn)) == min(size, len(drawn))


def test_the_trainer_draws_the_one_prompt_that_is_sometimes_right(trial):
    rows = [ROWS[0] | {"number": 0}] + [ROWS[1] | {"prompt": f"Other {n}", "number": 2} for n in range(7)]
    curriculum = {"reward": "second", "revisit_share": 0, "pass_rate": [0.01, 0.99], "memory": 0.9}
    layer = {"train": {"steps": 10, "prompts_per_step": 1, "lr": 0, "curriculum": curriculum}}
    layer["task"] = {"rewards": {"accuracy": None, "second": reward("by_prompt")["task"]["rewards"]["accuracy"]}}
    run = trial(NO_EXPORT, layer, {"rollout": {"group_size": 8, "max_new_tokens": 3}})
    write_jsonl(run.data, rows)
    run.run("train.steps=30", record=False)
    numbers = [run.samples(step)[0]["info"]["number"] for step in range(1, 31)]
    assert numbers.count(2) == 7 and "curriculum by pass rate (0.01 to 0.99)" in run.output
    assert [run.metrics()[-1][f"curriculum/{kind}"] for kind in ("in_range", "too_hard", "unseen")] == [1, 7, 0]


def test_it_sees_the_groups_that_dynamic_sampling_drops_and_warns_if_nothing_passes(trial):
    layer = {"train": {"prompts_per_step": 1, "curriculum": {}}, "rollout": {"resample_rounds": 3}}
    run = trial(NO_EXPORT, reward("constant"), layer).run(record=False)
    assert run.metrics()[0]["curriculum/too_hard"] == 4 and "every prompt so far is too hard" in run.output


def test_a_users_curriculum_chooses_within_each_task_of_a_mix(trial):
    curriculum = {"name": f"{stateful.__file__}:LowestRewardFirst", "args": {"start": -1}}
    layer = {"train": {"steps": 6, "prompts_per_step": 3, "curriculum": curriculum}}
    run = mix_trial(trial, {"short": SHORT, "long": LONG}, NO_EXPORT, layer).run(world=2, record=False)
    rewards = dict.fromkeys(range(4), -1)
    for step in range(1, 7):
        samples = of_task(run.samples(step), "short")
        assert {sample["info"]["number"] for sample in samples} == {min(rewards, key=rewards.get)}
        rewards[samples[0]["info"]["number"]] = fmean(sample["reward"] for sample in samples)
        assert run.metrics()[step - 1]["tasks/short/curriculum/lowest"] == pytest.approx(min(rewards.values()))
        assert len(of_task(run.samples(step), "long")) == 8


def test_other_training_examples_start_it_afresh(trial):
    layer = {"train": {"prompts_per_step": 2, "curriculum": {}}, "checkpoint": {"every": 1}}
    run = trial(NO_EXPORT, layer).run(record=False)
    write_jsonl(run.data, [*ROWS[:3], ROWS[3] | {"completion": "Corrected"}])
    output = run.run("train.steps=2", "checkpoint.allow_changed_data=true", record=False).output
    assert "so train.curriculum starts afresh" in output and run.metrics()[-1]["curriculum/unseen"] == 2


@pytest.mark.processes
@pytest.mark.parametrize(
    ("override", "chosen", "words"),
    [
        ("train.curriculum.pass_rate=[0.9, 0.1]", "", ["train.curriculum: pass_rate is [lowest, highest]"]),
        ("train.curriculum.reward=acuracy", "", ["train.curriculum.reward", "Did you mean 'accuracy'"]),
        ("train.curriculum={unseen_share: 0.95}", "", ["more than 1"]),
        ("train.curriculum={args: {a: 1}}", "", ["`args` are for your own class"]),
        ("train.curriculum={name: own.py:Own, memory: 0}", "", ["`memory` is for the built-in"]),
        ("train.curriculum=own.py:os", "", ["must subclass oneloop.Curriculum"]),
        ("objective.name=sft", "", ["train.curriculum: a pass rate needs scored samples"]),
        ("train.curriculum=own.py:Own", "[0]", ["Own.choose must return 4 indices from 0 to 3"]),
        ("train.curriculum=own.py:Own", "[-1] * count", ["Own.choose must return 4 indices"]),
        ("train.curriculum=own.py:Own", "self.examples", ["Own.choose raised TypeError"]),
        ("train.curriculum=own.py:Own", "[int(os.environ['RANK'])] * count", ["gives the ranks different examples"]),
    ],
)
def test_mistakes(trial, override, chosen, words):
    run = trial({"train": {"curriculum": {}}})
    code = f"import os, oneloop\nclass Own(oneloop.Curriculum):\n def choose(self, count, step): return {chosen}"
    (run.folder / "own.py").write_text(code)
    run.attempt(override, world=2 if "RANK" in chosen else 1).refused(*words)

"""The tasks and recipes of the experiments on pretrained models."""

import random
import re
import subprocess
import sys

import pytest

from examples import moves
from examples.missing_digits import MissingDigits
from tests.support.ranks import ROOT
from tests.support.runs import read_jsonl


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("moves")
    subprocess.run([sys.executable, ROOT / "examples/moves.py"], cwd=folder, check=True)
    return folder / "runs/data/moves"


def test_a_reference_is_the_last_place_and_held_out_things_are_new(data):
    things = {}
    for split in ("train", "validation", "test"):
        for row in read_jsonl(data / f"{split}.jsonl"):
            story, asked = row["prompt"][0]["content"].removesuffix(" now?").split(" Where is the ")
            assert (
                row["completion"] == f"The {asked} is in the {re.findall(f'{asked} is put in the ([a-z]+)', story)[1]}."
            )
            things.setdefault(split, set()).update(re.findall(r"The (\w+)", story))
    assert not things["train"] & (things["validation"] | things["test"])


def test_only_the_right_place_alone_is_rewarded():
    replies = {"Hall": 1, "It is in the hall, the hall.": 1, "hall or shed": 0, "The shed.": 0, "I shall see": 0, "": 0}
    rewards = moves.right_place([[{"content": text}] for text in replies], ["The key is in the hall."] * len(replies))
    assert rewards == list(replies.values())


def test_missing_digits_are_the_target_and_sizes_follow_their_weights():
    task = MissingDigits(MissingDigits.Config(name="digits", size_weights=[27, 1, 1, 1]), seed=1)
    train, held_out = task.examples("train"), task.examples("eval")
    for example in random.Random(0).sample(train, 100) + held_out:
        shown = example.prompt.split()[-1]
        assert len(shown) == 10 and example.completion == "".join(d for d in "123456789" if d not in shown)
    assert sum(len(example.completion) == 1 for example in train) / len(train) == pytest.approx(0.9, abs=0.02)
    assert sorted(len(example.completion) for example in held_out) == sorted([1, 2, 3, 4] * 40)
    assert not {example.prompt for example in train} & {example.prompt for example in held_out}


@pytest.mark.parametrize(
    ("answer", "reward", "digits", "recall"),
    [("73", 5.75, 2, 1), ("357", 1.75, 3, 1), ("35", -0.5, 2, 0.5), ("33", -4, 0, 0), ("3, 7", -4, 0, 0)],
)
def test_an_answer_for_the_digits_3_and_7(answer, reward, digits, recall):
    score = MissingDigits(MissingDigits.Config(name="digits"), seed=0).judge(answer, {"3", "7"})
    assert (score.reward, score.metrics["digits_size_2"], score.metrics["recall_size_2"]) == (reward, digits, recall)
    assert score.metrics["exact_match"] == (answer == "73") and score.metrics["parse_rate"] == (digits > 0)


@pytest.mark.parametrize(
    ("name", "term"),
    [("teacher", "policy"), ("routed", "cross_entropy"), ("self_distill", "distill"), ("distill", "distill")],
)
def test_the_recipes_train_their_term_with_a_small_model(trial, tiny, data, name, term):
    run = trial()
    run.config = ROOT / f"configs/learning/{name}.yaml"
    task = [f"task.train_file={data}/train.jsonl[:2]", "task.eval_file=null"]
    task += [f"task.rewards.accuracy={ROOT}/examples/moves.py:right_place"]
    sizes = ["train={steps: 1, prompts_per_step: 1}", "checkpoint.every=0"]
    teacher = [f"objective.teacher.path={tiny(seed=1)}"] * (name == "distill")
    run.run(f"output_dir={run.out}", f"model.path={run.model}", *task, *sizes, *teacher)
    assert f"loss/{term}" in run.metrics()[-1]

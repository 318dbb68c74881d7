"""A list of files within one task, and evaluation sets with columns of their own."""

import shutil

import pytest

from oneloop.data.prompts import PromptsTask
from oneloop.runtime import ranks
from oneloop.settings.validate import validate_section
from tests.support.mixes import OTHER_ROWS
from tests.support.runs import NO_EXPORT, REWARDS, read_jsonl, write_jsonl

RENAMED = {"prompt": "question", "completion": "answer"}


def warnings_for(capsys, files, reward):
    ranks.PRINTED_ONCE.clear()
    PromptsTask(validate_section("task", {"name": "prompts", "train_file": files, "rewards": {"r": reward}}), seed=0)
    return [line for line in capsys.readouterr().out.splitlines() if "task.name: mix" in line]


def test_a_maths_reward_on_humaneval_gets_a_warning_and_on_gsm8k_none(public_data, capsys):
    maths = {"file": str(public_data / "gsm8k/train.jsonl"), "columns": RENAMED}
    code = {"file": str(public_data / "humaneval/HumanEval.jsonl.gz"), "columns": {"completion": "canonical_solution"}}
    (warning,) = warnings_for(capsys, [maths, code], "final_number")
    assert "task.rewards.r grades the rows of" in warning and "HumanEval" in warning and "104 of the 164" in warning
    assert warnings_for(capsys, [maths, maths | {"file": str(public_data / "gsm8k/test.jsonl")}], "final_number") == []


@pytest.mark.parametrize(
    ("reward", "words"),
    [
        ("exact_match", "has no reference answers"),
        (f"{REWARDS}:by_prompt", "has no column `number`"),
        (f"{REWARDS}:noise", None),
    ],
)
def test_a_file_that_lacks_what_a_reward_reads(tmp_path, capsys, reward, words):
    whole = {"file": str(write_jsonl(tmp_path / "whole.jsonl", OTHER_ROWS)), "columns": RENAMED}
    bare = str(write_jsonl(tmp_path / "bare.jsonl", [{"prompt": "Hi"}]))
    warnings = warnings_for(capsys, [whole, bare], reward)
    assert len(warnings) == (words is not None) and all(words in line and "bare.jsonl" in line for line in warnings)


@pytest.mark.parametrize("is_named", [False, True])
def test_an_evaluation_set_has_its_own_columns_and_a_resume_knows_its_content(trial, is_named):
    source = {"file": "other.jsonl", "columns": RENAMED}
    eval_file = {"theirs": source, "ours": "train.jsonl"} if is_named else source
    run = trial(NO_EXPORT, {"task": {"eval_file": eval_file}, "checkpoint": {"every": 1}})
    write_jsonl(run.folder / "other.jsonl", OTHER_ROWS)
    run.run(record=False)
    assert "What is 0 doubled?" in read_jsonl(run.out / "eval_rollouts/step-0.jsonl")[0]["prompt"]
    assert ("eval/theirs/reward" if is_named else "eval/reward") in run.metrics()[0]

    key = "task.eval_file.theirs" if is_named else "task.eval_file"
    shutil.copy(run.folder / "other.jsonl", run.folder / "copy.jsonl")
    assert "Resuming" in run.run("train.steps=2", f"{key}.file=copy.jsonl", record=False).output
    run.attempt("train.steps=3", f"{key}.file=copy.jsonl", f"{key}.columns.completion=number").refused("other data")
    run.attempt(f"{key}.file=none.jsonl").refused(f"{key}.file: 'none.jsonl' is not")

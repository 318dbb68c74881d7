"""Absurd numbers and huge texts are refused by name, before any weights load."""

import re

import pytest

from oneloop import UserError
from oneloop.plan.prepare import prepare_run
from oneloop.settings.load import load_run
from tests.support import plain
from tests.support.runs import ROWS, read_jsonl, write_jsonl

COUNTS = "model.lora.rank rollout.group_size rollout.resample_rounds train.prompts_per_step train.passes eval.samples"
FACTORS = "train.lr train.epochs train.weight_decay objective.clip_high objective.kl_beta task.rewards.accuracy.weight"
HELD_OUT = {"task": {"eval_file": "train.jsonl"}}


@pytest.mark.parametrize(
    "override",
    [
        *(f"{key}={10**power}" for key in COUNTS.split() for power in (9, 30)),
        *(f"{key}=1e308" for key in FACTORS.split()),
        f"rollout.batch_size={10**30}",
        "rollout.temperature=1e-320",
        f"seed={10**400}",
    ],
    ids=lambda override: override[:40],
)
def test_an_absurd_number_is_refused_by_its_key(trial, override):
    with pytest.raises(UserError, match=re.escape(override.partition("=")[0])):
        prepare_run(load_run(trial(HELD_OUT).config, [override]))


def test_a_huge_number_that_stands_for_no_limit_is_taken(trial):
    keys = "train.max_grad_norm rollout.max_logprob_gap task.timeout_seconds task.rewards.accuracy.timeout_seconds"
    counts = "checkpoint.every eval.every eval.top_k train.micro_batch_tokens"
    usual = trial(HELD_OUT).run()
    reward = {"accuracy": {"function": usual.settings["task"]["rewards"]["accuracy"]}}
    overrides = [*(f"{key}=1e308" for key in keys.split()), *(f"{key}={10**30}" for key in counts.split())]
    run = trial(HELD_OUT, {"task": {"rewards": reward}}).run(*overrides, "eval.temperature=1e-320")
    assert plain.distance(run.weights(), usual.weights()) < 1e-5
    assert read_jsonl(run.out / "eval_rollouts/step-0.jsonl") == read_jsonl(usual.out / "eval_rollouts/step-0.jsonl")


@pytest.mark.parametrize(("key", "words"), [("num_hidden_layers", "1000 layers"), ("intermediate_size", "GiB")])
def test_a_random_model_of_absurd_size_is_not_built(trial, tmp_path, key, words):
    (file := tmp_path / "model.yaml").write_text(f"model_type: qwen3\nsettings: {{{key}: 1000000000}}")
    with pytest.raises(UserError, match=f"model.path.*{words}"):
        prepare_run(load_run(trial(model=file).config))


@pytest.mark.parametrize("column", ["prompt", "completion"])
def test_a_huge_text_is_refused_or_dropped_without_being_tokenized(trial, column):
    run = trial({"objective": {"name": "sft"}})
    write_jsonl(run.data, [*ROWS, ROWS[0] | {column: "é" * 1_100_000}])
    run.attempt().refused("train.jsonl, line 5", "2,097,152", "task.overlong_prompts=drop")
    assert len(run.run("task.overlong_prompts=drop").samples()) == 4

"""How far the policy has moved, and the warning when it has not."""

import pytest
import torch
from safetensors.torch import load_file

from tests.support import plain
from tests.support.runs import NO_EXPORT, reward

WARNING = "neither the policy nor the"
FLAT = {
    "model": {"lora": {"rank": 4}},
    "train": {"steps": 20, "prompts_per_step": 1, "lr": 1e-8},
    "rollout": {"max_new_tokens": 2},
    "log": {"rollouts_every": 0},
}
WITHOUT_EFFECT = {"model": {"lora": {"alpha": 1e-3}}, "train": {"lr": 1e-3}}


@pytest.mark.parametrize("world", [1, 2])
def test_both_measures_are_those_of_a_plain_computation_also_after_a_resume(trial, world):
    run = trial({"task": {"eval_file": "train.jsonl[:1]"}, "train": {"steps": 3}, "eval": {"every": 2}})
    assert "Paused at step 1" in run.run("--pause-at=1", world=world).output and not (run.out / "final").exists()
    run.run(world=3 - world)
    assert [line["step"] for line in run.metrics() if "moved/weights" in line] == [2, 3]

    start, end = plain.load(run.model), plain.load(run.out / "final")
    fixed = run.samples()[::5]
    changes = torch.cat([plain.logprobs(end, sample) - plain.logprobs(start, sample) for sample in fixed])
    assert run.metrics()[-1]["moved/logprob"] == pytest.approx(changes.abs().mean().item(), rel=1e-3)
    then, now = load_file(run.model / "model.safetensors"), run.weights()
    change = torch.cat([(now[name] - then[name]).flatten() for name in then]).norm()
    size = torch.cat([tensor.flatten() for tensor in then.values()]).norm()
    assert run.metrics()[-1]["moved/weights"] == pytest.approx((change / size).item(), rel=0.03)


def test_without_its_record_of_the_start_a_run_says_from_where_it_counts(trial):
    run = trial(NO_EXPORT, {"train": {"steps": 2}}).run("--pause-at=1")
    (run.out / ".movement_start.pt").write_bytes(b"PK\x03\x04 cut short")
    assert "moved/logprob count from step 1" in run.run("train.lr=0").output
    assert run.metrics()[-1]["moved/weights"] == 0


def test_lora_at_a_rate_of_1e_8_gets_one_warning_that_names_the_rate(trial):
    output = trial(NO_EXPORT, FLAT).run("train.steps=22", record=False).output
    assert output.count(WARNING) == 1 and f"step 20: {WARNING} reward has moved" in output
    assert "Raise train.lr, which is 1e-08. LoRA needs" in output


@pytest.mark.parametrize(
    "layer",
    [
        {"train": {"lr": 1e-2}},
        {"train": {"warmup_steps": 11}},
        reward("constant"),
        reward("noisy_and_rising"),
        WITHOUT_EFFECT,
    ],
    ids=["the policy moves", "it has only warmed up", "there is no gradient", "the reward moves", "the weights move"],
)
def test_there_is_no_warning_where_the_rate_is_not_at_fault(trial, layer):
    run = trial(NO_EXPORT, FLAT, layer).run(record=False)
    assert WARNING not in run.output and "moved/logprob" in run.metrics()[-1]


def test_a_prompt_with_a_secret_is_not_saved_and_the_policy_is_still_measured(trial, monkeypatch):
    monkeypatch.setenv("MY_API_KEY", "sk-0123456789abcdef")
    run = trial(NO_EXPORT, {"task": {"system_prompt": "Use ${env:MY_API_KEY}."}}).run(setup=[])
    saved = torch.load(run.out / ".movement_start.pt")["samples"]
    assert [len(prompt_ids) for prompt_ids, _ in saved] == [1] * 4 and run.metrics()[0]["moved/logprob"] > 0

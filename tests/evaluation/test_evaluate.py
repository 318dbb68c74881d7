import itertools
import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from oneloop import evaluate
from oneloop.evaluation import results
from tests.support import plain
from tests.support.pool import in_pool
from tests.support.ranks import Ranks
from tests.support.runs import read_jsonl

TRAINED = {"task": {"eval_file": "train.jsonl"}, "train": {"steps": 2}}


def score(run, path, *arguments, world=1):
    output = run.folder / "scores"
    command = [str(run.config), f"model.path={path}", "--output", str(output), *arguments]
    in_pool(evaluate.main, command, world).succeeded()
    return json.loads((output / "results.json").read_text()), read_jsonl(output / "samples.jsonl")


@pytest.mark.parametrize(
    ("name", "lora", "trained_on", "scored_on"),
    [("llama", False, 2, 1), ("llama", True, 1, 3), ("moe", False, 2, 1), ("gpt2", True, 2, 1), ("moe", True, 1, 1)],
)
def test_exports_load_in_plain_libraries_and_score_as_in_training(trial, tiny, name, lora, trained_on, scored_on):
    start, every = ("final", 0) if name == "llama" else ("checkpoints/step-2", 2)
    layer = {"model": {"lora": {"rank": 4} if lora else None}, "checkpoint": {"every": every}}
    run = trial(TRAINED, layer, model=tiny(name)).run(world=trained_on, record=False)
    merged = run.folder / "merged"
    results, samples = score(run, run.out / start, "--merge", str(merged), world=scored_on)
    assert results["metrics"]["greedy"]["eval/reward"] == run.metrics()[-1]["eval/reward"]
    exported = plain.load(tiny(name), run.out / "final") if lora else plain.load(run.out / "final")
    for model in (exported, plain.load(merged)):
        for sample in samples:
            assert plain.logprobs(model, sample).tolist() == pytest.approx(sample["logprobs"], abs=1e-4)
    assert plain.logprobs(plain.load(tiny(name)), samples[0]).tolist() != pytest.approx(
        samples[0]["logprobs"], abs=1e-2
    )
    assert AutoModelForCausalLM.from_pretrained(merged).generation_config.eos_token_id[-1] == 219


def test_avg_and_pass_at_k(trial):
    run = trial(TRAINED)
    results, samples = score(
        run, run.model, "eval.samples=3", "eval.pass_threshold=0.75", "eval.max_examples=3", world=2
    )
    rewards = torch.tensor([sample["reward"] for sample in samples if sample["decoding"] == "avg@3"]).view(3, 3)
    assert rewards.unique().numel() > 6
    means = {name: estimate["mean"] for name, estimate in results["estimates"].items()}
    assert means["avg@3/reward"] == pytest.approx(rewards.mean().item())
    assert means["avg@3/accuracy"] == pytest.approx((rewards >= 0.75).float().mean().item())
    assert means["pass@3"] == pytest.approx((rewards >= 0.75).any(1).float().mean().item())
    assert means["pass@3"] > means["pass@2"] > means["pass@1"] == pytest.approx(means["avg@3/accuracy"])
    each_two = [(rewards[:, list(two)] >= 0.75).any(1).float().mean() for two in itertools.combinations(range(3), 2)]
    assert means["pass@2"] == pytest.approx(sum(each_two).item() / 3)


def test_the_values_of_k_may_be_chosen(trial):
    run = trial(TRAINED)
    results, _ = score(run, run.model, "eval.samples=6", "eval.pass_at=[5, 3]", "eval.max_examples=1")
    assert [name for name in results["estimates"] if name.startswith("pass")] == ["pass@3", "pass@5"]
    outcome = Ranks(evaluate.main, [str(run.config), "eval.samples=4", "eval.pass_at=[5]"]).wait()
    assert "engine torch" not in outcome.refused("eval.pass_at: it needs eval.samples=5").output


def test_a_bad_output_folder_is_refused_before_weights_load(trial):
    run = trial(TRAINED)
    outcome = Ranks(evaluate.main, [str(run.config), "--output", str(run.config)]).wait().refused("--output")
    assert "engine torch" not in outcome.output


def test_the_interval_is_near_the_normal_one():
    estimate = results.interval([1.0] * 300 + [0.0] * 700)
    half = 1.96 * (0.3 * 0.7 / 1000) ** 0.5
    assert estimate == pytest.approx({"mean": 0.3, "low": 0.3 - half, "high": 0.3 + half}, abs=0.003)


def test_the_interval_of_a_mean_over_sets_weighs_each_set_alike():
    estimate = results.interval([1.0] * 300 + [0.0] * 700, [1.0] * 50 + [0.0] * 50)
    half = 1.96 * (0.3 * 0.7 / 1000 + 0.5 * 0.5 / 100) ** 0.5 / 2
    assert estimate == pytest.approx({"mean": 0.4, "low": 0.4 - half, "high": 0.4 + half}, abs=0.005)

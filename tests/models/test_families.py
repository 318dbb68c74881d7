"""Each of today's families, as published, through the real trainer and back out."""

import functools
import json

import pytest
import torch
from safetensors.torch import load_file

from tests.support import plain
from tests.support.adapters import as_checkpointed
from tests.support.families import FAMILIES, PROCESSOR, write_family
from tests.support.family_table import documented
from tests.support.runs import NO_EXPORT, ROWS, write_jsonl

pytestmark = pytest.mark.families
FIVE = [*ROWS, {"prompt": "Which of the planets is the largest?", "completion": "Jupiter", "number": 4}]
FIVE = [row | {"prompt": f"{row['prompt']} Think it over, and then answer in a word."} for row in FIVE]
SHORT = {"train": {"prompts_per_step": 5, "steps": 2}, "rollout": {"max_new_tokens": 8}, "checkpoint": {"every": 1}}


@pytest.mark.parametrize("lora", [None, {"rank": 4}], ids=["full", "lora"])
@pytest.mark.parametrize("world", [1, 2])
@pytest.mark.parametrize("name", FAMILIES)
def test_the_gradient_the_sharing_and_the_export(trial, published, name, world, lora):
    """The second step's gradient, since a new adapter's A has none in the first."""
    sharding = {"train": {"sharding": "full" if world == 2 else "auto"}}
    run = trial(SHORT, sharding, {"model": {"lora": lora}}, model=published(name))
    write_jsonl(run.data, FIVE)
    run.run("checkpoint.keep=2", world=world)
    assert "attention sdpa, shared prompts" in run.output and "otherwise" not in run.output, run.output

    model, samples = as_checkpointed(run, 1), run.samples(2)
    assert plain.distance(run.gradient(2), plain.gradient(model, plain.grpo_loss(model, samples))) < 1e-4
    unshared = sum(len(sample["prompt_ids"]) + len(sample["completion_ids"]) for sample in samples)
    assert len(samples) == 20 and run.metrics()[1]["tokens/forwarded"] < unshared / 2
    assert all(line["rollout/logprob_gap"] < 1e-4 for line in run.metrics())

    final, trained = run.out / "final", as_checkpointed(run, 2)
    exported = plain.load(run.model, final) if lora else plain.load(final)
    with torch.no_grad():
        ours, theirs, before = (plain.logprobs(own, samples[0]) for own in (trained, exported, plain.load(run.model)))
    torch.testing.assert_close(theirs, ours, atol=1e-4, rtol=0)
    assert (ours - before).abs().max() > 0.01

    source, written = load_file(run.model / "model.safetensors"), run.weights()
    in_tower = [key for key in (written if lora else source) if "vis" in key or "multi_modal" in key]
    assert bool(in_tower) == bool(FAMILIES[name].wrapper and not lora)
    if lora:
        kinds = {key.partition(".lora_")[0].rpartition(".")[2] for key in written}
        documented(name, lora=f"{len(kinds)} kinds of layer")
    else:
        (exported_class,) = json.loads((final / "config.json").read_text())["architectures"]
        assert exported_class == FAMILIES[name].model_class
        documented(name, shares="Yes, with recurrence" if "recurrence" in run.output else "Yes")
        documented(name, export=f"`{exported_class}`")
        assert {key: t.shape for key, t in written.items()} == {key: t.shape for key, t in source.items()}
        assert all(written[key].equal(source[key]) for key in in_tower)
    for file in PROCESSOR if FAMILIES[name].wrapper else ():
        assert (final / file).read_bytes() == (run.model / file).read_bytes()


@pytest.mark.parametrize(
    ("name", "checkpointing"),
    [("Qwen3.5", "selective"), ("Nemotron-H", True), ("LFM2", False), ("gpt-oss", True), ("Gemma-4", True)],
)
def test_a_teachers_pass_and_recomputation(trial, published, name, checkpointing):
    objective = {"name": "self_distill", "context": "reference", "top_k": 20}
    train = {"activation_checkpointing": checkpointing, "micro_batch_tokens": 150, "sharding": "full"}
    run = trial(NO_EXPORT, {"objective": objective, "train": train}, model=published(name)).run(world=2)
    model = plain.load(run.model)
    loss = plain.distill_loss(model, functools.partial(plain.teacher_logits, model), run.samples(), top_k=20)
    assert "shared prompts" in run.output and plain.distance(run.gradient(), plain.gradient(model, loss)) < 1e-4


@pytest.mark.parametrize("name", FAMILIES)
def test_in_bf16_it_still_shares_and_rounds_no_worse_than_the_stock_model(trial, tmp_path, name):
    """Each token meets every expert. Otherwise a single choice that rounding changes would outweigh all the rest."""
    has_experts = any("experts" in key for key in FAMILIES[name].text)
    everyone = {"top_k_experts" if name == "Gemma-4-MoE" else "num_experts_per_tok": 4} if has_experts else {}
    model = write_family(tmp_path / "model", name, **everyone)
    run = trial(NO_EXPORT, {"train": {"precision": "bf16"}}, model=model).run()
    assert "attention sdpa, shared prompts" in run.output and "otherwise" not in run.output, run.output
    models = plain.load(run.model), plain.load(run.model).bfloat16()
    exact, rounded = (plain.gradient(model, plain.grpo_loss(model, run.samples())) for model in models)
    assert plain.distance(run.gradient(), exact) < 2 * plain.distance(rounded, exact)

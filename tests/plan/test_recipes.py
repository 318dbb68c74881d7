"""The recipes for Qwen3.5 and Gemma: planned at their models' published sizes, and trained at a tiny one."""

import re

import pytest
from transformers import AutoConfig

from tests.support.ranks import ROOT
from tests.support.templates import tokenizer_for

GEMMA = {"hidden_size": 5376, "intermediate_size": 21504, "num_attention_heads": 32, "num_key_value_heads": 16}
GEMMA |= {"sliding_window": 1024}
GEMMA_3 = GEMMA | {"num_hidden_layers": 62, "head_dim": 128}
GEMMA_4 = GEMMA | {"num_hidden_layers": 60, "hidden_size_per_layer_input": 0}
GEMMA_4 |= {"attention_k_eq_v": True, "num_global_key_value_heads": 4}
SIGLIP = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27, "num_attention_heads": 16}


def recipe(trial, name, model):
    run = trial(model=model)
    run.config = ROOT / f"configs/{name}.yaml"
    return run, [f"output_dir={run.out}", f"model.path={model}", "task={train_puzzles: 2, eval_puzzles: 2}"]


@pytest.mark.plan
@pytest.mark.parametrize(
    ("name", "kind", "template", "settings", "billions"),
    [
        ("qwen3_5", "qwen3_5", "qwen3_5_nothink", {}, 9),  # transformers' default is the 9B
        ("gemma", "gemma3", "gemma3", {"text_config": GEMMA_3, "vision_config": SIGLIP}, 27),
        ("gemma", "gemma4", "gemma4", {"text_config": GEMMA_4, "vision_config": SIGLIP}, 31),
    ],
)
def test_it_fits_8_gpus_of_80_gib(trial, tmp_path, name, kind, template, settings, billions):
    """The file of weights is empty, so a plan cannot have read it."""
    AutoConfig.for_model(kind, dtype="bfloat16", **settings).save_pretrained(folder := tmp_path / "model")
    tokenizer_for(template).save_pretrained(folder)
    (folder / "model.safetensors").touch()
    run, overrides = recipe(trial, name, folder)
    output = run.run(*overrides, "--dry-run", "--gpus=8", "--gpu-memory=80").output
    engine = float(re.search(r"engine's weights +([\d.]+)", output)[1])
    assert (engine - 3) * 2**30 / 2 * (4 if name == "gemma" else 1) == pytest.approx(billions * 1e9, rel=0.02)
    assert "It should fit." in output


@pytest.mark.families
@pytest.mark.parametrize(("name", "family"), [("qwen3_5", "Qwen3.5"), ("gemma", "Gemma-3"), ("gemma", "Gemma-4")])
def test_it_runs(trial, published, name, family):
    run, overrides = recipe(trial, name, published(family))
    sizes = "train={steps: 1, prompts_per_step: 1}", "rollout={max_new_tokens: 4, vllm: {tensor_parallel: 1}}"
    assert "shared prompts" in run.run(*overrides, *sizes, "eval.max_examples=2").output
    assert run.metrics()[1]["rollout/logprob_gap"] < 1e-4

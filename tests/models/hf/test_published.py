"""Models as they are published: with a vision tower, in bf16, or quantized. test_families.py has each family."""

import json
import shutil
import sys
from types import SimpleNamespace

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from oneloop import UserError
from oneloop.models.hf.model_spec import read_model_spec
from oneloop.settings.schema import ModelConfig
from tests.support import plain
from tests.support.families import PROCESSOR, WINDOW, quantized_twins, write_family
from tests.support.models import write_model
from tests.support.ranks import ROOT
from tests.support.runs import Trial

SFT = {"objective": {"name": "sft"}}
RELEASED = ROOT / "tests/fixtures" / "format-1-qwen3.5"  # written by commit 0f3cc03, and never again


def sft_distance(run, model):
    return plain.distance(run.gradient(), plain.gradient(model, plain.sft_loss(model, run.samples())))


def test_a_bf16_source_trains_in_fp32_and_its_checkpoint_is_a_whole_model(trial, tmp_path):
    source = write_family(tmp_path / "model", "Qwen3.5", torch.bfloat16)
    first = trial(SFT, {"checkpoint": {"every": 1}}, model=source).run(world=2)
    assert sft_distance(first, plain.load(source)) < 1e-4
    tower = {name: t.float() for name, t in load_file(source / "model.safetensors").items() if "visual" in name}
    shutil.rmtree(source)
    second = trial(SFT, {"train": {"precision": "bf16"}}, model=first.out / "checkpoints/step-1").run()
    assert tower and all(second.weights()[name].equal(tensor) for name, tensor in tower.items())
    assert all((second.out / "final" / file).exists() for file in PROCESSOR)


@pytest.mark.parametrize("name", ["Qwen3.5-MoE", "Qwen3-VL-MoE"])
def test_experts_keep_their_sources_layout_through_a_checkpoint(trial, published, name):
    first = trial(SFT, {"checkpoint": {"every": 1}}, model=published(name)).run()
    second = trial(SFT, {"train": {"lr": 0}}, model=first.out / "checkpoints/step-1").run()
    source = load_file(published(name) / "model.safetensors")
    assert {key: t.shape for key, t in second.weights().items()} == {key: t.shape for key, t in source.items()}
    torch.testing.assert_close(second.weights(), first.weights(), atol=0, rtol=0)


def with_kernels_that_need_a_gpu():
    def kernel(*args, **kwargs):
        raise RuntimeError("0 active drivers")

    assert "transformers.models.qwen3_5.modeling_qwen3_5" not in sys.modules  # which binds them as it is imported
    rule = SimpleNamespace(chunk_gated_delta_rule=kernel)
    sys.modules["fla"] = SimpleNamespace(ops=SimpleNamespace(gated_delta_rule=rule))
    sys.modules["causal_conv1d"] = SimpleNamespace(causal_conv1d_fn=kernel)


def test_installed_cuda_kernels_are_left_alone_on_the_cpu(trial, published):
    run = trial(SFT, model=published("Qwen3.5")).run(setup=[with_kernels_that_need_a_gpu])
    assert "shared prompts" in run.output and sft_distance(run, plain.load(run.model)) < 1e-4


def test_a_folder_without_a_processor_or_without_its_tower_trains_on_text(trial, published, tmp_path):
    bare = shutil.copytree(published("Qwen3.5"), tmp_path / "bare")
    for file in PROCESSOR:
        (bare / file).unlink()
    assert sft_distance(trial(SFT, model=bare).run(), plain.load(bare)) < 1e-4

    text, config = AutoModelForCausalLM.from_pretrained(bare), (bare / "config.json").read_text()
    text.save_pretrained(bare)
    (bare / "config.json").write_text(config)
    text.tokens = plain.load(published("Qwen3.5")).tokens
    assert sft_distance(trial(SFT, model=bare).run(), text) < 1e-4


def test_an_adapter_made_on_the_text_model_alone_goes_on_and_is_exported_for_the_whole(trial, published, tmp_path):
    text = AutoModelForCausalLM.from_pretrained(published("Qwen3.5"))
    text = get_peft_model(text, LoraConfig(r=4, target_modules=r"model\.layers\..*_proj", init_lora_weights=False))
    text.save_pretrained(tmp_path / "adapter")
    run = trial(SFT, {"train": {"lr": 0}}, model=tmp_path / "adapter").run()
    whole, sample = plain.load(published("Qwen3.5"), run.out / "final"), run.samples()[0]
    text.tokens = whole.tokens
    torch.testing.assert_close(plain.logprobs(whole, sample), plain.logprobs(text.eval(), sample), atol=1e-4, rtol=0)
    assert sft_distance(run, whole) < 1e-4


def test_lora_passes_over_linear_layers_that_are_items_of_a_list(trial, tmp_path):
    model = write_model(tmp_path / "model", "gemma3n", vocab_size_per_layer_input=320, **WINDOW)
    names = trial(SFT, {"model": {"lora": {"rank": 4}}}, model=model).run().weights()
    assert any("q_proj" in name for name in names) and not any("altup_projections" in name for name in names)


def test_lora_targets_are_the_language_models(published):
    with pytest.raises(UserError, match="no linear layer 'fc1'"):
        read_model_spec(ModelConfig(path=str(published("Gemma-3")), lora={"targets": ["fc1"]}))


@pytest.mark.parametrize("name", ["full", "lora"])
def test_a_released_run_that_trained_the_text_model_alone_resumes(tmp_path, name):
    folder = shutil.copytree(RELEASED, tmp_path / "fixture")
    for file in (folder / name / "config.yaml", folder / name / ".config.yaml"):
        file.write_text(file.read_text().replace("/tmp/fixture", str(folder)))
    run = Trial(tmp_path / "trial", folder / "model")
    run.config, run.folder, run.out = folder / "config.yaml", folder, folder / name
    Trial(tmp_path / "from", run.out / "checkpoints/step-2", SFT).run(*[f"model.base={run.model}"] * (name == "lora"))

    run.run(f"output_dir={name}", "train.steps=4", *["model.lora.rank=2"] * (name == "lora"), world=2, record=False)
    expected = json.loads((folder / "expected.json").read_text())[name]
    assert "Resuming from" in run.output
    assert {key: run.metrics()[-1][key] for key in expected} == pytest.approx(expected, rel=1e-4)
    assert any("model.language_model.layers." in key for key in run.weights())


@pytest.mark.parametrize("method", ["mxfp4", "fp8"])
def test_a_model_that_is_published_quantized_is_dequantized_and_the_run_says_so(trial, tmp_path, method):
    small, whole = quantized_twins(tmp_path, method)
    run = trial(SFT, model=small).run()
    assert f"is stored in {method.upper()}. It is dequantized" in run.output
    assert sft_distance(run, plain.load(whole)) < 1e-4
    assert "quantization_config" not in (run.out / "final/config.json").read_text()
    assert run.weights().keys() == load_file(whole / "model.safetensors").keys()

    (small / "config.json").write_text((small / "config.json").read_text().replace(f'"{method}"', '"awq"'))
    with pytest.raises(UserError, match="is quantized"):
        read_model_spec(ModelConfig(path=str(small)))

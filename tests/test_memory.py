"""The memory plan that --dry-run prints, and the metrics and traces that show where time goes."""

import json
import re

import pytest
import torch
from transformers import Qwen3Config

from oneloop.models.model_spec import read_model_spec
from oneloop.models.scratch import byte_tokenizer
from oneloop.plan.memory import Hardware, plan_memory
from oneloop.plan.prepare import prepare_phase
from oneloop.settings.load import load_run
from tests.support import plain

QWEN3_32B = {"hidden_size": 5120, "intermediate_size": 25600, "num_hidden_layers": 64, "vocab_size": 151936}
QWEN3_32B |= {"num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 40960}
PARAMETERS, GIB = 32.76e9, 2**30


@pytest.fixture
def plan(trial, tmp_path):
    """For Qwen3-32B on two H200s. Its file of weights is empty, so the plan cannot have read it."""
    Qwen3Config(**QWEN3_32B).save_pretrained(tmp_path / "32b")
    byte_tokenizer([]).save_pretrained(tmp_path / "32b")
    (tmp_path / "32b/model.safetensors").touch()
    layer = {"objective": {"name": "self_distill"}, "rollout": {"max_model_len": 40960, "max_new_tokens": 8192}}

    def plan(*overrides):
        run = trial(layer, model=tmp_path / "32b").run("--dry-run", "--gpus=2", "--gpu-memory=139.8", *overrides)
        return run.output, {name: float(size) for name, size in re.findall(r"#   (\S.*?) +([\d.]+)\n", run.output)}

    return plan


def test_32b_with_lora_fits_two_h200s(plan):
    output, sizes = plan("model.lora.rank=32", "objective.teacher=frozen_base")
    assert "It should fit." in output
    assert sizes["weights"] == pytest.approx(PARAMETERS * 2 / 2 / GIB + sizes["optimizer"] / 2, rel=0.01)
    assert sizes["teacher and KL reference"] == 0
    share = float(re.search(r"vLLM takes ([\d.]+)", output)[1])
    assert share * 139.8 == pytest.approx(
        sizes["sampling: engine's weights"] + sizes["sampling: engine's cache"], abs=0.02
    )
    room_to_sync = 8 * 2 * 151936 * 5120 / GIB
    assert 0 <= 139.8 - room_to_sync - sizes["peak while sampling"] < 0.01 * 139.8  # the share has two decimals


def test_what_will_not_fit_names_its_key(plan):
    """The published case: with tensor parallelism 2, a sequence of 40,960 tokens needs 5.00 GiB of cache."""
    tight = ("model.lora.rank=32", "rollout.vllm={tensor_parallel: 2, gpu_memory_utilization: 0.27}")
    assert "one sequence needs 5.00: lower rollout.max_model_len" in plan(*tight)[0]
    assert "It should fit." in plan(*tight, "rollout.max_model_len=10240")[0]
    assert "train.micro_batch_tokens" in plan("model.lora.rank=32", "train.activation_checkpointing=false")[0]
    output, sizes = plan()
    assert "set model.lora" in output
    assert sizes["teacher and KL reference"] == pytest.approx(PARAMETERS * 4 / 2 / GIB, rel=0.01)


def test_selective_checkpointing_is_planned_between_all_and_none(plan):
    settings = (f"train.activation_checkpointing={setting}" for setting in ("true", "selective", "false"))
    whole, selective, none = (plan(setting)[1]["update: activations"] for setting in settings)
    matmuls, longest_row = 2 * (5120 + 25600 + 64 * 128 + 8 * 128), 1024 + 8192
    assert selective - whole == pytest.approx(64 * longest_row * 2 * matmuls / GIB, abs=0.02)
    assert selective < none


def test_a_plan_for_gpus_that_the_shards_do_not_divide_is_refused(trial):
    trial({"train": {"shard_group_size": 4}}).attempt("--dry-run", "--gpus=6").refused("shard_group_size", "--gpus")


def test_evaluation_leaves_vllm_what_training_would_need(trial):
    (config,) = load_run(trial({"objective": {"kl_beta": 0.1}}).config).phases
    source = read_model_spec(config.model)
    training, scoring = (
        plan_memory(prepare_phase(config, source, training=t), Hardware(GIB, 1)) for t in (True, False)
    )
    assert scoring.resident - scoring.hardware.overhead == pytest.approx(
        (training.resident - training.hardware.overhead) / 8
    )


def run_out_of_memory():
    from oneloop.models.micro_batch import MicroBatch

    MicroBatch.forward = lambda *_: torch.empty(2**60, dtype=torch.uint8)


def test_running_out_of_memory_names_the_ways_out(trial):
    outcome = trial().attempt(world=2, setup=[run_out_of_memory])
    assert all(outcome.codes) and "train.micro_batch_tokens" in outcome.output.strip().splitlines()[-1]


def test_throughput_and_a_profiler_trace(trial):
    run = trial({"log": {"profile_step": 2}, "train": {"steps": 2}}).run()
    line = run.metrics()[0]
    assert line["perf/sample_tokens_per_second"] == pytest.approx(plain.tokens(run.samples()) / line["time/sample"])
    assert line["perf/update_tokens_per_second"] == pytest.approx(line["tokens/forwarded"] / line["time/update"])
    assert 0.1 < line["perf/peak_memory_gib"] < 10
    (trace,) = (run.out / "profile").iterdir()
    assert trace.name == "step-2-rank-0.json"
    assert "aten::_fused_adamw_" in {event.get("name") for event in json.loads(trace.read_text())["traceEvents"]}

"""The memory plan that --dry-run prints, and the metrics and traces that show where time goes."""

import itertools
import json
import re
import types

import pytest
import torch
import transformers
from transformers import DeepseekV3Config, Qwen2Config, Qwen3_5Config, Qwen3Config

from oneloop import Example, Row, Sample, Term, UserError
from oneloop.engines.builtin.torch_engine import TorchEngine
from oneloop.models import precision
from oneloop.models.hf.model_spec import read_model_spec
from oneloop.models.hf.scratch import byte_tokenizer
from oneloop.models.loading import compute_dtype, load_network
from oneloop.models.packed.schedule import token_budget
from oneloop.phase import Phase
from oneloop.plan.memory.advice import advise
from oneloop.plan.memory.choosing import Planner, plan_memory, plan_run
from oneloop.plan.memory.hardware import Hardware
from oneloop.plan.prepare import prepare_phase, prepare_run
from oneloop.plan.resume.phases_left import prepare_start
from oneloop.records import TeacherInput
from oneloop.runtime import ranks
from oneloop.runtime.device import keep_to_share_of_gpu
from oneloop.runtime.logs.metrics import MetricSums
from oneloop.settings.choices import Choices, VllmChoices
from oneloop.settings.load import load_run
from oneloop.update.forward_backward import set_up_for_accumulation, split_into_micro_batches
from tests.support import plain
from tests.support.families import write_family
from tests.support.models import write_model
from tests.support.ranks import ROOT, in_group
from tests.support.tasks import RELAY

pytestmark = pytest.mark.plan

QWEN3_32B = {"hidden_size": 5120, "intermediate_size": 25600, "num_hidden_layers": 64, "vocab_size": 151936}
QWEN3_32B |= {"num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 40960}
SIZES = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
QWEN2_5 = {
    "1.5b": dict(zip(SIZES, (28, 1536, 8960, 12, 2), strict=True), tie_word_embeddings=True),
    "7b": dict(zip(SIZES, (28, 3584, 18944, 28, 4), strict=True)),
    "32b": dict(zip(SIZES, (64, 5120, 27648, 40, 8), strict=True)),
}
PARAMETERS, GIB = 32.76e9, 2**30
LONG = {"objective": {"name": "self_distill"}, "rollout": {"max_model_len": 40960, "max_new_tokens": 8192}}


@pytest.fixture
def large(tmp_path):
    """Qwen3-32B. Its file of weights is empty, so a plan cannot have read it."""
    Qwen3Config(**QWEN3_32B).save_pretrained(tmp_path / "32b")
    byte_tokenizer([]).save_pretrained(tmp_path / "32b")
    (tmp_path / "32b/model.safetensors").touch()
    return tmp_path / "32b"


def test_32b_with_lora_fits_two_h200s(trial, large):
    """From the published count of parameters, and the shapes of a rank-32 adapter on the seven linear layers."""
    run = trial(LONG, {"model": {"lora": {"rank": 32}}, "objective": {"teacher": "frozen_base"}}, model=large)
    output = run.run("--dry-run", "--gpus=2", "--gpu-memory=139.8").output
    sizes = {name: float(size) for name, size in re.findall(r"#   (\S.*?) +([\d.]+)\n", output)}
    adapter = 64 * 32 * (2 * (5120 + 8192) + 2 * (5120 + 1024) + 3 * (5120 + 25600))
    assert "It should fit." in output
    assert sizes["weights"] == pytest.approx((2 * PARAMETERS + 4 * adapter) / 2 / GIB, abs=0.01)
    assert sizes["optimizer"] == pytest.approx(8 * adapter / 2 / GIB, abs=0.01)
    assert sizes["teacher and KL reference"] == 0
    share = float(re.search(r"vLLM takes ([\d.]+)", output)[1])
    assert share * 139.8 == pytest.approx(
        sizes["sampling: engine's weights"] + sizes["sampling: engine's cache"], abs=0.02
    )
    two_sequences = 2 * 40960 * 64 * 2 * 8 * 128 * 2 / GIB  # more than the step's 8 samples of 8,192 tokens need
    assert "sharding full" in output and "sleeps during the update" in output
    assert 0 <= sizes["sampling: engine's cache"] - two_sequences < 0.01 * 139.8  # the share has two decimals


def test_the_cache_has_room_for_all_samples_in_flight(trial, large):
    def cache(*overrides):
        sizes = {"train": {"prompts_per_step": 64}, "rollout": {"max_new_tokens": 4096, "max_prompt_tokens": 128}}
        (spec,) = prepare_run(load_run(str(trial(sizes, model=large).config), overrides))
        return Planner(Hardware(2000 * GIB, 8)).plan([spec])[0].engine_cache

    per_token = 64 * 8 * 128 * (4 + 2)
    assert cache("rollout.engine=torch") == (8 * 128 + 32 * 4096) * per_token
    assert cache("rollout.engine=torch", "rollout.in_flight=1.5") == 2 * 48 * (128 + 4096) * per_token
    assert cache("rollout.in_flight=2") > 64 * 4096 * (64 * 8 * 128 * (2 + 2)) > cache()  # vLLM's, for 64 samples


def test_what_will_not_fit_is_named_with_its_size(trial, large):
    """The published case: with tensor parallelism 2, a sequence of 40,960 tokens needs 5.00 GiB of cache."""
    planner = Planner(Hardware(139.8 * GIB, 2))

    def planned(*overrides):
        """The plan, and the overrides that it advises first."""
        specs = prepare_run(load_run(trial(LONG, model=large).config, overrides))
        (plan,) = planner.plan(specs)
        return plan, advise(specs, planner)[1].split() if plan.problems() else []

    full, advised = planned()
    assert full.teacher == pytest.approx(PARAMETERS * 4 / 2, rel=0.01)
    assert "The weights and their training state alone" in full.problems()[0] and "model.lora.rank=32" in advised
    lora = "model.lora={rank: 32, targets: [q_proj]}"
    tight = (lora, "rollout.vllm={tensor_parallel: 2, gpu_memory_utilization: 0.27}")
    plan, advised = planned(*tight)
    assert "one sequence needs 5.00." in plan.problems()[0]
    assert advised == ["rollout.vllm.gpu_memory_utilization=null"]
    assert planned(*tight, "rollout.max_model_len=10240")[0].problems() == []
    plan, advised = planned(lora, "train.activation_checkpointing=false")
    (problem,) = plan.problems()
    assert problem.startswith("The update would take") and advised == ["train.activation_checkpointing=auto"]


@pytest.fixture
def on_h100s(tmp_path, monkeypatch):
    """The plans of configs/run.yaml for 8 GPUs of 80 GiB, with a model of Qwen2.5's."""

    def plans(size, *overrides, hardware=None):
        Qwen2Config(**QWEN2_5[size], vocab_size=151936, max_position_embeddings=32768).save_pretrained(tmp_path / size)
        byte_tokenizer([]).save_pretrained(tmp_path / size)
        (tmp_path / size / "model.safetensors").touch()
        settings = [f"model.path={tmp_path / size}", "task={train_puzzles: 2, eval_puzzles: 2}", *overrides]
        return plan_run(prepare_run(load_run(ROOT / "configs/run.yaml", settings)), hardware or Hardware(80 * GIB, 8))

    return plans


def test_the_headline_recipe_gathers_once_recomputes_nothing_and_never_sleeps(on_h100s):
    for plan in on_h100s("1.5b"):
        choices = plan.choices
        assert (choices.sharding, choices.checkpointing, choices.micro_batch_tokens) == ("gathered", False, 8192)
        assert choices.chunk_tokens == 8192 and choices.distill_chunk_tokens == 1024
        assert not plan.vllm.sleeps and GIB <= plan.vllm.cache_bytes < 3 * GIB and not plan.problems()


def test_larger_runs_give_up_speed_step_by_step_and_a_key_overrides_each_choice(on_h100s):
    def plan(size, *overrides):
        return on_h100s(size, "phases=null", "train={prompts_per_step: 32, gate: null}", *overrides)[0]

    long = "rollout={max_new_tokens: 8192, max_prompt_tokens: 4096}"
    tokens = 4 * (4096 + 8 * 8192)
    roomy = plan("1.5b", long)
    assert 1 < roomy.vllm.cache_bytes / (tokens * 28 * 2 * 256 * 2) < 1.15
    assert token_budget(roomy.choices, 4096) == 16384 and token_budget(roomy.choices, 300) == 8192
    tight, tighter = plan("7b", "rollout.max_new_tokens=4096", "model.lora=null"), plan("32b")
    assert (tight.choices.sharding, tight.choices.checkpointing, tight.vllm.sleeps) == ("gathered", True, True)
    assert (tighter.choices.sharding, tighter.vllm.sleeps) == ("full", True)
    assert not tight.problems()

    train = (
        "train={sharding: full, activation_checkpointing: selective, micro_batch_tokens: 99, logit_chunk_tokens: 40}"
    )
    forced = plan("1.5b", train, "rollout.vllm={sleep: true, gpu_memory_utilization: 0.5}")
    expected = Choices("full", "selective", 99, 99, 40, 10, why_no_replay="the weights are fully sharded")
    assert forced.choices == expected and forced.vllm == VllmChoices(0.5, None, True)


def test_the_plan_counts_shared_agents_and_a_teacher_that_writes(trial, large):
    def planned(*layers, model=None):
        (spec,) = prepare_run(load_run(trial(*layers, model=model).config))
        return plan_memory(spec, Hardware(80 * GIB, 4))

    alone, pair = (planned(RELAY, {"rollout": {"agents": n, "sharing": "shared"}}).activations for n in (1, 2))
    assert pair > 1.9 * alone
    objective = {"name": "distill", "teacher": {"path": large}, "seq_kd": True}
    writing = planned({"objective": objective, "train": {"sharding": "full"}})
    assert writing.teacher_sampling > 2 * PARAMETERS and writing.vllm.sleeps
    assert planned({"train": {"compile": True, "activation_checkpointing": "selective"}}).choices.checkpointing is False


def kept_per_token(file):
    """Between micro-batches of two sizes, so that what does not grow with tokens drops out."""
    figures = []
    for length in (200, 400):
        (spec,) = prepare_run(load_run(file, [f"rollout={{max_prompt_tokens: {length}, max_new_tokens: 1}}"]))
        plan = plan_memory(spec)
        network = load_network(spec.model, spec.config, plan.choices)
        network.last_layer_skips_inner = False
        with torch.profiler.profile(profile_memory=True) as trace:
            states = network.forward_packed([([1] * length, [2])], lambda states, head: states)
        figures.append((sum(event.nbytes() for event in trace.profiler.kineto_results.events()), plan.activations))
        del states
    kept, planned = (large - small for small, large in zip(*figures, strict=True))
    assert kept < planned < 2 * kept, (kept, planned)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("qwen3", {}),
        ("moe", {"num_experts_per_tok": 4}),
        ("gemma2", {"attn_logit_softcapping": None, "sliding_window": 1000}),
    ],
)
def test_in_bf16_the_plan_covers_what_each_kind_of_layer_keeps(trial, tmp_path, name, settings):
    model = write_model(tmp_path / "model", name, num_hidden_layers=8, **settings)
    train = {"precision": "bf16", "prompts_per_step": 1, "logit_chunk_tokens": 1}
    in_group(kept_per_token, trial({"train": train, "rollout": {"group_size": 2}}, model=model).config)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("Qwen3.5", {"num_hidden_layers": 8, "layer_types": ["linear_attention"] * 7 + ["full_attention"]}),
        ("Nemotron-H", {"num_hidden_layers": 8, "hybrid_override_pattern": "M-M-MEM*"}),
        ("LFM2", {"num_hidden_layers": 8, "layer_types": ["conv"] * 7 + ["full_attention"]}),
    ],
)
def test_in_bf16_the_plan_covers_what_recurrent_layers_keep(trial, tmp_path, name, settings):
    model = write_family(tmp_path / "model", name, **settings)
    train = {"precision": "bf16", "prompts_per_step": 1, "logit_chunk_tokens": 1}
    in_group(kept_per_token, trial({"train": train, "rollout": {"group_size": 2}}, model=model).config)


def test_a_hybrid_is_planned_a_state_for_each_sample_keys_for_few_layers_and_a_whole_tower(trial, tmp_path):
    """Qwen3.5-9B: 24 layers have a state of 32 heads of 128 x 128, and 8 have 4 key heads of 256."""

    def planned(*overrides):
        (spec,) = prepare_run(load_run(trial(model=folder).config, ["train.prompts_per_step=64", *overrides]))
        return plan_run([spec], Hardware(80 * GIB, 8))[0]

    Qwen3_5Config(dtype="bfloat16").save_pretrained(folder := tmp_path / "9b")
    byte_tokenizer([]).save_pretrained(folder)
    (folder / "model.safetensors").touch()
    state, plan = 4 * 32 * 128 * 128 + 2 * 3 * 8192, planned("rollout.max_model_len=4096")
    longer = planned("rollout.max_model_len=8192")
    assert longer.cache_per_sequence - plan.cache_per_sequence == 4096 * 8 * 2 * 4 * 256 * 2
    assert 24 * state < plan.state_per_sample < 3 * 24 * state
    assert 32 <= plan.vllm.most_samples <= plan.vllm.cache_bytes / (24 * state)
    few, many = (planned(f"rollout={{engine: torch, batch_size: {size}}}").engine_cache for size in (1, 4))
    assert (many - few) / 3 == 24 * state + 12 * 8 * 4 * 256 * (4 + 2)

    with torch.device("meta"):
        model = transformers.Qwen3_5ForConditionalGeneration(Qwen3_5Config())
    tower = model.model.visual.num_parameters()
    assert plan.weights == 4 * (model.num_parameters() - tower) / 8 + 2 * tower


def shrink_the_machine():
    from oneloop.plan.memory import choosing

    choosing.this_machine = lambda: Hardware(1.0, 2, is_cuda=False)


def test_a_model_that_does_not_fit_runs_fully_sharded_with_the_same_gradient(trial):
    """Its teacher's states do not fit either, so that teacher takes a turn for each micro-batch."""
    layer = {"objective": {"name": "self_distill", "context": "reference"}, "train": {"micro_batch_tokens": 50}}
    roomy = trial(layer).run(world=2)
    assert "plan: sharding gathered | activation checkpointing false" in roomy.output
    assert "| precision fp32 (no GPU)\n" in roomy.output
    for sharding, chosen in (("auto", "full"), ("gathered", "gathered")):
        tight = trial(layer).run(f"train.sharding={sharding}", world=2, setup=[shrink_the_machine])
        assert f"plan: sharding {chosen} | activation checkpointing true" in tight.output
        assert plain.distance(tight.gradient(), roomy.gradient()) < 1e-5


def measure_update(file, overrides):
    """The plan, and the bytes that the real trainer holds on this rank for a batch at its limits."""
    (spec,) = prepare_run(load_run(file, overrides))
    (learner,) = Phase(spec, prepare_start(spec, [spec], False), TorchEngine(1, 1), plan_memory(spec).choices).learners
    samples = [Sample(Example(""), "", [n // 4] * 60, [n] * 12, "") for n in range(16)]
    rows = [Row(sample, distill=Term(1.0, 12)) for sample in samples]
    for row in rows:
        row.teacher_input = TeacherInput(row.ids, False)
    batches = split_into_micro_batches(learner, rows)
    with torch.profiler.profile(profile_memory=True) as trace:
        for batch in set_up_for_accumulation(learner, batches):
            batch.forward(MetricSums()).divergence.sum().backward()
    changes = sorted((e.start_ns(), e.nbytes()) for e in trace.profiler.kineto_results.events() if e.nbytes())

    def size(tensors):
        """Views of a flat tensor count once."""
        return sum(
            storage.nbytes() for storage in {ranks.local_shard(tensor.detach()).untyped_storage() for tensor in tensors}
        )

    held = {
        "weights": size(learner.network.parameters()),
        "optimizer": size(value for name, value in learner.optimizer.state().items() if "/step" not in name),
        "teacher": size([*learner.reference.values(), *learner.teacher.weights.values()]),
        "gradients": size(weight.grad for weight in learner.network.trainable_parameters().values()),
    }
    return plan_memory(spec), held, max(itertools.accumulate(change for _, change in changes))


def plan_matches_the_trainer(file):
    plans, peaks = [], []
    for setting in ("true", "selective", "false"):
        planned, held, peak = measure_update(file, [f"train.activation_checkpointing={setting}"])
        assert {name: getattr(planned, name) for name in held} == held
        assert peak < planned.gradients + planned.gathered + planned.activations < 2 * peak
        plans.append(planned.activations)
        peaks.append(peak)
    assert plans == sorted(plans) and peaks == sorted(peaks), (plans, peaks)
    assert 1 < (plans[1] - plans[0]) / (peaks[1] - peaks[0]) < 1.5  # what `selective` keeps
    planned, held, _ = measure_update(file, ["model.lora.rank=4", "train.precision=bf16"])
    assert {name: getattr(planned, name) for name in held} == held


def test_the_plan_matches_what_the_trainer_allocates(trial, tmp_path):
    tokenizer = byte_tokenizer(["an"])  # an even number of rows, so that both ranks hold the same
    model = write_model(tmp_path / "model", "llama", tokenizer=tokenizer, num_hidden_layers=12, intermediate_size=128)
    layer = {"objective": {"name": "routed", "mode": "rlsd", "kl_beta": 0.1}, "rollout": {"max_prompt_tokens": 60}}
    in_group(plan_matches_the_trainer, trial(layer, model=model).config, world=2)


def test_a_plan_for_gpus_that_the_shards_do_not_divide_is_refused(trial):
    trial({"train": {"shard_group_size": 4}}).attempt("--dry-run", "--gpus=6").refused("shard_group_size", "--gpus")
    trial({"rollout": {"vllm": {"tensor_parallel": 3}}}).attempt("--dry-run", "--gpus=8").refused("tensor_parallel")


def test_shards_of_a_node_are_planned_for_the_real_size_of_a_node(trial, monkeypatch):
    run = trial({"train": {"shard_group_size": "node"}})
    (spec,) = prepare_run(load_run(run.config))
    parameters = plain.load(run.model).num_parameters()
    assert plan_memory(spec, Hardware(80 * GIB, 16)).weights == 4 * parameters / 8
    monkeypatch.setattr(ranks, "world_size", lambda: 16)
    monkeypatch.setattr(ranks, "all_gather", lambda value: [value] * 16)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert plan_memory(spec).weights == 4 * parameters / 4


def test_a_dry_run_is_told_the_size_of_a_node(trial, large):
    run = trial({"train": {"shard_group_size": "node"}}, model=large)
    output = run.run("--dry-run", "--gpus=12", "--gpus-per-node=6", "--gpu-memory=280").output
    assert float(re.search(r"#   weights +([\d.]+)", output)[1]) == pytest.approx(4 * PARAMETERS / 6 / GIB, abs=0.01)
    trial({"train": {"shard_group_size": "node"}}).attempt("--dry-run", "--gpus=12").refused("--gpus-per-node")


LATENT = {"num_hidden_layers": 2, "hidden_size": 256, "num_attention_heads": 16, "num_key_value_heads": 16}


@pytest.mark.parametrize(
    ("architecture", "elements"),
    [
        (Qwen2Config(num_hidden_layers=2, num_key_value_heads=2), {1: 2 * 2 * 128, 2: 2 * 128, 8: 2 * 128}),
        (DeepseekV3Config(**LATENT, kv_lora_rank=512, qk_rope_head_dim=64), {1: 512 + 64, 8: 512 + 64}),
    ],
    ids=["two key-value heads", "latent attention"],
)
def test_each_rank_of_vllm_caches_at_least_one_whole_head(trial, tmp_path, architecture, elements):
    """`elements` are those of one token in one layer on one rank, by the tensor-parallel size."""
    architecture.save_pretrained(folder := tmp_path / "model")
    byte_tokenizer([]).save_pretrained(folder)
    (folder / "model.safetensors").touch()
    (spec,) = prepare_run(load_run(trial({"rollout": {"max_model_len": 1000}}, model=folder).config))
    for size, expected in elements.items():
        spec.config.rollout.vllm.tensor_parallel = size
        assert plan_memory(spec, Hardware(80 * GIB, 8)).cache_per_sequence == 1000 * 2 * expected * 2


@pytest.mark.parametrize(
    ("setting", "capabilities", "dtype", "said"),
    [
        ("auto", [(8, 0), (9, 0)], torch.bfloat16, "bf16 (the GPUs support it)"),
        ("auto", [(9, 0), (7, 5)], torch.float32, "fp32 (a GPU has compute capability 7.5, and bf16 needs 8.0)"),
        ("bf16", [(7, 0), (7, 0)], torch.bfloat16, "bf16 (set by train.precision)"),
    ],
)
def test_the_trainer_and_the_plan_take_the_precision_of_the_oldest_gpu(
    trial, monkeypatch, request, setting, capabilities, dtype, said
):
    """This rank has the first of the two GPUs."""
    run = trial({"train": {"precision": setting}, "rollout": {"engine": "torch"}})
    (spec,) = prepare_run(load_run(run.config, ["train.sharding=full"]))
    parameters = plain.load(run.model).num_parameters()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capabilities[0])
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: types.SimpleNamespace(total_memory=16 * GIB))
    monkeypatch.setattr(ranks, "all_gather", lambda value: capabilities if value == capabilities[0] else [value])
    precision.lowest_capability.cache_clear()
    request.addfinalizer(precision.lowest_capability.cache_clear)
    plan = plan_memory(spec)
    assert compute_dtype(spec.config.train) == dtype
    assert plan.engine_weights == dtype.itemsize * parameters
    assert str(plan.hardware.precision(setting)) == said


def test_runs_that_share_a_gpu_each_plan_for_their_share(on_h100s, monkeypatch):
    whole_machine = Planner().hardware.memory
    monkeypatch.setenv("ONELOOP_RUNS_PER_GPU", "4")
    assert Planner().hardware.memory == whole_machine / 4

    settings = ("phases=null", "train={prompts_per_step: 32, gate: null}", "rollout.max_new_tokens=1024")
    (alone,) = on_h100s("1.5b", *settings, hardware=Hardware(35 * GIB, 1))
    (shared,) = on_h100s("1.5b", *settings, hardware=Hardware(35 * GIB, 1, runs_per_gpu=4))
    assert alone.vllm.sleeps and not shared.vllm.sleeps
    assert shared.update_peak <= 0.9 * 35 * GIB and not shared.problems()
    assert shared.vllm.share * 140 * GIB == pytest.approx(shared.engine_weights + shared.vllm.cache_bytes)

    caps = []
    monkeypatch.setattr(torch.cuda, "set_per_process_memory_fraction", lambda *cap: caps.append(cap))
    keep_to_share_of_gpu("gpu")
    assert caps == [(0.25, "gpu")]


def test_a_tensor_parallel_size_that_does_not_divide_the_heads_is_refused(trial):
    (spec,) = prepare_run(load_run(trial({"rollout": {"vllm": {"tensor_parallel": 3}}}).config))
    with pytest.raises(UserError, match=r"cannot split 4 attention heads and 2 key-value heads over 3 ranks"):
        plan_memory(spec, Hardware(80 * GIB, 6))


def test_a_phase_that_does_not_sample_needs_no_room_for_a_sleeping_vllm(trial, large):
    """Its whole frozen base and vLLM's weights, 61 GiB each, are never on the GPU together."""
    sft = {"name": "b", "objective": {"name": "sft"}, "train": {"sharding": "gathered"}}
    run = trial({"model": {"lora": {"targets": ["q_proj"]}}, "phases": [{"name": "a"}, sft]}, model=large)
    _, plan = plan_run(prepare_run(load_run(run.config)), Hardware(100 * GIB, 8))
    assert plan.weights + plan.engine_weights > 100 * GIB and plan.vllm.sleeps and plan.problems() == []


def test_evaluation_leaves_vllm_what_training_would_need(trial):
    (config,) = load_run(trial({"objective": {"kl_beta": 0.1}}).config).phases
    source = read_model_spec(config.model)
    training, scoring = (
        plan_memory(prepare_phase(config, source, training=t), Hardware(GIB, 1)) for t in (True, False)
    )
    assert scoring.resident - scoring.hardware.overhead == pytest.approx(
        (training.resident - training.hardware.overhead) / 8
    )


def test_a_teacher_that_writes_fills_whole_groups_as_the_student_does(trial, tiny):
    def activations(**authors):
        objective = {"name": "distill", "teacher": {"path": tiny("wide")}} | authors
        (spec,) = prepare_run(load_run(trial({"objective": objective, "rollout": {"max_prompt_tokens": 35}}).config))
        return plan_memory(spec).activations

    by_teacher = activations(on_policy_fraction=0, seq_kd=True)
    assert activations(on_policy_fraction=1) == by_teacher > activations(on_policy_fraction=0)


def test_without_onednn_the_engine_is_planned_one_copy_of_the_weights(trial, monkeypatch):
    (spec,) = prepare_run(load_run(trial({"train": {"sharding": "full"}}).config))
    monkeypatch.setattr("oneloop.models.linear.HAS_MKL_AND_ONEDNN", False)
    assert plan_memory(spec).engine_weights == sum(weight.nbytes for weight in plain.load(spec.model.base).parameters())


def run_out_of_memory():
    from oneloop.update.micro_batch import MicroBatch

    MicroBatch.forward = lambda *_: torch.empty(2**60, dtype=torch.uint8)


def test_running_out_of_memory_names_the_ways_out(trial):
    outcome = trial().attempt(world=2, setup=[run_out_of_memory])
    assert all(outcome.codes) and "train.micro_batch_tokens" in outcome.output.strip().splitlines()[-1]


def test_throughput_and_a_profiler_trace(trial):
    run = trial({"log": {"profile_step": 2}, "train": {"steps": 2}}).run()
    line = run.metrics()[0]
    assert line["perf/sample_tokens_per_second"] == pytest.approx(plain.tokens(run.samples()) / line["time/sample"])
    assert line["perf/update_tokens_per_second"] == pytest.approx(line["tokens/forwarded"] / line["time/update"])
    assert 0.1 < line["perf/trainer_memory_gib"] == line["perf/peak_memory_gib"] < 10  # this engine holds nothing
    (trace,) = (run.out / "profile").iterdir()
    assert trace.name == "step-2-rank-0.json"
    assert "aten::_fused_adamw_" in {event.get("name") for event in json.loads(trace.read_text())["traceEvents"]}

import itertools
import os
import re
import subprocess
import sys

import pytest
import torch
from transformers import AutoTokenizer

import oneloop
from tests.support import plain
from tests.support.adapters import made_by_peft
from tests.support.models import write_model
from tests.support.on_vllm import EAGER, SMOLLM, VLLM, gaps, sync_only_once
from tests.support.ranks import ROOT
from tests.support.runs import REWARDS

pytestmark = pytest.mark.vllm


def test_smollm_on_gsm8k_with_two_ranks(trial, public_data):
    """Started as a user does. test_code_agents.py has this model with LoRA."""
    run = trial()
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local_addr=127.0.0.1"]
    overrides = [
        f"output_dir={run.out}",
        f"model.path={SMOLLM}",
        f"task.train_file={public_data / 'gsm8k/train.jsonl'}",
        "task.eval_file=null",
        f"task.rewards.noise={REWARDS}:noise",  # so that every step moves the weights
        "rollout={engine: vllm, group_size: 4, max_new_tokens: 16, temperature: 0.7}",
        "rollout.vllm.args.enforce_eager=true",
        "train={steps: 3, prompts_per_step: 2, warmup_steps: 0, lr: 2e-5}",
        "checkpoint={every: 0, save_final: false}",
    ]
    command = [*torchrun, "--nproc_per_node=2", "train.py", "configs/gsm8k.yaml", *overrides]
    result = subprocess.run(command, cwd=ROOT, env=os.environ | EAGER, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stderr
    print("gaps:", gaps(run))
    assert "engine vllm | attention sdpa, shared prompts | 2 ranks" in result.stdout
    assert all(line["grad_norm"] > 0 for line in run.metrics())
    assert len(gaps(run)) == 3
    assert max(gaps(run)) < 1e-3


def test_run_starts_vllm_twice_from_one_process(trial, tiny, monkeypatch):
    monkeypatch.setenv(*next(iter(EAGER.items())))
    rlsd = {"objective": {"name": f"{ROOT}/examples/rlsd.py:Rlsd", "sampler_mask": "sequence"}}
    for layer in (rlsd, {"train": {"optimizer": "muon"}}):
        run = trial(VLLM, {"train": {"steps": 2}}, layer, model=tiny("wide"))
        assert oneloop.run(run.config) == run.out
        assert max(gaps(run)) < 1e-3 and all(line["grad_norm"] > 0 for line in run.metrics())


def test_phases_stops_padding_rows_and_the_prefix_cache(trial, tiny):
    """Prompts are long enough to fill cache blocks, and come back every step. The head is tied and padded."""
    phases = [{"name": "full"}, {"name": "sft", "objective": {"name": "sft"}}, {"name": "lora", "model": {"lora": {}}}]
    task = {"system_prompt": "A long preamble. " * 20, "stop": list("aeiouAEIOU"), "eval_file": "train.jsonl"}
    settings = {"task": task, "phases": phases, "train": {"steps": 3}, "rollout": {"temperature": 0.6, "group_size": 8}}
    run = trial(VLLM, settings, model=tiny("wide")).run(world=2, env=EAGER)
    assert max(gaps(run, "full") + gaps(run, "lora")) < 1e-3

    model, samples = plain.load(run.model), run.samples(1, "full")
    assert plain.distance(run.gradient(), plain.gradient(model, plain.grpo_loss(model, samples, 0.6))) < 1e-4
    samples += run.samples(2, "full") + run.samples(3, "full")
    assert max(token for sample in samples for token in sample["completion_ids"]) < model.tokens
    assert len({tuple(sample["completion_ids"]) for sample in samples}) > 0.8 * len(samples)
    by_id = [s["completion_ids"][-1] in model.generation_config.eos_token_id for s in samples]
    vowels, tokenizer = set("aeiouAEIOU"), AutoTokenizer.from_pretrained(run.model)
    assert not any(vowels & set(tokenizer.decode(s["completion_ids"][:-1])) for s in samples)
    by_string = [bool(vowels & set(tokenizer.decode(s["completion_ids"][-1]))) for s in samples]
    assert any(by_id) and any(by_string) and any(s["truncated"] for s in samples)
    for sample, *reasons in zip(samples, by_id, by_string, strict=True):
        assert sample["truncated"] != any(reasons), sample


def test_skipping_the_sync_trips_the_alarm(trial, tiny):
    run = trial(VLLM, {"train": {"steps": 3}}, model=tiny("wide"))
    run.attempt(world=2, setup=[sync_only_once], env=EAGER).refused("rollout/logprob_gap", "stale weights")
    assert len(gaps(run)) == 1


def fail_in_the_third_sync():
    """Halfway through the weights, while the other rank waits in a gather."""
    from oneloop.engines.vllm.vllm_engine import VllmEngine

    reload, calls = VllmEngine._reload, itertools.count(1)

    def failing(self, weights):
        if next(calls) == 3 and os.environ["RANK"] == "1":
            weights = itertools.chain([next(weights), ("no.such.tensor", torch.zeros(1))], weights)
        reload(self, weights)

    VllmEngine._reload = failing


def test_an_engine_that_fails_on_one_rank_leaves_the_last_step(trial, tiny):
    run = trial(VLLM, {"train": {"steps": 3}, "rollout": {"vllm": {"sync_bucket_mib": 1}}}, model=tiny("wide"))
    outcome = run.attempt(world=2, setup=[fail_in_the_third_sync], env=EAGER)
    assert all(outcome.codes) and "no module or parameter named 'no'" in outcome.output, outcome.output
    assert [path.name for path in run.out.glob("checkpoints/*")] == ["step-2"]


def leave_a_tensor_out():
    from oneloop.engines.vllm import vllm_engine

    weights = vllm_engine.stock_weights
    vllm_engine.stock_weights = lambda *a: (pair for pair in weights(*a) if pair[0] != "model.norm.weight")


def test_an_incomplete_sync_raises(trial, tiny):
    outcome = trial(VLLM, model=tiny("wide")).attempt(setup=[leave_a_tensor_out], env=EAGER)
    assert outcome.codes == [1]
    assert "unwritten, such as model.norm.weight" in outcome.output


def sleep_as_on_a_gpu():
    """vLLM's sleep does nothing on the CPU. At level 2 on a GPU it loses the weights, so lose them here."""
    from vllm import LLM

    from oneloop.engines.vllm.vllm_engine import VllmEngine

    start, sleep = VllmEngine.__init__, LLM.sleep

    def sleepy(self, *arguments):
        start(self, *arguments)
        print("context", self.llm.llm_engine.model_config.max_model_len)

    def forget(self, level):
        sleep(self, level)
        self.apply_model(lambda model: [weight.data.zero_() for weight in model.parameters()])
        self.collective_rpc(
            lambda worker: [m.reset_lora(0) for m in worker.model_runner.lora_manager._adapter_manager.modules.values()]
        )
        print("<asleep>")

    VllmEngine.__init__, LLM.sleep = sleepy, forget


def test_a_small_adapter_in_bf16_survives_sleep(trial, tiny, tmp_path):
    adapter = plain.write_adapter(tmp_path / "adapter", tiny("wide"), size=0.02)
    settings = {
        "train": {"steps": 3, "precision": "bf16", "lr": 1e-4},
        "rollout": {"max_prompt_tokens": 100, "vllm": {"sleep": True}},
    }
    run = trial(VLLM, settings, model=adapter).run(setup=[sleep_as_on_a_gpu], env=EAGER)
    assert run.output.count("<asleep>") == 4 and "sleeps during the update" in run.output
    assert "context 112" in run.output
    base, samples = plain.load(tiny("wide")), run.samples()
    without_adapter = torch.cat([plain.logprobs(base, s) - torch.tensor(s["logprobs"]) for s in samples]).abs().mean()
    assert max(gaps(run)) < without_adapter / 4


def announce_what_moves():
    """The bytes that each sync gathers, and the number of tensors that it reloads."""
    from oneloop.engines.vllm.vllm_engine import VllmEngine

    load, all_gather, sizes = VllmEngine._load, torch.distributed.all_gather, []

    def gather(parts, own, **options):
        sizes.append(len(parts) * own.nbytes)
        return all_gather(parts, own, **options)

    def announced(self, network):
        sizes.clear()
        self.load_tracker.written.clear()
        load(self, network)
        print(f"<sync {len(sizes)} {sum(sizes)} {len(self.load_tracker.written)}>")

    VllmEngine._load, torch.distributed.all_gather = announced, gather


@pytest.mark.parametrize("how", ["auto", "merged"])
def test_a_lora_sync_moves_only_the_adapter_unless_it_is_merged(trial, tmp_path, how):
    """The base is fully sharded. The adapter has layers of several ranks and scales, and leaves some out."""
    base = write_model(tmp_path / "base", "wide", intermediate_size=2048)
    patterns = {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"v_proj": 3}, "use_rslora": True}
    adapter = made_by_peft(tmp_path / "adapter", base, target_modules=["q_proj", "v_proj", "up_proj"], **patterns)
    settings = {"train": {"steps": 3, "sharding": "full"}, "rollout": {"vllm": {"lora": how, "sync_bucket_mib": 1}}}
    run = trial(VLLM, settings, model=adapter).run(world=2, setup=[announce_what_moves], env=EAGER)
    syncs = [tuple(map(int, found)) for found in re.findall(r"<sync (\d+) (\d+) (\d+)>", run.output)]
    size = sum(weight.nbytes for weight in run.weights().values())
    assert len(syncs) == 6
    if how == "auto":  # The start-up probe has sent the base.
        assert set(syncs) == {(1, size, 0)}
    else:
        ((collectives, moved, written),) = set(syncs)
        assert collectives > 4 and moved > 20 * size and written > 0
    assert ("(LoRA as an adapter)" if how == "auto" else "(LoRA merged: rollout.vllm.lora says so)") in run.output
    assert "stays awake" in run.output and "Failed to load" not in run.output
    assert max(gaps(run)) < 1e-3
    line = run.metrics()[0]
    assert line["perf/trainer_memory_gib"] < line["perf/peak_memory_gib"]


def test_a_model_that_vllm_cannot_adapt_is_merged_and_the_run_says_so(trial, tmp_path):
    model = write_model(tmp_path / "gpt2", "gpt2", n_embd=128)
    run = trial(VLLM, {"model": {"lora": {"rank": 4}}, "train": {"steps": 2}}, model=model)
    run.attempt("rollout.vllm.lora=adapter", env=EAGER).refused("rollout.vllm.lora", "takes no adapter")
    assert "LoRA merged: vLLM's GPT2LMHeadModel takes no adapter" in run.run(env=EAGER).output
    assert max(gaps(run)) < 1e-3


def test_tensor_parallelism_in_one_run_after_another(trial, tiny):
    """Whatever the first leaves on the machine must not stop the second, which has an adapter.

    Both have flat weights, and the adapter's second sync repeats the copies that vLLM made in the first.
    """
    for lora in (None, {"rank": 4}):
        settings = {"train": {"steps": 2, "cuda_graph": True}, "rollout": {"vllm": {"tensor_parallel": 2}}}
        run = trial(VLLM, settings, {"model": {"lora": lora}}, model=tiny("wide"))
        assert max(gaps(run.run(world=2, env=EAGER))) < 1e-3
        assert "slower way" not in run.output and run.metrics()[-1]["perf/replayed_share"] == 1

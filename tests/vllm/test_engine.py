import os
import subprocess
import sys

import pytest
import torch
from transformers import AutoTokenizer

from tests.support import plain
from tests.support.models import FOR_VLLM, write_model
from tests.support.ranks import ROOT
from tests.support.runs import REWARDS
from tests.vllm.conftest import EAGER, VLLM

pytestmark = pytest.mark.vllm
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def gaps(run, phase=""):
    return [line["rollout/logprob_gap"] for line in run.metrics(phase) if line["step"]]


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


def sync_only_once():
    from oneloop.engines.vllm_engine import VllmEngine

    load = VllmEngine._load

    def once(self, network):
        load(self, network)
        VllmEngine._load = lambda *_: None

    VllmEngine._load = once


def test_skipping_the_sync_trips_the_alarm(trial, tiny):
    run = trial(VLLM, {"train": {"steps": 3}}, model=tiny("wide"))
    run.attempt(world=2, setup=[sync_only_once], env=EAGER).refused("rollout/logprob_gap", "stale weights")
    assert len(gaps(run)) == 1


def leave_a_tensor_out():
    from oneloop.models.network import Network

    weights = Network.stock_weights
    Network.stock_weights = lambda *a: (pair for pair in weights(*a) if pair[0] != "model.norm.weight")


def test_an_incomplete_sync_raises(trial, tiny):
    outcome = trial(VLLM, model=tiny("wide")).attempt(setup=[leave_a_tensor_out], env=EAGER)
    assert outcome.codes == [1]
    assert "unwritten, such as model.norm.weight" in outcome.output


def sleep_as_on_a_gpu():
    """vLLM's sleep does nothing on the CPU. At level 2 on a GPU it loses the weights, so lose them here."""
    from vllm import LLM

    from oneloop.engines.vllm_engine import VllmEngine

    start, sleep = VllmEngine.__init__, LLM.sleep

    def sleepy(self, *arguments):
        start(self, *arguments)
        self.can_sleep = True
        print("context", self.llm.llm_engine.model_config.max_model_len)

    def forget(self, level):
        sleep(self, level)
        self.apply_model(lambda model: [weight.data.zero_() for weight in model.parameters()])
        print("<asleep>")

    VllmEngine.__init__, LLM.sleep = sleepy, forget


def test_a_small_adapter_in_bf16_survives_sleep(trial, tiny, tmp_path):
    adapter = plain.write_adapter(tmp_path / "adapter", tiny("wide"), size=0.02)
    settings = {"train": {"steps": 3, "precision": "bf16", "lr": 1e-4}, "rollout": {"max_prompt_tokens": 100}}
    run = trial(VLLM, settings, model=adapter).run(setup=[sleep_as_on_a_gpu], env=EAGER)
    assert run.output.count("<asleep>") == 4
    assert "context 112" in run.output
    base, samples = plain.load(tiny("wide")), run.samples()
    without_adapter = torch.cat([plain.logprobs(base, s) - torch.tensor(s["logprobs"]) for s in samples]).abs().mean()
    assert max(gaps(run)) < without_adapter / 4


def test_tensor_parallelism_in_one_run_after_another(trial, tiny):
    """Whatever the first leaves on the machine must not stop the second."""
    for _ in range(2):
        run = trial(VLLM, {"train": {"steps": 2}, "rollout": {"vllm": {"tensor_parallel": 2}}}, model=tiny("wide"))
        assert max(gaps(run.run(world=2, env=EAGER))) < 1e-3


def repack_experts():
    """vLLM's CPU kernel repacks experts on the first load only, so a reload corrupts them. Make each a first."""
    from oneloop.engines.vllm_engine import VllmEngine

    load = VllmEngine._load

    def afresh(self, network):
        for module in self.model.modules():
            if hasattr(module, "w13_weight"):
                module.quant_method.moe_kernel = None
        load(self, network)

    VllmEngine._load = afresh


def test_a_mixture_of_experts(trial, tmp_path):
    model = write_model(tmp_path / "moe", "moe", moe_intermediate_size=64, **FOR_VLLM)
    assert max(gaps(trial(VLLM, {"train": {"steps": 2}}, model=model).run(setup=[repack_experts], env=EAGER))) < 1e-3

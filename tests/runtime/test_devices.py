"""What depends on the device and its precision, as far as a CPU can show it."""

import functools
import types

import pytest
import torch
from transformers import AutoModelForCausalLM

from oneloop.models.packed import attn_backend, kernel_trials, varlen
from oneloop.runtime.device import check_gpus_are_usable
from oneloop.runtime.errors import UserError
from tests.support.models import write_model
from tests.support.networks import network_of
from tests.support.ranks import in_group
from tests.support.runs import NO_EXPORT

H100 = "NVIDIA H100 80GB HBM3, 470.57.02"


@pytest.fixture
def nvidia_smi(tmp_path, monkeypatch):
    def install(says, status=0):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{says}'\nexit {status}\n")
        (tmp_path / "nvidia-smi").chmod(0o755)

    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    return install


@pytest.mark.parametrize(
    ("says", "status", "cuda", "cause"),
    [
        (H100, 0, None, "H100 80GB HBM3.*without CUDA"),
        (H100, 0, "13.0", r"CUDA 13\.0.*470\.57\.02.*too old"),
        ("Failed to initialize NVML: Driver/library version mismatch", 18, "13.0", "restart"),
    ],
)
def test_a_gpu_that_torch_cannot_use_stops_the_run(nvidia_smi, monkeypatch, says, status, cuda, cause):
    nvidia_smi(says, status)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    with pytest.raises(UserError, match=cause):
        check_gpus_are_usable()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    check_gpus_are_usable()


@pytest.mark.skipif(torch.version.cuda is not None, reason="the run would find a real GPU")
def test_the_trainer_asks_before_it_writes_and_a_login_node_passes(nvidia_smi, trial):
    nvidia_smi(H100)
    (run := trial(NO_EXPORT)).attempt(world=2).refused("without CUDA", 'CUDA_VISIBLE_DEVICES=""')
    assert not run.out.exists()
    assert "It should fit" in run.run("--dry-run").output
    nvidia_smi("No devices were found", 6)
    assert run.run().metrics()


@pytest.mark.parametrize("softcap", [False, True])
def test_in_bf16_the_sampler_agrees_under_biases_like_qwens(trial, tmp_path, softcap):
    """Key biases near 170 and query biases near 66, in the slowly turning halves of each head."""
    sizes = {"hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64}
    extra = (
        {
            "attention_bias": True,
            "tie_word_embeddings": False,
            "final_logit_softcapping": None,
            "attn_logit_softcapping": 1e5,
            "query_pre_attn_scalar": 64,
        }
        if softcap
        else {}
    )
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}, "initializer_range": 0.15}
    folder = write_model(tmp_path / "model", "gemma2" if softcap else "qwen2", **sizes | extra | rope)
    model = AutoModelForCausalLM.from_pretrained(folder)
    for layer in model.model.layers:
        layer.self_attn.k_proj.bias.data.view(-1, 32)[:, -3:] = 170
        layer.self_attn.q_proj.bias.data.view(-1, 32)[:, -3:] = 66
    model.save_pretrained(folder)
    run = trial(NO_EXPORT, {"train": {"precision": "bf16"}, "rollout": {"max_new_tokens": 24}}, model=folder).run()
    assert "attention sdpa" in run.output
    assert run.metrics()[0]["rollout/logprob_gap"] < 0.15


def newer_kernel_is_checked(file, flaw):
    """The kernels are stand-ins that torch's own registry activates. The first is broken."""
    active = []

    def register(name):
        if (name, flaw) == ("FA3", "AttributeError"):
            raise AttributeError("a library that it imports has changed")
        active.append(name)
        return types.SimpleNamespace(remove=active.clear)

    def no_backward(gradient):
        raise AssertionError("no backward pass on this GPU")

    def kernel(*inputs):
        output = varlen.sdpa(*inputs) * (active == ["FA4"] or flaw != "packed logits differ")
        if (active, flaw) == (["FA3"], "AssertionError") and output.requires_grad:
            output.register_hook(no_backward)
        return output

    for name in ("FA3", "FA4"):
        torch.nn.attention.register_flash_attention_impl(name, register_fn=functools.partial(register, name))
    attn_backend.newer_kernels, varlen.KERNELS["varlen"] = lambda device: ["FA3", "FA4"], kernel
    network = network_of(file, "train.attention=varlen")
    assert (network.attn_backend, torch.nn.attention.current_flash_attention_impl()) == ("varlen", "FA4")
    assert network.attn_note.startswith(f"FA3: {flaw}")


def test_newer_kernels_are_found_by_the_gpu_and_without_an_import(tmp_path, monkeypatch):
    (tmp_path / "flash_attn/cute").mkdir(parents=True)
    for file in ("flash_attn/__init__.py", "flash_attn_interface.py"):
        (tmp_path / file).write_text("raise AttributeError")
    monkeypatch.syspath_prepend(tmp_path)
    for major, expected in ((8, []), (9, ["FA3", "FA4"]), (10, ["FA4"])):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device, major=major: (major, 0))
        assert kernel_trials.newer_kernels(torch.device("cuda")) == expected


@pytest.mark.parametrize("flaw", ["packed logits differ", "AttributeError", "AssertionError"])
def test_a_newer_flash_attention_is_activated_if_it_gives_the_stock_logits(trial, flaw):
    in_group(newer_kernel_is_checked, trial().config, flaw)

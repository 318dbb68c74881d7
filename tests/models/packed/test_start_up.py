"""The start-up check of the packed pass, on two ranks: what it gathers, and a kernel that fails on one rank."""

import torch
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam

from oneloop.models.hf.model_spec import read_model_spec
from oneloop.models.loading import load_network
from oneloop.models.packed import attn_backend, varlen
from oneloop.plan.memory.choosing import plan_memory
from oneloop.plan.prepare import prepare_phase
from oneloop.runtime import ranks
from oneloop.settings.load import load_run
from tests.support import plain
from tests.support.models import write_model
from tests.support.networks import network_of
from tests.support.ranks import in_group

PAIRS = [([1, 2, 3, 4], [5, 6, 7]), ([1, 2, 3, 4], [8, 9])]


def watch_whole_weights():
    """The bytes of all gathered weights, after each one that FSDP gathers."""
    seen, totals, allocate = set(), [], FSDPParam.alloc_all_gather_outputs

    def allocate_and_count(weight):
        allocate(weight)
        seen.add(weight)
        totals.append(sum(output.untyped_storage().size() for each in seen for output in each.all_gather_outputs))

    FSDPParam.alloc_all_gather_outputs = allocate_and_count
    return totals


def start_up_stays_within_the_plan(file):
    (config,) = load_run(file, []).phases
    spec = prepare_phase(config, read_model_spec(config.model))
    plan, totals = plan_memory(spec), watch_whole_weights()
    network = load_network(spec.model, config, plan.choices)
    assert (network.attn_backend, network.last_layer_skips_inner) == ("sdpa", True)
    whole_model = sum(weight.nbytes for weight in network.parameters())
    assert 0 < max(totals) <= plan.gathered < whole_model / 2


def test_fully_sharded_the_start_up_holds_no_more_whole_weights_than_the_plan_counts(trial, tmp_path):
    """With LoRA the plan's figure is weights alone, and leaves no room that is meant for gradients."""
    folder = write_model(tmp_path / "model", "qwen2", num_hidden_layers=10)
    run = trial({"model": {"lora": {"rank": 1}}, "train": {"sharding": "full"}}, model=folder)
    in_group(start_up_stays_within_the_plan, run.config, world=2)


def ranks_agree_to_pass_over_a_kernel(file, sharding):
    def kernel_that_fails(when):
        def kernel(query, *others):
            is_alone = len(query) == 2
            if ranks.rank() == 1 and when == ("alone" if is_alone else "in the model"):
                raise RuntimeError("no kernel for this GPU")
            output = varlen.sdpa(query, *others)
            return -output if ranks.rank() == 1 and when == "silently" else output

        return kernel

    attn_backend._candidates = lambda *_: ["flash-attn", "varlen", "sdpa"]
    varlen.KERNELS["flash-attn"] = kernel_that_fails("alone")
    for when, note in (("in the model", "no kernel for this GPU"), ("silently", "packed logits differ")):
        varlen.KERNELS["varlen"] = kernel_that_fails(when)
        network = network_of(file, f"train.sharding={sharding}")
        of_flash, of_varlen = network.attn_note.split("; ")
        assert network.attn_backend == "sdpa" and "no kernel for this GPU" in of_flash and note in of_varlen

    logits, model = network.forward_packed(PAIRS, lambda states, head: head(states)), plain.load(network.spec.base)
    logits.square().mean().backward()
    loss = torch.cat([plain.logits(model, *pair) for pair in PAIRS]).square().mean()
    gradient = {name: ranks.full_tensor(weight.grad) for name, weight in network.trainable_parameters().items()}
    assert plain.distance(gradient, plain.gradient(model, loss)) < 1e-4


def ranks_agree_under_either_sharding(file):
    for sharding in ("full", "gathered"):
        ranks_agree_to_pass_over_a_kernel(file, sharding)


def test_a_kernel_that_fails_on_one_rank_is_passed_over_on_all(trial):
    in_group(ranks_agree_under_either_sharding, trial().config, world=2)

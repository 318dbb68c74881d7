"""`train.cuda_graph`, on the CPU's stand-in for a graph. In `make test-gpu` the same tests capture real ones."""

import gc
import random
import weakref

import pytest
import torch
from transformers import Qwen2Config

from oneloop.models.graphs import replay
from oneloop.models.graphs.fixed_shapes import PackSize
from oneloop.plan.memory.choosing import plan_run
from oneloop.plan.memory.hardware import GIB, Hardware
from oneloop.plan.prepare import prepare_run
from oneloop.runtime import ranks
from oneloop.settings.load import load_run
from tests.support import flash_on_cpu, on_gpu, plain
from tests.support.models import write_model
from tests.support.networks import network_of
from tests.support.packs import flat, random_episodes, random_pairs
from tests.support.ranks import ROOT, in_group
from tests.support.runs import NO_EXPORT

pytestmark = pytest.mark.compile
REPLAYED = {"train": {"cuda_graph": True}}
SELF_DISTILL = {"name": "self_distill", "context": "reference"}


def loss_of(logits):
    return (logits.float().log_softmax(-1)[:, :3] * torch.tensor([1.0, -2.0, 0.5], device=logits.device)).sum()


def backward(network, rows):
    network.zero_grad()
    network.forward_packed(rows, lambda states, head: loss_of(head(states))).backward()
    return {name: ranks.full_tensor(gradient).cpu() for name, gradient in network.gradients().items()}


def plain_gradient(model, rows_of_each_rank):
    """FSDP takes the mean over the ranks."""
    pairs = [pair for rows in rows_of_each_rank for pair in flat(rows)]
    return plain.gradient(model, sum(loss_of(plain.logits(model, *pair)) for pair in pairs) / len(rows_of_each_rank))


def twenty_packs_on_one_capture(file, base, adapter):
    network, model = network_of(file), plain.load(base, adapter)
    network.replay.sizes.known += [PackSize(tokens=192, keys=1024, segments=40, longest=256)] * 4
    rng, calls = random.Random(0), []
    backward(network, random_pairs(rng))
    network.model.get_input_embeddings().register_forward_hook(lambda *_: calls.append("Python ran"))
    for number in range(20 // ranks.world_size()):  # Each rank takes one pack a round.
        rows = [(random_episodes if number % 2 else random_pairs)(rng) for _ in range(ranks.world_size())]
        gradient = backward(network, rows[ranks.rank()])
        if number % ranks.world_size() == ranks.rank():
            assert plain.distance(gradient, plain_gradient(model, rows)) < 1e-4
    assert not calls and network.take_step_counts()["perf/replayed_share"] == 1


def twenty_packs_with_each(cases):
    for case in cases:
        twenty_packs_on_one_capture(*case)


@pytest.mark.parametrize("world", [1, 2])
def test_one_capture_gives_the_plain_gradient_on_twenty_other_packs(trial, tiny, adapter, world):
    """With an adapter, and with full weights whose head is the embedding."""
    cases = [(trial(REPLAYED, model=own or tiny()).config, tiny(), own) for own in (adapter, None)]
    in_group(twenty_packs_with_each, cases, world=world)


def test_padding_is_sound_under_torchs_varlen_attn(trial, tmp_path):
    """With a sliding window. The kernel's stand-in gives NaN wherever FlashAttention would write nothing."""
    on_gpu.skip_in_gpu_suite("FlashAttention needs bf16")
    folder = write_model(tmp_path / "model", "gemma2", attn_logit_softcapping=None)
    run = trial(NO_EXPORT, REPLAYED, {"train": {"attention": "varlen", "micro_batch_tokens": 90}}, model=folder)
    run.run(setup=[flash_on_cpu.install])
    assert "attention varlen" in run.output and run.metrics()[0]["perf/replayed_share"] == 1
    model = plain.load(run.model)
    assert plain.distance(run.gradient(), plain.gradient(model, plain.grpo_loss(model, run.samples()))) < 1e-4


def read_a_value():
    """It changes nothing, but no graph can hold it."""
    embed = torch.nn.Embedding.forward
    torch.nn.Embedding.forward = lambda self, ids: embed(self, ids) * (1 + 0 * int(ids[0, 0]))


def keep_the_hosts_positions():
    """On the last rank the pass takes its positions from an array, of which a graph keeps those that it first saw."""
    fixed_pass, pad, latest = replay.fixed_pass, replay.pad, {}

    def pad_and_note(*arguments):
        padded = pad(*arguments)
        latest["positions"] = padded.positions_N.clone()
        return padded

    def pass_with_noted_positions(network, inputs, longest):
        if ranks.rank() == ranks.world_size() - 1:
            inputs = inputs._replace(positions_N=latest["positions"])
        return fixed_pass(network, inputs, longest)

    replay.pad, replay.fixed_pass = pad_and_note, pass_with_noted_positions


def run_out_of_memory_after_start_up():
    capture = replay.Replay._capture_on_padding

    def capture_or_fail(self, size, weights):
        if ranks.rank() == ranks.world_size() - 1 and self.network.replay:
            raise torch.OutOfMemoryError("no room for this graph")
        return capture(self, size, weights)

    replay.Replay._capture_on_padding = capture_or_fail


@pytest.mark.parametrize(
    ("fault", "world", "said", "share"),
    [
        (read_a_value, 1, "no CUDA graphs (the pass cannot be captured", None),
        (keep_the_hosts_positions, 1, "no CUDA graphs (a replay differs from the eager pass", None),
        (run_out_of_memory_after_start_up, 2, "rank 1 runs without CUDA graphs from now on, since", 0.5),
    ],
)
def test_a_graph_that_fails_its_check_is_named_and_the_step_runs_eagerly(trial, fault, world, said, share):
    run = trial(NO_EXPORT, REPLAYED).run(world=world, setup=[fault])
    assert said in run.output and run.metrics()[0].get("perf/replayed_share") == share
    model = plain.load(run.model)
    assert plain.distance(run.gradient(), plain.gradient(model, plain.grpo_loss(model, run.samples()))) < 1e-4


@pytest.mark.parametrize(
    ("layer", "name", "world"),
    [
        ({"objective": {"kl_beta": 0.5}, "train": {"minibatches": 2, "micro_batch_tokens": 70}}, "gemma2", 1),
        ({"objective": {"name": f"{ROOT}/examples/high_entropy.py:HighEntropy"}, "model": {"lora": {}}}, "moe", 1),
        ({"objective": SELF_DISTILL | {"teacher": "frozen_base"}, "model": {"lora": {}}}, "qwen2", 1),
        ({"objective": SELF_DISTILL, "train": {"activation_checkpointing": True}}, "qwen3", 2),
    ],
    ids=["kl and minibatches", "a user's loss", "the base as teacher", "ema teacher and recomputation"],
)
def test_a_replayed_run_takes_the_steps_of_an_eager_one(trial, tiny, layer, name, world):
    """The second step shows that the graphs see new weights, and any other weights that trade places with them."""
    eager, replayed = (
        trial(NO_EXPORT, layer, {"train": {"steps": 2, "lr": 1e-3, "cuda_graph": setting}}, model=tiny(name))
        for setting in (False, True)
    )
    assert "no CUDA graphs (train.cuda_graph is false)" in eager.run(world=world).output
    assert "CUDA graphs for micro-batches of up to" in replayed.run(world=world).output
    assert [line["perf/replayed_share"] for line in replayed.metrics()] == [1, 1]
    assert "perf/replayed_share" not in eager.metrics()[0]
    last = 2 * layer.get("train", {}).get("minibatches", 1)
    assert plain.distance(replayed.gradient(last), eager.gradient(last)) < 1e-4


def two_passes_before_a_backward_pass(file):
    network = network_of(file)
    first, _ = (network.forward_packed([([1, 2], [3, 4])], lambda states, head: states.sum()) for _ in range(2))
    with pytest.raises(RuntimeError, match="these are gone"):
        first.backward()


def test_a_backward_pass_whose_activations_were_overwritten_raises(trial):
    in_group(two_passes_before_a_backward_pass, trial(REPLAYED).config)


def a_kept_loss_and_a_rank_without_rows(file):
    network = network_of(file)
    network.forward_packed([], lambda states, head: states.sum()).backward()
    assert not network.replay.sizes.known
    loss = network.forward_packed([([1, 2], [3, 4])], lambda states, head: states.sum())
    loss.backward()
    passes = network.replay.forward_passes
    network.forward_packed([], lambda states, head: states.sum()).backward()
    assert network.replay.forward_passes == passes + 1
    (graphs,) = map(weakref.ref, network.replay._graphs.values())
    network.replay.drop_graphs()
    gc.collect()
    assert graphs() is None and loss.grad_fn


def test_a_rank_without_rows_takes_no_size_and_a_kept_loss_keeps_no_graph(trial):
    in_group(a_kept_loss_and_a_rank_without_rows, trial(REPLAYED).config)


QWEN2_5 = {"hidden_size": 1536, "intermediate_size": 8960, "num_hidden_layers": 28, "vocab_size": 151936}
QWEN2_5 |= {"num_attention_heads": 12, "num_key_value_heads": 2, "tie_word_embeddings": True}


def test_the_plan_replays_small_steps_that_fit_and_says_why_not_otherwise(trial, tmp_path):
    Qwen2Config(**QWEN2_5).save_pretrained(tmp_path / "model")
    shape = {"rollout": {"group_size": 8, "max_new_tokens": 24}, "train": {"prompts_per_step": 32}}
    on_gpu.skip_in_gpu_suite("it only plans, and does so for bf16 and vLLM")
    run = trial(shape, {"model": {"lora": {}}}, model=tmp_path / "model")

    def plan(*overrides, gib=80):
        specs = prepare_run(load_run(run.config, list(overrides)), dry_run=True)
        return plan_run(specs, Hardware(gib * GIB, 8))[0]

    replayed, eager = plan(), plan("train.cuda_graph=false")
    assert replayed.choices.replay_tokens == 4 * (1024 + 8 * 24) and replayed.vllm == eager.vllm
    kept_by_the_mlps = replayed.choices.replay_tokens * 28 * 3 * 8960 * 2
    assert kept_by_the_mlps < replayed.graphs < eager.activations + GIB and eager.graphs == 0
    assert replayed.sampling_peak - eager.sampling_peak == pytest.approx(replayed.graphs)
    assert replayed.update_peak - eager.update_peak == pytest.approx(replayed.graphs)
    tight = plan(gib=44)
    assert 0 < tight.choices.replay_tokens < replayed.choices.replay_tokens and not tight.problems()
    reasons = {
        "train.sharding=full": "fully sharded",
        "train.optimizer=muon": "adamw",
        "train.precision=fp32": "without FlashAttention",
        "train.attention=sdpa": "without FlashAttention",
        "train.attention=padded train.cuda_graph=true": "padded rows",
        "model.lora=null rollout.max_new_tokens=2048": "large enough",
        "rollout.vllm.gpu_memory_utilization=0.85": "do not fit",
    }
    for overrides, reason in reasons.items():
        choices = plan(*overrides.split()).choices
        assert choices.replay_tokens == 0 and reason in choices.why_no_replay

"""The sharded network and the built-in engine, on real ranks."""

from collections import Counter

import pytest
import torch

from oneloop.engines.builtin import decoding
from oneloop.engines.builtin.torch_engine import TorchEngine
from oneloop.engines.engine import Request, Sampling
from oneloop.models.whole_weights import stock_weights
from oneloop.runtime import ranks
from tests.support import plain
from tests.support.networks import network_of
from tests.support.ranks import in_group

PAIRS = [([1, 2, 3, 4], [5, 6, 7]), ([1, 2, 3, 4], [8, 9]), ([10, 11], [12, 13])]


def logits_of(network, pairs=PAIRS):
    return network.forward_packed(pairs, lambda states, head: head(states))


def passes_without_gradient_hide_nothing(file):
    network = network_of(file, "train.sharding=full")
    assert network.model.lm_head.weight is network.model.model.embed_tokens.weight
    optimizer = torch.optim.SGD(network.parameters(), lr=0.1)
    logits_of(network).square().mean().backward()
    with torch.no_grad():
        logits_of(network)
    TorchEngine(8, 100).generate(network, [Request([1, 2], 0)] * ranks.rank(), Sampling(4, 1.0, frozenset()))
    assert all(weight.grad is not None for weight in network.parameters())
    optimizer.step()

    model = plain.load(network.spec.base)
    torch.cat([plain.logits(model, *pair) for pair in PAIRS]).square().mean().backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    with torch.no_grad():
        after = logits_of(network)
        torch.testing.assert_close(after, torch.cat([plain.logits(model, *p) for p in PAIRS]), atol=1e-4, rtol=1e-4)
        edited = logits_of(network, [PAIRS[0], ([1, 2, 3, 4], [99, 9]), ([98, 97], [96, 13])])
    assert after[:3].equal(edited[:3]) and not after[3:].equal(edited[3:])


def test_a_pass_between_backward_and_step_hides_nothing_and_neighbours_do_not_leak(trial):
    in_group(passes_without_gradient_hide_nothing, trial().config, world=2)


def syncs_leave_the_base_alone(file, base, adapter, sharding):
    network, model = network_of(file, f"train.sharding={sharding}"), plain.load(base, adapter)
    for name, weight in model.named_parameters():
        if "lora_" not in name:
            weight.data = weight.data.bfloat16().float()  # as the trainer holds it
    expected = model.merge_and_unload().state_dict()  # with the tied head
    before = {name: ranks.local_shard(weight).clone() for name, weight in network.named_parameters()}
    assert {weight.dtype for weight in before.values()} == {torch.bfloat16, torch.float32}
    for _ in range(3):
        torch.testing.assert_close(
            dict(stock_weights(network.model, torch.float32, bucket_bytes=9000)), dict(expected), atol=1e-6, rtol=0
        )
        assert all(ranks.local_shard(weight).equal(before[name]) for name, weight in network.named_parameters())


@pytest.mark.parametrize("sharding", ["gathered", "full"])
def test_a_sync_sends_every_merged_tensor_and_leaves_the_base_bit_identical(trial, tiny, adapter, sharding):
    """Merging into a bf16 base and back would change it in the first sync."""
    file = trial({"train": {"precision": "bf16"}}, model=adapter).config
    in_group(syncs_leave_the_base_alone, file, tiny(), adapter, sharding, world=3)


def sampling_follows_the_model(file):
    network = network_of(file)
    model, engine, prompt = plain.load(network.spec.base), TorchEngine(4000, 100), [1, 2, 3]
    requests = [Request(prompt, seed) for seed in range(4000)]
    expected = (plain.logits(model, prompt, [0])[0] / 0.5).softmax(-1).detach()

    def drawn(**cut):
        return Counter(c.ids[0] for c in engine.generate(network, requests, Sampling(1, 0.5, frozenset(), **cut)))

    counts = drawn()
    assert max(counts) < model.tokens < network.model.config.vocab_size
    assert max(abs(counts[token] / 4000 - float(p)) for token, p in enumerate(expected)) < 0.02
    ranked, order = expected.sort(descending=True)
    assert set(drawn(top_k=3)) == set(order[:3].tolist())
    assert set(drawn(top_p=float(ranked[:4].sum()) + 1e-3)) == set(order[:5].tolist())

    (greedy,) = engine.generate(network, requests[:1], Sampling(70, 0.0, frozenset()))
    assert plain.logits(model, prompt, list(greedy.ids)).argmax(-1).tolist() == list(greedy.ids)
    assert greedy.truncated


def test_sampling_follows_the_model_and_never_draws_a_padding_row(trial, tiny):
    in_group(sampling_follows_the_model, trial(model=tiny("wide")).config)


def decoding_does_no_spare_work(file):
    network, shapes = network_of(file), []
    network.model.model.embed_tokens.register_forward_hook(lambda _, inputs, __: shapes.append(inputs[0].numel()))
    requests = [Request(prompt, seed) for prompt in ([1, 2, 3, 4, 5], [6, 7]) for seed in range(len(prompt), 12)]
    sampling = Sampling(decoding.CACHE_BLOCK + 5, 1.0, frozenset(range(200, 210)), stop_strings=("a", "zz"))
    together = TorchEngine(100, 100).generate(network, requests, sampling)
    lengths = [len(completion.ids) for completion in together]
    assert shapes == [7] + [sum(length > done for length in lengths) for done in range(1, max(lengths))]
    for ids, _, truncated, _ in together:
        assert not {*ids[:-1]} & {*range(200, 210), *network.spec.tokenizer.encode("a")}
        tail = network.spec.tokenizer.decode(ids[-2:])
        assert truncated != (ids[-1] in sampling.stop_ids or "a" in tail or "zz" in tail)
    assert [c.ids for c in TorchEngine(3, 100).generate(network, requests, sampling)] == [c.ids for c in together]
    assert shapes.count(5) >= 3  # the smaller batches each prefilled the long prompt


def test_one_prefill_per_group_and_finished_samples_leave_the_batch(trial, tiny):
    in_group(decoding_does_no_spare_work, trial(model=tiny("gemma2")).config)


def decoding_skips_only_fsdps_hooks(file):
    network, calls = network_of(file, "train.sharding=full"), []
    network.model.model.layers[0].register_forward_hook(lambda *_: calls.append("own"))

    def fsdp_ran(work):
        with torch.profiler.profile() as trace:
            work()
        return any(event.name.startswith("FSDP::pre_forward") for event in trace.events())

    requests, sampling = [Request([1, 2], 0)], Sampling(4, 1.0, frozenset())
    assert not fsdp_ran(lambda: TorchEngine(8, 100).generate(network, requests, sampling))
    assert len(calls) == 4
    assert fsdp_ran(lambda: logits_of(network))


def test_decoding_skips_fsdps_hooks_and_keeps_the_users(trial):
    in_group(decoding_skips_only_fsdps_hooks, trial().config)


def announce_reads():
    from oneloop.models.hf import weight_files

    read = weight_files.read_base_weights
    weight_files.read_base_weights = lambda *source: print(f"<read by {ranks.rank()}>") or read(*source)


def test_only_the_first_rank_opens_the_weights(trial):
    output = trial().run(world=2, setup=[announce_reads]).output
    assert (output.count("<read by"), output.count("<read by 0>")) == (1, 1)


@pytest.mark.parametrize("lora", [None, {"rank": 2, "targets": ["q_proj"]}])
def test_tiny_updates_accumulate_in_fp32_under_bf16(trial, lora):
    run = trial(
        {"objective": {"name": "sft"}, "model": {"lora": lora}, "train": {"precision": "bf16", "lr": 1e-6, "steps": 4}}
    )
    weights = run.run().weights()
    if lora:
        assert {name.split(".")[-3] for name in weights} == {"q_proj"}
    moved = weights[next(name for name in weights if "lora_B" in name)] if lora else weights["model.norm.weight"] - 1
    assert moved.abs().median().item() == pytest.approx(4e-6, rel=0.1)

"""What a step costs a GPU beside its arithmetic. These counts are the same on any device."""

import contextlib
import dataclasses
import json
from collections import Counter

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.flop_counter import FlopCounterMode
from transformers import Qwen2Config

from oneloop import Example, Sample, train
from oneloop.models import loading, lora
from oneloop.models.hf.model_spec import read_model_spec
from oneloop.models.hf.scratch import byte_tokenizer
from oneloop.models.network import Network
from oneloop.models.whole_weights import adapter_weights, stock_weights
from oneloop.settings.choices import Choices
from oneloop.settings.schema import ModelConfig
from tests.support import plain
from tests.support.models import write_model
from tests.support.networks import network_of
from tests.support.pool import in_pool
from tests.support.ranks import Ranks, in_group
from tests.support.runs import NO_EXPORT, reward, write_jsonl

# `torch.tensor` copies a list to the device, which waits too. On the CPU, it and `tolist` leave no event of their own.
UNTRACED = {"tolist": torch.Tensor, "new_tensor": torch.Tensor, "tensor": torch}
WAITS = {"aten::item", "aten::nonzero", "aten::bincount", "aten::masked_select", "aten::_unique2", *UNTRACED}
QWEN2_5 = {"hidden_size": 1536, "intermediate_size": 8960, "num_hidden_layers": 28, "vocab_size": 151936}
QWEN2_5 |= {"num_attention_heads": 12, "num_key_value_heads": 2, "tie_word_embeddings": True}


@contextlib.contextmanager
def tracing_more():
    # torch notes once which functions obey `with torch.device(...)`. Were it to note the wrappers, later runs on
    # these ranks would load models wrongly.
    with torch.device("meta"):
        torch.empty(0)
    with pytest.MonkeyPatch.context() as patches:
        for name, owner in (UNTRACED | {"_swap": Network}).items():
            patches.setattr(owner, name, torch.profiler.record_function(name)(getattr(owner, name)))
        yield


def counts_of_update(run, budget):
    """Of rank 0 of two, with six prompts. Each group takes over 100 tokens, and under 170."""
    rows = [{"prompt": f"{n} " * 50, "completion": "Yes.", "number": n % 2} for n in range(6)]
    write_jsonl(run.data, rows)
    settings = [f"train={{prompts_per_step: 6, micro_batch_tokens: {budget}}}", f"output_dir={run.out / str(budget)}"]
    settings.append("rollout={group_size: 2, max_new_tokens: 3}")  # The profiler's cost grows with each operator.
    in_pool(train.main, [str(run.config), "log.profile_step=1", *settings], 2, run.folder, tracing_more).succeeded()
    events = json.loads((run.out / f"{budget}/profile/step-1-rank-0.json").read_text())["traceEvents"]
    (update,) = (event for event in events if event.get("name") == "time/update")
    names = Counter(e["name"] for e in events if "dur" in e and 0 <= e["ts"] - update["ts"] <= update["dur"])
    collectives = {name: count for name, count in names.items() if name.startswith("c10d::")}
    waits = {name: names[name] for name in WAITS}
    return names["autograd::engine::evaluate_function: StackBackward0"], collectives, waits, names["_swap"]


@pytest.mark.parametrize(
    ("layer", "swaps"),
    [
        ({}, 0),
        ({"objective": {"loss": "gspo", "kl_beta": 0.1}, "model": {"lora": {}}, "train": {"precision": "bf16"}}, 2),
        ({"objective": {"name": "self_distill", "context": "reference"}}, 2),
        ({"objective": {"name": "routed", "mode": "opsd_only", "teacher": "trust_region"}}, 2),
    ],
    ids=["grpo", "lora, kl, gspo", "ema teacher", "routed"],
)
def test_three_micro_batches_take_the_collectives_and_waits_of_one(trial, layer, swaps):
    run = trial(NO_EXPORT, reward("noise"), layer)
    (one, *cost_of_one), (three, *cost_of_three) = (counts_of_update(run, budget) for budget in (8192, 170))
    assert (one, three) == (1, 3)
    assert cost_of_one == cost_of_three
    collectives, waits, swapped = cost_of_three
    assert (waits["tolist"], swapped) == (1, swaps)
    reductions = sum(count for name, count in collectives.items() if "reduce_scatter" in name)
    assert reductions == (1 if "model" in layer else 3)  # the adapter at once, or two layers and the root


def test_fully_sharded_the_collectives_grow_and_the_waits_do_not(trial, tiny):
    """This model's attention gathers keys, as all do on a GPU."""
    run = trial(NO_EXPORT, {"train": {"sharding": "full"}}, model=tiny("gemma2"))
    (_, one, waits, _), (_, three, more_waits, _) = (counts_of_update(run, budget) for budget in (8192, 170))
    assert sum(three.values()) - sum(one.values()) >= 2 * 3 * 2 and waits == more_waits


def count_syncs(folder):
    """As rank 0 of 8, with weights that have no memory."""
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=8)
    sizes = []
    dist.all_gather = lambda parts, own, group: sizes.append(8 * own.nbytes)

    def collectives(stream):
        sizes.clear()
        return sum(1 for _ in stream), len(sizes), sum(sizes)

    for adapter, sharding in ((None, "gathered"), ({}, "gathered"), ({}, "full")):
        spec = read_model_spec(ModelConfig(path=str(folder), lora=adapter))
        model = spec.skeleton()
        if spec.lora:
            lora.inject(model, spec.lora)
        loading._shard(Network(model, spec, torch.bfloat16, Choices(sharding), True), loading._mesh(8))
        for dtype in (torch.bfloat16, torch.float32):
            tensors, count, moved = collectives(stock_weights(model, dtype))
            assert tensors == 339 and 1 <= count <= 16
            assert sorted(sizes)[-2:][0] <= 2**29  # the embedding alone may be over the bucket
            base = 1.5437e9 * dtype.itemsize * (not spec.lora or sharding == "full")
            assert moved == pytest.approx(base + 4 * 36.93e6 * bool(spec.lora), rel=1e-3)
        if spec.lora:
            assert collectives(adapter_weights(model))[:2] == (28 * 7 * 2, 1)


def test_a_sync_of_qwen2_5_takes_few_collectives_and_gathers_nothing_twice(tmp_path):
    Qwen2Config(**QWEN2_5).save_pretrained(tmp_path)
    byte_tokenizer([]).save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").touch()
    Ranks(count_syncs, tmp_path).wait().succeeded()


def counted_flops(file):
    """One row of 300 tokens, of which 100 predict. torch counts the matmuls, and a triangle's area is the attention."""
    network, pairs = network_of(file), [([1] * 201, [2] * 100)]
    counts, config = [], network.model.config
    for network.last_layer_skips_inner in (False, True):
        with FlopCounterMode(display=False) as counter:
            network.forward_packed(pairs, lambda states, head: head(states)).sum().backward()
        counts.append((counter.get_total_flops(), 1e12 * network.take_step_counts()["perf/update_tflop"]))
    (whole, reported), (skipping, reported_skipping) = counts
    attention, skipped = (12 * 32 * pairs for pairs in (2 * 300 * 301 / 2, 200 * 201 / 2))
    assert reported == pytest.approx(whole + attention, rel=0.01)
    layer = (whole - 6 * 100 * config.vocab_size * 32) / 2
    assert whole - skipping > 0.7 * layer * 200 / 300
    assert reported_skipping == pytest.approx(skipping + attention - skipped, rel=0.01)


@pytest.mark.parametrize("name", ["qwen3", "moe"])
def test_flops_count_attention_and_only_the_experts_at_work_and_the_last_layer_skips_most(trial, tiny, name):
    in_group(counted_flops, trial(model=tiny(name)).config, setup=[experts_by_plain_matmuls])


def counted_flops_of_a_hybrid(file):
    """torch counts the linear layers. A state of 4 heads of 64 x 64 is read twice and written once for each token."""
    network = network_of(file)
    network.last_layer_skips_inner = False
    with FlopCounterMode(display=False) as counter:
        network.forward_packed([([1] * 201, [2] * 100)], lambda states, head: head(states)).sum().backward()
    counts = counter.get_flop_counts()["Global"]
    linear = counts[torch.ops.aten.mm] + counts.get(torch.ops.aten.addmm, 0)
    expected = linear + 12 * 128 * 300 * 301 / 2 + 300 * 3 * 6 * 4 * 64 * 64
    assert 1e12 * network.take_step_counts()["perf/update_tflop"] == pytest.approx(expected, rel=0.01)


def test_flops_count_a_recurrence_and_shared_experts_and_no_vision_tower(trial, published):
    config = trial(model=published("Qwen3.5-MoE")).config
    in_group(counted_flops_of_a_hybrid, config, setup=[experts_by_plain_matmuls])


def experts_by_plain_matmuls():
    from oneloop.models.hf.model_spec import ModelSpec

    def skeleton(self, build=ModelSpec.skeleton):
        model = build(self)
        model.config._experts_implementation = "eager"
        return model

    ModelSpec.skeleton = skeleton


def announce_decoding():
    from oneloop.data.chat.alignment import Aligner
    from oneloop.data.chat.chat_format import ChatFormat

    for owner, name in ((ChatFormat, "decode"), (Aligner, "translate")):
        run = getattr(owner, name)
        setattr(owner, name, lambda self, ids, run=run: print(f"<{run.__name__}>") or run(self, ids))


def test_each_sample_is_decoded_and_translated_by_one_rank(trial, tmp_path):
    teacher = write_model(tmp_path / "teacher", "gpt2", tokenizer=byte_tokenizer(["ello", "is"]))
    run = trial(NO_EXPORT, {"objective": {"name": "distill", "teacher": {"path": teacher}, "on_policy_fraction": 1}})
    output = run.run(world=2, setup=[announce_decoding]).output
    assert output.count("<decode>") == output.count("<translate>") == len(run.samples()) == 16


def test_a_subclass_of_sample_with_slots_is_refused():
    @dataclasses.dataclass
    class Noted(Sample):
        note: str = ""

    sample = Noted(Example(""), "", [1], [2, 3], "", [-1.0, -2.0])
    assert (sample.length, sample.stored.logprobs) == (2, [-1.0, -2.0])
    with pytest.raises(TypeError, match="Remove slots=True"):
        dataclasses.dataclass(slots=True)(type("Slotted", (Sample,), {}))


LOOKS = """
from array import array
from oneloop.losses.grpo import Grpo

class Looks(Grpo):
    def rows(self, groups):
        rows = super().rows(groups)
        for sample in (row.sample for row in rows):
            assert type(sample.stored.completion_ids) is type(sample.stored.logprobs) is array, "the loop made a list"
            assert type(sample.completion_ids) is type(sample.logprobs) is list
            del sample.completion_ids[3:], sample.logprobs[3:]
        return super().rows(groups)
"""


def test_samples_are_arrays_until_user_code_reads_them_as_lists_that_it_may_edit(trial):
    run = trial(NO_EXPORT, {"objective": {"name": "looks.py:Looks"}})
    (run.folder / "looks.py").write_text(LOOKS)
    model, samples = plain.load(run.model), run.run(world=2).samples()
    assert max(len(sample["completion_ids"]) for sample in samples) == 3
    assert plain.distance(run.gradient(), plain.gradient(model, plain.grpo_loss(model, samples))) < 1e-4

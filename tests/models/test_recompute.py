"""Selective activation checkpointing: what it repeats, what it frees, and that the gradient is the same."""

from collections import Counter

import pytest
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support import plain
from tests.support.models import write_model
from tests.support.networks import network_of
from tests.support.ranks import in_group

SELECTIVE = {"train": {"activation_checkpointing": "selective"}}


@pytest.mark.parametrize(
    ("name", "world"), [("qwen2", 2), ("gemma2", 1), ("gpt2", 1), ("moe", 1), ("lfm2", 1), ("lora", 2)]
)
def test_the_gradient_is_the_plain_one(trial, tiny, adapter, name, world):
    run = trial(SELECTIVE, model=adapter if name == "lora" else tiny(name)).run(world=world)
    model = plain.load(tiny(), adapter) if name == "lora" else plain.load(run.model)
    assert plain.distance(run.gradient(), plain.gradient(model, plain.grpo_loss(model, run.samples()))) < 1e-4


def test_in_bf16_the_gradient_is_that_without_it(trial):
    on, off = (trial(layer, {"train": {"precision": "bf16"}}).run() for layer in (SELECTIVE, {}))
    assert plain.distance(on.gradient(), off.gradient()) < 1e-6


class Operators(TorchDispatchMode):
    """Counts what really runs: a kept result never reaches it."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.counts[operator.name()] += 1
        return operator(*args, **kwargs or {})


def repeats_only_cheap_work(file):
    counts = {}
    for setting in ("false", "selective", "true"):
        network = network_of(file, f"train.activation_checkpointing={setting}")
        loss = network.forward_packed(
            [([1, 2, 3], [4, 5]), ([1, 2, 3], [6, 7])], lambda states, head: head(states)
        ).sum()
        with Operators() as backward:
            loss.backward()
        seen = backward.counts
        matmuls = seen["aten::mm"] + seen["mkldnn::_linear_pointwise"]
        counts[setting] = matmuls, seen["aten::_scaled_dot_product_flash_attention_for_cpu"], seen["aten::silu"]
    matmuls = counts["false"][0]
    assert counts["false"] == (matmuls, 0, 4)  # the CPU keeps neither a gate's SiLU nor its product
    assert counts["selective"] == (matmuls, 0, 2)
    assert counts["true"][0] > matmuls and counts["true"][1] > 0


@pytest.mark.parametrize("width", [32, 256])
def test_it_repeats_neither_products_nor_attention(trial, tmp_path, width):
    """The wider model's matmuls go through oneDNN."""
    model = write_model(tmp_path / "model", "llama", hidden_size=width, intermediate_size=width)
    in_group(repeats_only_cheap_work, trial(model=model).config)

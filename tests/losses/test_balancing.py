"""The routers' balancing loss, against transformers' own on the whole step as one batch."""

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from tests.support import plain
from tests.support.runs import NO_EXPORT

BALANCED = {"train": {"router_aux_loss_coef": 0.5}} | NO_EXPORT


def aux_loss(model, samples):
    rows = [torch.tensor(sample["prompt_ids"] + sample["completion_ids"][:-1]) for sample in samples]
    mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)
    return model(
        input_ids=pad_sequence(rows, batch_first=True), attention_mask=mask, output_router_logits=True
    ).aux_loss


@pytest.mark.parametrize(
    ("name", "world", "train"),
    [
        ("moe", 1, {}),
        ("moe", 3, {"prompts_per_step": 1, "sharding": "full", "activation_checkpointing": True}),
        ("moe", 2, {"share_prefix": False, "micro_batch_tokens": 60}),
        ("phimoe", 2, {"micro_batch_tokens": 100}),
        pytest.param(
            "Qwen3.5-MoE",
            2,
            {"micro_batch_tokens": 100, "activation_checkpointing": "selective"},
            marks=pytest.mark.families,
        ),
        pytest.param("gpt-oss", 1, {}, marks=pytest.mark.families),
    ],
)
def test_it_is_the_same_on_any_ranks_micro_batches_and_sharing(trial, tiny, published, name, world, train):
    """The second case leaves a rank without rows, and the fourth runs padded."""
    folder = (tiny if name.endswith("moe") else published)(name)
    run = trial(BALANCED, {"train": train, "rollout": {"group_size": 2}}, model=folder).run(world=world)
    model, samples, (line,) = plain.load(folder), run.samples(), run.metrics()
    balance, policy = aux_loss(model, samples), plain.grpo_loss(model, samples)
    assert line["aux_loss"] == pytest.approx(balance.item(), rel=1e-5)
    assert line["loss"] == pytest.approx(line["loss/policy"] + 0.5 * balance.item(), abs=1e-5)
    assert plain.distance(run.gradient(), plain.gradient(model, policy + 0.5 * balance)) < 1e-4
    assert plain.distance(run.gradient(), plain.gradient(model, plain.grpo_loss(model, samples))) > 1e-2


def test_a_model_without_one_is_named_before_weights_load(trial, published):
    trial(BALANCED).attempt("--dry-run").refused("train.router_aux_loss_coef", "no experts")
    trial(BALANCED, model=published("Nemotron-H")).attempt("--dry-run").refused("router_aux_loss_coef", "by a bias")

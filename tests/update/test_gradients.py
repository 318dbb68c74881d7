"""The real trainer's gradient against a plain, unpacked, one-process computation."""

import functools

import pytest
import torch

from tests.support import plain
from tests.support.models import write_model
from tests.support.on_gpu import SDPA_NOTE
from tests.support.runs import NO_EXPORT, reward

SFT = {"objective": {"name": "sft"}}
PACKED = ["llama", "qwen2", "qwen3", "gemma2", "gpt2", "moe"]


@pytest.fixture
def trial(trial):
    return functools.partial(trial, NO_EXPORT)


def grpo_distance(run, temperature=1.0):
    model = plain.load(run.model)
    return plain.distance(run.gradient(), plain.gradient(model, plain.grpo_loss(model, run.samples(), temperature)))


def cases():
    """Each architecture meets both budgets, both shardings and two world sizes. Each world size meets all four."""
    for number, name in enumerate(PACKED):
        yield name, 1 + number % 3, 40, ("gathered", "full")[number % 2]
        yield name, 1 + (number + 1) % 3, 8192, ("full", "gathered")[number % 2]


@pytest.mark.parametrize(("name", "world", "budget", "sharding"), list(cases()))
def test_grpo_on_any_ranks_and_micro_batches(trial, tiny, name, world, budget, sharding):
    """Two prompts: on three ranks a group is split, and at the small budget ranks have uneven rounds."""
    train = {"micro_batch_tokens": budget, "prompts_per_step": 2, "logit_chunk_tokens": 7, "sharding": sharding}
    run = trial({"train": train, "rollout": {"temperature": 0.7}}, model=tiny(name)).run(world=world)
    assert f"attention sdpa, shared prompts{SDPA_NOTE} |" in run.output  # with no note on the last layer
    assert len({len(sample["completion_ids"]) for sample in run.samples()}) > 1
    assert grpo_distance(run, temperature=0.7) < 1e-4
    assert run.metrics()[0]["rollout/logprob_gap"] < 1e-4


@pytest.mark.parametrize(
    ("name", "reason", "world"),
    [("jamba", "its recurrence", 1), ("llama4", "chunked_attention", 1), ("phimoe", "sliding window", 2)],
)
def test_a_model_that_cannot_be_packed_runs_padded_and_says_so(trial, tiny, name, reason, world):
    run = trial({"train": {"micro_batch_tokens": 100}}, model=tiny(name)).run(world=world)
    assert "attention padded" in run.output
    assert reason in run.output
    assert grpo_distance(run) < 1e-4
    assert run.metrics()[0]["rollout/logprob_gap"] < 1e-4


def misread_the_head():
    from oneloop.models.packed import attn_backend, logit_rule

    attn_backend.read_logit_rule = lambda *_: logit_rule.LogitRule()


def test_a_model_whose_packed_logits_are_not_the_stock_ones_runs_padded(trial, tiny):
    run = trial(model=tiny("granite")).run(setup=[misread_the_head])
    assert "attention padded (packed logits differ from the stock" in run.output and grpo_distance(run) < 1e-4


def test_a_model_without_a_usable_cache_is_sampled_without_one_and_says_so(trial, tmp_path):
    run = trial(model=write_model(tmp_path / "model", "gpt1")).run()
    assert "has no usable cache" in run.output and run.metrics()[0]["rollout/logprob_gap"] < 1e-4


def test_a_model_that_sees_later_tokens_is_refused(trial, tmp_path):
    trial(model=write_model(tmp_path / "model", "llama", is_causal=False)).attempt().refused("is not causal")


def test_a_path_that_is_asked_for_by_name_is_never_replaced(trial, tiny):
    trial({"train": {"attention": "sdpa"}}, model=tiny("phimoe")).attempt().refused("train.attention")
    trial({"train": {"attention": "varlen"}}).attempt().refused("train.attention", "varlen")


def test_sharing_forwards_fewer_tokens_for_the_same_gradient(trial):
    shared, unshared, stock = (
        trial({"train": train}).run() for train in ({}, {"share_prefix": False}, {"attention": "padded"})
    )
    samples = shared.samples()
    prompts = {tuple(sample["prompt_ids"]) for sample in samples}
    rest = plain.tokens(samples) - len(samples)
    assert shared.metrics()[0]["tokens/forwarded"] == sum(map(len, prompts)) + rest
    assert unshared.metrics()[0]["tokens/forwarded"] == 4 * sum(map(len, prompts)) + rest
    assert stock.metrics()[0]["tokens/forwarded"] > unshared.metrics()[0]["tokens/forwarded"]
    assert plain.distance(unshared.gradient(), shared.gradient()) < 1e-5
    assert "attention padded |" in stock.output
    assert plain.distance(stock.gradient(), shared.gradient()) < 1e-5


def test_a_system_prompt_is_computed_once_for_all_groups(trial, tiny):
    run = trial({"task": {"system_prompt": "Be kind. " * 10}}, model=tiny("gemma2")).run()
    assert run.metrics()[0]["tokens/forwarded"] < 90 + 70 + plain.tokens(run.samples())
    assert grpo_distance(run) < 1e-4
    assert run.metrics()[0]["rollout/logprob_gap"] < 1e-4


def test_rows_of_weight_zero_are_counted_but_not_forwarded(trial):
    run = trial(reward("only_first_prompt")).run(world=3)
    live = [sample for sample in run.samples() if sample["advantage"]]
    assert {sample["info"]["number"] for sample in live} == {0}
    assert run.metrics()[0]["tokens/forwarded"] == 3 * len(live[0]["prompt_ids"]) + plain.tokens(live) - len(live)
    assert run.metrics()[0]["reward/equal_groups"] == 0.75
    assert grpo_distance(run) < 1e-4


def test_a_rank_with_nothing_to_sample_hangs_nobody(trial):
    run = trial({"train": {"prompts_per_step": 1, "steps": 2}, "rollout": {"group_size": 2}})
    assert grpo_distance(run.run(world=3)) < 1e-4


def test_a_step_without_signal_forwards_nothing_but_still_checks_the_sampler(trial):
    (metrics,) = trial(reward("constant")).run(world=2).metrics()
    assert (metrics["tokens/forwarded"], metrics["grad_norm"]) == (0, 0)
    assert metrics["rollout/logprob_gap"] < 1e-4


@pytest.mark.parametrize("world", [1, 3])
def test_sft_trains_the_end_token_although_it_is_also_padding(trial, world):
    run = trial(SFT, {"rollout": {"temperature": 0.5}, "train": {"micro_batch_tokens": 40}}).run(world=world)
    model, samples = plain.load(run.model), run.samples()
    assert all(sample["completion_ids"][-1] == model.config.eos_token_id for sample in samples)
    loss = plain.sft_loss(model, samples)
    assert run.metrics()[0]["loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert plain.distance(run.gradient(), plain.gradient(model, loss)) < 1e-4


def count_layer_calls():
    from transformers.models.llama.modeling_llama import LlamaMLP

    forward = LlamaMLP.forward
    LlamaMLP.forward = lambda self, x: print("<mlp>" * torch.is_grad_enabled()) or forward(self, x)


def test_activation_checkpointing_recomputes_and_changes_nothing(trial):
    runs = [trial({"train": {"activation_checkpointing": on}}).run(setup=[count_layer_calls]) for on in (False, True)]
    assert runs[1].output.count("<mlp>") == 2 * runs[0].output.count("<mlp>") > 0
    assert grpo_distance(runs[1]) < 1e-4


@pytest.mark.parametrize("sharding", ["gathered", "full"])
def test_lora_goes_on_training_the_adapter_that_it_starts_from(trial, tiny, adapter, sharding):
    train = {"activation_checkpointing": True, "sharding": sharding, "micro_batch_tokens": 50}
    run = trial({"train": train}, model=adapter).run(world=2)
    model = plain.load(tiny(), adapter)
    assert plain.distance(run.gradient(), plain.gradient(model, plain.grpo_loss(model, run.samples()))) < 1e-4


@pytest.mark.parametrize("lora", [False, True])
def test_kl_is_to_the_start_weights(trial, tiny, adapter, lora):
    """The second step, where the weights have moved. Under LoRA the start includes the first adapter."""
    layers = (reward("only_first_prompt"), {"objective": {"kl_beta": 0.5}})
    first = trial(*layers, model=adapter if lora else tiny()).run("checkpoint.save_final=true")
    second = trial(*layers, model=first.model).run("train.steps=2", world=2)
    start = plain.load(tiny(), adapter if lora else None)
    model = plain.load(tiny(), first.out / "final") if lora else plain.load(first.out / "final")
    samples = second.samples(2)
    log_ratios = torch.cat([plain.logprobs(start, s).detach() - plain.logprobs(model, s) for s in samples])
    kl = (log_ratios.exp() - log_ratios - 1).mean()
    assert second.metrics()[1]["policy/kl"] == pytest.approx(kl.item(), rel=1e-3)
    expected = plain.gradient(model, plain.grpo_loss(model, samples) + 0.5 * kl)
    assert plain.distance(second.gradient(2), expected) < 1e-4


def test_bf16_with_lora_and_kl_on_two_ranks(trial, tiny, adapter):
    """The reference pass comes first, which is what breaks a trainer that switches adapters off through peft."""
    run = trial({"train": {"precision": "bf16", "steps": 3}, "objective": {"kl_beta": 0.1}}, model=adapter)
    run.run("checkpoint.save_final=true", world=2)
    model = plain.load(tiny(), adapter)
    assert 1e-4 < plain.distance(run.gradient(), plain.gradient(model, plain.grpo_loss(model, run.samples()))) < 0.1
    assert [line["policy/kl"] > 0 for line in run.metrics()] == [False, True, True]
    assert {weight.dtype for weight in run.weights().values()} == {torch.float32}


def surrogate(loss, logp, old, advantage, limit):
    """One sample's term and its share of the denominator, from the papers."""
    ratio = (logp - old).mean().exp() if loss == "gspo" else (logp - old).exp()
    if loss == "cispo":
        return -(ratio.detach().clamp(0.9, 1.15) * advantage * logp).sum(), len(logp)
    values = -torch.minimum(ratio * advantage, ratio.clamp(0.9, 1.15) * advantage)
    return {"dapo": (values.sum(), len(logp)), "dr_grpo": (values.sum(), limit)}.get(loss, (values.mean(), 1))


@pytest.mark.parametrize(("loss", "world"), [("grpo", 1), ("dapo", 2), ("dr_grpo", 1), ("gspo", 2), ("cispo", 1)])
def test_each_loss_over_two_passes_of_two_minibatches(trial, loss, world):
    """A plain AdamW loop beside the trainer. Later updates are off-policy, so that clipping acts."""
    objective = {"loss": loss, "clip_low": 0.1, "clip_high": 0.15}
    lr = 5e-4  # some ratios leave the range, and some stay in it
    run = trial({"objective": objective, "train": {"minibatches": 2, "passes": 2, "lr": lr}}).run(world=world)
    model, samples = plain.load(run.model), run.samples()
    optimizer = torch.optim.AdamW(model.parameters(), lr, weight_decay=0)
    advantages = plain.advantages(samples)
    if loss == "dr_grpo":
        advantages = [
            s["reward"] - sum(o["reward"] for o in samples[i // 4 * 4 :][:4]) / 4 for i, s in enumerate(samples)
        ]
    old = [plain.logprobs(model, sample).detach() for sample in samples]
    for number, part in enumerate([range(8), range(8, 16)] * 2, 1):
        terms = [surrogate(loss, plain.logprobs(model, samples[i]), old[i], advantages[i], 12) for i in part]
        expected = plain.gradient(model, sum(value for value, _ in terms) / sum(count for _, count in terms))
        actual = run.gradient(number)
        assert plain.distance(actual, expected) < 1e-4
        for name, weight in model.named_parameters():
            weight.grad = actual[name]  # Adam would blow up rounding in near-zero entries
        optimizer.step()
    assert run.metrics()[0]["policy/clipped"] > 0.02


def test_masking_truncated_samples_keeps_their_reward_in_the_baseline(trial):
    run = trial({"objective": {"mask_truncated": True}}).run()
    model, samples = plain.load(run.model), run.samples()
    kept = [(s, a) for s, a in zip(samples, plain.advantages(samples), strict=True) if not s["truncated"]]
    assert 0 < len(kept) < len(samples)
    loss = -sum(a * plain.logprobs(model, s).sum() for s, a in kept) / plain.tokens([s for s, _ in kept])
    assert plain.distance(run.gradient(), plain.gradient(model, loss)) < 1e-4


def skew_the_sampler():
    from oneloop.engines.builtin import torch_engine

    choose = torch_engine.sample_next_tokens

    def skewed(*arguments):
        tokens, logprobs = choose(*arguments)
        return tokens, logprobs + (tokens % 3 - 1)

    torch_engine.sample_next_tokens = skewed


def make_the_sampler_report_nan():
    from oneloop.engines.builtin import torch_engine

    sample = torch_engine.sample_next_tokens

    def broken(*arguments):
        tokens, logprobs = sample(*arguments)
        return tokens, logprobs * torch.nan

    torch_engine.sample_next_tokens = broken


@pytest.mark.parametrize("rewards", ["noise", "constant"])
def test_a_sampler_that_reports_nan_stops_the_run(trial, rewards):
    trial(reward(rewards)).attempt(setup=[make_the_sampler_report_nan]).refused("rollout/logprob_gap")


@pytest.mark.parametrize("cap", [2.0, None])
def test_the_sampler_correction_is_per_token_and_capped(trial, cap):
    run = trial({"objective": {"sampler_correction": cap}, "rollout": {"max_logprob_gap": 5}})
    run.run(setup=[skew_the_sampler])
    model, samples = plain.load(run.model), run.samples()
    loss = 0
    for sample, advantage in zip(samples, plain.advantages(samples), strict=True):
        weights = (1.0 - torch.tensor(sample["completion_ids"]) % 3).exp().clamp(max=cap) if cap else 1
        loss -= advantage * (weights * plain.logprobs(model, sample)).sum() / plain.tokens(samples)
    assert plain.distance(run.gradient(), plain.gradient(model, loss)) < 1e-4


@pytest.mark.parametrize(
    ("rewards", "passes", "world"), [("noise", 1, 2), ("noise", 2, 1), ("constant", 1, 1), ("constant", 2, 2)]
)
def test_a_sampler_that_disagrees_stops_the_run_before_the_update(trial, rewards, passes, world):
    run = trial(reward(rewards), {"train": {"passes": passes}})
    run.attempt(world=world, setup=[skew_the_sampler]).refused("rollout/logprob_gap", "stale weights")
    assert not (run.folder / "gradient-1.pt").exists()

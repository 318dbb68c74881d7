"""What a run does and leaves behind, through the real entry point."""

import functools

import pytest
import torch
import torch.distributed.run
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from oneloop import train
from oneloop.settings import yaml_text
from oneloop.update import forward_backward
from tests.support import plain
from tests.support.pool import in_pool
from tests.support.ranks import Ranks, free_port
from tests.support.runs import read_jsonl, reward
from tests.support.warm import start_warm

HELD_OUT = {"task": {"eval_file": "train.jsonl"}}
SFT = {"objective": {"name": "sft"}, "task": {"rewards": {"accuracy": None}}}


def test_the_run_folder_holds_the_contract(trial):
    run = trial(HELD_OUT, {"train": {"steps": 3}, "eval": {"every": 2}, "log": {"rollouts_every": 2}}).run(world=2)
    assert run.output.count("engine torch (no GPU) | attention sdpa, shared prompts | 2 ranks") == 1
    assert "reward=" in run.output and "3/3 [" in run.output
    lines, samples = run.metrics(), run.samples(2)
    assert [(line["step"], "eval/reward" in line) for line in lines] == [(0, True), (1, False), (2, True), (3, True)]
    assert sorted(path.stem for path in (run.out / "rollouts").iterdir()) == ["step-1", "step-2", "step-3"]
    assert [sample["example_id"] for sample in samples] == [number for number in range(4, 8) for _ in range(4)]
    assert [sample["advantage"] for sample in samples] == pytest.approx(plain.advantages(samples))
    assert (
        lines[2]["reward/mean"] == lines[2]["rewards/accuracy"] == pytest.approx(sum(s["reward"] for s in samples) / 16)
    )
    assert lines[2]["rollout/length"] == plain.tokens(samples) / 16
    assert lines[2]["rollout/truncated"] == sum(sample["truncated"] for sample in samples) / 16
    assert lines[1]["grad_norm"] == pytest.approx(
        torch.cat([g.flatten() for g in run.gradient().values()]).norm().item()
    )

    board = EventAccumulator(str(run.out / "tensorboard")).Reload()
    for name in lines[2].keys() - {"step"}:
        assert [e.value for e in board.Scalars(name)] == pytest.approx([line[name] for line in lines if name in line])
    assert {"config/text_summary", "samples/text_summary"} <= set(board.Tags()["tensors"])

    again = trial()
    again.config = run.out / "config.yaml"
    assert plain.distance(again.run(f"output_dir={again.out}", world=2).weights(), run.weights()) == 0


def test_entropy_clipping_and_adamw_settings(trial):
    train_settings = {"max_grad_norm": 0.01, "weight_decay": 0.5, "betas": [0.5, 0.6], "steps": 2, "warmup_steps": 2}
    run = trial(SFT, {"train": train_settings}).run()
    model, (first, _) = plain.load(run.model), run.metrics()
    logits = torch.cat([plain.logits(model, s["prompt_ids"], s["completion_ids"]) for s in run.samples()])
    assert first["entropy"] == pytest.approx(torch.distributions.Categorical(logits=logits).entropy().mean().item())
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.5, 0.6), weight_decay=0.5)
    for step, lr in ((1, 5e-3), (2, 1e-2)):
        plain.gradient(model, plain.sft_loss(model, run.samples(step)))
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        assert run.metrics()[step - 1]["grad_norm"] == pytest.approx(norm.item(), rel=1e-4)
        optimizer.param_groups[0]["lr"] = lr
        optimizer.step()
    assert plain.distance(run.weights(), {name: p.detach() for name, p in model.named_parameters()}) < 1e-4


def test_samples_follow_the_seed_and_not_the_ranks(trial):
    still = {"train": {"lr": 0, "steps": 2}}
    one, three, other = trial(still).run(), trial(still).run(world=3), trial(still, {"seed": 1}).run()

    def drawn(run, step):
        return [tuple(sample["completion_ids"]) for sample in run.samples(step)]

    assert drawn(one, 1) + drawn(one, 2) == drawn(three, 1) + drawn(three, 2)
    assert len({*drawn(one, 1), *drawn(one, 2), *drawn(other, 1)}) > 45
    samples = one.samples(1) + one.samples(2)
    assert len({s["completion_ids"][-1] for s in samples if not s["truncated"]}) > 5  # every declared stop id counts


def test_epochs_visit_each_example_once_in_a_new_order(trial):
    run = trial(SFT, {"train": {"epochs": 3, "prompts_per_step": 3}}).run()
    seen = [sample["info"]["number"] for step in range(1, 5) for sample in run.samples(step)]
    assert len(run.metrics()) == 4
    assert [sorted(seen[start : start + 4]) for start in (0, 4, 8)] == [[0, 1, 2, 3]] * 3
    assert len({tuple(seen[start : start + 4]) for start in (0, 4, 8)}) > 1


def test_a_gate_ends_its_phase_and_the_next_goes_on_from_there(trial):
    gate = {"at_most": {"eval/loss": 100}, "min_steps": 3}
    phases = [
        {"name": "a", "train": {"steps": 9, "gate": gate}},
        {"name": "b", "train": {"gate": {"at_least": {"loss": 100}}}},
    ]
    run = trial(SFT, HELD_OUT, {"phases": phases, "eval": {"every": 2}, "train": {"steps": 3}})
    run.run("checkpoint.every=9")
    assert (run.metrics("a")[-1]["step"], run.metrics("b")[-1]["step"]) == (4, 3)
    assert run.metrics("b")[0]["eval/loss"] == run.metrics("a")[-1]["eval/loss"]
    expected = plain.sft_loss(plain.load(run.out / "a/final"), run.samples(1, "a")).item()
    assert run.metrics("a")[-1]["eval/loss"] == pytest.approx(expected, rel=1e-5)
    assert [phase["name"] for phase in yaml_text.read(run.out / "config.yaml")["phases"]] == ["a", "b"]
    assert "already finished" in run.run().output
    run.attempt("phases.a.train.gate=null").refused("would now go on")


@pytest.mark.parametrize("goal", ["auto", "max"])
def test_best_holds_the_best_weights(trial, goal):
    run = trial(
        SFT, HELD_OUT, {"eval": {"every": 1, "goal": goal}, "train": {"steps": 3}, "checkpoint": {"save_final": False}}
    )
    losses = [line["eval/loss"] for line in run.run().metrics()]
    best = plain.sft_loss(plain.load(run.out / "best"), run.samples()).item()
    assert best == pytest.approx(max(losses) if goal == "max" else min(losses), rel=1e-5)
    assert not (run.out / "final").exists()


def poison(steps):
    loss, calls = forward_backward.micro_batch_loss, iter(range(1, 99))
    forward_backward.micro_batch_loss = lambda *a: (
        loss(*a) * (torch.nan if next(calls) in steps and torch.distributed.get_rank() else 1)
    )


def test_a_gradient_that_is_not_finite_never_reaches_the_weights(trial):

    clean, run = (
        trial(SFT).run(world=2),
        trial(SFT).run("train.steps=2", world=2, setup=[functools.partial(poison, [2])]),
    )
    assert [(line["skipped"], line["grad_norm"] is None) for line in run.metrics()] == [(0, False), (1, True)]
    assert plain.distance(run.weights(), clean.weights()) == 0
    trial(SFT).attempt("train.steps=9", world=2, setup=[functools.partial(poison, range(9))]).refused("not finite")


def test_dynamic_sampling_replaces_groups_without_signal(trial):
    settings = {"train": {"prompts_per_step": 2, "steps": 2}}
    enough, few = (
        trial(reward("only_first_prompt"), settings, {"rollout": {"resample_rounds": n}}).run() for n in (20, 1)
    )
    for step in (1, 2):
        assert [sample["info"]["number"] for sample in enough.samples(step)] == [0] * 8
    assert enough.metrics()[0]["rollout/resampled"] >= 3
    assert min(s["example_id"] for s in enough.samples(2)) > max(s["example_id"] for s in enough.samples(1))
    assert len(few.samples()) == 8 and few.metrics()[0]["reward/equal_groups"] > 0


def test_the_soft_length_penalty(trial):
    samples = trial(reward("constant"), {"rollout": {"overlong_buffer": 8, "overlong_penalty": 2}}).run().samples()
    lengths = [len(sample["completion_ids"]) for sample in samples]
    assert min(lengths) <= 4 and max(lengths) == 12
    assert [sample["reward"] for sample in samples] == pytest.approx([0.35 - 2 * max(0, n - 4) / 8 for n in lengths])


def forbid_weights():
    from oneloop.models.hf import weight_files

    assert weight_files.read_base_weights
    weight_files.read_base_weights = None


def test_a_dry_run_loads_no_weights_and_writes_nothing(trial):
    run = trial().run("--dry-run", "rollout.max_model_len=5000", setup=[forbid_weights])
    assert "1 steps, 4 training and 0 held-out" in run.output and "max_new_tokens: 12" in run.output
    assert "clamped to the model's 1024" in run.output
    assert not run.out.exists()


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("train.lrr=1", ["train.lrr", "'lr'"]),
        ("rollout.max_model_len=30", ["train.jsonl, line 3", "limit is 18", "rollout.max_model_len"]),
        ("rollout.engine=vllm", ["not installed"]),
        ("rollout.group_size=1", ["at least 2"]),
        ("rollout.agents=2", ["score_joint"]),
        ("model.path=/no/such/model", ["model.path", "/no/such/model"]),
        ("model.lora.targets=[qproj]", ["Did you mean 'q_proj'"]),
        ("train.shard_group_size=3", ["does not divide"]),
        ("phases=[{name: a}, {name: b, task: {rewards: {accuracy: null}}}]", ["in phase b", "task.rewards"]),
        ("objective={name: self_distill, teacher: frozen_base}", ["needs model.lora"]),
        ("objective={name: self_distill, context: goals}", ["conversations"]),
        ("objective={name: self_distill, context: column, context_column: numbr}", ["Did you mean 'number'"]),
        ("objective={name: routed, accuracy_reward: right}", ["needs a reward named 'right'"]),
        ("objective={name: distill}", ["objective.teacher.path"]),
    ],
)
def test_bad_input_is_refused_before_weights_load(trial, override, words):
    run = trial()
    run.attempt(override, world=2, setup=[forbid_weights]).refused(*words)
    assert not run.out.exists()


def test_the_whole_curriculum_on_two_ranks(tiny, tmp_path):
    sizes = ["task.train_puzzles=4", "task.eval_puzzles=1", "eval.max_examples=2", "train.prompts_per_step=2"]
    arguments = ["configs/run.yaml", f"model.path={tiny('qwen2')}", f"output_dir={tmp_path}", "train.steps=1", *sizes]
    arguments.append("checkpoint.every=0")
    output = in_pool(train.main, arguments, world=2).succeeded().output
    names = [f"s{stage}_{objective}" for stage in (1, 2, 3) for objective in ("sft", "grpo")]
    assert all((tmp_path / name / "final/adapter_model.safetensors").exists() for name in names)
    assert f"s3_grpo: model {tmp_path}/s3_sft/final (LoRA rank 32" in output


def test_the_quickstart_learns_the_format_from_scratch(tmp_path):
    steps = ["phases.sft.train.steps=40", "phases.grpo.train.steps=2", "task.train_puzzles=200", "task.eval_puzzles=10"]
    in_pool(train.main, ["configs/quickstart.yaml", f"output_dir={tmp_path}", *steps]).succeeded()
    first, *_, last = read_jsonl(tmp_path / "sft/metrics.jsonl")
    assert first["eval/parse_rate"] == 0 and last["eval/parse_rate"] > 0.8
    assert read_jsonl(tmp_path / "grpo/metrics.jsonl")[-1]["grad_norm"] > 0


@pytest.mark.processes
def test_two_torchrun_nodes_with_hybrid_sharding_give_the_one_process_gradient(trial):
    """With betas of 0, Adam's first moment in the checkpoint is the gradient itself."""
    run = trial({"train": {"shard_group_size": "node", "betas": [0, 0.9]}, "checkpoint": {"every": 1}})
    flags = ["--nnodes=2", "--nproc_per_node=2", "--master_addr=127.0.0.1", "--local_addr=127.0.0.1"]
    flags += [f"--master_port={free_port()}"]
    commands = [[*flags, f"--node_rank={n}", "train.py", str(run.config)] for n in (0, 1)]
    nodes = [Ranks(torch.distributed.run.main, words, setup=[start_warm]) for words in commands]
    output = "".join(outcome.succeeded().output for outcome in [node.wait() for node in nodes])
    assert "4 ranks on cpu, sharded in groups of 2" in output
    model = plain.load(run.model)
    expected = plain.gradient(model, plain.grpo_loss(model, run.samples()))
    assert plain.distance(run.checkpoint_weights(1, "adam/exp_avg/"), expected) < 1e-4

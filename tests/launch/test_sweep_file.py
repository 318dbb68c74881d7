"""What a sweep file means, and what is refused before anything starts."""

import json
import re
import shutil

import pytest
import torch

from oneloop.launch import status
from oneloop.launch.plan import make_plan, make_slots
from oneloop.launch.results.standings import standings
from oneloop.launch.results.verdict import ranked_variants
from oneloop.launch.state import VARIANT_CONFIG
from oneloop.launch.sweep import main
from oneloop.launch.variants import Sweep, SweepConfig, folder_name
from oneloop.runtime.errors import UserError
from oneloop.settings import yaml_text
from oneloop.settings.load import load_run, read_settings, resolve
from tests.support.ranks import ROOT
from tests.support.runs import write_jsonl

PHASES = {"phases": [{"name": "sft", "objective": {"name": "sft"}}, {"name": "grpo"}]}


def write_sweep(base, *arguments, **settings):
    path = base.folder / "sweep.yaml"
    path.write_text(yaml_text.dump({"config": "config.yaml", "output_dir": str(base.folder / "sweep")} | settings))
    (base.folder / "sweep").mkdir(exist_ok=True)
    return Sweep(path, arguments)


def resolved(sweep):
    base = read_settings(sweep.base_config())
    return {name: resolve(base, own, "unused").phases for name, own in sweep.variants().items()}


def test_variants_cross_the_grid_and_later_layers_win(trial):
    sweep = write_sweep(
        trial(PHASES),
        "rollout.group_size=3",
        overrides={"phases.grpo.train.lr": 0.5, "train": {"warmup_steps": 2}, "rollout.group_size": 9},
        variants={"plain": None, "own": {"train.lr": 0.25, "train": {"epochs": 2}}},
        grid={"seed": [1, 2]},
    )
    runs = resolved(sweep)
    assert list(runs) == ["plain,seed=1", "plain,seed=2", "own,seed=1", "own,seed=2"]
    assert [phases[0].seed for phases in runs.values()] == [1, 2, 1, 2]
    assert [phase.train.lr for phase in runs["plain,seed=1"]] == [1e-2, 0.5]
    assert [(phase.train.lr, phase.train.epochs) for phase in runs["own,seed=2"]] == [(0.25, 2), (0.25, 2)]
    assert {(p.train.warmup_steps, p.rollout.group_size) for phases in runs.values() for p in phases} == {(2, 3)}


GATE = {"at_least": {"eval/reward": 0.5}}


@pytest.mark.parametrize(
    ("earlier", "later", "key", "expected"),
    [
        ({"phases.grpo.train.steps": 7}, {"train.epochs": 2}, "epochs", 2),
        ({"phases.grpo.train.epochs": 7}, {"phases.grpo.train.steps": 2}, "steps", 2),
        ({"phases.grpo.train.gate": GATE}, {"train.gate": None}, "gate", None),
        (
            {"phases.grpo.train.gate": None},
            {"train.gate": GATE},
            "gate",
            GATE | {"at_most": {}, "min_steps": 0, "required": False},
        ),
        ({"phases.grpo.train.steps": 7}, {"train": {}, "phases.sft.train.epochs": 2}, "steps", 7),
    ],
)
def test_a_variant_displaces_what_the_overrides_set_for_one_phase(trial, earlier, later, key, expected):
    sweep = write_sweep(trial(PHASES), overrides=earlier, variants={"a": later})
    assert resolved(sweep)["a"][-1].train.model_dump()[key] == expected


def test_shared_keys_are_not_dropped_when_a_variant_names_its_task(trial):
    sweep = write_sweep(trial(), overrides={"task.size": 4}, variants={"a": {"task.name": "sudoku"}})
    assert resolved(sweep)["a"][0].task.size == 4


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({}, "needs `variants`"),
        ({"varients": {}}, "Did you mean 'variants'"),
        ({"grid": {"seed": 1}}, "grid.seed"),
        ({"grid": {"seed": []}}, "grid.seed"),
        ({"seeds": [1, 1]}, "two are named 'seed=1'"),
        ({"seeds": []}, "seeds"),
        ({"seeds": 3}, "seeds"),
        ({"seeds": [1, 2], "variants": {"a": {"seed": 3}}}, "`seed` is also set"),
        ({"seeds": [1, 2], "halving": True}, "the last phase is never evaluated"),
        ({"seeds": [1, 2], "halving_start": 1}, "halving_start"),
        ({"seeds": [1], "variants_per_gpu": 2, "overrides": {"rollout.vllm.sleep": True}}, "rollout.vllm.sleep: it"),
        ({"grid": {"seed": [1, 1]}}, "two are named 'seed=1'"),
        ({"grid": {key: list(range(40)) for key in ("seed", "train.steps")}}, "1,600 runs"),
        ({"variants": ["a"]}, "variants"),
        ({"variants": {" ": None}}, "empty"),
        ({"variants": {"a": {"output_dir": "x"}}}, "cannot set output_dir"),
        ({"variants": {"a": {"train.lr": 1, "train": {"lr": 2}}}}, "train.lr: set twice"),
        ({"variants": {"a": None}, "config": "missing.yaml"}, "config: 'missing.yaml'"),
        ({"variants": {"a": None}, "slots": 0}, "slots"),
        ({"variants": {"a": {"train.shard_group_size": 2}}}, "does not divide gpus_per_variant"),
    ],
)
def test_a_mistake_in_the_file_is_named(trial, settings, words):
    with pytest.raises(UserError, match=re.escape(words)):
        make_plan(write_sweep(trial(), **settings))


def test_every_variant_is_checked_before_any_starts(trial):
    base = trial({"checkpoint": {"every": 1}}).run()
    damaged = shutil.copytree(base.out / "checkpoints" / "step-1", base.folder / "damaged")
    next(damaged.glob("*.distcp")).write_bytes(b"")
    write_jsonl(base.folder / "long.jsonl", [{"prompt": "x" * 2000}])
    variants = {
        "good": None,
        "typo": {"train.rl": 1},
        "gone": {"model.path": "runs/earlier/final"},
        "damaged": {"model.path": str(damaged)},
        "data": {"task.train_file": "long.jsonl"},
    }
    sweep = write_sweep(base, variants=variants)
    with pytest.raises(SystemExit) as stopped:
        main([str(base.folder / "sweep.yaml")])
    for words in ("4 of 5", "'typo': train.rl", "'gone': model.path", "is damaged", "'data': ", "the limit is"):
        assert words in stopped.value.code
    assert [path.name for path in sweep.folder.iterdir()] == ["sweep.lock"]


def test_each_variant_has_its_own_start_phase_and_weights(trial):
    earlier = trial({"checkpoint": {"every": 1}}).run()
    checkpoint = earlier.out / "checkpoints" / "step-1"
    variants = {
        "whole": None,
        "export": {"start_phase": "grpo", "model.path": str(earlier.out / "final")},
        "checkpoint": {"start_phase": "grpo", "model.path": str(checkpoint), "objective.kl_beta": 0.1},
    }
    base = trial(PHASES)
    sweep = write_sweep(base, variants=variants)
    plan = make_plan(sweep)
    assert plan.usual == {"start_phase": "grpo", "grpo.objective.kl_beta": "0.0"}
    assert plan.variants[0].differences == {"start_phase": "sft", "model.path": str(base.model)}
    assert plan.variants[2].differences == {"model.path": str(checkpoint), "grpo.objective.kl_beta": "0.1"}

    base.config = sweep.folder / "checkpoint" / VARIANT_CONFIG
    assert f"model {checkpoint}" in base.run().output
    assert not (sweep.folder / "checkpoint" / "sft").exists()
    assert [variant.has_work for variant in make_plan(sweep).variants] == [True, True, False]
    assert all(
        variant.has_work for variant in make_plan(write_sweep(base, "train.steps=2", variants={"whole": None})).variants
    )


def test_the_winner_has_the_least_loss_in_the_last_phase(trial):
    base = trial({"objective": {"name": "sft"}, "phases": [{"name": "easy"}, {"name": "hard"}]})
    sweep = write_sweep(base, "eval.metric=loss", variants=dict.fromkeys("1234"))
    plan = make_plan(sweep)
    assert "No winner" in status.format_status(sweep.folder, plan, standings(sweep.folder, plan))
    for name, phase, losses in (
        ("1", "easy", [0.1]),
        ("2", "hard", [0, 2]),
        ("3", "hard", [1, None]),
        ("4", "hard", [1]),
    ):
        folder = sweep.folder / name / phase
        folder.mkdir()
        lines = "".join(json.dumps({"step": step, "eval/loss": loss}) + "\n" for step, loss in enumerate(losses))
        (folder / "metrics.jsonl").write_text(lines + '{"step": 9, "eval/lo')
    rows = standings(sweep.folder, plan)
    ranking = [(variant.name, variant.scores, variant.rows[0].best) for variant in ranked_variants(rows)]
    assert ranking == [("4", [1], 1), ("2", [2], 0), ("1", [], 0.1), ("3", [], 1)]
    assert "Best so far: 4, with eval/loss 1" in status.format_status(sweep.folder, plan, rows)


def test_status_finds_the_runs_of_a_sweep_over_the_config_of_one_phase(trial):
    base = trial({"phase": "grpo"})
    sweep = write_sweep(base, variants={"a": None})
    plan = make_plan(sweep)
    base.config = sweep.folder / "a" / VARIANT_CONFIG
    base.run()
    assert [(row.state, row.step) for row in standings(sweep.folder, plan)] == [("finished", 1)]


def test_any_name_gives_a_folder_of_its_own_inside_the_sweep():
    names = [
        "a b",
        "a-b",
        "a/b",
        "../a",
        "..",
        ".",
        "-rf",
        "$(a)",
        "a\nb",
        "sweep.json",
        "é",
        "ü",
        "x" * 300,
        "x" * 301,
    ]
    folders = [folder_name(name) for name in names]
    assert len(set(folders)) == len(names)
    assert all(re.fullmatch(r"\w[\w-]{0,99}", folder, re.ASCII) for folder in folders)


@pytest.mark.parametrize(
    ("visible", "count", "options", "expected"),
    [
        (None, 3, {}, ["0", "1", "2"]),
        ("7, 2,5,4,1", 5, {"gpus_per_variant": 2}, ["7,2", "5,4"]),
        ("GPU-a,GPU-b,GPU-c", 3, {"slots": 2}, ["GPU-a", "GPU-b"]),
        ("3,4", 2, {"variants_per_gpu": 2}, ["3", "4", "3", "4"]),
        ("3,4", 2, {"variants_per_gpu": 3, "gpus_per_variant": 2, "slots": 2}, ["3,4", "3,4"]),
        ("3,4", 2, {"variants_per_gpu": 2, "slots": 5}, "slots: 5 need 3 GPUs"),
        ("", 0, {"slots": 3}, [None] * 3),
        ("3", 1, {"gpus_per_variant": 2}, "gpus_per_variant: 2 is more"),
        ("3,4", 2, {"slots": 3}, "slots: 3 need 3 GPUs"),
    ],
)
def test_slots_share_out_the_callers_gpus(monkeypatch, visible, count, options, expected):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    config = SweepConfig(config="run.yaml", output_dir="out", **options)
    if isinstance(expected, str):
        with pytest.raises(UserError, match=expected):
            make_slots(config, 8)
    else:
        assert [slot.get("CUDA_VISIBLE_DEVICES") for slot in make_slots(config, 8)] == expected
        assert {slot["ONELOOP_RUNS_PER_GPU"] for slot in make_slots(config, 8)} == {str(config.variants_per_gpu)}


def test_seeds_are_a_last_key_of_the_grid_and_nothing_may_undo_them(trial):
    base = trial(PHASES)
    runs = resolved(write_sweep(base, "seeds=[5, 7]", overrides={"phases.sft.seed": 1}, grid={"train.lr": [0.5]}))
    seeds = {name: [phase.seed for phase in phases] for name, phases in runs.items()}
    assert seeds == {"train.lr=0.5,seed=5": [5, 5], "train.lr=0.5,seed=7": [7, 7]}
    with pytest.raises(UserError, match="one seed"):
        write_sweep(base, "seed=3", seeds=[0, 1]).variants()


def test_the_reference_sweep_has_its_eight_variants(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    best, sft, other = "sudoku/s3_grpo/best", "sudoku/s3_sft/final", "sudoku-seed1/s3_sft/final"
    for start in (best, sft, other):
        (tmp_path / "runs" / start).mkdir(parents=True)
    assert load_run(ROOT / "configs" / "run.yaml").folder == tmp_path / "runs" / "sudoku"

    def facts(phases):
        *sft, grpo = phases
        assert (grpo.phase, grpo.train.prompts_per_step, grpo.rollout.group_size) == ("s3_grpo", 4, 8)
        assert all((phase.phase, phase.train.prompts_per_step) == ("s3_sft", 16) for phase in sft)
        weights = (grpo.task.penalty_missing, grpo.task.exact_match_bonus, grpo.task.cardinality_mismatch_penalty)
        return (
            phases[0].model.path.removeprefix(f"{tmp_path}/runs/"),
            *((p.train.lr, p.train.steps, p.task.oversample, p.task.min_target_size) for p in sft),
            (grpo.train.lr, grpo.train.steps, weights, grpo.objective.kl_beta),
        )

    card = (0.75, 2, 1)
    assert [facts(phases) for phases in resolved(Sweep(ROOT / "configs" / "sweeps" / "sudoku.yaml")).values()] == [
        (best, (2e-6, 2000, card, 0)),
        (best, (2e-6, 2000, (1, 4, 3), 0)),
        (sft, (5e-6, 2000, card, 0)),
        (other, (5e-6, 2000, card, 0)),
        (sft, (2e-6, 2500, 5, 0), (2e-6, 1500, card, 0)),
        (sft, (2e-6, 2500, 8, 0), (2e-6, 1500, card, 0)),
        (sft, (1e-6, 2000, 5, 2), (2e-6, 1500, card, 0)),
        (best, (2e-6, 3000, card, 0.01)),
    ]


def test_the_tiny_sweep_passes_its_checks(tmp_path):
    plan = make_plan(Sweep(ROOT / "configs" / "sweeps" / "tiny.yaml", [f"output_dir={tmp_path}", "slots=3"]))
    assert len(plan.slots) == 3
    assert [sorted(run.differences) for run in plan.variants] == [["grpo.train.lr", "seed"]] * 9
    assert [[phase.history for phase in run.phases] for run in plan.variants] == [[0, None], [1, None], [2, None]] * 3

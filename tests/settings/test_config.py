import re
from pathlib import Path

import pytest

from oneloop import UserError
from oneloop.settings import yaml_text
from oneloop.settings.load import load_run
from tests.support.ranks import ROOT

BASE = "model: {path: org/model}\ntask: {name: sudoku, stage: 2}\n"
PHASES = """
objective: {name: grpo, kl_beta: 0.1}
train: {steps: 5, lr: 1e-3}
phases:
  - {name: a, objective: {name: sft}, train: {epochs: 2}}
  - {name: b, train: {lr: 2e-6}, task: {size: 4}}
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load(text, *overrides, name="run.yaml"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
        return load_run(name, overrides)

    return load


def test_values_are_read_as_they_were_meant(load):
    typed = """
train: {schedule: LINEAR, lr: "1e-5", steps: 1e3, betas: ["0.8", 0.9], share_prefix: "False", precision: " BF16"}
objective: {name: GRPO, loss: Dr_GRPO}
rollout: {group_size: "4"}
"""
    clean = """
train: {schedule: linear, lr: 1e-5, steps: 1000, betas: [0.8, 0.9], share_prefix: false, precision: bf16}
objective: {name: grpo, loss: dr_grpo}
rollout: {group_size: 4}
"""
    assert load(BASE + typed, "objective.name=Grpo").resolved() == load(BASE + clean).resolved()
    for override in ('train.lr="1,5"', "train.steps=1.5", 'train.steps="true"', 'train.share_prefix="1"'):
        with pytest.raises(UserError, match=override.partition("=")[0]):
            load(BASE, override)


def test_later_layers_win_key_by_key(load):
    load(BASE + PHASES + "seed: 3\n", name="base.yaml")
    child = "extends: base.yaml\ntrain: {warmup_steps: 7}\nphases: {b: {train: {passes: 2}}}"
    a, b = load(child, "phases.b.train.steps=9", "train.steps=8", "task.stage=3").phases
    assert (a.seed, a.train.warmup_steps, a.train.lr, b.train.lr, b.train.passes) == (3, 7, 1e-3, 2e-6, 2)
    assert (a.train.steps, a.train.epochs, b.train.steps) == (8, None, 9)
    assert (a.task.size, b.task.size, b.task.stage) == (9, 4, 3)


def test_a_new_name_drops_the_inherited_keys_and_epochs_displace_steps(load):
    a, b = load(BASE + PHASES, "objective.loss=gspo").phases
    assert a.objective.model_dump() == {"name": "sft"}
    assert (b.objective.kl_beta, b.objective.loss) == (0.1, "gspo")
    assert (a.train.steps, a.train.epochs) == (None, 2)


def test_phases_chain_and_can_start_late(load, tmp_path):
    a, b = load(BASE + PHASES).phases
    assert (a.model.path, b.model.path) == ("org/model", str(tmp_path / "runs/run/a/final"))
    (only,) = load(BASE + PHASES, "start_phase=b").phases
    assert (only.model.path, only.output_dir) == ("org/model", b.output_dir)


@pytest.mark.parametrize("text", [BASE, BASE + PHASES, BASE + PHASES + "start_phase: b"])
def test_the_resolved_config_reproduces_the_run(load, text):
    run = load(text, "task.system_prompt='1e5'")
    assert load(yaml_text.dump(run.resolved()), name="other/resolved.yaml") == run


def test_a_path_is_taken_from_the_working_directory_else_from_beside_its_file(load, tmp_path):
    (tmp_path / "sub").mkdir()
    for name in ("sub/a.txt", "sub/b.txt", "b.txt"):
        (tmp_path / name).touch()
    load("model: {path: org/model}\ntask: {name: sudoku, train_file: a.txt, eval_file: b.txt}", name="sub/base.yaml")
    task = load("extends: sub/base.yaml").phases[0].task
    assert (Path(task.train_file), Path(task.eval_file)) == (tmp_path / "sub/a.txt", tmp_path / "b.txt")


@pytest.mark.parametrize(
    ("text", "override", "message"),
    [
        (BASE, "train.stps=3", "train.stps: unknown key. Did you mean 'steps'"),
        (BASE, "train.temperature=1", "Did you mean 'rollout.temperature'"),
        (BASE, "trian.lr=1", "trian: unknown key. Did you mean 'train'"),
        (BASE, "model.lora.rnk=1", "model.lora.rnk: unknown key. Did you mean 'rank'"),
        (BASE, "task.emptys=1", "task.emptys: unknown key. Did you mean 'empties'"),
        (BASE, "train.steps=many", "train.steps: should be a valid integer, not 'many'"),
        (BASE, "train.steps=true", "train.steps: should be a valid integer"),
        (BASE, "train.lr=.inf", "train.lr: should be a finite"),
        (BASE, "train=3", "train: should be a mapping"),
        (BASE, "rollout.top_p=0", "rollout.top_p: "),
        (BASE, "rollout.top_k=1025", "rollout.top_k: "),
        (BASE, "rollout.in_flight=0.5", "rollout.in_flight: "),
        (BASE, "rollout.in_flight=5.5", "in_flight: 5.5 needs a max_staleness of at least 5"),
        (BASE, "rollout.handoff=strict", "rollout.handoff: should be 'random', 'best' or 'none'"),
        (BASE, "objective={name: routed, mode: trimod}", "objective.mode: should be 'dyme'"),
        (BASE, "objective={name: self_distill, sampled_token: true}", "needs alpha: 1"),
        (BASE, "objective={name: self_distill, teacher: model}", "objective.teacher: kind `model` needs a path"),
        (BASE, "objective.name=gpro", "Did you mean 'grpo'"),
        (BASE, "task.name=mine.py:Task", "'mine.py' is not in the working directory"),
        (BASE, "task.train_file=none.txt", "task.train_file: 'none.txt' is not in"),
        (BASE, "model.path=~no-such-user/model", "model.path: '~no-such-user/model' is not in"),
        (BASE, "train.steps", "not of the form"),
        (BASE, "start_phase=b", "there is no phase 'b'"),
        (BASE + PHASES, "phases.c.seed=1", "there is no phase 'c'"),
        (BASE + PHASES, "phases.b.model.path=org/other", "set start_phase=b"),
        (BASE + PHASES, "objective.kl=1", "objective.kl: unknown key"),
        (BASE + "phases: [{name: ../up}]", "seed=0", "cannot name a phase"),
        (BASE + "seed: 1\nseed: 2", "seed=0", "line 4: duplicate key 'seed'"),
        (BASE + "extends: run.yaml", "seed=0", "extends itself"),
        ("task: {name: sudoku}", "seed=0", "model.path: required"),
        ("model: {path: org/model}", "seed=0", "task.name: required"),
    ],
)
def test_mistakes_are_named(load, text, override, message):
    with pytest.raises(UserError) as caught:
        load(text, override)
    assert message in str(caught.value)


def test_a_phases_key_does_not_silently_drop_a_list_of_phases_before_it(load):
    with pytest.raises(UserError, match=r"phases\.a\.seed: it would replace the list"):
        load(BASE + PHASES, "phases=[{name: a}]", "phases.a.seed=1")


def test_the_curriculum_ends_with_the_card_weights():
    phases = load_run(ROOT / "configs/run.yaml").phases
    assert [(p.task.stage, p.objective.name) for p in phases] == [(s, o) for s in (1, 2, 3) for o in ("sft", "grpo")]
    last = phases[-1].task
    terms = (last.penalty_missing, last.exact_match_bonus, last.cardinality_mismatch_penalty)
    assert (last.reward_good, last.penalty_bad, *terms) == (1.25, 1, 0.75, 2, 1)


def test_the_migration_guide_names_keys_that_exist():
    cells = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/migrating.md").read_text(), re.M)
    keys = {key for cell in cells for key in re.findall(r"`(\w+\.[\w.]+)", cell)}
    reference = (ROOT / "docs/config.md").read_text()
    assert len(keys) > 50
    assert [key for key in keys if f"`{key}`" not in reference] == []

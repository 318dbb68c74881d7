"""A resume compares what a config names by its content, and lets pass what cannot change the run."""

import json
import shutil

import pytest

from oneloop.settings import yaml_text
from tests.support import plain
from tests.support.runs import REWARDS, ROWS, read_jsonl, write_jsonl

pytestmark = pytest.mark.processes

SAVING = {"checkpoint": {"every": 1}}
LORA = {"model": {"lora": {"rank": 3}}}
MORE = "train.steps=2"


@pytest.fixture
def own_model(tiny, tmp_path):
    return shutil.copytree(tiny(), tmp_path / "model")


def changes(run):
    return {line["key"]: (line["step"], line["then"], line["now"]) for line in read_jsonl(run.out / "changes.jsonl")}


def test_an_edited_data_file_is_named_and_a_key_goes_on_with_it(trial):
    run = trial(SAVING).run()
    write_jsonl(run.data, [row | {"prompt": f"New: {row['prompt']}"} for row in ROWS])
    run.attempt(MORE, world=2).refused("task.train_file", run.data, "checkpoint.allow_changed_data=true")
    run.run(MORE, "checkpoint.allow_changed_data=true")
    assert all("New: " in sample["prompt"] for sample in run.samples(2))
    assert changes(run)["task.train_file"] == (1, "(edited)", str(run.data))
    run.run("train.steps=3")  # the new data is the run's own now


def test_the_same_rows_in_another_file_and_encoding_are_no_change(trial):
    run = trial(SAVING).run()
    (run.folder / "rows.json").write_text(json.dumps(ROWS, indent=2), encoding="utf-16")
    assert "Resuming from" in run.run(MORE, "task.train_file=rows.json").output


def test_scores_on_other_held_out_data_do_not_compete_with_the_best(trial):
    run = trial(SAVING, {"task": {"eval_file": "eval.jsonl"}})
    write_jsonl(run.folder / "eval.jsonl", ROWS)
    best = run.run().weights("best")
    write_jsonl(run.folder / "eval.jsonl", ROWS[:2])
    run.attempt(MORE).refused("task.eval_file", "eval.jsonl")
    run.run(MORE, "checkpoint.allow_changed_data=true")
    assert plain.distance(run.weights("best-before-step-1"), best) == 0
    assert json.loads((run.out / "best/score.json").read_text())["best_step"] == 2


def test_a_users_task_is_compared_by_its_examples(trial):
    run = trial(SAVING, {"task": {"name": "task.py:Own"}, "objective": {"name": "sft"}})
    code = "import oneloop\nclass Own(oneloop.Task):\n examples = lambda *_: [oneloop.Example('Hi', 'Hello')]\n"
    (run.folder / "task.py").write_text(code)
    run.run()
    (run.folder / "task.py").write_text(code.replace("Hello", "Bye"))
    run.attempt(MORE).refused("its training examples")
    (run.folder / "task.py").write_text(code + "# a mended bug\n")
    assert "task.name: the content of" in run.run(MORE).output


@pytest.mark.parametrize("key", ["model.path", "objective.teacher.path"])
def test_changed_frozen_weights_are_named(trial, tiny, own_model, key):
    teacher = {"objective": {"name": "distill", "teacher": {"path": own_model}}}
    run = (trial(SAVING, LORA, model=own_model) if key == "model.path" else trial(SAVING, teacher)).run()
    shutil.copy(tiny(seed=1) / "model.safetensors", own_model)
    run.attempt(MORE, "checkpoint.allow_changed_data=true").refused(f"{key}: the weights of {own_model}")


@pytest.mark.parametrize("layer", [{}, LORA, LORA | {"phases": [{"name": "a"}, {"name": "b"}]}])
def test_a_moved_project_goes_on_to_the_same_weights(trial, tiny, layer):
    relative = {"output_dir": "out", "model": {"path": "model"}, "task": {"train_file": "train.jsonl"}}
    relative["task"]["rewards"] = {"accuracy": "rewards.py:noise"}
    more, final = (f"phases.b.{MORE}", "b/final") if "phases" in layer else (MORE, "final")
    unbroken, run, moved = trial(SAVING, layer).run(more), trial(SAVING, relative, layer), trial()
    shutil.copytree(tiny(), run.folder / "model")
    shutil.copy(REWARDS, run.folder)
    run.run()
    shutil.rmtree(moved.folder)
    run.folder.rename(moved.folder)
    assert f"'{moved.data}' now" in moved.run(more).output
    assert plain.distance(moved.weights(final), unbroken.weights(final)) == 0


@pytest.mark.parametrize("replaced", [False, True])
def test_full_weights_go_on_without_their_start_model(trial, tiny, own_model, replaced):
    """The KL reference is the start model, and comes from the checkpoint too."""
    layers = SAVING, {"objective": {"kl_beta": 0.5}, "checkpoint": {"keep": 1}}
    unbroken, run = trial(*layers).run("train.steps=3"), trial(*layers, model=own_model).run()
    shutil.rmtree(own_model)
    if replaced:
        shutil.copytree(tiny("qwen3"), own_model)
    assert "goes on with its own copy" in run.run(MORE).output
    assert plain.distance(run.run("train.steps=3").weights(), unbroken.weights()) == 0


def test_an_adapter_cannot_go_on_without_its_base(trial, own_model):
    run = trial(SAVING, LORA, model=own_model).run()
    elsewhere = own_model.rename(own_model.with_name("elsewhere"))
    run.attempt(MORE).refused(own_model)
    assert "Resuming from" in run.run(MORE, f"model.path={elsewhere}").output


def test_a_new_rate_holds_from_the_next_step_and_is_logged(trial):
    run = trial(SAVING).run()
    before = run.weights()
    run.attempt("train.lr=0").refused("has finished", "train.lr")  # or a sweep over rates would get one run's results
    assert plain.distance(run.run(MORE, "train.lr=0").weights(), before) == 0
    assert [line["lr"] for line in run.metrics()] == [0.01, 0]
    assert changes(run) == {"train.lr": (1, 0.01, 0), "train.steps": (1, 1, 2)}


def test_a_finished_phase_keeps_the_rate_that_it_had(trial):
    run = trial(SAVING, {"phases": [{"name": "a"}, {"name": "b"}]}).run()
    run.attempt("phases.a.train.lr=0.5").refused("has finished", "train.lr")
    assert "does not apply to it: train.lr" in run.run("train.lr=0.5", f"phases.b.{MORE}").output
    assert [phase["train"]["lr"] for phase in yaml_text.read(run.out / "config.yaml")["phases"]] == [0.01, 0.5]


def test_a_start_model_is_known_by_its_weights_and_not_by_its_name(trial, tiny, own_model, tmp_path):
    run = trial(SAVING, model=own_model).run()
    copy, other = (shutil.copytree(tiny(seed=seed), tmp_path / f"{seed}/model") for seed in (0, 1))
    run.run(MORE, f"model.path={copy}")
    shutil.rmtree(copy)
    run.run("train.steps=3", f"model.path={copy}")
    run.attempt("train.steps=4", f"model.path={other}").refused("model.path", other)
    assert "Resuming from" in run.run("train.steps=4", f"model.path={own_model}").output


def test_an_edited_reward_cannot_cost_the_best_export(trial):
    run = trial(SAVING, {"task": {"eval_file": "train.jsonl", "rewards": {"accuracy": "own.py:own"}}})
    code = "calls = []\ndef own(completion_ids):\n calls.append(0)\n"
    code += " return [len(calls) + ids[0] / 1e6 for ids in completion_ids]\n"
    (run.folder / "own.py").write_text(code)
    best = run.run().weights("best")
    (run.folder / "own.py").write_text(code.replace("len(calls)", "100"))
    assert "does not apply to it: task.rewards.accuracy.function" in run.run().output
    assert "remove best/" in run.run(MORE).output
    assert plain.distance(run.weights("best-before-step-1"), best) == 0 < plain.distance(run.weights("best"), best)


def test_a_grader_may_come_back_at_another_address(trial):
    accuracy = {"function": f"{REWARDS}:noise", "args": {"base_url": "here", "strict": True}}
    run = trial(SAVING, {"task": {"rewards": {"accuracy": accuracy}}}).run()
    run.attempt(MORE, "task.rewards.accuracy.args.strict=false").refused("args.strict")
    assert "'here' then, 'there' now" in run.run(MORE, "task.rewards.accuracy.args.base_url=there").output

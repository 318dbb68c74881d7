"""A command replaces only files that it wrote, and never one that it reads."""

import json
import shutil

import pytest

from oneloop import UserError, evaluate
from oneloop.launch.plan import make_plan
from oneloop.launch.variants import Sweep
from oneloop.plan.prepare import prepare_run
from oneloop.plan.resume.ownership import check_folders
from oneloop.runtime.folder import AFTER_FAILURE, PhaseFolder
from oneloop.settings import yaml_text
from oneloop.settings.load import load_run
from oneloop.tasks.goals.journal import Journal
from tests.support.goals import Pipeline, rows
from tests.support.pool import in_pool
from tests.support.ranks import Ranks
from tests.support.runs import REWARDS, ROWS, write_jsonl

PHASES = {"phases": [{"name": "a"}, {"name": "b"}]}


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def put(file, text="not ours"):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)
    return file


def refusal(run, *overrides):
    with pytest.raises(UserError) as raised:
        settings = load_run(run.config, overrides)
        check_folders(settings, prepare_run(settings))
    return str(raised.value)


def test_a_start_model_in_the_runs_own_folder_is_refused_before_anything_is_written(trial, tiny):
    run = trial({"model": {"lora": {"rank": 4}}})
    shutil.copytree(tiny(), run.out / "final")
    before = contents(run.out)
    run.attempt("model.path=out/final").refused("model.path", "would replace", run.out / "final")
    assert contents(run.out) == before


def test_no_input_may_lie_where_the_run_writes_however_it_is_named(trial, tiny, adapter):
    run = trial()
    model = shutil.copytree(tiny(), run.out / "best")
    data = write_jsonl(put(run.out / "rollouts/step-1.jsonl"), ROWS)
    (run.folder / "link").symlink_to(model)
    (links := run.folder / "links").mkdir()
    for file in model.iterdir():
        (links / file.name).symlink_to(file)
    for key, *overrides in (
        ("model.path", f"model.path={run.folder}/link"),
        ("model.path", f"model.path={links}"),
        ("model.base", f"model.path={adapter}", f"model.base={model}"),
        ("objective.teacher.path", "objective.name=distill", f"objective.teacher.path={model}"),
        ("task.train_file", f"task.train_file={data}[:2]"),
        ("task.eval_file.hard", f"task.eval_file.hard={data}"),
    ):
        assert refusal(run, *overrides).startswith(f"{key}: the run reads")
    later = trial(PHASES)
    assert "would replace" in refusal(later, f"model.path={shutil.copytree(tiny(), later.out / 'b/final')}")


@pytest.mark.parametrize(
    "name",
    [
        "final/model.safetensors",
        "checkpoints/step-100/a.pt",
        "best",
        "config.yaml",
        "metrics.jsonl",
        "tensorboard/events.out.tfevents.1",
    ],
)
def test_another_trainers_file_is_named(trial, name):
    run = trial()
    put(run.out / name)
    assert f"holds {name.partition('/')[0]}" in refusal(run)
    phased = trial(PHASES)
    put(phased.out / "b" / name)
    assert f"holds {name.partition('/')[0]}" in refusal(phased)


def test_a_run_with_phases_and_one_without_do_not_share_a_folder(trial):
    run = trial().run()
    assert "holds config.yaml" in refusal(run, "phases=[{name: a}]")
    assert "holds config.yaml" in refusal(trial(PHASES).run(), "phases=[]")


@pytest.mark.parametrize("pattern", ["[!.]*", "*"])
def test_a_run_that_was_pruned_to_its_export_is_refused(trial, pattern):
    run = trial().run()
    for path in (path for path in run.out.glob(pattern) if path.name != "final"):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    assert "final" in refusal(run)


@pytest.mark.parametrize("layer", [{}, PHASES])
def test_the_users_config_in_the_run_folder_stays_as_it_is(trial, layer):
    run = trial(layer, {"checkpoint": {"every": 1}})
    text = "# My notes.\n" + run.config.read_text()
    run.config.write_text(text)
    run.run("output_dir=.").run("output_dir=.", "phases.b.train.steps=2" if layer else "train.steps=2")
    assert run.config.read_text() == text and "config.yaml is yours" in run.output and "Resuming from" in run.output


def test_what_a_user_adds_to_an_export_or_a_checkpoint_outlives_it(trial):
    run = trial({"checkpoint": {"every": 1, "keep": 1}}).run()
    put(run.out / "final/README.md", "card")
    put(run.out / "checkpoints/step-1/scores/results.json", "scores")
    put(run.out / "checkpoints/.notes/a", "notes")
    run.run("train.steps=2")
    assert not (run.out / "checkpoints/step-1").exists() and "README.md, is now in" in run.output
    assert {b"card", b"scores", b"notes"} <= set(contents(run.out).values())


@pytest.mark.parametrize(
    ("keep", "saves", "left"),
    [
        (2, [2, 4, "5", 6], [4, 5, 6]),
        (2, [2, 4, "5", 6, 8], [6, 8]),
        (2, [2, 4, "5", "7"], [2, 4, 7]),
        (1, [2, "4"], [2, 4]),
        (2, ["1", "2", "3", "4"], [1, 2, 4]),
    ],
)
def test_a_checkpoint_from_a_failure_pushes_out_no_regular_one(tmp_path, keep, saves, left):
    """The steps in quotes are those of failures."""
    folder = PhaseFolder(tmp_path)
    for step in saves:
        folder.checkpoint(int(step)).mkdir(parents=True)
        if isinstance(step, str):
            (folder.checkpoint(int(step)) / AFTER_FAILURE).touch()
        folder.prune(keep)
    assert folder.checkpoints() == [folder.checkpoint(step) for step in left]


@pytest.mark.processes
def test_a_real_failures_checkpoint_is_kept_on_top(trial):
    run = trial(
        {"task": {"rewards": {"accuracy": f"{REWARDS}:outage"}}, "train": {"steps": 6}, "checkpoint": {"every": 2}}
    )
    run.attempt(env={"OUTAGE": "0:6"}).refused("the grader is down")
    assert sorted(path.name for path in (run.run().out / "checkpoints").iterdir()) == ["step-4", "step-5", "step-6"]


@pytest.mark.processes
def test_evaluate_replaces_only_its_own_results(trial):
    run = trial({"task": {"eval_file": "train.jsonl"}})
    output = run.folder / "scores"
    command = [str(run.config), "--output", str(output)]
    for name in ("results.json", "samples.jsonl"):
        file = put(output / name, '{"mine": 1}')
        Ranks(evaluate.main, command).wait().refused("--output", "did not write", file)
        assert file.read_text() == '{"mine": 1}'
        file.unlink()
    for _ in range(2):
        in_pool(evaluate.main, command).succeeded()
    write_jsonl(output / "samples.jsonl", [{"decoding": "greedy"} | ROWS[0]])
    reading = [*command, f"task.eval_file={output / 'samples.jsonl'}"]
    Ranks(evaluate.main, reading).wait().refused("is read as task.eval_file")

    whole = (output / "results.json").read_text()
    Ranks(evaluate.main, [*command, f"task.rewards.accuracy={REWARDS}:negative_or_none"]).wait().refused("covers only")
    assert not (output / "results.json").exists() and (output / "earlier/results.json").read_text() == whole


def test_a_sweep_replaces_no_file_of_another_and_no_variants_start_model(trial, tiny):
    base = trial()

    def plan(**variants):
        settings = {"config": "config.yaml", "output_dir": str(base.folder / "sweep"), "variants": variants}
        return make_plan(Sweep(put(base.folder / "sweep.yaml", yaml_text.dump(settings))))

    put(base.folder / "sweep/a/variant.yaml", "mine: 1")
    put(base.folder / "sweep/b/metrics.jsonl")
    for name, words in (("a", r"did not write .*variant.yaml"), ("b", "holds metrics.jsonl")):
        with pytest.raises(UserError, match=words):
            plan(**{name: None})
    plan(c=None)
    (base.folder / "sweep/c/.config.yaml").touch()
    start = shutil.copytree(tiny(), base.folder / "sweep/c/best")
    with pytest.raises(UserError, match=r"variant 'd': model\.path: the run reads"):
        plan(c=None, d={"model.path": str(start)})


def test_goal_contexts_replaces_no_table_or_journal_from_elsewhere(tmp_path):
    run = Pipeline(tmp_path, rows(2)).call("prepare")
    table = put(run.out / "contexts.json", json.dumps({"c0:1": "Mine."}))
    server = "{server: {base_url: 'http://127.0.0.1:9/v1', model: unused}}"
    for step in ("merge", "precompute"):
        with pytest.raises(UserError, match=r"did not write .*contexts\.json"):
            run.call(step, f"precompute.chat={server}", f"precompute.embedding={server}")
    put(run.out / "judge/report.md")
    with pytest.raises(UserError, match=r"did not write .*report\.md"):
        run.call("judge", "judge.run=anywhere", f"judge.chat={server}")
    with pytest.raises(UserError, match="did not write"):
        Journal(table)
    assert json.loads(table.read_text()) == {"c0:1": "Mine."}

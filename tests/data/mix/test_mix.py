"""Training on a mix of tasks, through the real trainer."""

import json
import re
from collections import Counter
from statistics import fmean

import pytest

from oneloop import check_gradient, evaluate
from tests.support import callers, mixes, plain, vision
from tests.support.mixes import BOX, LONG, SHORT, THREE, mix_trial, of_task
from tests.support.pool import in_pool
from tests.support.runs import NO_EXPORT, REWARDS, read_jsonl, write_jsonl

TALK = callers.TALK["task"] | {"rollout": callers.TALK["rollout"]}
EVALUATED = {
    "short": SHORT | {"eval_file": {"all": "train.jsonl", "first": "train.jsonl[:1]"}},
    "long": LONG | {"eval_file": "other.jsonl"},
    "box": BOX,
}


@pytest.mark.parametrize("world", [1, 2])
def test_the_gradient_of_single_replies_and_episodes_is_the_plain_one(trial, caller, world):
    layer = {"seed": 1, "train": {"prompts_per_step": 10, "micro_batch_tokens": 200}}
    run = mix_trial(trial, THREE | {"talk": TALK}, NO_EXPORT, layer, model=caller()).run(world=world)
    model, lines = plain.load(run.model), run.samples()
    prompts = Counter(task for task, _ in {(line["task"], line["example_id"]) for line in lines})
    assert prompts == {"short": 2, "long": 4, "box": 2, "talk": 2}
    assert all(max(line["turn"] for line in of_task(lines, name)) > 0 for name in ("box", "talk"))
    assert plain.distance(run.gradient(), plain.gradient(model, mixes.grpo_loss(model, lines))) < 1e-4


@pytest.mark.parametrize(
    ("task", "layer"),
    [
        (SHORT, {"objective": {"loss": "dr_grpo"}, "rollout": {"resample_rounds": 1}}),
        (SHORT, {"objective": {"name": "sft"}, "train": {"steps": None, "epochs": 2, "prompts_per_step": 3}}),
        (SHORT, {"train": {"curriculum": {"pass_threshold": 0.5}, "prompts_per_step": 3}}),
        (BOX, {"objective": {"name": "self_distill", "context": "reference"}}),
    ],
)
def test_a_mix_of_one_task_gives_that_tasks_weights(trial, caller, task, layer):
    steps = {"train": {"steps": 3, "prompts_per_step": 8}}
    section = {key: value for key, value in task.items() if key != "rollout"}
    alone = trial(steps, {"task": section, "rollout": task["rollout"]}, layer, model=caller()).run(record=False)
    mixed = mix_trial(trial, {"only": task | {"weight": 0.3}}, steps, layer, model=caller()).run(record=False)
    expected, actual = alone.weights(), mixed.weights()
    assert len(mixed.metrics()) == 3 and all(line["grad_norm"] > 0 for line in mixed.metrics())
    assert all(actual[name].equal(expected[name]) for name in expected)


def test_each_task_has_its_own_prompt_rewards_limits_and_metrics(trial, caller):
    tasks = THREE | {"stops": SHORT | {"stop": ["2"], "system_prompt": None, "rollout": {"overlong_buffer": 12}}}
    layer = {"task": {"system_prompt": "For all."}, "train": {"prompts_per_step": 10}}
    run = mix_trial(trial, tasks, NO_EXPORT, layer, model=caller()).run(world=2, record=False)
    lines, (metrics,) = run.samples(), run.metrics()
    beginnings = {"short": "<|system|>Be brief.", "long": "<|system|>For all.", "box": "<|system|>look "}
    beginnings["stops"] = "<|user|>"
    rewards = {"short": {"accuracy"}, "long": {"accuracy"}, "box": {"accuracy", "Box"}}
    rewards["stops"] = {"accuracy", "overlong"}
    for name in tasks:
        own = of_task(lines, name)
        assert all(
            line["prompt"].startswith(beginnings[name]) and set(line["rewards"]) == rewards[name] for line in own
        )
        samples = mixes.whole_samples(own)
        assert metrics[f"tasks/{name}/reward/mean"] == pytest.approx(fmean(turns[-1]["reward"] for turns in samples))
        assert metrics[f"tasks/{name}/rollout/length"] == pytest.approx(plain.tokens(own) / len(samples))
        assert metrics[f"tasks/{name}/rollout/truncated"] == fmean(turns[-1]["truncated"] for turns in samples)
        assert f"tasks/{name}/reward/equal_groups" in metrics and re.search(rf"\b{name}=", run.output)
    longest = {name: max(len(line["completion_ids"]) for line in of_task(lines, name)) for name in tasks}
    assert longest["short"] == 2 < longest["long"] and metrics["tasks/short/rollout/truncated"] > 0
    assert all(5 <= line["reward"] < 6 for line in of_task(lines, "long"))
    assert not any("2" in line["completion"][:-1] for line in of_task(lines, "stops"))
    assert any("2" in line["completion"][:-1] for line in of_task(lines, "long"))
    assert "tasks/box/tools/calls" in metrics and "tasks/long/tools/calls" not in metrics


def test_tasks_of_single_replies_share_one_call_of_the_engine(trial):
    run = mix_trial(trial, {"short": SHORT, "long": LONG}, NO_EXPORT).run(setup=[mixes.print_each_engine_call])
    assert re.findall(r"<(\d+) requests>", run.output) == ["32"]


def test_sft_trains_on_each_tasks_references_and_the_mean_loss_chooses_best(trial):
    tasks = {name: EVALUATED[name] | {"rewards": {}} for name in ("short", "long")}
    run = mix_trial(trial, tasks, NO_EXPORT, {"objective": {"name": "sft"}}).run(world=2)
    model, lines, metrics = plain.load(run.model), run.samples(), run.metrics()[-1]
    assert {line["completion"] for line in of_task(lines, "long")} == {"0", "2", "4"}
    assert all("Be brief." in line["prompt"] for line in of_task(lines, "short"))
    assert plain.distance(run.gradient(), plain.gradient(model, plain.sft_loss(model, lines))) < 1e-4
    assert metrics["eval/mean/loss"] == pytest.approx((metrics["eval/short/all/loss"] + metrics["eval/long/loss"]) / 2)
    assert metrics["eval/mean/loss"] < run.metrics()[0]["eval/mean/loss"]
    assert json.loads((run.out / "best/score.json").read_text()) == {"best": metrics["eval/mean/loss"], "best_step": 1}


def test_the_teacher_reads_each_tasks_own_system_prompt_and_tools(trial, caller):
    objective = {"name": "distill", "teacher": {"path": str(caller(seed=1))}}
    run = mix_trial(trial, THREE, NO_EXPORT, {"objective": objective}, model=caller()).run(world=2)
    lines = run.samples()
    assert {line["task"] for line in lines} == set(THREE)
    assert all(line["teacher_prompt_ids"] == line["prompt_ids"] for line in lines)
    numbered = [line | {"episode": line.get("episode", -n)} for n, line in enumerate(lines, 1)]
    model = plain.load(run.model)
    loss = callers.distill_loss(model, plain.load(caller(seed=1)), numbered)
    assert plain.distance(run.gradient(), plain.gradient(model, loss)) < 1e-4


@pytest.mark.parametrize(
    ("objective", "tasks"),
    [
        ({"name": "routed", "mode": "grpo_opsd_joint"}, THREE),
        ({"name": "routed", "mode": "dyme"}, THREE),
        ({"name": "self_distill", "context": "reference"}, THREE),
        ({"name": "distill", "seq_kd": True, "on_policy_fraction": 0.5}, {"short": SHORT, "long": LONG}),
    ],
)
def test_the_other_objectives_pass_the_gradient_check(trial, caller, objective, tasks):
    if objective["name"] == "distill":
        objective = objective | {"teacher": {"path": str(caller(seed=1))}}
    run = mix_trial(trial, tasks, {"objective": objective}, model=caller())
    command = [str(run.config), "--tolerance", "1e-4"]
    assert "passes the check" in in_pool(check_gradient.main, command, 1, run.folder).succeeded().output


@pytest.mark.families
def test_two_tasks_with_images_and_one_without(trial, seeing):
    seen = SHORT | {"rollout": {"max_new_tokens": 6}}
    tasks = {"first": seen | {"train_file": "train.jsonl[:2]"}, "second": seen | {"train_file": "train.jsonl[2:]"}}
    run = vision.with_pictures(mix_trial(trial, tasks | {"long": LONG}, NO_EXPORT, model=seeing("SmolVLM")))
    run.run(world=2)
    model, lines, ours = plain.load(run.model), run.samples(), run.gradient()
    assert {line["task"] for line in lines if line.get("images")} == {"first", "second"}
    expected = plain.gradient(model, vision.Stock(model, run.model).loss(lines, plain.advantages(lines)))
    assert plain.distance(ours, {name: expected[name] for name in ours}) < 1e-4


def test_the_mean_over_tasks_chooses_best_and_evaluate_goes_task_by_task(trial, caller):
    layer = {"train": {"steps": 3}, "eval": {"every": 1}}
    run = mix_trial(trial, EVALUATED, layer, model=caller()).run(record=False)
    means = []
    for line in run.metrics():
        held_out = read_jsonl(run.out / f"eval_rollouts/step-{line['step']}.jsonl")
        rewards = {name: fmean(s["reward"] for s in held_out if s["set"] == name) for name in ("short/all", "long")}
        assert {name: line[f"eval/{name}/reward"] for name in rewards} == pytest.approx(rewards)
        means.append(fmean(rewards.values()))
    assert [line["eval/mean/reward"] for line in run.metrics()] == pytest.approx(means) and len(set(means)) > 1
    assert json.loads((run.out / "best/score.json").read_text())["best_step"] == means.index(max(means))
    assert re.search(r"step 3: eval/mean/reward .* \| reward: short/all \S+, short/first \S+, long 5", run.output)

    command = [str(run.config), f"model.path={run.out / 'final'}", "--output", "scores"]
    output = in_pool(evaluate.main, command, 2, run.folder).succeeded().output
    estimates = json.loads((run.folder / "scores/results.json").read_text())["estimates"]
    assert "the task box has no held-out examples" in output
    assert estimates["long/greedy/reward"]["mean"] == pytest.approx(run.metrics()[-1]["eval/long/reward"])
    mean = estimates["mean/greedy/reward"]
    assert mean["mean"] == pytest.approx(means[-1]) and mean["examples"] == 7


def test_a_task_of_weight_0_is_only_evaluated_and_can_meet_the_gate(trial):
    tasks = {"short": EVALUATED["short"], "long": EVALUATED["long"] | {"weight": 0}}
    gate = {"at_least": {"long/reward": 5}, "at_most": {"short/reward": 1}, "min_steps": 1}
    layer = {"train": {"steps": 5, "gate": gate}, "eval": {"every": 1, "metric": "short/first/length"}}
    run = mix_trial(trial, tasks, NO_EXPORT, layer).run(record=False)
    assert {line["task"] for line in run.samples()} == {"short"} and "met its gate at step 1" in run.output
    assert "step 1: eval/short/first/length" in run.output


def test_a_task_that_is_partly_unmeasured_keeps_the_mean_from_choosing_best(trial):
    broken = SHORT | {"eval_file": "train.jsonl", "rewards": {"accuracy": f"{REWARDS}:negative_or_none"}}
    run = mix_trial(trial, {"short": broken, "long": EVALUATED["long"]}, NO_EXPORT).run(record=False)
    assert "cannot choose best/: eval/short/reward covers only" in run.output and not (run.out / "best").exists()


def test_health_warnings_name_the_task_that_the_mean_would_hide(trial, caller):
    flat = SHORT | {"weight": 0.5, "rewards": {"accuracy": f"{REWARDS}:constant"}, "rollout": {"max_new_tokens": 1}}
    layer = {"train": {"steps": 10, "prompts_per_step": 5, "lr": 1e-6}, "log": {"rollouts_every": 0}}
    run = mix_trial(trial, {"flat": flat, "long": LONG}, NO_EXPORT, layer, model=caller()).run(record=False)
    *warnings, about_the_rate = re.findall(r"warning: (.*)", run.output)
    assert about_the_rate.startswith("step 10: neither the policy nor the reward has moved")
    assert len(warnings) == 2 and all(warning.startswith("task.tasks.flat: step") for warning in warnings)
    assert "Raise task.tasks.flat.rollout.max_new_tokens" in warnings[0] and "differing rewards" in warnings[1]


def test_dynamic_sampling_counts_for_each_task(trial):
    flat = SHORT | {"rewards": {"accuracy": f"{REWARDS}:constant"}}
    tasks = {"flat": flat, "short": SHORT}
    (metrics,) = mix_trial(trial, tasks, NO_EXPORT, {"rollout": {"resample_rounds": 2}}).run(record=False).metrics()
    assert [metrics[f"{prefix}rollout/resampled"] for prefix in ("", "tasks/flat/", "tasks/short/")] == [6, 6, 0]
    assert metrics["tasks/flat/reward/mean_before_resampling"] == pytest.approx(0.35)


@pytest.mark.parametrize(
    ("reward", "words"), [("constant", "no group has had differing"), ("none", "every reward is None")]
)
def test_a_task_that_dynamic_sampling_drops_whole_is_still_seen(trial, reward, words):
    dead = SHORT | {"weight": 0.4, "rewards": {"accuracy": f"{REWARDS}:{reward}"}}
    layer = {"rollout": {"resample_rounds": 5}, "train": {"steps": 10, "prompts_per_step": 4, "lr": 0}}
    run = mix_trial(trial, {"dead": dead, "short": SHORT}, NO_EXPORT, layer).run(record=False)
    assert not of_task(run.samples(), "dead") and all("tasks/dead/reward/mean" in line for line in run.metrics())
    assert re.search(rf"warning: task.tasks.dead: step \d+: {words}", run.output)


def test_a_held_out_prompt_that_another_task_trains_on_gets_a_warning(trial, caller):
    tasks = {"long": LONG | {"eval_file": "other.jsonl[:2]", "train_file": "other.jsonl[2:]"}}
    tasks["box"] = BOX | {"system_prompt": "Look.", "train_file": "other.jsonl[1:]", "columns": LONG["columns"]}
    output = mix_trial(trial, tasks, model=caller()).run("--dry-run").output
    assert "warning: task.tasks.long: 1 of the 2 held-out examples have a prompt that is also in" in output


def test_a_key_beside_tasks_overrides_a_tasks_own_default_even_with_null(trial):
    run = mix_trial(trial, {"own": {"name": "own.py:Own"}})
    (run.folder / "own.py").write_text(
        "from oneloop import Example, Task, TaskConfig\n"
        "class Own(Task):\n"
        " class Config(TaskConfig): system_prompt: str | None = 'Its default.'\n"
        " def examples(self, split): return [Example('Hi')] if split == 'train' else []\n"
        " def score(self, samples): return [0] * len(samples)"
    )
    assert "Its default." in run.run("--dry-run").output
    assert "Its default." not in run.run("--dry-run", "task.system_prompt=null").output


def test_the_dry_run_goes_task_by_task_and_its_output_is_the_same_config(trial, caller):
    unlimited_box = {key: value for key, value in BOX.items() if key != "rollout"}
    guess = LONG | {"rewards": {"accuracy": "exact_match", "tagged": {"function": "format_pattern"}}}
    guess["rewards"]["tagged"]["args"] = {"pattern": "####"}
    layer = {"task": {"system_prompt": "For all."}}
    run = mix_trial(trial, THREE | {"box": unlimited_box, "long": guess}, layer, model=caller())
    output = run.run("--dry-run").output
    short, long, box = re.split(r"# The task \w+: ", output)[1:]
    assert "4 training" in short and "25.0% of the prompts" in short and "replies 2." in short and "Be brief" in short
    assert "For all." in long and "warning: task.tasks.long: 3 of the 3 references tried fail the reward tagged" in long
    assert "Calls are read as" in box and "turns: 8" in output
    run.config.write_text(output)
    assert run.run("--dry-run").output == output
    assert "Changed." in run.run("--dry-run", "task.system_prompt=Changed.").output.partition("The task long")[2]


def test_a_saved_config_keeps_a_tasks_secret_out(trial):
    judge = {"function": f"{REWARDS}:noise", "args": {"api_key": "${env:JUDGE_KEY}"}}
    run = mix_trial(trial, {"short": SHORT | {"rewards": {"judge": judge}}}, {"checkpoint": {"every": 1}})
    run.run(env={"JUDGE_KEY": "first-value-of-the-key"}, record=False)
    assert "Resuming" in run.run("train.steps=2", env={"JUDGE_KEY": "other-value-of-the-key"}, record=False).output
    assert [file for file in run.out.rglob("*") if file.is_file() and b"value-of-the-key" in file.read_bytes()] == []


def test_a_resume_knows_each_tasks_data_and_keys(trial):
    tasks = {name: EVALUATED[name] for name in ("short", "long")}
    run = mix_trial(trial, tasks, {"checkpoint": {"every": 1}}).run(record=False)
    run.attempt("task.tasks.long.weight=3").refused("task.tasks.long.weight: 2.0 then, 3.0 now")
    write_jsonl(run.folder / "other.jsonl", mixes.OTHER_ROWS[:2])
    run.attempt("train.steps=2").refused("other data", "task.tasks.long.train_file")
    harmless = ["task.tasks.long.timeout_seconds=99", "task.tasks.long.rollout.lock_step=true"]
    output = run.run("train.steps=2", "checkpoint.allow_changed_data=true", *harmless, record=False).output
    assert "Resuming" in output and "best/ was chosen on other held-out data" in output


@pytest.mark.processes
@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("task.tasks.long.train_file=none.jsonl", ["task.tasks.long.train_file: 'none.jsonl' is not"]),
        ("task.tasks.long.colums={}", ["task.tasks.long.colums: unknown key. Did you mean 'columns'"]),
        ("task.tasks.long.columns.prompt=q", ["task.tasks.long: ", "Set task.tasks.long.columns.prompt"]),
        ("task.tasks.long.rewards.accuracy=final", ["task.tasks.long.rewards.accuracy: unknown name"]),
        ("task.tasks.long.rewards.accuracy=null", ["task.tasks.long.rewards: the objective grpo needs"]),
        ("task.tasks.long.name=promts", ["task.tasks.long.name: unknown name"]),
        ("task.tasks.long.name=mix", ["task.tasks.long.name: a mix cannot hold a mix"]),
        ("task.tasks.long=prompts", ["task.tasks.long: should be a mapping"]),
        ("task.tasks.long.wieght=1", ["task.tasks.long.wieght: unknown key. Did you mean 'weight'"]),
        (
            "task.tasks.long.turns=1",
            ["task.tasks.long.turns: unknown key. Did you mean 'task.tasks.long.rollout.turns'"],
        ),
        ("task.tasks.lomg.weight=1", ["task.tasks.lomg.name: required", "short, long"]),
        ("task.tasks.lomg=null", ["task.tasks.lomg: there is no such task to remove. Did you mean 'long'"]),
        ("eval.metric=lomg/reward", ["eval.metric: there is no task 'lomg'. Did you mean 'long'"]),
        ("train.gate.at_least={short/reward: 1}", ["train.gate: the task short has no held-out examples"]),
        ("task.tasks.long.weight=-1", ["task.tasks.long.weight: should be greater"]),
        ("task.tasks.long.rollout.temperature=2", ["task.tasks.long.rollout.temperature: all tasks share"]),
        ("task.tasks.long.rollout.turn=2", ["task.tasks.long.rollout.turn: unknown key. Did you mean 'turns'"]),
        ("task.tasks.long.rollout.turns=2", ["task.tasks.long.rollout.turns: the task prompts has one turn"]),
        ("task.tasks.long.rollout.max_new_tokens=0", ["task.tasks.long.rollout.max_new_tokens: should be"]),
        ("task.tasks.long.rollout.max_prompt_tokens=5", ["other.jsonl", "task.tasks.long.rollout.max_prompt_tokens"]),
        ("task.tasks.long.environment=none.py:A", ["task.tasks.long.environment"]),
        ("task.tasks.long.processor_kwargs={a: 1}", ["task.tasks.long.processor_kwargs: the tasks share"]),
        ("task.tasks.mean={name: prompts}", ["task.tasks: 'mean' cannot name a task"]),
        ("task.tasks={short: null, long: null}", ["task.tasks: give the tasks by name"]),
        ("task.tasks={short: {weight: 0}, long: {weight: 0}}", ["needs a weight above 0"]),
        ("rollout.turns=3", ["rollout.turns: each task of the mix has one turn"]),
        ("rollout.overlong_buffer=4", ["task.tasks.short", "overlong_buffer cannot exceed"]),
        ("objective={name: routed, accuracy_reward: other}", ["task.tasks.short: objective.accuracy_reward"]),
    ],
)
def test_a_mistake_in_one_task_is_named_before_anything_is_written(trial, override, words):
    run = mix_trial(trial, {"short": SHORT, "long": EVALUATED["long"]})
    run.attempt(override).refused(*words)
    assert not run.out.exists()


@pytest.mark.processes
def test_a_reward_that_fails_in_training_is_named_with_its_task(trial):
    broken = SHORT | {"rewards": {"accuracy": f"{REWARDS}:raises_on_last_rank"}}
    run = mix_trial(trial, {"long": LONG, "broken": broken})
    run.attempt(world=2).refused("task.tasks.broken.rewards.accuracy raised KeyError")


def test_another_name_for_a_task_drops_its_inherited_keys_and_the_runs_turns_go_to_tasks_that_have_any(trial, caller):
    run = mix_trial(trial, {"short": SHORT, "long": LONG}, NO_EXPORT, model=caller())
    run.run(f"task.tasks.long.name={TALK['name']}", "rollout={turns: 2, max_new_tokens: 4}", record=False)
    assert {line["turn"] for line in of_task(run.samples(), "long")} == {0, 1}
    assert all("turn" not in line for line in of_task(run.samples(), "short"))
    assert run.metrics()[0]["tasks/long/rollout/turns"] == 2

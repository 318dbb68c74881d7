"""Only a score that was measured in full decides anything, and a run that has not learned says so."""

import json
import math

import pytest
import torch

from oneloop import UserError, evaluate
from oneloop.launch.plan import make_plan
from oneloop.launch.results.standings import standings
from oneloop.launch.results.verdict import ranked_variants
from oneloop.launch.variants import Sweep
from oneloop.plan.prepare import prepare_run
from oneloop.runtime import ranks
from oneloop.runtime.scores import valid_score
from oneloop.settings.load import load_run
from tests.support.models import write_model
from tests.support.pool import in_pool
from tests.support.ranks import Ranks
from tests.support.runs import NO_EXPORT, ROWS, reward, write_jsonl

FILE = '''
import time

def wrong(completions, **_):
    return [0.0] * len(completions)

def right(completions, **_):
    return [1.0] * len(completions)

def first_only(number, **_):
    return [1.0 if n == 0 else None for n in number]

class Late:
    def reset(self, number, **row):
        self.number, self.is_stuck = number, number > 0
    def look(self, side: str) -> str:
        """Looks.

        Args:
            side: Any.
        """
        time.sleep(60 * self.is_stuck)
    def get_reward(self):
        return None if self.is_stuck else 1.0
'''
HELD_OUT = {"task": {"eval_file": "held_out.jsonl"}}
GATED = {"train": {"gate": {"at_least": {"reward": 0.9}}, "steps": 2}, "eval": {"every": 1}}


@pytest.fixture
def own(trial):
    def written(*layers, **options):
        run = trial(HELD_OUT, *layers, **options)
        (run.folder / "own.py").write_text(FILE)
        write_jsonl(run.folder / "held_out.jsonl", [row | {"prompt": f"Held out: {row['prompt']}"} for row in ROWS])
        return run

    return written


def rewards(**functions):
    return {"task": {"rewards": {"accuracy": None} | {name: f"own.py:{own}" for name, own in functions.items()}}}


def scores(run, *overrides):
    output = (
        in_pool(evaluate.main, [str(run.config), "--output", "scores", *overrides], cwd=run.folder).succeeded().output
    )
    estimates = json.loads((run.folder / "scores/results.json").read_text())["estimates"]
    return {name: estimate["mean"] for name, estimate in estimates.items()}, output


def test_accuracy_is_not_guessed_from_a_sum_of_rewards(own):
    run = own(rewards(correct="wrong", format="right"), {"eval": {"samples": 2}})
    found, output = scores(run)
    each = {"reward": 1, "rewards/correct": 0, "rewards/format": 1}
    assert found == {f"{label}/{name}": value for label in ("greedy", "avg@2") for name, value in each.items()}
    assert "set eval.accuracy_reward" in output
    for name, accuracy in (("correct", 0), ("reward", 1)):
        found, _ = scores(run, f"eval.accuracy_reward={name}")
        assert found["greedy/accuracy"] == found["avg@2/accuracy"] == found["pass@2"] == accuracy
    with pytest.raises(UserError, match=r"objective\.accuracy_reward: .* one of correct, format"):
        prepare_run(load_run(run.config, ["objective.name=self_distill"]))
    prepare_run(load_run(run.config, ["objective.name=self_distill", "objective.accuracy_reward=reward"]))


def test_a_partial_evaluation_decides_nothing_unless_the_user_accepts_it(own):
    run = own(NO_EXPORT, GATED, rewards(mine="first_only")).run()
    assert [line["eval/unmeasured/reward"] for line in run.metrics()] == [0.75] * 3
    assert not (run.out / "best").exists() and "eval/reward covers only 25% of the held-out samples" in run.output
    accepting = own(NO_EXPORT, GATED, rewards(mine="first_only"), {"eval": {"max_unmeasured_share": 0.75}}).run()
    assert "met its gate at step 0" in accepting.output and "on 25.0% of the held-out samples" in accepting.output
    assert "on 1 of 4 examples" in scores(accepting)[1]


def test_a_reward_for_only_some_rows_says_what_it_covers_and_gives_no_accuracy(own):
    found, output = scores(own({"task": {"rewards": {"accuracy": "own.py:first_only", "other": "own.py:wrong"}}}))
    assert found == {"greedy/reward": 0.25, "greedy/rewards/accuracy": 1, "greedy/rewards/other": 0}
    assert "on 1 of 4 examples" in output and "is None for 75.0% of the samples" in output


@pytest.mark.processes
def test_rows_on_which_a_tool_is_late_leave_the_evaluation_partial(own, caller):
    task = {"environment": "own.py:Late", "rewards": {"accuracy": None}}
    rollout = {"tool_timeout_seconds": 0.1, "turns": 2, "max_new_tokens": 3, "group_size": 2, "tool_concurrency": 8}
    run = own(NO_EXPORT, GATED, {"task": task, "rollout": rollout}, model=caller()).run(env={"NEW": "process"})
    assert run.metrics()[0]["eval/reward"] == 1 and run.metrics()[-1]["step"] == 2 and not (run.out / "best").exists()
    outcome = Ranks(evaluate.main, [str(run.config)], cwd=run.folder).wait().refused("covers only 25%")
    assert "interval" not in outcome.output


def test_rows_without_a_readable_reference_do_not_make_a_score_partial(own):
    run = own(NO_EXPORT, {"task": {"rewards": {"accuracy": "final_number"}}})
    write_jsonl(
        run.folder / "held_out.jsonl", [{"prompt": "1?", "completion": "18"}, {"prompt": "2?", "completion": "No"}]
    )
    assert run.run().metrics()[0]["eval/reward/ungraded"] == 0.5 and (run.out / "best").exists()
    assert "on 1 of 2 examples" in scores(run)[1]


@pytest.mark.parametrize(
    ("metrics", "valid"),
    [
        ({"eval/a/unmeasured/reward": 0.1}, {"eval/a/loss", "eval/b/reward"}),
        ({"eval/a/unmeasured/style": 0.1}, {"eval/a/reward", "eval/a/loss", "eval/b/reward"}),
        ({"eval/a/failed/style": 0.5}, {"eval/a/reward", "eval/a/loss", "eval/b/reward"}),
        ({"eval/a/failed/style": 0.5, "eval/a/reward/ungraded": 0.5}, {"eval/a/loss", "eval/b/reward"}),
        ({"eval/a/loss": math.inf, "eval/a/reward": None}, {"eval/a/rewards/style", "eval/b/reward"}),
    ],
)
def test_which_metrics_a_gap_makes_invalid(metrics, valid):
    names = "eval/a/reward", "eval/a/rewards/style", "eval/a/loss", "eval/b/reward"
    assert {name for name in names if valid_score(dict.fromkeys(names, 1.0) | metrics, name, 0) == 1} == valid


def test_a_sweep_ranks_by_valid_scores(own):
    base = own()
    (file := base.folder / "sweep.yaml").write_text(
        f"config: config.yaml\noutput_dir: {base.folder}\nvariants: {{down: null, up: null, exported: null}}"
    )
    plan = make_plan(Sweep(file))
    outage = {"eval/reward": 0.9, "eval/failed/accuracy": 0.5, "eval/reward/ungraded": 0.5}
    logs = {"down": [{"eval/reward": 0.2}, outage], "up": [{"eval/reward": 0.5}], "exported": [{"eval/reward": 1.0}]}
    for name, lines in logs.items():
        write_jsonl(base.folder / name / "metrics.jsonl", [{"step": step} | line for step, line in enumerate(lines)])
    (base.folder / "exported/best").mkdir()  # It was chosen again after its held-out data had changed.
    (base.folder / "exported/best/score.json").write_text('{"best": 0.3, "best_step": 4}')
    variants = ranked_variants(standings(base.folder, plan))
    ranking = [(variant.name, variant.scores, variant.rows[0].best) for variant in variants]
    assert ranking == [("exported", [1.0], 0.3), ("up", [0.5], 0.5), ("down", [], 0.2)]


@pytest.mark.processes
def test_a_missed_gate_is_named_with_its_distance_and_may_stop_the_run(own):
    phases = [{"name": "a", "train": GATED["train"]}, {"name": "b"}]
    run = own(reward("constant"), {"phases": phases}).run()
    assert "a missed its gate: eval/reward is 0.35, which is 0.55 below 0.9" in run.output
    assert "a finished" not in run.output and (run.out / "b/final").exists()

    strict = own(reward("constant"), {"phases": phases})
    for _ in range(2):  # The same command again does not go on either.
        strict.attempt("phases.a.train.gate.required=true", world=2).refused("train.gate.required", "0.55 below 0.9")
    assert (strict.out / "a/final").exists() and not (strict.out / "b").exists()
    assert (strict.run().out / "b/final").exists()


def with_gradients_that_are_not_finite():
    torch.nn.utils.get_total_norm = lambda gradients: torch.tensor(math.nan)


@pytest.mark.processes
def test_a_run_whose_every_update_is_skipped_fails(trial):
    run = trial({"train": {"steps": 4}, "checkpoint": {"every": 2}})
    run.attempt(setup=[with_gradients_that_are_not_finite], world=2).refused("not finite in all 4 steps")
    run.attempt().refused("not finite in all 4 steps")
    assert not (run.out / "final").exists() and not (run.out / "finished.json").exists()


def test_a_short_run_without_any_gradient_says_so(trial):
    assert "the gradient was 0 in all 2 steps" in trial(NO_EXPORT, reward("constant")).run("train.steps=2").output


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"eval_file": "train.jsonl[1:]", "train_file": "train.jsonl[:3]"}, "2 of the 3 held-out examples have"),
        ({"eval_file": {"a": "held_out.jsonl", "b": "chats.jsonl"}}, "1 of the 2 held-out examples of the set `b`"),
        ({}, None),
    ],
)
def test_held_out_prompts_that_are_trained_on_are_counted(own, capsys, files, words):
    run = own({"task": files})
    chats = [
        [{"role": "user", "content": "Hi "}],
        [{"role": "system", "content": "Hum."}, {"role": "user", "content": "Hi"}],
    ]
    write_jsonl(run.folder / "chats.jsonl", [{"messages": chat} for chat in chats])
    ranks.PRINTED_ONCE.clear()
    prepare_run(load_run(run.config))
    output = capsys.readouterr().out
    assert output.count("also in the training data") == bool(words) and (words or "") in output


@pytest.mark.parametrize(
    ("reference", "asks", "is_taught"),
    [("18", False, False), ("18", True, True), ("She has 9 eggs at 2 each, so 18.", False, True)],
)
def test_a_bare_answer_is_not_taught_in_place_of_long_replies(trial, tmp_path, reference, asks, is_taught):
    layer = {"objective": {"name": "routed", "teach_bare_answers": asks}, "rollout": {"max_new_tokens": 48}}
    run = trial(NO_EXPORT, reward("constant"), layer, model=write_model(tmp_path / "model", "llama", stops=()))
    write_jsonl(run.data, [row | {"completion": reference} for row in ROWS])
    (metrics,) = run.run().metrics()
    assert metrics["route/sft"] == 1 and metrics["route/sft_without_reference"] == (not is_taught)
    assert (metrics["grad_norm"] > 0) == is_taught == ("objective.teach_bare_answers" not in run.output)

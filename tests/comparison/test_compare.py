"""compare.py over real runs, evaluations and sweeps."""

import json
import re
import shutil
from statistics import fmean

import numpy as np
import pytest
from PIL import Image
from scipy import stats

from oneloop import Example, compare, evaluate
from oneloop.comparison.paired import interval_of_difference
from oneloop.data.sample_lines import _hash_of
from oneloop.launch.plan import make_plan
from oneloop.launch.variants import Sweep
from oneloop.runtime.image_files import ImageFile, digest_of
from oneloop.settings.nested import merge
from tests.support.callers import BOX
from tests.support.pool import in_pool
from tests.support.ranks import ROOT
from tests.support.runs import NO_EXPORT, ROWS, read_jsonl, write_jsonl
from tests.support.sweeps import Launcher
from tests.support.tasks import RELAY

EVALUATED = {"task": {"eval_file": "held_out.jsonl"}, "eval": {"samples": 2}, "train": {"lr": 0.1}}
HELD_OUT = [*ROWS, ROWS[0], {"prompt": "\x1b[2J$\\frac{$", "completion": "x", "number": 9}]


@pytest.fixture
def compared(tmp_path, capsys):
    """Runs compare.py, and returns what it printed and its comparison.json."""

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stopped:
            compare.main([*map(str, arguments), "--output", str(tmp_path / "compared")])
        if stopped.value.code:
            return stopped.value.code, None
        return capsys.readouterr().out, json.loads((tmp_path / "compared/comparison.json").read_text())

    return run


def evaluated(trial, rows, *layers):
    run = trial(EVALUATED, *layers)
    write_jsonl(run.folder / "held_out.jsonl", rows)
    return run.run(record=False)


def rewards_by_row(run):
    samples = read_jsonl(run.out / "eval_rollouts/step-1.jsonl")
    return [fmean(sample["reward"] for sample in samples[n : n + 2]) for n in range(0, len(samples), 2)]


def test_two_runs_are_paired_by_example_whatever_the_order_and_the_system_prompt(trial, compared, tmp_path):
    first = evaluated(trial, HELD_OUT)
    reordered = [*HELD_OUT[1:], {"prompt": "Only here", "number": 5}, HELD_OUT[0]]
    second = evaluated(trial, reordered, {"task": {"system_prompt": "Be brief."}, "train": {"lr": 0.2}})
    output, summary = compared(first.out, second.out, "--examples=9")

    then = rewards_by_row(first)
    now = [rewards_by_row(second)[index] for index in (3, 0, 1, 2, 6, 4)]  # Equal rows pair up in their order.
    (paired,) = summary["paired"][str(second.out)]
    assert (paired["examples"], paired["left_out"]) == (6, 1) and "6 of 7" in output
    assert paired["interval"] == pytest.approx(list(stats.ttest_rel(now, then).confidence_interval()))
    changes = sorted(np.subtract(now, then))
    listed = [each["other"]["score"] - each["baseline"]["score"] for each in paired["lost"] + paired["won"][::-1]]
    assert listed == pytest.approx(changes) and len(paired["won"]) == sum(change > 0 for change in changes)
    assert re.search(r"train.lr +0.1 +0.2\n", output) and re.search(r"task.system_prompt +null +Be brief.\n", output)
    assert "held_out.jsonl, line 5" in output and "\x1b" not in output
    assert len(Image.open(tmp_path / "compared/curves.png").getcolors(1 << 20)) > 50

    scores = second.folder / "$x^$"
    arguments = [str(second.config), f"model.path={second.out / 'final'}", "--output", str(scores)]
    in_pool(evaluate.main, arguments, 1, second.folder).succeeded()
    output, summary = compared(second.out, scores, "--metric", "rewards/accuracy")
    (paired,) = summary["paired"][str(scores)]
    assert summary["score"] == "rewards/accuracy" and list(summary["settings"]) == ["model.path"]
    assert (paired["examples"], paired["interval"], paired["won"], paired["lost"]) == (7, [0, 0], [], [])
    assert "decoded differently" not in output
    assert "eval/pass@2" in compared(scores, shutil.copytree(scores, tmp_path / "copy"), "--metric=pass@2")[0]
    assert "decoded differently" in compared(scores, evaluated(trial, HELD_OUT, {"eval": {"samples": 1}}).out)[0]


@pytest.mark.parametrize(
    "layer", [merge(BOX, {"task": {"eval_file": "train.jsonl"}}), RELAY], ids=["episodes", "agents in turns"]
)
def test_examples_of_several_turns_have_the_score_that_the_run_logged(trial, caller, compared, layer):
    run = trial(NO_EXPORT, layer, {"eval": {"samples": 2, "every": 1}}, model=caller()).run(record=False)
    _, summary = compared(run.out, shutil.copytree(run.out, run.folder / "copy"), "--metric=reward")
    (paired,) = summary["paired"][str(run.folder / "copy")]
    assert paired["mean"] == pytest.approx(run.metrics()[-1]["eval/reward"])


def test_a_sweep_is_compared_by_variant_with_its_leader_first(trial, compared):
    base = trial(NO_EXPORT, EVALUATED, {"task": {"eval_file": {"easy": "train.jsonl[:2]", "hard": "train.jsonl[2:]"}}})
    launcher = Launcher(base)
    launcher.write(variants={"slow": {"train.lr": 0.01}, "fast": None}, seeds=[0, 1])
    launcher.folder.mkdir()
    plan = make_plan(Sweep(launcher.file))
    plan.write(launcher.folder)
    last = {}
    for run in plan.variants:
        base.config, base.out = launcher.folder / run.folder / "variant.yaml", launcher.folder / run.folder
        last.setdefault(run.variant, []).append(base.run(record=False).metrics()[-1])

    output, summary = compared(launcher.folder)
    leader, other = sorted(last, key=lambda name: -fmean(line["eval/easy/reward"] for line in last[name]))
    assert summary["baseline"] == leader and list(summary["settings"]) == ["train.lr"] and "one seed" not in output
    for name, paired in zip(("easy", "hard"), summary["paired"][other], strict=True):
        assert paired["mean"] == pytest.approx(fmean(line[f"eval/{name}/reward"] for line in last[other]))


def test_an_example_with_an_image_is_known_by_the_image_and_not_by_its_place():
    def hash_of(name, content):
        image = ImageFile(name)
        image.digest = digest_of(content)
        return _hash_of(Example("<image>What is it?", info={"image": image}, images=[image], origin=name))

    assert (
        hash_of("a.jsonl, line 1", b"cat") == hash_of("b.jsonl, line 2", b"cat") != hash_of("a.jsonl, line 1", b"dog")
    )


def test_the_interval_allows_for_seeds_as_well_as_examples():
    """The sides are equal, and a seed moves all of a run's examples together."""
    generator = np.random.default_rng(0)
    for has_same_seeds in (True, False):
        misses = 0
        for _ in range(200):
            first, second = generator.normal(size=(2, 3, 1)) + generator.normal(size=(2, 3, 50))
            low, high = interval_of_difference(first, second, has_same_seeds)
            misses += not low <= 0 <= high
        assert 2 <= misses <= 16


def test_runs_of_a_release_are_paired_by_their_prompts(compared):
    folder = ROOT / "tests/fixtures/sweep-0177dda/out"
    finished, stopped = (folder / f"phases.rl.train.lr=0.01,seed={seed}" for seed in (0, 1))
    output, summary = compared(finished, stopped)
    (paired,) = summary["paired"][str(stopped)]
    assert (paired["baseline_mean"], paired["mean"]) == pytest.approx((0.6222, 0.4074), abs=1e-4)
    assert list(summary["settings"]) == ["seed"] and "evaluated at different steps: 0, 4" in output


def test_what_cannot_be_compared_is_named_and_no_other_file_is_replaced(trial, compared, tmp_path):
    sft = trial(NO_EXPORT, {"objective": {"name": "sft"}}).run(record=False).out
    released = ROOT / "tests/fixtures/sweep-0177dda/out/phases.rl.train.lr=0.01,seed=0"
    (tmp_path / "results.json").write_text("[1]")
    refusals = {
        (sft,): "only one thing",
        (sft, sft): "given twice",
        (sft, tmp_path / "gone"): "does not exist",
        (sft, ROOT / "docs"): "is no run",
        (sft, tmp_path): "no results.json of evaluate.py",
        (sft, released, "--metric=accuracy"): "They have: reward, rewards/letters",
    }
    for arguments, words in refusals.items():
        assert words in compared(*arguments)[0]
    assert f"{sft} has no held-out samples" in compared(sft, released)[0]

    (tmp_path / "compared/comparison.json").write_text("mine")
    assert "did not write" in compared(sft, released)[0]
    assert (tmp_path / "compared/comparison.json").read_text() == "mine"

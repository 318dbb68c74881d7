"""The GPU check's scheduler and report, on small stand-in processes. .ci/run rehearses real checks."""

import os
import sys
import threading
import time

import psutil
import pytest

from benchmarks.gpu_job import Check, Result
from benchmarks.gpu_report import HEADLINE, Report, on_trl
from benchmarks.gpu_schedule import Scheduler
from tests.support import on_gpu
from tests.support.ranks import ROOT

pytestmark = pytest.mark.processes

WORK = {"rows": 32, "prompt_tokens": 7360, "prompts_digest": "a", "completion_tokens": 768, "trained_weights": 9}
TIMES = {"step": 0.2, "sample": 0.1, "update": 0.03, "sync": 0.01}
OURS = WORK | TIMES | {"gap": 0.01}
TRL = WORK | TIMES | {"step": 0.7}


def scheduler(tmp_path, **options):
    return Scheduler(tmp_path, os.environ, **({"gib": 10, "ranks": 3, "seconds_per_check": 60} | options))


def python(code):
    return lambda job: Result("ok", job.run([sys.executable, "-c", code]))


def test_checks_share_memory_and_cores_and_a_timed_one_runs_alone(tmp_path):
    running, seen, lock = set(), [], threading.Lock()

    def check(label, gib, ranks=1):
        def run(job):
            with lock:
                running.add(label)
                seen.append("".join(sorted(running)))
            time.sleep(0.2)
            with lock:
                running.remove(label)
            return Result("ok", "")

        return Check(label, run, gib, ranks)

    checks = [check("a", 6), check("b", 6), check("c", 4), check("T", None), check("d", 1, 2), check("e", 1, 2)]
    assert len(list(scheduler(tmp_path).run(checks))) == 6
    assert "ac" in seen and not any({"a", "b"} <= set(together) for together in seen)
    assert seen[3:] == ["T", "d", "e"]


def test_a_check_that_is_crowded_out_runs_again_alone_and_a_failure_stops_no_other(tmp_path):
    once = f"import pathlib; p = pathlib.Path(r'{tmp_path}/tried'); p.exists() or exit(p.touch() or 'out of memory')"
    checks = [Check("once", python(once), 1), Check("always", python("exit('CUDA out of memory')"), 1)]
    checks += [Check("broken", python("1 / 0"), 1), Check("fine", python("pass"))]
    results = {check.label: result for check, result in scheduler(tmp_path).run(checks)}
    assert [results[check.label].status for check in checks] == ["ok", "FAILED", "FAILED", "ok"]
    assert "run alone" in results["once"].summary and "ZeroDivisionError" in results["broken"].error


@pytest.mark.parametrize("limit", ["the run's", "the check's"])
def test_a_time_limit_ends_a_checks_processes(tmp_path, limit):
    code = "import subprocess; child = subprocess.Popen(['sleep', '60'], start_new_session=True); print(child.pid, "
    checks = [Check("slow", python(code + "flush=True); child.wait()")), Check("next", python("pass"))]
    options = {"end": time.monotonic() + 1} if limit == "the run's" else {"seconds_per_check": 1}
    statuses = [result.status for _, result in scheduler(tmp_path, **options).run(checks)]
    assert statuses == (["not run", "not run"] if limit == "the run's" else ["FAILED", "ok"])
    child = int((tmp_path / "slow/output.log").read_text())
    time.sleep(0.1)
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE


def new_report(tmp_path, gpu="NVIDIA H100 80GB HBM3", setup="one GPU", code="first"):
    parts = {"headline": [HEADLINE, on_trl(HEADLINE)], "other": ["failed", "cut short"]}
    return Report(tmp_path / "report.md", parts, gpu, setup, code)


@pytest.mark.parametrize(
    ("gpu", "ours", "trl", "verdicts"),
    [
        ("NVIDIA H100", {}, {}, ["| met", "| met", "3.50× | met"]),
        ("NVIDIA H100", {"gap": 0.06, "update": 0.041}, {"step": 0.59}, ["missed"] * 3),
        ("NVIDIA H200", {}, {"completion_tokens": 900}, ["| met", "no H100", "work differs"]),
        ("NVIDIA H100", {}, {"prompts_digest": "b"}, ["| met", "| met", "work differs"]),
        (None, {}, {}, ["rehearsal"] * 3),
    ],
)
def test_the_targets_are_judged_only_on_the_right_gpu_and_the_same_work(tmp_path, gpu, ours, trl, verdicts):
    report = new_report(tmp_path, gpu)
    report.add(HEADLINE, Result("ok", "", OURS | ours))
    assert "has not run yet" in report.targets()[-1]
    report.add(on_trl(HEADLINE), Result("ok", "", TRL | trl))
    for verdict, line in zip(verdicts, report.targets()[1:], strict=True):
        assert verdict in line and line in report.path.read_text()
    assert bool(report.failures([HEADLINE])) == ("work differs" in verdicts)


def test_the_next_command_goes_on_and_repeats_a_failure_only_with_other_code(tmp_path):
    first, statuses = new_report(tmp_path), {HEADLINE: "ok", "failed": "FAILED", "cut short": "not run"}
    for label, status in statuses.items():
        first.add(label, Result(status, ""))
    for code, settled in (("first", [True, True, False]), ("second", [True, False, False])):
        report = new_report(tmp_path, code=code)
        assert report.load() is None and list(map(report.is_settled, statuses)) == settled
        assert ("the code has changed" in report.row(HEADLINE)) == (code == "second")
    elsewhere = new_report(tmp_path, setup="another GPU")
    assert elsewhere.load() == "one GPU" and not elsewhere.results


def test_the_gpu_suite_names_files_and_tests_that_exist():
    source = "".join((ROOT / "tests" / name).read_text() for name in on_gpu.FILES)
    assert [name for name in on_gpu.BIT_FOR_BIT if f"def {name}(" not in source] == []

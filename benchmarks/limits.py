"""How soon a hang ends, how soon input past a limit is refused under a 4 GiB cap, and what a time limit costs."""

import contextlib
import gzip
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Iterator
from pathlib import Path

import psutil

from benchmarks.runs import ROOT, launcher

HANGS = ROOT / "tests/support/hangs.py"
KINDS = ("sleep", "loop", "swallowed", "regex", "power", "coroutine", "child", "native", "coroutine_regex")
CAP, PATIENCE = 4 << 30, 10
CONFIG = f"""
model: {{path: {ROOT}/configs/models/tiny.yaml}}
task: {{name: prompts, train_file: rows.jsonl, rewards: {{own: {{function: "{HANGS}:sleep", timeout_seconds: 2}}}}}}
rollout: {{group_size: 2, max_new_tokens: 4}}
train: {{steps: 3}}
"""
ROW = b'{"prompt": "Count to ten."},'
ENVIRONMENT = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}


def train(folder: Path, name: str, *overrides: str, ranks: int = 1, capped: bool = False) -> str:
    """It must fail, and leave no process. Returns what it printed."""

    def cap() -> None:
        resource.setrlimit(resource.RLIMIT_AS, (CAP, CAP))

    command = [*launcher(ranks), str(ROOT / "train.py"), "config.yaml", f"output_dir={name}", *overrides]
    environment, limit = ENVIRONMENT | {"STARTED_IN": str(folder)}, cap if capped else None
    done = subprocess.run(command, cwd=folder, env=environment, preexec_fn=limit, capture_output=True, text=True)
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get("STARTED_IN") == str(folder):
                process.wait(2)
                assert not process.is_running() or process.status() == psutil.STATUS_ZOMBIE, process
    assert done.returncode, done.stdout
    return done.stderr


def hangs(folder: Path) -> None:
    """From the first step's log line, which is within milliseconds of the hang, to the launcher's exit."""
    cases = {kind: [f"task.rewards.own.function={HANGS}:{kind}"] for kind in KINDS}
    cases["Hanging.score"] = [f"task.name={HANGS}:Hanging", "task.timeout_seconds=2"]
    for kind, overrides in cases.items():
        for ranks in (1, 2):
            output = train(folder, name := f"{kind}-{ranks}", *overrides, ranks=ranks)
            seconds = time.time() - (folder / name / "metrics.jsonl").stat().st_mtime
            assert "timeout_seconds" in output and f"hangs.py:{kind}" in output and seconds < PATIENCE, output
            saved = [path.name for path in (folder / name).glob("checkpoints/step-*")]
            print(f"{kind:20} {ranks} rank(s) {seconds:5.1f} s   saved {saved}", flush=True)


def oversized(folder: Path) -> Iterator[tuple[str, str]]:
    def written(name: str, start: bytes, filling: bytes, size: int) -> str:
        pack, block = gzip.compress if name.endswith(".gz") else bytes, filling * ((1 << 24) // len(filling))
        (file := folder / name).write_bytes(pack(start))
        with file.open("ab") as stream:
            stream.writelines([pack(block)] * (size >> 24))
        return f"task.train_file={name}"

    (folder / "long.jsonl").write_text(json.dumps({"prompt": "word " * 3_200_000}))
    yield "a prompt of 16 million characters", "task.train_file=long.jsonl"
    yield "an array of 2 GiB", written("rows.json", b"[", ROW, 2 << 30)
    yield "an array of 64 GiB in gzip", written("rows.json.gz", b"[", ROW, 64 << 30)
    yield "one string of 8 GiB in gzip", written("string.json.gz", b'[{"prompt": "', b"x", 8 << 30)
    yield "8 GiB of spaces in gzip", written("spaces.json.gz", b"[", b" ", 8 << 30)
    yield "8 GiB of brackets in gzip", written("deep.json.gz", b'[{"a": ', b"[", 8 << 30)
    for key in ("rollout.group_size", "train.prompts_per_step", "train.passes", "model.lora.rank"):
        yield f"{key}=1e9", f"{key}=1e9"


def refusals(folder: Path) -> None:
    """The whole command, with its imports."""
    for label, override in oversized(folder):
        start = time.monotonic()
        output = train(folder, "refused", override, capped=True)
        seconds = time.monotonic() - start
        assert "error: " in output and "Traceback" not in output and seconds < PATIENCE, (label, seconds, output)
        print(f"{label:36} {seconds:5.1f} s   {output.partition('error: ')[2].replace(f'{folder}/', ''):.90}".rstrip())


def overhead(folder: Path) -> None:
    from oneloop import Sample
    from oneloop.data.prompts import PromptsConfig, PromptsTask

    (folder / "quick.py").write_text("def quick(completions): return [0.0] * len(completions)")
    for settings in ({"timeout_seconds": None}, {}, {"isolated": True}):
        rewards = {"quick": {"function": f"{folder}/quick.py:quick"} | settings}
        config = {"name": "prompts", "train_file": str(folder / "rows.jsonl"), "rewards": rewards}
        task = PromptsTask(PromptsConfig.model_validate(config), 0)
        example = next(iter(task.contents_by_key()["train_file"]))
        samples = [Sample(example, example.prompt, [1], [2], "text")] * 32
        best = min(timeit.repeat("task.score(samples)", number=200, globals=locals())) / 200
        print(f"scoring 32 samples with {settings or 'the defaults'}: {best * 1e6:.0f} µs")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "config.yaml").write_text(CONFIG)
        Path(scratch, "rows.jsonl").write_text('{"prompt": "Count to ten."}\n' * 4)
        for part in (hangs, refusals, overhead):
            if part.__name__ in sys.argv or not sys.argv[1:]:
                part(Path(scratch))

"""Start real sweeps over a trial's config, and read their status."""

import functools
import os
import re
import subprocess
import sys
import time

import torch

from oneloop.launch import sweep
from oneloop.settings import yaml_text
from tests.support.ranks import ROOT, Ranks
from tests.support.runs import REWARDS, read_jsonl
from tests.support.warm import start_warm

GRADER = f"""
import json, os, pathlib, runpy, time

noise = runpy.run_path({str(REWARDS)!r})["noise"]
here = pathlib.Path(__file__).parent
KEYS = ("CUDA_VISIBLE_DEVICES", "RANK", "LOCAL_WORLD_SIZE", "TORCH_ELASTIC_SHUTDOWN_TIMEOUT")

def notes(**columns):
    with (here / "seen.jsonl").open("a") as file:
        file.write(json.dumps(dict(zip(KEYS, map(os.getenv, KEYS)), pid=os.getpid())) + "\\n")
    return noise(**columns)

def breaks(**columns):
    raise KeyError("the grader broke")

def waits(**columns):
    while (here / "hold").exists() and (here / "sweep/victim/checkpoints/step-2").exists():
        (here / "held").touch()
        time.sleep(0.1)
    return notes(**columns)
"""
ODD_NAME = '../it\'s "x" $(touch pwned) `touch pwned`; a/b'


def until(condition, limit=600):
    deadline = time.monotonic() + limit
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.1)
    return value


def see_gpus(count):
    torch.cuda.device_count = lambda: count


class Launcher:
    """A sweep over a trial's config. The GPUs that it is shown exist on no machine, so trainers take the CPU."""

    def __init__(self, base):
        self.home, self.folder, self.file = base.folder, base.folder / "sweep", base.folder / "my sweep.yaml"
        (self.home / "grader.py").write_text(GRADER)

    def write(self, **settings):
        self.file.write_text(yaml_text.dump({"config": "config.yaml", "output_dir": str(self.folder)} | settings))

    def start(self, *words, gpus=(), env=None, warm=True):
        """As sweep.sh does, less the time that importing torch takes: here, and if `warm` in every trainer too."""
        env = {"CUDA_VISIBLE_DEVICES": ",".join(gpus)} | (env or {})
        setup = [functools.partial(see_gpus, len(gpus)), *[start_warm] * warm]
        return Ranks(sweep.main, [str(self.file), *words], setup=setup, env=env, cwd=self.home).wait(600)

    def shell(self, *words):
        command = [ROOT / "launch" / "sweep.sh", *words]
        env = os.environ | {"PYTHON": sys.executable, "PYTHONPATH": ""}
        return subprocess.run(command, cwd=self.home, env=env, capture_output=True, text=True, timeout=600)

    def table(self, text=None):
        """State and step by run. With seeds, a table of variants follows after an empty line."""
        text = (text or self.start("status").output).partition("\n\n")[0]
        rows = [re.split(r"  +", line[3:]) for line in text.splitlines() if line.startswith(("   ", "*  "))]
        return {name: (state, step) for name, state, step, *_ in rows[1:]}

    def seen(self):
        return read_jsonl(self.home / "seen.jsonl")

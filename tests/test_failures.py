"""When one rank fails, all leave, and the cause is the last thing printed."""

import os
import signal
import subprocess
import sys
import time

import pytest

from tests.support.ranks import ROOT, free_port
from tests.support.runs import reward


def on_rank_one(action):
    """The other ranks are kept outside any collective, as they would be deaf inside one of NCCL's."""
    from oneloop.loop.team import Team

    Team.update = lambda *_: action() if os.environ["RANK"] == "1" else time.sleep(600)


def die():
    on_rank_one(lambda: os.kill(os.getpid(), signal.SIGKILL))


def divide_by_zero():
    on_rank_one(lambda: 1 / 0)


@pytest.mark.parametrize(("fault", "cause"), [(die, "rank 1 died"), (divide_by_zero, "ZeroDivisionError")])
def test_all_ranks_leave_without_a_launcher(trial, fault, cause):
    outcome = trial().attempt(world=3, setup=[fault])
    assert all(outcome.codes)
    assert cause in outcome.output.strip().splitlines()[-1]


def test_under_torchrun_the_cause_closes_the_output(trial):
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node=2", "--master_addr=127.0.0.1"]
    command = [*launch, f"--master_port={free_port()}", "train.py", trial(reward("raises_on_last_rank")).config]
    result = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=300)
    assert result.returncode == 1
    assert "the grader broke" in "\n".join(result.stdout.strip().splitlines()[-4:]), result.stdout

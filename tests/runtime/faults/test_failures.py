"""When one rank fails, all leave, and the cause is the last thing printed."""

import os
import signal
import time

import pytest
import torch.distributed.run

from tests.support.ranks import Ranks, free_port
from tests.support.runs import reward
from tests.support.warm import start_warm

pytestmark = pytest.mark.processes


def on_rank_one(action):
    """The other ranks are kept outside any collective, as they would be deaf inside one of NCCL's."""
    from oneloop import train

    train.update = lambda *_: action() if os.environ["RANK"] == "1" else time.sleep(600)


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
    launch = ["--nproc_per_node=2", "--master_addr=127.0.0.1", f"--master_port={free_port()}"]
    words = [*launch, "train.py", str(trial(reward("raises_on_last_rank")).config)]
    outcome = Ranks(torch.distributed.run.main, words, setup=[start_warm]).wait()
    assert outcome.codes == [1]
    assert "the grader broke" in "\n".join(outcome.output.strip().splitlines()[-4:]), outcome.output


YIELDING_TASK = """
import oneloop

class Yields(oneloop.Task):
    def examples(self, split):
        yield oneloop.Example(prompt="Hi", completion="Hello")
"""


def test_a_task_that_yields_its_examples_is_told_to_return_a_list(trial):
    run = trial({"task": {"name": "task.py:Yields"}, "objective": {"name": "sft"}})
    (run.folder / "task.py").write_text(YIELDING_TASK)
    run.attempt().refused("Yields.examples must return a list")

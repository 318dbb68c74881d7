"""train.py, but every rank dies of SIGKILL as one step begins: `-m benchmarks.gpu_kill CONFIG [key=value ...]`.

A kill from outside could come too late on a busy machine, where a step takes less time than a look at the log.
"""

import os
import signal
from typing import Any
from unittest import mock

KILLED_AT_STEP = 12
KILL_NOTICE = f"This rank is killed on purpose, before step {KILLED_AT_STEP}."


def main() -> None:
    from oneloop import train
    from oneloop.runtime import ranks

    collect_batch = train.collect_batch

    def collect_or_die(phase: Any) -> Any:
        if phase.progress.step == KILLED_AT_STEP:
            ranks.all_gather(None)  # a barrier, so that rank 0 has logged the step before
            print(KILL_NOTICE, flush=True)
            os.kill(os.getpid(), signal.SIGKILL)
        return collect_batch(phase)

    with mock.patch.object(train, "collect_batch", collect_or_die):
        train.main()


if __name__ == "__main__":
    main()

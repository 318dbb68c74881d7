"""Kill two-rank runs at 20 seeded moments each, and compare them with runs that were left alone."""

import itertools
import os
import tempfile
from collections import Counter
from pathlib import Path

os.environ |= {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}

from tests.support import kills
from tests.support.models import write_model
from tests.support.pool import close_pools
from tests.support.runs import Trial

KILLS = 20


def main(folder: Path) -> None:
    model = write_model(folder / "model", "llama")
    for seed, (case, layers) in enumerate(kills.CASES.items()):
        unbroken = Trial(folder / case, model, *layers)
        unbroken.attempt(world=2, record=False).succeeded()
        series, places = kills.moments(seed), list[str]()
        for number in itertools.count(1):  # a run that reaches its end first is followed by another
            run = Trial(folder / f"{case}-{number}", model, *layers)
            places += kills.run_with_kills(run, series, KILLS - len(places))
            kills.assert_same_run(run, unbroken)
            if len(places) == KILLS:
                break
        print(f"{case}: {KILLS} kills over {number} runs, all equal bit for bit. {dict(Counter(places))}", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        try:
            main(Path(scratch))
        finally:
            close_pools()

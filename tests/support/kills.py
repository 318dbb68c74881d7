"""Kill a two-rank, two-phase run again and again, and let it resume."""

import functools
import itertools
import os
import pkgutil
import random
import re
import signal

from oneloop.runtime.faults import failure
from tests.support.runs import reward

# Four examples, three a step: epochs end inside steps and between them.
RUN = {
    "task": {"eval_file": "train.jsonl"},
    "train": {"steps": 4, "prompts_per_step": 3, "schedule": "linear"},
    "eval": {"every": 2},
    "checkpoint": {"every": 1},
    "phases": [{"name": "a"}, {"name": "b"}],
}
GRPO = reward("only_first_prompt") | {"objective": {"kl_beta": 0.1}, "rollout": {"resample_rounds": 2}}
SELF_DISTILL = {"objective": {"name": "self_distill", "teacher": {"kind": "ema", "update_rate": 0.3}}}
CASES = {"grpo": (RUN, GRPO), "self_distill": (RUN, SELF_DISTILL)}
# Moments to die at: on entering or leaving one of these functions.
PLACES = {
    "step": ("checked_scores", "step", "sample_and_score", "log_metrics"),
    "save": ("write_data", "_checksums", "_flush", "prune", "write_export"),
    "boundary": ("mark_finished", "newest_intact", "load_tensors"),
}
# Where their callers look them up.
OWNERS = {
    "oneloop.data.scoring": ("checked_scores",),
    "torch.optim:AdamW": ("step",),
    "oneloop.rollout:Rollout": ("sample_and_score",),
    "oneloop.runtime.logs.logs:Logs": ("log_metrics",),
    "torch.distributed.checkpoint:FileSystemWriter": ("write_data",),
    "oneloop.runtime.checkpoint": ("_checksums", "load_tensors"),
    "oneloop.runtime.files": ("_flush",),
    "oneloop.runtime.folder:PhaseFolder": ("prune", "mark_finished", "newest_intact"),
    "oneloop.update.agents": ("write_export",),
}


def die_at(function, event, visit, rank):
    """SIGKILL this rank at the `call` or `return` of one visit of a function."""
    (owner,) = [pkgutil.resolve_name(path) for path, functions in OWNERS.items() if function in functions]
    original, visits = getattr(owner, function), itertools.count(1)

    def reach(seen):
        if seen == event and next(visits) == visit:
            print(f"<killed at {event} of {function}>", flush=True)
            os.kill(os.getpid(), signal.SIGKILL)

    def watched(*arguments, **options):
        reach("call")
        result = original(*arguments, **options)
        reach("return")
        return result

    failure.SURVIVOR_DELAY = 0
    if os.environ["RANK"] == str(rank):
        setattr(owner, function, watched)


def moments(seed):
    """An endless seeded series, taking the three kinds of place in turn."""
    rng = random.Random(seed)
    while True:
        for kind, functions in PLACES.items():
            function = rng.choice(functions)
            visit = rng.randint(1, {"step": 3, "save": 25 if function == "_flush" else 3, "boundary": 2}[kind])
            on_any_rank = function in ("step", "sample_and_score", "write_data", "_checksums", "newest_intact")
            yield functools.partial(
                die_at, function, rng.choice(["call", "return"]), visit, rng.randint(0, on_any_rank)
            )


def run_with_kills(run, series, most):
    """Returns where it was killed. It may finish before `most` kills."""
    places = []
    while len(places) < most:
        outcome = run.attempt(world=2, setup=[next(series)], record=False)
        if not any(outcome.codes):
            return places
        assert "<killed at " in outcome.output, outcome.output
        places.append(outcome.output.partition("<killed at ")[2].partition(">")[0])
    run.run(world=2, record=False)
    return places


def assert_same_run(run, unbroken, phases=("a", "b")):
    for phase in phases:
        exports = {file.parent.relative_to(unbroken.out) for file in (unbroken.out / phase).rglob("*.safetensors")}
        assert exports
        for export in exports:
            actual, expected = run.weights(export), unbroken.weights(export)
            assert all(actual[name].equal(expected[name]) for name in expected), export
        untimed = [
            [{k: v for k, v in line.items() if not re.search(r"\b(time|perf)/", k)} for line in r.metrics(phase)]
            for r in (run, unbroken)
        ]
        assert untimed[0] == untimed[1]
        for file in (unbroken.out / phase).glob("*rollouts/*"):
            assert (run.out / file.relative_to(unbroken.out)).read_text() == file.read_text()

"""The sweep's command line: start or resume, status, stop. launch/sweep.sh runs it."""

import argparse
import shlex
import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from oneloop.launch import status, supervisor
from oneloop.launch.state import Pids, SweepPlan, is_live, try_lock
from oneloop.launch.variants import Sweep
from oneloop.runtime import redaction
from oneloop.runtime.errors import UserError
from oneloop.settings import secrets
from oneloop.settings.load import ArgumentParser

VERBS = ("status", "stop")


def start(sweep: Sweep) -> bool:
    """Whether any variant had work left."""
    folder = sweep.folder
    lock = try_lock(folder)
    if lock is None:
        raise UserError(f"The sweep in {folder} is already running. Add `status` to see it, or `stop` to end it.")
    with lock:
        SweepPlan.read(folder)  # It refuses a file of that name that is no plan of ours.
        if (pids := Pids.read(folder)) and (running := pids.running()):
            raise UserError(
                f"The sweep in {folder} lost its supervisor, but {running[0]!r} is already running. "
                "Add `stop` to have it save and exit, then start the sweep again."
            )
        from oneloop.launch.plan import make_plan  # it loads torch, which `status` and `stop` do without

        print("Checking each variant's config, data and start weights.", flush=True)
        plan = make_plan(sweep)
        (folder / Pids.FILE).unlink(missing_ok=True)
        plan.write(folder)
        left = sum(variant.has_work for variant in plan.variants)
        if not left:
            return False
        supervisor.detach(folder, lock, secrets.variables())
    gpus = [slot["CUDA_VISIBLE_DEVICES"] for slot in plan.slots if "CUDA_VISIBLE_DEVICES" in slot]
    where = f"on GPUs {' | '.join(gpus)}" if gpus else "on the CPU, since no GPU is visible"
    print(f"Running {left} of {len(plan.variants)} variants, up to {len(plan.slots)} at a time {where}.")
    print("They go on in the background. Add `status` to this command to see them, or `stop` to end them.")
    print(f"For curves and hyperparameters: tensorboard --logdir {shlex.quote(str(folder))}", flush=True)
    return True


def stop(folder: Path, force: bool) -> None:
    """Returns when the sweep's last process has gone."""
    if not is_live(folder):
        print("Nothing is running.")
        return
    print("Killing the variants." if force else "Waiting for each variant to finish its step and save.", flush=True)
    while is_live(folder) and (pids := Pids.read(folder)):
        if not pids.is_local:
            raise UserError(f"The sweep runs on {pids.host}. Stop it there.")
        if pids.supervised(folder):
            pids.supervisor.send(signal.SIGTERM)
        elif orphans := [name for name in pids.running() if not pids.variants[name].asked_to_stop]:
            for name in orphans:
                pids.variants[name].ask_to_stop(signal.SIGTERM)
            pids.write(folder)
        for attempt in pids.variants.values() if force else ():
            for process in attempt.processes:
                process.send(signal.SIGKILL)
        time.sleep(supervisor.POLL_SECONDS)


def run(sweep: Sweep, verb: str | None, wait: bool, force: bool) -> int:
    folder = sweep.folder
    if verb is None and start(sweep) and not wait:
        return 0
    plan = SweepPlan.read(folder)
    if plan is None:
        raise UserError(
            f"No sweep has been started in {folder}. Use the working directory and output_dir that started it."
        )
    if verb == "stop":
        stop(folder, force)
    while wait and is_live(folder):
        time.sleep(1)
    rows = status.standings(folder, plan)
    print(status.describe(folder, plan, rows))
    return int(wait and any(row.state != "finished" for row in rows))


def main(argv: Sequence[str] | None = None) -> NoReturn:
    redaction.redact_standard_streams()
    parser = ArgumentParser(
        prog="sweep.sh",
        usage="%(prog)s FILE [status | stop] [--wait] [--force] [key=value ...]",
        description="Run the variants of a sweep file in the background. The same command resumes unfinished ones.",
        epilog="`status` prints their table. `stop` has them save and exit. key=value applies to every variant.",
    )
    parser.add_argument("words", nargs="+", help=argparse.SUPPRESS)
    parser.add_argument("--wait", action="store_true", help="stay until the sweep ends; exit with 0 if all finished")
    parser.add_argument("--force", action="store_true", help="with `stop`: kill the variants without saving")
    args = parser.parse_intermixed_args(argv)
    verbs, others = [w for w in args.words if w in VERBS], [w for w in args.words if w not in VERBS]
    if len(verbs) > 1 or not others or any("=" not in word for word in others[1:]):
        parser.error("give one sweep file, at most one of `status` and `stop`, and any key=value after the file")
    if args.force and verbs != ["stop"]:
        parser.error("--force goes with `stop`")
    try:
        sys.exit(run(Sweep(Path(others[0]), others[1:]), verbs[0] if verbs else None, args.wait, args.force))
    except UserError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        print("\nInterrupted. Variants that have started go on: `stop` ends them, `stop --force` without saving.")
        sys.exit(128 + signal.SIGINT)

"""The command line of goal_contexts.py."""

from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from oneloop.runtime import ranks
from oneloop.runtime.errors import UserError, brief
from oneloop.runtime.faults.failure import run_ranks
from oneloop.settings.load import ArgumentParser
from oneloop.tasks.goals.judge import judge
from oneloop.tasks.goals.precompute import precompute
from oneloop.tasks.goals.settings import load_settings
from oneloop.tasks.goals.shards import merge
from oneloop.tasks.goals.split import prepare

STEPS = {
    "prepare": (prepare, "filter conversations, and hold out whole ones"),
    "precompute": (precompute, "infer a goal context for every turn"),
    "merge": (merge, "make one table from the shards of precompute"),
    "judge": (judge, "compare the trained model with the start model, and write a report"),
}


def main(argv: Sequence[str] | None = None) -> NoReturn:
    parser = ArgumentParser(description="Prepare, precompute and judge goal-context distillation.")
    commands = parser.add_subparsers(dest="step", required=True)
    for name, (_, summary) in STEPS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        command.add_argument("config", type=Path, help="a YAML file, such as those in configs/goals")
        command.add_argument("overrides", nargs="*", metavar="key=value", help="such as precompute.workers=32")
    args = parser.parse_args(argv)

    def work() -> int:
        if ranks.world_size() > 1:
            raise UserError("Start this with python, not torchrun. precompute.num_shards spreads the work.")
        config = load_settings(args.config, args.overrides)
        try:
            STEPS[args.step][0](config)
        except OSError as error:
            raise UserError(f"{args.step} stopped ({brief(error)}). The same command resumes.") from None
        return 0

    run_ranks(work)

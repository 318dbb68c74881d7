"""The truth table that sends each sample of a group to GRPO, self-distillation (OPSD) or SFT."""

from collections.abc import Sequence
from typing import Literal

from oneloop.settings.schema import Section

Route = Literal["grpo", "opsd", "sft"]
Mode = Literal["dyme", "opsd_only", "replace_sft", "opsd_on_wrong", "grpo_opsd_joint", "trimode", "rlsd", "copsd_opd"]

# For a group with a correct sample; with none, but recoverable; with none, and not recoverable.
PER_PROMPT: dict[Mode, tuple[Route, Route, Route]] = {
    "dyme": ("grpo", "sft", "sft"),
    "opsd_only": ("opsd", "opsd", "opsd"),
    "replace_sft": ("grpo", "opsd", "opsd"),
    "opsd_on_wrong": ("grpo", "opsd", "sft"),
    "grpo_opsd_joint": ("grpo", "opsd", "sft"),
    "rlsd": ("grpo", "opsd", "sft"),
    "copsd_opd": ("grpo", "opsd", "sft"),
    "trimode": ("opsd", "sft", "sft"),
}


class RouterOptions(Section):
    mode: Mode = "dyme"
    """The row of the truth table."""
    correct_threshold: float = 0.5
    """A sample is correct if its accuracy reward is strictly above this."""
    per_completion_opsd: bool = False
    """In `trimode`, `rlsd` and `copsd_opd`, route each sample on its own."""
    require_format_for_opsd: bool = False
    """Per completion, a correct sample whose format reward is not above 0 goes to SFT."""
    online_sft_on_all_wrong: bool = True
    """Per completion in `rlsd` and `copsd_opd`, the first sample of an all-wrong group goes to SFT."""


def route(
    options: RouterOptions, accuracies: Sequence[float], formats: Sequence[float | None], recoverable: bool
) -> list[Route]:
    """One group's routes. A format reward of None was not supplied."""
    correct = [accuracy > options.correct_threshold for accuracy in accuracies]
    if not (options.per_completion_opsd and options.mode in ("trimode", "rlsd", "copsd_opd")):
        return [PER_PROMPT[options.mode][0 if any(correct) else 1 if recoverable else 2]] * len(correct)

    routes: list[Route] = []
    for number, (is_correct, format_reward) in enumerate(zip(correct, formats, strict=True)):
        is_formatted = not options.require_format_for_opsd or format_reward is None or format_reward > 0
        if options.mode == "trimode":
            routes.append("opsd" if is_correct and is_formatted else "sft")
        elif is_correct:
            routes.append("grpo" if is_formatted else "sft")
        elif number == 0 and not any(correct) and options.online_sft_on_all_wrong:
            routes.append("sft")
        else:
            routes.append("opsd" if recoverable else "sft")
    return routes

"""A context's Markdown: from beliefs to text, and the parts of a stored text."""

import re

from oneloop.tasks.goals.beliefs import Beliefs
from oneloop.tasks.goals.prompts import bullets

PREAMBLE = (
    "## Notes on the user's goals\n"
    "A program guessed these. They may be wrong, and the user neither wrote nor sees them. Use them only to settle "
    "what is ambiguous. Do not mention them or work through them. The latest message comes first, and the notes "
    "have no bearing on the language of your reply."
)
FOCUS = "\n\n### Most likely"
OTHERS = "\n\n### Less likely\n"


def render(beliefs: Beliefs) -> str:
    focus, *rest = beliefs.ranked()
    likely = (goal for goal_set in rest if goal_set.belief.mean > 0.5 for goal in goal_set.goals)
    others = [goal.text for goal in dict.fromkeys(likely) if goal not in focus.goals][: beliefs.options.other_goals]
    text = f"{PREAMBLE}{FOCUS} (confidence {focus.belief})\n{bullets(focus.texts)}"
    return text + OTHERS + bullets(others) if others else text


def focus_only(context: str) -> str | None:
    """The context without its less likely goals. None if `render` did not write it."""
    return context.partition(OTHERS)[0] if FOCUS in context else None


def goals_in(context: str) -> list[str]:
    return re.findall(r"^[ \t]*[-*•][ \t]+(.+)$", context, re.MULTILINE)

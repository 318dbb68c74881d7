"""Choose what a teacher is shown beyond the student's prompt."""

import json
from collections.abc import Collection, Sequence

from oneloop.losses.objective import TaskFacts
from oneloop.losses.options import ContextKind, ContextOptions
from oneloop.records import WHOLE_REWARD, Context, Example, Group, Sample
from oneloop.runtime.errors import UserError, nearest

CLOSING = "\n\nWith that in mind, answer the request above in your own words."
TEMPLATES = {
    "demonstration": "This answer was judged correct:\n{context}" + CLOSING,
    "feedback": "An earlier attempt received this feedback:\n{context}" + CLOSING,
    "reference": "A reference answer reads:\n{context}" + CLOSING,
}


def choose_kind(options: ContextOptions, task: TaskFacts, defaults: Sequence[ContextKind]) -> ContextKind:
    """The configured kind, else the first of `defaults` that the task can supply."""
    kinds = [options.context] if options.context else defaults
    for kind in kinds:
        if not _obstacle(kind, options, task):
            if kind == "demonstration":
                _check_accuracy_reward(options.accuracy_reward, task.reward_names)
            return kind
    if options.context:
        raise UserError(f"objective.context: {_obstacle(options.context, options, task)}")
    raise UserError(
        "objective.context: the task supplies nothing to show the teacher. Give it task.rewards (`demonstration`), "
        "a completion column (`reference`), or a column of your own (`column`, with objective.context_column)."
    )


def _check_accuracy_reward(name: str, names: Collection[str]) -> None:
    if names and name not in (*names, "accuracy", WHOLE_REWARD):
        raise UserError(f"objective.accuracy_reward: the task has no reward '{name}'. {nearest(name, names)}")
    if len(names) > 1 and name not in (*names, WHOLE_REWARD):
        raise UserError(
            f"objective.accuracy_reward: the teacher is shown correct samples, and no reward is named {name}. Name the "
            f"one of {', '.join(names)} that means correct, or `{WHOLE_REWARD}` for their weighted sum."
        )


def _obstacle(kind: ContextKind, options: ContextOptions, task: TaskFacts) -> str | None:
    if kind == "demonstration":
        return (
            None
            if task.has_rewards
            else "`demonstration` needs task.rewards. Without them, use `reference` or `column`."
        )
    if kind == "none" or any(_own_text(kind, options, example) for example in task.examples):
        return None
    if kind == "column":
        hint = nearest(options.context_column, task.examples[0].info)
        return f"no example has text in '{options.context_column}' (objective.context_column). {hint}"
    if kind == "reference":
        return "`reference` needs examples with a completion. task.columns.completion names its column."
    return "`goals` needs the conversations task, with task.contexts_file."


def contexts(kind: ContextKind, options: ContextOptions, group: Group) -> list[Context | None]:
    """One for each of the group's samples."""
    if kind == "demonstration":
        return [_demonstration(options, sample, group) for sample in group.samples]
    return [_context(options, (kind,), _own_text(kind, options, group.example))] * len(group.samples)


def is_success(options: ContextOptions, sample: Sample) -> bool:
    if not (sample.score and sample.graded):
        return False
    bar, accuracy = options.success_threshold, sample.score.rewards.get(options.accuracy_reward, sample.reward)
    return accuracy is not None and accuracy >= min(bar, 1) and (bar <= 1 or sample.reward >= bar)


def feedback_of(sample: Sample) -> str:
    return ((sample.score and sample.score.feedback) or "").strip()


def _own_text(kind: ContextKind, options: ContextOptions, example: Example) -> str:
    calls = (example.reply or {}).get("tool_calls")
    values = {
        "reference": example.completion or (calls and json.dumps(calls, ensure_ascii=False)),
        "column": example.info.get(options.context_column),
        "goals": example.goals,
    }
    return "" if values.get(kind) is None else str(values[kind]).strip()


def _demonstration(options: ContextOptions, sample: Sample, group: Group) -> Context | None:
    siblings = (other for other in group.samples if other is not sample or options.own_demonstration)
    turns = (s.turns or [s] for s in siblings if is_success(options, s))
    answers = ("\n".join(turn.answer if options.strip_thinking else turn.text for turn in own) for own in turns)
    answer = next(filter(None, map(str.strip, answers)), "")
    feedback = feedback_of(sample) if options.feedback != "never" else ""
    if answer and feedback and options.feedback == "always":
        both = f"{answer}\n\n{TEMPLATES['feedback'].removesuffix(CLOSING).replace('{context}', feedback)}"
        return _context(options, ("demonstration", "feedback"), both)
    return _context(options, ("demonstration",), answer) or _context(options, ("feedback",), feedback)


def _context(options: ContextOptions, kinds: tuple[str, ...], text: str) -> Context | None:
    return Context(text, options.context_template or TEMPLATES.get(kinds[0], "{context}"), kinds) if text else None

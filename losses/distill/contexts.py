"""Choose a teacher's context: the text that the teacher is shown in addition to the student's prompt.

The kinds of context are:
- `demonstration`: a correct sample from the same group, or the task's feedback on the sample, or both.
- `reference`: the example's reference answer.
- `column`: a column of the data.
- `goals`: the example's `goals`, which the conversations task supplies.
- `none`: no text.
"""

import json
from collections.abc import Collection, Sequence
from typing import Any

from oneloop.losses.objective import TaskFacts
from oneloop.losses.options import ContextKind, ContextOptions
from oneloop.records import WHOLE_REWARD, Context, Example, Group, Sample
from oneloop.runtime.errors import UserError, did_you_mean

CLOSING = "\n\nWith that in mind, answer the request above in your own words."
TEMPLATES = {
    "demonstration": "This answer was judged correct:\n{context}" + CLOSING,
    "feedback": "An earlier attempt received this feedback:\n{context}" + CLOSING,
    "reference": "A reference answer reads:\n{context}" + CLOSING,
}


def choose_context_kind(options: ContextOptions, task: TaskFacts, defaults: Sequence[ContextKind]) -> ContextKind:
    """Return which kind of extra text the teacher's prompt gets, such as a correct sample or the reference answer.

    That is `objective.context` if it is set, or else the first of `defaults` that the task can supply. Raises
    `UserError` if the task cannot supply it, or if `demonstration` is chosen and it is unclear which reward means
    correct.
    """
    candidates = [options.context] if options.context else defaults
    for kind in candidates:
        if not _why_unavailable(kind, options, task):
            if kind == "demonstration":
                _check_accuracy_reward(options.accuracy_reward, task.reward_names)
            return kind
    if options.context:
        raise UserError(f"objective.context: {_why_unavailable(options.context, options, task)}")
    raise UserError(
        "objective.context: the task supplies nothing to show the teacher. Give it task.rewards (`demonstration`), "
        "a completion column (`reference`), or a column of your own (`column`, with objective.context_column)."
    )


def _check_accuracy_reward(name: str, reward_names: Collection[str]) -> None:
    """Raise `UserError` unless `name`, the reward that says whether a sample is correct, is among `reward_names`.

    `reward`, which means the total, always passes. So does `accuracy` if the task has one reward, and any name if the
    task names no rewards.
    """
    if reward_names and name not in (*reward_names, "accuracy", WHOLE_REWARD):
        raise UserError(
            f"objective.accuracy_reward: the task has no reward '{name}'. {did_you_mean(name, reward_names)}"
        )
    if len(reward_names) > 1 and name not in (*reward_names, WHOLE_REWARD):
        raise UserError(
            f"objective.accuracy_reward: the teacher is shown correct samples, and no reward is named {name}. Name the "
            f"one of {', '.join(reward_names)} that means correct, or `{WHOLE_REWARD}` for their weighted sum."
        )


def _why_unavailable(kind: ContextKind, options: ContextOptions, task: TaskFacts) -> str | None:
    """Return why the task cannot supply this kind of extra text for the teacher's prompt, or None if it can."""
    if kind == "demonstration":
        if task.has_rewards:
            return None
        return "`demonstration` needs task.rewards. Without them, use `reference` or `column`."
    if kind == "none" or any(_text_from_example(kind, options, example) for example in task.examples):
        return None
    if kind == "column":
        hint = did_you_mean(options.context_column, task.examples[0].info)
        return f"no example has text in '{options.context_column}' (objective.context_column). {hint}"
    if kind == "reference":
        return "`reference` needs examples with a completion. task.columns.completion names its column."
    return "`goals` needs the conversations task, with task.contexts_file."


def contexts_for_group(kind: ContextKind, options: ContextOptions, group: Group) -> list[Context | None]:
    """Return, for each of the group's samples, the extra text for the teacher's prompt, or None if there is none.

    With the kind `demonstration`, that is a correct answer from the group, the task's feedback on the sample, or both.
    The other kinds take the text from the example, such as its reference answer, so all samples get the same.
    """
    if kind == "demonstration":
        return [_demonstration_context(options, sample, group) for sample in group.samples]
    context = _make_context(options, (kind,), _text_from_example(kind, options, group.example))
    return [context] * len(group.samples)


def is_success(options: ContextOptions, sample: Sample) -> bool:
    """Whether the sample scored well enough to be shown to the teacher as a correct answer.

    Its accuracy reward must reach `success_threshold`. If no reward has that name, the total reward stands in for it.
    A threshold above 1 asks for an accuracy of 1, and for a total reward that reaches the threshold.
    """
    if not (sample.score and sample.graded):
        return False
    accuracy = sample.score.rewards.get(options.accuracy_reward, sample.reward)
    if accuracy is None:
        return False
    threshold = options.success_threshold
    if threshold <= 1:
        return accuracy >= threshold
    return accuracy >= 1 and sample.reward >= threshold


def feedback_of(sample: Sample) -> str:
    """Return the task's feedback on the sample, or an empty string if there is none."""
    if sample.score and sample.score.feedback:
        return sample.score.feedback.strip()
    return ""


def _text_from_example(kind: ContextKind, options: ContextOptions, example: Example) -> str:
    """Return the text from an example that only the teacher is shown, or "" if the example has none of this `kind`.

    `reference` gives the reference answer, or else that answer's tool calls as JSON. `column` gives the dataset column
    `options.context_column`, and `goals` gives `example.goals`. Any other kind gives "".
    """
    value: Any = None
    if kind == "reference" and example.completion:
        value = example.completion
    elif kind == "reference":
        tool_calls = (example.reply or {}).get("tool_calls")
        value = json.dumps(tool_calls, ensure_ascii=False) if tool_calls else None
    elif kind == "column":
        value = example.info.get(options.context_column)
    elif kind == "goals":
        value = example.goals
    return "" if value is None else str(value).strip()


def _demonstration_context(options: ContextOptions, sample: Sample, group: Group) -> Context | None:
    """Return the extra text for the teacher's prompt for this sample: a correct answer from its group, or feedback.

    The task's feedback on the sample stands in if there is no correct answer. `options.feedback` can also add it
    always, or never. The result is None if there is no text to show.
    """
    answer = _first_correct_answer(options, sample, group)
    feedback = feedback_of(sample) if options.feedback != "never" else ""
    if not answer:
        return _make_context(options, ("feedback",), feedback)
    if feedback and options.feedback == "always":
        feedback_paragraph = TEMPLATES["feedback"].removesuffix(CLOSING).replace("{context}", feedback)
        return _make_context(options, ("demonstration", "feedback"), f"{answer}\n\n{feedback_paragraph}")
    return _make_context(options, ("demonstration",), answer)


def _first_correct_answer(options: ContextOptions, sample: Sample, group: Group) -> str:
    """Return the answer of the group's first correct sample whose answer is not empty, or "" if there is none.

    `sample` itself counts only with `own_demonstration`. With `strip_thinking`, think blocks are left out. A multi-turn
    episode's answer is that of all its turns, joined by line breaks.
    """
    for candidate in group.samples:
        if candidate is sample and not options.own_demonstration:
            continue
        if is_success(options, candidate):
            turns = candidate.turns or [candidate]
            answer = "\n".join(turn.answer if options.strip_thinking else turn.text for turn in turns).strip()
            if answer:
                return answer
    return ""


def _make_context(options: ContextOptions, kinds: tuple[str, ...], text: str) -> Context | None:
    """Return a `Context` of this extra text for the teacher's prompt and its template, or None if the text is empty.

    `kinds` says what the text is, such as `feedback`. The template is the configured one, or the first kind's default.
    """
    if not text:
        return None
    template = options.context_template or TEMPLATES.get(kinds[0], "{context}")
    return Context(text, template, kinds)

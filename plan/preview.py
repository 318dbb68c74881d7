"""For --dry-run: an example as the model gets it, and what the rewards make of the reference answers."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import fmean

from oneloop.data.chat.samples import encode_example_prompt
from oneloop.data.chat.tool_calls import CallReader, result_message
from oneloop.data.rewards.errors import blamed
from oneloop.data.scoring import checked_scores
from oneloop.data.toolbox import observed
from oneloop.models.packed.packing import stretches
from oneloop.models.vision.processor import Images
from oneloop.plan.phase_spec import PhaseSpec
from oneloop.records import Context, Example, JointAction, Sample
from oneloop.runtime.errors import UserError
from oneloop.runtime.faults.async_calls import call_to_the_end
from oneloop.runtime.faults.time_limits import Limit
from oneloop.runtime.logs.image_views import with_runs_counted

OPEN, CLOSE = "⟦", "⟧"
REFERENCES = 16  # that a user's own rewards are tried on. Each may cost a request.
REFERENCES_FOR_BUILT_INS = 256
SHOWN_RUNS = 3  # of a conversation whose template rewrites its earlier turns
LONGEST = 4000  # characters of a prompt or a target that are shown


def preview(spec: PhaseSpec) -> Iterator[str]:
    if spec.model.lacks_tokenizer:
        yield "Without the model's tokenizer, no example can be shown."
        return
    blanks = [_blank(spec, example) for example in _chosen(spec)]
    references = [reference for blank in blanks if (reference := _reference(spec, blank))]
    shown = max(references or blanks, key=lambda sample: bool(sample.example.images))  # the first, or with an image
    its_blank = next(blank for blank in blanks if blank.example is shown.example)
    yield f"{shown.example.origin or 'An example'}, as the model gets it. {OPEN} {CLOSE} marks the trained tokens."
    prompt = _shortened(spec.chat.spell(its_blank.stored.prompt_ids))
    if spec.images:
        yield from _about_images(spec.images, shown.example)
    if not spec.objective.trains_only_on_references:
        author = "model" if "student" in spec.objective.authors else "teacher"
        yield from _quoted(f"{prompt}{OPEN}what the {author} writes{CLOSE}")
    if references and spec.trains_on_references:
        yield from _with_reference(spec, shown)
    if spec.call_reader:
        yield from _with_a_call(spec, spec.call_reader, shown.example)
    if spec.teacher and not spec.lacks_a_tokenizer:
        yield from _teachers_view(spec, its_blank)
    if spec.task.has_rewards:
        yield from _rewards(spec, references) if references else ["It has no reference to try the rewards on."]


def _about_images(images: Images, example: Example) -> Iterator[str]:
    for file in example.images or ():
        yield f"Its image {file} takes {images.expansions[images.numbers[file.digest]].tokens} tokens."
    tokens = [expansion.tokens for expansion in images.expansions]
    yield f"The {len(tokens)} images take {min(tokens)} to {max(tokens)} tokens, on average {fmean(tokens):.0f}."


def _with_reference(spec: PhaseSpec, reference: Sample) -> Iterator[str]:
    for run in stretches([turn.stored.pair for turn in reference.turns or [reference]])[:SHOWN_RUNS]:
        yield f"With its reference, {len(run[0][0])} tokens and then {sum(len(ids) for _, ids in run)} trained ones:"
        text, seen = "", 0
        for prompt_ids, ids in run:
            prompt, whole = (spec.chat.spell([*map(int, prompt_ids), *more]) for more in ((), ids))
            text += f"{_shortened(prompt[seen:])}{OPEN}{_shortened(whole[len(prompt) :])}{CLOSE}"
            seen = len(whole)
        yield from _quoted(text)


def _with_a_call(spec: PhaseSpec, calls: CallReader, example: Example) -> Iterator[str]:
    chat = spec.chat
    ids = chat.between_turns(chat.call_end, ["NAME"], [result_message("NAME", "(the result)")], chat.tools(example))
    yield f"Calls are read as: {calls.name}. Behind one, the model gets:"
    yield from _quoted(chat.spell(ids or ()))


def _chosen(spec: PhaseSpec) -> list[Example]:
    """From all over the training set, beginning with its first example."""
    task, examples = spec.task, spec.train_examples
    count = min(len(examples), REFERENCES_FOR_BUILT_INS if task.scoring_is_cheap() else REFERENCES)
    return [task.in_epoch(examples[number * len(examples) // count], 0) for number in range(count)]


def _blank(spec: PhaseSpec, example: Example) -> Sample:
    prompt = spec.task.prompt(example, 0, ())
    if spec.toolbox and "student" in spec.objective.authors and (kind := spec.toolbox.environment(example)):
        with kind.opened() as instance, blamed(kind.key, kind.reference):
            observation = call_to_the_end(Limit(), lambda: kind.reset(instance, example))
        prompt = observed(prompt, kind.observation(observation, prompt, example))
    ids = encode_example_prompt(spec.chat, prompt, example)
    open_tag = spec.chat.open_tag(ids)
    return Sample(
        example,
        prompt,
        ids,
        [spec.chat.end_id],
        "",
        open_tag=open_tag,
        opening=spec.chat.opening(ids, open_tag),
        image_token_id=spec.chat.image_token_id,
    )


def _reference(spec: PhaseSpec, blank: Sample) -> Sample | None:
    try:
        return spec.reference_encoder.encode(blank)
    except UserError:  # if the phase trained on it, start-up would have refused it
        return None


def _teachers_view(spec: PhaseSpec, sample: Sample) -> Iterator[str]:
    assert spec.teacher
    kind = spec.objective.context_kind
    try:
        ids, _ = spec.teacher.prompt(sample, Context("" if kind == "none" else f"(the context: {kind})"))
    except UserError as error:
        yield f"warning: {error}"
        return
    yield "The teacher's prompt:"
    yield from _quoted(_shortened(spec.teacher.chat.spell(ids)))


def _rewards(spec: PhaseSpec, references: Sequence[Sample]) -> Iterator[str]:
    if spec.config.rollout.agents > 1:
        yield "The rewards are for several agents, so one reference cannot be scored."
        return
    if spec.toolbox:
        yield "The rewards are for whole episodes, so one reference cannot be scored."
        return
    if spec.task.reward_models_by_key():
        yield "A dry run loads no reward model, so the references are not scored."
        return
    lasts = [(sample.turns or [sample])[-1] for sample in references]  # each as if the model had written it
    samples = [replace(sample, text=spec.chat.decode(sample.completion_ids)) for sample in lasts]
    try:
        scores = checked_scores(spec.task, [JointAction(sample.example, [sample]) for sample in samples])
    except UserError as error:  # a judge's server need not be up for a dry run
        yield f"warning: the references could not be scored: {error}"
        return
    parts = ", ".join(f"{name} {_number(value)}" for name, value in scores[0].rewards.items())
    total = _number(scores[0].reward if scores[0].graded else None)
    yield f"Its reference gets the reward {total}" + (f": {parts}." if parts else ".")
    failures: dict[str, list[tuple[Sample, float | None]]] = defaultdict(list)
    for sample, score in zip(samples, scores, strict=True):
        for name, value in spec.task.rewards_a_reference_should_earn(score).items():
            failures[name] += [(sample, value)] * ((value or 0) <= 0)
    for name, failed in failures.items():
        for sample, value in failed[:1]:
            yield (
                f"warning: {len(failed)} of the {len(samples)} references tried fail {name}. It gives {_number(value)} "
                f"to that of {sample.example.origin or 'an example'}, which ends {sample.text[-80:]!r}."
                + " If it is a penalty, that is as it should be."
                * ((value or 0) < 0)
            )


def _number(value: float | None) -> str:
    return "None (ungraded)" if value is None else f"{value:g}"


def _shortened(text: str) -> str:
    text, half = with_runs_counted(text), LONGEST // 2
    return text if len(text) <= LONGEST else f"{text[:half]}[{len(text) - LONGEST:,} more characters]{text[-half:]}"


def _quoted(text: str) -> Iterator[str]:
    return (f"  | {line}" for line in text.split("\n"))

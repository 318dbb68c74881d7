"""Check every example at start-up, so that none stops a run hours in."""

import math
from collections.abc import Sequence

from oneloop.loop.job import Job
from oneloop.models.model_spec import ModelSpec
from oneloop.records import Example, Prompt
from oneloop.runtime import ranks
from oneloop.runtime.errors import UserError

UNIFORM_CHECKS = 200


def usable(
    examples: Sequence[Example], split: str, job: Job, source: ModelSpec, most: int | None = None
) -> Sequence[Example]:
    """Without the examples that lack a needed reference, or that are too long and may be dropped. Collective."""
    if not isinstance(examples, Sequence) or (len(examples) and not isinstance(examples[0], Example)):
        raise UserError(f"task.name: {type(job.task).__name__}.examples must return a list of oneloop.Example.")
    examples = examples[:most] if most else examples
    may_drop = job.config.task.overlong_prompts == "drop"
    checked = range(len(examples) if may_drop or not job.task.uniform_prompts else min(len(examples), UNIFORM_CHECKS))
    needs_reference = "reference" in job.objective.authors and (split == "training" or not job.task.has_rewards)
    bare, long = list[int](), list[tuple[int, str]]()
    for number in ranks.shard(checked):
        example = examples[number]
        if needs_reference and not (example.completion or "").strip():
            bare.append(number)
            continue
        prompts = (job.task.prompt(example, agent, ()) for agent in range(job.config.rollout.agents))
        if problem := next(filter(None, (_too_long(prompt, example, job, source) for prompt in prompts)), None):
            long.append((number, "" if long else problem))
    bare, long = ranks.unshard(bare), ranks.unshard(long)
    if long and not may_drop:
        raise UserError(f"{long[0][1]}\nIn all, {len(long)} {split} examples are too long.")
    if bare and len(bare) == len(examples):
        raise UserError(
            f"task: no {split} example has a completion, which {job.config.objective.name} needs. "
            "task.columns.completion names its column."
        )
    for dropped, reason in ((bare, "have no completion"), (long, "are too long")):
        if dropped:
            ranks.print0(f"note: dropped {len(dropped)} of {len(examples)} {split} examples that {reason}.")
    gone = {*bare, *(number for number, _ in long)}
    return [example for number, example in enumerate(examples) if number not in gone] if gone else examples


def _too_long(prompt: Prompt, example: Example, job: Job, source: ModelSpec) -> str | None:
    try:
        text = job.chat.render(prompt)
    except UserError as error:
        raise UserError(f"{example.origin or 'An example'}: {error}") from None
    reference = (example.completion or "") if "reference" in job.objective.authors else ""
    window = source.max_length or math.inf
    # A token covers at least a byte, so most examples need no tokenizing. 8 allows for added special tokens.
    size = len(text.encode(errors="replace")) + 8
    if size <= job.prompt_limit and size + len(reference.encode(errors="replace")) <= window:
        return None
    length = len(job.chat.encode_prompt(prompt))
    if length > job.prompt_limit:
        return job.over_the_limit(length, example)
    if reference and (total := length + len(job.chat.encode_completion(reference))) > window:
        return (
            f"{example.origin or 'An example'}: prompt and completion have {total} tokens, and the model takes "
            f"{window}. Set task.overlong_prompts=drop."
        )
    return None

"""Check every example at start-up, so that none stops a run hours in."""

import math
from collections.abc import Sequence

from oneloop.plan.phase_spec import PhaseSpec
from oneloop.records import Example, Prompt
from oneloop.runtime import ranks
from oneloop.runtime.errors import UserError

UNIFORM_CHECKS = 200


def usable(examples: Sequence[Example], split: str, spec: PhaseSpec, most: int | None = None) -> Sequence[Example]:
    """Without the examples that lack a needed reference, or that are too long and may be dropped. Collective."""
    if not isinstance(examples, Sequence) or (len(examples) and not isinstance(examples[0], Example)):
        raise UserError(f"task.name: {type(spec.task).__name__}.examples must return a list of oneloop.Example.")
    examples = examples[:most] if most else examples
    may_drop = spec.config.task.overlong_prompts == "drop"
    checked = range(len(examples) if may_drop or not spec.task.uniform_prompts else min(len(examples), UNIFORM_CHECKS))
    needs_reference = "reference" in spec.objective.authors and (split == "training" or not spec.task.has_rewards)
    bare, long = list[int](), list[tuple[int, str]]()
    for number in ranks.shard(checked):
        example = examples[number]
        if needs_reference and not (example.completion or "").strip():
            bare.append(number)
            continue
        prompts = (spec.task.prompt(example, agent, ()) for agent in range(spec.config.rollout.agents))
        if problem := next(filter(None, (_too_long(prompt, example, spec) for prompt in prompts)), None):
            long.append((number, "" if long else problem))
    bare, long = ranks.unshard(bare), ranks.unshard(long)
    if long and not may_drop:
        raise UserError(f"{long[0][1]}\nIn all, {len(long)} {split} examples are too long.")
    if bare and len(bare) == len(examples):
        raise UserError(
            f"task: no {split} example has a completion, which {spec.config.objective.name} needs. "
            "task.columns.completion names its column."
        )
    for dropped, reason in ((bare, "have no completion"), (long, "are too long")):
        if dropped:
            ranks.print0(f"note: dropped {len(dropped)} of {len(examples)} {split} examples that {reason}.")
    gone = {*bare, *(number for number, _ in long)}
    return [example for number, example in enumerate(examples) if number not in gone] if gone else examples


def _too_long(prompt: Prompt, example: Example, spec: PhaseSpec) -> str | None:
    try:
        text = spec.chat.render(prompt)
    except UserError as error:
        raise UserError(f"{example.origin or 'An example'}: {error}") from None
    reference = (example.completion or "") if "reference" in spec.objective.authors else ""
    window = spec.model.max_length or math.inf
    # A token covers at least a byte, so most examples need no tokenizing. 8 allows for added special tokens.
    size = len(text.encode(errors="replace")) + 8
    if size <= spec.prompt_limit and size + len(reference.encode(errors="replace")) <= window:
        return None
    length = len(spec.chat.encode_prompt(prompt))
    if length > spec.prompt_limit:
        return spec.over_the_limit(length, example)
    if reference and (total := length + len(spec.chat.encode_completion(reference))) > window:
        return (
            f"{example.origin or 'An example'}: prompt and completion have {total} tokens, and the model takes "
            f"{window}. Set task.overlong_prompts=drop."
        )
    return None

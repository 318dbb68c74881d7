"""Check every example at start-up, so that none stops a run hours in, and none is changed without a word."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from oneloop.data.chat.chat_format import ChatFormat
from oneloop.data.chat.control_tokens import BREAK, TooLong, check_length
from oneloop.data.chat.targets import Target
from oneloop.data.eval_sets import name_problem
from oneloop.data.messages import FLAGS
from oneloop.models.hf.model_spec import ModelSpec
from oneloop.plan.phase_spec import PhaseSpec
from oneloop.records import Example, Message, Prompt, thinking
from oneloop.runtime import ranks
from oneloop.runtime.errors import Note, UserError, located

UNIFORM_CHECKS = 200
KEYS_THAT_WE_READ = {
    "assistant": ("tool_calls", *thinking.REASONING_KEYS, *FLAGS),
    "tool": ("tool_call_id", "name"),  # These only tie a result to its call.
}


def usable_sets(given: Any, spec: PhaseSpec) -> dict[str, Sequence[Example]]:
    """The held-out sets by name. Collective."""
    sets = {}
    for name, examples in given.items() if isinstance(given, Mapping) else [("", given)]:
        if isinstance(given, Mapping) and (problem := name_problem(name)):
            raise UserError(f"task.name: {type(spec.task).__name__}.examples: {problem}.")
        sets[name] = usable(examples, f"{name} evaluation".strip(), spec, spec.config.eval.max_examples)
        if name and not sets[name]:
            raise UserError(f"task: the evaluation set '{name}' has no example that can be used.")
    return {name: examples for name, examples in sets.items() if len(examples)}


def usable(examples: Any, split: str, spec: PhaseSpec, most: int | None = None) -> Sequence[Example]:
    """Without the examples that lack a needed reference, or that are too long and may be dropped. Collective."""
    if not isinstance(examples, Sequence) or (len(examples) and not isinstance(examples[0], Example)):
        raise UserError(f"task.name: {type(spec.task).__name__}.examples must return a list of oneloop.Example.")
    examples = examples[:most] if most else examples
    may_drop = spec.config.task.overlong_prompts == "drop"
    needs_reference = "reference" in spec.objective.authors and (split == "training" or not spec.has_rewards)
    bare, long, reader = list[int](), list[tuple[int, str]](), Reader(spec.chat, spec.model)
    for number in ranks.shard(range(len(examples))) if may_drop else _own_share(examples, spec):
        example = examples[number]
        if spec.toolbox:
            with located(example.origin):
                spec.toolbox.check(example, plays="student" in spec.objective.authors or not needs_reference)
        if needs_reference and not spec.reference_encoder.turns(example.prompt, example):
            bare.append(number)
            continue
        if spec.model.lacks_tokenizer:
            continue
        prompts = (spec.task.prompt(example, agent, ()) for agent in range(spec.config.rollout.agents))
        if problem := next(filter(None, (_too_long(prompt, example, spec, reader) for prompt in prompts)), None):
            long.append((number, "" if long else problem))
    reader.say_notes()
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


def prompt_limit_message(spec: PhaseSpec, length: int, example: Example) -> str:
    """Return the error message for a prompt of `length` tokens that is over the limit, with the keys to change."""
    is_limited_by_context = spec.prompt_limit != spec.config.rollout.max_prompt_tokens
    way_out = "rollout.max_prompt_tokens"
    if is_limited_by_context:
        way_out = "rollout.max_model_len, lower rollout.max_new_tokens"
    message = (
        f"{example.origin or 'An example'}: the prompt has {length} tokens, and the limit is {spec.prompt_limit}. "
        f"Raise {way_out}, or set task.overlong_prompts=drop."
    )
    if is_limited_by_context and spec.max_model_len == spec.model.max_length:
        message += f" {spec.model.about_max_length}"
    if example.images:
        message += " task.processor_kwargs can make fewer tokens of an image."
    return message


def check_for_teacher(spec: PhaseSpec, chat: ChatFormat, model: ModelSpec) -> None:
    """Another model's template may refuse a prompt, or leave out a part of it. Collective."""
    reader = Reader(chat, model, "teacher")
    for number in _own_share(spec.train_examples, spec):
        example = spec.train_examples[number]
        prompt = spec.task.prompt(example, 0, ())
        with located(f"{example.origin or 'An example'}, for the teacher"):
            reader.read(prompt, example, chat.render(prompt, example))
    reader.say_notes()


def _own_share(examples: Sequence[Example], spec: PhaseSpec) -> Sequence[int]:
    return ranks.shard(range(min(len(examples), UNIFORM_CHECKS) if spec.task.uniform_prompts else len(examples)))


class Reader:
    """Looks at examples as one model gets them, and keeps what the user should be told."""

    def __init__(self, chat: ChatFormat, model: ModelSpec, role: str = "model") -> None:
        self.chat, self.model, self.role, control = chat, model, role, chat.control
        self.special = control.pattern_of((control.special | control.structure) - control.of_thinking)
        self.unembedded = re.compile(thinking.any_of(tokens)) if (tokens := model.unembedded_tokens) else None
        self.notes: dict[object, object] = {}  # one of each kind
        self.tried_keys: set[tuple[str, str]] = set()  # by role
        self.refuse_unembedded("".join(map(control.spelling, chat.turn_end_ids)), "ends a turn")

    def read(self, prompt: Prompt, example: Example, rendered: str) -> None:
        messages = self.chat.messages(prompt, example)
        self.refuse_unembedded(rendered, "is in this example, or in the chat template")
        for part in self.chat.template.left_out(messages, self.chat.tools(example)):
            what = f"the {self.role}'s chat template" if self.chat.templated else "a prompt in plain text"
            self.note(f"warning: {what} leaves out the {part}.")
        if self.role == "model":
            self._look_for_unread_keys(messages, example)
        if self.chat.config.chat_template and self.role == "model":  # or the rows are formatted, and mean them
            self._look_for_tokens(messages, example, rendered)

    def note(self, text: object, kind: str | None = None) -> None:
        self.notes.setdefault(kind or text, text)

    def say_notes(self) -> None:
        """Collective."""
        for text in reversed(dict(reversed(ranks.unshard(list(self.notes.items())))).values()):
            ranks.print0_once(text)

    def refuse_unembedded(self, text: str, use: str) -> None:
        if self.unembedded and (found := self.unembedded.search(text)):
            raise UserError(
                f"the token {found[0]} {use}, and the embedding of {self.model.name} has no row for it. "
                "Call resize_token_embeddings(len(tokenizer)) and save the model again, or use its own tokenizer."
            )

    def _look_for_unread_keys(self, messages: Sequence[Message], example: Example) -> None:
        """Each key is tried on the first turn of each role that has it."""
        turns = [*messages, example.reference] if example.reference else messages
        for place, turn in enumerate(turns):
            known = ("role", "content", *KEYS_THAT_WE_READ.get(turn["role"], ()))
            for key in (key for key in turn if key not in known and (turn["role"], key) not in self.tried_keys):
                self.tried_keys.add((turn["role"], key))
                if not self.chat.template.reads_key(turns, place, key, self.chat.tools(example)):
                    text = f"the key `{key}` of a turn by the {turn['role']} reaches neither the prompt nor the target."
                    self.note(Note(text, example.origin))

    def _look_for_tokens(self, messages: Sequence[Message], example: Example, rendered: str) -> None:
        where, control = example.origin or "an example", self.chat.control
        if BREAK in rendered and (found := control.pattern.search(str([messages, example.tools, example.reference]))):
            self.note(
                f"note: {where} spells the control token {found[0]}. Here and in any other row, it stays text. "
                "For prompts that are formatted already, set task.chat_template=false.",
                "as text",
            )
        for found in self.special.finditer("\n".join(str(m.get("content")) for m in messages)):
            if not (self.chat.templated and control.pattern.fullmatch(found[0])):
                self.note(f"note: {where} spells {found[0]}, which the model gets as that special token.", "as token")


def _too_long(prompt: Prompt, example: Example, spec: PhaseSpec, reader: Reader) -> str | None:
    try:
        return _over_a_token_limit(prompt, example, spec, reader)
    except TooLong as error:
        return f"{error} Shorten it, or set task.overlong_prompts=drop."


def _over_a_token_limit(prompt: Prompt, example: Example, spec: PhaseSpec, reader: Reader) -> str | None:
    """The last turn first. An earlier one can be longer, where the template drops its thinking from later prompts."""
    turns: list[tuple[Prompt, Message | None]] = (
        [*spec.reference_encoder.turns(prompt, example)] if spec.trains_on_references else []
    )
    turns += [(prompt, None)] * (not turns or turns[-1][0] is not prompt)
    last = ""
    for before, reply in reversed(turns):
        with located(example.origin):
            text, target = (
                spec.chat.target(before, example, reply) if reply else (spec.chat.render(before, example), None)
            )
            check_length(whole := text + (target.text if target else ""))
            if before is prompt:
                reader.read(prompt, example, last := whole)
            if target and target.deviation:
                reader.note(Note(target.deviation, example.origin))
            is_within = before is not prompt and last.startswith(whole)
            if not is_within and (problem := _measured(text, target, example, spec)):
                return problem
    return None


def _measured(text: str, target: Target | None, example: Example, spec: PhaseSpec) -> str | None:
    chat, whole, window = spec.chat, text + (target.text if target else ""), spec.model.max_length or math.inf
    # A token covers at least a byte, so most examples need no tokenizing. 8 allows for added special tokens.
    sizes = [len(part.encode(errors="replace")) + 8 for part in (text, whole)]
    if sizes[0] <= spec.prompt_limit and sizes[1] <= window and BREAK not in whole:
        return None
    if (length := len(chat.encode(text))) > spec.prompt_limit:
        return prompt_limit_message(spec, length, example)
    total = length + len(chat.encode_target(text, target)) if target else 0
    if total > window and "reference" in spec.objective.authors:
        return (
            f"{example.origin or 'An example'}: prompt and completion have {total} tokens, and the model takes "
            f"{window}. Set task.overlong_prompts=drop. {spec.model.about_max_length}"
        )
    return None

"""The tokens with which a template starts and ends turns, and how their spelling in a row's text stays text."""

import json
import re
from collections.abc import Collection, Sequence
from typing import Any

from tokenizers import Tokenizer

from oneloop.data.chat.template import (
    ANSWER,
    ARGUMENT,
    CALL,
    CALLING,
    QUESTION,
    REPLY,
    THOUGHT,
    TOOL,
    USER,
    Template,
)
from oneloop.records import thinking
from oneloop.runtime.errors import UserError

# A noncharacter, which Unicode sets aside for such uses. Inside a token's spelling, it keeps the token from matching.
BREAK = "\ufdd0"
MAX_TEXT_BYTES = 1 << 21  # a tokenizer takes some 300 times a text's size
_BRACKETED = re.compile(r"<\S+>|\[\S+\]")


class TooLong(UserError):
    """A text that is refused without being tokenized."""


def check_length(text: str) -> None:
    if len(text) > MAX_TEXT_BYTES // 4 and (size := len(text.encode(errors="replace"))) > MAX_TEXT_BYTES:
        raise TooLong(f"this text has {size:,} bytes, and a prompt with its completion may have {MAX_TEXT_BYTES:,}.")


class ControlTokens:
    """`declared` are the model's own stop ids. They often lack the token that its template ends a turn with."""

    def __init__(self, tokenizer: Any, template: Template, declared: Sequence[int]) -> None:
        self.tokenizer, self.template, self.declared = tokenizer, template, declared
        added = tokenizer.added_tokens_decoder
        self.special = {number for number, token in added.items() if token.special}
        # DeepSeek's role tokens are not marked as special, and most tokenizers' think tags are not either.
        self.spellings: dict[int, str] = {
            number: token.content
            for number, token in added.items()
            if token.special or _BRACKETED.fullmatch(token.content)
        }
        self.of_thinking = {n for n, spelling in self.spellings.items() if _marks_thinking(spelling)}

        self.answer_tail = template.attempt([USER, REPLY]).partition(ANSWER)[2]
        dialogue = template.attempt([{"role": "system", "content": "."}, USER, REPLY, USER], None, True)
        opening, _, turns = (dialogue or template.attempt([USER, REPLY, USER], None, True)).partition(QUESTION)
        own_end = self._answer_end(turns)
        ends = [end for end in (own_end, *declared) if end is not None]
        if not ends:
            raise UserError(f"The tokenizer of {tokenizer.name_or_path} has no end-of-sequence token.")
        self.end_id: int = ends[0]
        self.call_end_id = self._call_end()

        # A default system prompt may speak of tags that are no part of the structure.
        structure = {*self._in(turns + self.answer_tail), *self.special.intersection([*self._in(opening), *declared])}
        self.structure = ({*structure, self.end_id, self.call_end_id} & self.spellings.keys()) - self.of_thinking
        self.pattern, self.any_token = self.pattern_of(self.structure), self.pattern_of({*self.spellings})
        self._mending: dict[bool, Tokenizer] = {}

    def add_to_structure(self, ids: Collection[int]) -> None:
        self.structure |= self.spellings.keys() & ids
        self.pattern, self._mending = self.pattern_of(self.structure), {}

    def spelling(self, number: int) -> str:
        return self.spellings.get(number) or self.tokenizer.decode([number])

    def pattern_of(self, ids: set[int]) -> re.Pattern[str]:
        return re.compile(thinking.any_of(self.spellings[number] for number in ids & self.spellings.keys()))

    def as_text(self, value: Any, wholly: bool = False) -> Any:
        """A copy of text, messages or tools in which `encode` finds no token of the structure, or `wholly` none."""
        if isinstance(value, str) and self.template.has_tokens:
            return (self.any_token if wholly else self.pattern).sub(lambda f: f[0][0] + BREAK + f[0][1:], value)
        if isinstance(value, dict):
            return {self.as_text(key, wholly): self.as_text(item, wholly) for key, item in value.items()}
        return [self.as_text(item, wholly) for item in value] if isinstance(value, list) else value

    def encode(self, text: str, add_special_tokens: bool = False, wholly: bool = False) -> list[int]:
        check_length(text)
        if BREAK in text:
            if wholly not in self._mending:
                self._mending[wholly] = self._mended(self.spellings if wholly else self.structure)
            return self._mending[wholly].encode(text, add_special_tokens=add_special_tokens).ids
        return self.tokenizer.encode(text, add_special_tokens=add_special_tokens)

    def _mended(self, ids: Collection[int]) -> Tokenizer:
        """The same tokenizer, but that it removes BREAK after it has looked for these tokens."""
        if not hasattr(self.tokenizer, "backend_tokenizer"):
            raise UserError("the text spells a control token, and this kind of tokenizer cannot keep it as text.")
        description = json.loads(self.tokenizer.backend_tokenizer.to_str())
        for token in description["added_tokens"]:
            token["normalized"] &= token["id"] not in ids
        steps = [{"type": "Replace", "pattern": {"String": BREAK}, "content": ""}, description["normalizer"]]
        description["normalizer"] = {"type": "Sequence", "normalizers": list(filter(None, steps))}
        return Tokenizer.from_str(json.dumps(description | {"truncation": None, "padding": None}))

    def _in(self, text: str) -> list[int]:
        return [number for number in self.tokenizer.encode(text, add_special_tokens=False) if number in self.spellings]

    def _answer_end(self, turns: str) -> int | None:
        """Of the tokens behind an answer, some only close a part of the turn, and some begin the next."""
        thought = self.template.attempt([USER, REPLY | {"reasoning": THOUGHT}]).partition(THOUGHT)[2]
        inside = self._in(thought.partition(ANSWER)[0])
        behind = [number for number in self._in(self.answer_tail) if number not in inside]
        if not behind:  # GLM stops by beginning the user's turn
            return next((n for n in self._in(turns.partition(ANSWER)[2])[:1] if n in self.declared), None)
        ends_users_turn = self._in(turns)[:1]
        return min(behind, key=lambda n: (n not in ends_users_turn, n not in self.declared, n not in self.special))

    def _call_end(self) -> int:
        """Some templates end a turn that calls tools with a token of its own. Two calls tell it from a call's end."""
        if not self.template.writes_calls:
            return self.end_id
        turn = [USER, CALLING | {"tool_calls": [CALL, CALL]}]
        called = self.template.attempt(turn, [TOOL])
        tail = called.rpartition(ARGUMENT)[2].rstrip()
        if self.end_id in (behind := self._in(tail)) or not called:
            return self.end_id
        if not self._in(self.answer_tail):
            answered = self.template.attempt([*turn, {"role": "tool", "content": "."}], [TOOL])
            return next((n for n in self._in(answered[len(called) :])[:1] if n in self.declared), self.end_id)
        return behind[-1] if behind and tail.endswith(self.spellings[behind[-1]]) else self.end_id


def _marks_thinking(spelling: str) -> bool:
    tags = thinking.TAGS | thinking.ASKED_FOR
    return any(tag.startswith(spelling) for tag in (*tags, *tags.values()))

"""Finds a chat template's control tokens, and keeps text from the data from being tokenized as one of them.

Control tokens are the tokens with which a template starts and ends turns, such as `<|im_start|>` and `<|im_end|>`.
A tokenizer turns their spelling into the token wherever it occurs, so a prompt or a tool's result that contains
`<|im_end|>` would end its turn. To prevent that:

1. `ControlTokens.escape` escapes the messages before they are rendered. It puts `BREAK` inside each such spelling.
2. `ControlTokens.encode` looks for control tokens first, and only then removes `BREAK` and tokenizes the rest.
"""

import json
import re
from collections.abc import Collection, Sequence
from typing import Any

from tokenizers import Tokenizer

from oneloop.data.chat.template import (
    ANSWER_MARKER,
    ARGUMENT_MARKER,
    PROBE_ANSWER,
    PROBE_CALL,
    PROBE_CALL_TURN,
    PROBE_QUESTION,
    PROBE_TOOL,
    QUESTION_MARKER,
    THOUGHT_MARKER,
    Template,
)
from oneloop.records import thinking
from oneloop.runtime.errors import UserError

# Unicode reserves this noncharacter for a program's own use. Inside a token's spelling, it keeps the token from
# matching.
BREAK = "\ufdd0"
MAX_TEXT_BYTES = 1 << 21  # A tokenizer needs about 300 times a text's size in memory.
_BRACKETED = re.compile(r"<\S+>|\[\S+\]")


class TextTooLong(UserError):
    """The error for a text that is too long to be tokenized at all."""


def check_length(text: str) -> None:
    """Raise `TextTooLong` if the text has more than `MAX_TEXT_BYTES` bytes in UTF-8."""
    if len(text) <= MAX_TEXT_BYTES // 4:  # A character has at most 4 bytes.
        return
    size = len(text.encode(errors="replace"))
    if size > MAX_TEXT_BYTES:
        raise TextTooLong(
            f"this text has {size:,} bytes, and a prompt with its completion may have {MAX_TEXT_BYTES:,}."
        )


class ControlTokens:
    """Knows which tokens start and end a turn in one template, and tokenizes text in which they have been escaped.

    A "tag token" here is any added token that is marked as special or is spelled like `<...>` or `[...]`. The control
    tokens are the tag tokens that the template puts around turns. Think tags are never control tokens.
    """

    def __init__(self, tokenizer: Any, template: Template, declared_stop_ids: Sequence[int]) -> None:
        """Render test conversations to find the tokens that start and end turns, such as `<|im_start|>`.

        It also picks the token that ends an assistant's turn, and the token that ends a turn with tool calls.
        `declared_stop_ids` are the model's own EOS ids. They often lack the token that its template ends a turn with.
        """
        self.tokenizer = tokenizer
        self.template = template
        self.declared_stop_ids = declared_stop_ids

        added_tokens = tokenizer.added_tokens_decoder
        self.special_ids = {token_id for token_id, token in added_tokens.items() if token.special}
        # This maps each tag token's id to its text. `special_ids` would not do, since DeepSeek's role tokens are not
        # marked as special, and neither are most tokenizers' think tags.
        self.spellings: dict[int, str] = {
            token_id: token.content
            for token_id, token in added_tokens.items()
            if token.special or _BRACKETED.fullmatch(token.content)
        }
        self.think_tag_ids = {token_id for token_id, text in self.spellings.items() if _starts_think_tag(text)}

        # In ChatML, the text after an answer is "<|im_end|>\n".
        self.text_after_answer = template.try_render([PROBE_QUESTION, PROBE_ANSWER]).partition(ANSWER_MARKER)[2]
        before_question, _, after_question = self._render_probe_dialogue().partition(QUESTION_MARKER)

        self.end_id = self._find_end_id(after_question)  # the token that ends an assistant's turn
        self.call_end_id = self._find_call_end_id()  # the token that ends a turn with tool calls

        self.control_ids = self._find_control_ids(before_question, after_question)  # the ids of all control tokens
        self.pattern = self.pattern_of(self.control_ids)  # matches the spelling of any control token
        self._tag_pattern = self.pattern_of(set(self.spellings))
        self._unescaping_tokenizers: dict[bool, Tokenizer] = {}  # by the value of `all_tags`, built on first use

    def add_control_ids(self, ids: Collection[int]) -> None:
        """Add these ids to the control tokens, whose spellings `escape` keeps from being tokenized as those tokens.

        An id is ignored unless it is an added token that is special or is spelled like `<...>` or `[...]`.
        """
        self.control_ids |= self.spellings.keys() & ids
        self.pattern = self.pattern_of(self.control_ids)
        self._unescaping_tokenizers = {}

    def spelling(self, token_id: int) -> str:
        """Return the text of one token."""
        return self.spellings.get(token_id) or self.tokenizer.decode([token_id])

    def pattern_of(self, ids: set[int]) -> re.Pattern[str]:
        """Return a regular expression that matches the text of any special or `<tag>`-like added token among `ids`."""
        return re.compile(thinking.any_of(self.spellings[token_id] for token_id in ids & self.spellings.keys()))

    def escape(self, value: Any, all_tags: bool = False) -> Any:
        """Return a copy of a string, or of nested lists and dicts, with control tokens such as `<|im_end|>` escaped.

        Escaping puts a Unicode noncharacter inside the spelling, which `encode` then tokenizes as ordinary text. With
        `all_tags`, every special or `<tag>`-like added token is escaped. Without a chat template nothing is escaped,
        since the data may then be formatted with control tokens on purpose.
        """
        if isinstance(value, str) and self.template.writes_control_tokens:
            pattern = self._tag_pattern if all_tags else self.pattern
            return pattern.sub(_insert_break, value)
        if isinstance(value, dict):
            return {self.escape(key, all_tags): self.escape(item, all_tags) for key, item in value.items()}
        if isinstance(value, list):
            return [self.escape(item, all_tags) for item in value]
        return value

    def encode(self, text: str, add_special_tokens: bool = False, all_tags: bool = False) -> list[int]:
        """Tokenize text, treating the control tokens that `escape` has escaped as ordinary text.

        `all_tags` must be the value that `escape` got. Raises `TextTooLong` for a text over `MAX_TEXT_BYTES`.
        """
        check_length(text)
        if BREAK not in text:
            return self.tokenizer.encode(text, add_special_tokens=add_special_tokens)
        if all_tags not in self._unescaping_tokenizers:
            escaped_ids = self.spellings.keys() if all_tags else self.control_ids
            self._unescaping_tokenizers[all_tags] = self._build_unescaping_tokenizer(escaped_ids)
        return self._unescaping_tokenizers[all_tags].encode(text, add_special_tokens=add_special_tokens).ids

    def _build_unescaping_tokenizer(self, escaped_ids: Collection[int]) -> Tokenizer:
        """Return a copy of the tokenizer that matches the added tokens `escaped_ids` first, and then deletes `BREAK`.

        `BREAK` is the escape character, so a token's spelling with `BREAK` inside is tokenized as ordinary text. Raises
        `UserError` unless the tokenizer is a fast one.
        """
        if not hasattr(self.tokenizer, "backend_tokenizer"):
            raise UserError("the text spells a control token, and this kind of tokenizer cannot keep it as text.")
        description = json.loads(self.tokenizer.backend_tokenizer.to_str())
        for token in description["added_tokens"]:
            if token["id"] in escaped_ids:
                token["normalized"] = False  # The tokenizer looks for such a token before it runs its normalizer.
        normalizers = [{"type": "Replace", "pattern": {"String": BREAK}, "content": ""}]
        if description["normalizer"]:
            normalizers.append(description["normalizer"])
        description["normalizer"] = {"type": "Sequence", "normalizers": normalizers}
        return Tokenizer.from_str(json.dumps(description | {"truncation": None, "padding": None}))

    def _tag_ids_in(self, text: str) -> list[int]:
        """Tokenize the text, and return in order only the ids of added tokens that are special or look like `<tag>`."""
        ids = self.tokenizer.encode(text, add_special_tokens=False)
        return [token_id for token_id in ids if token_id in self.spellings]

    def _render_probe_dialogue(self) -> str:
        """Render a dummy prompt of user, assistant and user turns, after a system message if the template takes one."""
        turns = [PROBE_QUESTION, PROBE_ANSWER, PROBE_QUESTION]
        with_system = self.template.try_render([{"role": "system", "content": "."}, *turns], generation_prompt=True)
        return with_system or self.template.try_render(turns, generation_prompt=True)

    def _find_end_id(self, after_question: str) -> int:
        """Return the id of the token with which the chat template ends an assistant's turn.

        If the template writes none, that is the next turn's first token if it is an EOS token, or else the first EOS
        id. Without any, it raises `UserError`. `after_question` is a rendered dummy dialogue after its first user
        message.
        """
        # Some tokens after an answer only close one part of the turn. Those also stand between reasoning and answer.
        with_reasoning = self.template.try_render([PROBE_QUESTION, PROBE_ANSWER | {"reasoning": THOUGHT_MARKER}])
        between_parts = with_reasoning.partition(THOUGHT_MARKER)[2].partition(ANSWER_MARKER)[0]
        inner_ids = self._tag_ids_in(between_parts)
        candidates = [token_id for token_id in self._tag_ids_in(self.text_after_answer) if token_id not in inner_ids]

        if candidates:
            # Some candidates may begin the next turn. The best is the one that also ends the user's turn, then a
            # declared stop token, then a special token, and among equals the first.
            user_end_ids = self._tag_ids_in(after_question)[:1]

            def preference(token_id: int) -> tuple[bool, bool, bool]:
                """Return a sort key: whether the token ends a user's turn, is an EOS token, and is special."""
                return token_id in user_end_ids, token_id in self.declared_stop_ids, token_id in self.special_ids

            return max(candidates, key=preference)

        # GLM writes no token after an answer, and stops by beginning the user's turn.
        next_turn_ids = self._tag_ids_in(after_question.partition(ANSWER_MARKER)[2])
        if next_turn_ids and next_turn_ids[0] in self.declared_stop_ids:
            return next_turn_ids[0]
        if not self.declared_stop_ids:
            raise UserError(f"The tokenizer of {self.tokenizer.name_or_path} has no end-of-sequence token.")
        return self.declared_stop_ids[0]

    def _find_call_end_id(self) -> int:
        """Return the id of the token that ends an assistant's turn with tool calls. Usually that is just `end_id`."""
        if not self.template.writes_calls:
            return self.end_id
        # The probe has two calls, which tells the end of the turn from the end of a single call.
        messages = [PROBE_QUESTION, PROBE_CALL_TURN | {"tool_calls": [PROBE_CALL, PROBE_CALL]}]
        rendered = self.template.try_render(messages, [PROBE_TOOL])
        after_calls = rendered.rpartition(ARGUMENT_MARKER)[2].rstrip()
        ids_after_calls = self._tag_ids_in(after_calls)
        if not rendered or self.end_id in ids_after_calls:
            return self.end_id

        if not self._tag_ids_in(self.text_after_answer):
            # This template writes no token after a turn, so the model stops by beginning the tool's turn.
            with_result = self.template.try_render([*messages, {"role": "tool", "content": "."}], [PROBE_TOOL])
            next_turn_ids = self._tag_ids_in(with_result[len(rendered) :])
            if next_turn_ids and next_turn_ids[0] in self.declared_stop_ids:
                return next_turn_ids[0]
        elif ids_after_calls and after_calls.endswith(self.spellings[ids_after_calls[-1]]):
            return ids_after_calls[-1]
        return self.end_id

    def _find_control_ids(self, before_question: str, after_question: str) -> set[int]:
        """Return the ids of the tokens that the chat template puts around turns, and of the special EOS tokens.

        Think tags are left out. The arguments are a rendered dummy dialogue, before and after its first user message.
        """
        ids = {self.end_id, self.call_end_id}
        ids.update(self._tag_ids_in(after_question + self.text_after_answer))
        # A default system prompt may mention tags that are not control tokens, so only special tokens count there.
        ids.update(self.special_ids.intersection(self._tag_ids_in(before_question)))
        ids.update(self.special_ids.intersection(self.declared_stop_ids))
        return (ids & self.spellings.keys()) - self.think_tag_ids


def _insert_break(match: re.Match[str]) -> str:
    """Escape a matched special token: return its text with the noncharacter `BREAK` after the first character."""
    spelling = match[0]
    return spelling[0] + BREAK + spelling[1:]


def _starts_think_tag(spelling: str) -> bool:
    """Whether a token's spelling is an opening or closing think tag, or the start of one."""
    tags = thinking.TAGS | thinking.PROMPTED_TAGS
    return any(tag.startswith(spelling) for tag in (*tags.keys(), *tags.values()))

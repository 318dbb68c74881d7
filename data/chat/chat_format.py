"""Converts between chat messages, text and token ids. Every prompt and every reference answer is tokenized here.

A plain GRPO step needs two things from this file: `encode_prompt`, which is `render` and then `encode`, and `decode`.
`target` and `encode_target` are for reference answers, and `encode_incrementally` is for long conversations.
"""

import bisect
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from oneloop.data.chat.control_tokens import BREAK, ControlTokens
from oneloop.data.chat.targets import Target, TargetWriter
from oneloop.data.chat.template import (
    ChatTemplate,
    PlainText,
    Template,
)
from oneloop.records import Example, ExampleState, Message, Prompt, Sample, Tools, as_messages, thinking
from oneloop.runtime import ranks
from oneloop.runtime.errors import UserError
from oneloop.settings.schema import RolloutConfig, TaskConfig

EMPTY_EXAMPLE = Example("")  # It has no system message and no tools of its own to add to a prompt.
PROMPT_TAIL_TOKENS = 32  # how many of a prompt's last tokens are searched for think tags


class RenderedPrompt(NamedTuple):
    """A prompt's text, with the escaped messages and tool schemas that the template rendered it from."""

    text: str
    messages: list[Message]
    tools: Tools


class ChatFormat:
    """Encodes prompts and decodes completions for one model, with its tokenizer, chat template and stop tokens.

    The subclass `ImageChat` does the same for prompts with images.
    """

    image_token_id: int | None = None  # `ImageChat` sets it.

    def __init__(
        self,
        tokenizer: Any,
        config: TaskConfig,
        declared_stop_ids: Iterable[int] = (),
        tools: Callable[[Example], Tools] | None = None,
    ) -> None:
        """Render test conversations to learn the chat template's format, its control tokens and the stop token ids.

        Without a chat template, prompts are rendered as plain text. `declared_stop_ids` are the model's EOS ids beside
        the tokenizer's. `tools` returns the tool schemas for an example's prompt. By default these are `example.tools`.
        """
        self.tokenizer = tokenizer
        self.config = config
        self.tools = tools or (lambda example: example.tools)
        self.uses_chat_template = config.chat_template and tokenizer.chat_template is not None
        self.template: Template = (
            ChatTemplate(tokenizer, config.chat_template_kwargs) if self.uses_chat_template else PlainText()
        )

        eos_ids = [token_id for token_id in (tokenizer.eos_token_id, *declared_stop_ids) if token_id is not None]
        self.control = ControlTokens(tokenizer, self.template, eos_ids)
        self.end_id = self.control.end_id  # the token that ends an assistant's turn
        self.call_end_id = self.control.call_end_id  # the token that ends a turn with tool calls
        self.turn_end_ids = [self.end_id] if self.call_end_id == self.end_id else [self.end_id, self.call_end_id]
        self.stop_ids = frozenset([*self.turn_end_ids, *eos_ids])  # Sampling stops at any of these tokens.
        self.stop_pattern = self.control.pattern_of(set(self.stop_ids))
        self._target_writer = TargetWriter(self.control)

    # These methods turn a prompt into token ids.

    def encode_prompt(self, prompt: Prompt, example: Example = EMPTY_EXAMPLE) -> list[int]:
        """Apply the chat template to a prompt, with the example's system message and tools, and return the token ids.

        The ids end in the generation prompt, ready for the model to continue.
        """
        return self.encode(self.render(prompt, example))

    def render(self, prompt: Prompt, example: Example = EMPTY_EXAMPLE) -> str:
        """Apply the chat template to a prompt, with the example's system message and tools and a generation prompt.

        Control tokens such as `<|im_end|>` in the messages are escaped, so that `encode` tokenizes them as text.
        """
        return self._render_prompt(prompt, example).text

    def _render_prompt(self, prompt: Prompt, example: Example) -> RenderedPrompt:
        """Apply the chat template with a generation prompt. Return the text, and the messages and tools that went in.

        Control tokens such as `<|im_end|>` in the messages and tools are escaped first, so that they stay ordinary
        text.
        """
        messages = self.control.escape(self.messages(prompt, example))
        tools = self.control.escape(self.tools(example))
        text = self.template.render(messages, tools, generation_prompt=True)
        return RenderedPrompt(text, messages, tools)

    def messages(self, prompt: Prompt, example: Example = EMPTY_EXAMPLE) -> list[Message]:
        """Return the prompt as a new list of messages, with a system message in front if one applies.

        The prompt's own system message wins, then the example's, and then `task.system_prompt`.
        """
        messages = as_messages(prompt)
        system_prompt = example.system or self.config.system_prompt
        if system_prompt and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": system_prompt})
        return messages

    def encode(self, prompt_text: str) -> list[int]:
        """Tokenize a prompt that `render` has returned. Tokens such as BOS are added only without a chat template.

        Control tokens that `render` has escaped are tokenized as ordinary text. Raises `TextTooLong` for a huge text.
        """
        # A chat template writes its own BOS token, so the tokenizer must not add a second one.
        return self.control.encode(prompt_text, add_special_tokens=not self.uses_chat_template)

    def open_tag(self, prompt_ids: Sequence[int]) -> str:
        """Return the opening tag, such as `<think>`, if the prompt ends in an open think block. Otherwise return ""."""
        return thinking.open_tag(self._decode_prompt_tail(prompt_ids))

    def opening(self, prompt_ids: Sequence[int], open_tag: str) -> str:
        """Return the start of the assistant's turn that the chat template has already written into the prompt.

        That is `open_tag` and the white space after it. It is empty if there is no open tag or no chat template.
        """
        if not open_tag or not self.uses_chat_template:
            return ""
        space_after_tag = self._decode_prompt_tail(prompt_ids).rpartition(open_tag)[2]
        return open_tag + space_after_tag

    def _decode_prompt_tail(self, prompt_ids: Sequence[int]) -> str:
        """Decode the prompt's last `PROMPT_TAIL_TOKENS` tokens, keeping special tokens."""
        return self.decode_verbatim([int(token_id) for token_id in prompt_ids[-PROMPT_TAIL_TOKENS:]])

    # These methods turn token ids into text.

    def decode(self, ids: Sequence[int]) -> str:
        """Decode a completion's token ids to the text that reward functions see.

        A final stop token is dropped, and other special tokens are kept. Any text after the first `task.stop` string is
        cut off.
        """
        if ids and ids[-1] in self.stop_ids:
            ids = ids[:-1]
        text = self.decode_verbatim(ids)
        stop_string_ends = [text.index(stop) + len(stop) for stop in self.config.stop if stop in text]
        return text[: min(stop_string_ends)] if stop_string_ends else text

    def decode_verbatim(self, ids: Sequence[int]) -> str:
        """Decode token ids verbatim, with all special tokens and with no clean-up of spaces."""
        return self.tokenizer.decode(list(ids), skip_special_tokens=False, clean_up_tokenization_spaces=False)

    # These methods turn a reference answer into token ids.

    def target(self, prompt: Prompt, example: Example, reply: Message) -> tuple[str, Target]:
        """Render a prompt and the assistant's `reply` for SFT. Return the prompt's text and the target.

        The target holds the text that follows the prompt, and the id of the token that ends the turn.
        """
        rendered = self._render_prompt(prompt, example)
        return rendered.text, self._target_writer.write(rendered.text, rendered.messages, rendered.tools, reply)

    def encode_target(self, prompt_text: str, target: Target) -> list[int]:
        """Return the token ids of an SFT target's text, followed by its end-of-turn token. The prompt's are left out.

        The text is tokenized as a continuation of `prompt_text`, so that it gains no leading space. If that would
        change the prompt's own tokens, it is tokenized after a dummy prefix instead.
        """
        control_starts = [match.start() for match in self.control.pattern.finditer(prompt_text)]
        prompt_tail = prompt_text[max(control_starts, default=0) :]
        ids = self._encode_after(prompt_tail, target.text)
        if ids is None:
            ids = self._encode_after_neutral_prefix(target.text)
        return [*ids, target.end_id]

    def _encode_after(self, prefix: str, text: str) -> list[int] | None:
        """Tokenize `prefix + text`, and return the ids after the prefix's own, or None if the prefix's ids change."""
        prefix_ids = self.control.encode(prefix)
        all_ids = self.control.encode(prefix + text)
        if all_ids[: len(prefix_ids)] != prefix_ids:
            return None
        return all_ids[len(prefix_ids) :]

    def _encode_after_neutral_prefix(self, text: str) -> list[int]:
        """Tokenize text as a continuation, without the leading space that a tokenizer may add at the start of a text.

        It tokenizes the text after each of a few dummy prefixes, drops the prefix's ids, and returns the first result
        that decodes to the same text. If none does, it returns an inexact result.
        """
        end_token = self.control.spelling(self.end_id)
        inexact_attempts = []
        for prefix in (end_token, "\n", "\N{SNOWMAN}"):
            ids = self._encode_after(prefix, text)
            if ids is None:
                continue
            if self.decode_verbatim([self.end_id, *ids]).endswith(end_token + text.replace(BREAK, "")):
                return ids
            inexact_attempts.append(ids)
        # No attempt decodes to the same text, so this tokenizer alters the text.
        return inexact_attempts[0] if inexact_attempts else self.control.encode(text)

    # These methods are for conversations of several turns.

    def encode_incrementally(self, text: str, earlier_text: str, earlier_ids: np.ndarray) -> tuple[int, list[int]]:
        """Tokenize a rendered prompt, reusing the ids of an earlier text that starts in the same way.

        Returns `(reused_count, new_ids)`, where `earlier_ids[:reused_count]` followed by `new_ids` is `encode(text)`.
        No token spans a control token, so tokenizing can resume at the last control token that the two texts share.
        """
        if not self.uses_chat_template:
            return 0, self.encode(text)
        # These two lists locate the earlier text's control tokens, by character and by token.
        text_offsets = [match.start() for match in self.control.pattern.finditer(earlier_text)]
        token_positions = np.flatnonzero(np.isin(earlier_ids, list(self.control.control_ids)))

        def texts_differ_by(offset: int) -> bool:
            """Whether the new and the earlier text differ at or before this character offset."""
            return not text.startswith(earlier_text[: offset + 1])

        shared_count = bisect.bisect(text_offsets, False, key=texts_differ_by)
        if shared_count and len(text_offsets) == len(token_positions):
            resume_offset = text_offsets[shared_count - 1]
            reused_count = int(token_positions[shared_count - 1])
            if self.control.pattern.match(text, resume_offset):
                new_ids = self.control.encode(text[resume_offset:])
                if new_ids[0] == earlier_ids[reused_count]:
                    return reused_count, new_ids
        return 0, self.encode(text)

    # These methods do nothing here, and `ImageChat` overrides them.

    def escape_image_placeholders(self, text: str) -> str:
        """Return the text unchanged. The subclass for vision models escapes each `<image>`, so that it stays text."""
        return text

    def stock_ids(self, ids: Sequence[int]) -> Sequence[int]:
        """Return the ids unchanged. The subclass for vision models replaces negative ids by the image token's id."""
        return ids


def encode_example_prompt(chat: ChatFormat, prompt: Prompt, example: Example) -> list[int]:
    """Apply the chat template to a prompt and tokenize it. An error names the example's file and row."""
    try:
        return chat.encode_prompt(prompt, example)
    except UserError as error:
        error.args = (f"{example.origin or 'An example'}: {error}",)
        raise


def pending_sample(
    chat: ChatFormat,
    rollout: RolloutConfig,
    state: ExampleState,
    prompt: Prompt,
    prompt_ids: Sequence[int] | np.ndarray,
    agent: int = 0,
) -> Sample:
    """Return a `Sample` with this prompt and an empty completion, for the next conversation turn of `state`'s example.

    The sample records the turn's index and loss weight, and any think tag that the prompt leaves open.
    """
    turn = len(state.groups) // rollout.agents
    open_tag = chat.open_tag(prompt_ids)  # type: ignore[arg-type]
    return Sample(
        state.example,
        prompt,
        prompt_ids,
        completion_ids=[],
        agent=agent,
        turn=turn,
        weight=rollout.turn_weights[turn] if turn < len(rollout.turn_weights) else 1.0,
        example_id=state.example_id,
        open_tag=open_tag,
        opening=chat.opening(prompt_ids, open_tag),  # type: ignore[arg-type]
        trainer_state=state.trainer_state,
        image_token_id=chat.image_token_id,
    )


def decode_completions(chat: ChatFormat, samples: Sequence[Sample]) -> None:
    """Set each sample's `text` from its completion ids. The ranks share the decoding, so all must call this."""
    pieces = ranks.pieces_for(sum(sample.length for sample in samples))
    texts = ranks.map_across_ranks(chat.decode, [sample.stored.completion_ids for sample in samples], pieces)
    for sample, text in zip(samples, texts, strict=True):
        sample.text = text

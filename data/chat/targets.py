"""Writes SFT targets. A target is the text of a reference answer, as it follows its rendered prompt.

Normally the target is the chat template's own rendering of the conversation, from the end of the generation prompt to
the token that ends the turn. If that rendering does not continue the generation prompt, or loses part of the answer,
we write the turn ourselves, and say so in the target's `deviation`.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from oneloop.data.chat.control_tokens import ControlTokens
from oneloop.data.chat.template import PROBE_QUESTION, call_as_text, function_of, reasoning_of
from oneloop.records import Message, Tools, thinking
from oneloop.records.thinking import REASONING_KEYS
from oneloop.runtime.errors import UserError

# These notes tell the user why a target is not the template's own rendering.
DEVIATIONS = {
    "think block is open": "the answers of {template} do not continue its generation prompt, so each is written "
    "behind that prompt, and closes the think block.",
    "think block is closed": "the generation prompt has closed the think block, so the answers' reasoning is not "
    "trained on. task.chat_template_kwargs turns thinking on, as in {{enable_thinking: true}}.",
    "drops reasoning": "{template} drops reasoning, so it is written before the answer, behind {tag}.",
    "drops calls": "{template} drops tool calls, so they are written as JSON inside <tool_call>.",
    "changes answer": "{template} changes an answer, or does not continue its generation prompt with it, so the answer "
    "is written behind that prompt as it is.",
}
_SOUNDS_LIKE_REASONING = re.compile("reason|thought|think|analysis|plan")


class Target(NamedTuple):
    """A reference answer as the text that follows its prompt, and the token that ends its turn."""

    text: str  # without the token that ends the turn
    end_id: int
    deviation: str | None = None  # a note on how the text differs from the template's own rendering, and why


class TargetWriter:
    """Turns assistant messages into SFT targets for one template."""

    def __init__(self, control: ControlTokens) -> None:
        """Keep the chat template's control tokens, and compile the patterns that find the end of a turn in a text."""
        self.control = control
        self.template = control.template
        self._control_id_by_spelling = {
            spelling: token_id for token_id, spelling in control.spellings.items() if token_id in control.control_ids
        }
        turn_end_ids = {control.end_id, control.call_end_id}
        declared_stop_ids = control.control_ids.intersection(control.declared_stop_ids)
        self._end_patterns = [control.pattern_of(turn_end_ids), control.pattern_of(declared_stop_ids)]  # best first
        any_stop_token = control.pattern_of(turn_end_ids | declared_stop_ids).pattern
        self._trailing_stop_tokens = re.compile(rf"(?:(?:{any_stop_token})\s*)+\Z")

    def write(self, prompt_text: str, messages: Sequence[Message], tools: Tools, reply: Message) -> Target:
        """Return the SFT target for the assistant's `reply`: the text after `prompt_text`, and the end token's id.

        `prompt_text` is the rendering of `messages` and `tools`, whose control tokens must be escaped already. Those in
        `reply` are escaped here, and a stop token that ends its text is dropped. The target's `deviation` has notes for
        the user on anything that was changed or is not trained on.
        """
        for call in reply.get("tool_calls") or ():
            function_of(call)  # This raises for a malformed call, which would otherwise be blamed on the template.

        notes = []
        # In data that was prepared for other trainers, answers often end in a spelled-out stop token.
        spelled_end = self._trailing_stop_tokens.search(reply["content"])
        if spelled_end and spelled_end.start() > 0:
            reply = reply | {"content": reply["content"][: spelled_end.start()]}
            notes.append(f"an answer that ends in {spelled_end[0].strip()} is taken to mean the end of its turn there.")

        target = self._best_target(prompt_text, messages, tools, reply)
        if target.deviation:
            notes.insert(0, target.deviation)
        for key, value in reply.items():
            is_misnamed_reasoning = key not in REASONING_KEYS and _SOUNDS_LIKE_REASONING.search(key)
            if is_misnamed_reasoning and str(value).strip() not in target.text:
                notes.append(f"an answer's `{key}` is not trained on. Reasoning goes under `reasoning_content`.")
        return target._replace(deviation=" Also, ".join(notes) or None)

    def _best_target(self, prompt_text: str, messages: Sequence[Message], tools: Tools, reply: Message) -> Target:
        """Write the assistant's reply as an SFT target, in the first of three ways that keeps the whole reply.

        1. The chat template renders the reply as the data has it. The result must have at most one think block.
        2. The template renders the reply with its think block moved from the text to `reasoning_content`.
        3. The think block and the answer are put together without the template's rendering of this conversation.
        """
        separated = _separate_reasoning(reply)
        was_already_separate = separated == reply
        escaped = self.control.escape(separated)

        can_render_as_given = was_already_separate or (
            not reasoning_of(reply) and self.control.escape(reply["content"]) == reply["content"]
        )
        if can_render_as_given:
            target = self._render(prompt_text, messages, tools, self.control.escape(reply), must_contain=escaped)
            _, prompt_tags = thinking.split_trailing_tags(prompt_text)
            if target and not _has_two_think_blocks(prompt_tags + target.text, separated["content"]):
                return target

        if not was_already_separate:
            target = self._render(prompt_text, messages, tools, escaped, must_contain=escaped)
            if target:
                if separated["content"] != reply["content"] and not target.deviation:
                    note = f"the thinking in an answer's text goes where {self.template.name} has reasoning."
                    return target._replace(deviation=note)
                return target

        return self._write_without_template(prompt_text, tools, escaped)

    def _render(
        self, prompt_text: str, messages: Sequence[Message], tools: Tools, reply: Message, must_contain: Message
    ) -> Target | None:
        """Render the conversation with the chat template, and return the part after `prompt_text` as an SFT target.

        Returns None if the rendering does not start with `prompt_text`, or if the target lacks the reasoning, the
        content or a tool call's name of the message `must_contain`.
        """
        conversation = self.template.try_render([*messages, reply], tools)
        if not conversation.startswith(prompt_text):
            return None
        target = self._cut_at_end_of_turn(conversation[len(prompt_text) :], reply)
        return target if _contains_all_parts(target.text, must_contain) else None

    def _cut_at_end_of_turn(self, text: str, reply: Message) -> Target:
        """Split a rendered assistant turn into an SFT target: the text before the end-of-turn token, and its id.

        If the text has no such token, the target gets the default one for `reply`. With a chat template, its
        `deviation` then says so.
        """
        if not self.template.writes_control_tokens:
            return Target(text, self.control.end_id)
        for pattern in self._end_patterns:
            end_token = pattern.search(text)
            if end_token:
                return Target(text[: end_token.start()], self._control_id_by_spelling[end_token[0]])
        after_answer = self.control.text_after_answer
        trailing_space = after_answer[len(after_answer.rstrip()) :]
        end_id = self._end_id_for(reply)
        deviation = f"the chat template ends a turn with no token, so targets end with {self.control.spelling(end_id)}."
        return Target(text.removesuffix(trailing_space), end_id, deviation)

    def _end_id_for(self, reply: Message) -> int:
        """Return the id of the token that ends this assistant message. A message with tool calls may have its own."""
        return self.control.call_end_id if reply.get("tool_calls") else self.control.end_id

    def _write_without_template(self, prompt_text: str, tools: Tools, reply: Message) -> Target:
        """Build the SFT target for a reply that the chat template cannot render: a think block, and then the answer.

        A think block that the prompt left open is closed. If the prompt has closed its think block, the reply's
        reasoning is dropped. The target's `deviation` says why the template's own rendering was not used.
        """
        reasoning = reasoning_of(reply).strip()
        _, prompt_tags = thinking.split_trailing_tags(prompt_text)
        open_tag = thinking.open_tag(prompt_text)
        tag = open_tag or self.template.think_tag

        tags_are_on_own_lines = tag in thinking.TAGS and (prompt_tags.endswith("\n") or not prompt_tags)
        newline = "\n" if tags_are_on_own_lines else ""
        closing = newline + thinking.CLOSERS[tag]
        if tag == "<think>":
            closing += 2 * newline

        think_text = ""
        if open_tag:
            think_text = reasoning + closing
            reason = "think block is open"
        elif not reasoning:
            reason = "changes answer"
        elif prompt_tags:
            reason = "think block is closed"
        else:
            think_text = tag + newline + reasoning + closing
            reason = "drops reasoning"
        if reply.get("tool_calls") and not self.template.writes_calls:
            reason = "drops calls"

        answer = self._write_answer(tools, _without_reasoning(reply))
        if think_text and _leading_spaces(answer) > _leading_spaces(reply["content"]):
            answer = answer.removeprefix(" ")  # The template has put this space before the answer.
        deviation = DEVIATIONS[reason].format(template=self.template.name, tag=tag.strip())
        return Target(think_text + answer, self._end_id_for(reply), deviation)

    def _write_answer(self, tools: Tools, reply: Message) -> str:
        """Render the content and the tool calls of an assistant message without reasoning, as one string.

        Where possible, they are written as the chat template writes them after a single user message. A template that
        ignores tool calls gets them as JSON in `<tool_call>` tags. Raises `UserError` if the template supports tool
        calls but cannot write these.
        """
        content = reply["content"]
        calls = reply.get("tool_calls")
        probe_prompt = self.template.try_render([PROBE_QUESTION], tools, generation_prompt=True)
        header, _ = thinking.split_trailing_tags(probe_prompt)
        conversation = self.template.try_render([PROBE_QUESTION, reply], tools)
        if header and conversation.startswith(header):
            turn = thinking.strip_leading_tags(conversation[len(header) :])
            text = self._cut_at_end_of_turn(turn, reply).text
            if _contains_all_parts(text, reply):
                trimmed_spaces = _leading_spaces(content) - _leading_spaces(text)
                return " " * trimmed_spaces + text
        if not calls:
            return content
        if content:  # Llama 3 drops the text beside a tool call.
            return content + "\n" + self._write_answer(tools, reply | {"content": ""})
        if self.template.writes_calls:
            raise UserError(
                f"the model's chat template cannot write this turn's {len(calls)} tool calls. Some take one a turn."
            )
        return "\n".join(call_as_text(call) for call in calls)


def _without_reasoning(reply: Message) -> Message:
    """Return a copy of the message without the keys that hold reasoning, such as `reasoning_content`."""
    return {key: value for key, value in reply.items() if key not in REASONING_KEYS}


def _separate_reasoning(reply: Message) -> Message:
    """Return the reply with all its reasoning under `reasoning_content`, without think tags, and none in its text.

    A reply that has think tags neither in its text nor around its reasoning is returned unchanged.
    """
    keyed_reasoning = reasoning_of(reply)
    block_in_key = thinking.split_leading_block(keyed_reasoning)
    block_in_text = thinking.split_leading_block(reply["content"])
    if not block_in_key and not block_in_text:
        return reply

    pieces = list(block_in_key) if block_in_key else [keyed_reasoning.strip()]
    answer = reply["content"]
    if block_in_text:
        inline_reasoning, answer = block_in_text
        pieces.append(inline_reasoning)
    distinct_pieces = dict.fromkeys(piece for piece in pieces if piece)

    separated = _without_reasoning(reply) | {"content": answer}
    if distinct_pieces:
        separated["reasoning_content"] = "\n\n".join(distinct_pieces)
    return separated


def _has_two_think_blocks(turn: str, answer: str) -> bool:
    """Whether a rendered turn repeats a think tag, not counting any tags within the answer.

    That happens when the template writes an empty think block, and the reply's own block follows.
    """
    tags = (*thinking.TAGS.keys(), *thinking.TAGS.values())
    return any(turn.count(tag) - answer.count(tag) > 1 for tag in tags)


def _leading_spaces(text: str) -> int:
    """Count the spaces at the start of the text."""
    return len(text) - len(text.lstrip(" "))


def _contains_all_parts(text: str, reply: Message) -> bool:
    """Whether the text holds the reply's reasoning, its content, and the name of each of its tool calls."""
    names = [function_of(call)["name"] for call in reply.get("tool_calls") or ()]
    parts = [reasoning_of(reply).strip(), reply["content"].strip()]  # Templates trim each part.
    return all(part in text for part in parts) and all(text.count(name) >= names.count(name) for name in names)

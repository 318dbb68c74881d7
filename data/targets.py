"""The text that a reference answer becomes behind its prompt.

That is the template's own rendering of the conversation, from the generation prompt to the token that ends the turn.
Where the rendering does not continue the generation prompt, or loses part of the answer, we write the turn ourselves.
"""

import json
import re
from collections.abc import Sequence
from typing import NamedTuple

from oneloop import thinking
from oneloop.data.control_tokens import ControlTokens
from oneloop.data.template import REASONING_KEYS, USER, function_of, reasoning_of
from oneloop.records import Message, Tools
from oneloop.runtime.errors import UserError

_OWN_TAGS = re.compile(thinking.any_of([*thinking.TAGS, *thinking.TAGS.values()]))
_CHANNELS = re.compile(f"{thinking.any_of(thinking.CHANNELS)}|{thinking.FRAME.pattern}")


class Target(NamedTuple):
    text: str  # without the token that ends it
    end_id: int
    deviation: str | None = None  # how it differs from the template's own rendering, and why


class TargetWriter:
    def __init__(self, control: ControlTokens) -> None:
        self.control, self.template = control, control.template
        self.ends = {spelling: number for number, spelling in control.spellings.items() if number in control.structure}
        stops = {control.end_id, control.call_end_id}, control.structure.intersection(control.declared)
        self.end_patterns = [control.pattern_of(ids) for ids in stops]
        self.spelled_end = re.compile(rf"(?:(?:{control.pattern_of(set.union(*stops)).pattern})\s*)+\Z")

    def write(self, prompt: str, messages: Sequence[Message], tools: Tools, reply: Message) -> Target:
        """`prompt` is the rendering of `messages`. Their text has been through `as_text`, and the reply's has not."""
        for call in reply.get("tool_calls") or ():
            function_of(call)  # so that a malformed one is not taken for a fault of the template
        reply = reply | {"content": self.spelled_end.sub("", reply["content"])}  # data prepared for other trainers
        if self.control.escapes and _CHANNELS.search(reply["content"]):
            reply = _thinking_apart(reply)
        reply = self.control.as_text(reply)
        if own := self._rendered(prompt, messages, tools, reply):
            return own
        if _OWN_TAGS.search(reply["content"]):
            reply = _thinking_apart(reply)
            if own := self._rendered(prompt, messages, tools, reply):
                return own._replace(deviation="a think block in an answer goes where the chat template has reasoning.")
        return self._by_hand(prompt, tools, reply)

    def _rendered(self, prompt: str, messages: Sequence[Message], tools: Tools, reply: Message) -> Target | None:
        whole = self.template.attempt([*messages, reply], tools)
        if not whole.startswith(prompt):
            return None
        target = self._to_the_end(whole[len(prompt) :], reply)
        # Behind a block that the template has opened or written, the answer's own would be a second one.
        blocks = thinking.cut_tags(prompt)[1] + target.text
        is_doubled = any(
            0 < reply["content"].count(tag[0]) < blocks.count(tag[0]) for tag in _OWN_TAGS.finditer(blocks)
        )
        return target if _holds(target.text, reply) and not is_doubled else None

    def _to_the_end(self, text: str, reply: Message) -> Target:
        if found := next(filter(None, (pattern.search(text) for pattern in self.end_patterns)), None):
            return Target(text[: found.start()], self.ends[found[0]])
        tail, end_id = self.control.answer_tail, self._end_id(reply)
        deviation = f"the chat template ends a turn with no token, so targets end with {self.control.spelling(end_id)}."
        return Target(
            text.removesuffix(tail[len(tail.rstrip()) :]), end_id, deviation if self.control.escapes else None
        )

    def _end_id(self, reply: Message) -> int:
        return self.control.call_end_id if reply.get("tool_calls") else self.control.end_id

    def _by_hand(self, prompt: str, tools: Tools, reply: Message) -> Target:
        reasoning, tags, opened = reasoning_of(reply).strip(), thinking.cut_tags(prompt)[1], thinking.open_tag(prompt)
        tag = opened or self.template.tag
        closer, line = thinking.CLOSERS[tag], "\n" * (tags.endswith("\n") or not tags)
        closing = line + closer + 2 * line * (tag == "<think>")
        body = self._body(tools, {key: value for key, value in reply.items() if key not in REASONING_KEYS})
        if opened:
            lead, deviation = reasoning + closing, "each answer is written behind it, and closes the think block."
            deviation = f"the chat template's answers do not continue its generation prompt, so {deviation}"
        elif reasoning and tags:
            lead = ""
            deviation = (
                "the generation prompt has closed the think block, so the answers' reasoning is not trained on. "
                "task.chat_template_kwargs turns thinking on, as in {enable_thinking: true}."
            )
        elif reasoning:
            lead = f"{tag}\n{reasoning}{closing}"
            deviation = f"the chat template drops reasoning, so it is written before the answer, behind {tag.strip()}."
        else:
            lead, deviation = "", "so each answer is written behind that prompt."
            deviation = f"the chat template changes answers, or they do not continue its generation prompt, {deviation}"
        if reply.get("tool_calls") and not self.template.writes_calls:
            deviation = "the chat template drops tool calls, so they are written as JSON inside <tool_call>."
        return Target(lead + (body.lstrip(" ") if lead else body), self._end_id(reply), deviation)

    def _body(self, tools: Tools, reply: Message) -> str:
        """The turn behind any thinking: as the template writes it in the shortest conversation, if it does."""
        header = thinking.cut_tags(self.template.attempt([USER], tools, generation_prompt=True))[0]
        whole, content, calls = self.template.attempt([USER, reply], tools), reply["content"], reply.get("tool_calls")
        if header and whole.startswith(header):
            text = self._to_the_end(thinking.without_empty_block(whole[len(header) :]), reply).text
            if _holds(text, reply):
                return text
        if not calls:
            return content
        if content:  # Llama 3 drops the text beside a call
            return f"{content}\n{self._body(tools, reply | {'content': ''})}"
        if self.template.writes_calls:
            raise UserError(
                f"the model's chat template cannot write this turn's {len(calls)} tool calls. Some take one a turn."
            )
        written = ({key: function_of(call)[key] for key in ("name", "arguments")} for call in calls)
        return "\n".join(f"<tool_call>\n{json.dumps(call, ensure_ascii=False)}\n</tool_call>" for call in written)


def _thinking_apart(reply: Message) -> Message:
    """With the thinking that its text holds under a key."""
    thought, answer = thinking.split(reply["content"])
    reasoning = "\n\n".join(filter(None, (reasoning_of(reply), thought)))
    rest = {key: value for key, value in reply.items() if key not in REASONING_KEYS}
    return rest | {"content": answer} | ({"reasoning_content": reasoning} if reasoning else {})


def _holds(text: str, reply: Message) -> bool:
    """Whether every part of the reply is in the text. Templates trim each part."""
    names = [function_of(call)["name"] for call in reply.get("tool_calls") or ()]
    parts = [reasoning_of(reply), *_OWN_TAGS.split(reply["content"])]
    return all(part.strip() in text for part in parts) and all(text.count(name) >= names.count(name) for name in names)

"""The text that a reference answer becomes behind its prompt.

That is the template's own rendering of the conversation, from the generation prompt to the token that ends the turn.
Where the rendering does not continue the generation prompt, or loses part of the answer, we write the turn ourselves.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from oneloop.data.chat.control_tokens import ControlTokens
from oneloop.data.chat.template import USER, call_as_text, function_of, reasoning_of
from oneloop.records import Message, Tools, thinking
from oneloop.records.thinking import REASONING_KEYS
from oneloop.runtime.errors import UserError

DEVIATIONS = {
    "unopened": "the answers of {template} do not continue its generation prompt, so each is written behind that "
    "prompt, and closes the think block.",
    "closed": "the generation prompt has closed the think block, so the answers' reasoning is not trained on. "
    "task.chat_template_kwargs turns thinking on, as in {{enable_thinking: true}}.",
    "no reasoning": "{template} drops reasoning, so it is written before the answer, behind {tag}.",
    "no calls": "{template} drops tool calls, so they are written as JSON inside <tool_call>.",
    "changed": "{template} changes an answer, or does not continue its generation prompt with it, so the answer is "
    "written behind that prompt as it is.",
}
_SOUNDS_LIKE_REASONING = re.compile("reason|thought|think|analysis|plan")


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
        remarks = []
        if (end := self.spelled_end.search(reply["content"])) and end.start():  # as data for other trainers often is
            reply = reply | {"content": reply["content"][: end.start()]}
            remarks.append(f"an answer that ends in {end[0].strip()} is taken to mean the end of its turn there.")
        target = self._written(prompt, messages, tools, reply)
        for key, value in reply.items():
            if (
                key not in REASONING_KEYS
                and _SOUNDS_LIKE_REASONING.search(key)
                and str(value).strip() not in target.text
            ):
                remarks.append(f"an answer's `{key}` is not trained on. Reasoning goes under `reasoning_content`.")
        return target._replace(deviation=" Also, ".join(filter(None, (target.deviation, *remarks))) or None)

    def _written(self, prompt: str, messages: Sequence[Message], tools: Tools, reply: Message) -> Target:
        """The row's own form goes first, if the template makes of it one think block and the answer."""
        apart = _thinking_apart(reply)
        parts = self.control.as_text(apart)
        if apart == reply or (not reasoning_of(reply) and self.control.as_text(reply["content"]) == reply["content"]):
            own = self._rendered(prompt, messages, tools, self.control.as_text(reply), parts)
            if own and not _has_two_blocks(thinking.cut_tags(prompt)[1] + own.text, apart["content"]):
                return own
        if apart != reply and (own := self._rendered(prompt, messages, tools, parts, parts)):
            moved = f"the thinking in an answer's text goes where {self.template.name} has reasoning."
            return own._replace(deviation=own.deviation or moved) if apart["content"] != reply["content"] else own
        return self._by_hand(prompt, tools, parts)

    def _rendered(
        self, prompt: str, messages: Sequence[Message], tools: Tools, reply: Message, parts: Message
    ) -> Target | None:
        whole = self.template.attempt([*messages, reply], tools)
        target = self._to_the_end(whole[len(prompt) :], reply)
        return target if whole.startswith(prompt) and _holds(target.text, parts) else None

    def _to_the_end(self, text: str, reply: Message) -> Target:
        if not self.template.has_tokens:
            return Target(text, self.control.end_id)
        if found := next(filter(None, (pattern.search(text) for pattern in self.end_patterns)), None):
            return Target(text[: found.start()], self.ends[found[0]])
        tail, end_id = self.control.answer_tail, self._end_id(reply)
        deviation = f"the chat template ends a turn with no token, so targets end with {self.control.spelling(end_id)}."
        return Target(text.removesuffix(tail[len(tail.rstrip()) :]), end_id, deviation)

    def _end_id(self, reply: Message) -> int:
        return self.control.call_end_id if reply.get("tool_calls") else self.control.end_id

    def _by_hand(self, prompt: str, tools: Tools, reply: Message) -> Target:
        reasoning, tags, opened = reasoning_of(reply).strip(), thinking.cut_tags(prompt)[1], thinking.open_tag(prompt)
        tag = opened or self.template.tag
        line = "\n" * (tag in thinking.TAGS and (tags.endswith("\n") or not tags))
        closing = line + thinking.CLOSERS[tag] + 2 * line * (tag == "<think>")
        if opened:
            lead, why = reasoning + closing, "unopened"
        elif reasoning:
            lead, why = ("", "closed") if tags else (tag + line + reasoning + closing, "no reasoning")
        else:
            lead, why = "", "changed"
        if reply.get("tool_calls") and not self.template.writes_calls:
            why = "no calls"
        body = self._body(tools, {key: value for key, value in reply.items() if key not in REASONING_KEYS})
        if lead and _indent(body) > _indent(reply["content"]):  # the space that a template puts before an answer
            body = body.removeprefix(" ")
        deviation = DEVIATIONS[why].format(template=self.template.name, tag=tag.strip())
        return Target(lead + body, self._end_id(reply), deviation)

    def _body(self, tools: Tools, reply: Message) -> str:
        """The turn behind any thinking: as the template writes it in the shortest conversation, if it does."""
        header = thinking.cut_tags(self.template.attempt([USER], tools, generation_prompt=True))[0]
        whole, content, calls = self.template.attempt([USER, reply], tools), reply["content"], reply.get("tool_calls")
        if header and whole.startswith(header):
            text = self._to_the_end(thinking.without_empty_block(whole[len(header) :]), reply).text
            if _holds(text, reply):
                return " " * (_indent(content) - _indent(text)) + text
        if not calls:
            return content
        if content:  # Llama 3 drops the text beside a call
            return f"{content}\n{self._body(tools, reply | {'content': ''})}"
        if self.template.writes_calls:
            raise UserError(
                f"the model's chat template cannot write this turn's {len(calls)} tool calls. Some take one a turn."
            )
        return "\n".join(map(call_as_text, calls))


def _thinking_apart(reply: Message) -> Message:
    """With any think block of its text under a key, and that key's text without tags."""
    given = reasoning_of(reply)
    wrapped, inline = thinking.leading_block(given), thinking.leading_block(reply["content"])
    if not wrapped and not inline:
        return reply
    thought, answer = inline or ("", reply["content"])
    reasoning = "\n\n".join(dict.fromkeys(filter(None, (*(wrapped or [given.strip()]), thought))))
    rest = {key: value for key, value in reply.items() if key not in REASONING_KEYS}
    return rest | {"content": answer} | ({"reasoning_content": reasoning} if reasoning else {})


def _has_two_blocks(turn: str, answer: str) -> bool:
    """Such as the template's empty one, and then the answer's own."""
    return any(turn.count(tag) - answer.count(tag) > 1 for pair in thinking.TAGS.items() for tag in pair)


def _indent(text: str) -> int:
    return len(text) - len(text.lstrip(" "))


def _holds(text: str, reply: Message) -> bool:
    """Whether every part of the reply is in the text. Templates trim each part."""
    names = [function_of(call)["name"] for call in reply.get("tool_calls") or ()]
    parts = [reasoning_of(reply), reply["content"]]
    return all(part.strip() in text for part in parts) and all(text.count(name) >= names.count(name) for name in names)

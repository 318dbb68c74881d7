"""Between text and token ids. Every prompt and every reference answer is tokenized here and nowhere else."""

import bisect
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from oneloop.data.chat.control_tokens import BREAK, ControlTokens
from oneloop.data.chat.targets import Target, TargetWriter
from oneloop.data.chat.template import ANSWER, ARGUMENT, CALLING, REPLY, USER, ChatTemplate, PlainText
from oneloop.records import Example, Message, Prompt, Tools, as_messages, thinking
from oneloop.settings.schema import TaskConfig

BARE = Example("")  # adds no system message and no tools to a prompt
PROMPT_END = 32  # tokens in which to look for the think tags that end a prompt


class ChatFormat:
    """One model's way to write a conversation and to end a turn."""

    image_token_id: int | None = None  # see image_chat.py

    def __init__(
        self,
        tokenizer: Any,
        config: TaskConfig,
        declared_stop_ids: Iterable[int] = (),
        tools: Callable[[Example], Tools] | None = None,
    ) -> None:
        """`tools` gives the schemas in an example's prompt, if they are not just its own."""
        self.tokenizer, self.config, self.tools = tokenizer, config, tools or (lambda example: example.tools)
        self.templated = config.chat_template and tokenizer.chat_template is not None
        self.template = ChatTemplate(tokenizer, config.chat_template_kwargs) if self.templated else PlainText()
        declared = [end for end in (tokenizer.eos_token_id, *declared_stop_ids) if end is not None]
        self.control = ControlTokens(tokenizer, self.template, declared)
        self.end_id, self.call_end = self.control.end_id, self.control.call_end_id
        self.turn_end_ids = list(dict.fromkeys([self.end_id, self.call_end]))
        self.stop_ids = frozenset([*self.turn_end_ids, *declared])
        self._stop_pattern = self.control.pattern_of(set(self.stop_ids))
        self._targets = TargetWriter(self.control)

    def messages(self, prompt: Prompt, example: Example = BARE) -> list[Message]:
        """The prompt as a fresh list of messages, with the example's system message or else the task's."""
        messages = as_messages(prompt)
        if (system := example.system or self.config.system_prompt) and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": system})
        return messages

    def render(self, prompt: Prompt, example: Example = BARE) -> str:
        return self._rendered(prompt, example)[0]

    def target(self, prompt: Prompt, example: Example, reply: Message) -> tuple[str, Target]:
        """The prompt's text, and what `reply` becomes behind it."""
        text, messages, tools = self._rendered(prompt, example)
        return text, self._targets.write(text, messages, tools, reply)

    def encode(self, prompt_text: str) -> list[int]:
        return self.control.encode(prompt_text, add_special_tokens=not self.templated)  # a template writes its own BOS

    def encode_again(self, text: str, before: str, ids: np.ndarray) -> tuple[int, list[int]]:
        """`encode(text)`, as so many of the `ids` of an earlier text and then more. No token spans a control token."""
        starts = [found.start() for found in self.control.pattern.finditer(before)] if self.templated else []
        places = np.flatnonzero(np.isin(ids, list(self.control.structure)))
        shared = bisect.bisect(starts, False, key=lambda start: not text.startswith(before[: start + 1]))
        if shared and len(starts) == len(places) and self.control.pattern.match(text, starts[shared - 1]):
            more = self.control.encode(text[starts[shared - 1] :])
            if more[0] == ids[places[shared - 1]]:
                return int(places[shared - 1]), more
        return 0, self.encode(text)

    def encode_prompt(self, prompt: Prompt, example: Example = BARE) -> list[int]:
        return self.encode(self.render(prompt, example))

    def encode_target(self, prompt_text: str, target: Target) -> list[int]:
        """With the token that ends the turn. The prompt keeps the ids that it has when the model is used.

        Alone, a text may get a leading space that it does not have behind the prompt. And where one token would cover
        the prompt's end and the target's start, the target is tokenized behind something that it cannot join.
        """
        starts = [found.start() for found in self.control.pattern.finditer(prompt_text)]
        anchors = prompt_text[max(starts, default=0) :], self.control.spelling(self.end_id), "\n", "\N{SNOWMAN}"
        attempts = []
        for anchor in anchors:
            head, whole = self.control.encode(anchor), self.control.encode(anchor + target.text)
            if whole[: len(head)] == head:
                attempts.append(ids := whole[len(head) :])
                is_exact = self.spell([self.end_id, *ids]).endswith(anchors[1] + target.text.replace(BREAK, ""))
                if is_exact or anchor is anchors[0]:
                    return [*ids, target.end_id]
        return [*(attempts or [self.control.encode(target.text)])[0], target.end_id]  # the tokenizer alters the text

    def between_turns(
        self, last_id: int, called: Sequence[str], following: Sequence[Message], tools: Tools
    ) -> list[int] | None:
        """What the template puts from the end of the model's turn to its next.

        None if it refuses, or if nothing would stop the model behind a call.
        The turn ended with `last_id`, and `called` these tools. A stand-in takes its place, so its own text is never
        rendered or tokenized again, and the cost does not grow with the history.
        """
        wholly, ids = bool(called), [f"call{number:05}" for number in range(len(called))]
        called, following = self.control.as_text([list(called), list(following)], wholly)
        functions = ({"name": name, "arguments": {"x": ARGUMENT}} for name in called)
        calls = [{"id": own, "type": "function", "function": f} for own, f in zip(ids, functions, strict=True)]
        reply, marker = (CALLING | {"tool_calls": calls}, ARGUMENT) if called else (REPLY, ANSWER)
        following[: len(ids)] = (m | {"tool_call_id": own} for m, own in zip(following, ids, strict=False))
        closed = self.template.attempt([USER, reply], tools).partition(marker)[2]
        text = self.template.attempt([USER, reply, *following], tools, generation_prompt=True).partition(marker)[2]
        stop = self._stop_pattern.search(closed)
        start = stop.start() if stop else len(closed.rstrip())
        if not text[start:] or text[:start] != closed[:start]:
            return None
        end, *rest = self.control.encode(text[start:], wholly=wholly)
        if called and not (stop or end in self.stop_ids):
            return None
        # The model's stop token takes the place of the template's, unless that one begins what follows.
        is_an_end = stop and end in self.control.spellings and (end == self.end_id or end != self.call_end)
        return rest if last_id == end or (last_id in self.stop_ids and is_an_end) else [end, *rest]

    def spell(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(list(ids), skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def as_words(self, text: str) -> str:
        """Text to add to a prompt, in which nothing marks an image's place."""
        return text

    def stock_ids(self, ids: Sequence[int]) -> Sequence[int]:
        """A prompt's ids for a person, or for the stock model."""
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        """A completion as rewards see it: every token but the one that ends it, cut behind the first stop string."""
        text = self.spell(ids[:-1] if ids and ids[-1] in self.stop_ids else ids)
        return text[: min((text.index(s) + len(s) for s in self.config.stop if s in text), default=None)]

    def open_tag(self, prompt_ids: Sequence[int]) -> str:
        """The tag of the think block that a prompt leaves open, if it does."""
        return thinking.open_tag(self._end_of(prompt_ids))

    def opening(self, prompt_ids: Sequence[int], open_tag: str) -> str:
        """The start of the assistant's turn that the template has put into the prompt: that tag, and any space."""
        if not (open_tag and self.templated):
            return ""
        return open_tag + self._end_of(prompt_ids).rpartition(open_tag)[2]

    def _end_of(self, prompt_ids: Sequence[int]) -> str:
        return self.spell(list(map(int, prompt_ids[-PROMPT_END:])))

    def _rendered(self, prompt: Prompt, example: Example) -> tuple[str, list[Message], Tools]:
        """The prompt's text, and the messages and tools as the template got them."""
        messages, tools = self.control.as_text([self.messages(prompt, example), self.tools(example)])
        return self.template.render(messages, tools, generation_prompt=True), messages, tools

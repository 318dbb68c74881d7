"""Prompts with images: the processor's text and ids, but that an image's tokens carry its number."""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from oneloop.data.chat.chat_format import BARE, ChatFormat
from oneloop.data.chat.targets import Target
from oneloop.data.image_rows import PLACE, SHOWING, SOURCE_KEYS, as_words, count_places, with_places
from oneloop.data.messages import is_image_part, to_messages
from oneloop.models.vision.processor import Images, Processor
from oneloop.records import Example, Message, ProcessorIds, Prompt, Tools
from oneloop.runtime.errors import UserError
from oneloop.settings.schema import TaskConfig

MARK = "\ufdd1"  # a noncharacter. In a rendered prompt, two of them hold a number behind an image's first token.


class ImageChat(ChatFormat):
    def __init__(
        self,
        tokenizer: Any,
        config: TaskConfig,
        declared_stop_ids: Iterable[int],
        tools: Callable[[Example], Tools] | None,
        images: Images,
        processor: Processor,
    ) -> None:
        """`processor` is this model's, and like that of `images`. Its template overrules the tokenizer's."""
        arguments = {"chat_template": processor.stock.chat_template} | config.chat_template_kwargs
        super().__init__(
            tokenizer, config.model_copy(update={"chat_template_kwargs": arguments}), declared_stop_ids, tools
        )
        self.images, self.processor, self.image_token_id = images, processor, processor.token_id
        self.control.add_to_structure([processor.token_id, tokenizer.convert_tokens_to_ids(processor.placeholder)])
        self._numbered = re.compile(f"(?<={re.escape(processor.token)}){MARK}([0-9]+){MARK}")

    def render(self, prompt: Prompt, example: Example = BARE) -> str:
        return self._expanded(super().render(prompt, example), example)

    def target(self, prompt: Prompt, example: Example, reply: Message) -> tuple[str, Target]:
        text, target = super().target(prompt, example, reply)
        return self._expanded(text, example), target

    def encode(self, prompt_text: str) -> list[int]:
        numbers = [int(number) for number in self._numbered.findall(prompt_text)]
        ids = np.array(super().encode(self._numbered.sub("", prompt_text)), np.int64)
        ids[ids == self.image_token_id] = np.repeat(
            [~number for number in numbers], [self.images.expansions[number].tokens for number in numbers]
        )
        return ids.tolist()

    def encode_again(self, text: str, before: str, ids: np.ndarray) -> tuple[int, list[int]]:
        return (0, self.encode(text)) if MARK in text else super().encode_again(text, before, ids)

    def spell(self, ids: Sequence[int]) -> str:
        return super().spell(self.stock_ids(ids))

    def stock_ids(self, ids: Sequence[int]) -> Sequence[int]:
        return ProcessorIds(ids, self.processor.token_id)

    def check_against_processor(self, prompt: Prompt, example: Example) -> None:
        """Each image is expanded on its own here, and the processor does a whole prompt."""
        text = super().render(prompt, example)
        ours = self.stock_ids(self.encode(self._expanded(text, example)))
        theirs = self.processor([file.open() for file in example.images or ()], text)["input_ids"][0].tolist()
        if ours != theirs:
            raise UserError(
                f"this prompt has {len(ours)} tokens here, and the model's processor gives {len(theirs)} others. "
                "Use the version of transformers that constraints.txt names."
            )

    def _rendered(self, prompt: Prompt, example: Example) -> tuple[str, list[Message], Tools]:
        messages = self._with_parts(self.messages(prompt, example), example)
        messages, tools = self.control.as_text([messages, self.tools(example)])
        text = self.template.render(messages, tools, generation_prompt=True)
        contents = [message["content"] for message in messages if isinstance(message.get("content"), list)]
        given = sum(part.get("type") == "image" for content in contents for part in content)
        if (written := text.count(self.processor.placeholder)) != given:
            raise UserError(f"the model's chat template writes {written} images, and this prompt has {given}.")
        return text, messages, tools

    def messages(self, prompt: Prompt, example: Example = BARE) -> list[Message]:
        """A task's own prompt may have parts, which become text and places."""
        messages = super().messages(prompt, example)
        contents = [message["content"] for message in messages if isinstance(message.get("content"), list)]
        parts = [part for content in contents for part in content if is_image_part(part)]
        if len(parts) > len(example.images or ()) or any(part.get(key) for part in parts for key in SOURCE_KEYS):
            raise UserError("the prompt has an image that its example lacks. Only an example's `images` can be shown.")
        return (
            to_messages(list(map(with_places, messages)) if parts else messages, "its prompt") if contents else messages
        )

    def as_words(self, text: str) -> str:
        return as_words(text)

    def _with_parts(self, messages: list[Message], example: Example) -> list[Message]:
        if not (left := len(example.images or ())):
            return messages
        if not self._has_places(messages, example):
            first = next((n for n, message in enumerate(messages) if message["role"] == "user"), None)
            if first is None:
                raise UserError("the prompt has no user's turn to put the images in.")
            messages[first] = _with_images(messages[first], [""] * left + [messages[first]["content"]])
            return messages
        for number, message in enumerate(messages):
            if message["role"] in SHOWING and len(texts := message["content"].split(PLACE, left)) > 1:
                messages[number], left = _with_images(message, texts), left - len(texts) + 1
        return messages

    def _has_places(self, messages: list[Message], example: Example) -> bool:
        """A task's `prompt` may add them, or leave out all. The turns before an earlier answer have only their own."""
        count = len(example.images or ())
        if not count_places(example.prompt or ""):  # what follows the model's first answer may only quote it
            return count_places(list(itertools.takewhile(lambda m: m["role"] != "assistant", messages))) == count
        found = count_places(messages)
        if found >= count or messages == self.messages(example.prompt, example)[: len(messages)]:
            return True
        if found:
            raise UserError(f"the task's prompt has {PLACE} {found} times, which is not once for each image.")
        return False

    def _expanded(self, text: str, example: Example) -> str:
        first, *others = text.split(self.processor.placeholder)
        return first + "".join(own + behind for behind, own in zip(others, self._expansions(example), strict=False))

    def _expansions(self, example: Example) -> Iterator[str]:
        for file in example.images or ():
            if (number := self.images.numbers.get(getattr(file, "digest", b""))) is None:
                raise UserError("it has an image that start-up did not see. A task's `examples` must give them all.")
            token = self.processor.token
            yield self.images.expansions[number].text.replace(token, f"{token}{MARK}{number}{MARK}", 1)


def _with_images(message: Message, texts: Sequence[str]) -> Message:
    """An image between each two texts."""
    parts: list[dict[str, str]] = []
    for text in texts:
        parts += [{"type": "image"}, *[{"type": "text", "text": text}] * bool(text)]
    return message | {"content": parts[1:]}

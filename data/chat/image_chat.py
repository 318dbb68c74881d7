"""Renders and tokenizes prompts with images.

The text and the ids are those that the model's processor would give, with one difference. Each image has a number
within the run, and its tokens get the negative id `~number` in place of the image token's id.
"""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from oneloop.data.chat.chat_format import EMPTY_EXAMPLE, ChatFormat, RenderedPrompt
from oneloop.data.chat.targets import Target
from oneloop.data.image_rows import (
    PLACEHOLDER,
    ROLES_WITH_IMAGES,
    SOURCE_KEYS,
    count_placeholders,
    escape_placeholders,
    with_placeholders,
)
from oneloop.data.messages import is_image_part, to_messages
from oneloop.models.vision.processor import Images, Processor
from oneloop.records import Example, Message, ProcessorIds, Prompt, Tools
from oneloop.runtime.errors import UserError
from oneloop.settings.schema import TaskConfig

# In a rendered prompt, each image's first token is followed by the image's number between two of these noncharacters.
NUMBER_MARK = "\ufdd1"


class ImageChat(ChatFormat):
    """The chat format of a vision-language model, whose prompts may show their example's images."""

    def __init__(
        self,
        tokenizer: Any,
        config: TaskConfig,
        declared_stop_ids: Iterable[int],
        tools: Callable[[Example], Tools] | None,
        images: Images,
        processor: Processor,
    ) -> None:
        """Set up a vision-language model's chat format, with the processor's chat template in place of the tokenizer's.

        The image tokens become control tokens, so their spellings in the data stay text. `images` are all images of the
        training run, which were measured with `processor` or with one that gives the same tokens and pixels.
        """
        arguments = {"chat_template": processor.stock.chat_template} | config.chat_template_kwargs
        config = config.model_copy(update={"chat_template_kwargs": arguments})
        super().__init__(tokenizer, config, declared_stop_ids, tools)
        self.images = images
        self.processor = processor
        self.image_token_id = processor.token_id
        self.control.add_control_ids([processor.token_id, tokenizer.convert_tokens_to_ids(processor.placeholder)])
        self._number_pattern = re.compile(f"(?<={re.escape(processor.token)}){NUMBER_MARK}([0-9]+){NUMBER_MARK}")

    def render(self, prompt: Prompt, example: Example = EMPTY_EXAMPLE) -> str:
        """Apply the chat template, and expand each image placeholder into that image's tokens.

        The image's index among all images of the training run follows its first token, for `encode` to read.
        """
        return self._expand_images(super().render(prompt, example), example)

    def target(self, prompt: Prompt, example: Example, reply: Message) -> tuple[str, Target]:
        """Render a prompt and the assistant's `reply` for SFT. Return the prompt's text and the target that follows.

        In the prompt's text, each image placeholder is expanded into that image's tokens.
        """
        text, target = super().target(prompt, example, reply)
        return self._expand_images(text, example), target

    def encode(self, prompt_text: str) -> list[int]:
        """Tokenize a rendered prompt, with a negative id in place of each image token.

        That id is `~index`, where `render` has written the image's index among all images into the text.
        """
        image_numbers = [int(number) for number in self._number_pattern.findall(prompt_text)]
        ids = np.array(super().encode(self._number_pattern.sub("", prompt_text)), np.int64)
        negative_ids = [~number for number in image_numbers]
        token_counts = [self.images.expansions[number].tokens for number in image_numbers]
        ids[ids == self.image_token_id] = np.repeat(negative_ids, token_counts)
        return ids.tolist()

    def encode_incrementally(self, text: str, earlier_text: str, earlier_ids: np.ndarray) -> tuple[int, list[int]]:
        """Tokenize a rendered prompt, reusing the leading ids of an earlier text unless the prompt has images.

        Returns `(reused_count, new_ids)`, where `earlier_ids[:reused_count]` followed by `new_ids` is `encode(text)`.
        """
        if NUMBER_MARK in text:
            return 0, self.encode(text)
        return super().encode_incrementally(text, earlier_text, earlier_ids)

    def decode_verbatim(self, ids: Sequence[int]) -> str:
        """Decode token ids, keeping special tokens. A negative id marks an image, and is decoded as the image token."""
        return super().decode_verbatim(self.stock_ids(ids))

    def stock_ids(self, ids: Sequence[int]) -> Sequence[int]:
        """Return a prompt's ids with the image token's id in place of each negative id, which marks an image."""
        return ProcessorIds(ids, self.processor.token_id)

    def escape_image_placeholders(self, text: str) -> str:
        """Escape each `<image>` in the text, so that it reaches the model as text and does not stand for an image."""
        return escape_placeholders(text)

    def messages(self, prompt: Prompt, example: Example = EMPTY_EXAMPLE) -> list[Message]:
        """Return the prompt as a new list of messages whose contents are text, with `<image>` for each image part.

        A system message goes in front if one applies. Raises `UserError` if an image part names an image of its own, or
        if there are more image parts than `example.images`.
        """
        messages = super().messages(prompt, example)
        if not any(isinstance(message.get("content"), list) for message in messages):
            return messages
        image_parts = [part for part in _content_parts(messages) if is_image_part(part)]
        names_its_own_image = any(part.get(key) for part in image_parts for key in SOURCE_KEYS)
        if names_its_own_image or len(image_parts) > len(example.images or ()):
            raise UserError("the prompt has an image that its example lacks. Only an example's `images` can be shown.")
        if image_parts:
            messages = [with_placeholders(message) for message in messages]
        return to_messages(messages, "its prompt")

    def check_against_processor(self, prompt: Prompt, example: Example) -> None:
        """Raise `UserError` unless we give this prompt the same token ids as the model's processor does.

        The two could differ, since we expand each image on its own, and the processor expands a whole prompt.
        """
        text = super().render(prompt, example)
        our_ids = self.stock_ids(self.encode(self._expand_images(text, example)))
        opened_images = [file.open() for file in example.images or ()]
        processor_ids = self.processor(opened_images, text)["input_ids"][0].tolist()
        if our_ids != processor_ids:
            raise UserError(
                f"this prompt has {len(our_ids)} tokens here, and the model's processor gives {len(processor_ids)} "
                "others. Use the version of transformers that constraints.txt names."
            )

    def _render_prompt(self, prompt: Prompt, example: Example) -> RenderedPrompt:
        """Add the example's image parts to the prompt, escape control tokens, and apply the chat template.

        Returns the text, with one unexpanded placeholder for each image, and the messages and tools that went in.
        Raises `UserError` if the template writes another number of images.
        """
        messages = self.control.escape(self._add_image_parts(self.messages(prompt, example), example))
        tools = self.control.escape(self.tools(example))
        text = self.template.render(messages, tools, generation_prompt=True)
        image_count = sum(part.get("type") == "image" for part in _content_parts(messages))
        written_count = text.count(self.processor.placeholder)
        if written_count != image_count:
            raise UserError(
                f"the model's chat template writes {written_count} images, and this prompt has {image_count}."
            )
        return RenderedPrompt(text, messages, tools)

    def _add_image_parts(self, messages: list[Message], example: Example) -> list[Message]:
        """Insert an `{"type": "image"}` content part for each of the example's images. Edits and returns `messages`.

        The parts replace the `<image>` placeholders, or else all go at the start of the first user message. Raises
        `UserError` if there is no such message, or if the task's prompt has dropped only some placeholders.
        """
        unplaced_count = len(example.images or ())
        if not unplaced_count:
            return messages
        if not self._uses_placeholders(messages, example):
            for index, message in enumerate(messages):
                if message["role"] == "user":
                    messages[index] = _with_images_between(message, [""] * unplaced_count + [message["content"]])
                    return messages
            raise UserError("the prompt has no user's turn to put the images in.")
        for index, message in enumerate(messages):
            if message["role"] in ROLES_WITH_IMAGES:
                texts = message["content"].split(PLACEHOLDER, unplaced_count)
                if len(texts) > 1:
                    messages[index] = _with_images_between(message, texts)
                    unplaced_count -= len(texts) - 1
        return messages

    def _uses_placeholders(self, messages: list[Message], example: Example) -> bool:
        """Whether the `<image>` placeholders in these messages say where the example's images go.

        If the example's own prompt has no placeholders, there must be exactly one per image before the first assistant
        turn. Otherwise there must be at least one per image, or the messages must be the start of that prompt. Raises
        `UserError` if the task has dropped only some of the example's placeholders.
        """
        image_count = len(example.images or ())
        if not count_placeholders(example.prompt or ""):
            # From the model's first answer on, an `<image>` can only be a quotation.
            before_first_answer = list(itertools.takewhile(lambda message: message["role"] != "assistant", messages))
            return count_placeholders(before_first_answer) == image_count
        placeholder_count = count_placeholders(messages)
        if placeholder_count >= image_count:
            return True
        # The turns before an earlier answer of the example have only the placeholders of their own images.
        if messages == self.messages(example.prompt, example)[: len(messages)]:
            return True
        if placeholder_count:
            raise UserError(
                f"the task's prompt has {PLACEHOLDER} {placeholder_count} times, which is not once for each image."
            )
        return False

    def _expand_images(self, text: str, example: Example) -> str:
        """Return the rendered prompt with each image placeholder replaced by the tokens of the example's next image.

        The image's index among all images is written after its first token, for `encode` to read.
        """
        expanded, *texts_after_images = text.split(self.processor.placeholder)
        for text_after, image_text in zip(texts_after_images, self._image_texts(example), strict=False):
            expanded += image_text + text_after
        return expanded

    def _image_texts(self, example: Example) -> Iterator[str]:
        """Yield, for each of the example's images, the string of image tokens that stands for it in a prompt.

        The image's index among all images follows its first image token. Raises `UserError` for an image that was not
        registered at start-up.
        """
        for file in example.images or ():
            number = self.images.numbers.get(getattr(file, "digest", b""))
            if number is None:
                raise UserError("it has an image that start-up did not see. A task's `examples` must give them all.")
            token = self.processor.token
            yield self.images.expansions[number].text.replace(token, f"{token}{NUMBER_MARK}{number}{NUMBER_MARK}", 1)


def _content_parts(messages: Sequence[Message]) -> list[Any]:
    """Return the parts of all messages whose content is a list."""
    return [part for message in messages if isinstance(message.get("content"), list) for part in message["content"]]


def _with_images_between(message: Message, texts: Sequence[str]) -> Message:
    """Return a copy of the message whose content is these texts, with an image part between each two."""
    parts = []
    for index, text in enumerate(texts):
        if index > 0:
            parts.append({"type": "image"})
        if text:
            parts.append({"type": "text", "text": text})
    return message | {"content": parts}

"""The images of a row, from its `image` or `images` column or from parts of its messages.

They become `Example.images`. A prompt stays text, with `<image>` where each goes, or with none if all go first.
"""

import base64
import functools
import io
import math
import os
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from PIL import Image

from oneloop.data.chat.control_tokens import BREAK
from oneloop.data.examples import PROMPT_COLUMNS, Cells, ExampleFile
from oneloop.data.files.sources import folder_of, read_rows
from oneloop.data.files.table_rows import column_name
from oneloop.data.messages import ROLES, from_text, is_image_part, spells_messages
from oneloop.records import Example, Message, Prompt, as_messages
from oneloop.runtime import ranks
from oneloop.runtime.errors import Note, UserError, located
from oneloop.runtime.image_files import ImageFile, Spill, as_it_looks

PLACE = "<image>"
COLUMNS = ("image", "images")
SHOWING = ("user", "tool")  # the roles whose turns may hold images
SOURCE_KEYS = ("bytes", "image", "image_url", "path", "url", "base64")  # of a part, or of a data set's cell
PLAIN = ("type", "index", "text")  # a part's other keys that ask for nothing
NO_IMAGES = "If the column holds no images, give it another name, as in task.columns: {other: image}."
_DATA_URL = re.compile(r"\s*data:[\w/+.-]*;base64,")
_URL = re.compile(r"[a-zA-Z][\w+.-]+://")


class ImageSources:
    """Turns the ways in which data gives an image into `ImageFile`s. Paths are relative to `folder`."""

    def __init__(self, folder: Path, label: str) -> None:
        self.folder, self.spill, self._by_path = folder, Spill(label), dict[str, ImageFile]()

    def set_aside(self, value: Any, origin: str, reads_urls: bool = True) -> Any:
        """A copy, in which each image that the value itself holds is on disk."""
        if isinstance(value, dict):
            if isinstance(value.get("bytes"), bytes):
                return self.set_aside(value["bytes"], origin)
            reads_urls = reads_urls or is_image_part(value)
            return type(value)({key: self.set_aside(item, origin, reads_urls) for key, item in value.items()})
        if isinstance(value, list | tuple):
            return [self.set_aside(item, origin, reads_urls) for item in value]
        if reads_urls and isinstance(value, str) and (found := _DATA_URL.match(value)):
            try:
                value = base64.b64decode(value[found.end() :])
            except ValueError:
                raise UserError("an image's base64 text is damaged or cut short.") from None
        if isinstance(value, Image.Image):
            as_it_looks(value).save(buffer := io.BytesIO(), "PNG", compress_level=1)
            value = buffer.getvalue()
        return ImageFile(origin, self.spill, self.spill.add(value)) if isinstance(value, bytes) else value

    def files(self, value: Any, origin: str) -> list[ImageFile]:
        """Of a cell or a part. An empty one has none."""
        match value := self.set_aside(from_text(value), origin):
            case ImageFile():
                return [value]
            case list():
                return [file for item in value for file in self.files(item, origin)]
            case dict() if value.keys() & {*SOURCE_KEYS, "type"}:
                key = next((key for key in SOURCE_KEYS if value.get(key)), "")
                return self.files(f"data:;base64,{value[key]}" if key == "base64" else value.get(key), origin)
            case str() | Path():
                return [self._named(str(value).strip())] if str(value).strip() else []
        if value is None or (isinstance(value, float) and math.isnan(value)):
            return []
        raise UserError(f"an image is a path or bytes, not {value!r:.80}. {NO_IMAGES}")

    def placed(self, prompt: Any, given: list[ImageFile], origin: str) -> tuple[Any, list[ImageFile]]:
        """The prompt with `<image>` for its image parts, and the images in order. A bare part takes one of `given`."""
        turns = prompt if isinstance(prompt, list) else []
        contents = (turn[key] for turn in turns if (key := _content_key(turn)) and isinstance(turn[key], list))
        if not (parts := [part for content in contents for part in content if is_image_part(part)]):
            return prompt, given
        for key in {key for part in parts for key, value in part.items() if value is not None} - {*SOURCE_KEYS, *PLAIN}:
            ranks.print0_once(
                Note(f"an image part's `{key}` has no effect. task.processor_kwargs sizes images.", origin)
            )
        own = [self.files(part, origin) for part in parts]
        if (bare := own.count([])) != len(given):
            raise UserError(
                f"the messages have {bare} image parts that name no image, and the row has {len(given)} beside them."
            )
        left = iter(given)
        return list(map(with_places, turns)), [files[0] if files else next(left) for files in own]

    def _named(self, text: str) -> ImageFile:
        if text.startswith("file://"):
            text = unquote(text.removeprefix("file://"))
        elif _URL.match(text):
            raise UserError(f"the image {text:.200} is a URL, and nothing is fetched. Download it, and give its path.")
        path = str(self.folder / text)
        if "\\" in text and not os.path.exists(path):  # noqa: PTH110, since Path.exists raises for a long name
            path = str(self.folder / text.replace("\\", "/"))  # as Windows writes it
        return self._by_path.setdefault(path, ImageFile(path))


class ImageExampleFile(ExampleFile):
    """For a model that has a vision tower."""

    def _rows(self, headers: list[str]) -> Iterator[tuple[str, dict[str, Any]]]:
        self.sources = ImageSources(folder_of(self.source), repr((self.source, self.columns)))
        of_images, plain = self._files_names(COLUMNS), functools.cache(column_name)
        holding = of_images | self._files_names(PROMPT_COLUMNS)

        def set_aside(origin: str, row: dict[str, Any]) -> dict[str, Any]:
            with located(origin):
                own = (key for key in row if plain(key) in holding)
                return row | {key: self.sources.set_aside(row[key], origin, plain(key) in of_images) for key in own}

        try:
            yield from read_rows(self.source, [*headers, *COLUMNS], images=(holding, set_aside))
        finally:
            self.sources.spill.unlink()

    def _files_names(self, ours: Collection[str]) -> set[str]:
        theirs = [name for our, name in self.columns.items() if our in ours]
        kept = {*ours} - set(map(column_name, self.columns.values()))
        return kept | {column_name(part) for name in theirs for part in (name, name.partition(".")[0])}

    def _parse(
        self, value: Any, is_chat: bool, may_cut: bool, row: Cells, origin: str
    ) -> tuple[Example, Message | None]:
        with located(origin):
            one, several = (self.sources.files(row.take(name), origin) for name in COLUMNS)
            if one and several:
                raise UserError("the row has both `image` and `images`. task.columns gives one another name.")
            whole = from_text(value) if is_chat or spells_messages(value) else value
            whole, images = self.sources.placed(whole, one or several, origin)
        if not images:
            if row.keys.keys() & COLUMNS and PLACE in str(whole):
                ranks.print0_once(Note(f"a prompt has {PLACE} and its row has no image, so it stays text.", origin))
            return super()._parse(value, is_chat, may_cut, row, origin)
        is_bare = not is_chat and (whole is None or (isinstance(whole, str) and not whole.strip()))
        example, last_turn = super()._parse(PLACE * len(images) if is_bare else whole, is_chat, may_cut, row, origin)
        with located(origin):
            places = check_places(whole, len(images))
        example.images = images[: count_places(example.prompt)] or None if places else images  # turns may be cut off
        return example, last_turn


def count_places(prompt: Prompt) -> int:
    return sum(_text(message).count(PLACE) for message in as_messages(prompt) if message["role"] in SHOWING)


def check_places(prompt: Any, images: int) -> int:
    """How many a prompt has, in any form in which it may be given."""
    places = 0
    for turn in prompt if isinstance(prompt, list) else [{"role": "user", "content": prompt}]:
        places += (own := _text(turn).count(PLACE))
        if own and ROLES.get(str(turn.get("role") or turn.get("from")).strip().lower()) not in SHOWING:
            raise UserError(f"only a user's or a tool's turn can hold an image, and another has one, or {PLACE}.")
    if places not in (0, images):
        raise UserError(f"the prompt has {PLACE} {places} times, for {images} image{'s' * (images > 1)}.")
    return places


def opened(value: Any) -> Any:
    """A cell for a user's code: an image that it held as bytes becomes Pillow's."""
    if isinstance(value, ImageFile):
        return value.open()
    is_held = isinstance(value, list) and any(isinstance(item, ImageFile) for item in value)
    return list(map(opened, value)) if is_held else value


def with_places(turn: Any) -> Any:
    return turn | {key: _with_places(turn[key])} if (key := _content_key(turn)) else turn


def as_words(text: str) -> str:
    """In which `<image>` is no place."""
    return text.replace(PLACE, f"<{BREAK}{PLACE[1:]}")


def _content_key(turn: Any) -> str:
    keys = ("content", "value") if isinstance(turn, dict) else ()
    return next((key for key in keys if turn.get(key) is not None), "")


def _parts(content: Any) -> list[Any]:
    return content if isinstance(content, list) else [content]


def _text(turn: Mapping[str, Any]) -> str:
    parts = _parts(turn.get(_content_key(turn)))
    return "".join(
        text for part in parts if isinstance(text := part.get("text") if isinstance(part, dict) else part, str)
    )


def _with_places(content: Any) -> Any:
    """Beside image parts, `<image>` in the text is text."""
    if isinstance(content, list):
        return [{"type": "text", "text": PLACE} if is_image_part(part) else _with_places(part) for part in content]
    if isinstance(content, dict) and "text" in content:
        return content | {"text": _with_places(content["text"])}
    return as_words(content) if isinstance(content, str) else content

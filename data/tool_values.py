"""Converts the value that a tool returns to the text that the model reads."""

import math
import re
from typing import Any

from PIL import Image

from oneloop.runtime.errors import UserError

MEDIA = re.compile(r"(input_|output_)?(image|audio|video|file)(_url)?")  # matches the `type` of a content part
DEFAULT_REPR = re.compile(r"<([\w.]+)[^\n]{0,200}? at 0x[\da-fA-F]+>")  # what `str` gives for an object without text
MAX_ARRAY_ELEMENTS = 1000  # NumPy and torch print a larger array with its middle left out.
MAX_DEPTH = 32


def tool_result_text(value: Any, tool: str) -> str:
    """Convert the result of the tool named `tool` to text. Raises `UserError` if it has no text, as for an image."""
    value = text_of_parts(value)
    description = describe_non_text(value)
    if description:
        raise UserError(
            f"task.tools: the tool {tool} returned {description}, and a tool's result must be text. Images, sound "
            "and files cannot be shown to the model. Return a string that says what the model should know."
        )
    return str(value)


def text_of_parts(value: Any) -> Any:
    """Join a non-empty list of `{"type": "text", "text": ...}` parts into one string. Return any other value as is."""
    if not isinstance(value, list) or not value:
        return value
    if all(isinstance(part, dict) and part.get("type") == "text" and "text" in part for part in value):
        return "".join(str(part["text"]) for part in value)
    return value


def describe_non_text(value: Any, depth: int = 0) -> str | None:
    """Return a phrase such as "an image" for the first thing in a nested value that cannot be shown as text, or None.

    That is an image, bytes, a base64 `data:` URL, a media content part, an array that is large or has over two
    dimensions, or an object that prints as its memory address. `depth` counts the levels of recursion.
    """
    if isinstance(value, str):
        return "an image or a file as a data: URL" if re.match(r"data:[\w/+.-]+;base64,", value) else None
    if isinstance(value, int | float | None) or depth > MAX_DEPTH:
        return None
    if isinstance(value, Image.Image):
        return "an image"
    if isinstance(value, bytes | bytearray | memoryview):
        return "bytes"

    fields = value if isinstance(value, dict) else getattr(value, "__dict__", {})  # MCP's parts are objects.
    part_type = fields.get("type")
    if isinstance(part_type, str) and MEDIA.fullmatch(part_type) and _holds_media(fields, part_type):
        return f"a part of the type `{part_type}`"

    if isinstance(value, dict | list | tuple | set | frozenset):
        items = value.values() if isinstance(value, dict) else value
        for item in items:
            description = describe_non_text(item, depth + 1)
            if description:
                return description
        return None

    is_array = hasattr(value, "__array_priority__") and hasattr(value, "flatten") and hasattr(value, "shape")
    if is_array and (len(value.shape) > 2 or math.prod(value.shape) > MAX_ARRAY_ELEMENTS):
        return f"an array of the shape {tuple(value.shape)}"

    default_repr = DEFAULT_REPR.search(repr(value) if depth else str(value))  # A container prints its items' `repr`.
    if default_repr:
        class_name = default_repr[1].rpartition(".")[2]
        return f"an object of the class {class_name}"
    return None


def _holds_media(part: dict[str, Any], part_type: str) -> bool:
    """Whether a content part of type image, audio, video or file holds the media, in a form that TRL or an API uses.

    The forms are TRL's, OpenAI's, MCP's and Anthropic's. A search result whose `type` is `video` does not count.
    """
    return part_type in part or isinstance(part.get("data"), str | bytes) or isinstance(part.get("source"), dict)

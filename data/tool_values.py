"""From what a tool returns to the text that the model reads."""

import math
import re
from typing import Any

from PIL import Image

from oneloop.runtime.errors import UserError

MEDIA = re.compile(r"(input_|output_)?(image|audio|video|file)(_url)?")  # as the `type` of a part
# What `str` makes of an object that has no text.
AN_ADDRESS = re.compile(r"<([\w.]+)[^\n]{0,200}? at 0x[\da-fA-F]+>")
LARGEST_ARRAY = 1000  # NumPy and torch print a larger one with its middle left out.
MAX_DEPTH = 32


def as_text(value: Any, tool: str) -> str:
    """Text, numbers and plain data go through `str`. Refuses a value of which that would give no usable text."""
    value = text_of_parts(value)
    if what := not_text(value):
        raise UserError(
            f"task.tools: the tool {tool} returned {what}, and a tool's result must be text. Images, sound and files "
            "cannot be shown to the model. Return a string that says what the model should know."
        )
    return str(value)


def text_of_parts(value: Any) -> Any:
    """A list of text parts, as TRL takes it, is their text. Any other value stays as it is."""
    parts = value if isinstance(value, list) else []
    if parts and all(isinstance(part, dict) and part.get("type") == "text" and "text" in part for part in parts):
        return "".join(str(part["text"]) for part in parts)
    return value


def not_text(value: Any, depth: int = 0) -> str | None:
    """Names the first thing within the value that has no form as text."""
    if isinstance(value, str):
        return "an image or a file as a data: URL" if re.match(r"data:[\w/+.-]+;base64,", value) else None
    if isinstance(value, int | float | None) or depth > MAX_DEPTH:
        return None
    if isinstance(value, Image.Image):
        return "an image"
    if isinstance(value, bytes | bytearray | memoryview):
        return "bytes"
    fields = value if isinstance(value, dict) else getattr(value, "__dict__", {})  # MCP's parts are objects.
    kind = fields.get("type")
    if isinstance(kind, str) and MEDIA.fullmatch(kind) and _holds_media(fields, kind):
        return f"a part of the type `{kind}`"
    if isinstance(value, dict | list | tuple | set | frozenset):
        items = value.values() if isinstance(value, dict) else value
        return next(filter(None, (not_text(item, depth + 1) for item in items)), None)
    if hasattr(value, "__array_priority__") and hasattr(value, "flatten") and hasattr(value, "shape"):
        if len(value.shape) > 2 or math.prod(value.shape) > LARGEST_ARRAY:
            return f"an array of the shape {tuple(value.shape)}"
    address = AN_ADDRESS.search(repr(value) if depth else str(value))
    return f"an object of the class {address[1].rpartition('.')[2]}" if address else None


def _holds_media(part: dict[str, Any], kind: str) -> bool:
    """As TRL's, OpenAI's, MCP's or Anthropic's parts do. A search result of the type `video` does not."""
    return kind in part or isinstance(part.get("data"), str | bytes) or isinstance(part.get("source"), dict)

"""Show a sample that has images to a person, on the console or in TensorBoard."""

import re
import textwrap
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from oneloop.runtime.image_files import ImageFile

THUMBNAIL_PIXELS = 256  # a thumbnail's width and height
MAX_THUMBNAILS = 4
TEXT_WIDTH_PIXELS = 320
TEXT_COLUMNS = 44
TEXT_LINES = 14
_REPEATED_IMAGE_TOKEN = re.compile(r"(<[^<>\s]*image[^<>\s]*>)\1{2,}")


def collapse_image_tokens(text: str) -> str:
    """Shorten each run of repeated image tokens in the text to the token and a count, such as `<image>×64`."""

    def token_and_count(match: re.Match[str]) -> str:
        token = match[1]
        return f"{token}×{len(match[0]) // len(token)}"

    return _REPEATED_IMAGE_TOKEN.sub(token_and_count, text)


def draw_images_with_text(files: Sequence[ImageFile], text: str) -> np.ndarray:
    """Draw thumbnails of the first four images beside the start of the text, and return a [height, width, 3] array.

    Both go into one picture because a text entry in TensorBoard cannot hold an image.
    """
    files = files[:MAX_THUMBNAILS]
    thumbnails_width = len(files) * THUMBNAIL_PIXELS
    picture = Image.new("RGB", (thumbnails_width + TEXT_WIDTH_PIXELS, THUMBNAIL_PIXELS), "white")
    for index, file in enumerate(files):
        thumbnail = ImageOps.pad(file.open(), (THUMBNAIL_PIXELS, THUMBNAIL_PIXELS), color="lightgrey")
        picture.paste(thumbnail, (index * THUMBNAIL_PIXELS, 0))

    text = text[: 2 * TEXT_COLUMNS * TEXT_LINES]
    ascii_text = text.encode("ascii", "replace").decode()  # Pillow's built-in font has no other characters.
    lines = []
    for paragraph in ascii_text.splitlines():
        lines += textwrap.wrap(paragraph, TEXT_COLUMNS) or [""]
    ImageDraw.Draw(picture).text((thumbnails_width + 8, 4), "\n".join(lines[:TEXT_LINES]), "black", font_size=13)
    return np.asarray(picture)

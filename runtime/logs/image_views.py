"""A sample that has images, for a person to look at."""

import re
import textwrap
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from oneloop.runtime.image_files import ImageFile

SIDE, MOST_IMAGES = 256, 4
TEXT_WIDTH, COLUMNS, LINES = 320, 44, 14
_RUN = re.compile(r"(<[^<>\s]*image[^<>\s]*>)\1{2,}")


def with_runs_counted(text: str) -> str:
    """`<image>×64` for an image's tokens."""
    return _RUN.sub(lambda run: f"{run[1]}×{len(run[0]) // len(run[1])}", text)


def beside(files: Sequence[ImageFile], text: str) -> np.ndarray:
    """[height, width, 3]: the first images, and the start of the text. TensorBoard's text cannot hold an image."""
    files = files[:MOST_IMAGES]
    sheet = Image.new("RGB", (len(files) * SIDE + TEXT_WIDTH, SIDE), "white")
    for number, file in enumerate(files):
        sheet.paste(ImageOps.pad(file.open(), (SIDE, SIDE), color="lightgrey"), (number * SIDE, 0))
    start = text[: 2 * COLUMNS * LINES].encode("ascii", "replace").decode()  # all that Pillow's own font has
    lines = [part for line in start.splitlines() for part in textwrap.wrap(line, COLUMNS) or [""]]
    ImageDraw.Draw(sheet).text((len(files) * SIDE + 8, 4), "\n".join(lines[:LINES]), "black", font_size=13)
    return np.asarray(sheet)

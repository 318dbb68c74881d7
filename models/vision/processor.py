"""A vision-language model's own processor, and a phase's images by number.

In a prompt's ids, each token that image number N fills is ~N, which is negative. Whatever shares or caches by ids
therefore tells two images apart, and knows nothing of them. Only numbers travel between ranks.
"""

import tempfile
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import transformers
from PIL import Image
from torch import Tensor

from oneloop.models.hf.model_spec import ModelSpec
from oneloop.runtime.errors import UserError, brief, nearest
from oneloop.runtime.image_files import ImageFile

# Those whose gradient a test holds to the stock model's.
MODEL_TYPES = ("idefics3", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe", "gemma3")
OF_TEXT = ("input_ids", "attention_mask")
TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
AT_CONSTRUCTION = ("min_pixels", "max_pixels")  # Qwen's processor takes these only there
OURS = ("return_tensors", "data_format", "input_data_format", "device", "return_row_col_info")
THREADS, SOME_SIZE = 8, (640, 480)
KEY = "task.processor_kwargs"


class Expansion(NamedTuple):
    """What the processor makes of an image. It depends on the image's size alone."""

    text: str  # in place of the template's one token
    tokens: int  # of it, those that the tower's features fill
    pixels: int  # that the tower reads
    grid: tuple[int, ...]  # of Qwen's patches


class Processor:
    def __init__(self, spec: ModelSpec, options: dict[str, Any]) -> None:
        self.token_id: int = spec.architecture.image_token_id
        self.options, self.stock = options, _load(spec, options)
        known = {*self.stock.image_processor.valid_kwargs.__annotations__} - {*OURS, "image_seq_length"}
        for wrong in options.keys() - known:
            raise UserError(f"{KEY}: the image processor of {spec.name} takes no '{wrong}'. {nearest(wrong, known)}")
        self.placeholder: str = self.stock.image_token
        self.token: str = self.stock.tokenizer.convert_ids_to_tokens(self.token_id)

    def __call__(self, images: Sequence[Image.Image], text: str | None = None) -> dict[str, Tensor]:
        """Some processors have defaults for a call that overrule those that they were built with."""
        options = {key: value for key, value in self.options.items() if key not in AT_CONSTRUCTION}
        text = self.placeholder * len(images) if text is None else text
        return dict(
            self.stock(images=[list(images)], text=[text], add_special_tokens=False, return_tensors="pt", **options)
        )

    def expansion(self, size: tuple[int, int]) -> Expansion:
        try:
            made = self([Image.new("RGB", size)])
        except Exception as error:
            blamed = f", with {KEY}={self.options}" if self.options else ""
            raise UserError(f"the processor refuses {size[0]} by {size[1]} pixels{blamed} ({brief(error)}).") from None
        ids, grid = (
            made["input_ids"][0].tolist(),
            made["image_grid_thw"][0].tolist() if "image_grid_thw" in made else (),
        )
        text = self.stock.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        frames = getattr(self.stock.image_processor, "temporal_patch_size", 1)
        return Expansion(text, ids.count(self.token_id), made["pixel_values"].numel() // (3 * frames), tuple(grid))

    def is_like(self, other: "Processor") -> bool:
        def described(own: Processor) -> tuple:
            settings = own.stock.image_processor.to_dict() | {"processor_class": None}
            return settings, own.expansion(SOME_SIZE)

        return described(self) == described(other)


@dataclass(eq=False)
class Images:
    """The same on every rank. Files with the same content are one image."""

    processor: Processor
    files: list[ImageFile] = field(default_factory=list)
    expansions: list[Expansion] = field(default_factory=list)
    numbers: dict[bytes, int] = field(default_factory=dict)  # by digest
    most_in_a_prompt: int = 0

    def add(self, file: ImageFile, expansion: Expansion) -> None:
        if self.numbers.setdefault(file.digest, len(self.files)) == len(self.files):
            self.files.append(file)
            self.expansions.append(expansion)

    def places(self, ids: Sequence[int] | np.ndarray) -> list[tuple[int, np.ndarray]]:
        """Each time that an image is shown: its number, and where its tokens are. Nothing ever cuts one in two."""
        ids, found = np.asarray(ids), []
        left = np.flatnonzero(ids < 0)
        while len(left):
            number = ~int(ids[left[0]])
            own, left = np.split(left, [self.expansions[number].tokens])
            if len(own) < self.expansions[number].tokens or (ids[own] != ~number).any():
                raise UserError(f"A prompt's ids hold only a part of the image {self.files[number]}.")
            found.append((number, own))
        return found

    def pixels(self, numbers: Sequence[int]) -> Iterator[dict[str, Tensor]]:
        """What the tower takes of each. Threads read a few files ahead of it."""

        def read(number: int) -> dict[str, Tensor]:
            made = self.processor([self.files[number].open()])
            return {name: value for name, value in made.items() if name not in (*OF_TEXT, *TOKEN_TYPES)}

        with ThreadPoolExecutor(THREADS) as pool:
            ahead = deque[Future]()
            for number in numbers:
                ahead.append(pool.submit(read, number))
                if len(ahead) > THREADS:
                    yield ahead.popleft().result()
            while ahead:
                yield ahead.popleft().result()

    def stock_inputs(self, ids: np.ndarray) -> dict[str, Tensor]:
        """What the processor gives the stock model for one row. A sampled image token is no image, and becomes 0."""
        made = self.processor([self.files[number].open() for number, _ in self.places(ids)])
        own = made["input_ids"].new_tensor(
            np.where(ids < 0, self.processor.token_id, ids * (ids != self.processor.token_id))
        )
        types = {name: own.new_tensor(ids < 0)[None] for name in TOKEN_TYPES if name in made}
        return {name: value for name, value in made.items() if name not in OF_TEXT} | types | {"input_ids": own[None]}


def _load(spec: ModelSpec, options: dict[str, Any]) -> Any:
    """Without its part for videos, which needs torchvision."""
    whole = transformers.PROCESSOR_MAPPING[type(spec.architecture)]
    names = [name for name in whole.get_attributes() if name != "video_processor"]
    stills = type(whole.__name__, (whole,), {"get_attributes": classmethod(lambda _: names)})
    with tempfile.TemporaryDirectory(prefix="oneloop-") as folder:  # an adapter has these files in two places
        spec.tokenizer.save_pretrained(folder)
        spec.architecture.save_pretrained(folder)
        for name, content in spec.processor_files.items():
            Path(folder, name).write_bytes(content)
        try:
            stock = stills.from_pretrained(folder, trust_remote_code=False)  # type: ignore[attr-defined]
            stock.image_processor = type(stock.image_processor).from_pretrained(folder, **options)
        except Exception as error:
            blamed = f", with {KEY}={options}" if options else ""
            raise UserError(f"Cannot build the processor of {spec.name}{blamed} ({brief(error)}).") from None
    return stock

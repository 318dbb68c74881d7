"""A wrapper of a vision-language model's transformers processor, and a numbered list of the images in the data.

In a prompt's token ids, each token of image number N is ~N, which is negative. So all code that shares or caches by
token ids tells two images apart, without knowing about images. Ranks exchange only the images' numbers.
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
from oneloop.runtime.errors import UserError, did_you_mean, summarize_error
from oneloop.runtime.image_files import ImageFile

# These model types are supported with images. For each, a test compares our gradient with the transformers model's.
MODEL_TYPES = ("idefics3", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe", "gemma3")
TEXT_INPUTS = ("input_ids", "attention_mask")
TOKEN_TYPE_INPUTS = ("token_type_ids", "mm_token_type_ids")
CONSTRUCTOR_OPTIONS = ("min_pixels", "max_pixels")  # Qwen's processor takes these only when it is built.
# Users may not set these options of the image processor.
RESERVED_OPTIONS = (
    "return_tensors",
    "data_format",
    "input_data_format",
    "device",
    "return_row_col_info",
    "image_seq_length",
)
THREADS = 8  # for reading image files
TEST_IMAGE_SIZE = (640, 480)  # Two processors are compared on an image of this size.
OPTIONS_KEY = "task.processor_kwargs"


class Expansion(NamedTuple):
    """What the processor expands one image's placeholder token to. This depends only on the image's size."""

    text: str  # replaces the chat template's placeholder
    tokens: int  # how many tokens of `text` get the vision tower's features
    pixels: int  # how many pixels the tower reads
    grid: tuple[int, ...]  # Qwen's `image_grid_thw`. It is empty for other models.


class Processor:
    """A vision-language model's transformers processor, with the user's `task.processor_kwargs` as `options`."""

    def __init__(self, spec: ModelSpec, options: dict[str, Any]) -> None:
        """Load the model's transformers processor with the user's image `options`, and note its image token.

        Raise a UserError for an option that the image processor does not take, or that users may not set.
        """
        self.token_id: int = spec.architecture.image_token_id
        self.options = options
        self.stock = _load(spec, options)  # the transformers processor
        known_options = set(self.stock.image_processor.valid_kwargs.__annotations__) - set(RESERVED_OPTIONS)
        for name in options:
            if name not in known_options:
                raise UserError(
                    f"{OPTIONS_KEY}: the image processor of {spec.name} takes no '{name}'. "
                    f"{did_you_mean(name, known_options)}"
                )
        self.placeholder: str = self.stock.image_token
        self.token: str = self.stock.tokenizer.convert_ids_to_tokens(self.token_id)

    def __call__(self, images: Sequence[Image.Image], text: str | None = None) -> dict[str, Tensor]:
        """Run the transformers processor on one prompt with these images, and return the model's input tensors.

        Without `text`, the prompt is one placeholder token for each image. No special tokens are added.
        """
        # The options are passed again, since some processors' defaults for a call override their own settings.
        options = {key: value for key, value in self.options.items() if key not in CONSTRUCTOR_OPTIONS}
        if text is None:
            text = self.placeholder * len(images)
        inputs = self.stock(
            images=[list(images)], text=[text], add_special_tokens=False, return_tensors="pt", **options
        )
        return dict(inputs)

    def expansion(self, size: tuple[int, int]) -> Expansion:
        """Process a blank image of this width and height, and return what its placeholder in a prompt expands to.

        That is the expanded text, its number of image tokens, the number of pixels after resizing, and Qwen's
        `image_grid_thw` if any. Raise a UserError if the processor refuses the size.
        """
        try:
            inputs = self([Image.new("RGB", size)])
        except Exception as error:
            raise UserError(
                f"the processor refuses {size[0]} by {size[1]} pixels{_mention_options(self.options)} "
                f"({summarize_error(error)})."
            ) from None
        ids = inputs["input_ids"][0].tolist()
        text = self.stock.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        num_frames = getattr(self.stock.image_processor, "temporal_patch_size", 1)
        num_pixels = inputs["pixel_values"].numel() // (3 * num_frames)  # Each pixel has three colour channels.
        grid = tuple(inputs["image_grid_thw"][0].tolist()) if "image_grid_thw" in inputs else ()
        return Expansion(text, ids.count(self.token_id), num_pixels, grid)

    def is_equivalent_to(self, other: "Processor") -> bool:
        """Whether the two processors have the same image settings, and expand a test image in the same way."""
        return self._behaviour() == other._behaviour()

    def _behaviour(self) -> tuple[dict[str, Any], Expansion]:
        """Return the image processor's settings without the class's name, and its expansion of a test image."""
        settings = self.stock.image_processor.to_dict() | {"processor_class": None}
        return settings, self.expansion(TEST_IMAGE_SIZE)


class ImageOccurrence(NamedTuple):
    """One appearance of an image in a sequence of token ids."""

    number: int
    token_indices: np.ndarray  # where the image's tokens are in the sequence


@dataclass(eq=False)
class Images:
    """All images in a training phase's data, numbered alike on every rank. Files with equal content are one image."""

    processor: Processor
    files: list[ImageFile] = field(default_factory=list)  # by number
    expansions: list[Expansion] = field(default_factory=list)  # by number
    numbers: dict[bytes, int] = field(default_factory=dict)  # by the digest of the file's content
    max_per_prompt: int = 0

    def add(self, file: ImageFile, expansion: Expansion) -> None:
        """Register an image file under the next number, unless a file with the same content is registered already.

        `expansion` has the text and the number of tokens that the image takes in a prompt.
        """
        if file.digest not in self.numbers:
            self.numbers[file.digest] = len(self.files)
            self.files.append(file)
            self.expansions.append(expansion)

    def places(self, ids: Sequence[int] | np.ndarray) -> list[ImageOccurrence]:
        """Return the image's number and its token indices for each appearance of an image in these token ids, in order.

        The tokens of image number N have the negative id ~N. Raise a UserError if an image has only some of its tokens.
        """
        ids = np.asarray(ids)
        occurrences = []
        remaining_indices = np.flatnonzero(ids < 0)
        while len(remaining_indices) > 0:
            number = ~int(ids[remaining_indices[0]])
            num_tokens = self.expansions[number].tokens
            token_indices, remaining_indices = np.split(remaining_indices, [num_tokens])
            if len(token_indices) < num_tokens or (ids[token_indices] != ~number).any():
                raise UserError(f"A prompt's ids hold only a part of the image {self.files[number]}.")
            occurrences.append(ImageOccurrence(number, token_indices))
        return occurrences

    def pixels(self, numbers: Sequence[int]) -> Iterator[dict[str, Tensor]]:
        """Load and preprocess the images with these numbers, and yield each one's tensors, such as `pixel_values`.

        They come in order. Threads work a few images ahead.
        """

        def read(number: int) -> dict[str, Tensor]:
            inputs = self.processor([self.files[number].open()])
            return {name: value for name, value in inputs.items() if name not in (*TEXT_INPUTS, *TOKEN_TYPE_INPUTS)}

        with ThreadPoolExecutor(THREADS) as pool:
            pending = deque[Future]()
            for number in numbers:
                pending.append(pool.submit(read, number))
                if len(pending) > THREADS:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()

    def stock_inputs(self, ids: np.ndarray) -> dict[str, Tensor]:
        """Return the inputs, with pixel values, that the unmodified transformers model takes for one sequence of ids.

        Negative ids stand for images, and become the model's image token. If the model has sampled that token itself,
        no image belongs to it, so its id is replaced by 0.
        """
        processed = self.processor([self.files[number].open() for number, _ in self.places(ids)])
        image_token_id = self.processor.token_id
        is_image = ids < 0
        text_ids = np.where(ids == image_token_id, 0, ids)
        input_ids = processed["input_ids"].new_tensor(np.where(is_image, image_token_id, text_ids))
        inputs = {name: value for name, value in processed.items() if name not in TEXT_INPUTS}
        for name in TOKEN_TYPE_INPUTS:
            if name in processed:
                inputs[name] = input_ids.new_tensor(is_image)[None]
        inputs["input_ids"] = input_ids[None]
        return inputs


def _load(spec: ModelSpec, options: dict[str, Any]) -> Any:
    """Build the model's transformers processor without its video processor, which needs torchvision.

    `options` go to the image processor. The files pass through a temporary folder. A failure raises a UserError.
    """
    full_class = transformers.PROCESSOR_MAPPING[type(spec.architecture)]
    attributes = [name for name in full_class.get_attributes() if name != "video_processor"]
    image_only_class = type(full_class.__name__, (full_class,), {"get_attributes": classmethod(lambda _: attributes)})
    # For an adapter, these files come from two folders, so they are first collected in one.
    with tempfile.TemporaryDirectory(prefix="oneloop-") as folder:
        spec.tokenizer.save_pretrained(folder)
        spec.architecture.save_pretrained(folder)
        for name, content in spec.processor_files.items():
            Path(folder, name).write_bytes(content)
        try:
            processor = image_only_class.from_pretrained(folder, trust_remote_code=False)  # type: ignore[attr-defined]
            processor.image_processor = type(processor.image_processor).from_pretrained(folder, **options)
        except Exception as error:
            raise UserError(
                f"Cannot build the processor of {spec.name}{_mention_options(options)} ({summarize_error(error)})."
            ) from None
    return processor


def _mention_options(options: dict[str, Any]) -> str:
    """Return a clause for an error message that names the user's processor options, if there are any."""
    return f", with {OPTIONS_KEY}={options}" if options else ""

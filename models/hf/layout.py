"""The names and shapes of a model's tensors in files, which transformers converts from as it loads them."""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import revert_weight_conversion

# "converted" is what `save_pretrained` writes by default. It splits Qwen3.5's experts, which are published fused.
# "nested" is the same, but with a level in a vision tower's names that transformers drops on loading.
FLATTENED = ("SiglipVisionModel", "Siglip2VisionModel", "CLIPVisionModel")
Layout = Literal["converted", "in memory", "transposed", "nested"]
FILE = "source_layout.txt"  # in a checkpoint, unless the layout is "converted"


def conversions(model: Any) -> list[Any]:
    return get_model_conversion_mapping(model, add_legacy=False)


def tied(model: Any) -> set[str]:
    """The further names of tensors that have several, such as a tied head. Files leave them out."""
    return model.state_dict().keys() - dict(model.named_parameters()).keys() - dict(model.named_buffers()).keys()


def transposable(model: Any) -> dict[str, tuple[int, int]]:
    """The tensors that transformers takes either way round and saves as they are, with the two dimensions.

    They are published transposed, and vLLM takes them only so. Qwen3-VL's experts are such.
    """
    return {
        name: (step.dim0, step.dim1)
        for conversion in conversions(model)
        for step in getattr(conversion, "operations", ())
        if getattr(step, "check_dims", False)
        for name, _ in model.named_parameters()
        if name.endswith(tuple(conversion.target_patterns))
    }


def layout_of(model: Any, stored: Mapping[str, list[int]]) -> Layout:
    """Of files with these shapes, for a model that has `conversions`."""
    if _flattened(model) and any(".vision_model." in name for name in stored):
        return "nested"
    others = {name for name, weight in model.named_parameters() if stored.get(name) != list(weight.shape)}
    if not others <= stored.keys():
        return "converted"
    return "in memory" if not others else "transposed" if others <= transposable(model).keys() else "converted"


def note_in(checkpoint: Path, layout: Layout) -> None:
    """So that a run which starts from it exports as its source would."""
    if layout != "converted":
        (checkpoint / FILE).write_text(layout, encoding="utf-8")


def transposed(model: Any, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    dims = transposable(model)
    return ((name, t.transpose(*dims[name]).contiguous() if name in dims else t) for name, t in weights)


def nested(model: Any, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """As Gemma 3's tower is published, and as vLLM takes it."""
    towers = _flattened(model)
    for name, tensor in weights:
        tower = next((tower for tower in towers if name.startswith(tower)), None)
        yield f"{tower}vision_model.{name.removeprefix(tower)}" if tower else name, tensor


def _flattened(model: Any) -> list[str]:
    modules = ((name, module) for name, module in model.named_modules() if type(module).__name__ in FLATTENED)
    return [f"{name}." for name, module in modules if not hasattr(module, "vision_model")]


def as_saved(model: Any, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """Under the names, and in the layout, that `save_pretrained` gives them. Those are what vLLM reads.

    A conversion may join several tensors, so it is given a layer at a time.
    """
    if not conversions(model):
        yield from weights
        return
    layers = itertools.groupby(nested(model, weights), lambda pair: re.sub(r"(\.\d+)\..*", r"\1", pair[0]))
    yield from transposed(
        model, (pair for _, layer in layers for pair in revert_weight_conversion(model, dict(layer)).items())
    )

"""The layout of a model's weight files: the names and shapes that its tensors have on disk.

transformers may rename, fuse or transpose tensors as it loads them. An export is written in the layout of the files
that the run started from, and a weight sync sends the layout that vLLM reads.
"""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import revert_weight_conversion

# "converted" is what `save_pretrained` writes by default. It splits Qwen3.5's experts, which are published fused.
# "in memory" has the names and shapes of the loaded model's parameters.
# "transposed" is like "in memory", but the tensors that `transposable` lists are transposed.
# "nested" is like "converted", but a vision tower's names have a level `vision_model` that transformers drops.
Layout = Literal["converted", "in memory", "transposed", "nested"]
FILE = "source_layout.txt"  # A checkpoint has this file unless its layout is "converted".
FLATTENED_TOWER_CLASSES = ("SiglipVisionModel", "Siglip2VisionModel", "CLIPVisionModel")  # These lose that level.


def conversions(model: Any) -> list[Any]:
    """Return the renamings and conversions that transformers applies to this model's tensors as it loads them."""
    return get_model_conversion_mapping(model, add_legacy=False)


def tied_weight_names(model: Any) -> set[str]:
    """Return the state dict's names that are aliases of another tensor, such as a tied head. Files leave them out."""
    return model.state_dict().keys() - dict(model.named_parameters()).keys() - dict(model.named_buffers()).keys()


def transposable(model: Any) -> dict[str, tuple[int, int]]:
    """Return, by name, the two dimensions to swap for each parameter that transformers loads in either orientation.

    transformers saves such parameters as they are in memory. But they are published transposed, and vLLM takes them
    only in that form. Qwen3-VL's experts are an example.
    """
    dims = {}
    for conversion in conversions(model):
        for operation in getattr(conversion, "operations", ()):
            if not getattr(operation, "check_dims", False):
                continue
            for name, _ in model.named_parameters():
                if name.endswith(tuple(conversion.target_patterns)):
                    dims[name] = (operation.dim0, operation.dim1)
    return dims


def layout_of(model: Any, stored_shapes: Mapping[str, list[int]]) -> Layout:
    """Classify how weight files name and shape their tensors, for a model that transformers converts on loading.

    - "nested": the vision tower's names have an extra level `vision_model`.
    - "in memory": all names and shapes are those of the model's parameters.
    - "transposed": only parameters that transformers loads in either orientation differ.
    - "converted": anything else. That is what `save_pretrained` writes by default.
    """
    if _flattened_tower_prefixes(model) and any(".vision_model." in name for name in stored_shapes):
        return "nested"
    differing = {name for name, weight in model.named_parameters() if stored_shapes.get(name) != list(weight.shape)}
    if not differing:
        return "in memory"
    if differing <= stored_shapes.keys() and differing <= transposable(model).keys():
        return "transposed"
    return "converted"


def record_layout(checkpoint: Path, layout: Layout) -> None:
    """Write `layout`, the way the source files name and shape tensors, to source_layout.txt in the checkpoint's folder.

    Training that starts from there then exports in the same way. Nothing is written for the default, "converted".
    """
    if layout != "converted":
        (checkpoint / FILE).write_text(layout, encoding="utf-8")


def transposed(model: Any, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """Yield the named tensors, transposing those that the model's published files hold transposed.

    Qwen3-VL's experts are an example. Other tensors pass through unchanged.
    """
    dims = transposable(model)
    for name, tensor in weights:
        if name in dims:
            yield name, tensor.transpose(*dims[name]).contiguous()
        else:
            yield name, tensor


def nested(model: Any, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """Yield the named tensors, with the level `vision_model` put back into the names of a vision tower's tensors.

    Gemma 3's tower is published with those names, and vLLM expects them.
    """
    tower_prefixes = _flattened_tower_prefixes(model)
    for name, tensor in weights:
        for prefix in tower_prefixes:
            if name.startswith(prefix):
                name = f"{prefix}vision_model.{name.removeprefix(prefix)}"
                break
        yield name, tensor


def _flattened_tower_prefixes(model: Any) -> list[str]:
    """Return the name prefix of each vision tower from which transformers has dropped the level `vision_model`."""
    return [
        f"{name}."
        for name, module in model.named_modules()
        if type(module).__name__ in FLATTENED_TOWER_CLASSES and not hasattr(module, "vision_model")
    ]


def as_saved(model: Any, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """Yield the model's named tensors with the names and shapes of its published weight files, which vLLM reads.

    This undoes any renaming, fusing and transposing that transformers does on loading.
    """
    if not conversions(model):
        yield from weights
        return
    yield from transposed(model, _revert_conversions(model, nested(model, weights)))


def _revert_conversions(model: Any, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """Undo the conversions that transformers applied on loading, as `save_pretrained` does.

    A conversion may join several tensors, so the tensors of each layer are converted together.
    """
    for _, layer_weights in itertools.groupby(weights, lambda named_tensor: _layer_name(named_tensor[0])):
        yield from revert_weight_conversion(model, dict(layer_weights)).items()


def _layer_name(tensor_name: str) -> str:
    """Cut a tensor's name after its first number, so that `model.layers.3.mlp.weight` becomes `model.layers.3`."""
    return re.sub(r"(\.\d+)\..*", r"\1", tensor_name)

"""Read a model's weight files without losing precision, and report every stored tensor that the model does not use.

transformers does the reading, since it knows each architecture's renamings. By itself, it would round all tensors to
the config's dtype, and silently skip those that the model has no parameter for.
"""

import functools
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.modeling_utils import load_state_dict
from transformers.utils import cached_file

from oneloop.models import parts
from oneloop.models.hf import folders, fp8, published
from oneloop.models.hf.model_spec import ModelSpec
from oneloop.runtime import ranks
from oneloop.runtime.errors import UserError, summarize_error

# Older versions of transformers saved these buffers, which the model computes from its config.
COMPUTED_BUFFERS = re.compile(r"(inv_freq|position_ids|masked_bias|causal_mask|(attn|attention)\.bias)$")
MAX_NAMES_IN_MESSAGE = 3


class Place(NamedTuple):
    """Where transformers puts a stored tensor when it loads the model."""

    name: str  # in the model's state dict
    is_converted: bool  # whether the tensor is split, transposed or joined with others on the way, as experts are


def read_base_weights(spec: ModelSpec, needed_dtype: torch.dtype) -> dict[str, Tensor]:
    """Read the base model's weight files without rounding, and return the state dict of the transformers model.

    FP8 weights are dequantized to `needed_dtype`. Unquantized tensors stay memory-mapped to their files. Raise a
    UserError if the files are unreadable or do not fit the config, as when it ties an LM head that differs from the
    embedding.
    """
    try:
        model = _load_model(spec, needed_dtype)
    except UserError as error:
        raise UserError(f"{spec.base}: {error}") from None
    except Exception as error:
        raise UserError(f"Cannot read the weights of {spec.name} ({summarize_error(error)}).") from None
    head = model.get_output_embeddings().weight
    embedding = model.get_input_embeddings().weight
    if getattr(model.config, "tie_word_embeddings", False) and head is not embedding and not head.equal(embedding):
        raise UserError(f"{spec.base} has a head of its own, but its config.json says tie_word_embeddings.")
    return model.state_dict()


def stored_tower_dtype(spec: ModelSpec) -> torch.dtype | None:
    """Return the narrowest dtype that holds all of the vision tower's stored tensors exactly. FP8 counts as fp32.

    The result is None if the files have no such tensors, or cannot be read.
    """
    skeleton = spec.skeleton()
    try:
        stored = _read_tensors(spec.base, skeleton, "meta")
    except Exception:  # `read_base_weights` will report the cause.
        return None
    tower_weights = parts.tower_weights(skeleton)
    dtypes = set()
    for name, place in _places(skeleton, stored).items():
        if place.name in tower_weights:
            dtypes.add(torch.float32 if fp8.is_fp8(stored[name]) else stored[name].dtype)
    if not dtypes:
        return None
    return functools.reduce(torch.promote_types, dtypes)


def check_skipped_tensors(model: Any, base: str) -> None:
    """Check the weight files of `base`, a folder or hub name, for tensors that `from_pretrained` left out of `model`.

    Raise a UserError if such a tensor belongs to the model, and print a note about any other. A stored tensor that is
    quantized or a duplicate raises too.
    """
    stored = _read_tensors(base, model, "meta")
    _check_places(model, base, stored, _places(model, stored))


def weight_files(base: str) -> list[Path]:
    """Return the paths of the weight files of a model's folder or hub name. A hub model's files are downloaded.

    If no file has a standard name, return all safetensors files in its folder. A failed read raises a UserError.
    """
    try:
        for name in folders.with_index_files():
            main_file = cached_file(base, name, _raise_exceptions_for_missing_entries=False)
            if main_file:
                return _resolve_shards(base, main_file)
        # No file has a usual name, so the model's config names the file.
        return sorted(folders.local_folder(base).glob("*.safetensors"))
    except OSError as error:
        raise UserError(f"Cannot read the weights of {base} ({summarize_error(error)}).") from None


def _resolve_shards(base: str, file: str) -> list[Path]:
    """Return the paths of the shards if `file` is an index of shards, and otherwise only `file`.

    `base` is the model's folder or hub name. A hub model's shards are downloaded.
    """
    if not file.endswith(".json"):
        return [Path(file)]
    return [Path(cached_file(base, name)) for name in folders.shard_names(Path(file))]


def _read_tensors(base: str, model: Any, device: str) -> dict[str, Tensor]:
    """Return all tensors in the weight files of `base`, a model's folder or hub name, under their stored names.

    On the device `meta`, only headers are read. The config of `model` may name the weight file. Print a note about
    other safetensors files in the folder, and raise a UserError if a tensor is in two files.
    """
    name_in_config = getattr(model.config, "transformers_weights", None)
    files = _resolve_shards(base, cached_file(base, name_in_config)) if name_in_config else weight_files(base)
    other_files = sorted({file.name for file in Path(base).glob("*.safetensors")} - {file.name for file in files})
    if other_files:
        ranks.print0_once(
            f"note: {base}: {_list_a_few(other_files)} is not among the model's weight files, and is not read."
        )
    stored: dict[str, Tensor] = {}
    for file in files:
        tensors = load_state_dict(str(file), map_location=device)
        duplicates = sorted(stored.keys() & tensors.keys())
        if duplicates:
            raise UserError(f"the tensor {duplicates[0]} is in two of its files. Copy or download the model again.")
        stored |= tensors
    return stored


def _load_model(spec: ModelSpec, needed_dtype: torch.dtype) -> Any:
    """Check the base model's stored tensors, load it with `from_pretrained`, and return it with no tensor rounded.

    It is loaded in the dtype that most values have, and wider tensors are then put back. MXFP4 weights are dequantized,
    and FP8 weights are dequantized to `needed_dtype`. Raise a UserError if tensors are missing or do not fit the model.
    """
    skeleton = spec.skeleton()
    quantization = spec.quantization or {}
    method = quantization.get("quant_method")
    if method == "fp8":
        stored = _read_tensors(spec.base, skeleton, "cpu")
        stored = fp8.dequantize(stored, quantization.get("weight_block_size"), needed_dtype)
    else:
        stored = _read_tensors(spec.base, skeleton, "meta")
    if method == "mxfp4":
        stored = _with_mxfp4_placeholders(stored)
    places = _places(skeleton, stored)
    _check_places(skeleton, spec.base, stored, places)
    state_dict = skeleton.state_dict()
    float_tensors = {
        name: tensor
        for name, tensor in stored.items()
        if places[name].name in state_dict and tensor.is_floating_point()
    }
    dtype = _dtype_to_load_in(float_tensors, places)

    options: dict[str, Any] = {"dtype": dtype, "output_loading_info": True}
    if method == "fp8":
        model, report = type(skeleton).from_pretrained(None, config=skeleton.config, state_dict=stored, **options)
    else:
        options |= published.dequantization_arguments(method)
        model, report = spec.auto_class.from_pretrained(spec.base, trust_remote_code=False, **options)
    missing = sorted(report["missing_keys"])
    if missing:
        raise UserError(f"it lacks {len(missing)} of the model's tensors, such as {missing[0]}.")

    # Loading has rounded each tensor that is wider than `dtype`, such as the few fp32 tensors of a bf16 model. They
    # are put back one by one, because loading the whole model in fp32 would double rank 0's memory.
    rounded = [name for name, tensor in float_tensors.items() if torch.promote_types(tensor.dtype, dtype) != dtype]
    if rounded:
        exact = stored if method == "fp8" else _read_tensors(spec.base, skeleton, "cpu")
        loaded = model.state_dict(keep_vars=True)
        for name in rounded:
            loaded[places[name].name].data = exact[name]
    return model


def _with_mxfp4_placeholders(stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return a copy of `stored` with an empty bf16 tensor in place of each MXFP4 weight's `_blocks` and `_scales`.

    The placeholder has the weight's own name, and stands in checks for what transformers will dequantize. Raise a
    UserError if the blocks or scales are not uint8.
    """
    tensors = dict(stored)
    for name in stored:
        weight_name = name.removesuffix("_blocks")
        if name.endswith("_blocks") and f"{weight_name}_scales" in stored:
            blocks = tensors.pop(name)
            scales = tensors.pop(f"{weight_name}_scales")
            if blocks.dtype != torch.uint8 or scales.dtype != torch.uint8:
                raise UserError(f"{weight_name} is quantized to MXFP4, and its blocks or scales are not uint8.")
            tensors[weight_name] = torch.empty(0, dtype=torch.bfloat16, device="meta")
    return tensors


def _dtype_to_load_in(float_tensors: Mapping[str, Tensor], places: Mapping[str, Place]) -> torch.dtype:
    """Return the dtype that most stored values have, widened to hold every tensor that transformers converts.

    `places` says which tensors those are: the ones that are split, fused or transposed on loading.
    """
    num_values = Counter[torch.dtype]()
    for tensor in float_tensors.values():
        num_values[tensor.dtype] += tensor.numel()
    most_common_dtype = num_values.most_common(1)[0][0] if num_values else torch.float32
    converted_dtypes = {tensor.dtype for name, tensor in float_tensors.items() if places[name].is_converted}
    return functools.reduce(torch.promote_types, converted_dtypes, most_common_dtype)


def _places(model: Any, stored_names: Iterable[str]) -> dict[str, Place]:
    """Map each stored tensor's name to its name after transformers loads it, and to whether it is converted on the way.

    Converted means split, fused or transposed. The model may have no tensor of the resulting name.
    """
    mapping = get_model_conversion_mapping(model)
    renamings = [entry for entry in mapping if isinstance(entry, WeightRenaming)]
    converters = [entry for entry in mapping if isinstance(entry, WeightConverter)]
    state_dict = model.state_dict()
    places = {}
    for name in stored_names:
        renamed, converter = rename_source_key(name, renamings, converters, model.base_model_prefix, state_dict)
        if renamed not in state_dict and name in state_dict:
            places[name] = Place(name, is_converted=False)
        else:
            places[name] = Place(renamed, is_converted=converter is not None)
    return places


def _check_places(model: Any, base: str, stored: Mapping[str, Tensor], places: Mapping[str, Place]) -> None:
    """Check the stored tensors of the model `base` against `model`, and print a note about harmless unused ones.

    Raise a UserError if a tensor is still quantized, if two load into the same parameter, or if an unused one belongs
    to the model, which suggests a wrong config. `places` has each stored tensor's name after loading.
    """
    state_dict = model.state_dict()
    stored_name_of: dict[str, str] = {}  # by the name in the model
    for name, place in places.items():
        if place.name not in state_dict:
            continue
        is_quantized = fp8.is_fp8(stored[name]) or not stored[name].is_floating_point()
        if is_quantized and state_dict[place.name].is_floating_point():
            raise UserError(
                f"the tensor {name} is stored as {stored[name].dtype}, so it is quantized in a way that config.json "
                "does not declare, or that cannot be read here. Use the unquantized model."
            )
        if place.is_converted:
            continue
        if place.name in stored_name_of:
            raise UserError(
                f"the tensors {stored_name_of[place.name]} and {name} are both its {place.name}. Remove one."
            )
        stored_name_of[place.name] = name

    unused = [
        name for name, place in places.items() if place.name not in state_dict and not COMPUTED_BUFFERS.search(name)
    ]
    needed = [name for name in unused if _belongs_to_model(model, name, places[name].name)]
    if needed:
        raise UserError(
            f"the model that its config.json describes has no place for {len(needed)} of its tensors, such as "
            f"{_list_a_few(needed)}. Without them it would be another model. Check that config.json belongs to these "
            "weights, and that it declares any quantization."
        )
    if unused:
        ranks.print0_once(
            f"note: {base}: {len(unused)} tensors are no part of the model, so they are neither read nor exported: "
            f"{_list_a_few(unused)}."
        )


def _belongs_to_model(model: Any, stored_name: str, loaded_name: str) -> bool:
    """Whether a checkpoint tensor that the model does not load should have been loaded, which suggests a wrong config.

    That is so if `loaded_name`, its name after transformers' renaming, lies in a decoder layer or directly in an
    existing module. Multi-token prediction layers, and tensors that the model's class says to ignore, do not count.
    """
    # A model's class lists the tensors that it expects not to use, such as a head for speculative decoding.
    for pattern in getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ():
        if re.search(pattern, stored_name) or re.search(pattern, loaded_name):
            return False
    layers = parts.decoder_layers(model)
    modules = dict(model.named_modules())
    layers_name = next(name for name, module in modules.items() if module is layers)
    candidates = (loaded_name, f"{model.base_model_prefix}.{loaded_name}")  # Files of a bare backbone lack the prefix.
    for name in candidates:
        layer_match = re.match(rf"{re.escape(layers_name)}\.(\d+)\.", name)
        if layer_match:
            # The layers for multi-token prediction are stored after the last decoder layer, and are not used.
            num_extra_layers = getattr(model.config.get_text_config(), "num_nextn_predict_layers", None) or 0
            is_extra_layer = len(layers) <= int(layer_match[1]) < len(layers) + num_extra_layers
            return not is_extra_layer
    return "." in loaded_name and any(name.rpartition(".")[0] in modules for name in candidates)


def _list_a_few(names: list[str]) -> str:
    """Join the first few names in sorted order, for a message."""
    text = ", ".join(sorted(names)[:MAX_NAMES_IN_MESSAGE])
    if len(names) > MAX_NAMES_IN_MESSAGE:
        text += " and others"
    return text

"""Read a model's weight files so that every tensor is used at its stored precision, or is named.

transformers does the reading, since it knows each architecture's renamings. Left alone, it rounds all tensors to the
config's dtype, and passes over those that it has no place for.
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
from oneloop.runtime.errors import UserError, brief

# Older versions of transformers saved these, which the model computes from its config.
COMPUTED_BUFFERS = re.compile(r"(inv_freq|position_ids|masked_bias|causal_mask|(attn|attention)\.bias)$")
MOST_NAMED = 3


class Place(NamedTuple):
    """Where a stored tensor goes in the model."""

    name: str
    is_converted: bool  # whether it is split, transposed or joined with others on the way, as experts are


def read_base_weights(spec: ModelSpec, needed_dtype: torch.dtype) -> dict[str, Tensor]:
    """The stock model's state dict. FP8 becomes `needed_dtype`. Other tensors stay mapped to their files."""
    try:
        model = _load(spec, needed_dtype)
    except UserError as error:
        raise UserError(f"{spec.base}: {error}") from None
    except Exception as error:
        raise UserError(f"Cannot read the weights of {spec.name} ({brief(error)}).") from None
    head, embedding = model.get_output_embeddings().weight, model.get_input_embeddings().weight
    if getattr(model.config, "tie_word_embeddings", False) and head is not embedding and not head.equal(embedding):
        raise UserError(f"{spec.base} has a head of its own, but its config.json says tie_word_embeddings.")
    return model.state_dict()


def stored_tower_dtype(spec: ModelSpec) -> torch.dtype | None:
    """The narrowest dtype that holds all of the vision tower's stored tensors exactly."""
    skeleton = spec.skeleton()
    try:
        stored = _open(spec.base, skeleton, "meta")
    except Exception:  # `read_base_weights` names the cause.
        return None
    tower, places = parts.tower_weights(skeleton), _places(skeleton, stored)
    tensors = (stored[name] for name, place in places.items() if place.name in tower)
    dtypes = {torch.float32 if fp8.is_fp8(tensor) else tensor.dtype for tensor in tensors}
    return functools.reduce(torch.promote_types, dtypes) if dtypes else None


def check_tensors_of(model: Any, base: str) -> None:
    """For a model that transformers has loaded from `base` by itself: refuse or name what it had no place for."""
    stored = _open(base, model, "meta")
    _check_places(model, base, stored, _places(model, stored))


def weight_files(base: str) -> list[Path]:
    """A hub model's are downloaded, as loading would do next."""
    try:
        names = folders.with_indexes()
        found = (cached_file(base, name, _raise_exceptions_for_missing_entries=False) for name in names)
        first = next(filter(None, found), None)
        if not first:
            return sorted(folders.local_folder(base).glob("*.safetensors"))  # its config names the file
        return _with_shards(base, first)
    except OSError as error:
        raise UserError(f"Cannot read the weights of {base} ({brief(error)}).") from None


def _with_shards(base: str, file: str) -> list[Path]:
    if not file.endswith(".json"):
        return [Path(file)]
    return [Path(cached_file(base, name)) for name in folders.shard_names(Path(file))]


def _open(base: str, model: Any, device: str) -> dict[str, Tensor]:
    """The stored tensors by their stored names. On the device `meta`, only the files' headers are read."""
    named_file = getattr(model.config, "transformers_weights", None)
    files = _with_shards(base, cached_file(base, named_file)) if named_file else weight_files(base)
    others = sorted({file.name for file in Path(base).glob("*.safetensors")} - {file.name for file in files})
    if others:
        ranks.print0_once(f"note: {base}: {_some(others)} is not among the model's weight files, and is not read.")
    stored: dict[str, Tensor] = {}
    for file in files:
        tensors = load_state_dict(str(file), map_location=device)
        if twice := sorted(stored.keys() & tensors.keys()):
            raise UserError(f"the tensor {twice[0]} is in two of its files. Copy or download the model again.")
        stored |= tensors
    return stored


def _load(spec: ModelSpec, needed_dtype: torch.dtype) -> Any:
    skeleton, method = spec.skeleton(), (spec.quantization or {}).get("quant_method")
    stored = _open(spec.base, skeleton, "cpu" if method == "fp8" else "meta")
    if method == "fp8":
        stored = fp8.dequantize(stored, (spec.quantization or {}).get("weight_block_size"), needed_dtype)
    if method == "mxfp4":  # transformers dequantizes these pairs.
        stored = _with_mxfp4_pairs_joined(stored)
    places = _places(skeleton, stored)
    _check_places(skeleton, spec.base, stored, places)
    state = skeleton.state_dict()
    floats = {name: stored[name] for name in stored if places[name].name in state and stored[name].is_floating_point()}
    dtype = _dtype_to_load_in(floats, places)

    options: dict[str, Any] = {"dtype": dtype, "output_loading_info": True}
    if method == "fp8":
        model, report = type(skeleton).from_pretrained(None, config=skeleton.config, state_dict=stored, **options)
    else:
        options |= published.dequantizing(method)
        model, report = spec.auto_class.from_pretrained(spec.base, trust_remote_code=False, **options)
    if missing := sorted(report["missing_keys"]):
        raise UserError(f"it lacks {len(missing)} of the model's tensors, such as {missing[0]}.")

    rounded = [name for name, tensor in floats.items() if torch.promote_types(tensor.dtype, dtype) != dtype]
    if rounded:  # Such as the few fp32 tensors of a bf16 model. Loading all in fp32 would double rank 0's memory.
        exact, loaded = (
            stored if method == "fp8" else _open(spec.base, skeleton, "cpu"),
            model.state_dict(keep_vars=True),
        )
        for name in rounded:
            loaded[places[name].name].data = exact[name]
    return model


def _with_mxfp4_pairs_joined(stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """With an empty bf16 tensor under the weight's name, in place of its `_blocks` and `_scales`."""
    joined = dict(stored)
    for name in stored:
        weight = name.removesuffix("_blocks")
        if weight != name and f"{weight}_scales" in stored:
            if any(joined.pop(f"{weight}_{part}").dtype != torch.uint8 for part in ("blocks", "scales")):
                raise UserError(f"{weight} is quantized to MXFP4, and its blocks or scales are not uint8.")
            joined[weight] = torch.empty(0, dtype=torch.bfloat16, device="meta")
    return joined


def _dtype_to_load_in(floats: Mapping[str, Tensor], places: Mapping[str, Place]) -> torch.dtype:
    """That of most weights, widened to hold all that are converted on the way."""
    sizes = Counter[torch.dtype]()
    for tensor in floats.values():
        sizes[tensor.dtype] += tensor.numel()
    usual = sizes.most_common(1)[0][0] if sizes else torch.float32
    converted = {tensor.dtype for name, tensor in floats.items() if places[name].is_converted}
    return functools.reduce(torch.promote_types, converted, usual)


def _places(model: Any, stored: Iterable[str]) -> dict[str, Place]:
    """By stored name, as transformers works it out. The model need not have a tensor of the resulting name."""
    mapping, state, prefix = get_model_conversion_mapping(model), model.state_dict(), model.base_model_prefix
    renamings = [entry for entry in mapping if isinstance(entry, WeightRenaming)]
    converters = [entry for entry in mapping if isinstance(entry, WeightConverter)]
    places = {}
    for name in stored:
        renamed, converter = rename_source_key(name, renamings, converters, prefix, state)
        is_kept = renamed not in state and name in state
        places[name] = Place(name, False) if is_kept else Place(renamed, converter is not None)
    return places


def _check_places(model: Any, base: str, stored: Mapping[str, Tensor], places: Mapping[str, Place]) -> None:
    state, first_names = model.state_dict(), dict[str, str]()
    for name, place in places.items():
        if place.name not in state:
            continue
        if state[place.name].is_floating_point() and (fp8.is_fp8(stored[name]) or not stored[name].is_floating_point()):
            raise UserError(
                f"the tensor {name} is stored as {stored[name].dtype}, so it is quantized in a way that config.json "
                "does not declare, or that cannot be read here. Use the unquantized model."
            )
        if not place.is_converted and first_names.setdefault(place.name, name) != name:
            raise UserError(f"the tensors {first_names[place.name]} and {name} are both its {place.name}. Remove one.")

    unused = [name for name, place in places.items() if place.name not in state and not COMPUTED_BUFFERS.search(name)]
    needed = [name for name in unused if _would_change_the_model(model, name, places[name].name)]
    if needed:
        raise UserError(
            f"the model that its config.json describes has no place for {len(needed)} of its tensors, such as "
            f"{_some(needed)}. Without them it would be another model. Check that config.json belongs to these "
            "weights, and that it declares any quantization."
        )
    if unused:
        ranks.print0_once(
            f"note: {base}: {len(unused)} tensors are no part of the model, so they are neither read nor exported: "
            f"{_some(unused)}."
        )


def _would_change_the_model(model: Any, stored_name: str, name: str) -> bool:
    """Whether a tensor without a place belongs to the model, and not to another head or a tower beside it."""
    ignored = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()  # such as a head for speculation
    if any(re.search(pattern, own) for pattern in ignored for own in (stored_name, name)):
        return False
    layers, modules = parts.decoder_layers(model), dict(model.named_modules())
    prefix = next(own for own, module in modules.items() if module is layers)
    names = name, f"{model.base_model_prefix}.{name}"  # Files of the bare backbone lack the prefix.
    for layer in filter(None, (re.match(rf"{re.escape(prefix)}\.(\d+)\.", own) for own in names)):
        speculative = getattr(model.config.get_text_config(), "num_nextn_predict_layers", None) or 0
        return not len(layers) <= int(layer[1]) < len(layers) + speculative
    return "." in name and any(own.rpartition(".")[0] in modules for own in names)


def _some(names: list[str]) -> str:
    return ", ".join(sorted(names)[:MOST_NAMED]) + (" and others" if len(names) > MOST_NAMED else "")

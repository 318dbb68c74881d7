"""Choose the fastest pass that computes this model correctly, and check it against the stock model."""

import importlib.util
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from oneloop.models import attention, varlen
from oneloop.models.network import FILLER, Network
from oneloop.models.packing import pack
from oneloop.runtime import ranks
from oneloop.runtime.errors import UserError, brief

PACKABLE_LAYERS = {"full_attention", "sliding_attention"}
# Each one's module, and the major compute capabilities that torch runs it on.
NEWER_KERNELS = {"FA3": ("flash_attn_interface", (9,)), "FA4": ("flash_attn.cute", (9, 10))}
# The logits' distance from the stock model's, relative to their spread.
TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.1}


@torch.no_grad()
def choose_backend(network: Network, wanted: str) -> None:
    """Set `network.attn_backend`, and `attn_note` to why faster ones were passed over. Collective."""
    config = network.model.config
    # transformers' SDPA leaves out soft-capping.
    stock = attention.EAGER if getattr(config, "attn_logit_softcapping", None) else config._attn_implementation

    def use(backend: str) -> None:
        network.attn_backend = backend
        config._attn_implementation = stock if backend == "padded" else attention.IMPLEMENTATION

    use("padded")
    expected = _probe(network)
    notes = []
    if wanted not in ("padded", "plain"):
        use("sdpa")
        flaw = _unpackable(network) or _mismatch(network, expected)
        notes += [flaw] if flaw else []
        for backend in [] if flaw else _candidates(network, wanted, notes):
            use(backend)
            if backend == "varlen" and _try_newer_kernels(network, expected, notes):
                flaw = None
                break
            if backend == "sdpa" or not (flaw := _mismatch(network, expected)):
                break
            notes.append(f"{backend}: {flaw}")
        if flaw and wanted != "auto":
            raise UserError(f"train.attention: {wanted} cannot serve {network.spec.name}: {flaw}. Use auto.")
        if flaw:
            use("padded")
    if network.attn_backend != "padded" and (flaw := _try_skipping(network, expected)):
        notes.append(f"the last layer computes every position, since otherwise {flaw}")
    network.attn_note = "; ".join(notes)


def _try_skipping(network: Network, expected: Tensor) -> str | None:
    """Turn on what last_layer.py does, or say why not."""
    network.skips_inner = True
    with network.gathered():  # an exception inside one of FSDP's passes would derail it
        try:
            flaw = _distance(network, expected)
        except (RuntimeError, TypeError, IndexError, ValueError) as error:
            flaw = f"it raises {brief(error)}"
    network.skips_inner = not flaw
    return flaw


def _candidates(network: Network, wanted: str, notes: list[str]) -> list[str]:
    if wanted != "auto":
        return [wanted]
    if network.device.type != "cuda":
        return ["sdpa"]
    if network.dtype != torch.bfloat16:
        notes.append("FlashAttention needs bf16")
        return ["sdpa"]
    flash = ["flash-attn"] if importlib.util.find_spec("flash_attn") else []
    return ["varlen", *flash, "sdpa"] if _newer_kernels(network.device) else [*flash, "varlen", "sdpa"]


def _newer_kernels(device: torch.device) -> list[str]:
    """Those that are installed and serve this GPU. torch's varlen_attn uses one only once it is activated."""
    major = torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else 0
    return [name for name, (module, majors) in NEWER_KERNELS.items() if major in majors and _is_installed(module)]


def _is_installed(module: str) -> bool:
    """Without importing its package, which may fail."""
    package, _, part = module.partition(".")
    spec = importlib.util.find_spec(package)
    return bool(spec and (not part or any(Path(path, part).is_dir() for path in spec.submodule_search_locations or ())))


def _try_newer_kernels(network: Network, expected: Tensor, notes: list[str]) -> bool:
    for name in _newer_kernels(network.device):
        try:
            torch.nn.attention.activate_flash_attention_impl(name)
        except Exception as error:
            notes.append(f"{name}: {brief(error)}")
            continue
        if not (flaw := _mismatch(network, expected)):
            return True
        notes.append(f"{name}: {flaw}")
        torch.nn.attention.restore_flash_attention_impl()
    return False


def _unpackable(network: Network) -> str | None:
    """Rules that a small batch cannot reveal, because they act only on long sequences."""
    config: Any = network.model.config.get_text_config()
    layer_types = set(getattr(config, "layer_types", None) or ())
    if others := layer_types - PACKABLE_LAYERS:
        return f"it has {min(others)} layers"
    if not network.model._supports_attention_backend:
        return "it does not use transformers' attention interface"

    rules: list[varlen.Rule] = []
    with network.gathered():
        network.picked_states(pack([FILLER], False, network.device), lambda key, value, rule: rules.append(rule))
    if len({rule.layer for rule in rules}) != config.num_hidden_layers or len(rules) != config.num_hidden_layers:
        return "not every layer has one attention"
    slides = "sliding_attention" in layer_types if layer_types else bool(getattr(config, "sliding_window", None))
    if slides and not any(rule.window for rule in rules):
        return "its sliding window lives in its masks"
    return None


def _probe(network: Network) -> Tensor:
    """The centred logits of a few rows, two of which share a prompt."""
    ids = torch.randint(network.spec.vocab_size, (32,), generator=torch.Generator().manual_seed(0)).tolist()
    pairs = [(ids[:9], ids[9:15]), (ids[:9], ids[15:19]), (ids[19:26], ids[26:])]
    logits = network.forward_packed(pairs, lambda states, head: head(states))
    return logits - logits.mean(-1, keepdim=True)


def _mismatch(network: Network, expected: Tensor) -> str | None:
    if network.attn_backend != "sdpa":  # try the kernel alone first: an exception inside a pass would derail FSDP
        config = network.model.config.get_text_config()
        width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        rule = varlen.Rule(0, 1.0, None, getattr(config, "attn_logit_softcapping", None))
        heads = torch.zeros(2, 1, width, dtype=network.dtype, device=network.device, requires_grad=True)
        try:
            (call,) = varlen.calls_for(pack([FILLER], False, network.device).segments, network.device)
            with torch.enable_grad():  # some releases have a forward pass for a GPU, and no backward pass
                varlen.KERNELS[network.attn_backend](heads, heads, heads, call, rule).backward(torch.ones_like(heads))
        except Exception as error:
            return brief(error)
    return _distance(network, expected)


def _distance(network: Network, expected: Tensor) -> str | None:
    distance = float((_probe(network) - expected).norm() / expected.norm().clamp(min=1e-12))
    distance = ranks.all_gather(distance)[0]
    if distance <= TOLERANCE[network.dtype]:
        return None
    return f"packed logits differ from the stock model's by {distance:.1%}"

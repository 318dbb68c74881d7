"""Choose the fastest pass that computes this model correctly, and check it against the stock model.

A probe may fail on some ranks only. So none holds a collective that its failure would skip, and after each one the
ranks agree on its outcome.
"""

import importlib.util
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor
from transformers.utils import logging

from oneloop.models import parts
from oneloop.models.network import FILLER, Network
from oneloop.models.packed import attention, packable, scan, varlen
from oneloop.models.packed.logit_rule import read_logit_rule
from oneloop.models.packed.packable import ProbeResult
from oneloop.models.packed.packing import pack
from oneloop.records import Pair
from oneloop.runtime import ranks
from oneloop.runtime.errors import UserError, brief

# Each one's module, and the major compute capabilities that torch runs it on.
NEWER_KERNELS = {"FA3": ("flash_attn_interface", (9,)), "FA4": ("flash_attn.cute", (9, 10))}
# The logits' distance from the stock model's, relative to their spread.
TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.1}
MODEL_ERRORS = (
    AttributeError,
    IndexError,
    KeyError,
    RuntimeError,
    TypeError,
    ValueError,
)  # of a call that it cannot take


@torch.no_grad()
def choose_backend(network: Network, wanted: str) -> None:
    """Set `network.attn_backend` and `scan_kernel`, and `attn_note` to why faster ones were passed over. Collective."""
    config = network.model.config
    text, asked, notes = config.get_text_config(), ProbeResult([], 0, []), list[str]()
    # transformers' SDPA leaves out soft-capping.
    stock = attention.EAGER if getattr(text, "attn_logit_softcapping", None) else text._attn_implementation

    def use(backend: str) -> None:
        network.attn_backend = backend
        config._attn_implementation = stock if backend == "padded" else attention.IMPLEMENTATION

    def read_head() -> None:
        network.logit_rule = read_logit_rule(network.model, network.device)

    def watch_layers() -> str | None:
        nonlocal asked
        asked = packable.watch_a_pass(network)
        return packable.by_its_pass(network.model, asked)

    def why_not_packed() -> str | None:
        flaw = packable.by_its_config(network.model) or _attempt(network, read_head)
        if flaw:
            return flaw
        use("sdpa")
        return _attempt(network, watch_layers) or _distance(network, expected)

    use("padded")
    with _without_advice_on_kernels():
        expected, packs = _stock_logits(network), wanted != "padded"
        flaw = why_not_packed() if packs else None
    if packs:
        notes += [flaw] if flaw else []
        for backend in [] if flaw else _candidates(network, wanted, notes):
            use(backend)
            if backend == "varlen" and _try_newer_kernels(network, expected, asked, notes):
                flaw = None
                break
            if backend == "sdpa" or not (flaw := _mismatch(network, expected, asked)):
                flaw = None
                break
            notes.append(f"{backend}: {flaw}")
        if flaw and wanted != "auto":
            raise UserError(f"train.attention: {wanted} cannot serve {network.spec.name}: {flaw}. Use auto.")
        if flaw:
            use("padded")
    if network.attn_backend != "padded":
        if network.shapes.has_wide_heads and network.attn_backend != "sdpa":
            notes.append(f"sdpa in the layers with heads of over {varlen.WIDEST_HEAD}")
        notes += [_try_fla(network, expected, asked)] if asked.states else []
        if flaw := _try_skipping(network, expected):
            notes.append(f"the last layer computes every position, since {flaw}")
    network.attn_note = "; ".join(notes)


@contextmanager
def _without_advice_on_kernels() -> Iterator[None]:
    """transformers says once that its recurrent layers are slow. That is true only if the run goes on to use them."""
    logger = logging.get_logger("transformers.integrations.hub_kernels")
    logger.disabled = True
    yield
    logger.disabled = False
    logging.warning_once.cache_clear()


def _stock_logits(network: Network) -> Tensor:
    try:
        logits, cut_short = _probe(network), _probe(network, first_tokens=3)
    except MODEL_ERRORS as error:
        if isinstance(error, torch.OutOfMemoryError | torch.distributed.DistError):
            raise
        raise UserError(f"{network.spec.name} does not run on text alone in transformers ({brief(error)}).") from None
    is_noisy = network.shapes.has_experts and network.dtype != torch.float32  # rounding may pick other experts
    if not is_noisy and relative(cut_short, logits[:3]) > TOLERANCE[network.dtype]:
        raise UserError(f"{network.spec.name} is not causal: its logits depend on what follows, or are random.")
    return logits


def _attempt(network: Network, one_pass: Callable[[], str | None]) -> str | None:
    """Run one pass of the model, and return the flaw that it found or raised on any rank. Collective."""
    with network.for_a_probe():
        try:
            flaw = one_pass()
        except NotImplementedError as error:
            flaw = str(error)
        except MODEL_ERRORS as error:
            if isinstance(error, torch.OutOfMemoryError | torch.distributed.DistError):
                raise
            flaw = f"the packed pass raises {brief(error)}"
    return ranks.first_of_any(flaw)


def _try_skipping(network: Network, expected: Tensor) -> str | None:
    """Turn on what last_layer.py does, or say why not."""
    if parts.layer_types(network.model)[-1] not in ("full_attention", "sliding_attention"):
        return "it is no attention layer"
    network.skips_inner = True
    flaw = _distance(network, expected)
    network.skips_inner = not flaw
    return flaw and f"otherwise {flaw}"


def _try_fla(network: Network, expected: Tensor, asked: ProbeResult) -> str:
    """Turn on flash-linear-attention, or say why not."""
    flaw = ranks.first_of_any(scan.why_not_fla(network.device.type == "cuda", network.dtype == torch.bfloat16))
    if not flaw:
        network.scan_kernel = "fla"
        flaw = ranks.first_of_any(_fla_fails_alone(network, asked)) or _distance(network, expected)
    network.scan_kernel = "torch" if flaw else "fla"
    return f"recurrence in plain torch: {flaw}" if flaw else "recurrence through flash-linear-attention"


def _fla_fails_alone(network: Network, asked: ProbeResult) -> str | None:
    """With a backward pass, and a state that one segment hands to another."""
    rows, (heads, key_size, value_size) = pack([([0], [1, 0]), ([0], [2, 0])], True, network.device), asked.states[0]
    key, value, gate = (
        torch.zeros(3, heads, *size, dtype=network.dtype, device=network.device, requires_grad=True)
        for size in ([key_size], [value_size], [])
    )
    is_delta_rule = any(layer.is_delta_rule for layer in network.shapes.recurrent)
    try:
        with torch.enable_grad():
            inputs = scan.ScanInputs(key, key, value, gate.float(), gate if is_delta_rule else None, 1.0, is_delta_rule)
            scan.Fla(rows.segments, network.device)(inputs, [])[0].sum().backward()
    except Exception as error:
        return brief(error)
    return None


def _candidates(network: Network, wanted: str, notes: list[str]) -> list[str]:
    if wanted != "auto":
        return [wanted]
    if network.device.type != "cuda":
        return ["sdpa"]
    if network.dtype != torch.bfloat16:
        notes.append("FlashAttention needs bf16")
        return ["sdpa"]
    flash = _on_all_ranks(["flash-attn"] if importlib.util.find_spec("flash_attn") else [])
    if _on_all_ranks(_newer_kernels(network.device)):
        return ["varlen", *flash, "sdpa"]
    return [*flash, "varlen", "sdpa"]


def _on_all_ranks(kernels: list[str]) -> list[str]:
    """Nodes may differ in their GPUs and in what is installed. Collective."""
    of_each_rank = ranks.all_gather(kernels)
    return [name for name in kernels if all(name in of_a_rank for of_a_rank in of_each_rank)]


def _newer_kernels(device: torch.device) -> list[str]:
    """Those that are installed and serve this GPU. torch's varlen_attn uses one only once it is activated."""
    major = torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else 0
    return [name for name, (module, majors) in NEWER_KERNELS.items() if major in majors and _is_installed(module)]


def _is_installed(module: str) -> bool:
    """Without importing its package, which may fail."""
    package, _, part = module.partition(".")
    spec = importlib.util.find_spec(package)
    return bool(spec and (not part or any(Path(path, part).is_dir() for path in spec.submodule_search_locations or ())))


def _try_newer_kernels(network: Network, expected: Tensor, asked: ProbeResult, notes: list[str]) -> bool:
    for name in _on_all_ranks(_newer_kernels(network.device)):
        error_here = _activation_error(name)
        flaw = ranks.first_of_any(error_here) or _mismatch(network, expected, asked)
        if not flaw:
            return True
        notes.append(f"{name}: {flaw}")
        if not error_here:
            torch.nn.attention.restore_flash_attention_impl()
    return False


def _activation_error(name: str) -> str | None:
    try:
        torch.nn.attention.activate_flash_attention_impl(name)
    except Exception as error:
        return brief(error)
    return None


def probe_rows(network: Network) -> list[Pair]:
    """A few rows of random tokens, two of which share a prompt."""
    ids = torch.randint(network.spec.vocab_size, (32,), generator=torch.Generator().manual_seed(0)).tolist()
    return [(ids[:9], ids[9:15]), (ids[:9], ids[15:19]), (ids[19:26], ids[26:])]


def _probe(network: Network, first_tokens: int = 0) -> Tensor:
    """The centred logits of the probe's rows. Or only the first row's first."""
    pairs = probe_rows(network)
    if first_tokens:
        prompt, completion = pairs[0]
        pairs = [(prompt, completion[:first_tokens])]
    logits = network.forward_packed(pairs, lambda states, head: head(states))
    return logits - logits.mean(-1, keepdim=True)


def _mismatch(network: Network, expected: Tensor, asked: ProbeResult) -> str | None:
    """Why the attention kernel cannot serve this model. Collective."""
    return ranks.first_of_any(_kernel_fails_alone(network, asked)) or _distance(network, expected)


def _kernel_fails_alone(network: Network, asked: ProbeResult) -> str | None:
    """With grouped heads and a backward pass: some releases have only a forward pass for a GPU."""
    (call,) = varlen.calls_for(pack([FILLER], False, network.device).segments, network.device)
    kinds = {(rule.softcap, rule.sinks_H is not None, keys, values) for rule, keys, values in asked.attention}
    for softcap, has_sinks, key_size, value_size in (kind for kind in kinds if kind[2] <= varlen.WIDEST_HEAD):
        query, key, value, sinks = (
            torch.zeros(shape, dtype=network.dtype, device=network.device, requires_grad=True)
            for shape in ((2, 2, key_size), (2, 1, key_size), (2, 1, value_size), (2,))
        )
        rule = varlen.AttentionArgs(0, 1.0, None, softcap, sinks if has_sinks else None)
        try:
            with torch.enable_grad():
                output = varlen.KERNELS[network.attn_backend](query, key, value, call, rule)
                output.backward(torch.ones_like(output))
        except Exception as error:
            return brief(error)
    return None


def _distance(network: Network, expected: Tensor) -> str | None:
    """Say so if the packed pass, as it is set up now, does not give the stock model's logits. Collective."""

    def compare() -> str | None:
        distance = _relative_here(_probe(network), expected)
        if distance <= TOLERANCE[network.dtype]:
            return None
        return f"packed logits differ from the stock model's by {distance:.1%}"

    return _attempt(network, compare)


def relative(actual: Tensor, expected: Tensor) -> float:
    """Rank 0's, so that all ranks decide alike."""
    return ranks.all_gather(_relative_here(actual, expected))[0]


def _relative_here(actual: Tensor, expected: Tensor) -> float:
    return float((actual - expected).norm() / expected.norm().clamp(min=1e-12))

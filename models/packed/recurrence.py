"""Convolutions and recurrent layers (gated delta rule, Mamba-2) over a packed sequence, in unmodified models.

transformers has no interface for these as it has for attention. But its models all call a few functions of the same
names, which it swaps for CUDA kernels itself. `patch_recurrent_functions` replaces each with a function that calls the
original, unless the running layer was called with a `recur` keyword argument. Projections, gates and norms stay the
layer's own. packing.py explains packs and segments.

Shapes: B batch, L length, N packed tokens, P rows, X channels, R earlier tokens that a convolution reads, H heads,
K key size, V value size.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import ACT2FN

from oneloop.models.packed import scan
from oneloop.models.packed.packing import Pack
from oneloop.runtime.ranks import upload


class Filter(NamedTuple):
    """The parameters of a causal depthwise convolution."""

    weight: Tensor  # [X, kernel size]
    bias: Tensor | None
    dilation: int

    @property
    def reach(self) -> int:
        """The number of earlier tokens that the convolution spans."""
        return (self.weight.shape[1] - 1) * self.dilation


class Recur(Protocol):
    """Computes a model's convolutions and recurrences. Both methods take all tokens of a batch end to end."""

    def convolve(self, inputs_NX: Tensor, filter: Filter) -> Tensor:
        """Return the causal depthwise convolution of inputs [tokens, channels], within each sequence."""

    def scan(self, inputs: scan.ScanInputs) -> Tensor:
        """Run a linear recurrence (gated delta rule or Mamba-2), and return its output [tokens, heads, value size]."""


_current_recur: ContextVar[Recur | None] = ContextVar("recur", default=None)  # that of the layer that is running


def _convolution(
    recur: Recur,
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **_: Any,
) -> Tensor:
    """Stand in for transformers' `causal_conv1d_fn`: apply a causal depthwise convolution, and then any activation.

    `recur.convolve` computes the convolution, and knows where each sequence begins. The input and the output are
    [batch, channels, length].
    """
    inputs_BLX = hidden_states.mT
    output_NX = recur.convolve(inputs_BLX.flatten(0, 1).to(weight.dtype), Filter(weight, bias, dilation))
    if activation:
        output_NX = ACT2FN[activation](output_NX)
    return output_NX.view(inputs_BLX.shape).mT.to(hidden_states.dtype)


def _delta_rule(
    recur: Recur,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, None]:
    """Stand in for transformers' `torch_chunk_gated_delta_rule`. Return the output, and None for the final state.

    `recur.scan` computes the gated delta rule, and knows where each sequence begins. `g` is the logarithm of the decay.
    """
    inputs = scan.ScanInputs(
        query_NHK=query.flatten(0, 1),
        key_NHK=key.flatten(0, 1),
        value_NHV=value.flatten(0, 1),
        g_NH=g.flatten(0, 1),
        beta_NH=beta.flatten(0, 1),
        scale=key.shape[-1] ** -0.5,
        normalizes=use_qk_l2norm_in_kernel,
    )
    return recur.scan(inputs).reshape(value.shape), None


def _mamba2(
    recur: Recur,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, torch.inf),
    **_: Any,
) -> Tensor:
    """Stand in for transformers' `mamba2_chunk_scan`, and return the Mamba-2 output with its skip connection `D`.

    `recur.scan`, which knows where each sequence begins, computes it as linear attention. C is the query, B is the key,
    and the time step `dt` scales the value and the decay.
    """
    dt = dt.float()
    if dt_bias is not None:
        dt = dt + dt_bias
    if dt_softplus:
        dt = F.softplus(dt)
    dt = dt.clamp(*dt_limit)
    value = hidden_states * dt[..., None]
    log_decay = A * dt
    query_NHK, key_NHK, value_NHV, g_NH = (tensor.flatten(0, 1) for tensor in (C, B, value, log_decay))
    inputs = scan.ScanInputs(query_NHK, key_NHK, value_NHV, g_NH, beta_NH=None, scale=1.0, normalizes=False)
    output = recur.scan(inputs).reshape(hidden_states.shape)
    return output if D is None else output + D[:, None] * hidden_states


REPLACEMENTS: dict[str, Callable[..., Any]] = {
    "causal_conv1d_fn": _convolution,
    "torch_chunk_gated_delta_rule": _delta_rule,
    "mamba2_chunk_scan": _mamba2,
}


def patch_recurrent_functions(model: nn.Module) -> bool:
    """Monkey-patch the convolution, gated delta rule and Mamba-2 functions in this model's transformers modules.

    The patched functions support packed sequences, and otherwise call the originals. Return whether the modules define
    any such function.
    """
    sources = {type(module).__module__ for module in model.modules()}
    found = [(source, name) for source in sources for name in REPLACEMENTS if hasattr(sys.modules[source], name)]
    for source, name in found:
        _patch_once(source, name)
    return bool(found)


@functools.cache
def _patch_once(source: str, name: str) -> None:
    """Monkey-patch transformers' convolution or recurrence function `name` in the Python module `source`.

    If the running layer was called with a `recur` argument, the new function computes through that object, which
    supports packed sequences. Otherwise it calls the original, and on the CPU or in fp32 the original's plain torch
    version.
    """
    original = getattr(sys.modules[source], name)

    @torch.compiler.disable  # As for attention, a pack's shapes differ every time.
    def dispatch(*args: Any, **kwargs: Any) -> Any:
        recur = _current_recur.get()
        if recur is not None:
            return REPLACEMENTS[name](recur, *args, **kwargs)
        # transformers takes any kernel that is installed. Those kernels need a GPU, and there round fp32 to TF32.
        first_tensor = (*args, *kwargs.values())[0]
        if first_tensor.is_cuda and first_tensor.dtype != torch.float32:
            return original(*args, **kwargs)
        return inspect.unwrap(original)(*args, **kwargs)

    setattr(sys.modules[source], name, dispatch)


def taking_recur(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a layer's `forward` to take a keyword argument `recur`, which computes its convolutions and recurrences.

    The wrapper holds `recur` in a context variable during the call, where the patched transformers functions find it.
    Some layers, such as LFM2's, would not pass the argument on.
    """

    def forward_with_recur(*args: Any, recur: Recur | None = None, **kwargs: Any) -> Any:
        token = _current_recur.set(recur)
        try:
            return forward(*args, **kwargs)
        finally:
            _current_recur.reset(token)

    return forward_with_recur


class _ConvolutionLayout(NamedTuple):
    """Indices for convolving a pack as one longer sequence, in which each segment follows its R preceding tokens."""

    sources: Tensor  # for each token of that sequence, its index in the pack. Indices from N on precede a root.
    outputs_N: Tensor  # for each token of the pack, its index in the convolution's output
    last_PR: Tensor  # for each row, the indices in that sequence of its last R tokens


class PackedRecurrence:
    """Computes convolutions and recurrences over one pack. Each segment continues from its parent's last state.

    If it `remembers`, it collects in `windows` and `states` what decoding needs to continue each row, in the order in
    which the layers call. With `before`, the pack's roots continue from those windows and states, and not from zeros.
    """

    def __init__(
        self, pack: Pack, kernel: str, remembers: bool = False, before: "RecurrentCache | None" = None
    ) -> None:
        """Prepare to compute convolutions and linear recurrences on a packed sequence. `kernel` is "torch" or "fla".

        If `remembers`, each sample's last convolution inputs and recurrent states are collected for decoding. `before`
        has such inputs and states for the sequences to start from, in place of zeros.
        """
        self.pack = pack
        self.kernel = kernel
        self.remembers = remembers
        self.before = before
        self.windows: list[Tensor] = []  # each convolution's last inputs, [P, R, X]
        self.states: list[Tensor] = []  # each recurrence's last states, [P, H, K, V]
        self._layouts_by_reach: dict[int, _ConvolutionLayout] = {}

    def convolve(self, inputs_NX: Tensor, filter: Filter) -> Tensor:
        """Return the causal depthwise convolution of packed inputs [tokens, channels], within each sample's sequence.

        A sequence is preceded by zeros, or by the cached inputs in `self.before`. If `self.remembers`, each sample's
        last inputs are also appended to `self.windows`, for decoding.
        """
        if filter.reach not in self._layouts_by_reach:
            self._layouts_by_reach[filter.reach] = self._build_layout(filter.reach)
        layout = self._layouts_by_reach[filter.reach]
        if self.before:
            inputs = torch.cat([inputs_NX, self.before.windows[len(self.windows)].flatten(0, 1)])
        else:
            inputs = F.pad(inputs_NX, (0, 0, 0, 1))  # This appends one token of zeros.
        inputs = inputs.index_select(0, layout.sources)
        if self.remembers:
            self.windows.append(inputs[layout.last_PR])
        # The inputs are convolved as a channels-last image of height 1, which is how they lie in memory.
        image = inputs[None, None].permute(0, 3, 1, 2)
        weight = filter.weight[:, None, None]
        output = F.conv2d(image, weight, filter.bias, dilation=(1, filter.dilation), groups=len(weight))
        return output.squeeze(0).squeeze(1).T.index_select(0, layout.outputs_N)

    def scan(self, inputs: scan.ScanInputs) -> Tensor:
        """Run a linear recurrence along each sample of the packed sequence, and return [tokens, heads, value size].

        A sequence starts from zeros, or from the cached state in `self.before`. If `self.remembers`, each sample's
        final state is also appended to `self.states`, for decoding.
        """
        initial_states = self.before.states[len(self.states)] if self.before else None
        last_spans = self._last_spans()
        output, last_states = self._scan_kernel(inputs, last_spans, initial_states)
        if self.remembers:
            self.states.append(torch.stack([last_states[span] for span in last_spans]))
        return output

    def _last_spans(self) -> list[range]:
        """Return the index range of each sample's last prefix-tree node, or [] if no final states are kept."""
        return [path[-1] for path in self.pack.paths] if self.remembers else []

    @functools.cached_property
    def _scan_kernel(self) -> Any:
        """The callable that runs a linear recurrence on the packed sequence, in torch or flash-linear-attention."""
        return scan.KERNELS[self.kernel](self.pack.segments, self.pack.tokens_N.device)

    def _build_layout(self, reach: int) -> _ConvolutionLayout:
        """Return the indices with which one plain causal convolution covers a packed sequence, without mixing samples.

        `reach` is the number of earlier tokens that the convolution reads. The result has three index tensors:

        1. One gathers a longer input, in which each node of the prefix tree follows its `reach` tokens of left context.
           A root's context is zeros, or the cached inputs in `self.before`.
        2. One finds each packed token in the convolution's output.
        3. One finds each sample's last `reach` inputs. It is empty unless they are cached for decoding.
        """
        num_tokens = len(self.pack.positions)
        sources: dict[range, np.ndarray] = {}  # for each segment, the R tokens before it and then its own
        ends: dict[range, int] = {}  # where each segment ends in the longer sequence
        outputs = []
        length = 0
        num_roots = 0
        for (*ancestors, span), _ in self.pack.segments:
            if ancestors:
                parent_sources = sources[ancestors[-1]]
                preceding = parent_sources[len(parent_sources) - reach :]
            elif self.before:  # `convolve` appends each root's window behind the pack's tokens.
                preceding = num_tokens + num_roots * reach + np.arange(reach)
                num_roots += 1
            else:  # `convolve` appends one token of zeros.
                preceding = np.full(reach, num_tokens)
            sources[span] = np.concatenate([preceding, np.arange(span.start, span.stop)])
            outputs.append(np.arange(length, length + len(span)))
            length += len(sources[span])
            ends[span] = length
        row_ends_P = np.array([ends[span] for span in self._last_spans()], int)
        device = self.pack.tokens_N.device
        return _ConvolutionLayout(
            sources=upload(np.concatenate(list(sources.values())), device),
            outputs_N=upload(np.concatenate(outputs), device),
            last_PR=upload(row_ends_P[:, None] + np.arange(-reach, 0), device),
        )


class RecurrentCache:
    """The recurrent layers' cache during decoding. It computes their output for one new token of each sample.

    The layers call in the same order in every step. So each call takes the first entry of `windows` or `states`, and
    moves it to the end.
    """

    def __init__(self, windows: list[Tensor], states: list[Tensor]) -> None:
        """Store the decoding cache: each convolution's last inputs (`windows`) and each recurrent layer's `states`."""
        self.windows = windows  # each convolution's last inputs, [B, R, X]
        self.states = states  # each recurrence's states, [B, H, K, V]

    @staticmethod
    def joined(caches: Sequence["RecurrentCache"]) -> "RecurrentCache":
        """Return one cache with the convolution inputs and recurrent states of these caches, joined along the batch."""
        windows = [torch.cat(layer) for layer in zip(*(cache.windows for cache in caches), strict=True)]
        states = [torch.cat(layer) for layer in zip(*(cache.states for cache in caches), strict=True)]
        return RecurrentCache(windows, states)

    def row(self, index: int) -> "RecurrentCache":
        """Return a copy of one sample's cached convolution inputs and recurrent states, as a batch of one."""
        windows = [window[index, None].clone() for window in self.windows]
        states = [state[index, None].clone() for state in self.states]
        return RecurrentCache(windows, states)

    def keep(self, rows_B: Tensor) -> None:
        """Reduce the cache, in place, to the samples at these batch indices. A repeated index gets a copy each time."""
        for tensors in (self.windows, self.states):
            for layer, tensor in enumerate(tensors):
                tensors[layer] = tensor.index_select(0, rows_B)

    def convolve(self, inputs_NX: Tensor, filter: Filter) -> Tensor:
        """Return the next layer's causal convolution for one new token of each sample, and update its cached inputs.

        The cached window drops its oldest token and gains the new one. It then moves from the front of `self.windows`
        to the end, so that the next call serves the next layer.
        """
        window = torch.cat([self.windows.pop(0), inputs_NX[:, None]], 1)
        self.windows.append(window[:, 1:])
        output = (window[:, :: filter.dilation].float() * filter.weight.T.contiguous()).sum(1)
        if filter.bias is not None:
            output = output + filter.bias
        return output.to(inputs_NX.dtype)

    def scan(self, inputs: scan.ScanInputs) -> Tensor:
        """Advance the next layer's recurrent state in place by one token of each sample, and return the output.

        The state moves from the front of `self.states` to the end, so that the next call serves the next layer.
        """
        state = self.states.pop(0)
        self.states.append(state)
        return scan.step(state, inputs)

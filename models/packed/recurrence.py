"""Convolutions and recurrences over a pack, plugged into stock models.

transformers has no interface for them as it has for attention. But its models all call a few functions of the same
names, which it swaps for CUDA kernels itself. Each gets a stand-in, which is the original unless the layer that is
running was called with a `recur` keyword argument. Projections, gates and norms stay the stock layer's.

Shapes: B batch, L length, N packed tokens, P rows, X channels, R tokens that a convolution reaches back.
"""

import functools
import inspect
import itertools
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
    """A causal convolution of each channel on its own."""

    weight: Tensor  # [X, taps]
    bias: Tensor | None
    dilation: int

    @property
    def reach(self) -> int:
        return (self.weight.shape[1] - 1) * self.dilation


class Recur(Protocol):
    """Both take the tokens of all of a batch end to end."""

    def convolve(self, inputs_NX: Tensor, filter: Filter) -> Tensor: ...

    def scan(self, inputs: scan.ScanInputs) -> Tensor: ...


_running: ContextVar[Recur | None] = ContextVar("recur", default=None)


def _convolution(
    recur: Recur,
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **_: Any,
) -> Tensor:
    inputs_BLX = hidden_states.mT
    output_NX = recur.convolve(inputs_BLX.flatten(0, 1).to(weight.dtype), Filter(weight, bias, dilation))
    output_NX = ACT2FN[activation](output_NX) if activation else output_NX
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
    query_NHK, key_NHK, value_NHV, g_NH, beta_NH = (tensor.flatten(0, 1) for tensor in (query, key, value, g, beta))
    inputs = scan.ScanInputs(
        query_NHK, key_NHK, value_NHV, g_NH, beta_NH, key.shape[-1] ** -0.5, use_qk_l2norm_in_kernel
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
    """As linear attention: C is the query, B the key, and the step `dt` scales both the value and the decay."""
    dt = dt.float() if dt_bias is None else dt.float() + dt_bias
    dt = (F.softplus(dt) if dt_softplus else dt).clamp(*dt_limit)
    query_NHK, key_NHK, value_NHV, g_NH = (t.flatten(0, 1) for t in (C, B, hidden_states * dt[..., None], A * dt))
    output = recur.scan(scan.ScanInputs(query_NHK, key_NHK, value_NHV, g_NH, None, 1.0, False)).reshape(
        hidden_states.shape
    )
    return output if D is None else output + D[:, None] * hidden_states


STAND_INS: dict[str, Callable[..., Any]] = {
    "causal_conv1d_fn": _convolution,
    "torch_chunk_gated_delta_rule": _delta_rule,
    "mamba2_chunk_scan": _mamba2,
}


def plug_into(layers: nn.Module) -> bool:
    """Whether these layers' code has any such function."""
    sources = {type(module).__module__ for module in layers.modules()}
    found = [(source, name) for source in sources for name in STAND_INS if hasattr(sys.modules[source], name)]
    for source, name in found:
        _replace(source, name)
    return bool(found)


@functools.cache
def _replace(source: str, name: str) -> None:
    original = getattr(sys.modules[source], name)

    @torch.compiler.disable  # as attention is
    def dispatch(*args: Any, **kwargs: Any) -> Any:
        if (recur := _running.get()) is not None:
            return STAND_INS[name](recur, *args, **kwargs)
        # transformers takes any kernel that is installed. Those need a GPU, and there round fp32 to TF32.
        first = next(iter((*args, *kwargs.values())))
        suits_kernels = first.is_cuda and first.dtype != torch.float32
        return (original if suits_kernels else inspect.unwrap(original))(*args, **kwargs)

    setattr(sys.modules[source], name, dispatch)


def taking_recur(forward: Callable[..., Any]) -> Callable[..., Any]:
    """A layer's `forward`. LFM2's would not hand the argument on."""

    def wrapped(*args: Any, recur: Recur | None = None, **kwargs: Any) -> Any:
        token = _running.set(recur)
        try:
            return forward(*args, **kwargs)
        finally:
            _running.reset(token)

    return wrapped


class PackedRecurrence:
    """A `Recur`. If it `remembers`, it lists where each row ends, in the order of the calls.

    With `before`, the pack's roots go on from those windows and states.
    """

    def __init__(self, pack: Pack, kernel: str, remembers: bool = False, before: "Stepping | None" = None) -> None:
        self.pack, self.kernel, self.remembers, self.before = pack, kernel, remembers, before
        self.windows: list[Tensor] = []  # each convolution's last inputs, [P, R, X]
        self.states: list[Tensor] = []  # each scan's, [P, heads, key size, value size]
        self._layouts: dict[int, list[Tensor]] = {}

    def convolve(self, inputs_NX: Tensor, filter: Filter) -> Tensor:
        if filter.reach not in self._layouts:
            self._layouts[filter.reach] = self._layout(filter.reach)
        spread, own_N, last_PR = self._layouts[filter.reach]
        earlier = self.before.windows[len(self.windows)].flatten(0, 1) if self.before else None
        inputs = F.pad(inputs_NX, (0, 0, 0, 1)) if earlier is None else torch.cat([inputs_NX, earlier])
        inputs = inputs.index_select(0, spread)
        if self.remembers:
            self.windows.append(inputs[last_PR])
        # As an image of one row with its channels last, which is how they lie in memory.
        image, weight = inputs[None, None].permute(0, 3, 1, 2), filter.weight[:, None, None]
        output = F.conv2d(image, weight, filter.bias, dilation=(1, filter.dilation), groups=len(weight))
        return output.squeeze(0).squeeze(1).T.index_select(0, own_N)

    def scan(self, inputs: scan.ScanInputs) -> Tensor:
        wanted = [path[-1] for path in self.pack.paths if self.remembers]
        output, last = self._scan(inputs, wanted, self.before and self.before.states[len(self.states)])
        if self.remembers:
            self.states.append(torch.stack([last[segment] for segment in wanted]))
        return output

    @functools.cached_property
    def _scan(self) -> Any:
        return scan.KERNELS[self.kernel](self.pack.segments, self.pack.tokens_N.device)

    def _layout(self, reach: int) -> list[Tensor]:
        """One sequence in which each segment follows the R tokens before it on its path, or zeros.

        Returns that sequence's tokens, where the pack's are in its convolution, and where each row's last R are in it.
        """
        zeros, runs, ends = np.full(reach, len(self.pack.positions)), dict[range, np.ndarray](), dict[range, int]()
        own, length = [], 0
        roots = (zeros + (root * reach + np.arange(reach)) * bool(self.before) for root in itertools.count())
        for (*ancestors, segment), _ in self.pack.segments:
            before = runs[ancestors[-1]] if ancestors else next(roots)
            runs[segment] = np.concatenate([before[len(before) - reach :], np.arange(segment.start, segment.stop)])
            own.append(np.arange(length, length + len(segment)))
            length = ends[segment] = length + len(runs[segment])
        last = np.array([ends[path[-1]] for path in self.pack.paths if self.remembers], int)[:, None] + np.arange(
            -reach, 0
        )
        indices = np.concatenate(list(runs.values())), np.concatenate(own), last
        return [upload(index, self.pack.tokens_N.device) for index in indices]


class Stepping:
    """A `Recur` for one token of each sample, which goes on from its prompt's windows and states."""

    def __init__(self, windows: list[Tensor], states: list[Tensor]) -> None:
        self.windows, self.states = windows, states

    @staticmethod
    def joined(parts: Sequence["Stepping"]) -> "Stepping":
        sides = [part.windows for part in parts], [part.states for part in parts]
        return Stepping(*([torch.cat(own) for own in zip(*side, strict=True)] for side in sides))

    def row(self, number: int) -> "Stepping":
        return Stepping(*([own[number, None].clone() for own in held] for held in (self.windows, self.states)))

    def keep(self, rows_B: Tensor) -> None:
        """Each of these rows gets a copy of its own."""
        for held in (self.windows, self.states):
            for number, tensor in enumerate(held):
                held[number] = tensor.index_select(0, rows_B)

    def convolve(self, inputs_NX: Tensor, filter: Filter) -> Tensor:
        window = torch.cat([self.windows.pop(0), inputs_NX[:, None]], 1)
        self.windows.append(window[:, 1:])  # layers call in the same order in every step
        output = (window[:, :: filter.dilation].float() * filter.weight.T.contiguous()).sum(1)
        return (output if filter.bias is None else output + filter.bias).to(inputs_NX.dtype)

    def scan(self, inputs: scan.ScanInputs) -> Tensor:
        self.states.append(self.states.pop(0))
        return scan.step(self.states[-1], inputs)

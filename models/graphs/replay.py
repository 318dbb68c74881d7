"""`train.cuda_graph`: capture the model's forward and backward pass once for each size of pack, and replay them.

A small micro-batch takes Python far longer to launch than the GPU to compute. A replay launches it in one call. The
graphs reach from token ids to final states. The head and the loss stay outside, so every objective works as it is, and
so do FSDP's collectives, so each rank captures and replays on its own.

No graph is trusted untried. It is captured on a pack that is all padding, and must then give the eager gradient on a
real one. If it does not, or cannot be captured, this rank runs eagerly from then on and says why.

Shapes: N padded tokens, T completion tokens, W model width.
"""

import functools
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor
from tqdm import tqdm

from oneloop.models import parts
from oneloop.models.flat_weights import ParameterSlots
from oneloop.models.graphs.fixed_shapes import HEADROOM, FixedShapeAttention, PackSize, Padded, Sizes, pad, smallest_for
from oneloop.models.graphs.recorded_graphs import RecordedGraphs
from oneloop.models.network import FLAT, Network
from oneloop.models.packed import varlen
from oneloop.models.packed.attn_backend import TOLERANCE, probe_rows
from oneloop.models.packed.packing import Pack, pack
from oneloop.runtime import ranks
from oneloop.runtime.errors import brief

T = TypeVar("T")
# Reasons for running without graphs. The plan foresees them where it can.
ON_PADDED_ROWS = "the stock model on padded rows has no fixed shapes"
WITHOUT_FLASH = "without FlashAttention, a pass of fixed shapes would score every key"


def start_replay(network: Network, is_forced: bool) -> None:
    """Set `network.replay` if a trial graph gives the eager gradient on all ranks. Or else note why not. Collective."""
    replay = None
    if network.attn_backend == "padded":
        flaw: str | None = ON_PADDED_ROWS
    elif (network.attn_backend == "sdpa" or network.shapes.has_wide_heads) and not is_forced:
        flaw = WITHOUT_FLASH
    else:
        replay, rows = Replay(network), pack(probe_rows(network), True, network.device)
        trial = functools.partial(replay.capture, rows, PackSize.of(rows).with_room(HEADROOM))
        flaw = ranks.first_of_any(network(trial))
        replay.drop_graphs()
    if flaw:
        network.choices = replace(network.choices, replay_tokens=0, why_no_replay=flaw)
    else:
        network.replay = replay


@dataclass(frozen=True)
class Graphs:
    """Those of one size, with the tensors that they read and write."""

    inputs: Padded
    forward: Callable[[], None]
    states_NW: Tensor
    states_gradient_NW: Tensor
    backward: Callable[[], None]


class Replay:
    """Its methods run within a pass of the network, while FSDP holds the trained weights gathered."""

    def __init__(self, network: Network) -> None:
        self.network, self.sizes = network, Sizes(network.choices.replay_tokens)
        self._slots = ParameterSlots(network, _trained_below_the_head(network))
        # FSDP gathers to a new address each time, so the graphs of all sizes read and write these copies.
        self._weights = {
            name: torch.empty(weight.shape, dtype=network.dtype, device=network.device)
            for name, weight in self._slots.read().items()
        }
        self._gradients = [torch.empty_like(weight) for weight in self._weights.values()]
        self._graphs: dict[PackSize, Graphs] = {}
        self._recorder: CudaGraphs | RecordedGraphs | None = None
        self._has_failed = False
        self.forward_passes = 0

    def size_for(self, rows: Pack, may_capture: bool) -> PackSize | None:
        """The size whose graphs serve this pack, or None if it has to run eagerly."""
        if self._has_failed:
            return None
        if not may_capture:
            return smallest_for(PackSize.of(rows), self._graphs)
        size = self.sizes.choose(PackSize.of(rows))
        flaw = self.capture(rows, size) if size and size not in self._graphs else None
        if flaw:
            tqdm.write(f"warning: rank {ranks.rank()} runs without CUDA graphs from now on, since {flaw}.")
            self._has_failed = True
            self.drop_graphs()
            return None
        return size

    def picked_states(self, rows: Pack, size: PackSize) -> Tensor:
        """As `Network.picked_states`, with a gradient."""
        return self._replay(rows, size, list(self._slots.read().values()))

    @torch.enable_grad()
    def capture(self, rows: Pack, size: PackSize) -> str | None:
        """Capture the graphs of a size, and try them on this pack. Returns what is wrong with them.

        The states are held to the usual pass. The gradient is held to an eager pass over the same padding, since in
        bf16 other shapes alone move a pretrained model's gradient by 5%, which is too near the limit.
        """
        if self._graphs and size.tokens > max(self._graphs).tokens:
            self.drop_graphs()  # smaller graphs fit into a larger one's memory, but only if they are captured after it
        weights = {name: weight.detach().requires_grad_() for name, weight in self._slots.read().items()}
        leaves = list(weights.values())
        try:
            with self._using(weights):
                with torch.no_grad():
                    usual_states_TW = self.network.picked_states(rows)
                padded_states_NW = fixed_pass(self.network, pad(rows, size, self.network.device), size.longest)
                expected = [usual_states_TW, *_gradients(padded_states_NW.index_select(0, rows.picks_T), leaves)]
            self._graphs[size] = self._capture_on_padding(size, leaves)
            states_TW = self._replay(rows, size, leaves)
            actual = [states_TW.detach(), *_gradients(states_TW, leaves)]
            distance = float(torch.stack(list(map(_relative, actual, expected))).max())
        except Exception as error:
            assert self.network.flat
            self.network.flat.put_shards_back()  # as the backward pass would have
            return f"the pass cannot be captured ({brief(error)})"
        if distance <= TOLERANCE[self.network.dtype]:
            return None
        return f"a replay differs from the eager pass by {distance:.1%}, as it would if the model read the host"

    def drop_graphs(self) -> None:
        self._graphs, self._recorder = {}, None
        torch.cuda.empty_cache()

    def _capture_on_padding(self, size: PackSize, weights: Sequence[Tensor]) -> Graphs:
        device = self.network.device
        self._recorder = self._recorder or (CudaGraphs() if device.type == "cuda" else RecordedGraphs())
        inputs = pad(None, size, device)
        self.load_weights(weights)

        def forward() -> tuple[Tensor, list[Tensor]]:
            leaves = {name: weight.detach().requires_grad_() for name, weight in self._weights.items()}
            with self._using(leaves):
                return fixed_pass(self.network, inputs, size.longest), list(leaves.values())

        def backward(states_NW: Tensor, leaves: list[Tensor], gradient_NW: Tensor | None = None) -> None:
            gradient_NW = torch.zeros_like(states_NW) if gradient_NW is None else gradient_NW
            torch._foreach_copy_(self._gradients, torch.autograd.grad(states_NW, leaves, gradient_NW))

        self._recorder.warm_up(lambda: backward(*forward()))
        replay_forward, (states_NW, leaves) = self._recorder.capture(forward)
        gradient_NW = torch.zeros_like(states_NW)
        replay_backward, _ = self._recorder.capture(lambda: backward(states_NW, leaves, gradient_NW))
        return Graphs(inputs, replay_forward, states_NW.detach(), gradient_NW, replay_backward)

    @contextmanager
    def _using(self, weights: dict[str, Tensor]) -> Iterator[None]:
        """Let the model compute with these tensors, whose gradients FSDP does not see."""
        gathered = self._slots.read()
        self._slots.write(weights)
        try:
            yield
        finally:
            self._slots.write(gathered)

    def _replay(self, rows: Pack, size: PackSize, weights: Sequence[Tensor]) -> Tensor:
        graphs = self._graphs[size]
        for graphs_input, tensor in zip(graphs.inputs, pad(rows, size, self.network.device), strict=True):
            graphs_input.copy_(tensor)
        return _Replayed.apply(self, graphs, *weights).index_select(0, rows.picks_T)

    @torch.no_grad()
    def load_weights(self, weights: Sequence[Tensor]) -> None:
        torch._foreach_copy_(list(self._weights.values()), list(weights))

    def copy_gradients(self) -> list[Tensor]:
        return [gradient.clone() for gradient in self._gradients]


def _trained_below_the_head(network: Network) -> list[str]:
    """The names, within the network, of the trained weights that the graphs read. A tied embedding is one of them."""
    below = {*parts.language_model(network.model).base_model.parameters()}
    others = [f"model.{name}" for name, weight in network.trained().items() if weight in below]
    return [FLAT, *others]


def fixed_pass(network: Network, inputs: Padded, longest: int) -> Tensor:
    """The final states of all N tokens. Nothing in it depends on the values of `inputs`, unless the model does."""
    call = varlen.VarlenBatch([(longest, longest)], inputs.query_bounds, inputs.key_bounds, inputs.key_index_K)
    attend = FixedShapeAttention(
        call, network.attn_backend, lean=not (network.compiles or network.choices.checkpointing)
    )
    with network.unflattened():
        output = network.backbone(inputs.tokens_N[None], inputs.positions_N[None], attend, recur=None)
    return output.last_hidden_state.squeeze(0)


class _Replayed(torch.autograd.Function):
    """The two graphs as one node of autograd, from the gathered weights to the final states.

    It holds them weakly. Or a loss that a user's code keeps would keep all of their memory, also beyond the phase.
    """

    @staticmethod
    def forward(ctx: Any, replay: Replay, graphs: Graphs, *weights: Tensor) -> Tensor:
        replay.load_weights(weights)
        graphs.forward()
        replay.forward_passes += 1
        ctx.replay, ctx.graphs, ctx.number = weakref.ref(replay), weakref.ref(graphs), replay.forward_passes
        return graphs.states_NW.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        replay, graphs = ctx.replay(), ctx.graphs()
        if replay is None or graphs is None or ctx.number != replay.forward_passes:
            raise RuntimeError(
                "A CUDA graph keeps one pass's activations for one backward pass, and these are gone. "
                "Call backward once, before the model's next pass, or set train.cuda_graph=false."
            )
        ctx.number = None
        graphs.states_gradient_NW.copy_(gradients[0])
        graphs.backward()
        return None, None, *replay.copy_gradients()


class CudaGraphs:
    """Graphs that share one pool of memory. recorded_graphs.py has its twin for the CPU.

    Destroying a graph frees cuBLAS's workspace for the stream that it was captured on. So these graphs must all be
    dropped together, and later ones get another stream.
    """

    def __init__(self) -> None:
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def warm_up(self, work: Callable[[], None]) -> None:
        """The first call compiles, tunes and loads kernels. The second raises if the work waits for the GPU, which
        would break off a capture and leave CUDA's state in doubt.
        """
        torch.cuda.empty_cache()  # another stream cannot use what torch has cached for this one
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream), warnings.catch_warnings(action="ignore"):
            work()
            mode = torch.cuda.get_sync_debug_mode()
            torch.cuda.set_sync_debug_mode("error")
            try:
                work()
            finally:
                torch.cuda.set_sync_debug_mode(mode)
                self._stream.synchronize()

    def capture(self, work: Callable[[], T]) -> tuple[Callable[[], None], T]:
        """Returns the call that replays the work, and the work's result, which each replay overwrites."""
        graph = torch.cuda.CUDAGraph()
        # Other threads, such as NCCL's watchdog, go on calling CUDA. A failed capture does not restore the stream.
        capturing = torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local")
        with torch.cuda.stream(self._stream), capturing:
            result = work()
        return graph.replay, result


def _gradients(states_TW: Tensor, weights: Sequence[Tensor]) -> Sequence[Tensor]:
    """Of the states' sum under fixed random factors."""
    generator = torch.Generator(states_TW.device).manual_seed(0)
    factors_TW = torch.randn(states_TW.shape, generator=generator, dtype=states_TW.dtype, device=states_TW.device)
    return torch.autograd.grad(states_TW, weights, factors_TW)


def _relative(actual: Tensor, expected: Tensor) -> Tensor:
    apart, size = (torch.linalg.vector_norm(tensor, dtype=torch.float32) for tensor in (actual - expected, expected))
    return apart / size.clamp(min=1e-12)

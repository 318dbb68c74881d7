"""`train.cuda_graph`: capture the model's forward and backward pass once for each size of pack, and replay them.

A pack is a micro-batch as one sequence: see packed/packing.py. fixed_shapes.py pads it to one of a few sizes.

A small micro-batch takes Python far longer to launch than the GPU to compute. A replay launches it in one call. The
graphs reach from token ids to final states. The head and the loss stay outside, so every objective works as it is, and
so do FSDP's collectives, so each rank captures and replays on its own.

Each graph is checked before it is used. It is captured on a pack that is all padding, and must then give the eager
gradient on a real one. If it does not, or cannot be captured, this rank runs eagerly from then on and says why.

Shapes: N padded tokens, T completion tokens, W model width.
"""

import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from oneloop.models import parts
from oneloop.models.flat_weights import ParameterSlots
from oneloop.models.graphs.cuda_graphs import CudaGraphs
from oneloop.models.graphs.fixed_shapes import (
    HEADROOM,
    FixedShapeAttention,
    GraphSizes,
    PackSize,
    PaddedPack,
    pad,
    smallest_for,
)
from oneloop.models.graphs.recorded_graphs import RecordedGraphs
from oneloop.models.network import FLAT, Network
from oneloop.models.packed import varlen
from oneloop.models.packed.attn_backend import TOLERANCE, probe_rows, relative_error
from oneloop.models.packed.packing import Pack, pack
from oneloop.runtime import ranks
from oneloop.runtime.errors import summarize_error

# Reasons for running without graphs. The memory plan foresees them where it can.
ON_PADDED_ROWS = "the stock model on padded rows has no fixed shapes"
WITHOUT_FLASH = "without FlashAttention, a pass of fixed shapes would score every key"


def start_replay(network: Network, is_forced: bool) -> None:
    """Turn on CUDA graphs if a trial graph gives the eager gradient on all ranks. All ranks must call this.

    On success this sets `network.replay`. Otherwise, in `network.choices`, it stores the reason as `why_no_replay`, and
    sets the graphs' token limit `replay_tokens` to 0. Padded batches never use graphs. Unless every layer uses
    FlashAttention, graphs are tried only if `is_forced`.
    """
    replay = None
    if network.attn_backend == "padded":
        problem: str | None = ON_PADDED_ROWS
    elif (network.attn_backend == "sdpa" or network.shapes.has_wide_heads) and not is_forced:
        problem = WITHOUT_FLASH
    else:
        replay = Replay(network)
        packed = pack(probe_rows(network), True, network.device)
        trial = functools.partial(replay.capture, packed, PackSize.of(packed).with_room(HEADROOM))
        problem = ranks.first_problem_of_any_rank(network(trial))
        replay.drop_graphs()
    if problem:
        network.choices = replace(network.choices, replay_tokens=0, why_no_replay=problem)
    else:
        network.replay = replay


@dataclass(frozen=True)
class Graphs:
    """The forward and the backward graph for one size of pack, with the tensors that they read and write."""

    inputs: PaddedPack
    forward: Callable[[], None]
    states_NW: Tensor
    states_gradient_NW: Tensor
    backward: Callable[[], None]


class Replay:
    """Captures and replays a network's CUDA graphs.

    Call its methods within a forward pass of the network, while FSDP holds the trained weights all-gathered.
    """

    def __init__(self, network: Network) -> None:
        """Allocate static buffers, which all CUDA graphs will share, for the decoder's trainable weights and gradients.

        An untied LM head is outside the graphs, and gets none. No graph is captured yet.
        """
        self.network = network
        self.sizes = GraphSizes(network.choices.replay_tokens)
        self._slots = ParameterSlots(network, _trained_below_the_head(network))
        # FSDP all-gathers to a new address each time, so the graphs of all sizes read and write these copies.
        self._weights = {
            name: torch.empty(weight.shape, dtype=network.dtype, device=network.device)
            for name, weight in self._slots.read().items()
        }
        self._gradients = [torch.empty_like(weight) for weight in self._weights.values()]
        self._graphs: dict[PackSize, Graphs] = {}
        self._recorder: CudaGraphs | RecordedGraphs | None = None
        self._has_failed = False
        self.forward_passes = 0

    def size_for(self, packed: Pack, may_capture: bool) -> PackSize | None:
        """Return the padded size of the CUDA graphs that can run this packed sequence, or None to run it eagerly.

        If `may_capture`, graphs of a new size are captured where needed. If that fails, this prints a warning, frees
        all graphs, and returns None from then on.
        """
        if self._has_failed:
            return None
        if not may_capture:
            return smallest_for(PackSize.of(packed), self._graphs)
        size = self.sizes.choose(PackSize.of(packed))
        if size is None or size in self._graphs:
            return size
        problem = self.capture(packed, size)
        if problem:
            tqdm.write(f"warning: rank {ranks.rank()} runs without CUDA graphs from now on, since {problem}.")
            self._has_failed = True
            self.drop_graphs()
            return None
        return size

    def picked_states(self, packed: Pack, size: PackSize) -> Tensor:
        """Pad the packed sequence to `size`, and run the model on it by replaying the forward CUDA graph.

        Return the final hidden states that predict its completion tokens. Their backward pass replays the backward
        graph.
        """
        return self._replay(packed, size, list(self._slots.read().values()))

    @torch.enable_grad()
    def capture(self, packed: Pack, size: PackSize) -> str | None:
        """Capture and store the forward and backward CUDA graphs for `size`, and test them on the sequence `packed`.

        Return None if their hidden states and gradients match the eager pass. Otherwise return an error message, also
        if the capture raises. If `size` is the largest so far, all other graphs are freed first.

        The eager gradient is computed with the same padding, since in bf16 other shapes alone move a gradient by 5%,
        which is too near the tolerance.
        """
        if self._graphs and size.tokens > max(self._graphs).tokens:
            self.drop_graphs()  # Smaller graphs fit into a larger one's memory, but only if they are captured after it.
        weights = {name: weight.detach().requires_grad_() for name, weight in self._slots.read().items()}
        leaves = list(weights.values())
        try:
            with self._using(weights):
                with torch.no_grad():
                    usual_states_TW = self.network.picked_states(packed)
                padded_states_NW = fixed_pass(self.network, pad(packed, size, self.network.device), size.longest)
                expected = [usual_states_TW, *_gradients(padded_states_NW.index_select(0, packed.picks_T), leaves)]
            self._graphs[size] = self._capture_on_padding(size, leaves)
            states_TW = self._replay(packed, size, leaves)
            actual = [states_TW.detach(), *_gradients(states_TW, leaves)]
            errors = list(map(relative_error, actual, expected))
            distance = float(torch.stack(errors).max())
        except Exception as error:
            assert self.network.flat
            self.network.flat.put_shards_back()  # The backward pass would have done this.
            return f"the pass cannot be captured ({summarize_error(error)})"
        if distance <= TOLERANCE[self.network.dtype]:
            return None
        return f"a replay differs from the eager pass by {distance:.1%}, as it would if the model read the host"

    def drop_graphs(self) -> None:
        """Free all captured graphs and their memory."""
        self._graphs = {}
        self._recorder = None
        torch.cuda.empty_cache()

    def _capture_on_padding(self, size: PackSize, weights: Sequence[Tensor]) -> Graphs:
        """Warm up, capture the forward and backward CUDA graphs for `size`, and return them with their buffers.

        The capture runs on dummy inputs that are all padding. `weights` are first copied into the graphs' weight
        buffers.
        """
        device = self.network.device
        if self._recorder is None:
            self._recorder = CudaGraphs() if device.type == "cuda" else RecordedGraphs()
        inputs = pad(None, size, device)
        self.load_weights(weights)

        def forward() -> tuple[Tensor, list[Tensor]]:
            leaves = {name: weight.detach().requires_grad_() for name, weight in self._weights.items()}
            with self._using(leaves):
                return fixed_pass(self.network, inputs, size.longest), list(leaves.values())

        def backward(states_NW: Tensor, leaves: list[Tensor], gradient_NW: Tensor | None = None) -> None:
            if gradient_NW is None:
                gradient_NW = torch.zeros_like(states_NW)
            torch._foreach_copy_(self._gradients, torch.autograd.grad(states_NW, leaves, gradient_NW))

        self._recorder.warm_up(lambda: backward(*forward()))
        replay_forward, (states_NW, leaves) = self._recorder.capture(forward)
        gradient_NW = torch.zeros_like(states_NW)
        replay_backward, _ = self._recorder.capture(lambda: backward(states_NW, leaves, gradient_NW))
        return Graphs(inputs, replay_forward, states_NW.detach(), gradient_NW, replay_backward)

    @contextmanager
    def _using(self, weights: dict[str, Tensor]) -> Iterator[None]:
        """For this block, replace the decoder's trainable weights by these tensors, whose gradients bypass FSDP."""
        gathered = self._slots.read()
        self._slots.write(weights)
        try:
            yield
        finally:
            self._slots.write(gathered)

    def _replay(self, packed: Pack, size: PackSize, weights: Sequence[Tensor]) -> Tensor:
        """Pad the packed sequence to `size`, copy it into the CUDA graph's inputs, and replay the forward graph.

        Return the final hidden states that predict completion tokens. They are differentiable with respect to
        `weights`.
        """
        graphs = self._graphs[size]
        for graphs_input, tensor in zip(graphs.inputs, pad(packed, size, self.network.device), strict=True):
            graphs_input.copy_(tensor)
        return _Replayed.apply(self, graphs, *weights).index_select(0, packed.picks_T)

    @torch.no_grad()
    def load_weights(self, weights: Sequence[Tensor]) -> None:
        """Copy the all-gathered trained weights into the static buffers that the CUDA graphs read."""
        torch._foreach_copy_(list(self._weights.values()), list(weights))

    def copy_gradients(self) -> list[Tensor]:
        """Return clones of the CUDA graphs' weight gradients, which the next backward replay would overwrite."""
        return [gradient.clone() for gradient in self._gradients]


def _trained_below_the_head(network: Network) -> list[str]:
    """Return the names of the trained parameters that the text decoder uses, which leaves out an untied LM head.

    The first is "flat.weight", one parameter that concatenates all the layers' trained weights. The rest are those
    outside the layers, such as the embedding.
    """
    decoder_weights = {*parts.language_model(network.model).base_model.parameters()}
    outside_flat = [
        f"model.{name}" for name, weight in network.trainable_parameters().items() if weight in decoder_weights
    ]
    return [FLAT, *outside_flat]


def fixed_pass(network: Network, inputs: PaddedPack, longest: int) -> Tensor:
    """Run the model on a packed sequence padded to fixed shapes, and return every token's final hidden state.

    This is the pass that a CUDA graph captures. `longest` is an upper bound for the attention kernel's `max_seqlen`.
    Which operators run does not depend on the values of `inputs`, unless the model's own code does.
    """
    batch = varlen.VarlenBatch([(longest, longest)], inputs.query_bounds, inputs.key_bounds, inputs.key_index_K)
    regathers_keys = not (network.compiles or network.choices.checkpointing)
    attend = FixedShapeAttention(batch, network.attn_backend, regathers_keys)
    with network.unflattened():
        output = network.backbone(inputs.tokens_N[None], inputs.positions_N[None], attend, recur=None)
    return output.last_hidden_state.squeeze(0)


class _Replayed(torch.autograd.Function):
    """The forward and the backward graph as one node of autograd, from the all-gathered weights to the final states.

    The node has only weak references to the graphs. Otherwise a loss that a user's code keeps would keep all their
    memory alive, even after the phase of training has ended.
    """

    @staticmethod
    def forward(ctx: Any, replay: Replay, graphs: Graphs, *weights: Tensor) -> Tensor:
        """Copy `weights` into the CUDA graph's buffers, replay the forward graph, and return the final hidden states.

        This overwrites the previous pass's activations. The pass is numbered, so that `backward` can detect that.
        """
        replay.load_weights(weights)
        graphs.forward()
        replay.forward_passes += 1
        ctx.replay = weakref.ref(replay)
        ctx.graphs = weakref.ref(graphs)
        ctx.pass_number = replay.forward_passes
        return graphs.states_NW.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        """Replay the backward CUDA graph with the hidden states' gradient, and return copies of the weights' gradients.

        Raise a RuntimeError if the activations are gone: after a later forward pass, an earlier backward pass, or once
        the graphs are freed.
        """
        replay = ctx.replay()
        graphs = ctx.graphs()
        if replay is None or graphs is None or ctx.pass_number != replay.forward_passes:
            raise RuntimeError(
                "A CUDA graph keeps one pass's activations for one backward pass, and these are gone. "
                "Call backward once, before the model's next pass, or set train.cuda_graph=false."
            )
        ctx.pass_number = None
        graphs.states_gradient_NW.copy_(gradients[0])
        graphs.backward()
        return None, None, *replay.copy_gradients()


def _gradients(states_TW: Tensor, weights: Sequence[Tensor]) -> Sequence[Tensor]:
    """Return the weights' gradients for a test loss: the sum of the states times fixed random factors."""
    generator = torch.Generator(states_TW.device).manual_seed(0)
    factors_TW = torch.randn(states_TW.shape, generator=generator, dtype=states_TW.dtype, device=states_TW.device)
    return torch.autograd.grad(states_TW, weights, factors_TW)

"""The sharded model, and its pass from rows to the logits of their completion positions.

Shapes: T completion tokens, N packed tokens, W model width.
"""

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from oneloop.models import gathering, lora
from oneloop.models.flat_weights import FlatWeights
from oneloop.models.graphs.compiling import once_for_any_length
from oneloop.models.head import Head
from oneloop.models.hf.layout import Layout
from oneloop.models.hf.model_spec import ModelSpec
from oneloop.models.packed import attention, recurrence
from oneloop.models.packed.attention import can_skip
from oneloop.models.packed.logit_rule import LogitRule
from oneloop.models.packed.packing import Pack, pack, places, stretches
from oneloop.models.packed.schedule import schedule
from oneloop.models.recompute import gate_recipe, kept_as_recipes
from oneloop.models.routing import Routing
from oneloop.models.shapes import Shapes
from oneloop.models.vision.processor import Images
from oneloop.records import Ids, Pair, pairs_of
from oneloop.runtime import ranks
from oneloop.runtime.faults import rescue
from oneloop.runtime.logs.metrics import Metrics
from oneloop.runtime.ranks import upload
from oneloop.settings.choices import Choices

if TYPE_CHECKING:
    from oneloop.models.graphs.replay import Replay

T = TypeVar("T")
Weights = dict[str, Tensor]

# FSDP's collectives need every rank in every pass, so a rank without rows runs this one at weight zero.
FILLER: Pair = ([0, 0], [0])
FLAT = "flat.weight"  # the name of the flat tensor among the trained weights


class Network(nn.Module):
    """FSDP's root unit. It holds the embedding and the head, so a tied pair stays one parameter and ranks may
    call the head different numbers of times. `loading.py` builds it.
    """

    def __init__(self, model: Any, spec: ModelSpec, dtype: torch.dtype, choices: Choices, share_prefix: bool):
        super().__init__()
        self.model: Any = model
        self.spec, self.dtype, self.choices, self.share_prefix = spec, dtype, choices, share_prefix
        self.device, self.shapes = ranks.device(), Shapes.of_model(model)
        self.attn_backend = "padded"
        self.attn_note = ""  # why this is not the fastest backend
        self.skips_inner = False  # see last_layer.py
        self.recurs = recurrence.plug_into(model)  # whether it may have convolutions or recurrent layers
        self.scan_kernel = "torch"
        self.logit_rule = LogitRule()
        self.compiles = False
        self.flat: FlatWeights | None = None
        self.replay: Replay | None = None
        self.images: Images | None = None  # see vision.py
        self.layout: Layout = "converted"  # of its source's files, and so of its exports. Only rank 0 knows it.
        self.version = object()  # replaced whenever the weights change, so that an engine knows when to sync
        self._trained: Weights = {}
        self._counts = Counter[str]()
        self._is_gathered = False
        self._is_adapter_off = False

    def forward(self, work: Callable[[], T]) -> T:
        return work()

    def forward_packed(
        self, ids: Sequence[Ids], consume: Callable[[Tensor, Head], T], routing: Routing | None = None
    ) -> T:
        """Call `consume(states_TW, head)` while the head's weights are gathered, and fill any `routing`. Collective."""
        states_of = self._padded if self.attn_backend == "padded" else self._packed
        return self(lambda: consume(states_of(ids, routing), self.head))

    def schedule(self, ids: Sequence[Ids]) -> list[list[list[int]]]:
        padded = self.attn_backend == "padded"
        budget = self.choices.budget(sum(len(pairs_of(row)[0][0]) for row in ids) // max(1, len(ids)))
        return schedule(ids, ranks.world_size(), budget, self.share_prefix and not padded, padded)

    def compiled(self, function: Callable[..., T]) -> Callable[..., T]:
        return once_for_any_length(function) if self.compiles else function

    def take_counts(self) -> Metrics:
        """Of all ranks' passes with gradient since the last call. Collective."""
        counts, self._counts = sum(ranks.all_gather(self._counts), Counter[str]()), Counter()
        metrics = {"tokens/forwarded": counts["tokens"], "perf/update_tflop": counts["flops"] / 1e12}
        if self.replay and counts["passes"]:
            metrics["perf/replayed_share"] = counts["replayed"] / counts["passes"]
            metrics["perf/padding_share"] = counts["padding"] / counts["tokens"]
        return metrics

    def _count(self, positions: np.ndarray, in_last_layer: np.ndarray, logits: int) -> None:
        flops = self.shapes.flops(positions, in_last_layer, logits)
        self._counts.update(passes=1, tokens=len(positions), flops=round(flops))

    def mark_changed(self) -> None:
        self.version = object()

    @property
    def head(self) -> Head:
        if self.attn_backend == "padded":
            return Head(self.spec.vocab_size)
        layer = self.model.get_output_embeddings()
        return Head(self.spec.vocab_size, layer.weight, layer.bias, self.logit_rule.softcap)

    def backbone(
        self,
        tokens: Tensor | None,
        positions: Tensor,
        attend: attention.Attend,
        recur: recurrence.Recur | None,
        **options: Any,
    ) -> Any:
        """The stock model's output, whose `last_hidden_state` is what the head's matmul takes."""
        options |= {"attend": attend, "recur": recur} if self.recurs else {"attend": attend}
        output = self.model.base_model(input_ids=tokens, position_ids=positions, use_cache=False, **options)
        if self.logit_rule.scale != 1:
            output.last_hidden_state = output.last_hidden_state * self.logit_rule.scale
        return output

    def over_pack(self, rows: Pack, attend: attention.Attend, recur: recurrence.Recur, **options: Any) -> Any:
        return self.backbone(rows.tokens_N[None], rows.positions_N[None], attend, recur, **options)

    def stock_inputs(self, tokens_BL: Tensor, behind: Sequence[int] = ()) -> dict[str, Any]:
        """On the padded path. `behind` are the ids that the model's cache holds."""
        return {"input_ids": tokens_BL}

    def next_position(self, ids: Sequence[int] | np.ndarray) -> int:
        return len(ids)

    def _packed(self, ids: Sequence[Ids], routing: Routing | None) -> Tensor:
        rows = pack(ids or [FILLER], self.share_prefix, self.device)
        replay = None if routing or self._is_adapter_off else self.replay
        is_training = bool(ids) and torch.is_grad_enabled()
        size = replay.size_for(rows, may_capture=is_training) if replay else None
        if is_training:
            skips = self.skips_inner and not routing and not size and can_skip(rows)
            self._count(rows.positions, rows.positions[rows.is_picked_N | (not skips)], len(rows.picks_T))
            if size:
                self._counts.update(replayed=1, padding=size.tokens - len(rows.tokens))
        if replay and size:
            return replay.picked_states(rows, size)
        if not routing:
            return self.picked_states(rows)
        output = self._whole_pack(rows, skips_inner=False, output_router_logits=True)
        lasts = np.cumsum([len(run) for row in ids or [FILLER] for run in stretches(pairs_of(row))]) - 1
        rows_N = np.bincount(places([part for last in lasts for part in rows.paths[last]])) * bool(ids)
        routing.add_up(output.router_logits, upload(rows_N, self.device))
        return output.last_hidden_state.squeeze(0).index_select(0, rows.picks_T)

    def picked_states(
        self, rows: Pack, watch: attention.Watch | None = None, recur: recurrence.PackedRecurrence | None = None
    ) -> Tensor:
        output = self._whole_pack(rows, self.skips_inner, watch, recur)
        return output.last_hidden_state.squeeze(0).index_select(0, rows.picks_T)

    def _whole_pack(
        self,
        rows: Pack,
        skips_inner: bool,
        watch: attention.Watch | None = None,
        recur: recurrence.PackedRecurrence | None = None,
        **options: Any,
    ) -> Any:
        attend = attention.PackedAttention(rows, self.attn_backend, not self.choices.checkpointing, skips_inner, watch)
        recur = recur or recurrence.PackedRecurrence(rows, self.scan_kernel)
        # On a CPU, computing the gates again costs less than the smaller micro-batches that would save as much memory.
        saves_gates = self.device.type == "cpu" and not (self.choices.checkpointing or self.compiles)
        with self.unflattened(), kept_as_recipes(gate_recipe) if saves_gates else nullcontext():
            return self.over_pack(rows, attend, recur, **options)

    def _padded(self, ids: Sequence[Ids], routing: Routing | None) -> Tensor:
        """The stock model. Padding is on the right, where a causal model never looks, so there is no mask."""
        has_rows, runs = bool(ids), [run for row in ids or [FILLER] for run in stretches(pairs_of(row))]
        rows = [[*map(int, prompt), *completion[:-1]] for *_, (prompt, completion) in runs]
        width = max(map(len, rows))
        tokens = upload(np.array([row + [0] * (width - len(row)) for row in rows]), self.device)
        firsts = [(n * width + len(prompt) - 1, len(own)) for n, run in enumerate(runs) for prompt, own in run]
        picks = places([range(first, first + count) for first, count in firsts])
        if has_rows and torch.is_grad_enabled():
            self._count(positions := np.tile(np.arange(width), len(rows)), positions, len(picks))
        options: dict[str, Any] = {"output_router_logits": True} if routing else {}
        options |= self.stock_inputs(tokens)
        with self.unflattened():
            output = self.model(attention_mask=torch.ones_like(tokens), use_cache=False, **options)
        if routing:
            is_real = np.arange(width) < np.array([len(row) * has_rows for row in rows])[:, None]
            routing.add_up(output.router_logits, upload(is_real.flatten(), self.device))
        return output.logits.flatten(0, 1).index_select(0, upload(picks, self.device))

    @contextmanager
    def several_passes(self) -> Iterator[None]:
        """Where the memory plan has room, the first pass gathers the weights, and they stay for the others."""
        with gathering.staying_whole(self._units if self.choices.sharding == "gathered" else []):
            yield

    def reduce_gradients(self, now: bool) -> None:
        """Whether the next backward pass reduces them over the ranks. Fully sharded, each one does."""
        for unit in self._units if self.choices.sharding == "gathered" else []:
            unit.set_requires_gradient_sync(now, recurse=False)

    @contextmanager
    def gathered(self) -> Iterator[None]:
        """Hold all weights whole, so that ranks may run different numbers of passes without gradient. It nests."""
        with gathering.all_at_once([] if self._is_gathered else self._units), self.unflattened():
            was_gathered, self._is_gathered = self._is_gathered, True
            yield
            self._is_gathered = was_gathered

    def unflattened(self) -> AbstractContextManager:
        """Around each call of the model within a pass, which needs any flat weights under their names."""
        return self.flat.unflattened() if self.flat and not self._is_gathered else nullcontext()

    @contextmanager
    def without_adapter(self) -> Iterator[None]:
        """These passes are not replayed, since a graph holds the adapter's scale as a constant."""
        self._is_adapter_off = True
        with lora.switched_off(self.model):
            yield
        self._is_adapter_off = False

    def for_a_probe(self) -> AbstractContextManager:
        """For one pass without gradient that may raise. It holds no more whole weights than training does."""
        if self.choices.sharding == "gathered":
            return self.gathered()
        root, *layers = self._units
        return gathering.layer_by_layer(root, layers)

    @functools.cached_property
    def _units(self) -> list[Any]:
        return [module for module in self.modules() if isinstance(module, FSDPModule)]

    def trained(self) -> Weights:
        """The sharded weights as FSDP and the optimizer have them: any flat tensor stands for all that it holds."""
        return self._trained

    def list_trained_weights(self) -> None:
        """Once they are sharded and have memory. A walk over all modules in each step would outlast a replay."""
        weights = {name: weight for name, weight in self.model.named_parameters() if weight.requires_grad}
        self._trained = {FLAT: self.flat.weight} if self.flat else {}
        self._trained |= {name: weights[name] for name in weights if not (self.flat and name in self.flat.names)}

    def by_name(self, tensors: Weights) -> Weights:
        """Views under the model's names, of tensors like `trained()`: those, their gradients or a snapshot."""
        named = {name: tensor for name, tensor in tensors.items() if name != FLAT}
        return named | self.flat.shards_by_name(tensors[FLAT]) if self.flat and FLAT in tensors else named

    def gradients(self) -> Weights:
        """Sharded, under the model's names. A weight that no pass has used has none."""
        return self.by_name({name: weight.grad for name, weight in self.trained().items() if weight.grad is not None})

    @torch.no_grad()
    def snapshot(self) -> Weights:
        """A sharded copy of the trained weights. Under LoRA that is the adapter alone."""
        return {name: weight.detach().clone() for name, weight in self.trained().items()}

    @contextmanager
    def swapped_weights(self, other: Weights) -> Iterator[None]:
        """Trade places with a snapshot for a while. Changes made meanwhile end up in the snapshot."""
        version, self.version = self.version, object()
        with rescue.swapped(functools.partial(self._swap, self.trained(), other)):
            yield
        self.version = version

    @torch.no_grad()
    def _swap(self, own: Weights, other: Weights) -> None:
        for name, weight in own.items():
            ours, theirs = ranks.local(weight), ranks.local(other[name])
            held = ours.clone()
            ours.copy_(theirs)
            theirs.copy_(held)

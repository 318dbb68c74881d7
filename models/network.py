"""The sharded model, and its pass from rows to the logits of their completion positions.

Shapes: T completion tokens, N packed tokens, W model width.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from oneloop.models import attention, lora
from oneloop.models.head import Head
from oneloop.models.model_spec import ModelSpec
from oneloop.models.packing import Pack, Pair, pack
from oneloop.models.schedule import schedule
from oneloop.models.varlen import Rule
from oneloop.runtime import ranks

T = TypeVar("T")
Weights = dict[str, DTensor]

# FSDP's collectives need every rank in every pass, so a rank without rows runs this one at weight zero.
FILLER: Pair = ([0, 0], [0])


class Network(nn.Module):
    """FSDP's root unit. It holds the embedding and the head, so a tied pair stays one parameter and ranks may
    call the head different numbers of times. `loading.py` builds it.
    """

    def __init__(self, model: Any, spec: ModelSpec, dtype: torch.dtype, device: torch.device, share_prefix: bool):
        super().__init__()
        self.model: Any = model
        self.spec, self.dtype, self.device, self.share_prefix = spec, dtype, device, share_prefix
        self.attn_backend = "padded"
        self.attn_note = ""  # why this is not the fastest backend
        self.skips_inner = False  # see last_layer.py
        self.checkpointing: bool | str = False
        self.version = object()  # replaced whenever the weights change, so that an engine knows when to sync
        self._tokens_forwarded = 0
        self._is_gathered = False

    def forward(self, work: Callable[[], T]) -> T:
        return work()

    def forward_packed(self, pairs: Sequence[Pair], consume: Callable[[Tensor, Head], T]) -> T:
        """Call `consume(states_TW, head)` while the head's weights are gathered. Collective."""

        counted = bool(pairs) and torch.is_grad_enabled()

        def work() -> T:
            states_TW = (self._padded if self.attn_backend == "padded" else self._packed)(pairs or [FILLER], counted)
            return consume(states_TW, self.head)

        return self(work)

    def schedule(self, pairs: Sequence[Pair], budget: int) -> list[list[list[int]]]:
        padded = self.attn_backend == "padded"
        return schedule(pairs, ranks.world_size(), budget, self.share_prefix and not padded, padded)

    def take_token_count(self) -> int:
        """Of all ranks' passes with gradient since the last call. Collective."""
        count, self._tokens_forwarded = self._tokens_forwarded, 0
        return sum(ranks.all_gather(count))

    def mark_changed(self) -> None:
        self.version = object()

    @property
    def head(self) -> Head:
        if self.attn_backend == "padded":
            return Head(self.spec.vocab_size)
        layer = self.model.get_output_embeddings()
        softcap = getattr(self.model.config, "final_logit_softcapping", None)
        return Head(self.spec.vocab_size, layer.weight, layer.bias, softcap)

    def backbone(self, tokens: Tensor, positions: Tensor, attend: attention.Attend) -> Tensor:
        output = self.model.base_model(input_ids=tokens, position_ids=positions, use_cache=False, attend=attend)
        return output.last_hidden_state

    def _packed(self, pairs: Sequence[Pair], counted: bool) -> Tensor:
        rows = pack(pairs, self.share_prefix, self.device)
        self._tokens_forwarded += counted * len(rows.tokens_N)
        return self.picked_states(rows)

    def picked_states(self, rows: Pack, watch: Callable[[Tensor, Tensor, Rule], None] | None = None) -> Tensor:
        attend = attention.OverPack(rows, self.attn_backend, not self.checkpointing, self.skips_inner, watch)
        states_NW = self.backbone(rows.tokens_N[None], rows.positions_N[None], attend).squeeze(0)
        return states_NW.index_select(0, rows.picks_T)

    def _padded(self, pairs: Sequence[Pair], counted: bool) -> Tensor:
        """The stock model. Padding is on the right, where a causal model never looks, so there is no mask."""
        rows = [torch.tensor([*prompt, *completion[:-1]]) for prompt, completion in pairs]
        tokens = nn.utils.rnn.pad_sequence(rows, batch_first=True).to(self.device)
        self._tokens_forwarded += counted * tokens.numel()
        starts = [number * tokens.shape[1] + len(prompt) - 1 for number, (prompt, _) in enumerate(pairs)]
        picks = [
            start + i for start, (_, completion) in zip(starts, pairs, strict=True) for i in range(len(completion))
        ]
        logits = self.model(input_ids=tokens, attention_mask=torch.ones_like(tokens), use_cache=False).logits
        return logits.flatten(0, 1)[picks]

    @contextmanager
    def gathered(self) -> Iterator[None]:
        """Hold all weights whole, so that ranks may run different numbers of passes without gradient. It nests."""
        was_gathered, self._is_gathered = self._is_gathered, True
        units = [] if was_gathered else [module for module in self.modules() if isinstance(module, FSDPModule)]
        for unit in units:
            unit.set_reshard_after_forward(False, recurse=False)
            unit.unshard()
        with torch.no_grad(), _without_fsdp_hooks(units):
            yield
        self._is_gathered = was_gathered
        for unit in units:
            unit.set_reshard_after_forward(True, recurse=False)
            unit.reshard()

    def trained(self) -> Weights:
        return {name: weight for name, weight in self.model.named_parameters() if weight.requires_grad}

    @torch.no_grad()
    def snapshot(self) -> Weights:
        """A sharded copy of the trained weights. Under LoRA that is the adapter alone."""
        return {name: weight.detach().clone() for name, weight in self.trained().items()}  # type: ignore[misc]

    @contextmanager
    def swapped_weights(self, other: Weights) -> Iterator[None]:
        """Trade places with a snapshot for a while. Changes made meanwhile end up in the snapshot."""
        version, self.version = self.version, object()
        self._swap(other)
        yield
        self._swap(other)
        self.version = version

    @torch.no_grad()
    def _swap(self, other: Weights) -> None:
        for name, weight in self.trained().items():
            ours, theirs = weight.to_local(), other[name].to_local()
            held = ours.clone()
            ours.copy_(theirs)
            theirs.copy_(held)

    @torch.no_grad()
    def stock_weights(self, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        """The stock model's whole tensors, one at a time, with any adapter added out of place. Collective.

        `state_dict` lists a tied head, which `named_parameters` leaves out.
        """
        for name, tensor in self.model.state_dict().items():
            if lora.is_adapter(name):
                continue
            whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
            if name.endswith(".base_layer.weight"):
                whole = whole + lora.delta(self.model.get_submodule(name.removesuffix(".base_layer.weight")))
            yield lora.stock_name(name), whole.to(dtype) if isinstance(tensor, DTensor) else whole


@contextmanager
def _without_fsdp_hooks(units: Sequence[nn.Module]) -> Iterator[None]:
    """On gathered weights they have nothing to do, yet they take a tenth of a decoding step. Other hooks stay.

    FSDP has no switch for them, so this is the one place that reaches into torch's tables of hooks.
    """
    held = [(unit, name, getattr(unit, name)) for unit in units for name in ("_forward_pre_hooks", "_forward_hooks")]
    for unit, name, hooks in held:
        others = {key: hook for key, hook in hooks.items() if ".fsdp." not in str(hook.__module__)}
        setattr(unit, name, others)
    try:
        yield
    finally:
        for unit, name, hooks in held:
            setattr(unit, name, hooks)

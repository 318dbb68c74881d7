"""The optimizer that `train.optimizer` names, its learning rate, and its state in a checkpoint.

The default's state is named `adam/PART/WEIGHT`. Any other is one or more torch optimizers, and the Nth has
`optimizer/N/layout`, and `optimizer/N/` before the names of optimizer_state.py.
"""

import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from oneloop.models.network import FLAT, Network, Weights
from oneloop.runtime import checkpoint, ranks
from oneloop.runtime.errors import UserError
from oneloop.runtime.faults import rescue
from oneloop.settings import plugins
from oneloop.settings.schema import TrainConfig
from oneloop.update import optimizer_state
from oneloop.update.muon import Muon, hidden_matrices

KEY = "train.optimizer"
OWN_KEYS = ("lr", "betas", "weight_decay")  # of `train`, and so not of `optimizer_args`
BUILT_IN = {"adamw": "torch.optim:AdamW", "muon": "oneloop.update.muon:Muon"}


class Optimizer:
    def __init__(self, network: Network, train: TrainConfig) -> None:
        self.name, self.weights = train.optimizer, network.trained()
        self._network = network
        self._names = {weight: name for name, weight in self.weights.items()}
        matrices = hidden_matrices(network.model) if self.name == "muon" else set()
        self.parts = build(train, self.weights, matrices)
        self._rates = [[group["lr"] / train.lr if train.lr else 1.0 for group in p.param_groups] for p in self.parts]
        self._is_checked = self.name in BUILT_IN or ranks.world_size() == 1
        held = {weight for part in self.parts for group in part.param_groups for weight in group["params"]}
        if not held <= {*self.weights.values()}:
            raise UserError(f"{KEY}: {self.name} must train the very parameters that it is given, and not copies.")
        if left := [name for name, weight in self.weights.items() if weight not in held]:
            ranks.print0_once(f"note: {self.name} leaves {len(left)} tensors untrained, such as {left[0]}.")

    def set_lr(self, lr: float) -> None:
        """Each group keeps its ratio to `train.lr`."""
        for part, rates in zip(self.parts, self._rates, strict=True):
            for group, rate in zip(part.param_groups, rates, strict=True):
                group["lr"] = lr * rate

    def step(self) -> None:
        """Collective."""
        rescue.withdraw(for_update=True)
        with _blamed(self.name, self.weights):
            for part in self.parts:
                part.step()
                if self.name not in BUILT_IN:
                    optimizer_state.add_up_partial_sums(part)
        if not self._is_checked:
            self._check_state_is_whole()

    def zero_grad(self) -> None:
        for weight in self.weights.values():
            weight.grad = None

    def state(self, prefix: str = "") -> dict[str, Any]:
        """By the names in a checkpoint."""
        if self.name == "adamw":
            return checkpoint.prefixed(f"{prefix}adam", self._adam_state())
        state: dict[str, Any] = {}
        for number, part in enumerate(self.parts):
            own = optimizer_state.tensors(part, self._names) | {"layout": optimizer_state.layout(part, self._names)}
            state |= {f"{prefix}optimizer/{number}/{name}": value for name, value in own.items()}
        return state

    def load(self, folder: Path, prefix: str) -> None:
        """Collective."""
        if self.name not in BUILT_IN:  # those have all their state from the start
            keys = [f"{prefix}optimizer/{number}/layout" for number in range(len(self.parts))]
            layouts = checkpoint.load_tensors(folder, dict.fromkeys(keys, b""))
            with _blamed(self.name, self.weights):
                for part, key in zip(self.parts, keys, strict=True):
                    optimizer_state.allocate(part, self._names, layouts[key])
        state = self.state(prefix)
        checkpoint.load_tensors(folder, state)
        if self._network.flat:  # a weight that never had a gradient may have been saved with a step count of 0
            steps = [state[f"{prefix}adam/step/{name}"] for name in self._network.flat.names]
            self.parts[0].state[self.weights[FLAT]]["step"].copy_(torch.stack(steps).max())

    def _adam_state(self) -> dict[str, Tensor]:
        """As `PART/WEIGHT`. Each weight of a flat tensor has views of its moments, and a copy of its step count."""
        state, flat = dict[str, Tensor](), self._network.flat
        for weight, table in self.parts[0].state.items():
            name = self._names[weight]
            for part, tensor in table.items():
                if flat and (name, part) == (FLAT, "step"):
                    named = {member: tensor.clone() for member in sorted(flat.names)}
                else:
                    named = self._network.by_name({name: tensor})
                state |= checkpoint.prefixed(part, named)
        return state

    def _check_state_is_whole(self) -> None:
        """A checkpoint takes a plain tensor from one rank alone."""
        plain = {k: v for k, v in self.state().items() if isinstance(v, Tensor) and not isinstance(v, DTensor)}
        first, *others = ranks.all_gather({name: repr(float(value.double().sum())) for name, value in plain.items()})
        for name in (name for other in others for name in first | other if first.get(name) != other.get(name)):
            raise UserError(
                f"{KEY}: {name} differs between ranks and is no DTensor, so no checkpoint could hold it. "
                "Make state with torch.zeros_like(parameter), and not from a parameter's local shard."
            )
        self._is_checked = True


def build(train: TrainConfig, weights: Weights, matrices: set[str]) -> list[torch.optim.Optimizer]:
    if train.optimizer == "adamw":
        return [_adamw(train, weights, train.optimizer_args)]
    if train.optimizer == "muon":
        hidden = [(name, weight) for name, weight in weights.items() if name in matrices]
        others = {name: weight for name, weight in weights.items() if name not in matrices}
        muon = Muon(hidden, train.lr, train.weight_decay, **train.optimizer_args)
        return [muon, _adamw(train, others, {})] if others else [muon]
    function = plugins.load(KEY, train.optimizer, BUILT_IN)
    is_named = next(iter(inspect.signature(function).parameters)).startswith("named")
    with _blamed(train.optimizer, weights):
        made = function(list(weights.items() if is_named else weights.values()), **_arguments(train, function))
    parts = list(made) if isinstance(made, list | tuple) else [made]
    if not parts or not all(isinstance(part, torch.optim.Optimizer) for part in parts):
        raise UserError(f"{KEY}: {train.optimizer} must return a torch optimizer or a list of them, not {made!r:.80}.")
    return parts


def check(train: TrainConfig) -> None:
    """All that can be known before weights load."""
    for key in train.optimizer_args.keys() & OWN_KEYS:
        raise UserError(f"{KEY}_args.{key}: set train.{key} instead.")
    function = plugins.load(KEY, train.optimizer, BUILT_IN)
    try:
        if train.optimizer in BUILT_IN:
            build(train, {"matrix": torch.nn.Parameter(torch.zeros(2, 2))}, {"matrix"})
            return
        inspect.signature(function).bind([], **(arguments := _arguments(train, function)))
    except (TypeError, ValueError, RuntimeError) as error:
        raise UserError(
            f"{KEY}: {train.optimizer} cannot be called with the parameters and {KEY}_args={train.optimizer_args} "
            f"({error})."
        ) from None
    for key in (key for key in OWN_KEYS if key not in arguments and getattr(train, key) != getattr(TrainConfig(), key)):
        ranks.print0_once(f"warning: train.{key} has no effect, since {train.optimizer} has no argument `{key}`.")


def _arguments(train: TrainConfig, function: Callable[..., Any]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    own = {"lr": train.lr, "betas": tuple(train.betas), "weight_decay": train.weight_decay}
    return {k: v for k, v in own.items() if k in parameters or (k == "lr" and takes_any)} | train.optimizer_args


def _adamw(train: TrainConfig, weights: Weights, arguments: dict[str, Any]) -> torch.optim.Optimizer:
    """With the state that it would make at its first step, so that there is something to load into."""
    betas, arguments = (train.betas[0], train.betas[1]), {"fused": True} | arguments
    optimizer = torch.optim.AdamW(weights.items(), train.lr, betas, weight_decay=train.weight_decay, **arguments)
    parts = ["exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * bool(arguments.get("amsgrad"))]
    for weight in weights.values():
        step = torch.zeros((), device=weight.device if arguments["fused"] else "cpu")
        optimizer.state[weight] = {"step": step, **{name: torch.zeros_like(weight) for name in parts}}
    return optimizer


@contextmanager
def _blamed(reference: str, weights: Weights) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if reference in BUILT_IN or isinstance(error, UserError | torch.OutOfMemoryError):
            raise
        hint = "\nIts parameters are DTensors here." * any(isinstance(w, DTensor) for w in weights.values())
        raise UserError(f"{KEY}: {reference} raised {plugins.blame(error, plugins.file_of(reference))}{hint}") from None


def learning_rate(train: TrainConfig, step: int, steps: int) -> float:
    """Steps count from 1. The first step after warm-up has the peak rate, and the last one is not wasted on zero."""
    if step <= train.warmup_steps:
        return train.lr * step / train.warmup_steps
    done = (step - 1 - train.warmup_steps) / (steps - train.warmup_steps)
    left = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[train.schedule]
    return train.lr * (train.min_lr_ratio + (1 - train.min_lr_ratio) * left)

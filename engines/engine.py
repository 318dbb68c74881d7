"""The interface that both engines have, and which of them a config asks for."""

import importlib.util
from array import array
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple

import torch

from oneloop.models.network import Network
from oneloop.runtime import ranks
from oneloop.runtime.errors import UserError
from oneloop.settings.choices import VllmChoices
from oneloop.settings.schema import Config


class Request(NamedTuple):
    """One sample. Neighbours with the same prompt share its prefill."""

    prompt_ids: Sequence[int]
    seed: int
    max_new_tokens: int | None = None  # in a stream: in place of the usual limit


class Completion(NamedTuple):
    ids: "array[int]"  # with the stop token, if one ended it
    logprobs: "array[float]"  # at the sampling temperature
    truncated: bool


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    temperature: float  # 0 is greedy
    stop_ids: frozenset[int]
    stop_strings: tuple[str, ...] = ()
    top_p: float = 1.0
    top_k: int | None = None


# Takes up new requests, does a little work, and returns what has finished. Each key is an episode's.
Stream = Callable[[Mapping[int, Request]], dict[int, Completion]]


class Engine:
    name: str
    most_episodes = 1024  # that a rank plays at once
    prefilled = 0  # prompt tokens that its streams had to compute
    choices: VllmChoices | None = None
    memory = 0  # bytes that it took at its start
    ranks_per_copy = 1  # ranks that work on the same requests

    def sample(self, network: Network, requests: Sequence[Request], sampling: Sampling) -> list[Completion]:
        """Deal the requests out over the ranks. All ranks get all completions, in order. Collective."""
        copy, place = divmod(ranks.rank(), self.ranks_per_copy)
        own = ranks.shard(requests, copy, ranks.world_size() // self.ranks_per_copy)
        completions = self.generate(network, own, sampling)
        pieces = ranks.pieces_for(len(requests) * sampling.max_new_tokens)
        return ranks.unshard(completions if place == 0 else [], pieces)

    def prepare(self, network: Network) -> None:
        """Check that it can sample from this network, before the phase begins. Collective."""

    def sync(self, network: Network) -> None:
        """Take the network's current weights, unless the engine has them. Collective."""

    def generate(self, network: Network, requests: Sequence[Request], sampling: Sampling) -> list[Completion]:
        """This rank's requests, perhaps none. Collective."""
        raise NotImplementedError

    def stream(self, network: Network, sampling: Sampling) -> AbstractContextManager[Stream]:
        """For requests that come and go. Of the ranks that share a copy, only the first gives any. Collective."""
        raise NotImplementedError

    def describe(self, network: Network) -> str:
        """For a run's first line."""
        return self.name

    def sleep(self) -> None:
        """Give memory back to the trainer until the next sync."""


def engine_kind(config: Config) -> tuple[str, str]:
    """The engine's name, and why `auto` did not take vLLM."""
    installed = importlib.util.find_spec("vllm") is not None
    if config.rollout.engine == "vllm" and not installed:
        raise UserError("rollout.engine: vLLM is not installed. `pip install vllm`, or set rollout.engine=torch.")
    if config.rollout.engine != "auto":
        return config.rollout.engine, ""
    if not torch.cuda.is_available():
        return "torch", "no GPU"
    return ("vllm", "") if installed else ("torch", "vLLM is not installed")

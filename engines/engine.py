"""The interface of an inference engine, which turns prompts into sampled completions.

`TorchEngine` in builtin/torch_engine.py and `VllmEngine` in vllm/vllm_engine.py implement it. A single-turn rollout
calls `Engine.sample`. Episodes that go on over several turns, and samples that go on over several steps, use
`Engine.stream`.
"""

import importlib.util
from array import array
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple

import torch

from oneloop.models.network import Network
from oneloop.records import KeptSets
from oneloop.runtime import ranks
from oneloop.runtime.errors import UserError
from oneloop.settings.choices import VllmChoices
from oneloop.settings.schema import Config


class Request(NamedTuple):
    """A request for one completion of a prompt. Consecutive requests with the same prompt share its prefill."""

    prompt_ids: Sequence[int]
    seed: int
    max_new_tokens: int | None = None  # This overrides `Sampling.max_new_tokens`.
    # Only a `Stream` reads the remaining fields.
    sampling: "Sampling | None" = None  # This overrides the stream's stop tokens and stop strings.
    resumes_at: int = 0  # For a completion that was paused: how many of its tokens end `prompt_ids`.


class Completion(NamedTuple):
    """The tokens that an engine sampled for one request, with their log-probabilities."""

    ids: "array[int]"  # includes the stop token, if one ended the completion
    logprobs: "array[float]"  # at the sampling temperature
    truncated: bool  # whether the completion reached the token limit without stopping
    kept_sets: KeptSets | None = None  # set if `Sampling.reports_kept_sets`


@dataclass(frozen=True)
class Sampling:
    """The sampling parameters and stop conditions that all requests of one call share."""

    max_new_tokens: int
    temperature: float  # 0 means greedy decoding.
    stop_ids: frozenset[int]
    stop_strings: tuple[str, ...] = ()
    top_p: float = 1.0
    top_k: int | None = None
    reports_kept_sets: bool = False  # whether to record what top-p and top-k kept for each token. It needs `top_k`.

    @property
    def most_ids_reported(self) -> int:
        """About the most token ids that one completion holds, with those of its kept sets."""
        return self.max_new_tokens * (self.top_k if self.top_k and self.reports_kept_sets else 1)


class Stream:
    """A running batch that requests may join and leave at any decoding iteration. The caller gives each a key.

    In a tensor-parallel group, only the first rank submits and pauses requests. The others repeat that in `catch_up`.
    """

    def __call__(self, requests: Mapping[int, Request]) -> dict[int, Completion]:
        """Add these requests, run one decoding iteration, and return the completions that have finished."""
        raise NotImplementedError

    def pause(self, keys: Collection[int]) -> dict[int, Completion]:
        """Take the requests with these keys out of the batch, and return the tokens that they have so far.

        Their KV caches are freed, and so is any cache that a finished request has left for its episode's next turn.
        """
        raise NotImplementedError

    def queued_keys(self) -> list[int]:
        """Return the keys of the requests that have got no token since the last call, as the KV cache had no room."""
        return []

    def catch_up(self) -> None:
        """Have the other ranks of a tensor-parallel group repeat the first rank's calls. All ranks must call this.

        They work in step with the first rank, and return when that rank gets here too.
        """


class Engine:
    """The base class of inference engines. A subclass implements `generate` and `stream`.

    One copy of an engine runs on each rank, or on several consecutive ranks under vLLM's tensor parallelism.
    """

    name: str
    max_concurrent_episodes = 1024  # the most episodes that one rank runs at once
    max_batch_size = 1024  # the most samples that one copy of the engine decodes at once
    prefilled = 0  # a running count of the prompt tokens that were not found in a KV cache.
    decode_steps = 0  # a running count of this rank's decoding iterations, each of which gives a batch one more token
    choices: VllmChoices | None = None  # vLLM's memory settings
    memory = 0  # the bytes that the engine allocated when it started
    ranks_per_copy = 1  # the tensor-parallel size: this many ranks work on the same requests

    def sample(self, network: Network, requests: Sequence[Request], sampling: Sampling) -> list[Completion]:
        """Sample one completion for each request, with the work divided among the ranks.

        All ranks must call this with the same requests. Each rank gets all completions, in the order of the requests.
        """
        num_copies = ranks.world_size() // self.ranks_per_copy
        copy_index, rank_in_copy = divmod(ranks.rank(), self.ranks_per_copy)
        local_requests = ranks.shard(requests, copy_index, num_copies)
        local_completions = self.generate(network, local_requests, sampling)
        if rank_in_copy != 0:
            local_completions = []  # The first rank of this copy contributes the same completions.
        # All-gather the completions. Many tokens are sent in several pieces, to limit the memory that this takes.
        num_pieces = ranks.pieces_for(len(requests) * sampling.most_ids_reported)
        return ranks.unshard(local_completions, num_pieces)

    def counts(self) -> tuple[int, int]:
        """Return the running counts `decode_steps` and `prefilled`."""
        return self.decode_steps, self.prefilled

    def prepare(self, network: Network) -> None:
        """Run any start-up checks that the engine needs for this network. All ranks must call this.

        The base class does nothing here.
        """

    def sync(self, network: Network) -> None:
        """Copy the network's current weights into the engine, unless it has them. All ranks must call this.

        The built-in engine has no weights of its own, and does nothing here.
        """

    def generate(self, network: Network, requests: Sequence[Request], sampling: Sampling) -> list[Completion]:
        """Sample one completion for each of this rank's requests. All ranks must call this, even with no requests."""
        raise NotImplementedError

    def stream(self, network: Network, sampling: Sampling) -> AbstractContextManager[Stream]:
        """Return a context manager for continuous batching, which yields a `Stream`. All ranks must call this."""
        raise NotImplementedError

    def describe(self, network: Network) -> str:
        """Return the engine's name, for the first line that a run prints. A subclass may add details."""
        return self.name

    def sleep(self) -> None:
        """Release the engine's GPU memory to the trainer until the next `sync`. The built-in engine holds none."""


class EngineKind(NamedTuple):
    """Which engine a config selects."""

    name: str  # "vllm" or "torch"
    fallback_reason: str = ""  # why `rollout.engine: auto` did not select vLLM


def engine_kind(config: Config) -> EngineKind:
    """Return the name of the engine that `rollout.engine` selects, and any reason why `auto` fell back to "torch".

    `auto` selects "vllm" if vLLM is installed and there is a GPU. Asking for vLLM without having it raises `UserError`.
    """
    has_vllm = importlib.util.find_spec("vllm") is not None
    if config.rollout.engine == "vllm" and not has_vllm:
        raise UserError("rollout.engine: vLLM is not installed. `pip install vllm`, or set rollout.engine=torch.")
    if config.rollout.engine != "auto":
        return EngineKind(config.rollout.engine)
    if not torch.cuda.is_available():
        return EngineKind("torch", "no GPU")
    if not has_vllm:
        return EngineKind("torch", "vLLM is not installed")
    return EngineKind("vllm")

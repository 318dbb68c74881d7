"""The built-in engine: batched sampling from the trainer's own weights, so there is nothing to sync.

Shapes: B live samples, V vocabulary.
"""

import contextlib
import dataclasses
import functools
import itertools
import random
from array import array
from collections.abc import Iterator, Mapping, Sequence

import torch

from oneloop.engines.builtin.decoding import SharedPromptDecoder, StockDecoder, cache_flaw, choose, has_stopped
from oneloop.engines.builtin.torch_stream import TorchStream
from oneloop.engines.engine import Completion, Engine, Request, Sampling, Stream
from oneloop.models.linear import fixed_weights
from oneloop.models.network import Network
from oneloop.runtime import ranks
from oneloop.settings.choices import Choices
from oneloop.settings.schema import Config

PREFILL_MICRO_BATCHES = 4  # a pass without gradient holds one layer's activations, not all


class TorchEngine(Engine):
    name = "torch"

    def __init__(self, batch_size: int, prefill_tokens: int) -> None:
        self.batch_size, self.prefill_tokens, self.most_episodes = batch_size, prefill_tokens, batch_size

    @staticmethod
    def of(config: Config) -> "TorchEngine":
        tokens = (
            Choices.micro_batch_tokens if config.train.micro_batch_tokens == "auto" else config.train.micro_batch_tokens
        )
        return TorchEngine(config.rollout.batch_size, PREFILL_MICRO_BATCHES * tokens)

    def generate(self, network: Network, requests: Sequence[Request], sampling: Sampling) -> list[Completion]:
        with network.gathered(), fixed_weights(), torch.compiler.set_stance("force_eager"):
            is_padded = network.attn_backend == "padded"
            uses_cache = is_padded and _has_usable_cache(network)
            completions = []
            for batch in self._batches(requests, one_prompt=is_padded):
                decoder = StockDecoder(network, uses_cache) if is_padded else SharedPromptDecoder(network)
                completions += _decode(decoder, batch, sampling)
            return completions

    @contextlib.contextmanager
    def stream(self, network: Network, sampling: Sampling) -> Iterator[Stream]:
        stream = TorchStream(network, sampling, self.prefill_tokens)
        with network.gathered(), fixed_weights(), torch.compiler.set_stance("force_eager"):
            step: Stream = stream.step
            if network.attn_backend == "padded":
                ranks.print0_once(
                    "warning: on the padded path, the built-in engine reads a history again in each turn."
                )
                step = functools.partial(self._whole_turns, network, _has_usable_cache(network), sampling)
            with torch.enable_grad():  # users' code runs between its steps, and may want gradients
                yield step
        self.prefilled += stream.prefilled

    @torch.no_grad()
    def _whole_turns(
        self, network: Network, uses_cache: bool, sampling: Sampling, requests: Mapping[int, Request]
    ) -> dict[int, Completion]:
        finished = {}
        for key, request in requests.items():
            own = dataclasses.replace(sampling, max_new_tokens=request.max_new_tokens or sampling.max_new_tokens)
            (finished[key],) = _decode(StockDecoder(network, uses_cache), [[request]], own)
            self.prefilled += len(request.prompt_ids)
        return finished

    def _batches(self, requests: Sequence[Request], one_prompt: bool) -> Iterator[list[list[Request]]]:
        """Lists of groups. A group is split only if it alone is over the batch size."""
        batch: list[list[Request]] = []
        samples = tokens = 0
        for prompt, run in itertools.groupby(requests, key=lambda request: request.prompt_ids):
            while group := list(itertools.islice(run, self.batch_size)):
                is_full = samples + len(group) > self.batch_size or tokens + len(prompt) > self.prefill_tokens
                if batch and (is_full or one_prompt):
                    yield batch
                    batch, samples, tokens = [], 0, 0
                batch.append(group)
                samples, tokens = samples + len(group), tokens + len(prompt)
        if batch:
            yield batch


def _has_usable_cache(network: Network) -> bool:
    """On the padded path. Finding out takes a few passes."""
    if flaw := cache_flaw(network):
        ranks.print0_once(f"warning: sampling is slow, since {network.spec.name} has no usable cache ({flaw}).")
    return not flaw


def _decode(
    decoder: SharedPromptDecoder | StockDecoder, groups: list[list[Request]], sampling: Sampling
) -> list[Completion]:
    network = decoder.network
    # Each sample has a random stream of its own, so its tokens do not depend on its batch or rank.
    streams = [random.Random(request.seed) for group in groups for request in group]
    ids, logprobs = [array("i") for _ in streams], [array("f") for _ in streams]
    owner_B = torch.tensor([number for number, group in enumerate(groups) for _ in group], device=network.device)
    logits_BV = decoder.prefill([group[0].prompt_ids for group in groups], owner_B)
    live = list(range(len(streams)))
    for length in range(1, sampling.max_new_tokens + 1):
        tokens_B, logprob_B = choose(logits_BV, [streams[sample].random() for sample in live], sampling)
        for sample, token, logprob in zip(live, tokens_B.tolist(), logprob_B.tolist(), strict=True):
            ids[sample].append(token)
            logprobs[sample].append(logprob)
        going = [place for place, sample in enumerate(live) if not has_stopped(ids[sample], network, sampling)]
        dropped, live = len(going) < len(live), [live[place] for place in going]
        if not live or length == sampling.max_new_tokens:
            break
        if dropped:
            decoder.keep(torch.tensor(going, device=network.device))
            tokens_B = tokens_B[going]
        logits_BV = decoder.step(tokens_B)
    return [Completion(ids[sample], logprobs[sample], truncated=sample in live) for sample in range(len(streams))]

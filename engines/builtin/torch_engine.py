"""The built-in engine: batched sampling from the trainer's own weights, so there are no weights to sync.

A single-turn rollout goes from `TorchEngine.generate` to `_sample_batch`, which is the loop over tokens. The loop gets
its logits from a decoder, which runs the model and holds the KV cache. The engine has two decoders of its own:

- `SharedPromptDecoder` (decoding.py) serves `generate`, where a group of samples continues each prompt. It stores each
  prompt's keys and values once for the whole group. On groups, it is about 1.4 times as fast as `EpisodeDecoder`.
- `EpisodeDecoder` (histories.py) serves `stream`, where episodes join and leave the batch at any step. It stores a
  whole KV cache for each episode, which the episode's next turn continues.

Both replace the model's attention. A model that does not allow this runs on the `padded` attention backend, and
`StockDecoder` (stock_decoder.py) then serves both methods through the unmodified transformers model.

Shapes: B unfinished samples, V vocabulary.
"""

import contextlib
import itertools
from array import array
from collections.abc import Collection, Iterator, Mapping, Sequence

import torch

from oneloop.engines.builtin.decoding import (
    SharedPromptDecoder,
    has_stopped,
    record_kept_sets,
    sample_next_tokens,
    sampling_logprobs,
    token_generator,
)
from oneloop.engines.builtin.stock_decoder import StockDecoder, has_usable_cache
from oneloop.engines.builtin.torch_stream import TorchStream
from oneloop.engines.engine import Completion, Engine, Request, Sampling, Stream
from oneloop.models.linear import fixed_weights
from oneloop.models.network import Network
from oneloop.records import KeptSets
from oneloop.runtime import ranks
from oneloop.settings.choices import Choices
from oneloop.settings.schema import Config

# A prefill may have as many tokens as this many training micro-batches. It needs no gradient, so it holds the
# activations of only one layer at a time.
PREFILL_MICRO_BATCHES = 4

RequestGroup = list[Request]  # requests that have the same prompt


class TorchEngine(Engine):
    """The inference engine that samples from the trainer's own model, in plain PyTorch.

    It decodes up to `batch_size` samples at once, and prefills about `prefill_tokens` prompt tokens in a forward pass.
    """

    name = "torch"

    def __init__(self, batch_size: int, prefill_tokens: int) -> None:
        """Store the limits: `batch_size` samples decode at once, and a prefill takes about `prefill_tokens` tokens."""
        self.batch_size = batch_size
        self.prefill_tokens = prefill_tokens
        self.max_concurrent_episodes = batch_size
        self.max_batch_size = batch_size

    @staticmethod
    def from_config(config: Config) -> "TorchEngine":
        """Build the engine with `rollout.batch_size`, and a prefill budget of four training micro-batches' tokens."""
        micro_batch_tokens = config.train.micro_batch_tokens
        if micro_batch_tokens == "auto":
            micro_batch_tokens = Choices.micro_batch_tokens  # the class's default
        return TorchEngine(config.rollout.batch_size, PREFILL_MICRO_BATCHES * micro_batch_tokens)

    def generate(self, network: Network, requests: Sequence[Request], sampling: Sampling) -> list[Completion]:
        """Sample one completion for each of this rank's requests, in batches, from the trainer's own model.

        With the `padded` attention backend, the unmodified transformers model samples one prompt's requests at a time.
        The sharded weights are all-gathered for the duration, so all ranks must call this, even with no requests.
        """
        # The weights are all-gathered once, so that ranks may then run different numbers of forward passes.
        # `fixed_weights` lets the CPU's matmuls reuse a faster layout of each weight. Compiled layers run eagerly.
        with network.gathered_no_grad(), fixed_weights(), torch.compiler.set_stance("force_eager"):
            if network.attn_backend == "padded":
                return self._generate_with_stock_model(network, requests, sampling)
            completions = []
            for groups in self._split_into_batches(requests):
                completions += self.decode(SharedPromptDecoder(network), groups, sampling)
            return completions

    def _split_into_batches(self, requests: Sequence[Request]) -> Iterator[list[RequestGroup]]:
        """Group consecutive requests by prompt, and yield batches of whole groups, each as a list of lists of requests.

        A batch has at most `batch_size` requests and `prefill_tokens` prompt tokens. A prompt counts once for its
        group. A prompt that is longer than `prefill_tokens` gets a batch to itself.
        """
        batch: list[RequestGroup] = []
        num_samples = 0
        num_prompt_tokens = 0
        for group in self._group_by_prompt(requests):
            prompt_length = len(group[0].prompt_ids)
            too_many_samples = num_samples + len(group) > self.batch_size
            too_many_tokens = num_prompt_tokens + prompt_length > self.prefill_tokens
            if batch and (too_many_samples or too_many_tokens):
                yield batch
                batch = []
                num_samples = 0
                num_prompt_tokens = 0
            batch.append(group)
            num_samples += len(group)
            num_prompt_tokens += prompt_length
        if batch:
            yield batch

    def _group_by_prompt(self, requests: Sequence[Request]) -> Iterator[RequestGroup]:
        """Yield lists of consecutive requests that have the same prompt, with at most `batch_size` in a list."""
        for _, same_prompt in itertools.groupby(requests, key=lambda request: request.prompt_ids):
            while group := list(itertools.islice(same_prompt, self.batch_size)):
                yield group

    def _generate_with_stock_model(
        self, network: Network, requests: Sequence[Request], sampling: Sampling
    ) -> list[Completion]:
        """Sample one completion for each request with the unmodified transformers model, one prompt at a time.

        This first tests the model's own KV cache. If that is unusable, it warns and decodes without a cache.
        """
        uses_cache = has_usable_cache(network)
        completions = []
        for group in self._group_by_prompt(requests):
            completions += self.decode(StockDecoder(network, uses_cache), [group], sampling)
        return completions

    def decode(
        self, decoder: SharedPromptDecoder | StockDecoder, groups: list[RequestGroup], sampling: Sampling
    ) -> list[Completion]:
        """Sample one batch of requests to their ends with this decoder, and count its decoding iterations."""
        completions = _sample_batch(decoder, groups, sampling)
        self.decode_steps += max(len(completion.ids) for completion in completions)
        return completions

    @contextlib.contextmanager
    def stream(self, network: Network, sampling: Sampling) -> Iterator[Stream]:
        """Yield a `Stream` for continuous batching, and keep the weights all-gathered. All ranks must call this.

        A model on the `padded` attention backend gets a warning, and each call then samples its requests to their end.
        """
        with network.gathered_no_grad(), fixed_weights(), torch.compiler.set_stance("force_eager"):
            stream: Stream
            if network.attn_backend == "padded":
                ranks.print0_once(
                    "warning: on the padded path, the built-in engine reads a history again in each turn, and cannot "
                    "pause a turn."
                )
                stream = _StockStream(self, network, sampling)
            else:
                stream = TorchStream(self, network, sampling, self.prefill_tokens)
            with torch.enable_grad():  # Users' code runs between the stream's steps, and may need gradients.
                yield stream


class _StockStream(Stream):
    """The stream of a model on the `padded` attention backend, which finishes each request in the call that adds it."""

    def __init__(self, engine: TorchEngine, network: Network, sampling: Sampling) -> None:
        """Store the arguments, and test whether the model's own KV cache can be used."""
        self.engine = engine
        self.network = network
        self.sampling = sampling
        self.uses_cache = has_usable_cache(network)

    @torch.no_grad()
    def __call__(self, requests: Mapping[int, Request]) -> dict[int, Completion]:
        """Sample each request to its end with the unmodified transformers model, one at a time."""
        finished = {}
        for key, request in requests.items():
            decoder = StockDecoder(self.network, self.uses_cache)
            (finished[key],) = self.engine.decode(decoder, [[request]], request.sampling or self.sampling)
            self.engine.prefilled += len(request.prompt_ids)
        return finished

    def pause(self, keys: Collection[int]) -> dict[int, Completion]:
        """Return nothing, since no request is ever left unfinished."""
        return {}


def _sample_batch(
    decoder: SharedPromptDecoder | StockDecoder, groups: list[RequestGroup], sampling: Sampling
) -> list[Completion]:
    """Prefill the prompts, then sample token by token until each sample stops or reaches its token limit.

    Each of the `groups` is a list of requests that share a prompt. Return one completion for each request, in order.
    """
    network = decoder.network
    # Each sample has a random generator of its own, so its tokens do not depend on its batch or its rank.
    generators = []
    prompt_indices = []
    token_limits = []
    for prompt_index, group in enumerate(groups):
        for request in group:
            generators.append(token_generator(request))
            prompt_indices.append(prompt_index)
            token_limits.append(request.max_new_tokens or sampling.max_new_tokens)
    num_samples = len(generators)
    ids = [array("i") for _ in range(num_samples)]
    logprobs = [array("f") for _ in range(num_samples)]
    kept_sets = [KeptSets.joined() if sampling.reports_kept_sets else None for _ in range(num_samples)]

    prompts = [group[0].prompt_ids for group in groups]
    logits_BV = decoder.prefill(prompts, torch.tensor(prompt_indices, device=network.device))

    unfinished = list(range(num_samples))  # Row i of the batch belongs to the sample unfinished[i].
    truncated: set[int] = set()
    for length in itertools.count(1):
        uniforms = [generators[sample].random() for sample in unfinished]
        logp_BV = sampling_logprobs(logits_BV, sampling)
        tokens_B, logprob_B = sample_next_tokens(logp_BV, uniforms, sampling)
        if sampling.reports_kept_sets:
            record_kept_sets(logp_BV, [kept_sets[sample] for sample in unfinished])
        for sample, token, logprob in zip(unfinished, tokens_B.tolist(), logprob_B.tolist(), strict=True):
            ids[sample].append(token)
            logprobs[sample].append(logprob)

        going_on = [row for row, sample in enumerate(unfinished) if not has_stopped(ids[sample], network, sampling)]
        truncated.update(unfinished[row] for row in going_on if length == token_limits[unfinished[row]])
        kept_rows = [row for row in going_on if unfinished[row] not in truncated]
        some_stopped = len(kept_rows) < len(unfinished)
        unfinished = [unfinished[row] for row in kept_rows]
        if not unfinished:
            break
        if some_stopped:
            decoder.keep_rows(torch.tensor(kept_rows, device=network.device))
            tokens_B = tokens_B[kept_rows]
        logits_BV = decoder.step(tokens_B)

    return [
        Completion(ids[sample], logprobs[sample], sample in truncated, kept_sets[sample])
        for sample in range(num_samples)
    ]

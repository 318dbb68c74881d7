"""vLLM's running batch: submitting requests, stepping the engine, pausing requests, and reading what they sampled."""

from array import array
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch

from oneloop.engines.engine import Completion, Engine, Request, Sampling, Stream
from oneloop.engines.vllm.vllm_kept_sets import ROOM_FOR_TIES, record_kept_sets
from oneloop.records import KeptSets
from oneloop.runtime import ranks
from oneloop.runtime.ranks import derive_seed

STEPS_IN_PIPELINE = 2  # With asynchronous scheduling, vLLM has so many batches under way.

Enqueue = Callable[[Sequence[Sequence[int]], Sequence[Any]], None]  # It takes prompts, and `SamplingParams` for each.


class VllmStream(Stream):
    """The requests that vLLM is working on.

    All ranks of a tensor-parallel group must submit and pause the same requests at the same iterations. They either all
    call `step`, or the first rank uses the methods of `Stream`, which broadcast what it does.
    """

    def __init__(self, engine: Engine, llm: Any, enqueue: Enqueue, sampling: Sampling, vocab_size: int) -> None:
        """Start with no requests. `vocab_size` is the tokenizer's."""
        self.engine = engine
        self.llm = llm
        self.enqueue = enqueue
        self.sampling = sampling
        self.keys: dict[str, int] = {}  # the caller's key for each unfinished request, by vLLM's request id
        self.kept_sets: dict[str, KeptSets] = {}  # by request id, if they are wanted
        self.lengths_at_last_look: dict[str, int] = {}  # by request id
        self.top_logprobs = 0  # vLLM always reports the sampled token's log-probability, and then so many more.
        if sampling.reports_kept_sets:
            assert sampling.top_k
            self.top_logprobs = min(sampling.top_k + ROOM_FOR_TIES, vocab_size)

    def __call__(self, requests: Mapping[int, Request]) -> dict[int, Completion]:
        """Add these requests, run one decoding iteration, and return the completions that have finished."""
        self._broadcast_from_first_rank(("step", requests))
        return self.step(requests)

    def pause(self, keys: Collection[int]) -> dict[int, Completion]:
        """Abort the requests with these keys, and return the tokens that they have so far."""
        self._broadcast_from_first_rank(("abort", keys))
        return self.abort(keys)

    def catch_up(self) -> None:
        """On the other ranks of a tensor-parallel group, repeat the first rank's calls until that rank gets here."""
        while (call := self._broadcast_from_first_rank(None)) is not None:
            method, argument = call
            getattr(self, method)(argument)

    def queued_keys(self) -> list[int]:
        """Return the keys of the requests that have got no token since the last call, as the KV cache had no room."""
        before = self.lengths_at_last_look
        self.lengths_at_last_look = {
            request_id: len(state.logprobs_processor.logprobs) for request_id, state in self._request_states().items()
        }
        return [
            self.keys[request_id]
            for request_id, length in self.lengths_at_last_look.items()
            if length == before.get(request_id)
        ]

    def step(self, requests: Mapping[int, Request]) -> dict[int, Completion]:
        """Submit these requests, run one step of vLLM, and return the completions that finished, by request key."""
        if requests:
            self._submit(requests)
        if not self.keys:
            return {}

        self.engine.decode_steps += 1
        finished = {}
        for result in self.llm.llm_engine.step():
            if not result.finished:
                continue
            (output,) = result.outputs
            assert output.logprobs.token_ids == list(output.token_ids), "vLLM gave other tokens' log-probabilities"
            self._count_prefill(result)
            key = self.keys.pop(result.request_id)
            finished[key] = self._completion(result.request_id, output.logprobs, output.finish_reason == "length")
        return finished

    def abort(self, keys: Collection[int]) -> dict[int, Completion]:
        """Abort those of the unfinished requests that have these keys, and return the tokens that they have so far."""
        request_ids = [request_id for request_id, key in self.keys.items() if key in keys]
        if not request_ids:
            return {}
        states = self._request_states()  # vLLM returns nothing for an aborted request, so its tokens are read first.
        aborted = {}
        for request_id in request_ids:
            logprobs = states[request_id].logprobs_processor.logprobs
            if len(logprobs):
                self._count_prefill(states[request_id])
            aborted[self.keys.pop(request_id)] = self._completion(request_id, logprobs, truncated=False)
        self.llm.llm_engine.abort_request(request_ids)
        if not self.keys:  # No batch may be under way when the weights are freed or replaced.
            for _ in range(STEPS_IN_PIPELINE):
                self.llm.llm_engine.step()
        return aborted

    def _submit(self, requests: Mapping[int, Request]) -> None:
        """Add these requests to vLLM's queue, and begin to record their kept sets if those are wanted."""
        first_request_id = self.llm.request_counter.counter  # vLLM numbers its requests consecutively.
        new_keys = {str(request_id): key for request_id, key in enumerate(requests, first_request_id)}
        self.keys |= new_keys
        prompts = [request.prompt_ids for request in requests.values()]
        self.enqueue(prompts, [self._sampling_params(request) for request in requests.values()])
        if self.top_logprobs:
            states = self._request_states()
            for request_id in new_keys:
                self.kept_sets[request_id] = record_kept_sets(states[request_id])

    def _request_states(self) -> dict[str, Any]:
        """Return vLLM's record of each unfinished request, by request id."""
        states = self.llm.llm_engine.output_processor.request_states
        return {state.external_req_id: state for state in states.values()}

    def _completion(self, request_id: str, logprobs: Any, truncated: bool) -> Completion:
        """Return a request's completion, given vLLM's `FlatLogprobs` of its sampled tokens."""
        ids = array("i", logprobs.token_ids)
        kept_sets = self.kept_sets.pop(request_id, None)
        return Completion(ids, array("f", logprobs.logprobs), truncated, kept_sets)

    def _count_prefill(self, request: Any) -> None:
        """Add a request's prompt tokens that missed vLLM's prefix cache to the engine's counter `prefilled`."""
        if ranks.rank() % self.engine.ranks_per_copy == 0:  # A tensor-parallel group counts each prompt once.
            self.engine.prefilled += len(request.prompt_token_ids) - (request.num_cached_tokens or 0)

    def _broadcast_from_first_rank(self, message: Any) -> Any:
        """Broadcast `message` from the first rank of this tensor-parallel group, and return it on each of its ranks."""
        if self.engine.ranks_per_copy <= 1:
            return message
        from vllm.distributed import get_tp_group

        messages = [message]
        torch.distributed.broadcast_object_list(messages, group=get_tp_group().cpu_group, group_src=0)
        return messages[0]

    def _sampling_params(self, request: Request) -> Any:
        """Build vLLM's `SamplingParams` for one request, with its seed and any limit and stop conditions of its own.

        The model's EOS token stops only if it is in `stop_ids`.
        """
        from vllm import SamplingParams

        sampling = self.sampling
        stops = request.sampling or sampling
        return SamplingParams(
            # Each sample is its own request. With n > 1, neighbouring seeds would share random streams. A resumed
            # completion needs a new seed, or it could get the random numbers of its first tokens again.
            seed=derive_seed(request.seed, request.resumes_at) if request.resumes_at else request.seed,
            max_tokens=request.max_new_tokens or sampling.max_new_tokens,
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            top_k=sampling.top_k or 0,
            ignore_eos=True,
            stop_token_ids=sorted(stops.stop_ids),
            stop=list(stops.stop_strings),
            detokenize=bool(stops.stop_strings),
            skip_special_tokens=False,
            logprobs=self.top_logprobs,
            flat_logprobs=True,
        )

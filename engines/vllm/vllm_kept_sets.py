"""Reads from vLLM which tokens top-k and top-p have kept, for each token that it samples.

vLLM is asked for the log-probabilities of the top tokens, which are -inf for those that were cut off. Its own
`return_sampling_mask` would forbid greedy evaluation, and does not run on the CPU.
"""

import dataclasses
import functools
from typing import Any

import numpy as np

from oneloop.records import KeptSets

# Top-k also keeps the tokens that tie with the k-th, as many do in bf16. So vLLM is asked for this many more than k.
ROOM_FOR_TIES = 64


def record_kept_sets(request_state: Any) -> KeptSets:
    """Return empty kept sets that grow with each token of a new request, given vLLM's `RequestState` of it."""
    stock = request_state.logprobs_processor
    fields = {field.name: getattr(stock, field.name) for field in dataclasses.fields(stock)}
    recording = _recording_processor_class()(**fields)
    recording.kept_sets = KeptSets.joined()
    request_state.logprobs_processor = recording
    return recording.kept_sets


@functools.cache
def _recording_processor_class() -> type:
    """Return a subclass of vLLM's `LogprobsProcessor`. It is made on first use, since vLLM may not be installed."""
    from vllm.v1.engine.logprobs import LogprobsProcessor

    class RecordingProcessor(LogprobsProcessor):
        """Keeps the ids of the kept tokens. vLLM would store every top token, with its log-probability and its rank."""

        kept_sets: KeptSets

        def _update_sample_logprobs(self, top: Any) -> None:
            """`top` has a row for each new token. Column 0 is the sampled token, and the others are the most likely."""
            for ids, logprobs in zip(top.logprob_token_ids[:, 1:], top.logprobs[:, 1:], strict=True):
                self.kept_sets.append(ids[logprobs > -np.inf].tolist())
            sampled = top._replace(logprob_token_ids=top.logprob_token_ids[:, :1], logprobs=top.logprobs[:, :1])
            super()._update_sample_logprobs(sampled)

    return RecordingProcessor

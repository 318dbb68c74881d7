"""A turn that the engine writes in several stretches, because a partial rollout has paused it between two steps."""

from oneloop.engines.builtin.decoding import has_stopped, stop_string_tokens
from oneloop.engines.engine import Completion, Request, Sampling
from oneloop.models.network import Network
from oneloop.records import Sample


def request_for_rest(request: Request, turn: Sample, sampling: Sampling) -> Request:
    """Given the request for a whole turn, return the one that goes on after any tokens that `turn` already has."""
    assert request.max_new_tokens
    ids = [*request.prompt_ids, *turn.stored.completion_ids]
    return Request(ids, request.seed, request.max_new_tokens - turn.length, sampling, resumes_at=turn.length)


def add_stretch(turn: Sample, completion: Completion, network: Network, sampling: Sampling) -> tuple[Sample, bool]:
    """Return the turn with the engine's new tokens, and whether a stop string spans the pause before them.

    The engine sees only the new tokens, and so misses such a string. The tokens after it are cut off here.
    """
    stop_length = None
    if turn.length and sampling.stop_strings:
        reach = stop_string_tokens(sampling)
        tail = list(turn.stored.completion_ids[-reach:])
        for length, token in enumerate(completion.ids[:reach], 1):
            tail.append(token)
            if has_stopped(tail, network, sampling):
                stop_length = length
                break
    if stop_length:
        kept_sets = completion.kept_sets.first(stop_length) if completion.kept_sets else None
        completion = Completion(completion.ids[:stop_length], completion.logprobs[:stop_length], False, kept_sets)
    if completion.ids:
        turn = turn.with_sampled_tokens(*completion)
    return turn, stop_length is not None

"""Pack a micro-batch into one sequence without padding, in which tokens that rows share appear only once.

A row is one sample's prompt and completion. The packed sequence, or pack, is a prefix tree in depth-first order. Each
node of the tree is a run of tokens, called a segment. With a system prompt and two completions for each of two prompts:

    [system] [prompt A] [completion A1] [completion A2] [prompt B] [completion B1] [completion B2]

A token attends to all tokens of its segment's ancestors, and causally to its own segment. So A2 sees the system prompt
and prompt A, but not A1. An episode's turns lie on one path of the tree, which branches where a history was rewritten.

A token is "picked" if its hidden state is read, because it predicts a completion token. The others are "inner".
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from oneloop.records import Ids, Pair, pairs_of
from oneloop.runtime.ranks import upload

Path = tuple[range, ...]  # the indices in the pack of one sequence's tokens: a range for each segment from the root on
MIN_SHARED_PREFIX = 16  # A shorter prefix of all prompts is not worth a segment of its own.
# FSDP's collectives need every rank in every pass, so a rank without rows runs this one, with a loss weight of zero.
FILLER: Pair = ([0, 0], [0])


class Segment(NamedTuple):
    """A node of the prefix tree: consecutive tokens of the pack that have the same ancestors."""

    path: Path  # the indices of its ancestors' tokens, and then of its own
    queries: int  # Attention is computed for this many of its last tokens.

    @property
    def span(self) -> range:
        """The indices in the packed sequence of this prefix-tree node's own tokens, without its ancestors'."""
        return self.path[-1]

    @property
    def num_keys(self) -> int:
        """The number of keys that this prefix-tree node's last token attends to: its ancestors' tokens and its own."""
        return sum(map(len, self.path))


class Picked(NamedTuple):
    """A pack's tokens, split into the P picked ones and the I inner ones, which the last layer skips."""

    picked_P: Tensor
    inner_I: Tensor
    order_N: Tensor  # Indexing `cat([inner, picked])` with this restores the pack's order.
    segments: list[Segment]  # with queries at the picked tokens only


@dataclass
class Pack:
    """A micro-batch as one sequence of N tokens, which predict the rows' T completion tokens.

    T can exceed N, since a shared prompt's last token predicts the first token of each of its completions.
    """

    tokens_N: Tensor
    positions_N: Tensor  # each token's position in its own row
    picks_T: Tensor  # for each completion token in row order, the index of the token that predicts it
    segments: list[Segment]
    paths: list[Path]  # for each pair of prompt and completion, the indices of its tokens
    # These three are on the host, so reading them does not wait for the GPU.
    tokens: np.ndarray
    positions: np.ndarray
    is_picked_N: np.ndarray  # whether a token's index is in `picks_T`

    @functools.cached_property
    def picked(self) -> Picked:
        """The packed tokens, split into those whose final hidden states are used ("picked") and the rest ("inner").

        The result has the indices of both, the permutation that restores the packed order, and the prefix tree's nodes
        with queries at the picked tokens only. Those are a node's last tokens, so their attention is still causal.
        """
        device = self.tokens_N.device
        picked = np.flatnonzero(self.is_picked_N)
        inner = np.flatnonzero(~self.is_picked_N)
        order = np.argsort(np.concatenate([inner, picked]))
        segments = []
        for segment in self.segments:
            span = segment.span
            segments.append(Segment(segment.path, queries=int(self.is_picked_N[span.start : span.stop].sum())))
        return Picked(upload(picked, device), upload(inner, device), upload(order, device), segments)


def pack(rows: Sequence[Ids], share_prefix: bool, device: torch.device) -> Pack:
    """Pack the samples' prompt and completion ids into one sequence without padding, with its tensors on `device`.

    Each of `rows` is a pair of prompt and completion, or a list of pairs for a multi-turn episode. The result also has
    the position ids, the prefix tree for attention, and the index of the token that predicts each completion token. If
    `share_prefix`, prefixes that samples share appear once. A completion's last token predicts nothing, so it is left
    out.
    """
    pairs = [pair for row in rows for pair in pairs_of(row)]
    has_episodes = any(isinstance(row, list) for row in rows)
    tree = _Tree()
    if not has_episodes:
        paths = _add_by_prompt(tree, pairs, share_prefix)
    elif share_prefix:
        paths = _add_as_trie(tree, pairs)
    else:
        paths = [path for row in rows for path in _add_as_trie(tree, pairs_of(row))]

    # The prompt's last token predicts the completion's first, and so on to the end of the path.
    picks = np.concatenate(
        [indices_in(path)[len(prompt) - 1 :] for path, (prompt, _) in zip(paths, pairs, strict=True)]
    )
    is_picked = np.zeros(len(tree.tokens), bool)
    is_picked[picks] = True
    if has_episodes:
        # `Pack.picked` needs a segment's picked tokens to be its last, so the tokens between two turns are picked too.
        for segment in tree.segments:
            in_segment = is_picked[segment.span.start : segment.span.stop]
            np.logical_or.accumulate(in_segment, out=in_segment)

    tokens = np.array(tree.tokens)
    positions = np.concatenate(
        [np.arange(segment.num_keys - segment.queries, segment.num_keys) for segment in tree.segments]
    )
    return Pack(
        tokens_N=upload(tokens, device),
        positions_N=upload(positions, device),
        picks_T=upload(picks, device),
        segments=tree.segments,
        paths=paths,
        tokens=tokens,
        positions=positions,
        is_picked_N=is_picked,
    )


class _Tree:
    """The tokens and segments of a pack while it is being built."""

    def __init__(self) -> None:
        """Start an empty packed sequence, with no tokens and no prefix-tree nodes."""
        self.tokens: list[int] = []
        self.segments: list[Segment] = []

    def add_segment(self, parent: Path, ids: Sequence[int]) -> Path:
        """Append the tokens `ids` to the packed sequence as a new node of the prefix tree, and return the node's path.

        A path has a range of token indices for each node from the root down. The new node is a child of the last node
        of `parent`. If `ids` is empty, nothing is added, and `parent` is returned.
        """
        if not ids:
            return parent
        start = len(self.tokens)
        path = (*parent, range(start, start + len(ids)))
        self.tokens.extend(ids)
        self.segments.append(Segment(path, queries=len(ids)))
        return path


def _add_by_prompt(tree: _Tree, pairs: Sequence[Pair], share_prefix: bool) -> list[Path]:
    """Add pairs of prompt and completion to the prefix tree, and return the ranges of token indices of each pair.

    With `share_prefix` there are up to three levels: any long prefix of all prompts, each distinct prompt, and each
    distinct completion. A prompt and its only completion make one node. Without `share_prefix`, each pair is one node.
    A completion's last token is left out.
    """
    indices_by_prompt: dict[object, list[int]] = defaultdict(list)
    for index, (prompt, _) in enumerate(pairs):
        indices_by_prompt[tuple(prompt) if share_prefix else index].append(index)
    prompts = [pairs[indices[0]][0] for indices in indices_by_prompt.values()]
    prefix_length = shared_prefix_length(prompts) if share_prefix and len(prompts) > 1 else 0
    root = tree.add_segment((), prompts[0][:prefix_length])

    paths = [Path()] * len(pairs)
    for prompt, indices in zip(prompts, indices_by_prompt.values(), strict=True):
        indices_by_completion: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for index in indices:
            _, completion = pairs[index]
            indices_by_completion[tuple(completion[:-1])].append(index)
        if len(indices_by_completion) > 1:
            parent = tree.add_segment(root, prompt[prefix_length:])
            unshared_prompt: Sequence[int] = ()
        else:  # A prompt and its only completion make one segment.
            parent = root
            unshared_prompt = prompt[prefix_length:]
        # Sorting lets the attention kernels take neighbours of equal length in one call.
        for completion in sorted(indices_by_completion, key=len):
            path = tree.add_segment(parent, (*unshared_prompt, *completion))
            for index in indices_by_completion[completion]:
                paths[index] = path
    return paths


def _add_as_trie(tree: _Tree, pairs: Sequence[Pair]) -> list[Path]:
    """Add pairs of prompt and completion to `tree` as a radix tree, and return each pair's ranges of token indices.

    Every shared prefix is stored once, and a completion's last token is left out. A node ends only where sequences
    diverge, so a turn that a later turn continues ends inside a node.
    """
    sequences = [_input_ids(pair) for pair in pairs]
    paths = [Path()] * len(pairs)
    # Each entry is a parent's path, its length in tokens, and the sequences that continue it with one same token.
    stack = [(Path(), 0, list(range(len(pairs))))]
    while stack:
        parent, start, indices = stack.pop()
        longest = max((sequences[index] for index in indices), key=len)
        stop = len(longest)
        for index in indices:
            agrees_until = start + common_prefix_length(sequences[index][start:], longest[start:])
            if agrees_until < len(sequences[index]):
                stop = min(stop, agrees_until)
        path = tree.add_segment(parent, longest[start:stop].tolist())

        indices_by_next_token: dict[int, list[int]] = defaultdict(list)
        for index in indices:
            sequence = sequences[index]
            if len(sequence) > stop:
                indices_by_next_token[sequence[stop]].append(index)
            else:
                paths[index] = (*parent, path[-1][: len(sequence) - start])
        stack += [(path, stop, branch) for branch in indices_by_next_token.values()]
    return paths


def shared_prefix_length(prompts: Sequence[Sequence[int]]) -> int:
    """Return the length of the prefix that all prompts share, such as a system prompt, or 0 if under 16 tokens."""
    prefix = prompts[0]
    for prompt in prompts:
        if prompt[: len(prefix)] != prefix:
            prefix = prefix[: common_prefix_length(np.asarray(prefix), np.asarray(prompt))]
    return len(prefix) if len(prefix) >= MIN_SHARED_PREFIX else 0


def indices_in(ranges: Sequence[range]) -> np.ndarray:
    """Return the indices in these ranges as one array."""
    return np.concatenate([np.arange(span.start, span.stop) for span in ranges])


def common_prefix_length(first: np.ndarray, second: np.ndarray) -> int:
    """Return the length of the longest common prefix of two arrays."""
    differs = first[: len(second)] != second[: len(first)]
    return int(differs.argmax()) if differs.any() else len(differs)


def added_tokens(pairs: Sequence[Pair]) -> list[int]:
    """Return how many input tokens each turn of an episode has beyond its common prefix with the previous turn.

    A turn is a pair of prompt and completion, and its input is both without the last token. Packed, the episode has no
    more tokens than the sum of these counts.
    """
    counts = []
    previous = np.zeros(0)
    for pair in pairs:
        sequence = _input_ids(pair)
        counts.append(len(sequence) - common_prefix_length(previous, sequence))
        previous = sequence
    return counts


def runs_of_turns(pairs: Sequence[Pair]) -> list[list[Pair]]:
    """Split an episode's turns, each a pair of prompt and completion, into consecutive groups that fit one sequence.

    Within a group, each prompt starts with the previous turn's prompt and completion. A new group begins wherever the
    history was rewritten.
    """
    runs = [[pairs[0]]]
    for previous, pair in itertools.pairwise(pairs):
        history = np.concatenate(previous)
        prompt, _ = pair
        if common_prefix_length(history, np.asarray(prompt)) < len(history):
            runs.append([])
        runs[-1].append(pair)
    return runs


def _input_ids(pair: Pair) -> np.ndarray:
    """Return the ids that the model reads for a pair: the prompt, and the completion without its last token."""
    return np.concatenate([np.asarray(ids, np.int32) for ids in pair])[:-1]

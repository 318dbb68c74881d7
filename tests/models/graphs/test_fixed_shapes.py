"""Seeded properties of padded packs, and the few sizes that a phase takes."""

import itertools
import random

import numpy as np
import pytest
import torch

from benchmarks import padding
from oneloop.models.graphs.fixed_shapes import FixedShapeAttention, GraphSizes, PackSize, PaddedPack, pad
from oneloop.models.packed import attention, varlen
from oneloop.models.packed.packing import pack
from tests.support.packs import random_episodes, random_pairs

CPU = torch.device("cpu")


def random_packs(count, seed=0):
    rng = random.Random(seed)
    return [pack((random_episodes if n % 2 else random_pairs)(rng), rng.random() < 0.8, CPU) for n in range(count)]


def test_all_padding_lies_inside_segments_that_flash_attention_takes():
    packs, held = random_packs(150), 0
    for first, rows in itertools.pairwise(packs):
        size = PackSize.of(first).with_room(1.0)
        assert size.holds(PackSize.of(first))
        held += size.holds(PackSize.of(rows))
        for candidate in (None, first, *([rows] if size.holds(PackSize.of(rows)) else [])):
            padded = PaddedPack(*(tensor.numpy() for tensor in pad(candidate, size, CPU)))
            assert list(map(len, padded)) == [size.tokens, size.tokens, size.keys, *[size.segments + 1] * 2]
            assert (padded.query_bounds[-1], padded.key_bounds[-1]) == (size.tokens, size.keys)
            queries, keys = np.diff(padded.query_bounds), np.diff(padded.key_bounds)
            assert (queries >= 1).all() and (queries <= keys).all() and keys.max() <= size.longest
            real_segments, real_tokens = (len(candidate.segments), len(candidate.tokens)) if candidate else (0, 0)
            real_keys, spare_keys = np.split(padded.key_index_K, [padded.key_bounds[real_segments]])
            assert (real_keys < real_tokens).all() and real_tokens <= spare_keys.min() <= spare_keys.max() < size.tokens
            assert np.ptp(keys[real_segments:]) <= 1
    assert 30 < held < 140


def test_a_long_pack_of_one_segment_and_a_pack_of_one_token_fit_their_own_sizes():
    for needed in (PackSize(1, 1, 1, 1), PackSize(30000, 30000, 1, 30000), PackSize(3000, 60000, 900, 70)):
        for headroom in (1.0, 1.25):
            assert needed.with_room(headroom).holds(needed)


@pytest.mark.parametrize(("window", "softcap", "has_sinks"), [(None, None, 0), (3, None, 1), (4, 0.7, 0)])
def test_attention_over_a_padded_pack_is_that_over_the_pack(window, softcap, has_sinks):
    """test_packing.py holds the latter to each row alone."""
    rule = varlen.AttentionArgs(0, 0.6, window, softcap, torch.arange(4.0) if has_sinks else None)
    for rows in random_packs(8, seed=1):
        size, count = PackSize.of(rows).with_room(1.1), len(rows.tokens)
        _, _, key_index, *bounds = pad(rows, size, CPU)
        heads = torch.randn(1, 8, size.tokens, 5, generator=torch.Generator().manual_seed(0), requires_grad=True)
        attend = FixedShapeAttention(
            varlen.VarlenBatch([(size.longest,) * 2], *bounds, key_index), "sdpa", regathers_keys=True
        )
        actual = attend(*heads.split([4, 2, 2], 1), rule)[:, :count]
        expected = attention.PackedAttention(rows, "sdpa")(*heads[:, :, :count].split([4, 2, 2], 1), rule)
        torch.testing.assert_close(actual, expected)
        torch.testing.assert_close(*(torch.autograd.grad(out.square().sum(), heads) for out in (actual, expected)))


def test_there_are_four_sizes_at_most_and_none_over_the_plans_limit():
    sizes = GraphSizes(most_tokens=4000)
    assert sizes.choose(PackSize(4001, 4001, 10, 500)) is None
    chosen = [sizes.choose(PackSize(tokens, tokens, 10, tokens // 10)) for tokens in (500, 1000, 505, 2000, 2900, 3900)]
    assert [size and size.tokens for size in chosen] == [576, 1088, 576, 2112, 3648, 4032]
    assert [size.tokens for size in sizes.known] == [1088, 2112, 3648, 4032]
    assert sizes.choose(PackSize(3500, 3500, 10, 350)) == chosen[4]
    assert sizes.choose(PackSize(500, 500, 10, 50)) == chosen[1]
    assert sizes.choose(PackSize(1000, 1000, 100, 10)) is None  # too many segments for any, and no larger


@pytest.mark.parametrize(("prompts", "draw"), [(256, padding.reference), (32, padding.at_the_limit)])
def test_shapes_like_the_recipes_are_padded_by_little(prompts, draw):
    """The short form of benchmarks/padding.py."""
    rng = random.Random(0)
    examples = [([1] * 76 + [n] * rng.randint(140, 160), [2] * rng.randint(5, 9)) for n in range(300)]
    result = padding.measure(examples, prompts, draw, steps=8)
    assert 0 < result.share < 0.15 and result.eager_share == 0

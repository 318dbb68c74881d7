import random
from fractions import Fraction

import pytest

from oneloop.data.mix.schedule import Schedule


def plain_stream(weights, length):
    """Sainte-Laguë as it is taught: each seat goes to the highest weight / (2 * seats + 1)."""
    seats, stream = dict.fromkeys(sorted(weights), 0), []
    for _ in range(length):
        name = max(seats, key=lambda name: Fraction(weights[name]) / (2 * seats[name] + 1))
        stream.append((name, seats[name]))
        seats[name] += 1
    return stream


@pytest.mark.parametrize("seed", range(20))
def test_any_stretch_is_that_of_the_plain_stream_and_an_epoch_ends_with_the_last_example(seed):
    rng = random.Random(seed)
    weights = {name: rng.choice([0, 1, 1, 2, 3, 0.1, 7.5]) for name in rng.sample("abcdefg", rng.randint(0, 6))}
    weights["z"] = 1
    schedule, expected = Schedule(weights), plain_stream(weights, 1200)
    for _ in range(20):
        start = rng.choice([0, 1, 2, rng.randrange(1000)])
        positions = range(start, start + rng.randint(1, 40))
        dealt = {
            position: (name, own)
            for name, draws in schedule.assign(positions).items()
            for position, own in zip(*draws, strict=True)
        }
        assert dealt == {position: expected[position] for position in positions}

    sizes = {name: rng.randint(1, 3) for name in weights if weights[name]}
    needed = 1 + max(expected.index((name, size - 1)) for name, size in sizes.items())
    assert needed <= schedule.epoch_size(sizes) < needed + len(sizes)  # Draws at the same time all count.

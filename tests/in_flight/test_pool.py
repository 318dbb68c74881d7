"""The pool's decisions, on seeded random lengths and without a model."""

import math
import random

import pytest

from oneloop.in_flight import pool
from oneloop.in_flight.pool import GroupInFlight, Slot


def new_group(step, size=1):
    return GroupInFlight(None, None, step, [Slot(index) for index in range(size)])


@pytest.mark.parametrize("seed", range(40))
def test_no_group_goes_over_the_limit_and_no_step_waits_for_ever(seed):
    rng = random.Random(seed)
    per_step, limit = rng.randint(1, 5), rng.randint(1, 4)
    size = math.ceil(rng.uniform(1, limit + 1) * per_step)
    groups, lags = [], set()
    for step in range(1, 40):
        missing, may_drop = per_step, 2 * per_step
        while missing:
            groups += [new_group(step) for _ in range(size - per_step + missing - len(groups))]
            while not (chosen := pool.choose_groups(groups, missing, step, per_step, limit)):
                unfinished = [group for group in groups if not group.is_whole]
                unfinished[-1 if seed % 2 else rng.randrange(len(unfinished))].slots[0].is_finished = True
            assert len(chosen) == missing and all(group.is_whole for group in chosen)
            groups = [group for group in groups if group not in chosen]
            lags.update(step - group.first_step for group in chosen)
            missing = min(may_drop, sum(rng.random() < 0.3 for _ in chosen))  # dynamic sampling
            may_drop -= missing
    assert max(lags) <= limit
    if seed % 2 and size > per_step:  # The oldest groups finish last, so only the limit gets them trained on.
        assert max(lags) == limit


@pytest.mark.parametrize("seed", range(40))
def test_no_engine_has_room_while_a_sample_waits(seed):
    rng = random.Random(seed)
    writers, capacity = range(0, 2 * rng.randint(1, 5), 2), rng.randint(1, 12)
    groups = [new_group(1, size=4) for _ in range(rng.randint(1, 8))]
    slots = [slot for group in groups for slot in group.slots]
    handed_out = []
    while not all(slot.is_finished for slot in slots):
        handed_out += [slot for _, slot in pool.hand_out(groups, writers, capacity)]
        loads = [sum(slot.holder == rank and not slot.is_finished for slot in slots) for rank in writers]
        assert max(loads) <= capacity
        assert all(slot.holder is not None for slot in slots) or min(loads) == capacity
        if not any(slot.is_finished for slot in slots) and len(slots) >= len(writers):
            assert min(loads) > 0
        rng.choice([slot for slot in handed_out if not slot.is_finished]).is_finished = True
    assert handed_out == slots  # Each went out once, and the oldest first.


def test_a_group_stays_on_one_rank():
    groups = [new_group(1, size=4) for _ in range(3)]
    pool.hand_out(groups, [0, 1], capacity=100)
    assert [{slot.holder for slot in group.slots} for group in groups] == [{0}, {1}, {0}]


def test_only_a_queue_beside_an_emptier_engine_moves():
    assert pool.samples_to_move({0: 9, 1: 4}, {0: [5, 6], 1: []}) == {5, 6}
    assert pool.samples_to_move({0: 9, 1: 5}, {0: [5, 6], 1: []}) == set()
    assert pool.samples_to_move({0: 9, 1: 1}, {0: [5, 6], 1: [7]}) == set()

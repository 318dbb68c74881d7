"""The groups that are in flight, which of them a step trains on, and which rank writes which sample.

Every rank has an equal copy of the pool, and makes the same decisions from it. Nothing here communicates.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from oneloop.plan.phase_spec import PhaseSpec
from oneloop.records import ExampleState, Sample

PackedDraft = dict[str, Any]  # A sample as far as it has been written. drafts.py packs it, and nothing changes it.


@dataclass(eq=False)
class Slot:
    """What all ranks know of one sample of a group."""

    key: int  # It is unique in the phase, and is also the key of the sample's requests to an engine.
    packed: PackedDraft | None = None  # as a rank last sent it. An episode with a live environment is never sent.
    is_finished: bool = False
    holder: int | None = None  # the rank that is writing the sample, or has its environment


@dataclass(eq=False)
class GroupInFlight:
    """One example that has been drawn and not yet trained on, with a slot for each of its samples."""

    spec: PhaseSpec  # of the example's task
    state: ExampleState
    first_step: int  # the step that drew it
    slots: list[Slot]
    prompt: Sample | None = None  # For single replies, this is the tokenized prompt. An episode makes its own.
    needs_one_rank: bool = False  # An episode is scored where its environment is, and a reward gets whole groups.

    @property
    def is_whole(self) -> bool:
        """Whether all the group's samples are finished."""
        return all(slot.is_finished for slot in self.slots)


def choose_groups(
    groups: Sequence[GroupInFlight], count: int, step: int, groups_per_step: int, max_staleness: int
) -> list[GroupInFlight] | None:
    """Return the `count` oldest whole groups for this step, or None if the step has to wait. `groups` are by age.

    A group must be trained on within `max_staleness` steps of its draw. So the step also waits unless the steps that
    follow can take all the groups that it leaves, oldest first, in time.
    """
    chosen = [group for group in groups if group.is_whole][:count]
    if len(chosen) < count:
        return None
    taken = set(chosen)
    left = [group for group in groups if group not in taken]
    for place, group in enumerate(left):
        earliest_step = step + 1 + place // groups_per_step
        if earliest_step > group.first_step + max_staleness:
            return None
    return chosen


def count_unfinished(groups: Sequence[GroupInFlight], writers: Collection[int]) -> dict[int, int]:
    """Return how many unfinished samples each of the ranks in `writers` holds."""
    loads = dict.fromkeys(writers, 0)
    for group in groups:
        for slot in group.slots:
            if slot.holder is not None and not slot.is_finished:
                loads[slot.holder] += 1
    return loads


def hand_out(
    groups: Sequence[GroupInFlight], writers: Collection[int], capacity: int
) -> list[tuple[GroupInFlight, Slot]]:
    """Give a `holder` to the unfinished samples that have none, oldest first, and return those that got one.

    Each goes to the rank with the fewest, and no rank gets more than `capacity`. The rest form a queue that all ranks
    draw from. A group's samples stay together and share their prompt's KV cache, unless a rank would then get no work.
    A group that `needs_one_rank` is never split. If it is larger than `capacity`, it goes to a rank that has nothing.
    """
    loads = count_unfinished(groups, writers)
    keeps_groups_together = sum(not group.is_whole for group in groups) >= len(writers)
    handed_out: list[tuple[GroupInFlight, Slot]] = []
    for group in groups:
        waiting = [slot for slot in group.slots if slot.holder is None and not slot.is_finished]
        while waiting:
            rank = min(loads, key=loads.__getitem__)
            room = capacity - loads[rank]
            if group.needs_one_rank:
                count = len(waiting) if len(waiting) <= room or not loads[rank] else 0
            else:
                count = min(room, len(waiting) if keeps_groups_together else 1)
            if count <= 0:
                return handed_out
            for slot in waiting[:count]:
                slot.holder = rank
                handed_out.append((group, slot))
            loads[rank] += count
            waiting = waiting[count:]
    return handed_out


def samples_to_move(loads: Mapping[int, int], queued_by_rank: Mapping[int, Sequence[int]]) -> set[int]:
    """Return the keys of the samples that wait in one engine's queue while another engine has far less to do.

    An engine has a queue if its KV cache is full. The other must have none, and under half as many samples.
    """
    loads_without_queue = [load for rank, load in loads.items() if not queued_by_rank[rank]]
    if not loads_without_queue:
        return set()
    return {key for rank, load in loads.items() if load > 2 * min(loads_without_queue) for key in queued_by_rank[rank]}

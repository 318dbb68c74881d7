"""A step of a partial rollout: more groups are written than the step needs, and it takes the first that are whole.

The other samples keep their tokens and log-probabilities, and the next step prefills them again under its weights.
Each rank decodes on its own for a short stretch, and then all ranks exchange what has finished. So they all see at the
same time that the step has its groups, and stop together.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from oneloop.data import scoring
from oneloop.in_flight import pool
from oneloop.in_flight.drafts import unpack_draft
from oneloop.in_flight.pool import GroupInFlight, Slot
from oneloop.in_flight.scoring import score_groups
from oneloop.in_flight.writer import DraftNews, Writer
from oneloop.records import Example, ExampleState, Group
from oneloop.rollout import Draw, Rollout, trainer_state_after, training_sampling
from oneloop.runtime import ranks
from oneloop.runtime.logs.metrics import Metrics

# Between two exchanges, the engines run `max_new_tokens / 32` iterations, and at least 1 and at most 16.
EXCHANGES_PER_LONGEST_REPLY = 32
MOST_ITERATIONS = 16
# A tool call may block its rank for long, and the others would wait for it at each exchange. So with tools the ranks
# exchange by the clock, after four times as long as the slowest call has just taken, and within these seconds.
LEAST_SECONDS = 0.05
MOST_SECONDS = 5.0


class _Report(NamedTuple):
    """What a rank tells the others at an exchange."""

    finished: list[DraftNews]
    queued_keys: list[int]
    slowest_seconds: float  # of a round of decoding and tool calls
    turns_to_score: int  # These two count the episodes of tasks that score each turn.
    turns_being_written: int


class InFlight:
    """Gives each step its groups from a pool that lasts from step to step. It stands in for `Rollout` in training."""

    def __init__(self, rollout: Rollout) -> None:
        """Start with an empty pool. `rollout` tokenizes and scores, and has the engine."""
        self.rollout = rollout
        self.spec = rollout.spec
        self.options = rollout.spec.config.rollout
        self.groups_per_step = rollout.spec.config.train.prompts_per_step
        self.groups: dict[int, GroupInFlight] = {}  # by example id, oldest first
        self.writer = Writer(rollout)
        # Under tensor parallelism, only the first rank of each copy of the engine holds drafts.
        self.writing_ranks = range(0, ranks.world_size(), rollout.engine.ranks_per_copy)

        self.goes_by_the_clock = any(spec.outside_agent or not spec.in_lock_step for spec in self.spec.task_specs)
        longest_reply = max(spec.config.rollout.max_new_tokens for spec in self.spec.task_specs)
        self.iterations = min(MOST_ITERATIONS, max(1, longest_reply // EXCHANGES_PER_LONGEST_REPLY))
        self.seconds = LEAST_SECONDS if self.goes_by_the_clock else 0.0

    def sample_and_score(self, draw: Draw, step: int) -> tuple[list[Group], Metrics]:
        """Write until the step has its groups, pause the rest, and return the scored groups and rollout metrics.

        `draw(n)` gives the next n examples by id. All ranks must call this.
        """
        rollout, network = self.rollout, self.rollout.agents.network
        counts_before = rollout.engine.counts()
        trainer_state = trainer_state_after(self.spec, step - 1)
        for group in self.groups.values():
            group.state.trainer_state = trainer_state
        with rollout.timer("sync"):
            rollout.engine.sync(network)

        with rollout.engine.stream(network, training_sampling(self.spec)) as stream:
            self.writer.begin_step(stream, trainer_state)
            kept, replaced = self._fill_batch(draw, step)
            self._pause({slot.key for group in self.groups.values() for slot in group.slots})
        del stream  # The built-in engine's stream holds its KV cache.
        tokens_written = sum(ranks.all_gather(self.writer.end_step()))

        metrics = rollout.step_metrics([*kept, *replaced], replaced, kept, counts_before)
        metrics["tokens/written"] = tokens_written
        return rollout.finish_rollout(kept), metrics

    def add_group(self, example_id: int, example: Example, first_step: int) -> GroupInFlight:
        """Put an example into the pool, as drawn in `first_step`, and return its group. No sample of it has begun."""
        # The seeds are those of the step that would draw this example in a synchronous run.
        state = self.rollout.new_state(example_id, example, example_id // self.groups_per_step + 1, first_step - 1)
        group_size = self.options.group_size
        slots = [Slot(key=example_id * group_size + index) for index in range(group_size)]
        group = GroupInFlight(self.rollout.spec_of(example), state, first_step, slots)
        has_environments = bool(group.spec.toolbox and group.spec.toolbox.environment(example))
        is_tied_to_ranks = has_environments or group.spec.outside_agent is not None
        group.needs_one_rank = is_tied_to_ranks and self.groups_per_step >= len(self.writing_ranks)
        self.groups[example_id] = group
        return group

    def close(self) -> None:
        """Close the environments, and stop the agents, of the episodes that are still in flight."""
        self.writer.close()

    def _fill_batch(self, draw: Draw, step: int) -> tuple[list[ExampleState], list[ExampleState]]:
        """Take whole groups out of the pool and score them, until the step has enough. All ranks must call this.

        Returns the step's examples, and those that dynamic sampling has dropped for their equal rewards. A new draw
        takes the place of each of those, while the other samples go on being written.
        """
        kept: list[ExampleState] = []
        replaced: list[ExampleState] = []
        most_replaced = self.options.resample_rounds * self.groups_per_step
        while len(kept) < self.groups_per_step:
            self._top_up(draw, step, num_kept=len(kept))
            chosen = self._write_until_whole(self.groups_per_step - len(kept), step)
            score_groups(self.rollout, self.writer, chosen)
            for group in chosen:
                del self.groups[group.state.example_id]
                if len(replaced) < most_replaced and all(map(scoring.needs_resampling, group.state.groups)):
                    replaced.append(group.state)
                else:
                    kept.append(group.state)
        return sorted(kept, key=lambda state: state.example_id), replaced

    def _top_up(self, draw: Draw, step: int, num_kept: int) -> None:
        """Draw examples until the pool is full, and tokenize the prompts of single replies. All ranks must call this.

        The `num_kept` groups that the step has taken still count. No more is drawn than the phase has steps left for.
        """
        steps_left = self.spec.steps - step + 1
        pool_size = min(self.spec.pool_size, steps_left * self.groups_per_step)
        missing = pool_size - num_kept - len(self.groups)
        if missing > 0:
            for example_id, example in draw(missing).items():
                self.add_group(example_id, example, step)

        groups = [group for group in self.groups.values() if group.spec.mode == "plain" and group.prompt is None]
        if groups:
            prompts = self.rollout.tokenize_prompts([group.state for group in groups])
            for group, prompt in zip(groups, prompts, strict=True):
                group.prompt = prompt

    def _write_until_whole(self, count: int, step: int) -> list[GroupInFlight]:
        """Write until `count` groups are whole that the step may take, and return them. All ranks must call this."""
        groups = list(self.groups.values())
        while True:
            chosen = pool.choose_groups(groups, count, step, self.groups_per_step, self.options.max_staleness)
            if chosen:
                return chosen
            handed_out = pool.hand_out(groups, self.writing_ranks, self.rollout.engine.max_batch_size)
            self.writer.add([unpack_draft(group, slot) for group, slot in handed_out if slot.holder == ranks.rank()])
            queued_by_rank = self._write_and_exchange()
            if any(queued_by_rank.values()):
                keys = pool.samples_to_move(pool.count_unfinished(groups, self.writing_ranks), queued_by_rank)
                if keys:
                    self._pause(keys)

    def _write_and_exchange(self) -> Mapping[int, Sequence[int]]:
        """Write for a short stretch, and tell all ranks what has finished. All ranks must call this.

        Returns, by rank, the keys of the samples that wait in its engine's queue and could move.
        """
        writer = self.writer
        has_other_engines = len(self.writing_ranks) > 1
        slowest = writer.write(1 if self.goes_by_the_clock else self.iterations, self.seconds)
        queued_keys = writer.movable_queued_keys() if has_other_engines else []
        own_report = _Report(writer.take_finished(), queued_keys, slowest, *writer.count_task_turns())
        writer.stream.catch_up()
        with self.rollout.timer("sample"):
            reports = ranks.all_gather(own_report)

        for report in reports:
            self._record(report.finished)
        # A task's grader may be slow and holds up the engine. So all ranks call it together, on many turns at once.
        if sum(report.turns_to_score for report in reports) >= sum(report.turns_being_written for report in reports):
            writer.score_task_turns()
        if self.goes_by_the_clock and has_other_engines:
            slowest = max(report.slowest_seconds for report in reports)
            self.seconds = min(MOST_SECONDS, max(LEAST_SECONDS, 4 * slowest))
        return {rank: report.queued_keys for rank, report in enumerate(reports)}

    def _pause(self, keys: Collection[int]) -> None:
        """Stop writing these samples, and give all ranks their tokens so far. All ranks must call this."""
        news = self.writer.pause(keys)
        self.writer.stream.catch_up()
        self._record(ranks.unshard(news, ranks.pieces_for(len(keys) * training_sampling(self.spec).most_ids_reported)))

    def _record(self, news: Sequence[DraftNews]) -> None:
        """Enter a rank's news into the pool. A draft that was packed has left its rank, and any rank may go on."""
        for key, is_finished, packed in news:
            example_id, index = divmod(key, self.options.group_size)
            slot = self.groups[example_id].slots[index]
            slot.is_finished = is_finished
            if packed:
                slot.packed = packed
                slot.holder = None

"""Turns whole groups that were in flight into scored groups, as a synchronous rollout gives them."""

from collections.abc import Sequence
from dataclasses import replace

from oneloop.in_flight.drafts import unpack_draft
from oneloop.in_flight.pool import GroupInFlight
from oneloop.in_flight.writer import Writer
from oneloop.records import ExampleState, Group, samples_of
from oneloop.rollout import Rollout
from oneloop.runtime import ranks
from oneloop.runtime.task_names import naming_task
from oneloop.turns import episodes


def score_groups(rollout: Rollout, writer: Writer, groups: Sequence[GroupInFlight]) -> None:
    """Score these whole groups, and put each into its `state.groups` on every rank. All ranks must call this.

    Their environments are closed, and any curriculum sees the rewards.
    """
    writer.finish_tool_calls()  # No tool runs beside a reward function, as in a synchronous rollout.
    for spec in rollout.spec.task_specs:
        own_groups = [group for group in groups if group.spec is spec]
        if not own_groups:
            continue
        with naming_task(spec.task_name):
            if spec.mode == "plain":
                _score_replies(replace(rollout, spec=spec), own_groups)
            else:
                _score_episodes(rollout, writer, own_groups)
    writer.finish_tool_calls()
    states = [group.state for group in groups]
    rollout.add_overlong_penalties(states)
    rollout.show_curricula(states)


def _score_replies(rollout: Rollout, groups: Sequence[GroupInFlight]) -> None:
    """Score one task's groups of single replies, of which every rank has the tokens."""
    for group in groups:
        drafts = [unpack_draft(group, slot) for slot in group.slots]
        samples = samples_of(draft.state.groups[0] for draft in drafts)
        group.state.groups = [Group(group.state.example_id, group.state.example, samples)]
    rollout.score_replies([group.state for group in groups])


def _score_episodes(rollout: Rollout, writer: Writer, groups: Sequence[GroupInFlight]) -> None:
    """Score one task's groups of episodes, each episode on one rank, and exchange the results.

    That is the rank that has the episode's environment or agent. Other groups are shared out.
    """
    spec = groups[0].spec
    states_by_group = []
    states_by_rank: list[list[ExampleState]] = [[] for _ in range(ranks.world_size())]
    local_drafts = []
    for number, group in enumerate(groups):
        states_by_group.append([episodes.new_episode(group.state, index) for index in range(len(group.slots))])
        for slot, state in zip(group.slots, states_by_group[-1], strict=True):
            rank = number * ranks.world_size() // len(groups) if slot.holder is None else slot.holder
            states_by_rank[rank].append(state)
            if rank == ranks.rank():
                local_drafts.append(writer.drafts.get(slot.key) or unpack_draft(group, slot))

    if spec.outside_agent:
        local_samples = writer.agent_turns[spec.task_name].score([draft.state for draft in local_drafts])
    elif spec.toolbox:
        played = {draft.state: draft.played for draft in local_drafts if draft.played}
        with rollout.timer("score"):
            local_samples = episodes.score_at_the_end(spec, played) if played else []
    else:
        local_samples = [episodes.add_up_turn_scores(draft.state) for draft in local_drafts]
    for draft in local_drafts:
        if draft.is_tied_to_rank:
            writer.release(draft)

    episodes.exchange([state for states in states_by_rank for state in states], local_samples, spec.max_model_len)
    for group, states in zip(groups, states_by_group, strict=True):
        episodes.form_group(group.state, states)

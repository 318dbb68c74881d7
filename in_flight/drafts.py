"""A draft is a sample that is being written. Packed, it is plain data that can go to another rank or into a checkpoint.

Checkpoints hold the packed form, so its keys are part of their format.
"""

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np

from oneloop.data.chat.chat_format import pending_sample
from oneloop.engines.engine import Request, Sampling
from oneloop.in_flight.pool import GroupInFlight, PackedDraft, Slot
from oneloop.plan.phase_spec import PhaseSpec
from oneloop.records import ExampleState, Group, JointAction, KeptSets, Sample, Score, TrainerState, samples_of
from oneloop.rollout import reply_seed
from oneloop.turns.episodes import new_episode, shared_histories, turn_request
from oneloop.turns.paused_turns import request_for_rest
from oneloop.turns.tool_turns import ToolEpisodeRecord


@dataclass(eq=False)
class Draft:
    """One sample or episode, on the rank that has it."""

    key: int
    spec: PhaseSpec  # of its task
    state: ExampleState  # The draft's own. Its `groups` have the finished turns, one in each.
    turn: Sample | None = None  # the turn that waits for the model, with the tokens that it has so far
    played: ToolEpisodeRecord | None = None  # set with tools

    @property
    def is_tied_to_rank(self) -> bool:
        """Whether the episode has a live environment or an outside agent, which ties it to this process."""
        has_environment = self.played is not None and self.played.environment is not None
        return has_environment or self.spec.outside_agent is not None

    def set_trainer_state(self, trainer_state: TrainerState) -> None:
        """Tell the draft how far training has come. Rewards see that, and new tokens get it as their version."""
        self.state.trainer_state = trainer_state
        for turn in self._all_turns():
            turn.trainer_state = trainer_state

    def request(self, sampling: Sampling) -> Request:
        """Return the request with which an engine begins the present turn, or goes on with it."""
        turn = self.turn
        assert turn
        if self.spec.mode == "episodes":
            request = turn_request(self.spec, self.state, turn)
        else:
            request = Request(turn.stored.prompt_ids, self.state.seed, self.spec.config.rollout.max_new_tokens)
        return request_for_rest(request, turn, sampling)

    def finish_turn(self) -> None:
        """Decode the present turn, and add it to the finished ones."""
        assert self.turn
        self.turn.text = self.spec.chat.decode(self.turn.stored.completion_ids)
        self.state.groups.append(Group(self.state.example_id, self.state.example, [self.turn]))
        self.turn = None

    def pack(self) -> PackedDraft:
        """Return the draft as plain data. A single reply leaves out its prompt, which every rank has."""
        turns = self._all_turns()
        packed: PackedDraft = {"turns": [_pack_turn(turn) for turn in turns], "is_finished": self.turn is None}
        if self.spec.mode == "episodes":
            packed["ended"] = self.state.ended
            for packed_turn, turn, history in zip(packed["turns"], turns, shared_histories(turns), strict=True):
                packed_turn |= {"prompt": turn.prompt, "history": history, "prompt_length": len(turn.stored.prompt_ids)}
        if self.played:
            packed |= {"messages": self.played.messages, "tool_use": self.played.tool_use}
        return packed

    def _all_turns(self) -> list[Sample]:
        """Return the finished turns, and then any that is being written."""
        turns = samples_of(self.state.groups)
        return [*turns, self.turn] if self.turn else turns


def unpack_draft(group: GroupInFlight, slot: Slot) -> Draft:
    """Build the draft of one of the group's samples from `slot.packed`, or a new one if that is None.

    A new episode has no turn yet, since its task or its environment still has to give the first prompt.
    """
    spec, index = group.spec, group.slots.index(slot)
    if group.prompt:
        seed = reply_seed(group.state, group.prompt, index)
        state = ExampleState(group.state.example_id, group.state.example, seed, group.state.trainer_state)
        draft = Draft(slot.key, spec, state, group.prompt.with_completion(()))
    else:
        draft = Draft(slot.key, spec, new_episode(group.state, index))
    if slot.packed:
        _fill(draft, slot.packed, group.prompt)
    draft.set_trainer_state(group.state.trainer_state)
    return draft


def _fill(draft: Draft, packed: PackedDraft, shared_prompt: Sample | None) -> None:
    """Give a new draft the turns, and any messages and tool counts, of a packed one."""
    spec, state = draft.spec, draft.state
    draft.turn = None
    for packed_turn in packed["turns"]:
        prompt = shared_prompt
        if prompt is None:
            prompt_ids = np.asarray(packed_turn["history"], np.int32)[: packed_turn["prompt_length"]]
            prompt = pending_sample(spec.chat, spec.config.rollout, state, packed_turn["prompt"], prompt_ids)
        turn = _unpack_turn(prompt, packed_turn)
        if packed_turn is packed["turns"][-1] and not packed["is_finished"]:
            draft.turn = turn
            break
        state.groups.append(Group(state.example_id, state.example, [turn]))
        if not spec.toolbox:  # A task writes the next prompt from the history.
            state.history += (JointAction(state.example, [turn], state.history, turn.score),)
    state.ended = packed.get("ended")
    if spec.toolbox:  # These are copies, since the episode goes on to change them.
        draft.played = ToolEpisodeRecord(list(packed["messages"]), tool_use=dict(packed["tool_use"]))


def _pack_turn(turn: Sample) -> dict[str, Any]:
    """Return a turn's completion and score as plain data."""
    score = None
    if turn.score:
        score = {field.name: getattr(turn.score, field.name) for field in dataclasses.fields(Score)}
    return {
        "ids": turn.stored.completion_ids,
        "logprobs": turn.stored.logprobs,
        "truncated": turn.truncated,
        "version_starts": turn.version_starts,
        "kept_sets": tuple(turn.kept_sets) if turn.kept_sets else None,
        "text": turn.text,
        "score": score,
    }


def _unpack_turn(prompt: Sample, packed: dict[str, Any]) -> Sample:
    """Return a copy of the prompt-only sample `prompt`, with the completion and the score that `_pack_turn` packed."""
    turn = prompt.with_completion(packed["ids"], packed["logprobs"], packed["truncated"])
    turn.version_starts = packed["version_starts"]
    turn.kept_sets = KeptSets(*packed["kept_sets"]) if packed["kept_sets"] else None
    turn.text = packed["text"]
    turn.score = Score(**packed["score"]) if packed["score"] else None
    return turn

"""Turns as a `Task` defines them: it writes each prompt and scores each joint action, a whole turn at a time."""

import itertools
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from oneloop.data import scoring
from oneloop.data.chat.control_tokens import TooLong
from oneloop.data.chat.targets import Target
from oneloop.data.scoring import call_task
from oneloop.plan.phase_spec import PhaseSpec
from oneloop.records import Episode, JointAction, Prompt, Sample
from oneloop.runtime import ranks
from oneloop.runtime.errors import UserError
from oneloop.runtime.logs.metrics import Stopwatch, mean_or_nan
from oneloop.runtime.ranks import derive_seed
from oneloop.turns.responder import Ready, appended, last_turn, pending_sample


@dataclass
class TaskTurns:
    """A `World`. If the episodes are `shared`, every rank has them all, and its calls are collective."""

    spec: PhaseSpec
    clock: Stopwatch
    turns: int
    is_scored: bool
    shared: bool = True
    is_busy = False

    def begin(self, episodes: Sequence[Episode]) -> Ready:
        return self._prompts(episodes)

    def respond(self, answered: Sequence[Episode], wait: bool) -> Ready:
        tables = [self._joint_actions(episode) for episode in answered]
        if self.is_scored:
            with self.clock("score"):
                scoring.score_actions(self.spec.task, tables, self.shared)
        for episode, table in zip(answered, tables, strict=True):
            self._hand_off(episode, table)
        return self._prompts([episode for episode in answered if not episode.ended])

    def _prompts(self, episodes: Sequence[Episode]) -> Ready:
        if not episodes:
            return []
        spec, agents = self.spec, self.spec.config.rollout.agents
        own = ranks.shard(episodes) if self.shared else episodes
        states = [(episode.example, episode.history) for episode in own]
        prompts = call_task(spec.task, "prompt", lambda: list(spec.task.prompts(states, agents))) if own else []
        encoded = [[(p, self._encode(p, episode)) for p in row] for row, episode in zip(prompts, own, strict=True)]
        ready = []
        for episode, row in zip(episodes, ranks.unshard(encoded) if self.shared else encoded, strict=True):
            longest = max(len(ids) for _, ids in row)
            if not episode.history and not 0 < longest <= spec.prompt_limit:
                raise UserError(spec.over_the_limit(longest, episode.example))
            if longest > spec.later_prompt_limit:  # a model's own text made it so, which should not end the run
                episode.ended = "context"
                ranks.print0_once(
                    "warning: a later turn's prompt is over the limit, which ends its episode (rollout/outgrown)."
                )
                continue
            ready.append((episode, [pending_sample(spec, episode, *pair, agent) for agent, pair in enumerate(row)]))
        return ready

    def _encode(self, prompt: Prompt, episode: Episode) -> Any:
        spec = self.spec
        if not episode.history:
            return spec.encode(prompt, episode.example)
        try:
            ids = None if self.shared else self._continued(last_turn(episode), prompt)
            return spec.encode(prompt, episode.example) if ids is None else ids
        except TooLong:
            return range(spec.later_prompt_limit + 1)

    def _continued(self, turn: Sample, prompt: Prompt) -> Any:
        """The turn's own ids and then what the prompt adds, if that is the last prompt and the reply as it was."""
        chat, example = self.spec.chat, turn.example
        if not chat.templated:
            before, text = chat.render(turn.prompt, example) + turn.text, chat.render(prompt, example)
            if not text.startswith(before):
                return None
            ids = chat.encode_target(before, Target(text[len(before) :], chat.end_id))[:-1]
            return appended(turn, ids, keep=turn.length - (turn.stored.completion_ids[-1] in chat.stop_ids))
        before_reply, messages = chat.messages(turn.prompt, example), chat.messages(prompt, example)
        reply, *following = messages[len(before_reply) :] or [{}]
        said = (turn.open_tag + turn.text).strip(), turn.text.strip()
        is_reply = reply.get("role") == "assistant" and str(reply.get("content")).strip() in said
        if not (is_reply and messages[: len(before_reply)] == before_reply and not reply.get("tool_calls")):
            return None
        more = chat.between_turns(turn.stored.completion_ids[-1], [], following, chat.tools(example))
        if more is None:
            ranks.print0_once(
                "note: the chat template cannot write what follows a turn on its own. So each prompt is tokenized "
                "whole, with the model's earlier replies."
            )
        return None if more is None else appended(turn, more)

    def _joint_actions(self, episode: Episode) -> list[JointAction]:
        options = self.spec.config.rollout
        replies = [group.samples for group in episode.groups[-options.agents :]]
        combinations = itertools.product(*replies) if options.joint == "cross" else zip(*replies, strict=True)
        return [JointAction(episode.example, list(samples), episode.history) for samples in combinations]

    def _hand_off(self, episode: Episode, actions: Sequence[JointAction]) -> None:
        """Choose the scored action that the next turn builds on, if there is a next turn."""
        options = self.spec.config.rollout
        if options.handoff == "best":
            chosen = max(actions, key=lambda action: (action.graded, action.reward))
        else:
            chosen = random.Random(derive_seed(episode.seed, len(episode.history), "handoff")).choice(actions)
        episode.history += (chosen,)
        mean = mean_or_nan(action.reward for action in actions if action.graded)
        is_solved = options.stop_reward is not None and mean >= options.stop_reward
        if is_solved or (chosen.score and chosen.score.done):
            episode.ended = "done"
        elif len(episode.history) == self.turns:
            episode.ended = "turns"

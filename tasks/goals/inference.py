"""Our reconstruction of GOOD (Ma, Qu, Bobu and Hadfield-Menell, 2025): one conversation's goals, turn by turn.

A turn's work reads that turn's prefix and the beliefs from the turns before it, and nothing else.
"""

import random
from collections.abc import Sequence
from typing import Any

import numpy as np

from oneloop.records import Message
from oneloop.runtime.errors import UserError
from oneloop.runtime.ranks import derive_seed
from oneloop.tasks.goals import prompts
from oneloop.tasks.goals.beliefs import Beliefs, Beta, Goal, draw_pairs, update
from oneloop.tasks.goals.conversations import Conversation
from oneloop.tasks.goals.providers import Ask, Chat, Decoding, Embedder
from oneloop.tasks.goals.rendering import render
from oneloop.tasks.goals.settings import GoodConfig
from oneloop.tasks.llm_client import ServerError

Trace = dict[str, Any]
Candidate = tuple[list[str], Beta]  # one side of a comparison


def infer(conversation: Conversation, chat: Chat, embedder: Embedder, options: GoodConfig, seed: int) -> list[Trace]:
    """Each turn's trace, with the rendered text under `context`."""
    beliefs = Beliefs(options)
    return [_Turn(conversation, turn, beliefs, chat, embedder, seed).run() for turn in conversation.turns]


class _Turn:
    def __init__(
        self, conversation: Conversation, turn: int, beliefs: Beliefs, chat: Chat, embedder: Embedder, seed: int
    ) -> None:
        self.messages, self.origin = conversation.prefix(turn), conversation.origin(turn)
        self.beliefs, self.options, self.chat, self.embedder = beliefs, beliefs.options, chat, embedder
        self.rng = random.Random(derive_seed(seed, conversation.id, turn))
        self.trace: Trace = {"turn": turn, "proposals": [], "comparisons": []}

    def run(self) -> Trace:
        beliefs, options = self.beliefs, self.options
        beliefs.decay()
        (goals,) = self._propose([prompts.propose_goals(self.messages, options.new_goals)], options.new_goals)
        self._propose_sets(goals)

        sets = [(goal_set.texts, goal_set.belief) for goal_set in beliefs.sets]
        if len(sets) == 1:  # it needs a rival, or it would be the focus untested
            sets.append(([prompts.NO_SUCH_GOAL], Beta()))
        self._compare("sets", sets, options.set_comparisons, options.comparison_leader_weight)
        if len(beliefs.pool) > options.max_goals:
            self._compare("goals", [([goal.text], goal.belief) for goal in beliefs.pool], options.goal_comparisons, 0)
            beliefs.prune_pool()
        beliefs.prune_sets()

        return self.trace | {
            "pool": [{"goal": goal.text, **vars(goal.belief)} for goal in beliefs.pool],
            "sets": [{"goals": goal_set.texts, **vars(goal_set.belief)} for goal_set in beliefs.ranked()],
            "context": render(beliefs),
        }

    def _propose_sets(self, new_goals: Sequence[Goal]) -> None:
        beliefs, size = self.beliefs, self.options.set_size
        anchors = beliefs.anchors(new_goals, self.options.fresh_sets)
        asked = [prompts.propose_set(self.messages, anchor.text, size) for anchor in anchors]
        if beliefs.sets:
            asked += [prompts.mutate_set(self.messages, beliefs.ranked()[0].texts, size)] * self.options.mutated_sets
        for goals in self._propose(asked, size):
            beliefs.add_set(goals)

    def _propose(self, asked: Sequence[list[Message]], count: int) -> list[list[Goal]]:
        """For each prompt, up to `count` goals, which join the pool."""
        decoding = Decoding(self.options.max_tokens, self.options.temperature)
        lists: list[list[str]] = [[] for _ in asked]
        for _ in range(self.options.attempts):
            waiting = [place for place, texts in enumerate(lists) if not texts]
            asks = [Ask(asked[place], self.origin, self.rng.getrandbits(63), prompts.LEAD) for place in waiting]
            for place, reply in zip(waiting, self.chat.write(asks, decoding), strict=True):
                lists[place] = prompts.read_goals(reply.text, reply.truncated, self.messages)[:count]
                self.trace["proposals"].append({"reply": reply.text, "goals": lists[place]})
            if all(lists):
                vectors = iter(self._embed([text for texts in lists for text in texts]))
                return [[self.beliefs.add_goal(text, next(vectors)) for text in texts] for texts in lists]
        last = next(proposal for proposal in reversed(self.trace["proposals"]) if not proposal["goals"])
        raise UserError(
            f"{self.origin}: {self.options.attempts} replies held no list of goals. The last: {last['reply'][:80]!r}. "
            "Turn the model's reasoning off, or raise precompute.good.attempts."
        )

    def _embed(self, texts: Sequence[str]) -> np.ndarray:
        try:
            vectors = np.array(self.embedder.embed(texts), dtype=np.float64)
        except ServerError as error:
            raise type(error)(f"{self.origin}: {error}") from None
        lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
        if not (np.isfinite(lengths) & (lengths > 0)).all():
            raise UserError(f"{self.origin}: precompute.embedding gave a vector that is zero or not finite.")
        return vectors / lengths

    def _compare(self, kind: str, candidates: Sequence[Candidate], count: int, leader_weight: float) -> None:
        pairs = []
        for i, j in draw_pairs([belief for _, belief in candidates], count, leader_weight, self.rng):
            is_swapped = self.options.randomize_comparison_order and self.rng.random() < 0.5
            pairs.append((candidates[j], candidates[i]) if is_swapped else (candidates[i], candidates[j]))
        asks = [Ask(prompts.compare_goals(self.messages, first[0], second[0]), self.origin) for first, second in pairs]
        verdicts = self.chat.choose(asks)
        if verdicts and not any(verdicts):
            raise UserError(
                f"{self.origin}: none of {len(verdicts)} comparisons was answered with a digit from 1 to 4. "
                "Turn the model's reasoning off."
            )
        for (first, second), verdict in zip(pairs, verdicts, strict=True):
            self.trace["comparisons"].append({"of": kind, "first": first[0], "second": second[0], "verdict": verdict})
            if verdict:
                update(first[1], second[1], verdict, self.options)

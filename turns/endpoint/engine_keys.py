"""Chooses the key under which the engine gets each of an agent's requests.

The built-in engine keeps the KV cache of each key's last turn. So a turn takes the key of the turn that it continues,
and a few conversations of one episode can each keep their cache.
"""

import itertools
from collections.abc import Container, Hashable

from oneloop.turns.endpoint.histories import Turn

KEPT_CONVERSATIONS = 4
_NEW_KEYS = itertools.count(-1, -1)  # In a partial rollout, the other samples in the engine have the keys from 0 up.


class EngineKeys:
    """The keys that each running episode has used."""

    def __init__(self) -> None:
        self.last_turns: dict[Hashable, dict[int, Turn]] = {}  # by episode and key, the least recently used first

    def take(self, episode: Hashable, turn: Turn, busy_keys: Container[int]) -> int:
        """Return a key for this turn that is not among the `busy_keys`, on which the engine is writing."""
        last_turns = self.last_turns.setdefault(episode, {})
        idle_keys = [key for key in last_turns if key not in busy_keys]
        keys_with_its_history = [key for key in idle_keys if last_turns[key] in (turn, turn.parent)]
        if keys_with_its_history:
            key = keys_with_its_history[0]
        elif idle_keys and len(last_turns) >= KEPT_CONVERSATIONS:
            key = idle_keys[0]
        else:
            key = next(_NEW_KEYS)
        last_turns.pop(key, None)
        last_turns[key] = turn
        return key

    def release(self, episode: Hashable) -> list[int]:
        """Forget an episode that has ended, and return its keys."""
        return list(self.last_turns.pop(episode, ()))

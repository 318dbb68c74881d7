"""Close each episode's environment once its rewards have seen it, or when the run fails."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from oneloop.data.toolbox import CLOSE_SECONDS, Environment, close_method
from oneloop.records import Episode
from oneloop.runtime import ranks
from oneloop.runtime.errors import Note
from oneloop.runtime.faults import failure
from oneloop.runtime.faults.async_calls import call_to_the_end
from oneloop.runtime.faults.time_limits import Limit, TimeLimit
from oneloop.runtime.faults.workers import Job, Workers
from oneloop.settings import plugins


class OpenEnvironments:
    def __init__(self, workers: Workers[Episode]) -> None:
        self.workers = workers
        self.unclosed: dict[Episode, tuple[Environment, Callable[[], Any]]] = {}  # with each instance's `close`
        failure.CLEAN_UPS.append(self._close_after_a_failure)

    def open(self, kind: Environment, episode: Episode) -> Any:
        """A new instance."""
        instance = kind.make()
        if close := close_method(instance):
            self.unclosed[episode] = kind, close
        return instance

    def close_all(self) -> None:
        """Each on the thread that made it. One that fails to close gets a note, since its episode is whole."""
        self.workers.give_up()  # Calls are left only if something has failed.
        kinds = {episode: kind for episode, (kind, _) in list(self.unclosed.items())}
        for episode in kinds:
            self.workers.submit(episode, Job(functools.partial(self._close, episode), Limit(CLOSE_SECONDS)))
        while self.workers.is_busy:
            for episode, outcome in self.workers.finished(wait=True):
                if outcome.error:
                    _warn(kinds[episode], outcome.error)
        for episode in list(self.workers.threads):
            self.workers.release(episode)
        failure.CLEAN_UPS.remove(self._close_after_a_failure)

    def _close(self, episode: Episode) -> Any:
        """At most once, whichever thread comes first."""
        _, close = self.unclosed.pop(episode, (None, None))
        return close() if close else None

    def _close_after_a_failure(self) -> None:
        """When another rank fails, this one's main thread is still within its episodes."""
        for episode in list(self.unclosed):
            with contextlib.suppress(Exception):
                call_to_the_end(Limit(), functools.partial(self._close, episode))


def _warn(kind: Environment, error: BaseException) -> None:
    if isinstance(error, TimeLimit):
        cause = f"did not finish within {CLOSE_SECONDS:g} s"
    else:
        cause = f"raised {plugins.blame(error, plugins.file_of(kind.reference))}"
    ranks.print0_once(Note(f"{kind.key}: {kind.name}.close has failed, so what it holds may stay open.", f"it {cause}"))

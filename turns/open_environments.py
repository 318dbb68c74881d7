"""Close each episode's environment after the reward functions have seen it, or when the run fails."""

import contextlib
import functools
from collections.abc import Callable, Generator
from typing import Any, NamedTuple

from oneloop.data.toolbox import CLOSE_SECONDS, EnvironmentFactory, close_method
from oneloop.records import ExampleState
from oneloop.runtime import ranks
from oneloop.runtime.errors import Note, describe_error
from oneloop.runtime.faults import failure
from oneloop.runtime.faults.async_calls import call_and_await
from oneloop.runtime.faults.time_limits import Limit, TimeLimitExceeded
from oneloop.runtime.faults.workers import Job, JobOutcome, Workers
from oneloop.settings import plugins


class _Unclosed(NamedTuple):
    """An environment instance that is still open: what made it, and its `close` method."""

    factory: EnvironmentFactory
    close: Callable[[], Any]


class OpenEnvironments:
    """Makes each episode's environment instance, and keeps track of those that still have to be closed."""

    def __init__(self, workers: Workers[ExampleState]) -> None:
        """Start with no open environments, and register a clean-up that closes any open ones if the run fails."""
        self.workers = workers
        self.unclosed: dict[ExampleState, _Unclosed] = {}
        failure.CLEAN_UPS.append(self._close_after_a_failure)

    def open(self, factory: EnvironmentFactory, episode: ExampleState) -> Any:
        """Make and return a new environment instance for the episode. Its `close` method, if any, is kept for later."""
        instance = factory.make()
        close = close_method(instance)
        if close:
            self.unclosed[episode] = _Unclosed(factory, close)
        return instance

    def close(self, episode: ExampleState) -> Generator[Job, JobOutcome, None]:
        """Close one episode's environment while others run, and end its thread. This yields any call as a `Job`."""
        unclosed = self.unclosed.get(episode)
        if unclosed:
            outcome = yield Job(functools.partial(self._close, episode), Limit(CLOSE_SECONDS))
            if outcome.error:
                _note_failed_close(unclosed.factory, outcome.error)
        self.workers.release(episode)

    def close_all(self) -> None:
        """Abandon any running tool calls, close each open environment on the thread that made it, and end the threads.

        A `close` that fails or times out only prints a note. This also unregisters the clean-up for a failed run.
        """
        self.workers.give_up()  # Calls are still running only if something has failed.
        factories = {episode: unclosed.factory for episode, unclosed in list(self.unclosed.items())}
        for episode in factories:
            self.workers.submit(episode, Job(functools.partial(self._close, episode), Limit(CLOSE_SECONDS)))
        while self.workers.is_busy:
            for episode, outcome in self.workers.poll(wait=True):
                if outcome.error:
                    _note_failed_close(factories[episode], outcome.error)
        for episode in list(self.workers.threads):
            self.workers.release(episode)
        failure.CLEAN_UPS.remove(self._close_after_a_failure)

    def _close(self, episode: ExampleState) -> Any:
        """Call `close` on the episode's environment, stop tracking it, and return the result, which may be awaitable.

        If the environment is no longer tracked, as when another thread has closed it, this returns None.
        """
        unclosed = self.unclosed.pop(episode, None)
        return unclosed.close() if unclosed else None

    def _close_after_a_failure(self) -> None:
        """Close all open environments from the calling thread, and ignore their errors.

        When another rank fails, this rank's main thread is still running its episodes, and does not reach `close_all`.
        """
        for episode in list(self.unclosed):
            with contextlib.suppress(Exception):
                call_and_await(Limit(), functools.partial(self._close, episode))


def _note_failed_close(factory: EnvironmentFactory, error: BaseException) -> None:
    """Tell the user, once, that an environment's `close` raised an error or timed out."""
    if isinstance(error, TimeLimitExceeded):
        cause = f"did not finish within {CLOSE_SECONDS:g} s"
    else:
        cause = f"raised {describe_error(error, plugins.file_of(factory.reference))}"
    text = f"{factory.key}: {factory.name}.close has failed, so what it holds may stay open."
    ranks.print0_once(Note(text, f"it {cause}"))

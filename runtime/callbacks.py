"""Checks and calls a user's callbacks, which watch a phase, add to its metrics, and may end it early."""

import inspect
from collections.abc import Mapping
from typing import Any

from oneloop.runtime import ranks
from oneloop.runtime.errors import UserError, did_you_mean, reporting_errors_of
from oneloop.runtime.logs.metrics import Metrics, as_metrics

# The methods that a callback may have, with the arguments that each gets.
HOOKS = {
    "on_train_begin": (),
    "on_step_end": ("step", "metrics"),
    "on_evaluate": ("step", "metrics"),
    "on_train_end": (),
}
STOP = "stop"


class Callbacks:
    """A phase's callbacks, by their names. Every rank has its own instances, and calls them."""

    def __init__(self, by_name: Mapping[str, Any]) -> None:
        """Raise `UserError` for a callback that has no hook, or whose hook takes other arguments than it will get."""
        self.by_name = by_name
        for name, callback in by_name.items():
            _check_hooks(name, callback)

    def notify(self, hook: str) -> str | None:
        """Call `on_train_begin` or `on_train_end` of each callback. All ranks must call this.

        Returns the name of a callback that returned "stop" on any rank, or None.
        """
        stoppers = [name for name in self.by_name if self._call(name, hook)]
        return next(iter(ranks.unshard(stoppers)), None)

    def report(self, hook: str, step: int, metrics: Metrics) -> str | None:
        """Call `on_step_end` or `on_evaluate` of each callback, and put what they add on rank 0 into `metrics`.

        Returns the name of a callback that returned "stop" on any rank, or None. All ranks must call this.
        """
        stoppers = []
        for name in self.by_name:
            edited = dict(metrics)  # A callback cannot remove a metric that the loop still needs.
            if self._call(name, hook, step, edited):
                stoppers.append(name)
            metrics |= as_metrics(edited, f"callbacks: {name}.{hook}")
        # An added metric may choose best/ or meet a gate, so the ranks must agree on it.
        metrics_of_rank0 = ranks.on_rank0(lambda: dict(metrics))
        metrics.clear()
        metrics |= metrics_of_rank0
        return next(iter(ranks.unshard(stoppers)), None)

    def _call(self, name: str, hook: str, *arguments: Any) -> bool:
        """Call a hook of the named callback, if it has that hook, and return whether it asks to stop."""
        method = getattr(self.by_name[name], hook, None)
        if method is None:
            return False
        with reporting_errors_of(method, f"callbacks: {name}.{hook}"):
            result = method(*arguments)
        if result is None or result is False:
            return False
        if not (isinstance(result, str) and result == STOP):
            raise UserError(f'callbacks: {name}.{hook} returned {result!r:.80}. Return "{STOP}", or nothing.')
        return True


def _check_hooks(name: str, callback: Any) -> None:
    """Raise `UserError` unless the callback has a hook, and each hook takes our arguments. Warn of unknown hooks."""
    hooks = [hook for hook in HOOKS if hasattr(callback, hook)]
    if not hooks:
        raise UserError(f"callbacks: {name} has none of the methods {', '.join(HOOKS)}.")
    for hook in hooks:
        method = getattr(callback, hook)
        wanted = f"{hook}({', '.join(['self', *HOOKS[hook]])})"
        try:
            inspect.signature(method).bind(*HOOKS[hook])
        except TypeError:
            raise UserError(
                f"callbacks: {name}.{hook} must be a method {wanted}. docs/migrating.md maps TRL's callbacks to ours."
            ) from None
        if inspect.iscoroutinefunction(method):
            raise UserError(f"callbacks: {name}.{hook} is async. Make it a plain method {wanted}.")
    for member in dir(type(callback)):
        if member.startswith("on_") and member not in HOOKS:
            ranks.print0_once(f"warning: oneloop does not call {name}.{member}. {did_you_mean(member, HOOKS)}")

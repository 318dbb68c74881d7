"""The level reward: structure, then syntax, then tests, then cooperation."""

from oneloop.settings.fields import Factor, Section
from oneloop.tasks.code.attempt import Attempt


class Levels(Section):
    aux_defined: Factor = 0.4
    """For an `aux` that returns a value."""
    main_defined: Factor = 0.6
    """For an entry point that returns a value. Without one, nothing below is earned."""
    syntax: Factor = 0.5
    """For a program that parses. Without one, nothing below is earned."""
    tests: Factor = 1.0
    """Times the share of tests that pass."""
    aux_called: Factor = 0.5
    """If some test passes, `aux` exists and the entry point calls it. Without that, nothing below applies."""
    not_wrapper: Factor = 1.0
    """If the entry point does more than hand on the result of `aux`."""
    aux_discarded: Factor = 0.5
    """Taken off if a result of `aux` is discarded."""

    def points(self, attempt: Attempt) -> dict[str, float]:
        """By setting. The reward is their sum."""
        cooperates = attempt.pass_rate > 0 and attempt.aux is not None and attempt.use.calls
        earned = {
            "aux_defined": bool(attempt.aux and attempt.aux.returns),
            "main_defined": bool(attempt.main and attempt.main.returns),
            "syntax": attempt.can_run,
            "tests": attempt.pass_rate,
            "aux_called": cooperates,
            "not_wrapper": cooperates and not attempt.use.is_wrapper,
            "aux_discarded": -(cooperates and bool(attempt.use.misuses)),
        }
        return {name: share * getattr(self, name) for name, share in earned.items()}

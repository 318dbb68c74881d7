"""The code task's reward, which is earned in levels: structure, then syntax, then tests, then cooperation."""

from oneloop.settings.fields import Factor, Section
from oneloop.tasks.code.attempt import Attempt


class Levels(Section):
    """The reward for each level that an attempt reaches."""

    aux_defined: Factor = 0.4
    """The reward for defining a helper function `aux` that returns a value."""
    main_defined: Factor = 0.6
    """The reward for defining an entry point that returns a value. Without one, no later level is earned."""
    syntax: Factor = 0.5
    """The reward for a program that parses. Without one, no later level is earned."""
    tests: Factor = 1.0
    """The reward for passing all tests. It is multiplied by the share of tests that pass."""
    aux_called: Factor = 0.5
    """The reward if a test passes, `aux` exists and the entry point calls it. Otherwise no later level applies."""
    not_wrapper: Factor = 1.0
    """The reward unless the entry point is a single `return`, or only stores the result of `aux` and returns it."""
    aux_discarded: Factor = 0.5
    """The penalty that is subtracted if the entry point discards a result of `aux`."""

    def points(self, attempt: Attempt) -> dict[str, float]:
        """Return the parts of an attempted program's reward, by config key. The reward is their sum.

        The parts are for each function that is defined and returns a value, valid syntax, the share of tests passed,
        and how the main function uses the helper function `aux`. Syntax counts only if the main function returns a
        value. The use of `aux` counts only if a test passes, and discarding its result is a penalty.
        """
        cooperates = attempt.pass_rate > 0 and attempt.aux is not None and attempt.aux_use.calls
        return {
            "aux_defined": self.aux_defined if attempt.aux and attempt.aux.returns else 0.0,
            "main_defined": self.main_defined if attempt.main and attempt.main.returns else 0.0,
            "syntax": self.syntax if attempt.can_run else 0.0,
            "tests": attempt.pass_rate * self.tests,
            "aux_called": self.aux_called if cooperates else 0.0,
            "not_wrapper": self.not_wrapper if cooperates and not attempt.aux_use.is_wrapper else 0.0,
            "aux_discarded": -self.aux_discarded if cooperates and attempt.aux_use.misuses else 0.0,
        }

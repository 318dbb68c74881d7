"""Load a user's reward function, or the factory that makes it, and read from its signature what it takes."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from oneloop.data.rewards import built_in
from oneloop.data.rewards.errors import blamed
from oneloop.runtime.errors import UserError
from oneloop.settings import plugins

# What a reward function can take beside the data's columns. The first three, and the last three, are TRL's.
SAMPLE_ARGUMENTS = ("prompts", "completions", "completion_ids")
ANSWERS_ARGUMENT = "completion_answers"  # A function gets this one only if it names it.
CALL_ARGUMENTS = ("trainer_state", "log_metric", "log_extra")  # These are one value for the call, and not lists.


class Source(NamedTuple):
    """All that is needed to load a reward function, also in another process."""

    key: str  # its place in the config
    import_path: str  # such as `file.py:name`
    args: dict[str, Any]
    columns: Sequence[str]  # of the data


class Signature(NamedTuple):
    """How a reward function must be called."""

    is_required: dict[str, bool]  # for each named parameter
    takes_kwargs: bool
    is_async: bool
    came_from_factory: bool  # If so, the factory has had the config's `args`, and the function does not get them.


def load_reward_function(source: Source) -> tuple[Callable[..., Any], Signature]:
    """Import the reward function that the config names, and return it with a description of its signature.

    If the config names a class or a factory function, that is called with the config's `args` to make the function.
    """
    function = plugins.load(source.key, source.import_path, built_in.BUILT_IN)
    if not callable(function):
        raise UserError(f"{source.key}: {source.import_path} is not a function.")
    is_factory = _is_factory(function, source)
    if is_factory:
        with blamed(source.key, source.import_path):
            function = function(**source.args)
        if not callable(function):
            raise UserError(
                f"{source.key}: {source.import_path} takes no `completions`, so it was called with its args to make a "
                f"reward function. It returned {function!r:.80}."
            )
    return function, _signature(function, is_factory)


def _signature(function: Any, came_from_factory: bool = False) -> Signature:
    """Describe a reward function: which parameters it requires, whether it takes **kwargs, and whether it is async."""
    is_required = {}
    takes_kwargs = False
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind is parameter.VAR_KEYWORD:
            takes_kwargs = True
        elif parameter.kind is not parameter.VAR_POSITIONAL:
            is_required[parameter.name] = parameter.default is parameter.empty
    is_async = inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)
    return Signature(is_required, takes_kwargs, is_async, came_from_factory)


def _is_factory(function: Any, source: Source) -> bool:
    """Whether `function` makes a reward function and is not one itself.

    That is a class, or a function whose required parameters are all in the config's `args`, and that takes no data such
    as `completions` or a column. A function that is async, takes **kwargs or has no parameters is no factory.
    """
    if inspect.isclass(function):
        return True
    signature = _signature(function)
    if signature.takes_kwargs or signature.is_async or not signature.is_required:
        return False
    about_samples = {*SAMPLE_ARGUMENTS, ANSWERS_ARGUMENT, *source.columns}
    for name, is_required in signature.is_required.items():
        if name not in source.args and (is_required or name in about_samples):
            return False
    return True

"""Turn an exception in a user's reward, tool or environment into a short message that names it."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from oneloop.runtime.errors import UserError, describe_error
from oneloop.settings import plugins

ERRORS_OF_USERS_CODE = (Exception, SystemExit, asyncio.CancelledError)


def as_user_error(error: BaseException, key: str, reference: str) -> UserError:
    """Convert an exception in a user's code to a `UserError` that names the config key `key` and the failing line.

    `reference` is the code's import path, such as `file.py:name`. A `UserError` that starts with `key` is returned as
    is.
    """
    if isinstance(error, UserError) and str(error).startswith(key):
        return error
    return UserError(f"{key} raised {describe_error(error, plugins.file_of(reference))}")


@contextmanager
def blamed(key: str, reference: str) -> Iterator[None]:
    """Within this context, re-raise any exception of a user's code as a `UserError` that names the config key `key`.

    `reference` is the code's import path, such as `file.py:name`, from which the failing line is found.
    """
    try:
        yield
    except ERRORS_OF_USERS_CODE as error:
        raise as_user_error(error, key, reference) from None

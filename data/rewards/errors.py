"""Turn an exception in a user's reward, tool or environment into a short message that names it."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from oneloop.runtime.errors import UserError
from oneloop.settings import plugins

ERRORS_OF_USERS_CODE = (Exception, SystemExit, asyncio.CancelledError)


def as_user_error(error: BaseException, key: str, reference: str) -> UserError:
    """Return an error whose message names the config key, the exception and the line of the user's file."""
    if isinstance(error, UserError) and str(error).startswith(key):
        return error
    return UserError(f"{key} raised {plugins.describe_error(error, plugins.file_of(reference))}")


@contextmanager
def blamed(key: str, reference: str) -> Iterator[None]:
    """Within this context, any exception of the user's code at `reference` becomes a `UserError` that names `key`."""
    try:
        yield
    except ERRORS_OF_USERS_CODE as error:
        raise as_user_error(error, key, reference) from None

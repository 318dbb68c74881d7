"""A hub model's optional files. transformers takes any failure to fetch one for its absence, and goes on without it.

Without generation_config.json the stop tokens change, and without the chat template all prompts do. So only the hub's
answer that there is no such file counts as absence.
"""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import huggingface_hub
from huggingface_hub.errors import LocalEntryNotFoundError

from oneloop.runtime import ranks
from oneloop.runtime.errors import UserError, brief

T = TypeVar("T")
OF_THE_TOKENIZER = (
    "tokenizer_config.json",
    "tokenizer.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)


def read_once(source: str, read: Callable[[], T]) -> T:
    """For a hub model, rank 0 alone calls `read`, and all ranks get its result or its error. Collective."""
    if Path(source).is_dir():
        return read()

    def attempt() -> T | UserError:
        try:
            return read()
        except UserError as error:
            return error

    result = ranks.on_rank0(attempt)
    if isinstance(result, UserError):
        raise result
    return result


def optional_file(source: str, name: str) -> Path | None:
    """A file of a model's folder or of a hub model, which is then in the cache. None if there is no such file."""
    if Path(source).is_dir():
        return Path(source, name) if os.path.lexists(Path(source, name)) else None
    return _download(source, name)


@functools.cache
def _download(repository: str, name: str) -> Path | None:
    try:
        return Path(huggingface_hub.hf_hub_download(repository, name))
    except Exception as error:
        causes = (error, error.__cause__)
        if any(getattr(getattr(cause, "response", None), "status_code", None) == 404 for cause in causes):
            return None
        cached = huggingface_hub.try_to_load_from_cache(repository, name)
        if cached is not None:  # The cache also remembers that a file was absent.
            return Path(cached) if isinstance(cached, str) else None
        if isinstance(error, LocalEntryNotFoundError) and huggingface_hub.is_offline_mode():
            if name == "generation_config.json":
                ranks.print0(
                    f"warning: the cache has no {name} of {repository}, so its config.json says where it stops."
                )
            return None
        raise UserError(
            f"the hub did not say whether {repository} has a {name} ({brief(error.__cause__ or error)}). "
            "Start the same command again, or download the model and name its folder."
        ) from None

"""Fetch a hub model's optional files, without mistaking a failed download for a missing file.

transformers makes that mistake, and goes on without the file. Without generation_config.json the stop tokens change,
and without the chat template all prompts do. So a file counts as missing only if the hub says that it does not exist.
"""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import huggingface_hub
from huggingface_hub.errors import LocalEntryNotFoundError

from oneloop.runtime import ranks
from oneloop.runtime.errors import UserError, summarize_error

T = TypeVar("T")
TOKENIZER_FILES = (
    "tokenizer_config.json",
    "tokenizer.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)


def read_once(source: str, read: Callable[[], T]) -> T:
    """Return `read()`. If `source` is a hub name and not a folder, only rank 0 runs it, and all ranks must call this.

    All ranks then get rank 0's result, or raise its `UserError`.
    """
    if Path(source).is_dir():
        return read()

    def result_or_error() -> T | UserError:
        try:
            return read()
        except UserError as error:
            return error

    result = ranks.on_rank0(result_or_error)
    if isinstance(result, UserError):
        raise result
    return result


def optional_file(source: str, name: str) -> Path | None:
    """Return the local path of the file `name` in `source`, a model's folder or hub name, or None if there is none.

    A hub model's file is downloaded into the cache. A failed download raises a UserError, unless the cache has the
    answer or the hub is in offline mode.
    """
    if Path(source).is_dir():
        return Path(source, name) if os.path.lexists(Path(source, name)) else None
    return _download(source, name)


@functools.cache
def _download(repository: str, name: str) -> Path | None:
    """Download a file from the hub and return its path, or None if it does not exist. After an error, ask the cache.

    If the cache does not know either, raise a UserError. In offline mode return None instead, with a warning for
    generation_config.json.
    """
    try:
        return Path(huggingface_hub.hf_hub_download(repository, name))
    except Exception as error:
        if _is_http_404(error) or _is_http_404(error.__cause__):
            return None
        cached = huggingface_hub.try_to_load_from_cache(repository, name)
        if isinstance(cached, str):
            return Path(cached)
        if cached is not None:  # The cache remembers that the file does not exist.
            return None
        if isinstance(error, LocalEntryNotFoundError) and huggingface_hub.is_offline_mode():
            if name == "generation_config.json":
                ranks.print0(
                    f"warning: the cache has no {name} of {repository}, so its config.json says where it stops."
                )
            return None
        raise UserError(
            f"the hub did not say whether {repository} has a {name} ({summarize_error(error.__cause__ or error)}). "
            "Start the same command again, or download the model and name its folder."
        ) from None


def _is_http_404(error: BaseException | None) -> bool:
    response = getattr(error, "response", None)
    return getattr(response, "status_code", None) == 404

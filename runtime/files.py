"""Writes that a kill or a full disk cannot leave half done."""

import itertools
import os
import shutil
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

from oneloop.runtime import ranks
from oneloop.runtime.errors import UserError, brief


def write_text(path: Path, text: str) -> None:
    write_lines(path, [text])


def write_lines(path: Path, lines: Iterable[str]) -> None:
    draft = path.with_name(f".{path.name}.draft")
    with draft.open("w", encoding="utf-8") as file:
        file.writelines(lines)
    _flush(draft)
    draft.replace(path)


def publish(
    folder: Path, write: Callable[[Path], None], group: ranks.ProcessGroup = None, keeps_additions: bool = True
) -> None:
    """Have all ranks fill a draft, which then takes the place of `folder`. Collective.

    What `folder` holds and the draft does not is a user's, such as a model card, and is set aside.
    """
    draft, old = _beside(folder, "draft"), _beside(folder, "old")

    def begin() -> None:
        recover(folder)
        draft.mkdir(parents=True)

    def finish() -> None:
        for path in (*draft.rglob("*"), draft):
            _flush(path)
        if folder.exists():
            if keeps_additions:
                set_aside_additions(folder, {path.name for path in draft.iterdir()})
            folder.rename(old)
        draft.rename(folder)
        _flush(folder.parent)
        shutil.rmtree(old, ignore_errors=True)

    try:
        ranks.on_rank0(begin, group)
        write(draft)
        ranks.all_gather(None, group)
        ranks.on_rank0(finish, group)
    except BaseException as error:  # torch's CheckpointException is no Exception
        if cause := _disk_error(error):
            shutil.rmtree(draft, ignore_errors=True)
            raise UserError(f"Cannot write {folder} ({cause}). What was saved before is intact.") from None
        raise


def set_aside_additions(folder: Path, our_names: Collection[str]) -> None:
    """Before a folder is replaced or deleted, move what a user has put into it to a new folder beside it."""
    additions = sorted(path for path in folder.iterdir() if path.name not in our_names)
    if additions:
        names = (folder.with_name(f"added-to-{folder.name}-{number}") for number in itertools.count(1))
        aside = next(name for name in names if not name.exists())
        aside.mkdir()
        for path in additions:
            path.rename(aside / path.name)
        ranks.print0(
            f"note: {folder} gives way, so what was added to it, such as {additions[0].name}, is now in {aside}."
        )


def recover(folder: Path) -> None:
    """Clear away what an interrupted `publish` left."""
    old = _beside(folder, "old")
    if old.exists() and not folder.exists():
        old.rename(folder)
    for leftover in (old, _beside(folder, "draft")):
        shutil.rmtree(leftover, ignore_errors=True)


def _beside(folder: Path, kind: str) -> Path:
    return folder.with_name(f".{folder.name}.{kind}")


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _disk_error(error: BaseException) -> str | None:
    """Writers wrap the system's error in their own, some keeping only its text."""
    for inner, _ in getattr(error, "failures", {}).values():
        error = inner
    for candidate in (error, error.__context__):
        if candidate and (isinstance(candidate, OSError) or "os error" in str(candidate)):
            return brief(candidate)
    return brief(error) if "enforce fail at inline_container" in str(error) else None

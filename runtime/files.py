"""Write files and folders atomically, so that a kill or a full disk cannot leave one half written."""

import os
import shutil
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

from oneloop.runtime import ranks
from oneloop.runtime.errors import UserError, summarize_error


def write_text(path: Path, text: str) -> None:
    """Replace the file atomically with this text."""
    write_lines(path, [text])


def write_lines(path: Path, lines: Iterable[str]) -> None:
    """Replace the file atomically with these lines, which must bring their own line ends."""
    draft = _hidden_sibling(path, "draft")
    with draft.open("w", encoding="utf-8") as file:
        file.writelines(lines)
    _flush(draft)
    draft.replace(path)


def publish(
    folder: Path, write: Callable[[Path], None], group: ranks.ProcessGroup = None, keeps_additions: bool = True
) -> None:
    """Create or replace `folder` atomically: every rank calls `write` on a draft folder, which is then renamed.

    An entry that the old `folder` has and the draft lacks is a user's, such as a model card. With `keeps_additions`,
    such entries move to a new folder beside `folder`. Without, they are deleted with the old folder. A disk error
    deletes the draft and raises `UserError`. All ranks must call this.
    """
    draft = _hidden_sibling(folder, "draft")
    old = _hidden_sibling(folder, "old")

    def create_draft() -> None:
        recover(folder)
        draft.mkdir(parents=True)

    def move_draft_into_place() -> None:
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
        ranks.on_rank0(create_draft, group)
        write(draft)
        ranks.all_gather(None, group)  # After this barrier, every rank has finished writing.
        ranks.on_rank0(move_draft_into_place, group)
    except BaseException as error:  # torch's CheckpointException does not derive from Exception.
        cause = _describe_disk_error(error)
        if cause:
            shutil.rmtree(draft, ignore_errors=True)
            raise UserError(f"Cannot write {folder} ({cause}). What was saved before is intact.") from None
        raise


def set_aside_additions(folder: Path, our_names: Collection[str]) -> None:
    """Move each entry of `folder` that is not in `our_names` to a new sibling folder, and print a note about it.

    This saves the files that a user has added, before `folder` is replaced or deleted. The new folder is called
    `added-to-NAME-N`, and is made only if there is something to move.
    """
    additions = sorted(path for path in folder.iterdir() if path.name not in our_names)
    if not additions:
        return
    number = 1
    while folder.with_name(f"added-to-{folder.name}-{number}").exists():
        number += 1
    destination = folder.with_name(f"added-to-{folder.name}-{number}")
    destination.mkdir()
    for path in additions:
        path.rename(destination / path.name)
    ranks.print0(
        f"note: {folder} is being replaced or deleted, so what was added to it, such as {additions[0].name}, "
        f"is now in {destination}."
    )


def recover(folder: Path) -> None:
    """Clean up after an interrupted atomic write of `folder`.

    If `folder` is missing, its hidden backup `.NAME.old` is renamed back. Any remaining backup and the half-written
    `.NAME.draft` are deleted.
    """
    old = _hidden_sibling(folder, "old")
    if old.exists() and not folder.exists():
        old.rename(folder)
    for leftover in (old, _hidden_sibling(folder, "draft")):
        shutil.rmtree(leftover, ignore_errors=True)


def _hidden_sibling(path: Path, suffix: str) -> Path:
    """Return the path `.NAME.SUFFIX` in the same folder as `path`."""
    return path.with_name(f".{path.name}.{suffix}")


def _flush(path: Path) -> None:
    """Force a file or a folder's listing to the disk, with fsync."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _describe_disk_error(error: BaseException) -> str | None:
    """Return one line about the file system error behind `error`, or None if `error` has another cause.

    Libraries wrap the system's error in exceptions of their own, and some keep only its text.
    """
    for rank_error, _ in getattr(error, "failures", {}).values():  # torch's CheckpointException has one for each rank.
        error = rank_error
    for candidate in (error, error.__context__):
        if candidate and (isinstance(candidate, OSError) or "os error" in str(candidate)):
            return summarize_error(candidate)
    if "enforce fail at inline_container" in str(error):
        return summarize_error(error)
    return None

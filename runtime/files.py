"""Writes that a kill or a full disk cannot leave half done."""

import os
import shutil
from collections.abc import Callable, Iterable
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


def publish(folder: Path, write: Callable[[Path], None], group: ranks.Group = None) -> None:
    """Have all ranks fill a draft, which then takes the place of `folder`. Collective."""
    draft, old = _beside(folder, "draft"), _beside(folder, "old")

    def begin() -> None:
        recover(folder)
        draft.mkdir(parents=True)

    def finish() -> None:
        for path in (*draft.rglob("*"), draft):
            _flush(path)
        if folder.exists():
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

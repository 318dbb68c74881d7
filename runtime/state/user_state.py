"""The state of all of a phase's objects that have one: its tasks, rewards, objective, curricula and callbacks.

A checkpoint holds it in the optional folder `state/`. `index.json` there lists, for each object, the file that each
rank's state is in. Ranks with equal states share a file.
"""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

from oneloop.runtime import ranks
from oneloop.runtime.state.keeper import Keeper, ObjectKeeper

FOLDER = "state"
INDEX = "index.json"
Snapshot = Mapping[str, bytes]  # this rank's states, by the objects' config keys


class UserState:
    """Saves and restores the objects that have a `state_dict`, and warns of those that change and have none.

    `keepers` has the objects' keepers, by config key.
    """

    def __init__(self, keepers: Mapping[str, Keeper]) -> None:
        """Save each state once, so that a state that cannot be saved raises `UserError` before any weights load."""
        self.stateful = {key: keeper for key, keeper in keepers.items() if keeper.has_state}
        self.unsaved = {key: keeper for key, keeper in keepers.items() if not keeper.has_state}
        self.initial = self.snapshot()

    def snapshot(self) -> Snapshot:
        """Return a copy of this rank's states as they are now."""
        return {key: keeper.save() for key, keeper in self.stateful.items()}

    def begin_phase(self, checkpoint: Path | None) -> None:
        """Give each object its state from the checkpoint, if the phase resumes, and start to watch the other objects.

        Otherwise an object gets its initial state back. Phases share a reward object that is isolated or is a global
        variable, and a phase must start alike whether or not this process has run the phase before it.
        """
        saved = _read_snapshot(checkpoint, set(self.stateful)) if checkpoint else {}
        for key, keeper in self.stateful.items():
            if key in saved:
                keeper.load(saved[key])
            elif keeper.save() != self.initial[key]:
                keeper.load(self.initial[key])
        for keeper in self.unsaved.values():
            keeper.watch()

    def warn_of_unsaved_changes(self, group: ranks.ProcessGroup, after_failure: bool) -> None:
        """Warn, once each, of the objects that have changed on any rank and have no `state_dict`.

        After a failure, no other process is asked, since it may hang. All ranks of `group` must call this.
        """
        changes = {
            key: keeper.changed_attributes()
            for key, keeper in self.unsaved.items()
            if isinstance(keeper, ObjectKeeper) or not after_failure
        }
        changes_by_rank = ranks.all_gather(changes, group)
        for key in changes:
            names = sorted({name for of_rank in changes_by_rank for name in of_rank[key]})
            if names:
                del self.unsaved[key]
                ranks.print0(
                    f"warning: {key} has changed during training ({', '.join(names):.200}), and a resume would lose "
                    "that. Give its class state_dict() and load_state_dict(state). For a mere cache, state_dict may "
                    "return {}."
                )


def write_snapshot(checkpoint: Path, snapshot: Snapshot, group: ranks.ProcessGroup) -> None:
    """Write every rank's snapshot into a checkpoint's folder. All ranks of `group` must call this."""
    if not snapshot:
        return
    folder = checkpoint / FOLDER
    folder.mkdir(exist_ok=True)
    own_files = {key: f"{hashlib.blake2b(state, digest_size=12).hexdigest()}.pt" for key, state in snapshot.items()}
    files_by_rank = ranks.all_gather(own_files, group)
    files_of_lower_ranks = {file for files in files_by_rank[: ranks.rank()] for file in files.values()}
    for key, file in own_files.items():
        if file not in files_of_lower_ranks:
            (folder / file).write_bytes(snapshot[key])
    if ranks.is_rank0():
        index = {key: [files[key] for files in files_by_rank] for key in snapshot}
        (folder / INDEX).write_text(json.dumps(index, indent=1))


def _read_snapshot(checkpoint: Path, keys: set[str]) -> Snapshot:
    """Return this rank's saved states of the objects with these keys. On another world size, those are rank 0's.

    It warns of an object that has no saved state, and of a saved state that no object takes.
    """
    folder = checkpoint / FOLDER
    index: dict[str, list[str]] = json.loads((folder / INDEX).read_bytes()) if (folder / INDEX).exists() else {}
    for key in sorted(keys - index.keys()):
        ranks.print0(f"warning: {checkpoint} holds no state of {key}, which starts afresh.")
    for key in sorted(index.keys() - keys):
        ranks.print0(f"warning: {checkpoint} holds the state of {key}, which is gone or has no load_state_dict now.")

    snapshot = {}
    for key in sorted(keys & index.keys()):
        files = index[key]
        has_same_ranks = len(files) == ranks.world_size()
        if not has_same_ranks and len(set(files)) > 1:
            ranks.print0(f"note: the {len(files)} ranks saved different states of {key}. All ranks now get rank 0's.")
        snapshot[key] = (folder / files[ranks.rank() if has_same_ranks else 0]).read_bytes()
    return snapshot

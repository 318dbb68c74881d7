"""Saves a phase's weights, optimizer state and progress as a checkpoint, and loads the tensors again."""

import dataclasses
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from oneloop.models.hf import layout
from oneloop.runtime import checkpoint, ranks
from oneloop.runtime.folder import AFTER_FAILURE, IN_FLIGHT, UNLOGGED, PhaseFolder
from oneloop.runtime.logs.metrics import Metrics
from oneloop.runtime.progress import Progress
from oneloop.runtime.state.user_state import Snapshot
from oneloop.update.agents import Agents
from oneloop.update.learner import Learner


class SavedStep(NamedTuple):
    """What a checkpoint holds beside the weights and the optimizer state."""

    progress: Progress
    unlogged_metrics: Metrics | None  # set if the step has not been evaluated and logged yet
    user_state: Snapshot
    in_flight: Callable[[], bytes] | None  # It returns the samples that were in flight after the step.


class Checkpointer:
    """Writes and reads the checkpoints of one phase. `learners` has one entry for each agent's weights."""

    def __init__(self, folder: PhaseFolder, agents: Agents, learners: Sequence[Learner]) -> None:
        """Collect all trained, KL reference and teacher weights by their names in a checkpoint.

        That happens now, since FSDP puts other tensors into the model during a pass. They are not copied, so saving
        reads them and loading fills them in place.
        """
        self.folder = folder
        self.network = agents.network
        self.learners = learners
        self.tensors: dict[str, Tensor] = {}
        for agent, learner in enumerate(learners):
            for name, tensor in learner.checkpoint_tensors(agents.snapshots.get(agent)).items():
                self.tensors[checkpoint.agent_prefix(agent) + name] = tensor

    def load(self, path: Path) -> Metrics | None:
        """Load a checkpoint's weights and optimizer state, and return any metrics that it had not logged."""
        checkpoint.load_tensors(path, self.tensors)
        for agent, learner in enumerate(self.learners):
            learner.optimizer.load(path, checkpoint.agent_prefix(agent))
        return json.loads((path / UNLOGGED).read_bytes()) if (path / UNLOGGED).exists() else None

    def save(self, saved: SavedStep, texts: Mapping[str, str], group: ranks.ProcessGroup, after_failure: bool) -> Path:
        """Write a checkpoint, and return its folder. All ranks of the process group `group` must call this.

        It also gets the model's config, tokenizer and weight layout, and `texts` as files of those names.
        `after_failure` marks it as an emergency checkpoint.
        """

        def write_side_files(folder: Path) -> None:
            """Write the checkpoint's small files."""
            self.network.spec.save_config_and_tokenizer(folder)
            layout.record_layout(folder, self.network.layout)
            for name, text in texts.items():
                (folder / name).write_text(text, encoding="utf-8")
            if after_failure:
                (folder / AFTER_FAILURE).touch()
            if saved.unlogged_metrics is not None:
                (folder / UNLOGGED).write_text(json.dumps(saved.unlogged_metrics, default=float))
            if saved.in_flight:
                (folder / IN_FLIGHT).write_bytes(saved.in_flight())

        state = dict[str, object](self.tensors)
        for agent, learner in enumerate(self.learners):
            prefix = checkpoint.agent_prefix(agent)
            state |= learner.optimizer.state(prefix)
            state |= checkpoint.prefixed(f"{prefix}weights", learner.tower)
        path = self.folder.checkpoint(saved.progress.step)
        checkpoint.save(path, state, dataclasses.asdict(saved.progress), write_side_files, group, saved.user_state)
        return path

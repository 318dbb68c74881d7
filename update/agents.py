"""Several agents' weights in one network.

The first agent's are in the network. Each other's are a sharded snapshot that trades places with them while that
agent acts. A snapshot holds what is trained, so this one mechanism gives each agent an adapter or a whole model.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from oneloop.models.hf.model_spec import ModelSpec
from oneloop.models.hf.weight_files import fill, write_export
from oneloop.models.loading import load_network
from oneloop.models.vision.processor import Images
from oneloop.records import Row
from oneloop.settings.choices import Choices
from oneloop.settings.schema import Config


class Agents:
    def __init__(
        self,
        spec: ModelSpec,
        config: Config,
        choices: Choices | None = None,
        only_samples: bool = False,
        images: Images | None = None,
    ) -> None:
        self.count = config.rollout.policies
        self.network = load_network(spec, config, choices, only_samples and self.count == 1, images)
        self.snapshots = {agent: self.network.snapshot() for agent in range(1, self.count)}
        if spec.agents > 1:
            for agent in self.snapshots:
                with self.acting(agent):
                    fill(self.network, spec.of_agent(agent), config.seed)

    def acting(self, agent: int) -> AbstractContextManager:
        return self.network.swapped_weights(self.snapshots[agent]) if agent in self.snapshots else nullcontext()

    def in_turn(self, rows: Sequence[Row] = ()) -> Iterator[tuple[int, list[Row]]]:
        """Each set of weights' number and its rows, while those weights are in the network."""
        for agent in range(self.count):
            with self.acting(agent):
                yield agent, [row for row in rows if row.sample.agent == agent or self.count == 1]

    def export(self, folder: Path, merge: bool = False) -> None:
        """Into `agent_N/` subfolders, if there are several sets of weights. Collective."""
        for agent, _ in self.in_turn():
            write_export(self.network, folder / f"agent_{agent}" if self.count > 1 else folder, merge)

"""The network, with the weights of each agent that is trained. Most runs have one agent.

The first agent's weights are in the network. Each other agent's are a sharded snapshot, which is swapped into the
network while that agent acts. A snapshot holds only what is trained, which is an adapter or a whole model.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from oneloop.models.hf.model_spec import ModelSpec
from oneloop.models.hf.weight_files import load_weights_into, write_export
from oneloop.models.loading import load_network
from oneloop.models.vision.processor import Images
from oneloop.records import Row
from oneloop.settings.choices import Choices
from oneloop.settings.schema import Config


class Agents:
    """Loads the model, and holds one set of trained weights for each agent. Agents that share weights count as one."""

    def __init__(
        self,
        spec: ModelSpec,
        config: Config,
        choices: Choices | None = None,
        only_samples: bool = False,
        images: Images | None = None,
    ) -> None:
        """Load the model as one network, and keep a separate copy of the trained weights for each further agent.

        The copies equal the first agent's weights, unless `spec` has saved weights for each agent. With `only_samples`,
        a single agent's network is loaded frozen. `choices` are the memory plan's settings. All ranks must call this.
        """
        self.count = config.rollout.policies
        self.network = load_network(spec, config, choices, only_samples and self.count == 1, images)
        self.snapshots = {agent: self.network.snapshot() for agent in range(1, self.count)}
        if spec.agents > 1:
            for agent in self.snapshots:
                with self.acting(agent):
                    load_weights_into(self.network, spec.for_agent(agent), config.seed)

    def acting(self, agent: int) -> AbstractContextManager:
        """Return a context manager that swaps this agent's weights into the shared network, and back out at its end."""
        return self.network.swapped_weights(self.snapshots[agent]) if agent in self.snapshots else nullcontext()

    def each_swapped_in(self) -> Iterator[int]:
        """Yield each agent's number, while that agent's weights are swapped into the network that all share."""
        for agent in range(self.count):
            with self.acting(agent):
                yield agent

    def rows_of(self, agent: int, rows: Sequence[Row]) -> list[Row]:
        """Return the rows whose samples this agent wrote, or all rows if the agents share one set of weights."""
        return [row for row in rows if self.count == 1 or row.sample.agent == agent]

    def export(self, folder: Path, merge: bool = False) -> None:
        """Write the weights as a Hugging Face folder, or one `agent_N/` per agent. All ranks must call this.

        Under LoRA this writes the adapter, or with `merge` a full model with the adapter merged in.
        """
        for agent in self.each_swapped_in():
            write_export(self.network, folder / f"agent_{agent}" if self.count > 1 else folder, merge)

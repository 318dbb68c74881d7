"""The base class of curricula."""

from collections.abc import Mapping, Sequence

from oneloop.records import Example, Sample


class Curriculum:
    """Chooses the examples of each step. Name a subclass in the config as `train.curriculum: file.py:Class`.

    Every rank has an instance, which sees all samples and must choose the same examples. So derive any randomness from
    `self.seed` and the step. Each task of a mix has an instance of its own. Define `state_dict` and `load_state_dict`,
    so that what it has learned survives a resume.
    """

    def __init__(self, examples: Sequence[Example], seed: int) -> None:
        self.examples = examples
        self.seed = seed

    def choose(self, count: int, step: int) -> Sequence[int]:
        """Return the indices in `self.examples` of the next `count` examples. Subclasses implement this.

        Dynamic sampling calls it again within the step, for each round.
        """
        raise NotImplementedError(f"{type(self).__name__} must define choose(count, step)")

    def observe(self, index: int, samples: Sequence[Sample]) -> None:
        """Override this to see the scored samples of an example that `choose` has chosen, before the update."""

    def metrics(self) -> Mapping[str, float]:
        """Override this to return metrics, which are logged under `curriculum/` once a step has its samples."""
        return {}

"""A micro-batch as tensors: what the forward pass hands to the losses."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from oneloop.records import Row, TrainerState

if TYPE_CHECKING:  # a sweep's `status` does without torch
    from torch import Tensor

ON_REQUEST = ("reference_logp", "teacher_logp", "divergence", "untempered_logp")  # of `Tokens`: each takes work


class Spans(NamedTuple):
    """The student's or the teacher's side of a chunk. Shapes: C tokens, V vocabulary, S distilled spans."""

    logp_CV: "Tensor"
    ids_C: "Tensor"
    first_S: "Tensor"
    last_S: "Tensor"


class ExpertUse(NamedTuple):
    """For each of a model's E experts, summed over tokens and layers."""

    probability_E: "Tensor"  # in this micro-batch, with gradient
    chosen_E: "Tensor"  # in all of the optimizer step
    top_k: int


@dataclass(slots=True)
class Tokens:
    """What `token_losses` sees of a micro-batch: one entry for each completion token of its rows, end to end."""

    rows: Sequence[Row]
    row: "Tensor"  # each token's place in `rows`
    logp: "Tensor"  # at the sampling temperature. This and the next three have a gradient.
    entropy: "Tensor"
    untempered_logp: "Tensor | None"  # those of `ON_REQUEST` are None if neither a row nor the objective calls for them
    divergence: "Tensor | None"  # from the teacher, or 0 in a row that it did not read. A span's is on its last token.
    old_logp: "Tensor"  # at the weights that sampled
    sampler_logp: "Tensor"  # as the engine reported it, and `old_logp` for text that the student did not write
    reference_logp: "Tensor | None"  # at the phase's start weights
    teacher_logp: "Tensor | None"
    sampled: "Tensor"  # whether the student wrote it
    advantage: "Tensor"  # None if a row with a policy term has none
    weights: dict[str, "Tensor"]  # by term. The loop applies them.
    add_mean: Callable[[str, "Tensor", "Tensor | None"], None]
    experts: ExpertUse | None = None  # if the routers have a balancing loss

    @property
    def trainer_state(self) -> TrainerState:
        return self.rows[0].sample.trainer_state

    def log_metric(self, name: str, values: Any, where: "Tensor | None" = None) -> None:
        """Log the mean over all the step's tokens, or those of a mask, as `policy/NAME`."""
        values = self.logp.new_full(self.row.shape, values) if not hasattr(values, "detach") else values
        self.add_mean(f"policy/{name}", values, None if where is None else where.bool())

    def row_sum(self, values: "Tensor") -> "Tensor":
        """For each token, the sum of `values` over its row."""
        values = values if values.is_floating_point() else values.float()
        return values.new_zeros(len(self.rows)).index_add(0, self.row, values)[self.row]

    def row_mean(self, values: "Tensor") -> "Tensor":
        return self.row_sum(values) / self.row_sum(values.new_ones(len(values)))

    def by_row(self, values: "Tensor") -> tuple["Tensor", ...]:
        return values.split([row.sample.length for row in self.rows])

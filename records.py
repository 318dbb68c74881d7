"""What flows through a step: examples become groups of scored samples, and groups become rows."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

Message = dict[str, Any]
Prompt = str | list[Message]
Author = Literal["student", "reference", "teacher"]


@dataclass(slots=True)
class Example:
    """One problem. `completion` is its reference answer, and `origin` names it in error messages."""

    prompt: Prompt
    completion: str | None = None
    info: dict[str, Any] = field(default_factory=dict)
    origin: str = ""


@dataclass(slots=True)
class Score:
    """A task's verdict on one sample.

    `rewards` holds the named parts of `reward`, with None where one did not apply. Each entry of
    `metrics` is averaged over the samples that have it. `feedback` is text for a teacher.
    """

    reward: float
    rewards: dict[str, float | None] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)
    feedback: str | None = None


@dataclass(slots=True)
class Sample:
    """One completion, with the exact ids that it was written behind."""

    example: Example
    prompt: Prompt
    prompt_ids: list[int]
    completion_ids: list[int]
    text: str
    logprobs: list[float] | None = None  # the sampler's; None unless the student wrote it
    truncated: bool = False
    author: Author = "student"
    score: Score | None = None

    @property
    def reward(self) -> float:
        assert self.score is not None, "this sample has not been scored"
        return self.score.reward


@dataclass(slots=True)
class Group:
    """The samples of one prompt. `example_id` is the example's place in the run's stream of examples."""

    example_id: int
    example: Example
    samples: list[Sample]


@dataclass(slots=True)
class Term:
    """A row's part in one loss term: sum(weight * token loss) / (sum of `count` over the whole step).

    `weight` is one number for all of the completion's tokens, or one for each.
    """

    weight: float | Sequence[float]
    count: float

    def weights(self, length: int) -> Sequence[float]:
        if isinstance(self.weight, Sequence):
            assert len(self.weight) == length, f"{len(self.weight)} weights for {length} tokens"
            return self.weight
        return [self.weight] * length

    @property
    def active(self) -> bool:
        return any(self.weight) if isinstance(self.weight, Sequence) else self.weight != 0


@dataclass(slots=True, eq=False)
class Row:
    """One sample as the trainer sees it. A term that is None neither trains nor counts."""

    sample: Sample
    policy: Term | None = None
    cross_entropy: Term | None = None
    advantage: float | None = None

    @property
    def active(self) -> bool:
        return any(term and term.active for term in (self.policy, self.cross_entropy))

    @property
    def ids(self) -> tuple[list[int], list[int]]:
        return self.sample.prompt_ids, self.sample.completion_ids

"""What the loop needs from an objective: rows, and a loss for each of their tokens."""

import functools
from collections.abc import Collection, Sequence
from typing import Any, ClassVar, NamedTuple

from torch import Tensor

from oneloop.losses.distill.divergence import distill_loss, same_vocabulary_loss
from oneloop.losses.options import DistillOptions, PolicyOptions
from oneloop.losses.policy import policy_loss
from oneloop.records import ON_REQUEST, TERMS, Author, Example, Group, Row, Tokens
from oneloop.settings.own_code import is_own, names_in
from oneloop.settings.schema import Config as RunConfig
from oneloop.settings.schema import ObjectiveConfig


class TaskFacts(NamedTuple):
    examples: Sequence[Example]
    has_rewards: bool
    reward_names: Collection[str]


class Objective:
    """Name a subclass in the config as `file.py:Class`.

    Every rank sees all of a step's groups, and must return the same rows.
    """

    Config: ClassVar[type[ObjectiveConfig]] = ObjectiveConfig
    """The keys of the `objective` section. Subclass `ObjectiveConfig` to add some."""

    authors: Sequence[Author] = ("student",)
    """Who may write the completions. A `reference` group holds the example's own answer, once."""

    needs_rewards = True
    """False if it can train on a task that has none. Evaluation can then report its loss."""

    needs_references = False
    """True if it reads `group.reference`."""

    built_in_terms: ClassVar[Collection[str]] = ()  # that the inherited `rows` can give

    token_inputs: Collection[str] = ()
    """Those of `ON_REQUEST` that `token_losses` reads without its code naming them, as through a library."""

    skips_zero_advantage = False
    """True if its own `token_losses` gives such a row no policy gradient, so that the row need not be forwarded."""

    def __init__(self, run: RunConfig) -> None:
        self.run = run
        self.config: Any = run.objective
        self.policy_options = self.config if isinstance(self.config, PolicyOptions) else PolicyOptions()
        self.distill_options = self.config if isinstance(self.config, DistillOptions) else None
        self.context_kind = "none"

    def prepare(self, task: TaskFacts) -> None:
        """Refuse a task that will not do, by raising `UserError`. No weights are loaded yet."""

    def author(self, seed: int) -> Author:
        """Who writes one example's completions. `seed` is that example's own."""
        return self.authors[0]

    def probe(self, group: Group) -> Row | None:
        """A row for the teacher to score before `rows` is called. The result is `group.teacher_gain`."""
        return None

    def rows(self, groups: Sequence[Group]) -> list[Row]:
        raise NotImplementedError(f"{type(self).__name__} must define rows(groups)")

    def token_losses(self, tokens: Tokens) -> dict[str, Tensor]:
        """A loss per token for each term. It may depend on the token's own row, and on no other."""
        losses = {"policy": policy_loss(self.policy_options, tokens)}
        losses["cross_entropy"] = -(tokens.logp if tokens.untempered_logp is None else tokens.untempered_logp)
        if self.distill_options:
            is_read = tokens.divergence is not None  # or no row here has the term
            losses["distill"] = distill_loss(self.distill_options, tokens) if is_read else 0 * tokens.logp
        if bonus := self.policy_options.entropy_bonus:
            losses["entropy"] = -bonus * tokens.entropy
        return losses

    def divergence(self, logp: Tensor, teacher_logp: Tensor, ids: Tensor) -> Tensor:
        """`tokens.divergence` for a chunk of tokens, from both sides' log-probabilities over the whole vocabulary."""
        assert self.distill_options
        return same_vocabulary_loss(self.distill_options, logp, teacher_logp, ids)

    def metrics(self, groups: Sequence[Group], rows: Sequence[Row]) -> dict[str, float]:
        """Anything more to log for the step."""
        return {}

    @functools.cached_property
    def has_own_loss(self) -> bool:
        return is_own(type(self), "token_losses")

    @functools.cached_property
    def idle_terms(self) -> frozenset[str]:
        """Those that its own `token_losses` names, and that no row can have."""
        named, possible = names_in(type(self)), {*self.built_in_terms, *names_in(type(self), but="token_losses")}
        possible |= {"entropy"} if self.policy_options.entropy_bonus or "entropy_bonus" in named else set()
        return named.intersection(TERMS) - possible

    @functools.cached_property
    def named_inputs(self) -> frozenset[str]:
        return names_in(type(self), but="divergence").intersection(ON_REQUEST).union(self.token_inputs)

    @functools.cached_property
    def requested_inputs(self) -> frozenset[str]:
        """What the loop computes for every row, beyond what the rows' terms call for."""
        wanted = {"reference_logp"} if self.policy_options.kl_beta else set()
        wanted |= {"entropy"} if self.policy_options.entropy_bonus else set()
        if self.has_own_loss:  # left out, the first two would be wrong and not missing
            wanted |= {"entropy", "old_logp", *self.named_inputs}
        return frozenset(wanted if self.distill_options else wanted - {"teacher_logp", "divergence"})

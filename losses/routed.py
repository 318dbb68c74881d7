"""GRPO, self-distillation (OPSD) and SFT rows in one step. A truth table sends each sample to one of them.

The route is what trains: no later rule overrides it. SFT is a term of its own, and each term has one denominator
over the whole step.
"""

import itertools
import math
from collections.abc import Sequence
from statistics import fmean
from typing import Literal, get_args

from oneloop.losses.distill.contexts import choose_kind, contexts
from oneloop.losses.distill.distill import add_distill_terms
from oneloop.losses.grpo import Grpo, GrpoConfig
from oneloop.losses.objective import TaskFacts
from oneloop.losses.options import ContextKind, ContextOptions, DistillOptions
from oneloop.records import Context, Group, Row, Sample, Term
from oneloop.records.thinking import REASONING_KEYS
from oneloop.runtime import ranks
from oneloop.runtime.errors import Note, UserError
from oneloop.settings.fields import Factor, Section

Route = Literal["grpo", "opsd", "sft"]
Mode = Literal["dyme", "opsd_only", "replace_sft", "opsd_on_wrong", "grpo_opsd_joint", "trimode", "rlsd", "copsd_opd"]

# For a group with a correct sample; with none, but recoverable; with none, and not recoverable.
PER_PROMPT: dict[Mode, tuple[Route, Route, Route]] = {
    "dyme": ("grpo", "sft", "sft"),
    "opsd_only": ("opsd", "opsd", "opsd"),
    "replace_sft": ("grpo", "opsd", "opsd"),
    "opsd_on_wrong": ("grpo", "opsd", "sft"),
    "grpo_opsd_joint": ("grpo", "opsd", "sft"),
    "rlsd": ("grpo", "opsd", "sft"),
    "copsd_opd": ("grpo", "opsd", "sft"),
    "trimode": ("opsd", "sft", "sft"),
}
BARE_ANSWER_WORDS, BARE_ANSWER_CHARACTERS = 5, 60  # as in `The answer is 18 dollars.`
SHORTEST_REASONING = 16  # tokens
ABOUT_BARE_ANSWERS = (
    "a reference that is only an answer is not trained on while the model's replies are far longer, since the model "
    "would learn to stop reasoning (route/sft_without_reference). Give worked solutions as references, or set "
    "objective.teach_bare_answers=true if short answers are what you want."
)


class RouterOptions(Section):
    mode: Mode = "dyme"
    """The row of the truth table."""
    correct_threshold: float = 0.5
    """A sample is correct if its accuracy reward is strictly above this."""
    per_completion_opsd: bool = False
    """In `trimode`, `rlsd` and `copsd_opd`, route each sample on its own."""
    require_format_for_opsd: bool = False
    """Per completion, a correct sample whose format reward is not above 0 goes to SFT."""
    online_sft_on_all_wrong: bool = True
    """Per completion in `rlsd` and `copsd_opd`, the first sample of an all-wrong group goes to SFT."""


def route(
    options: RouterOptions, accuracies: Sequence[float], formats: Sequence[float | None], recoverable: bool
) -> list[Route]:
    """One group's routes. A format reward of None was not supplied."""
    correct = [accuracy > options.correct_threshold for accuracy in accuracies]
    if not (options.per_completion_opsd and options.mode in ("trimode", "rlsd", "copsd_opd")):
        return [PER_PROMPT[options.mode][0 if any(correct) else 1 if recoverable else 2]] * len(correct)

    routes: list[Route] = []
    for number, (is_correct, format_reward) in enumerate(zip(correct, formats, strict=True)):
        is_formatted = not options.require_format_for_opsd or format_reward is None or format_reward > 0
        if options.mode == "trimode":
            routes.append("opsd" if is_correct and is_formatted else "sft")
        elif is_correct:
            routes.append("grpo" if is_formatted else "sft")
        elif number == 0 and not any(correct) and options.online_sft_on_all_wrong:
            routes.append("sft")
        else:
            routes.append("opsd" if recoverable else "sft")
    return routes


class RoutedConfig(GrpoConfig, RouterOptions, DistillOptions, ContextOptions):
    format_reward: str = "format"
    """The named reward that says whether it is formatted."""
    recoverable: Literal["context", "always", "logprob_gain"] = "context"
    """The test for whether the teacher can help with a prompt."""
    recoverable_tau: float = 0.5
    """`logprob_gain` needs the teacher's mean log-probability to be more than this above the student's."""
    grpo_weight: Factor = 1.0
    """Of the policy term."""
    opsd_weight: Factor = 1.0
    """Of the distillation term."""
    sft_weight: Factor = 1.0
    """Of the cross-entropy term."""
    teach_bare_answers: bool = False
    """Train on a reference that is only an answer, such as `18`, even while the model's replies are far longer."""
    acc_gate: bool = False
    """Multiply each distilled row by max(0, 1 - accuracy)."""
    mask: Literal["all", "with_context"] = "all"
    """Which of the samples that are routed to distillation are distilled."""


class Routed(Grpo):
    Config = RoutedConfig
    config: RoutedConfig
    context_kind: ContextKind
    needs_references = True
    built_in_terms = ("policy", "cross_entropy", "distill")

    @property
    def routes(self) -> set[Route]:
        """Those that the mode can give, as a right and a wrong sample show."""
        cases = itertools.product(([math.inf, -math.inf], [-math.inf] * 2), (True, False))
        return {taken for rewards, helps in cases for taken in route(self.config, rewards, [None] * 2, helps)}

    def prepare(self, task: TaskFacts) -> None:
        config = self.config
        if config.accuracy_reward not in task.reward_names:
            raise UserError(
                f"objective.accuracy_reward: `routed` needs a reward named '{config.accuracy_reward}', and the task "
                f"has {', '.join(task.reward_names) or 'none'}. Add task.rewards.accuracy, or name another here."
            )
        if config.mode == "dyme":  # it never distils
            self.distill_options = None
        elif config.mode in ("rlsd", "copsd_opd"):  # the reference would leak
            self.context_kind = choose_kind(config, task, ["demonstration"])
        else:
            self.context_kind = choose_kind(config, task, ["reference", "demonstration"])

    def probe(self, group: Group) -> Row | None:
        """For `logprob_gain`, the first sample that has a context."""
        shown = contexts(self.context_kind, self.config, group) if self.config.recoverable == "logprob_gain" else None
        if shown is None or not self._has_help(shown):
            return None
        first = next((place for place, context in enumerate(shown) if context), 0)
        return Row(group.samples[first], context=shown[first] or Context())

    def rows(self, groups: Sequence[Group]) -> list[Row]:
        config = self.config
        rows = super().rows(groups)  # advantages come from whole groups, before any sample leaves its own
        pending, references = iter(rows), list[Row]()
        mean_length = fmean([row.sample.length for row in rows] or [0])
        for group in groups:
            members, shown = [next(pending) for _ in group.samples], contexts(self.context_kind, config, group)
            # An ungraded sample takes no route, and has no say in the others'.
            graded = [(row, context) for row, context in zip(members, shown, strict=True) if row.sample.graded]
            accuracies = [self._reward(row, config.accuracy_reward) or 0.0 for row, _ in graded]
            formats = [self._reward(row, config.format_reward) for row, _ in graded]
            routes = route(config, accuracies, formats, self._is_recoverable(group, shown))
            for row in members:
                row.policy = row.policy if row.sample.graded else None
            for (row, context), taken in zip(graded, routes, strict=True):
                row.route = taken
                row.policy = row.policy.scaled(config.grpo_weight) if row.policy and row.route == "grpo" else None
                if row.route == "opsd" or (row.route == "grpo" and config.mode == "grpo_opsd_joint"):
                    row.context = context or (Context() if config.mask == "all" else None)
            copies, reference = routes.count("sft"), group.reference
            if copies and reference and self._would_replace_reasoning(reference, mean_length):
                ranks.print0_once(Note(ABOUT_BARE_ANSWERS, group.example.origin))
            elif copies and reference:
                term = Term(copies * config.sft_weight, count=copies * reference.length)
                references.append(Row(reference, cross_entropy=term))

        gates = [max(0, 1 - (self._reward(row, config.accuracy_reward) or 0)) for row in rows]
        weights = [config.opsd_weight * (gate if config.acc_gate else 1) for gate in gates]
        add_distill_terms(rows, weights, config.aggregation, self.run.rollout.max_new_tokens)
        return rows + references

    def metrics(self, groups: Sequence[Group], rows: Sequence[Row]) -> dict[str, float]:
        routed = [row for row in rows if row.sample.author == "student"]
        taught = {row.sample.example_id for row in rows if row.sample.author == "reference"}
        skipped = [row.route == "sft" and row.sample.example_id not in taught for row in routed]
        shares = {f"route/{name}": fmean(row.route == name for row in routed) for name in get_args(Route)}
        return shares | {"route/sft_without_reference": fmean(skipped)}

    def _would_replace_reasoning(self, reference: Sample, mean_length: float) -> bool:
        """Whether the reference is only an answer, while the step's samples work their way to one."""
        turn = reference.example.reference or {}
        has_more = any(turn.get(key) for key in (*REASONING_KEYS, "tool_calls"))
        text = turn.get("content", "").strip()
        is_bare = len(text.split()) <= BARE_ANSWER_WORDS and len(text) <= BARE_ANSWER_CHARACTERS and not has_more
        is_far_shorter = mean_length >= max(2 * reference.length, reference.length + SHORTEST_REASONING)
        return is_bare and is_far_shorter and not self.config.teach_bare_answers

    def _reward(self, row: Row, name: str) -> float | None:
        return row.sample.score.rewards.get(name) if row.sample.score else None

    def _has_help(self, shown: Sequence[Context | None]) -> bool:
        return any(shown) or self.config.teacher.path is not None

    def _is_recoverable(self, group: Group, shown: Sequence[Context | None]) -> bool:
        if self.config.recoverable == "always" or not self.distill_options:
            return True
        if self.config.recoverable == "context":
            return self._has_help(shown)
        return group.teacher_gain is not None and group.teacher_gain > self.config.recoverable_tau

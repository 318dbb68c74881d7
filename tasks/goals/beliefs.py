"""What GOOD believes about one conversation: a pool of goals, and goal sets that compete. No model is called here."""

import heapq
import itertools
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from oneloop.tasks.goals.prompts import words
from oneloop.tasks.goals.settings import GoodConfig


@dataclass
class Beta:
    a: float = 1.0
    b: float = 1.0
    comparisons: int = 0

    @property
    def mean(self) -> float:
        return self.a / (self.a + self.b)

    @property
    def deviation(self) -> float:
        total = self.a + self.b
        return math.sqrt(self.a * self.b / (total**2 * (total + 1)))

    def decay(self, factor: float) -> None:
        self.a, self.b = 1 + factor * (self.a - 1), 1 + factor * (self.b - 1)

    def __str__(self) -> str:
        """Floored percentages. The margin keeps 0.29, which is stored as 0.28999..., at 29."""
        return f"{math.floor(100 * self.mean + 1e-9)}% ± {math.floor(100 * self.deviation + 1e-9)}%"


@dataclass(eq=False)
class Goal:
    text: str
    vector: np.ndarray  # of length 1
    belief: Beta = field(default_factory=Beta)


@dataclass(eq=False)
class GoalSet:
    goals: list[Goal]
    belief: Beta = field(default_factory=Beta)

    @property
    def texts(self) -> list[str]:
        return [goal.text for goal in self.goals]


def update(first: Beta, second: Beta, verdict: int, options: GoodConfig) -> None:
    """Verdicts: 1 the first wins, 2 the second wins, 3 both are plausible, 4 neither is."""
    evidence = options.win_evidence if verdict <= 2 else options.tie_evidence
    for belief, is_supported in ((first, verdict in (1, 3)), (second, verdict in (2, 3))):
        belief.a += evidence * is_supported
        belief.b += evidence * (not is_supported)
        belief.comparisons += 1


def draw_pairs(beliefs: Sequence[Beta], count: int, leader_weight: float, rng: random.Random) -> list[tuple[int, int]]:
    """Distinct pairs (i < j), drawn without replacement in proportion to the product of their weights."""
    weights = [1 / (belief.a + belief.b - 1) + leader_weight * belief.mean for belief in beliefs]
    pairs = itertools.combinations(range(len(beliefs)), 2)
    # The first to ring among exponential clocks is such a draw.
    clocks = [(rng.expovariate(weights[i] * weights[j]), i, j) for i, j in pairs]
    return [(i, j) for _, i, j in heapq.nsmallest(count, clocks)]


class Beliefs:
    """`pool` and `sets` are in order of age, oldest first."""

    def __init__(self, options: GoodConfig) -> None:
        self.options = options
        self.pool: list[Goal] = []
        self.sets: list[GoalSet] = []

    def decay(self) -> None:
        for belief in [goal.belief for goal in self.pool] + [goal_set.belief for goal_set in self.sets]:
            belief.decay(self.options.decay)

    def add_goal(self, text: str, vector: np.ndarray) -> Goal:
        """The pool's goal for this text. A duplicate keeps its evidence and takes the new wording."""
        normalised = words(text)
        twin = next((goal for goal in self.pool if words(goal.text) == normalised), None)
        if twin is None and self.pool:
            nearest = max(self.pool, key=lambda goal: float(goal.vector @ vector))
            twin = nearest if nearest.vector @ vector >= self.options.duplicate_cosine else None
        if twin is None:
            self.pool.append(Goal(text, vector))
            return self.pool[-1]
        twin.text, twin.vector = text, vector
        return twin

    def add_set(self, goals: Sequence[Goal]) -> None:
        members = list(dict.fromkeys(goals))[: self.options.set_size]
        if members and all(set(members) != set(other.goals) for other in self.sets):
            self.sets.append(GoalSet(members))

    def anchors(self, candidates: Sequence[Goal], count: int) -> list[Goal]:
        """Goals to build fresh sets around: each as far as can be from the sets' goals and from those before it."""
        taken = list(dict.fromkeys(goal for goal_set in self.sets for goal in goal_set.goals))
        for _ in range(count):
            taken.append(min(candidates, key=lambda goal: _closeness(goal, taken)))
        return taken[-count:]

    def ranked(self) -> list[GoalSet]:
        """Best first by μ − σ. A set that was never compared cannot lead one that was."""
        order = sorted(self.sets, key=lambda goal_set: goal_set.belief.deviation - goal_set.belief.mean)
        leader = next((goal_set for goal_set in order if goal_set.belief.comparisons), None)
        return sorted(order, key=lambda goal_set: goal_set is not leader)

    def prune_pool(self) -> None:
        """Keep the leader's goals, then greedily those that are likely and unlike the kept. Sets lose the rest."""
        kept, weight = list(self.ranked()[0].goals), self.options.diversity_weight
        closeness = {goal: _closeness(goal, kept) for goal in reversed(self.pool) if goal not in kept}
        while closeness and len(kept) < self.options.max_goals:
            best = max(closeness, key=lambda goal: goal.belief.mean - weight * closeness[goal])
            kept.append(best)
            closeness = {g: max(c, float(g.vector @ best.vector)) for g, c in closeness.items() if g is not best}
        self.pool = [goal for goal in self.pool if goal in kept]
        for goal_set in self.sets:
            goal_set.goals = [goal for goal in goal_set.goals if goal in kept]

    def prune_sets(self) -> None:
        """Drop empty sets, those that pruning made equal to a better one, and the worst beyond the cap."""
        best: dict[frozenset[Goal], GoalSet] = {}
        for goal_set in self.ranked():
            if goal_set.goals and len(best) < self.options.max_sets:
                best.setdefault(frozenset(goal_set.goals), goal_set)
        self.sets = [goal_set for goal_set in self.sets if goal_set in best.values()]


def _closeness(goal: Goal, others: Sequence[Goal]) -> float:
    return max((float(goal.vector @ other.vector) for other in others), default=0.0)

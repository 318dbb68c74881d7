"""Sweeps whose scores are drawn at random, for the rule that names a winner."""

import numpy as np

from oneloop.launch.results.ranking import tied_for_the_lead


def winners(means, deviations=1.0, seeds=3, sweeps=1000, seed_effect=0.0):
    """For each sweep, the number of the variant that is named, or None."""
    generator = np.random.default_rng(0)
    named = []
    for _ in range(sweeps):
        noise = np.reshape(deviations, (-1, 1)) * generator.normal(size=(len(means), seeds))
        scores = np.reshape(means, (-1, 1)) + noise + seed_effect * generator.normal(size=seeds)
        tied = tied_for_the_lead({str(number): list(row) for number, row in enumerate(scores)})
        named.append(int(tied[0]) if len(tied) == 1 else None)
    return named

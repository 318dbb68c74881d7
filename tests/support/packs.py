"""Seeded rows for the properties of packs."""

from oneloop.records import pairs_of


def random_pairs(rng):
    """Few symbols, so that prompts and completions repeat."""

    def ids(most):
        return [rng.randrange(3) for _ in range(rng.randint(1, most))]

    start = rng.choice([[], [2] * 16])
    prompts = [start + ids(9) for _ in range(rng.randint(1, 4))]
    return [(rng.choice(prompts), ids(6)) for _ in range(rng.randint(1, 12))]


def random_episodes(rng, rewrites=0.3):
    """Some rows are plain. A later turn goes on from all of the one before it, or from a part."""
    rows = random_pairs(rng)
    for number in (n for n in range(len(rows)) if n == 0 or rng.random() < 0.8):
        rows[number] = turns = [rows[number]]
        for _ in range(rng.randint(0, 2)):
            history = turns[-1][0] + turns[-1][1]
            kept = history[: rng.randrange(len(history))] if rng.random() < rewrites else history
            turns.append(
                ([*kept, *rng.choices(range(3), k=rng.randint(1, 3))], rng.choices(range(3), k=rng.randint(1, 4)))
            )
    return rows


def flat(rows):
    return [pair for row in rows for pair in pairs_of(row)]

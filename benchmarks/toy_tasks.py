"""Two games small enough for a tiny model. A reply is one token, and its id modulo the number of moves is the move."""

from collections.abc import Sequence

from oneloop import Example, JointAction, Sample, Score, Task


def move(sample: Sample, moves: int) -> int:
    return sample.completion_ids[0] % moves


class Sum(Task):
    """Each agent sees one digit from 0 to 2, and not the other's. Their moves must add up to the digits' sum.

    Random play scores 19/81. Whatever one agent does, a partner that ignores its digit holds them to 1/3.
    """

    def examples(self, split: str) -> list[Example]:
        return [Example("", info={"digits": [a, b]}) for a in range(3) for b in range(3)]

    def prompt(self, example: Example, agent: int, history: Sequence[JointAction]) -> str:
        return f"{'AB'[agent]}{example.info['digits'][agent]}"

    def score_joint(self, actions: Sequence[JointAction]) -> list[float]:
        return [
            float(sum(move(s, 3) for s in action.samples) == sum(action.example.info["digits"])) for action in actions
        ]


class Guess(Task):
    """Guess one of three secrets, blind. The next turn is told the guess and how far off it was."""

    def examples(self, split: str) -> list[Example]:
        return [Example("guess", info={"secret": secret}) for secret in range(3)]

    def prompt(self, example: Example, agent: int, history: Sequence[JointAction]) -> str:
        return f"{history[-1].score.feedback}" if history and history[-1].score else "guess"

    def score(self, samples: Sequence[Sample]) -> list[Score]:
        guesses = [(move(sample, 3), sample.example.info["secret"]) for sample in samples]
        return [Score(float(guess == secret), feedback=f"{guess}{secret - guess:+}") for guess, secret in guesses]

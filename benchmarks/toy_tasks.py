"""Tasks for a tiny model. In the two games a reply is one token, whose id modulo the number of moves is the move."""

import zlib
from collections.abc import Sequence

from oneloop import Example, JointAction, Sample, Score, Task
from oneloop.data.prompts import PromptsTask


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


class Noise(Task):
    """Rewards that vary whatever a model writes, but for one prompt's. It serves every objective, agent and turn."""

    reward_names = ("accuracy",)

    def examples(self, split: str) -> list[Example]:
        pairs = [("Name a colour.", "red"), ("2+2?", "It is four."), ("Where does it end?", "At sea"), ("Hi", "Hello")]
        return [Example(prompt, completion) for prompt, completion in pairs]

    def prompt(self, example: Example, agent: int, history: Sequence[JointAction]) -> str:
        return f"{example.prompt} {agent} {[action.samples[agent].completion_ids[0] for action in history]}"

    def score_joint(self, actions: Sequence[JointAction]) -> list[Score]:
        scores = []
        for action in actions:
            noise = zlib.crc32(repr([sample.completion_ids for sample in action.samples]).encode()) % 1000 / 1000
            reward = 0.25 if action.example.prompt == "Hi" else noise
            scores.append(Score(reward, {"accuracy": reward}, feedback="Again." if noise < 0.3 else None))
        return scores


class Again(PromptsTask):
    """A file's prompts, over several turns that only append."""

    def prompt(self, example: Example, agent: int, history: tuple[JointAction, ...]) -> list[dict[str, str]]:
        said = [str(example.prompt), *(text for action in history for text in (action.texts[0], "Go on."))]
        return [{"role": ("user", "assistant")[place % 2], "content": text} for place, text in enumerate(said)]

"""One phase with its task, objective and limits, as `prepare.py` builds it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from oneloop.data.chat import ChatFormat
from oneloop.data.task import Task
from oneloop.loop.teaching import Teaching
from oneloop.losses.objective import Objective
from oneloop.records import Example, Prompt
from oneloop.runtime.errors import UserError
from oneloop.settings.schema import Config


@dataclass
class Job:
    """One phase, ready to run."""

    config: Config
    task: Task
    objective: Objective
    chat: ChatFormat
    max_model_len: int
    prompt_limit: int
    samples: bool  # whether it ever needs an engine
    training: bool
    train_examples: Sequence[Example] = ()
    eval_examples: Sequence[Example] = ()
    teaching: Teaching = field(init=False)

    @property
    def steps(self) -> int:
        train = self.config.train
        return train.steps or math.ceil((train.epochs or 1) * len(self.train_examples) / train.prompts_per_step)

    @property
    def has_gate(self) -> bool:
        return self.config.train.gate is not None

    @property
    def reports_loss(self) -> bool:
        is_usual = not self.task.has_rewards or set(self.objective.authors) == {"reference"}
        return is_usual if self.config.eval.loss == "auto" else self.config.eval.loss

    def encode(self, prompt: Prompt, example: Example) -> list[int]:
        try:
            return self.chat.encode_prompt(prompt)
        except UserError as error:
            raise UserError(f"{example.origin or 'An example'}: {error}") from None

    def check_length(self, length: int, example: Example) -> None:
        if not 0 < length <= self.prompt_limit:
            raise UserError(self.over_the_limit(length, example))

    def over_the_limit(self, length: int, example: Example) -> str:
        is_own = self.prompt_limit == self.config.rollout.max_prompt_tokens
        way_out = (
            "Raise rollout.max_prompt_tokens" if is_own else "Raise rollout.max_model_len, lower rollout.max_new_tokens"
        )
        return (
            f"{example.origin or 'An example'}: the prompt has {length} tokens, and the limit is {self.prompt_limit}. "
            f"{way_out}, or set task.overlong_prompts=drop."
        )

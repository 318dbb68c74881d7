"""One phase with its task, objective and limits, as `prepare.py` builds it."""

import math
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from oneloop.data.chat import ChatFormat
from oneloop.data.control_tokens import TooLong
from oneloop.data.eval_sets import eval_prefix
from oneloop.data.task import Task
from oneloop.data.teacher_inputs import TeacherInputBuilder
from oneloop.losses.objective import Objective
from oneloop.losses.rows import checked_rows
from oneloop.models.model_spec import ModelSpec
from oneloop.records import Example, Prompt, Row, Sample, TrainerState
from oneloop.runtime import ranks
from oneloop.runtime.errors import Note, located
from oneloop.settings.schema import Config


@dataclass
class PhaseSpec:
    config: Config
    model: ModelSpec  # the run's start model. A later phase's descends from it, and has its tokenizer and limits.
    task: Task
    objective: Objective
    chat: ChatFormat
    max_model_len: int
    prompt_limit: int
    train_examples: Sequence[Example] = ()
    eval_sets: Mapping[str, Sequence[Example]] = field(default_factory=dict)  # a single one has the name ""
    teacher: TeacherInputBuilder | None = None
    data_checksums: dict[str, int] | None = None  # inputs.py works them out, once
    best_basis: int = 0  # likewise

    @property
    def samples(self) -> bool:
        """Whether it ever needs an engine."""
        return "student" in self.objective.authors or (self.task.has_rewards and bool(self.eval_sets))

    @property
    def trains_on_references(self) -> bool:
        return "reference" in self.objective.authors or self.objective.needs_references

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

    @property
    def temperature(self) -> float:
        """Of the trainer's log-probabilities."""
        only_sft = set(self.objective.authors) == {"reference"} and not self.teacher
        return 1.0 if only_sft else self.config.rollout.temperature

    @property
    def best_metric(self) -> tuple[str, bool]:
        """The metric that chooses `best/`, and whether less is better."""
        options, usual = self.config.eval, self.task.headline if self.task.has_rewards else "loss"
        name = self.eval_metric(options.metric or usual)
        is_loss = name in [eval_prefix(own) + "/loss" for own in ("", *self.eval_sets)]
        return name, options.goal == "min" or (options.goal == "auto" and is_loss)

    def eval_metric(self, name: str) -> str:
        """As it is logged. A name without a set's is the first set's."""
        name = name.removeprefix("eval/")
        first = "" if name.partition("/")[0] in self.eval_sets else next(iter(self.eval_sets), "")
        return f"{eval_prefix(first)}/{name}"

    def trainer_state(self, finished: int) -> TrainerState:
        epoch = finished * self.config.train.prompts_per_step / max(1, len(self.train_examples))
        return TrainerState(finished, max(1, self.steps), epoch)

    def ready_to_train(self, rows: Sequence[Row]) -> list[Row]:
        """An objective's rows, checked, and with the teacher's input where one is read. Collective."""
        rows = checked_rows(self.objective, rows)
        if self.teacher:
            self.teacher.add_inputs(rows, self.objective.requested_inputs)
        return rows

    def encode(self, prompt: Prompt, example: Example) -> list[int]:
        with located(example.origin):
            return self.chat.encode_prompt(prompt, example)

    def encode_unless_huge(self, prompt: Prompt, example: Example) -> list[int]:
        """A prompt that is too long to tokenize gets ids that are over the limit."""
        try:
            return self.encode(prompt, example)
        except TooLong:
            return [0] * (self.prompt_limit + 1)

    def reference(self, sample: Sample) -> Sample | None:
        """The example's own answer behind the sample's prompt, if it has one."""
        return self._answered(sample, self._target(sample))

    def references(self, samples: Sequence[Sample]) -> list[Sample | None]:
        """Each sample's `reference`, tokenized by one rank. Collective."""
        return list(map(self._answered, samples, ranks.divided(self._target, samples)))

    def _target(self, sample: Sample) -> tuple[Any, str, str | None] | None:
        if not (reply := sample.example.reference):
            return None
        with located(sample.example.origin):
            prompt, target = self.chat.target(sample.prompt, sample.example, reply)
        ids = self.chat.encode_target(prompt, target)
        return array("i", ids), self.chat.spell(ids[:-1]), target.deviation

    def _answered(self, sample: Sample, target: tuple[Any, str, str | None] | None) -> Sample | None:
        if not target:
            return None
        ids, text, deviation = target
        if deviation and self.trains_on_references:
            ranks.print0_once(Note(deviation, sample.example.origin))
        return replace(
            sample, completion_ids=ids, text=text, logprobs=None, truncated=False, author="reference", score=None
        )

    def over_the_limit(self, length: int, example: Example) -> str:
        is_own = self.prompt_limit == self.config.rollout.max_prompt_tokens
        way_out = "rollout.max_prompt_tokens" if is_own else "rollout.max_model_len, lower rollout.max_new_tokens"
        return (
            f"{example.origin or 'An example'}: the prompt has {length} tokens, and the limit is {self.prompt_limit}. "
            f"Raise {way_out}, or set task.overlong_prompts=drop."
        )

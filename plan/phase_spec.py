"""One phase with its task, objective and limits, as `prepare.py` builds it."""

import math
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from oneloop.data.chat.chat_format import ChatFormat
from oneloop.data.chat.tool_calls import CallReader, ToolCall
from oneloop.data.eval_sets import eval_prefix
from oneloop.data.task import Task
from oneloop.data.teacher_inputs import TeacherInputBuilder
from oneloop.data.toolbox import Toolbox
from oneloop.losses.objective import Objective
from oneloop.losses.rows import checked_rows
from oneloop.models.hf.model_spec import ModelSpec
from oneloop.models.vision.processor import Images
from oneloop.records import Example, Message, Prompt, Row, Sample, TrainerState, join_turns
from oneloop.runtime import ranks
from oneloop.runtime.errors import Note, located
from oneloop.settings.schema import Config
from oneloop.update.episode_rows import fitted

NO_IDS = np.zeros(0, np.int32)
NOT_SAMPLED = {"truncated": False, "turns": (), **dict.fromkeys(["logprobs", "score", "ended", "messages", "tool_use"])}


class _Target(NamedTuple):
    # For a turn within the prompt: the messages before it, the ids that it keeps of the last one's prompt, and more.
    earlier: tuple[int, int, np.ndarray] | None
    ids: "array[int]"
    text: str
    deviation: str | None


@dataclass(eq=False)
class PhaseSpec:
    config: Config
    model: ModelSpec  # the run's start model. A later phase's descends from it, and has its tokenizer and limits.
    task: Task
    objective: Objective
    chat: ChatFormat
    max_model_len: int
    prompt_limit: int
    toolbox: Toolbox | None = None
    calls: CallReader | None = None  # if the model plays with any tool
    train_examples: Sequence[Example] = ()
    eval_sets: Mapping[str, Sequence[Example]] = field(default_factory=dict)  # a single one has the name ""
    teacher: TeacherInputBuilder | None = None
    images: Images | None = None  # of all its examples
    data_checksums: dict[str, int] | None = None  # inputs.py works them out, once
    best_basis: int = 0  # likewise

    @property
    def has_rewards(self) -> bool:
        return self.task.has_rewards or bool(self.toolbox and self.toolbox.reward_names)

    @property
    def lacks_a_tokenizer(self) -> bool:
        """Whether the model or its teacher has none yet, which only a dry run accepts."""
        return self.model.lacks_tokenizer or bool(self.teacher and self.teacher.model.lacks_tokenizer)

    @property
    def later_prompt_limit(self) -> int:
        """An episode may fill the context, and its last turn then gets what is left."""
        return self.max_model_len - 1 if self.config.rollout.has_episodes else self.prompt_limit

    @property
    def in_lock_step(self) -> bool:
        """A task scores a whole turn in one call, so only episodes with tools can go their own pace."""
        return self.config.rollout.lock_step or not self.toolbox

    @property
    def trains_all_turns(self) -> bool:
        return self.config.task.train_turns == "all"

    @property
    def samples(self) -> bool:
        """Whether it ever needs an engine."""
        return "student" in self.objective.authors or (self.has_rewards and bool(self.eval_sets))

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
        is_usual = not self.has_rewards or set(self.objective.authors) == {"reference"}
        return is_usual if self.config.eval.loss == "auto" else self.config.eval.loss

    @property
    def temperature(self) -> float:
        """Of the trainer's log-probabilities."""
        only_sft = set(self.objective.authors) == {"reference"} and not self.teacher
        return 1.0 if only_sft else self.config.rollout.temperature

    @property
    def best_metric(self) -> tuple[str, bool]:
        """The metric that chooses `best/`, and whether less is better."""
        options, usual = self.config.eval, self.task.headline if self.has_rewards else "loss"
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
        rows = [part for row in checked_rows(self.objective, rows) for part in fitted(row, self.max_model_len)]
        if self.teacher:
            self.teacher.add_inputs(rows, self.objective.requested_inputs)
        return rows

    def encode(self, prompt: Prompt, example: Example) -> list[int]:
        with located(example.origin):
            return self.chat.encode_prompt(prompt, example)

    def with_texts(self, samples: list[Sample]) -> list[Sample]:
        """Each sample is decoded by one rank. Collective."""
        pieces = ranks.pieces_for(sum(sample.length for sample in samples))
        texts = ranks.divided(self.chat.decode, [sample.stored.completion_ids for sample in samples], pieces)
        for sample, text in zip(samples, texts, strict=True):
            sample.text = text
        return samples

    def read_turn(self, turn: Sample) -> tuple[Message, list[ToolCall]]:
        if not self.calls:
            return {"role": "assistant", "content": turn.text}, []
        return self.calls.read(turn.open_tag + turn.text, self.chat.tools(turn.example))

    def targets(self, prompt: Prompt, example: Example) -> list[tuple[Prompt, Message]]:
        """The assistant's turns that make up the example's reference, each with what comes before it."""
        last = [(prompt, reply)] if (reply := example.reference) else []
        if not self.trains_all_turns or isinstance(prompt, str):
            return last
        asked = next((place for place, message in enumerate(prompt) if message["role"] == "user"), len(prompt))
        earlier = ((prompt[:n], m) for n, m in enumerate(prompt) if n > asked and m["role"] == "assistant")
        turns = ((before, m | {"content": m.get("content") or ""}) for before, m in earlier if m.get("weight", 1))
        return [*((before, m) for before, m in turns if m["content"].strip() or m.get("tool_calls")), *last]

    def reference(self, sample: Sample) -> Sample | None:
        """The example's own answer behind the sample's prompt, if it has one."""
        return self._answered(sample, self._encoded_targets(sample))

    def references(self, samples: Sequence[Sample]) -> list[Sample | None]:
        """Each sample's `reference`, tokenized by one rank. Collective."""
        return list(map(self._answered, samples, ranks.divided(self._encoded_targets, samples)))

    def _encoded_targets(self, sample: Sample) -> list[_Target]:
        encoded, last, last_ids = [], "", NO_IDS
        for before, reply in self.targets(sample.prompt, sample.example):
            with located(sample.example.origin):
                prompt, target = self.chat.target(before, sample.example, reply)
            ids = self.chat.encode_target(prompt, target)
            own = None
            if before is not sample.prompt:
                kept, more = self.chat.encode_again(prompt, last, last_ids)
                own = len(before), kept, np.array(more, np.int32)
                last, last_ids = prompt, np.concatenate([last_ids[:kept], own[2]])
            encoded.append(_Target(own, array("i", ids), self.chat.spell(ids[:-1]), target.deviation))
        return encoded

    def _answered(self, sample: Sample, targets: Sequence[_Target]) -> Sample | None:
        turns, last_ids = list[Sample](), NO_IDS
        for earlier, ids, text, deviation in targets:
            if deviation and self.trains_on_references:
                ranks.print0_once(Note(deviation, sample.example.origin))
            own: dict[str, Any] = {"completion_ids": ids, "text": text, "author": "reference"} | NOT_SAMPLED
            if earlier:
                last_ids = np.concatenate([last_ids[: earlier[1]], earlier[2]])
                own |= {"prompt": sample.prompt[: earlier[0]], "prompt_ids": last_ids}
            turns.append(replace(sample, turn=len(turns) if self.trains_all_turns else sample.turn, **own))
        return None if not turns else join_turns(turns) if self.trains_all_turns else turns[0]

    def over_the_limit(self, length: int, example: Example) -> str:
        is_own = self.prompt_limit == self.config.rollout.max_prompt_tokens
        way_out = "rollout.max_prompt_tokens" if is_own else "rollout.max_model_len, lower rollout.max_new_tokens"
        is_the_models = not is_own and self.max_model_len == self.model.max_length
        return (
            f"{example.origin or 'An example'}: the prompt has {length} tokens, and the limit is {self.prompt_limit}. "
            f"Raise {way_out}, or set task.overlong_prompts=drop."
            + (f" {self.model.about_max_length}" if is_the_models else "")
            + " task.processor_kwargs can make fewer tokens of an image." * bool(example.images)
        )

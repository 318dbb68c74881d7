"""What an objective needs a tokenizer or a teacher for: reference rows, the teacher's prompts, and alignment."""

import bisect
import dataclasses
import functools
from collections.abc import Callable, Sequence

from oneloop.data.alignment import Aligner, ByteView
from oneloop.data.chat import ChatFormat
from oneloop.data.teacher_prompt import teacher_messages
from oneloop.losses.objective import Objective
from oneloop.models.model_spec import ModelSpec, read_model_spec
from oneloop.records import Context, Lesson, Prompt, Row, Sample
from oneloop.runtime.errors import UserError
from oneloop.settings.schema import Config, ModelConfig


class Teaching:
    """An objective's `tools`. Built before weights load, so that a teacher that will not do is refused early."""

    teacher_gains: Callable[[Sequence[Row]], list[float]]  # set once the teacher is loaded

    def __init__(
        self, config: Config, objective: Objective, student: ModelSpec, chat: ChatFormat, lora: bool, training: bool
    ) -> None:
        self.config, self.options, self.student_chat = config, objective.distill_options, chat
        self.kind: str | None = None
        self.source, self.chat = student, chat
        self.aligner: Aligner | None = None
        self.swapped_ids: list[int] = []
        if not self.options or not training:
            return
        teacher = self.options.teacher
        usual = "frozen_base" if lora and objective.context_kind == "goals" else "ema"
        self.kind = teacher.kind or ("model" if teacher.path else usual)
        if self.kind == "frozen_base" and not lora:
            raise UserError(
                "objective.teacher.kind: `frozen_base` is the model with its adapter off, so it needs model.lora. "
                "With full weights, `ema` with update_rate 0 keeps the start weights."
            )
        if not teacher.path:
            return
        self.source = read_model_spec(ModelConfig(path=teacher.path), config.seed, key="objective.teacher.path")
        self.chat = ChatFormat(self.source.tokenizer, config.task, self.source.stop_ids)
        if (self.source.vocab_size, self.source.tokenizer.get_vocab()) != (
            student.vocab_size,
            chat.tokenizer.get_vocab(),
        ):
            self.aligner = Aligner(ByteView(chat, student.name), ByteView(self.chat, self.source.name))
            if self.options.sampled_token:
                raise UserError("objective.sampled_token: it needs a teacher with the student's tokenizer.")
        elif self.chat.end_id not in chat.stop_ids:
            self.swapped_ids = [chat.end_id, self.chat.end_id]

    def reference(self, sample: Sample) -> Sample | None:
        text = sample.example.completion
        if not text or not text.strip():
            return None
        ids = self.student_chat.encode_completion(text)
        return dataclasses.replace(
            sample, completion_ids=ids, text=text, logprobs=None, truncated=False, author="reference", score=None
        )

    def lesson(self, sample: Sample, context: Context | None) -> Lesson:
        assert self.options, "only an objective with distillation options has a teacher"
        ids = sample.completion_ids
        if self.aligner:
            ids, ends = self.aligner.translate(ids)
        else:
            ends = [(used, used) for used in range(1, len(ids) + 1)]
        # The same room for all of a group's samples, so that they go on sharing a prompt.
        room = (self.source.max_length or 1 << 30) - max(len(ids), self.config.rollout.max_new_tokens)
        limit = min(room, self.options.max_teacher_prompt_tokens)
        prompt_ids, was_cut = self._prompt(_Hashed(sample.prompt), context, limit)
        if len(prompt_ids) + len(ids) > (self.source.max_length or 1 << 30):
            raise UserError(
                f"{sample.example.origin or 'An example'}: prompt and completion take {len(prompt_ids) + len(ids)} of "
                f"the teacher's tokens, over its limit of {self.source.max_length}. "
                "Lower rollout.max_prompt_tokens or rollout.max_new_tokens."
            )
        return Lesson(prompt_ids, ids, ends, context, was_cut)

    def student_ids(self, ids: list[int]) -> list[int]:
        """A completion that the teacher wrote, in the student's tokens."""
        has_stopped = ids[-1] in self.chat.stop_ids
        if self.aligner:
            ids = self.student_chat.encode_completion(self.chat.decode(ids))
            return ids if has_stopped else ids[:-1] or ids
        return [*ids[:-1], self.student_chat.end_id] if has_stopped and self.swapped_ids else ids

    @functools.lru_cache(maxsize=8)  # noqa: B019
    def _prompt(self, prompt: "_Hashed", context: Context | None, limit: int) -> tuple[list[int], bool]:
        """The teacher's prompt ids, with as much of the context's text as fits, and whether any was cut."""

        def encode(characters: int) -> list[int]:
            if not (context and characters and self.options):
                return self.chat.encode_prompt(prompt.value)
            text = context.template.replace("{context}", context.text[:characters])
            messages = teacher_messages(self.chat.messages(prompt.value), text, self.options.placement)
            return self.chat.encode_prompt(messages)

        whole = len(context.text) if context else 0
        if len(ids := encode(whole)) <= limit or not whole:
            return ids, False
        kept = max(0, bisect.bisect_right(range(whole), limit, key=lambda count: len(encode(count))) - 1)
        return encode(kept), True


@dataclasses.dataclass(frozen=True)
class _Hashed:
    """A prompt as a cache key: a group's samples mostly have one teacher prompt."""

    value: Prompt

    def __hash__(self) -> int:
        return hash(repr(self.value))

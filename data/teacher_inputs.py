"""Build what a teacher reads: a sample's prompt with a context in it, and its completion in the teacher's tokens."""

import bisect
import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from oneloop.data.alignment import Aligner, ByteView
from oneloop.data.chat import ChatFormat
from oneloop.data.targets import Target
from oneloop.data.two_templates import TwoTemplates
from oneloop.losses.cross_tokenizer import VocabularyMatch
from oneloop.losses.options import DistillOptions
from oneloop.models.model_spec import ModelSpec, read_model_spec
from oneloop.records import Alignment, Context, Message, Placement, Row, Sample, TeacherInput
from oneloop.runtime import ranks
from oneloop.runtime.errors import UserError, located
from oneloop.settings.schema import Config, ModelConfig


class TeacherInputBuilder:
    """Made before weights load, so that a teacher that will not do is refused early."""

    def __init__(self, kind: str, options: DistillOptions, config: Config, student: ModelSpec, chat: ChatFormat):
        self.kind, self.options, self.student, self.student_chat = kind, options, student, chat
        self.max_new_tokens = config.rollout.max_new_tokens
        self.model, self.chat = student, chat
        self.aligner: Aligner | None = None
        self.templates: TwoTemplates | None = None
        self.swapped_ids: list[int] = []
        if not options.teacher.path:
            return
        self.model = read_model_spec(ModelConfig(path=options.teacher.path), config.seed, "objective.teacher.path")
        self.chat = ChatFormat(self.model.tokenizer, config.task, self.model.stop_ids)
        self.templates = TwoTemplates.where_they_differ(chat, self.chat)
        ours, theirs = ((model.vocab_size, model.tokenizer.get_vocab()) for model in (student, self.model))
        if ours != theirs:
            self.aligner = Aligner(ByteView(chat, student.name), ByteView(self.chat, self.model.name))
            if options.sampled_token:
                raise UserError("objective.sampled_token: it needs a teacher with the student's tokenizer.")
        elif self.chat.end_id not in chat.stop_ids:
            self.swapped_ids = [chat.end_id, self.chat.end_id]

    def vocabulary_match(self, device: torch.device) -> VocabularyMatch | None:
        if not self.aligner:
            return None
        sizes = self.student.vocab_size, self.model.vocab_size
        pairs = {s: t for s, t in self.aligner.matched_ids().items() if s < sizes[0] and t < sizes[1]}
        return VocabularyMatch.of(pairs, *sizes, device)

    def align(self, sample: Sample) -> None:
        if self.aligner and not sample.alignment:
            ids, ends = self.aligner.translate(sample.completion_ids)
            sample.alignment = Alignment(ids, [ours for ours, _ in ends], [theirs for _, theirs in ends])

    def add_inputs(self, rows: Sequence[Row]) -> None:
        """Fill in `teacher_input` for the rows that have a context, or that are distilled without one."""
        window, prompts = self.model.max_length or math.inf, {}
        for row in (row for row in rows if row.context or row.is_distilled):
            if not isinstance(row.context, Context | None):
                raise UserError(f"A row's context must be a oneloop.Context, not {row.context!r:.80}.")
            self.align(sample := row.sample)
            ids = sample.for_teacher.ids
            # The same room for all of a group's samples, so that they go on sharing a prompt.
            limit = min(window - max(len(ids), self.max_new_tokens), self.options.max_teacher_prompt_tokens)
            start = self.templates.start_of(sample) if self.templates else None
            if (key := (id(sample.prompt), id(sample.example), start, row.context, limit)) not in prompts:
                with located(sample.example.origin):
                    prompts[key] = self._prompt(sample, row.context or Context(), limit)
            prompt_ids, was_cut = prompts[key]
            if (length := len(prompt_ids) + len(ids)) > window:
                raise UserError(
                    f"{sample.example.origin or 'An example'}: prompt and completion take {length} of the teacher's "
                    f"tokens, over its limit of {window}. Lower rollout.max_prompt_tokens or rollout.max_new_tokens."
                )
            row.teacher_input = TeacherInput((prompt_ids, ids), was_cut)

    def for_student(self, blank: Sample, prompt_ids: list[int], ids: list[int]) -> Sample:
        """With the completion that the teacher wrote behind `prompt_ids`, in the student's form and tokens."""
        chat, has_stopped = self.student_chat, ids[-1] in self.chat.stop_ids
        if self.templates or self.aligner:
            text = self.chat.decode(ids)
            if self.templates:
                text = self.templates.for_student(blank, self.chat.open_tag(prompt_ids) + text)
            target = Target(text if self.templates else chat.control.as_text(text), chat.end_id)
            ids = chat.encode_target(chat.render(blank.prompt, blank.example), target)
            if not has_stopped and len(ids) == 1:
                ranks.print0_once(
                    "warning: the teacher was cut off before it wrote anything that the student's template takes. "
                    "Such samples are not trained on. Raise rollout.max_new_tokens."
                )
                return replace(blank, completion_ids=ids, weight=0.0)
            ids = ids if has_stopped else ids[:-1]
        elif has_stopped and self.swapped_ids:
            ids = [*ids[:-1], chat.end_id]
        return replace(blank, completion_ids=ids, text=chat.decode(ids))

    def _prompt(self, sample: Sample, context: Context, limit: float) -> tuple[list[int], bool]:
        """The teacher's prompt ids, with as much of the context's text as fits, and whether any was cut."""

        def encode(characters: int) -> list[int]:
            messages = self.chat.messages(sample.prompt, sample.example)
            if characters:
                shown = context.template.replace("{context}", context.text[:characters])
                messages = teacher_messages(messages, shown, self.options.placement)
            text = self.chat.render(messages, sample.example)
            return self.chat.encode(self.templates.for_teacher(text, sample) if self.templates else text)

        whole = len(context.text)
        if len(ids := encode(whole)) <= limit or not whole:
            return ids, False
        kept = max(0, bisect.bisect_right(range(whole), limit, key=lambda count: len(encode(count))) - 1)
        return encode(kept), True


def teacher_messages(messages: Sequence[Message], context: str | None, placement: Placement = "user") -> list[Message]:
    """A copy of `messages` with the context in it. An empty context changes nothing."""
    users = [place for place, message in enumerate(messages) if message["role"] == "user"]
    if not users:
        raise UserError("A teacher's prompt needs a user message to put the context by.")
    result, last = [dict(message) for message in messages], users[-1]
    if not context or not context.strip():
        return result
    if placement == "user" or (placement == "system_first" and result[0]["role"] == "system"):
        host = result[last if placement == "user" else 0]
        host["content"] = f"{host['content']}\n\n{context}"
    else:
        place = {"system_first": 0, "system_before_user": last, "system_after_user": last + 1}[placement]
        result.insert(place, {"role": "system", "content": context})
    return result

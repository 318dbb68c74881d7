"""Build what a teacher reads: a sample's prompt with a context in it, and its completion in the teacher's tokens."""

import bisect
import math
from array import array
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import torch

from oneloop.data.chat.alignment import Aligner, ByteView
from oneloop.data.chat.chat_format import ChatFormat
from oneloop.data.chat.control_tokens import MAX_TEXT_BYTES
from oneloop.data.chat.targets import Target
from oneloop.data.chat.two_templates import TwoTemplates
from oneloop.losses.distill.cross_tokenizer import VocabularyMatch
from oneloop.losses.options import DistillOptions
from oneloop.models.hf.model_spec import ModelSpec, read_model_spec
from oneloop.models.packed.packing import stretches
from oneloop.records import Alignment, Context, Message, Pair, Placement, Row, Sample, TeacherInput
from oneloop.runtime import ranks
from oneloop.runtime.errors import UserError, located
from oneloop.settings.schema import Config, ModelConfig


class TeacherInputBuilder:
    """Made before weights load, so that a teacher that will not do is refused early."""

    def __init__(
        self,
        kind: str,
        options: DistillOptions,
        config: Config,
        student: ModelSpec,
        chat: ChatFormat,
        chat_for: Callable[[ModelSpec], ChatFormat] | None = None,
    ) -> None:
        """`chat_for` makes another model's format, if not from its tokenizer alone."""
        self.kind, self.options, self.student, self.student_chat = kind, options, student, chat
        self.max_new_tokens = config.rollout.max_new_tokens
        self.model, self.chat = student, chat
        self.aligner: Aligner | None = None
        self.templates: TwoTemplates | None = None
        self.swapped_ids: list[int] = []
        if not options.teacher.path:
            return
        teacher = ModelConfig(path=options.teacher.path)
        self.model = read_model_spec(teacher, config.seed, "objective.teacher.path", student.is_for_dry_run)
        if student.lacks_tokenizer or self.model.lacks_tokenizer:  # the dry run says that it could not compare them
            return
        chat_for = chat_for or (lambda model: ChatFormat(model.tokenizer, config.task, model.stop_ids, chat.tools))
        self.chat = chat_for(self.model)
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

    def align(self, samples: Sequence[Sample]) -> None:
        """Give each sample its `alignment`, if the teacher has another vocabulary. Collective."""

        def translate(sample: Sample) -> Alignment:
            assert self.aligner
            ids, ends = self.aligner.translate(sample.stored.completion_ids)
            code = "H" if max(sample.length, len(ids)) < 2**16 else "i"
            return Alignment(array("i", ids), *(array(code, [end[side] for end in ends]) for side in (0, 1)))

        samples = [sample for sample in samples if self.aligner and not sample.alignment]
        left = [turn for sample in samples for turn in sample.turns or [sample] if not turn.alignment]
        pieces = ranks.pieces_for(sum(turn.length for turn in left))
        for turn, alignment in zip(left, ranks.divided(translate, left, pieces), strict=True):
            turn.alignment = alignment
        for sample in (sample for sample in samples if sample.turns):
            sample.alignment = _end_to_end(_aligned_turns(sample))

    def add_inputs(self, rows: Sequence[Row], requested: Collection[str] = ()) -> None:
        """Fill in `teacher_input` for the rows that have a context, or that are taught without one. Collective."""
        rows = [row for row in rows if row.context or row.needs_teacher(requested)]
        self.align([row.sample for row in rows])
        distinct, runs = dict[tuple, tuple[Sample, Context, float]](), list[list[tuple[tuple, Sequence[Sample]]]]()
        for row in rows:
            if not isinstance(row.context, Context | None):
                raise UserError(f"A row's context must be a oneloop.Context, not {row.context!r:.80}.")
            runs.append([])
            for run in self._runs(row.sample):
                first, limit = run[0], self._limit(run, row.sample)
                start = self.templates.start_of(first) if self.templates else None
                prompt = np.asarray(first.stored.prompt_ids, np.int32).tobytes()  # by content, so that ranks agree
                key = id(first.example), prompt, start, row.context, limit
                distinct.setdefault(key, (first, row.context or Context(), limit))
                runs[-1].append((key, run))
        built = dict(zip(distinct, ranks.divided(lambda one: self.prompt(*one), list(distinct.values())), strict=True))
        for row, own in zip(rows, runs, strict=True):
            pairs = [pair for key, run in own for pair in self._behind(built[key][0], run)]
            row.teacher_input = TeacherInput(pairs if row.sample.turns else pairs[0], any(built[k][1] for k, _ in own))

    def _runs(self, sample: Sample) -> list[Sequence[Sample]]:
        """Turns that the teacher reads behind one prompt of its own: all that only append, if it writes as we do."""
        if not sample.turns:
            return [[sample]]
        if self.aligner or self.templates or self.chat.tokenizer.chat_template != self.student.tokenizer.chat_template:
            return [[turn] for turn in _aligned_turns(sample) or sample.turns[:1]]
        turns = iter(sample.turns)
        return [[next(turns) for _ in run] for run in stretches([turn.stored.pair for turn in sample.turns])]

    def _behind(self, prompt_ids: Sequence[int], run: Sequence[Sample]) -> list[Pair]:
        """The turns behind the teacher's prompt for the first of them."""
        first, window = len(run[0].stored.prompt_ids), self.model.max_length or math.inf
        whole: Any = np.concatenate([prompt_ids, run[-1].stored.prompt_ids[first:]]) if run[1:] else prompt_ids
        if (length := len(whole) + len(run[-1].for_teacher.ids)) > window:
            raise UserError(
                f"{run[0].example.origin or 'An example'}: prompt and completion take {length} of the teacher's "
                f"tokens, over its limit of {window}. Lower rollout.max_prompt_tokens or rollout.max_new_tokens."
            )
        later = [whole[: len(prompt_ids) + len(turn.stored.prompt_ids) - first] for turn in run[1:]]
        return [(prompt, turn.for_teacher.ids) for prompt, turn in zip([prompt_ids, *later], run, strict=True)]

    def for_student(self, blank: Sample, prompt_ids: list[int], ids: Sequence[int]) -> Sequence[int] | None:
        """What the teacher wrote behind `prompt_ids`, in the student's form and tokens. None if that is nothing."""
        chat, has_stopped = self.student_chat, ids[-1] in self.chat.stop_ids
        if self.templates or self.aligner:
            text = self.chat.decode(ids)
            if self.templates:
                text = self.templates.for_student(blank, self.chat.open_tag(prompt_ids) + text)
            target = Target(text if self.templates else chat.control.as_text(text), chat.end_id)
            ids = chat.encode_target(chat.render(blank.prompt, blank.example), target)
            ids = ids if has_stopped else ids[:-1]
        elif has_stopped and self.swapped_ids:
            ids = [*ids[:-1], chat.end_id]
        return array("i", ids) or None

    def _limit(self, run: Sequence[Sample], whole: Sample) -> float:
        """The same room for all of a group's samples, so that they go on sharing a prompt. A history comes on top."""
        start, first, last = (len(sample.stored.prompt_ids) for sample in (whole, run[0], run[-1]))
        behind = last - first + max(len(run[-1].for_teacher.ids), self.max_new_tokens)
        room = (self.model.max_length or math.inf) - behind
        return min(room, self.options.max_teacher_prompt_tokens + max(0, first - start))

    def prompt(self, sample: Sample, context: Context, limit: float | None = None) -> tuple[Sequence[int], bool]:
        """The teacher's prompt ids, with as much of the context's text as fits, and whether any was cut."""

        @located(sample.example.origin)
        def encode(characters: int) -> Sequence[int]:
            messages = self.chat.messages(sample.prompt, sample.example)
            if characters:
                shown = context.template.replace("{context}", context.text[:characters])
                messages = teacher_messages(messages, self.chat.as_words(shown), self.options.placement)
            if sample.turn:
                messages = list(self.chat.template.acceptable(messages, self.chat.tools(sample.example)))
            text = self.chat.render(messages, sample.example)
            return array("i", self.chat.encode(self.templates.for_teacher(text, sample) if self.templates else text))

        whole, limit = len(context.text), self._limit([sample], sample) if limit is None else limit
        most = min(whole, MAX_TEXT_BYTES // 5)  # of up to 4 bytes each, which leaves room for the prompt
        if len(ids := encode(most)) <= limit or not whole:
            return ids, most < whole
        kept = max(0, bisect.bisect_right(range(most), limit, key=lambda count: len(encode(count))) - 1)
        return encode(kept), True


def _aligned_turns(episode: Sample) -> list[Sample]:
    """Spans leave no gap, so they end with the first turn that does not line up to its end."""
    turns = []
    for turn in episode.turns:
        turns += [turn] * bool(ends := turn.for_teacher.ends)
        if not ends or ends[-1] < turn.length:
            break
    return turns


def _end_to_end(turns: Sequence[Sample]) -> Alignment:
    ids, ends, teacher_ends, start = array("i"), array("i"), array("i"), 0
    for turn in turns:
        ends.extend(start + end for end in turn.for_teacher.ends)
        teacher_ends.extend(len(ids) + end for end in turn.for_teacher.teacher_ends)
        ids.extend(turn.for_teacher.ids)
        start += turn.length
    return Alignment(ids, ends, teacher_ends)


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

"""Moves a completion between a student and a teacher whose chat templates begin an answer differently.

One template may open a think block in its generation prompt, write an empty think block, or name a channel, where the
other does not.
"""

from typing import Literal, NamedTuple

from oneloop.data.chat.chat_format import EMPTY_EXAMPLE, ChatFormat
from oneloop.data.chat.template import ANSWER_MARKER, PROBE_ANSWER, QUESTION_MARKER
from oneloop.records import Sample, thinking
from oneloop.runtime import ranks
from oneloop.runtime.errors import Note

CompletionStart = Literal["inside_thinking", "opens_thinking", "answer"]
THINK_OPENERS = tuple(opener.lstrip() for opener in thinking.TAGS | thinking.CHANNELS)


class TurnOpening(NamedTuple):
    """How one chat template begins the assistant's turn."""

    prompt_tags: str  # the think tags at the end of the generation prompt
    before_answer: str  # the text between the generation prompt and an answer that has no reasoning
    think_tag: str  # the tag that opens a think block

    @classmethod
    def probe(cls, chat: ChatFormat) -> "TurnOpening":
        """Render a dummy question and answer, and return how the chat template begins the assistant's turn.

        That is the think tags that end the generation prompt, the text from there to the answer, and the tag that opens
        a think block.
        """
        prompt_text, target = chat.target(QUESTION_MARKER, EMPTY_EXAMPLE, PROBE_ANSWER)
        _, prompt_tags = thinking.split_trailing_tags(prompt_text)
        before_answer = target.text.partition(ANSWER_MARKER)[0].rstrip(" ")  # A space belongs to the word after it.
        return cls(prompt_tags, before_answer, chat.template.think_tag)


class TemplateAdapter(NamedTuple):
    """Adapts prompts and completions between a student and a teacher whose templates begin an answer differently."""

    student: ChatFormat
    teacher_opening: TurnOpening

    @classmethod
    def if_needed(cls, student: ChatFormat, teacher: ChatFormat) -> "TemplateAdapter | None":
        """Return an adapter between the two chat templates, or None if they begin the assistant's turn in the same way.

        Prints a note if their think tags differ.
        """
        student_opening = TurnOpening.probe(student)
        teacher_opening = TurnOpening.probe(teacher)
        if student_opening.think_tag != teacher_opening.think_tag:
            ranks.print0_once(
                f"note: the student's thinking starts with {student_opening.think_tag.strip()}, and the teacher's with "
                f"{teacher_opening.think_tag.strip()}. The teacher reads the student's tags as text."
            )
        return None if student_opening == teacher_opening else cls(student, teacher_opening)

    def completion_start(self, sample: Sample) -> CompletionStart:
        """Return whether the completion starts inside a think block, opens one itself, or starts with the answer."""
        if sample.open_tag:
            return "inside_thinking"
        return "opens_thinking" if sample.text.lstrip().startswith(THINK_OPENERS) else "answer"

    def for_teacher(self, prompt_text: str, sample: Sample) -> str:
        """Return the teacher's rendered prompt, with its final think tags changed to suit the student's completion.

        The prompt ends in an open think block if the completion starts inside one, and in no think tag if the
        completion opens its own. Otherwise the prompt gains what the teacher's template writes before an answer.
        """
        without_tags, _ = thinking.split_trailing_tags(prompt_text)
        match self.completion_start(sample):
            case "inside_thinking":
                if thinking.open_tag(prompt_text):
                    return prompt_text
                return f"{without_tags}{self.teacher_opening.think_tag}\n"
            case "opens_thinking":
                return without_tags
            case _:
                return prompt_text + self.teacher_opening.before_answer

    def for_student(self, pending_sample: Sample, teacher_text: str) -> str:
        """Return the teacher's completion as the student's chat template would write it, without the end-of-turn token.

        `pending_sample` has the student's prompt. If it is `truncated`, the text ends where the teacher's was cut off.
        Prints a note if the student's template cannot render the reply as it is.
        """
        reasoning, answer = thinking.split_leading_block(teacher_text) or ("", teacher_text)
        if pending_sample.truncated:
            # The teacher was cut off, and the template would close its turn. A marker shows where to cut again.
            if answer:
                answer += ANSWER_MARKER
            else:
                reasoning += ANSWER_MARKER
                answer = "."
        reply = {"role": "assistant", "content": answer}
        if reasoning:
            reply["reasoning_content"] = reasoning
        _, target = self.student.target(pending_sample.prompt, pending_sample.example, reply)
        if target.deviation:
            ranks.print0_once(Note(target.deviation, pending_sample.example.origin))
        return target.text.rpartition(ANSWER_MARKER)[0] if pending_sample.truncated else target.text

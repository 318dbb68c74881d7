"""A completion between a student and a teacher whose templates begin an answer differently.

One may open a think block in its generation prompt, write an empty one, or name a channel, where the other does not.
"""

from typing import Literal, NamedTuple

from oneloop.data.chat.chat_format import BARE, ChatFormat
from oneloop.data.chat.template import ANSWER, QUESTION, REPLY
from oneloop.records import Sample, thinking
from oneloop.runtime import ranks
from oneloop.runtime.errors import Note

Start = Literal["inside_thinking", "opens_thinking", "answer"]
OPENERS = tuple(opener.lstrip() for opener in thinking.TAGS | thinking.CHANNELS)


class Opening(NamedTuple):
    tags: str  # that the generation prompt ends in
    lead: str  # what stands between it and an answer without reasoning
    tag: str  # what opens thinking

    @classmethod
    def of(cls, chat: ChatFormat) -> "Opening":
        prompt, target = chat.target(QUESTION, BARE, REPLY)
        lead = target.text.partition(ANSWER)[0].rstrip(" ")  # a space belongs to the word behind it
        return cls(thinking.cut_tags(prompt)[1], lead, chat.template.tag)


class TwoTemplates(NamedTuple):
    student: ChatFormat
    teacher: Opening

    @classmethod
    def where_they_differ(cls, student: ChatFormat, teacher: ChatFormat) -> "TwoTemplates | None":
        ours, theirs = Opening.of(student), Opening.of(teacher)
        if ours.tag != theirs.tag:
            ranks.print0_once(
                f"note: the student's thinking starts with {ours.tag.strip()}, and the teacher's with "
                f"{theirs.tag.strip()}. The teacher reads the student's tags as text."
            )
        return None if ours == theirs else cls(student, theirs)

    def start_of(self, sample: Sample) -> Start:
        if sample.open_tag:
            return "inside_thinking"
        return "opens_thinking" if sample.text.lstrip().startswith(OPENERS) else "answer"

    def for_teacher(self, prompt: str, sample: Sample) -> str:
        """The teacher's prompt, taken to the place in its own turn at which the student's completion begins."""
        header = thinking.cut_tags(prompt)[0]
        match self.start_of(sample):
            case "inside_thinking":
                return prompt if thinking.open_tag(prompt) else f"{header}{self.teacher.tag}\n"
            case "opens_thinking":
                return header
            case _:
                return prompt + self.teacher.lead

    def for_student(self, blank: Sample, text: str) -> str:
        """What the teacher wrote, as the student's template writes it, without the token that ends the turn."""
        reasoning, answer = thinking.leading_block(text) or ("", text)
        # The marker shows where the text ends, if the teacher was cut off and the template would close it.
        if blank.truncated:
            reasoning, answer = (reasoning, answer + ANSWER) if answer else (reasoning + ANSWER, ".")
        reply = {"role": "assistant", "content": answer} | ({"reasoning_content": reasoning} if reasoning else {})
        target = self.student.target(blank.prompt, blank.example, reply)[1]
        if target.deviation:
            ranks.print0_once(Note(target.deviation, blank.example.origin))
        return target.text.rpartition(ANSWER)[0] if blank.truncated else target.text

"""Line up two tokenizers' views of a completion by the bytes that their tokens cover."""

import codecs
import itertools
import json
import os
import re
from collections.abc import Sequence

from transformers.convert_slow_tokenizer import bytes_to_unicode

from oneloop.data.chat.chat_format import ChatFormat
from oneloop.records.thinking import any_of
from oneloop.runtime.errors import UserError

Ends = list[tuple[int, int]]
PROBE = "Two  spaces, 12345;\n\tnaïve 数字 🙂 ok"
_BYTE_OF = {character: byte for byte, character in bytes_to_unicode().items()}  # byte-level BPE's alphabet


def align(student_ends: Sequence[int], teacher_ends: Sequence[int]) -> Ends:
    """Given each token's end offset, how many tokens each side has used wherever both end together."""
    teacher_used = {end: used for used, end in enumerate(teacher_ends, 1)}
    student_used = {end: used for used, end in enumerate(student_ends, 1)}
    return [(used, teacher_used[end]) for end, used in student_used.items() if end in teacher_used]


class ByteView:
    """A tokenizer whose every token stands for known bytes. Special tokens stand for their spelling."""

    def __init__(self, chat: ChatFormat, name: str) -> None:
        self.chat, tokenizer = chat, chat.tokenizer
        refusal = UserError(
            f"The tokenizer of {name} cannot be aligned by bytes: that takes byte-level or byte-fallback BPE. "
            "Choose a teacher with the student's tokenizer, or train with `sft` on the teacher's text."
        )
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise refusal
        description = json.loads(tokenizer.backend_tokenizer.to_str())
        is_byte_level = "ByteLevel" in json.dumps(description["decoder"])
        if not is_byte_level and not description["model"].get("byte_fallback"):
            raise refusal
        added = tokenizer.added_tokens_decoder
        self.special = (chat.control.special - chat.control.of_thinking) | chat.stop_ids
        # Think tags are part of a completion's text, whether or not they are marked as special.
        self.tags = {chat.control.spellings[number]: number for number in chat.control.special - self.special}
        self.runs = re.compile(f"([\udc80-\udcff]|{any_of(self.tags)})")
        self.bytes: dict[int, bytes] = {}
        for piece, number in sorted(tokenizer.get_vocab().items(), key=lambda item: item[1]):
            if not is_byte_level:
                fallback = re.fullmatch(r"<0x([0-9A-F]{2})>", piece)
                self.bytes[number] = bytes.fromhex(fallback[1]) if fallback else piece.replace("▁", " ").encode()
            elif number in added or not set(piece) <= _BYTE_OF.keys():
                self.bytes[number] = piece.encode()
            else:
                self.bytes[number] = bytes(_BYTE_OF[character] for character in piece)
        # Of two ids for the same bytes the later wins, which is the piece rather than its byte fallback.
        self.id_of = {piece: number for number, piece in self.bytes.items() if number not in self.special}
        if b"".join(self.encode(PROBE.encode())[1]) != PROBE.encode():
            raise refusal

    def encode(self, content: bytes) -> tuple[list[int], list[bytes]]:
        """Ids and their bytes. A model can sample bytes that are no UTF-8; each of those takes its own token."""
        ids, pieces = list[int](), list[bytes]()
        for run in filter(None, self.runs.split(codecs.decode(content, errors="surrogateescape"))):
            wanted = run.encode(errors="surrogateescape")
            if "\udc80" <= run[0] <= "\udcff":
                run_ids = [self.id_of[wanted]] if wanted in self.id_of else []
            elif run in self.tags:
                run_ids = [self.tags[run]]
            else:
                run_ids = self.chat.tokenizer.encode(run, add_special_tokens=False, split_special_tokens=True)
            run_pieces = [self.bytes[number] for number in run_ids]
            if b"".join(run_pieces) == b" " + wanted:  # SentencePiece's leading space covers nothing
                run_pieces[0] = run_pieces[0][1:]
            ids, pieces = ids + run_ids, pieces + run_pieces
        return ids, pieces


class Aligner:
    def __init__(self, student: ByteView, teacher: ByteView) -> None:
        self.student, self.teacher = student, teacher

    def matched_ids(self) -> dict[int, int]:
        """Student id to teacher id, for tokens of the same bytes, and for the two tokens that end a turn."""
        theirs = self.teacher.id_of
        pairs = {number: theirs[piece] for piece, number in self.student.id_of.items() if piece in theirs}
        return pairs | {self.student.chat.end_id: self.teacher.chat.end_id}

    def translate(self, ids: Sequence[int]) -> tuple[list[int], Ends]:
        """The teacher's ids for the student's, and the spans' ends. Offsets come from the ids that were sampled.

        Where the teacher's tokenizer alters or lacks a byte, the spans stop short of it.
        """
        has_stopped = ids[-1] in self.student.chat.stop_ids
        ours = [self.student.bytes.get(number, b"") for number in (ids[:-1] if has_stopped else ids)]
        teacher_ids, theirs = self.teacher.encode(b"".join(ours))
        contents = [b"".join(ours), b"".join(theirs)]
        agreed = len(os.path.commonprefix(contents))  # noqa: RUF071
        offsets = ([end for end in itertools.accumulate(map(len, side)) if end <= agreed] for side in (ours, theirs))
        ends = align(*offsets)
        if has_stopped and contents[0] == contents[1]:
            teacher_ids.append(self.teacher.chat.end_id)
            ends.append((len(ids), len(teacher_ids)))
        return teacher_ids[: ends[-1][1] if ends else 0], ends

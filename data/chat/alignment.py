"""Aligns a completion's tokens under two tokenizers by the bytes that they cover, for cross-tokenizer distillation.

The completion is cut into spans. A span ends wherever a student token and a teacher token end at the same byte.
"""

import codecs
import itertools
import json
import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from transformers.convert_slow_tokenizer import bytes_to_unicode

from oneloop.data.chat.chat_format import ChatFormat
from oneloop.records.thinking import any_of
from oneloop.runtime.errors import UserError

ROUND_TRIP_PROBE = "Two  spaces, 12345;\n\tnaïve 数字 🙂 ok"
_BYTE_OF = {character: byte for byte, character in bytes_to_unicode().items()}  # byte-level BPE's alphabet


class SpanEnd(NamedTuple):
    """How many of the student's and of the teacher's tokens are used up at the end of one span."""

    student_tokens: int
    teacher_tokens: int


def align(student_offsets: Sequence[int], teacher_offsets: Sequence[int]) -> list[SpanEnd]:
    """Return `(student token count, teacher token count)` at each byte where both tokenizations end a token.

    The arguments are the byte offsets at which each student token and each teacher token ends in one shared text.
    """
    teacher_counts = {offset: count for count, offset in enumerate(teacher_offsets, 1)}
    student_counts = {offset: count for count, offset in enumerate(student_offsets, 1)}
    return [
        SpanEnd(count, teacher_counts[offset]) for offset, count in student_counts.items() if offset in teacher_counts
    ]


class ByteView:
    """A tokenizer with the bytes that each of its tokens stands for. A special token stands for its spelling."""

    def __init__(self, chat: ChatFormat, model_name: str) -> None:
        """Build the maps between a tokenizer's ids and the bytes that they stand for.

        Raises `UserError` unless the tokenizer is a byte-level or byte-fallback BPE that keeps a test text's bytes
        intact.
        """
        self.chat = chat
        tokenizer = chat.tokenizer
        refusal = UserError(
            f"The tokenizer of {model_name} cannot be aligned by bytes: that takes byte-level or byte-fallback BPE. "
            "Choose a teacher with the student's tokenizer, or train with `sft` on the teacher's text."
        )
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise refusal
        description = json.loads(tokenizer.backend_tokenizer.to_str())
        is_byte_level = "ByteLevel" in json.dumps(description["decoder"])
        if not is_byte_level and not description["model"].get("byte_fallback"):
            raise refusal

        # Think tags are part of a completion's text, whether or not they are marked as special.
        control = chat.control
        non_text_ids = (control.special_ids - control.think_tag_ids) | chat.stop_ids
        self._think_tag_ids = {control.spellings[token_id]: token_id for token_id in control.special_ids - non_text_ids}
        # This pattern splits a text at think tags, and at the surrogates that stand for invalid bytes.
        self._splitter = re.compile(f"([\udc80-\udcff]|{any_of(self._think_tag_ids)})")

        added_tokens = tokenizer.added_tokens_decoder
        self.bytes_by_id: dict[int, bytes] = {}
        for token, token_id in sorted(tokenizer.get_vocab().items(), key=lambda item: item[1]):
            self.bytes_by_id[token_id] = _token_bytes(token, is_byte_level, is_added=token_id in added_tokens)
        # Of two ids for the same bytes the later wins, which is the ordinary token rather than its byte fallback.
        self.id_by_bytes = {
            token_bytes: token_id for token_id, token_bytes in self.bytes_by_id.items() if token_id not in non_text_ids
        }

        _, probe_pieces = self.encode(ROUND_TRIP_PROBE.encode())
        if b"".join(probe_pieces) != ROUND_TRIP_PROBE.encode():
            raise refusal

    def encode(self, content: bytes) -> tuple[list[int], list[bytes]]:
        """Tokenize bytes, and return the ids and each token's bytes.

        Each byte that is not valid UTF-8 gets a token of its own, or is dropped if the vocabulary has none. A special
        token's spelling is tokenized as ordinary text, except for think tags.
        """
        ids: list[int] = []
        pieces: list[bytes] = []
        for chunk in self._splitter.split(codecs.decode(content, errors="surrogateescape")):
            if not chunk:
                continue
            chunk_bytes = chunk.encode(errors="surrogateescape")
            is_invalid_byte = "\udc80" <= chunk[0] <= "\udcff"
            if is_invalid_byte:
                chunk_ids = [self.id_by_bytes[chunk_bytes]] if chunk_bytes in self.id_by_bytes else []
            elif chunk in self._think_tag_ids:
                chunk_ids = [self._think_tag_ids[chunk]]
            else:
                chunk_ids = self.chat.tokenizer.encode(chunk, add_special_tokens=False, split_special_tokens=True)
            chunk_pieces = [self.bytes_by_id[token_id] for token_id in chunk_ids]
            if b"".join(chunk_pieces) == b" " + chunk_bytes:  # SentencePiece's leading space covers none of the text.
                chunk_pieces[0] = chunk_pieces[0][1:]
            ids += chunk_ids
            pieces += chunk_pieces
        return ids, pieces


def _token_bytes(token: str, is_byte_level: bool, is_added: bool) -> bytes:
    """Return the bytes that an entry of a byte-level or a byte-fallback vocabulary stands for."""
    if not is_byte_level:
        fallback = re.fullmatch(r"<0x([0-9A-F]{2})>", token)
        return bytes.fromhex(fallback[1]) if fallback else token.replace("▁", " ").encode()
    if is_added or not set(token) <= _BYTE_OF.keys():
        return token.encode()
    return bytes(_BYTE_OF[character] for character in token)


class Aligner:
    """Translates a student's completions into the tokens of a teacher that has another tokenizer."""

    def __init__(self, student: ByteView, teacher: ByteView) -> None:
        """Store the two tokenizers' tables of the bytes that each token stands for."""
        self.student = student
        self.teacher = teacher

    def matched_ids(self) -> dict[int, int]:
        """Map student ids to teacher ids, for tokens with the same bytes and for the end-of-turn token."""
        teacher_ids = self.teacher.id_by_bytes
        matches = {
            student_id: teacher_ids[token_bytes]
            for token_bytes, student_id in self.student.id_by_bytes.items()
            if token_bytes in teacher_ids
        }
        return matches | {self.student.chat.end_id: self.teacher.chat.end_id}

    def translate(self, ids: Sequence[int]) -> tuple[list[int], list[SpanEnd]]:
        """Retokenize a student's completion for the teacher, and return the teacher's ids and an alignment.

        The alignment has `(student token count, teacher token count)` at each byte where both end a token. A final stop
        token becomes the teacher's end-of-turn token. If the teacher's tokenizer alters or lacks a byte, the ids and
        the alignment stop before that byte.
        """
        has_stopped = ids[-1] in self.student.chat.stop_ids
        text_ids = ids[:-1] if has_stopped else ids
        student_pieces = [self.student.bytes_by_id.get(token_id, b"") for token_id in text_ids]
        student_bytes = b"".join(student_pieces)
        teacher_ids, teacher_pieces = self.teacher.encode(student_bytes)
        teacher_bytes = b"".join(teacher_pieces)

        common_length = len(os.path.commonprefix([student_bytes, teacher_bytes]))  # noqa: RUF071
        span_ends = align(_end_offsets(student_pieces, common_length), _end_offsets(teacher_pieces, common_length))
        if has_stopped and student_bytes == teacher_bytes:
            teacher_ids.append(self.teacher.chat.end_id)
            span_ends.append(SpanEnd(len(ids), len(teacher_ids)))
        aligned_count = span_ends[-1].teacher_tokens if span_ends else 0
        return teacher_ids[:aligned_count], span_ends


def _end_offsets(pieces: Sequence[bytes], limit: int) -> list[int]:
    """Given each token's bytes, return the byte offset at which each token ends, leaving out offsets above `limit`."""
    return [offset for offset in itertools.accumulate(map(len, pieces)) if offset <= limit]

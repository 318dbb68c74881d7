import itertools
import random

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from oneloop.data.chat.alignment import Aligner, ByteView, align
from oneloop.data.chat.chat_format import ChatFormat
from oneloop.runtime.errors import UserError
from oneloop.settings.schema import TaskConfig

PIECES = [
    "🙂",
    "👩‍👩‍👧",
    "数字",
    "日本語のテキスト",
    "12345",
    "3.14",
    "  ",
    "     ",
    "\n\n",
    " the",
    "naïve",
    "Hello",
    "'s",
    "<|im_start|>",
]


def view(tokenizer):
    return ByteView(ChatFormat(tokenizer, TaskConfig(name="prompts")), "the-model")


@pytest.fixture(scope="module")
def views():
    vocabulary = ["</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "t", "h", "e", "▁t", "he", "▁the"]
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he")]
    backend = Tokenizer(models.BPE({piece: i for i, piece in enumerate(vocabulary)}, merges, byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    return {
        "smollm": view(AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")),
        "gpt2": view(AutoTokenizer.from_pretrained("openai-community/gpt2")),
        "fallback": view(PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")),
    }


def test_worked_example():
    assert align([2, 5, 6, 9], [1, 2, 6, 9]) == [(1, 2), (3, 3), (4, 4)]


@pytest.mark.parametrize("names", [("smollm", "gpt2"), ("gpt2", "smollm"), ("gpt2", "fallback")])
def test_spans_cover_the_same_bytes(views, names):
    """Judged by the tokenizers' own decoders. Students' ids are pieced together, so they are not canonical."""
    student, teacher = (views[name].chat for name in names)
    aligner, rng, spans, shortest = Aligner(*(views[name] for name in names)), random.Random(0), 0, 0
    for _ in range(150):
        parts = rng.choices(PIECES, k=rng.randint(1, 10))
        ids = [i for part in parts for i in student.tokenizer.encode(part, add_special_tokens=False)] + [student.end_id]
        teacher_ids, ends = aligner.translate(ids)
        assert ends[-2:] == [(len(ids) - 1, len(teacher_ids) - 1), (len(ids), len(teacher_ids))]
        assert teacher_ids.index(teacher.end_id) == len(teacher_ids) - 1
        assert all(a < c and b < d for (a, b), (c, d) in itertools.pairwise([(0, 0), *ends]))
        for ours, theirs in ends[:-1]:
            left, right = student.tokenizer.decode(ids[:ours]), teacher.tokenizer.decode(teacher_ids[:theirs])
            if names[1] != "fallback":
                assert left == right
                raw = (
                    chat.tokenizer.convert_ids_to_tokens(i)
                    for chat, i in ((student, ids[:ours]), (teacher, teacher_ids[:theirs]))
                )
                assert "".join(next(raw)) == "".join(next(raw))  # a character per byte, inside split characters too
            elif "\ufffd" not in left:
                assert right in (left, f" {left}")
        spans, shortest = spans + len(ends), shortest + min(len(ids), len(teacher_ids))
    assert spans > 0.7 * shortest  # alignment has not collapsed into long spans


def test_sampled_bytes_that_are_no_text(views):
    student, teacher = views["gpt2"].chat.tokenizer, views["smollm"].chat.tokenizer
    ids = student.encode("a") + student.encode("🙂")[:1] + student.encode(" b")
    teacher_ids, ends = Aligner(views["gpt2"], views["smollm"]).translate(ids)
    assert [ours for ours, _ in ends] == [1, 2, 3]
    assert "".join(teacher.convert_ids_to_tokens(teacher_ids)) == "".join(student.convert_ids_to_tokens(ids))


def test_spans_stop_short_of_a_byte_that_the_teacher_lacks(views):
    ids = [*views["gpt2"].chat.tokenizer.encode("ok\x04 then"), views["gpt2"].chat.end_id]
    assert Aligner(views["gpt2"], views["smollm"]).translate(ids)[1] == [(1, 1)]


def test_matched_ids_spell_the_same_and_end_tokens_are_paired(views):
    student, teacher = views["smollm"].chat, views["gpt2"].chat
    pairs = Aligner(views["smollm"], views["gpt2"]).matched_ids()
    assert pairs.pop(student.end_id) == teacher.end_id
    assert len(pairs) > 30_000
    assert student.tokenizer.convert_ids_to_tokens(list(pairs)) == teacher.tokenizer.convert_ids_to_tokens(
        list(pairs.values())
    )


def test_a_word_level_tokenizer_is_refused_by_name():
    backend = Tokenizer(models.WordLevel({"[UNK]": 0, "</s>": 1}, unk_token="[UNK]"))
    with pytest.raises(UserError, match="the-model cannot be aligned"):
        view(PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>"))

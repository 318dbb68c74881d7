"""What teachers are shown."""

import pytest
from transformers import AutoTokenizer

from oneloop import Example, Group, Sample, Score
from oneloop.data.teacher_inputs import teacher_messages
from oneloop.losses.distill.contexts import contexts_for_group
from oneloop.losses.options import ContextOptions
from oneloop.models.hf.scratch import byte_tokenizer
from tests.support import plain
from tests.support.models import write_model
from tests.support.runs import ROWS, reward, write_jsonl


def shown(answers, **options):
    example = Example("Q")
    samples = [Sample(example, "Q", [0], [0], text, score=Score(value, feedback=note)) for text, value, note in answers]
    return [
        c and c.text for c in contexts_for_group("demonstration", ContextOptions(**options), Group(0, example, samples))
    ]


def test_a_successful_sibling_else_feedback():
    group = [("no", 0.4, "Too short."), ("<think>hm</think> yes", 0.5, None), ("nope", 0, " ")]
    assert shown(group) == ["yes", None, "yes"]
    assert shown(group, own_demonstration=True) == ["yes"] * 3
    assert shown(group, strip_thinking=False)[0] == "<think>hm</think> yes"
    assert shown(group, success_threshold=0.6) == ["Too short.", None, None]
    assert shown(group, success_threshold=0.6, feedback="never") == [None] * 3
    both = shown(group, feedback="always")[0]
    assert both.startswith("yes") and both.endswith("Too short.")
    assert shown([("a", 1, None), ("b", 1, None), ("c", 0, None)]) == ["b", "a", "a"]
    assert shown([("<think>never closed", 1, None), ("hm</think>b", 1, None), ("c", 0, None)]) == ["b", None, "b"]


@pytest.mark.parametrize(("calls", "expected"), [([], None), (None, None), ([{"name": "a"}], '[{"name": "a"}]')])
def test_a_reference_without_text_is_its_tool_calls_if_it_has_any(calls, expected):
    example = Example("Q", reply={"tool_calls": calls})
    (context,) = contexts_for_group("reference", ContextOptions(), Group(0, example, [Sample(example, "Q", [0], [0])]))
    assert (context and context.text) == expected


@pytest.mark.parametrize(
    ("placement", "expected"),
    [
        ("user", ["u1", "a", "u2\n\nC"]),
        ("system_first", ["C", "u1", "a", "u2"]),
        ("system_before_user", ["u1", "a", "C", "u2"]),
        ("system_after_user", ["u1", "a", "u2", "C"]),
    ],
)
def test_placements(placement, expected):
    messages = [{"role": role, "content": text} for role, text in [("user", "u1"), ("assistant", "a"), ("user", "u2")]]
    assert [message["content"] for message in teacher_messages(messages, "C", placement)] == expected
    assert teacher_messages(messages, " ", placement) == messages and messages[-1]["content"] == "u2"


def test_a_long_teacher_prompt_loses_context_and_never_the_question(trial):
    objective = {
        "name": "self_distill",
        "context": "column",
        "context_template": "[{context}]",
        "max_teacher_prompt_tokens": 30,
    }
    run = trial({"objective": objective})
    write_jsonl(run.data, [row | {"context": "{0}123456789abcdef"} for row in ROWS])
    tokenizer = AutoTokenizer.from_pretrained(run.run().model)
    assert {tokenizer.decode(sample["teacher_prompt_ids"]) for sample in run.samples()} == {
        "<|user|>Name a colour.\n\n[{0}1234567]<|assistant|>",
        "<|user|>2+2?\n\n[{0}123456789abcdef]<|assistant|>",
        "<|user|>Where does the long river end?<|assistant|>",
        "<|user|>Hi\n\n[{0}123456789abcdef]<|assistant|>",
    }
    assert run.metrics()[0]["distill/cut_contexts"] == 8


def test_the_metrics_of_demonstrations(trial):
    run = trial(reward("by_prompt"), {"objective": {"name": "self_distill"}}).run()
    successes = sum(sample["reward"] >= 0.5 for sample in run.samples())
    assert successes and "teacher ema (context demonstration)" in run.output
    expected = {
        "success_group_fraction": 0.25,
        "success_sample_fraction": (3 + (successes > 1)) / 16,
        "empty_target_batch": 0,
    }
    expected |= {"feedback_available_fraction": 0.25, "feedback_used_fraction": 0.25, "reprompt_sample_fraction": 1}
    assert {name: run.metrics()[0][f"self_distillation/{name}"] for name in expected} == expected


@pytest.mark.parametrize(
    ("mode", "context", "leaks"), [("rlsd", None, False), ("rlsd", "reference", True), ("replace_sft", None, True)]
)
def test_rlsd_shows_the_reference_only_when_asked(trial, mode, context, leaks):
    objective = {"name": "routed", "mode": mode, "context": context, "recoverable": "always"}
    run = trial(reward("constant"), {"objective": objective}).run()
    tokenizer = AutoTokenizer.from_pretrained(run.model)
    assert any("At sea" in tokenizer.decode(sample["teacher_prompt_ids"]) for sample in run.samples()) == leaks


def test_reference_rows_are_computed_once_and_missing_ones_counted(trial):
    run = trial(reward("constant"), {"objective": {"name": "routed"}})
    write_jsonl(run.data, [ROWS[0], *({"prompt": row["prompt"]} for row in ROWS[1:])])
    (metrics,) = run.run().metrics()
    assert (metrics["route/sft"], metrics["route/sft_without_reference"]) == (1, 0.75)
    assert metrics["tokens/forwarded"] == len("Name a colour.") + 2 + len("red")


def test_end_tokens_are_paired_where_one_vocabulary_has_two(trial, tiny, tmp_path):
    tokenizer = byte_tokenizer([])
    tokenizer.chat_template = tokenizer.chat_template.replace("<|end|>", "<|tool|>")
    folder = write_model(tmp_path / "teacher", "qwen3", tokenizer=tokenizer)
    run = trial({"objective": {"name": "distill", "teacher": {"path": folder}, "on_policy_fraction": 0}}).run()
    student, teacher, order = plain.load(tiny()), plain.load(folder), list(range(len(tokenizer)))
    end, tool = tokenizer.convert_tokens_to_ids(["<|end|>", "<|tool|>"])
    order[end], order[tool] = tool, end
    loss = plain.distill_loss(student, lambda sample: plain.teacher_logits(teacher, sample)[:, order], run.samples())
    assert plain.distance(run.gradient(), plain.gradient(student, loss)) < 1e-4

"""Calls and results in every template of the trl wheel, and what models write in place of a call."""

import contextlib
import json
import random

import pytest

from oneloop.data.chat.between_turns import ids_between_turns
from oneloop.data.chat.call_forms import CALL_FORMATS
from oneloop.data.chat.tool_calls import ToolCall, ToolCallParser, result_message
from tests.support.calls import ARGUMENTS, TOOLS, calling, chat_of, outcome, read, written
from tests.support.templates import ASK, NAMES, tokenizer_for

ONE_OF_EACH = [
    *("qwen3", "qwen3_5_think", "glm4_7", "llama3_1", "mistral_large_4", "gptoss", "gemma4", "lfm2_2_5_v4"),
    *("olmo3_instruct", "deepseekv4_1_flash", "muse_spark", "inkling"),
]


@pytest.mark.families
@pytest.mark.parametrize("name", [name for name in NAMES if not name.endswith("_training")])
def test_a_template_with_tools_is_read_or_refused_for_what_it_leaves_out(name):
    """benchmarks/templates.py adds TRL's variants for training."""
    chat = chat_of(name)
    if (result := outcome(chat)) not in CALL_FORMATS:
        whole = ""
        with contextlib.suppress(Exception):
            whole = chat.tokenizer.apply_chat_template([ASK, calling({"text": "VALUE"})], tools=TOOLS, tokenize=False)
        assert "leaves out" in result and ("Sends." if "the tools" in result else "VALUE") not in whole, result


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "glm4moe", "llama3_1", "gptoss"])
def test_a_tokenizers_own_response_template_goes_first(name):
    from trl.chat_template_utils import add_response_schema

    reader = ToolCallParser(chat_of(name, add_response_schema(tokenizer_for(name))))
    arguments = ARGUMENTS | {"text": "two words"}
    assert reader.name == "the tokenizer's response template"
    assert read(reader, calling(arguments))[1] == [ToolCall("send", arguments)]
    assert read(reader, {"role": "assistant", "content": "Tin."}) == ({"role": "assistant", "content": "Tin."}, [])


def test_what_a_response_template_misses_is_still_read_and_it_alone_will_do():
    from trl.chat_template_utils import add_response_schema

    reader = ToolCallParser(chat_of("gptoss", add_response_schema(tokenizer_for("gptoss"))))
    text = "<|channel|>commentary to=functions.send <|constrain|>json<|message|>{}"
    assert reader.read(text, TOOLS)[1] == [ToolCall("send", {})]
    tokenizer = add_response_schema(tokenizer_for("qwen3"))
    tokenizer.chat_template = tokenizer.chat_template.replace("tool_call>", "use>")
    tokenizer.response_template = json.loads(json.dumps(tokenizer.response_template).replace("tool_call>", "use>"))
    assert outcome(chat_of("qwen3", tokenizer)) == "the tokenizer's response template"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen3", '<tool_call>{"name": "send", "arguments": {"items": ' + "[" * 600 + "]" * 600 + "}}"),
        ("olmo3_instruct", f"<function_calls>send(count={'9' * 400}+1j)</function_calls>"),
    ],
    ids=["deep", "overflow"],
)
def test_a_value_that_nothing_can_hold_is_an_unreadable_call(name, text):
    message, (call,) = ToolCallParser(chat_of(name)).read(text, TOOLS)
    assert call.parse_error and message == {"role": "assistant", "content": text}


def test_calls_that_another_models_template_refuses_reach_it_as_text():
    template, two = chat_of("llama3_1").template, calling({"text": "ONE"}, {"text": "TWO"})
    for messages in ([ASK, two], [ASK, two, result_message("send", "A"), result_message("send", "B")]):
        text = template.render(template.with_renderable_calls(messages, TOOLS), TOOLS)
        assert not template.try_render(messages, TOOLS) and "ONE" in text and "TWO" in text
    assert "A\nB" in text and template.with_renderable_calls(one := [ASK, calling({})], TOOLS) is one


def test_an_unknown_form_and_a_missing_stop_token_are_refused():
    tokenizer = tokenizer_for("qwen2_5")
    tokenizer.chat_template = tokenizer.chat_template.replace("tool_call>", "use>")
    assert "unknown form" in outcome(chat_of("qwen2_5", tokenizer))
    assert "generation_config.json" in outcome(chat_of("without its stops", tokenizer_for("glm4_7")))


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_a_damaged_call_never_raises_and_a_result_holds_no_token(name):
    chat, rng = chat_of(name), random.Random(0)
    reader, (tag, ids) = ToolCallParser(chat), written(chat, calling(ARGUMENTS))
    text, flaws = chat.decode(ids), 0
    for _ in range(150):
        cut = rng.randrange(len(text))
        more = rng.choice(["", "[" * 2000, "\\ud800", text, "'", "9" * 5000, "{(1,): 2}"])
        message, calls = reader.read(tag + text[:cut] + more + text[cut + rng.randrange(9) :], TOOLS)
        flaws += any(call.parse_error for call in calls)
        assert len(message.get("tool_calls", ())) == sum(not call.parse_error for call in calls)
        results = [result_message(call.name, call.parse_error or str(call.arguments)) for call in calls]
        assert not calls or ids_between_turns(chat, ids[-1], [call.name for call in calls], results, TOOLS)
    assert flaws > 10

    def tokens(content):
        between = ids_between_turns(chat, ids[-1], ["send"], [result_message("send", content)], TOOLS)
        return [number for number in between if number in chat.control.spellings], chat.decode_verbatim(between)

    every_token = " ".join(spelling for spelling in chat.control.spellings.values() if '"' not in spelling)
    assert tokens(every_token)[0] == tokens("plain")[0] and every_token in tokens(every_token)[1]


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("qwen3", '<think>\n<tool_call>{"name": "send"}</tool_call>\n</think>\n\nNo.', []),
        ("qwen3", '<think>\nNever closed <tool_call>{"name": "send"}</tool_call>', []),
        ("qwen3", '<tool_call>{"name": "send", "arguments": "{\\"count\\": 1}"}', [{"count": 1}]),
        (
            "qwen3",
            '<tool_call>{"name": "send", "arguments": {"text": "</tool_call>\n</think>"}}',
            [{"text": "</tool_call>\n</think>"}],
        ),
        (
            "qwen3_coder",
            "<tool_call><function=send><parameter=text>\n</parameter> x\n</parameter></function>",
            [{"text": "</parameter> x"}],
        ),
        ("qwen3_coder", "<tool_call><function=send><parameter=count>many</parameter></function>", [{"count": "many"}]),
        ("qwen3", 'Hm.<think><tool_call>{"name": "send"}</tool_call></think>No.', []),
        ("qwen3", 'No <think> here. <tool_call>{"name": "send", "arguments": null}</tool_call>', [{}]),
        ("qwen3", '<tool_call>{"name": "send"}\n{"name": "send", "arguments": {"on": true}}', [{}, {"on": True}]),
        ("qwen3_coder", "<tool_call><function=send><parameter=text>a</parameter></tool_call>" * 2, [{"text": "a"}] * 2),
        ("llama3_1", '{"name": "Alice", "age": 3}', []),
        ("llama3_1", '<|python_tag|>{"type": "function", "name": "send", "parameters": {}}', [{}]),
        ("gptoss", '<|channel|>commentary to=functions.send <|constrain|>json<|message|>{"on": true}', [{"on": True}]),
    ],
)
def test_calls_as_models_write_them(name, text, expected):
    assert ToolCallParser(chat_of(name)).read(text, TOOLS)[1] == [ToolCall("send", arguments) for arguments in expected]


@pytest.mark.parametrize("parameters", [None, {}, {"properties": None}])
def test_a_schema_without_properties_leaves_values_as_they_are_spelled(parameters):
    tools = [{"type": "function", "function": {"name": "send", "parameters": parameters}}]
    text = "<tool_call><function=send><parameter=count>3</parameter></function>"
    assert ToolCallParser(chat_of("qwen3_coder")).read(text, tools)[1] == [ToolCall("send", {"count": 3})]

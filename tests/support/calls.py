"""Whether a published template's calls are read, and its results appended, as the template itself has them."""

import json

from oneloop import Example, UserError
from oneloop.data.chat.between_turns import ids_between_turns
from oneloop.data.chat.tool_calls import ToolCall, ToolCallParser, result_message
from tests.support.templates import ASK, chat_for, own_renderings, tokenizer_for

TYPES = {"text": "string", "digits": "string", "count": "integer", "share": "number", "on": "boolean"}
TYPES |= {"items": "array", "table": "object"}
PROPERTIES = {name: {"type": kind, "description": "."} for name, kind in TYPES.items()}
SEND = {"name": "send", "description": "Sends.", "parameters": {"type": "object", "properties": PROPERTIES}}
TOOLS = [{"type": "function", "function": SEND}]
ARGUMENTS = {"text": "Zoë <b>\n  2, {a: b}", "digits": "007", "count": -7, "share": 0.5, "on": False}
ARGUMENTS |= {"items": [1, "a", None], "table": {"key": [True]}}
# What the published generation_config.json of these families stops at, beside the tokenizer's own end.
STOPS = {"glm": ["<|user|>", "<|observation|>"], "olmo3": ["<|im_end|>"]}


def chat_of(name, tokenizer=None, **settings):
    stops = next((own for family, own in STOPS.items() if name.startswith(family)), ())
    return chat_for(tokenizer or tokenizer_for(name), stops, **settings)


def calling(*arguments, **more):
    functions = ({"name": "send", "arguments": own} for own in arguments)
    calls = [{"id": f"call{n:05}", "type": "function", "function": f} for n, f in enumerate(functions)]
    return {"role": "assistant", "content": "", "tool_calls": calls} | more


def written(chat, reply):
    """The turn as a model would write it: the tag that its prompt left open, and its ids."""
    prompt, target = chat.target([ASK], Example("", tools=TOOLS), reply)
    return chat.open_tag(chat.encode(prompt)), chat.encode_target(prompt, target)


def read(reader, reply):
    tag, ids = written(reader.chat, reply)
    return reader.read(tag + reader.chat.decode(ids), TOOLS)


def outcome(chat):
    """The form in which its calls are read, or why it is refused. Whatever is wrong fails an assertion."""
    try:
        reader = ToolCallParser(chat)
    except UserError as error:
        return f"refused: {error}"
    takes_two = chat.template.try_render([ASK, calling({"text": "ONE"}, {"text": "TWO"})], TOOLS).count("TWO")
    for arguments in [[ARGUMENTS], [{}], *[[{"text": "a"}, {"count": 2}]] * takes_two]:
        for more in ({}, {"reasoning_content": "I might write <tool_call> here."}):
            message, calls = read(reader, reply := calling(*arguments, **more))
            assert json.dumps(calls, sort_keys=True) == json.dumps(
                [ToolCall("send", a) for a in arguments], sort_keys=True
            )
            assert [call["function"] for call in message["tool_calls"]] == [c["function"] for c in reply["tool_calls"]]
            assert message["content"] == "", message

        results = [result_message("send", f"Result {n}") for n in range(len(arguments))]
        last_id = written(chat, reply := calling(*arguments))[1][-1]
        between = ids_between_turns(chat, last_id, ["send"] * len(results), results, TOOLS)
        behind = chat.decode_verbatim([last_id, *between])
        assert all(behind.count(result["content"]) == 1 for result in results) and between[0] != last_id, behind
        answered = [result | {"tool_call_id": f"call{n:05}"} for n, result in enumerate(results)]
        own = [p for p, _ in own_renderings(chat.tokenizer, [ASK, reply, *answered, ASK], TOOLS) if "Result 0" in p]
        # OLMo 3 ends its last turn with another token than an earlier one.
        tails = {behind, behind.replace(chat.decode_verbatim([last_id]), "<|im_end|>", 1)}
        assert any(whole.endswith(tail) for whole in own for tail in tails), (behind, own)
        # Nothing is left out between the call and that.
        call_text = chat.decode(written(chat, reply)[1]).rstrip()[-8:]
        assert any(whole.removesuffix(t).rstrip().endswith(call_text) for whole in own for t in tails), (call_text, own)
    message, calls = read(reader, {"role": "assistant", "content": "Tin."})
    assert (message["content"].strip(), calls) == ("Tin.", [])
    return reader.name

"""The published chat templates in the trl wheel, on a byte-level tokenizer that has their control tokens."""

import itertools
import json
import re
from importlib.metadata import distribution

from oneloop import Example, TaskConfig, UserError
from oneloop.data.chat.chat_format import ChatFormat
from oneloop.models.hf.scratch import byte_tokenizer
from oneloop.records.thinking import answer_of

FOLDER = distribution("trl").locate_file("trl/chat_templates")
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja"))
CONTROL = re.compile(
    r"<\|\w+\|>|<｜[\w▁]+｜>|<\|\w+>|<\w+\|>|<(?:start|end)_of_\w+>|\[/?(?:INST|THINK|TOOL_CALLS|ARGS)\]|</s>|</assistant>"
)
ASK = {"role": "user", "content": "Name a metal."}
TIN = {"role": "assistant", "content": "Tin."}
PARCEL = {"type": "object", "properties": {"parcel": {"type": "string", "description": "Its code."}}}
TRACK = {"type": "function", "function": {"name": "track", "description": "Finds a parcel.", "parameters": PARCEL}}
CALL = {"id": "call00001", "type": "function", "function": {"name": "track", "arguments": {"parcel": "A17"}}}
CALLING = {"role": "assistant", "content": "", "tool_calls": [CALL]}
RESULT = {"role": "tool", "name": "track", "tool_call_id": "call00001", "content": "In Leeds"}
CONVERSATIONS = {
    "plain": [ASK, TIN],
    "system": [{"role": "system", "content": "Be brief."}, ASK, TIN],
    "multi-turn": [{"role": "user", "content": "Hello?"}, {"role": "assistant", "content": "Yes?"}, ASK, TIN],
    "reasoning": [ASK, TIN | {"reasoning_content": "Any will do."}],
    "inline reasoning": [ASK, TIN | {"content": "<think>\nAny will do.\n</think>\n\nTin."}],
    "tool call": [ASK, CALLING],
    "tool result": [ASK, CALLING, RESULT, TIN],
}


def tokenizer_for(name, eos="<eos>", special=(), words=("<think>", "</think>", "\n\n")):
    """Its own end token is one that few templates use, as in a base model."""
    template, tokenizer = (FOLDER / f"{name}.jinja").read_text(), byte_tokenizer([w for w in words if w not in special])
    tokenizer.add_tokens(sorted({*CONTROL.findall(template), *special}), special_tokens=True)
    tokenizer.add_special_tokens({"bos_token": "<bos>", "eos_token": eos, "pad_token": eos})
    tokenizer.chat_template = template
    return tokenizer


def chat_for(name, stops=(), **settings):
    tokenizer = name if not isinstance(name, str) else tokenizer_for(name)
    return ChatFormat(tokenizer, TaskConfig(name="prompts", **settings), tokenizer.convert_tokens_to_ids(list(stops)))


def written(chat, messages, tools=None):
    """The prompt's ids, the target's, and what the run says of them."""
    *prompt, reply = messages
    example = Example(prompt, reply["content"], tools=tools, reply=reply)
    text, target = chat.target(prompt, example, example.reference)
    return chat.encode_prompt(prompt, example), chat.encode_target(text, target), target.deviation


def own_renderings(tokenizer, messages, tools):
    """Prompt and whole, straight from transformers, for each form in which some template takes its messages."""
    keys = ("reasoning_content", "thinking")[: 1 + ("reasoning_content" in messages[-1])]
    forms = [(False, ""), (True, ""), (True, None)] if tools else [(False, "")]
    for key, as_parts, (as_text, no_content) in itertools.product(keys, (False, True), forms):
        turns = json.loads(json.dumps(messages).replace("reasoning_content", key))
        for turn in turns:
            for call in turn.get("tool_calls", []) * as_text:
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
                turn["content"] = no_content
            if as_parts and turn["content"] is not None:
                turn["content"] = [{"type": "text", "text": turn["content"]}]
        try:
            options = {"tools": tools, "tokenize": False}
            prompt = tokenizer.apply_chat_template(turns[:-1], add_generation_prompt=True, **options)
            if ASK["content"] in prompt and "'type': 'text'" not in prompt:
                yield prompt, tokenizer.apply_chat_template(turns, **options)
        except Exception:
            continue


def outcome(chat, kind):
    """`equal` to the template's own rendering, else `said` or `refused`. Whatever else happens fails an assertion."""
    messages, tools = CONVERSATIONS[kind], [TRACK] if "tool" in kind else None
    parts = ["A17"] if kind == "tool call" else ["Any will do."] * ("reasoning" in kind) + ["Tin."]
    own = own_renderings(chat.tokenizer, messages, tools)
    try:
        prompt_ids, ids, deviation = written(chat, messages, tools)
    except UserError:
        assert next(own, None) is None, "the template can write this"
        return "refused"
    prompt, target = chat.tokenizer.decode(prompt_ids), chat.tokenizer.decode(ids)
    assert [number in chat.stop_ids for number in ids] == [False] * (len(ids) - 1) + [True], target
    is_unthinking = "reasoning is not trained on" in (deviation or "")
    assert [target.count(part) for part in parts[is_unthinking:]] == [1] * len(parts[is_unthinking:]), target
    if not tools:
        assert answer_of(chat.open_tag(prompt_ids) + chat.decode(ids)).strip() == "Tin.", (prompt, target)
    if deviation:
        if "with no token" not in deviation and kind != "inline reasoning":
            for start, whole in own:
                assert not (whole.startswith(start) and all(part in whole[len(start) :] for part in parts)), deviation
        return "said"
    assert any(start == prompt and whole.startswith(prompt + target) for start, whole in own), prompt + target
    return "equal"

"""`task.train_turns: all`, against the template's own rendering of each turn."""

import json
import random

import numpy as np
import pytest
from transformers import AutoTokenizer

from tests.support import plain
from tests.support.models import write_model
from tests.support.runs import NO_EXPORT, read_jsonl, write_jsonl
from tests.support.templates import ASK, CALLING, RESULT, TIN, TRACK, chat_for, tokenizer_for

SFT = {"objective": {"name": "sft"}, "task": {"train_turns": "all", "rewards": {"accuracy": None}}}
SFT |= {"rollout": {"max_prompt_tokens": 3000}}
LEAD, THANKS = TIN | {"content": "Lead."}, {"role": "user", "content": "Thanks."}
ROWS = [
    {"messages": [ASK, CALLING, RESULT, TIN | {"reasoning_content": "Any will do."}, THANKS, LEAD], "tools": [TRACK]},
    {"messages": [ASK, TIN | {"weight": 0}, ASK, LEAD, THANKS, TIN | {"weight": 0}]},
    {"messages": [ASK, TIN, ASK, LEAD, THANKS]},
    {"messages": [ASK, TIN] * 12},
]


def expected_turns(tokenizer, rows):
    for row in rows:
        options = {"tools": row.get("tools"), "tokenize": False}
        for place, message in enumerate(row["messages"]):
            if message["role"] == "assistant" and message.get("weight", 1):
                prompt = tokenizer.apply_chat_template(row["messages"][:place], add_generation_prompt=True, **options)
                whole = tokenizer.apply_chat_template(row["messages"][: place + 1], **options)
                assert whole.startswith(prompt)
                target = whole[len(prompt) :].removesuffix("\n")
                yield {"prompt_ids": tokenizer.encode(prompt), "completion_ids": tokenizer.encode(target)}


@pytest.mark.parametrize(("template", "world"), [("qwen2_5", 1), ("qwen3", 2)])
def test_each_turn_is_trained_behind_its_own_prompt_in_about_one_pass(trial, tmp_path, template, world):
    """Qwen3's template drops earlier thinking, so its turns branch off the history."""
    folder = write_model(tmp_path / "model", "qwen3", 0, tokenizer_for(template), (), max_position_embeddings=4096)
    run = trial(NO_EXPORT, SFT, {"task": {"eval_file": "train.jsonl"}}, model=folder)
    rows = ROWS if template == "qwen3" else json.loads(json.dumps(ROWS).replace("reasoning_content", "note"))
    write_jsonl(run.data, rows)
    model, tokenizer = plain.load(folder), AutoTokenizer.from_pretrained(folder)
    expected, lines = list(expected_turns(tokenizer, rows)), run.run(world=world).samples()
    assert len(expected) == 3 + 1 + 2 + 12
    pairs = [sorted((own["prompt_ids"], own["completion_ids"]) for own in side) for side in (lines, expected)]
    assert pairs[0] == pairs[1] and max(line["turn"] for line in lines) == 11
    loss = plain.sft_loss(model, expected)
    assert run.metrics()[0]["eval/loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert plain.distance(run.gradient(), plain.gradient(model, loss)) < 1e-4
    histories = sum(len(line["prompt_ids"]) for line in lines if "ended" in line)
    assert run.metrics()[1]["tokens/forwarded"] < histories + plain.tokens(lines)
    if template == "qwen2_5":
        assert run.run("--dry-run").output.count("⟧") == 1 + 3


def test_an_earlier_turn_is_measured_although_the_template_drops_its_thinking(trial, tmp_path):
    run = trial(NO_EXPORT, SFT, model=write_model(tmp_path / "model", "qwen3", 0, tokenizer_for("qwen3")))
    write_jsonl(run.data, [{"messages": [ASK, TIN | {"reasoning_content": "x" * n}, ASK, LEAD]} for n in (2000, 9)])
    run.attempt().refused("train.jsonl", "the model takes 1024")
    assert "dropped 1 of 2" in run.run("task.overlong_prompts=drop").output


@pytest.mark.parametrize("name", ["qwen3_5_think", "gemma4", "gptoss", "smollm2"])
def test_a_prompt_that_is_tokenized_from_an_earlier_one_has_its_own_ids(name):
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct") if name == "smollm2" else name
    chat, rng, kept_any = chat_for(tokenizer), random.Random(0), 0
    for _ in range(20):
        messages, before, ids = [], "", np.zeros(0, int)
        for _ in range(4):
            said = "".join(rng.choices(["a", " ", "\n", "<|im_end|>", "é"], k=4)) + "."
            messages = [*messages[: rng.choice([0, 2, 99, 99])], ASK | {"content": said}]
            kept, more = chat.encode_incrementally(text := chat.render(messages), before, ids)
            before, ids, kept_any = text, np.array([*ids[:kept], *more]), kept_any + bool(kept)
            assert ids.tolist() == chat.encode(text)
            messages.append(TIN | {"reasoning_content": said})
    assert kept_any > 30


def test_real_conversations(trial, public_data):
    file = next((public_data / "conversations").glob("*.jsonl"))
    run = trial(NO_EXPORT, SFT, {"train": {"prompts_per_step": 2}})
    rows = sorted(read_jsonl(file), key=lambda row: len(str(row["messages"])))[:2]
    write_jsonl(run.data, [{"messages": row["messages"]} for row in rows])
    answers = [message["content"] for row in rows for message in row["messages"] if message["role"] == "assistant"]
    assert sorted(line["completion"] for line in run.run().samples()) == sorted(answers) and len(answers) > 2

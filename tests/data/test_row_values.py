"""Every key of a row is used or named, and its values reach the template and the grader as they were written."""

import json

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

from oneloop import Example, Sample, UserError
from oneloop.data.chat.template import function_of
from oneloop.data.examples import ExampleFile
from oneloop.data.rewards.reward_config import RewardConfig, RewardModelConfig
from oneloop.data.rewards.reward_functions import RewardFunction, score_samples
from oneloop.data.rewards.reward_model import RewardModel
from oneloop.plan.prepare import prepare_run
from oneloop.runtime import ranks
from oneloop.settings.load import load_run
from tests.support.models import write_model
from tests.support.runs import NO_EXPORT, write_jsonl
from tests.support.templates import ASK, TIN, tokenizer_for

WOOD = TIN | {"content": "Wood."}


@pytest.fixture(autouse=True)
def with_all_notes():
    ranks.PRINTED_ONCE.clear()


def examples_of(tmp_path, *rows):
    return ExampleFile(str(write_jsonl(tmp_path / "rows.jsonl", rows)), {}).examples


@pytest.mark.parametrize(
    "flag",
    [{"loss": False}, {"loss": "false"}, {"train": False}, {"loss_weight": 0.0}, {"loss_scale": 0}, {"masked": True}],
)
def test_any_trainers_flag_keeps_a_turn_from_being_learned(tmp_path, trial, flag):
    (example,) = examples_of(tmp_path, {"messages": [ASK, TIN, ASK, WOOD | flag]})
    assert (example.prompt, example.completion) == ([ASK], "Tin.")
    run = trial({"objective": {"name": "sft"}, "task": {"train_turns": "all"}})
    write_jsonl(run.data, [{"messages": [ASK, WOOD | flag, ASK, TIN | {"loss": True, "masked": False}]}])
    (spec,) = prepare_run(load_run(run.config))
    (example,) = spec.train_examples
    assert [reply["content"] for _, reply in spec.reference_encoder.turns(example.prompt, example)] == ["Tin."]


def test_a_key_of_a_turn_that_nothing_reads_is_named(trial, tmp_path, capsys):
    tokenizer = tokenizer_for("qwen2_5")
    tokenizer.chat_template = "{% for m in messages %}{{ m.speaker }}{% endfor %}" + tokenizer.chat_template
    run = trial({"objective": {"name": "sft"}}, model=write_model(tmp_path / "model", "llama", tokenizer=tokenizer))
    part = {"type": "text", "text": "Tin.", "citation": "A book"}
    turns = [ASK | {"speaker": "Ann", "name": "ann", "loss": True}, TIN | {"learn_from": False, "content": [part]}]
    write_jsonl(run.data, [{"messages": [ASK, TIN]}, {"messages": turns}])
    prepare_run(load_run(run.config))
    notes = [line for line in capsys.readouterr().out.splitlines() if "the key `" in line]
    assert sorted(note.split("`")[1] for note in notes) == ["citation", "learn_from", "loss", "name"]
    assert all("line 2" in note for note in notes)


def test_parts_of_a_turn(tmp_path):
    parts = [{"type": "reasoning", "value": "Any will do."}, {"type": "text", "value": "Tin."}]
    (example,) = examples_of(tmp_path, {"messages": [ASK, TIN | {"content": parts}]})
    assert example.reference == TIN | {"reasoning_content": "Any will do."}
    for turn, words in (
        (TIN | {"content": [{"type": "tool_call", "value": "{}"}]}, "under the key `text`"),
        (TIN | {"content": [{"type": "text", "text": "Tin.", "train": False}]}, "a part of this turn has `train`"),
        ({"role": "tool", "content": [{"type": "image", "image": "a.png"}]}, "has an image"),
    ):
        with pytest.raises(UserError, match=words):
            examples_of(tmp_path, {"messages": [ASK, turn]})


def test_arguments_that_were_encoded_twice_are_read():
    call = {"function": {"name": "moor", "arguments": json.dumps(json.dumps({"place": "here"}))}}
    assert function_of(call)["arguments"] == {"place": "here"}


def with_call(name, **arguments):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    properties = {key: {"type": "string", "default": None} for key in arguments}
    tool = {"type": "function", "function": {"name": name, "parameters": {"type": "object", "properties": properties}}}
    return {"messages": [ASK, TIN | {"content": "", "tool_calls": [call]}], "tools": [tool]}


CALLS = [with_call("assign", ticket=7, owner=None), with_call("pay", sum=2.5)]


@pytest.mark.parametrize("form", ["json type", "saved", "json text"])
def test_json_in_arrow_gives_what_json_lines_gives(tmp_path, form):
    source, data_set = tmp_path / "rows.parquet", datasets.Dataset.from_list(CALLS, on_mixed_types="use_json")
    if form == "json type":
        data_set.to_parquet(source)
    elif form == "saved":
        data_set.save_to_disk(tmp_path / "saved")
        source = f"{tmp_path / 'saved'}:train"
    else:
        pq.write_table(pa.Table.from_pylist([{key: json.dumps(row[key]) for key in row} for row in CALLS]), source)
    found = [(example.reply["tool_calls"], example.tools) for example in ExampleFile(str(source), {}).examples]
    assert found == [(row["messages"][1]["tool_calls"], row["tools"]) for row in CALLS]


def test_nulls_in_an_arrow_struct_are_left_out_with_a_note(tmp_path, capsys):
    pq.write_table(pa.Table.from_pylist(CALLS), tmp_path / "rows.parquet")
    examples = ExampleFile(str(tmp_path / "rows.parquet"), {}).examples
    assert [function_of(e.reply["tool_calls"][0])["arguments"] for e in examples] == [{"ticket": 7}, {"sum": 2.5}]
    assert "store the arguments as JSON" in capsys.readouterr().out


GRADERS = """
def seen(completions, log_extra, **_):
    log_extra("seen", completions)
    return [0.0] * len(completions)

def pops(completions, tests, **_):
    return [own.pop() for own in tests]
"""


@pytest.mark.parametrize("is_templated", [True, False])
def test_a_grader_sees_the_think_tag_that_the_template_wrote(trial, tmp_path, is_templated):
    """A tag at the end of a plain-text prompt is the row's own, and the grader has it in `prompts`."""
    model = write_model(tmp_path / "model", "llama", tokenizer=tokenizer_for("qwen3_thinking_2507"))
    rewards = {"accuracy": "own.py:seen", "form": {"function": "format_pattern", "args": {"pattern": "^<think>\n"}}}
    run = trial(NO_EXPORT, {"task": {"rewards": rewards, "chat_template": is_templated}}, model=model)
    (run.folder / "own.py").write_text(GRADERS)
    write_jsonl(run.data, [{"prompt": "Why?" if is_templated else "Why? <think>"}])
    for line in run.run().samples():
        assert line["extra"]["seen"] == ("<think>\n" if is_templated else "") + line["completion"]
        assert line["rewards"]["form"] == is_templated


def test_a_grader_cannot_change_a_row(tmp_path):
    (tmp_path / "own.py").write_text(GRADERS)
    function = RewardFunction("pops", RewardConfig(function=f"{tmp_path}/own.py:pops"), ["tests"])
    sample = Sample(Example("Hi", info={"tests": [1, 2]}), "Hi", [], [], "")
    assert [score_samples([function], [sample])[0].reward for _ in range(2)] == [2, 2]


def test_a_reward_model_sees_the_rows_system_message_and_the_opened_think_block(tiny, tmp_path):
    torch.manual_seed(0)
    judge = AutoModelForSequenceClassification.from_config(AutoConfig.from_pretrained(tiny(), num_labels=1)).eval()
    judge.save_pretrained(tmp_path)
    (tokenizer := AutoTokenizer.from_pretrained(tiny())).save_pretrained(tmp_path)
    sample = Sample(Example([ASK], system="Be brief."), [ASK], [], [], "Hm.</think>Tin.", opening="<think>")
    chat = [{"role": "system", "content": "Be brief."}, ASK, TIN | {"content": "<think>Hm.</think>Tin."}]
    expected = judge(torch.tensor([tokenizer.apply_chat_template(chat)["input_ids"]])).logits.item()
    assert RewardModel("judge", RewardModelConfig(path=str(tmp_path)))([sample])[0] == [
        pytest.approx(expected, abs=1e-5)
    ]

    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(UserError, match=r"is an adapter.* Merge it"):
        RewardModel("judge", RewardModelConfig(path=str(tmp_path)))

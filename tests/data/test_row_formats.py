"""Rows in other trainers' formats are read whole, and a table's title or stray quote changes none."""

import csv
import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from oneloop import Sample, UserError
from oneloop.data.prompts import PromptsConfig, PromptsTask
from oneloop.runtime import ranks
from oneloop.settings.validate import validate
from tests.support.runs import NO_EXPORT, write_jsonl
from tests.support.templates import ASK, CALL, CALLING, TIN, TRACK, chat_for

KETTLE = {"instruction": "Shorten this.", "input": "The kettle has boiled.", "output": "Kettle's ready."}
TABLE = [("2+2?", "4", {"level": "1"}), ("Why, then?", "So.", {"level": "2"})]
BODY = 'prompt,completion,level\n2+2?,4,1\n"Why, then?",So.,2\n'


@pytest.fixture
def task(tmp_path):
    """Of rows as JSON Lines or as Parquet, or of a table's text."""
    ranks.PRINTED_ONCE.clear()

    def build(content, suffix="jsonl", **settings):
        file = tmp_path / f"a.{'csv' if isinstance(content, str) and suffix == 'jsonl' else suffix}"
        if isinstance(content, str):
            file.write_text(content)
        elif suffix == "parquet":
            pq.write_table(pa.Table.from_pylist(content), file)
        else:
            write_jsonl(file, content)
        return PromptsTask(validate(PromptsConfig, {"name": "prompts", "train_file": str(file)} | settings), 0)

    return build


def read(task):
    return [(example.prompt, example.completion, example.info) for example in task.examples("train")]


def unread(task):
    (names,) = task.unread_columns(["completion"]).values()
    return names


@pytest.mark.parametrize("columns", [{}, {"prompt": "instruction", "completion": "output"}])
def test_alpaca(task, columns):
    built = task([KETTLE, KETTLE | {"input": ""}, KETTLE | {"input": 7, "history": [["Hi", "Yes?"]]}], columns=columns)
    turns = zip(("user", "assistant", "user"), ("Hi", "Yes?", "Shorten this.\n\n7"), strict=True)
    prompts = [
        "Shorten this.\n\nThe kettle has boiled.",
        "Shorten this.",
        [{"role": r, "content": c} for r, c in turns],
    ]
    assert [row[:2] for row in read(built)] == [(prompt, "Kettle's ready.") for prompt in prompts]
    assert unread(built) == []


def test_a_column_with_another_name_loses_the_meaning_of_its_own(task):
    built = task([KETTLE | {"system": "Model B"}], columns={"context": "input", "source": "system"})
    (example,) = built.examples("train")
    assert (example.prompt, example.system, unread(built)) == ("Shorten this.", None, ["input", "system"])


def test_a_system_column_is_the_system_message_and_rewards_still_get_text(task):
    turns = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Salut"}]
    rows = [{"system": "Answer in French."} | row for row in ({"conversations": turns}, {"prompt": "Hi"})]
    chat, built = chat_for("qwen2", system_prompt="Overruled."), task(rows)
    expected = (
        "<|im_start|>system\nAnswer in French.<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    )
    assert [chat.render(example.prompt, example) for example in built.examples("train")] == [expected] * 2
    assert (read(built)[1][0], unread(built)) == ("Hi", [])
    assert unread(task([{"system": "A", "messages": [{"role": "system", "content": "B"}, ASK]}])) == ["system"]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [ASK, CALLING | {"content": None}], "tools": [TRACK]},
        {"messages": [ASK, {"role": "assistant", "function_call": CALL["function"]}], "functions": [TRACK]},
        {"prompt": [ASK], "completion": [CALLING], "tools": TRACK},
        {
            "conversations": [ASK, {"from": "function_call", "value": json.dumps(CALL["function"])}],
            "tools": json.dumps([TRACK]),
        },
    ],
)
def test_tools_and_a_last_turn_that_calls_one(task, row):
    (example,), chat = task([row]).examples("train"), chat_for("qwen2_5")
    prompt, target = chat.target(example.prompt, example, example.reference)
    assert f"{prompt}{target.text}<|im_end|>\n" == chat.tokenizer.apply_chat_template(
        [ASK, CALLING], [TRACK], tokenize=False
    )


def test_parquet_lends_no_tool_or_call_the_keys_of_another(task):
    other = {
        "type": "function",
        "function": {"name": "wait", "parameters": {"properties": {"days": {"type": "integer"}}}},
    }
    waits = CALLING | {"tool_calls": [CALL | {"function": {"name": "wait", "arguments": {"days": 2}}}]}
    rows = [{"messages": [ASK, turn, ASK, turn], "tools": [tool]} for turn, tool in ((CALLING, TRACK), (waits, other))]
    found = [{"messages": [*e.prompt, e.reference], "tools": e.tools} for e in task(rows, "parquet").examples("train")]
    assert found == rows


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "?", "completion": "Tin.", "reasoning_content": "Hm."},
        {"messages": [ASK, TIN | {"content": [{"type": "thinking", "thinking": "Hm."}, {"text": "Tin."}]}]},
        {"messages": [ASK, TIN | {"reasoning_content": "Hm."}], "completion": "Tin."},
    ],
)
def test_reasoning(task, row):
    assert task([row]).examples("train")[0].reference == TIN | {"reasoning_content": "Hm."}


def test_a_turn_of_weight_0_is_never_the_target(task, capsys):
    bad = TIN | {"content": "Wood.", "weight": 0}
    built = task([{"messages": turns} for turns in ([ASK, TIN, ASK, bad], [ASK, bad], [ASK, bad, ASK, TIN])])
    assert [row[:2] for row in read(built)] == [([ASK], "Tin."), ([ASK], None), ([ASK, bad, ASK], "Tin.")]
    corrected = {"messages": [ASK, TIN, ASK, bad | {"weight": "0"}], "completion": "Iron."}
    assert read(task([corrected])) == [([ASK, TIN, ASK], "Iron.", {})]
    task([{"messages": [ASK, TIN | {"weight": 0.5}]}])
    assert "any other value counts as 1" in capsys.readouterr().out


def test_weighted_turns_that_are_not_trained_on_are_counted(trial):
    run = trial({"objective": {"name": "sft"}})
    write_jsonl(run.data, [{"messages": [ASK, TIN | {"weight": weight}, ASK, TIN]} for weight in (0, 1)])
    assert "1 training examples give an earlier turn a weight of 1" in run.run("--dry-run").output


def test_verls_parquet(task):
    rows = [{"prompt": [ASK], "reward_model": {"style": "rule", "ground_truth": ["72"]}, "ability": "math"}]
    built = task(rows, "parquet", columns={"completion": "reward_model.ground_truth"}, rewards={"a": "final_number"})
    (example,) = built.examples("train")
    assert built.score([Sample(example, example.prompt, [], [], "#### 72")])[0].reward == 1
    assert (example.prompt, unread(built)) == ([ASK], ["ability"])
    with pytest.raises(UserError, match=r"no column 'reward_model\.answer'.* reward_model\.ground_truth"):
        task(rows, "parquet", columns={"completion": "reward_model.answer"})


def test_a_number_that_may_be_meant_another_way_is_named(task, capsys):
    task("prompt;completion\na;0.5\nb;12.000\n", rewards={"a": "final_number"})
    assert capsys.readouterr().out == ""
    task("prompt;completion\na;0,5\nb;12.000\n", rewards={"a": "final_number"})
    assert "line 3: 12.000 is read as in English" in capsys.readouterr().out
    task("prompt;completion\na;(3,4,5)\nb;(5)\n", rewards={"a": "final_number"})
    assert "line 3: (5) is not read as negative" in capsys.readouterr().out


@pytest.mark.parametrize("spell", [json.dumps, repr])
def test_messages_in_a_cell(task, spell):
    cells = [spell([turn]).replace('"', '""') for turn in (ASK, TIN)]
    assert read(task('prompt,completion\n"{}","{}"\n'.format(*cells))) == [([ASK], "Tin.", {})]
    texts = [f"{spell([ASK])} Is that JSON?", spell([{"role": "cook"}]), "[1, 2]"]
    assert [row[0] for row in read(task([{"prompt": text} for text in texts]))] == texts
    with pytest.raises(UserError, match="line 1: the messages must be a JSON list"):
        task([{"prompt": f"[{spell(ASK)}\n {spell(TIN)}]"}])


@pytest.mark.parametrize(
    "above",
    [
        "Quiz, spring term\n\n",
        "Quiz,,\n,,\n",
        "Prompt\n",
        'The "spring; quiz\nAuthor,Office,2\nExported:\t1 May\n',
        "sep=,\nQuiz\n",
        "Prompt,version 2\n",
        "Instruction,Answer each one\nAuthor,Me\n\n",
    ],
)
def test_what_stands_above_the_header_is_left_out(task, above, capsys):
    assert read(task(above + BODY)) == TABLE
    assert f"the header is line {above.count(chr(10)) + 1}" in capsys.readouterr().out
    renamed = BODY.replace("prompt,completion", "Question,Answer").replace(",", ";").replace("; ", ", ")
    built = task(above.replace("sep=,", "sep=;") + renamed, columns={"prompt": "question", "completion": "answer"})
    assert [row[:2] for row in read(built)] == [row[:2] for row in TABLE]


def test_the_names_below_a_title_are_those_that_a_message_lists(task):
    with pytest.raises(UserError, match=r"no column 'prompt'\. It has question, answer"):
        task("Quiz, spring term\n\nquestion,answer\n2+2?,4\n")
    assert read(task("Quiz\nPrompt,short form\n\nprompt,answer\na,1\n")) == [("a", None, {"answer": "1"})]
    assert [row[0] for row in read(task("prompt,label\na,b\ninstruction,output\n"))] == ["a", "instruction"]


@pytest.mark.parametrize("cell", ["Tom has $1,200.\nHalf?", "def f(a,b):\n    pass", "first,1\nsecond, 2\nthird 5"])
def test_a_cell_that_may_be_meant_is_read_with_a_warning(task, capsys, cell):
    assert read(task(f'prompt,completion\n"{cell}",3\n')) == [(cell, "3", {})]
    assert "line 2: a quote here" in capsys.readouterr().out


def test_columns_that_only_have_the_name_of_ours_stay_columns(task):
    row = {"prompt": '[{"from": "Ann", "content": "Hi"}]', "completion": json.dumps([TIN])}
    built = task([row | {"functions": "{sin, cos}", "tools": [{"name": "hammer", "price": 3}]}])
    assert (read(built)[0][:2], unread(built)) == (tuple(row.values()), ["functions", "tools"])


def test_a_row_or_a_cell_that_looks_like_a_header_is_none(task):
    assert [row[0] for row in read(task('prompt,level\n"Read, please:\nprompt,completion\nx",1\n\nprompt,2\n'))] == [
        "Read, please:\nprompt,completion\nx",
        "prompt",
    ]


@pytest.mark.parametrize("delimiter", ",;\t")
def test_a_stray_quote_never_merges_rows_silently(task, capsys, delimiter):
    rng, refused = random.Random(0), 0
    for _ in range(200):
        width = rng.randint(1, 3)
        rows = [[f"cell {row}{column}" for column in range(width)] for row in range(4)]
        first, last = sorted(rng.sample(range(4), 2))
        column = rng.randrange(width)
        rows[first][column] = f'"{rows[first][column]}'
        rows[last][rng.randrange(width)] += rng.choice(['"', '"', '" wide', ""])
        rows += [['"Truly, two\nlines"', *"ab"[: width - 1]]] * (has_real_one := rng.random() < 0.3)
        ranks.PRINTED_ONCE.clear()
        try:
            task("".join(delimiter.join(row) + "\n" for row in [["prompt", "a", "b"][:width], *rows]))
            said = capsys.readouterr().out
            assert "quote" in said and (width == 1 or has_real_one)
        except UserError as error:
            said, refused = str(error), refused + 1
        assert f"line {first + 2}:" in said
    assert refused > 100


def test_cells_with_line_breaks_are_read_as_a_writer_wrote_them(task, tmp_path, public_data):
    rows = [json.loads(line) for line in (public_data / "gsm8k/test.jsonl").read_text().splitlines()]
    with (file := tmp_path / "written.csv").open("w", newline="") as stream:
        csv.writer(stream).writerows([("prompt", "completion"), *(row.values() for row in rows)])
    assert [row[:2] for row in read(task(file.read_text()))] == [tuple(row.values()) for row in rows]
    assert read(task('"prompt","level"\n"a,b\nc",1\n')) == [("a,b\nc", None, {"level": "1"})]


@pytest.mark.parametrize("rows", [[{"prompt": "Hi"}] * 2, [{"prompt": "Hi"}]], ids=["in the file", "drawn twice"])
def test_two_rows_with_the_same_prompt_are_two_minibatches(trial, rows):
    run = trial(NO_EXPORT, {"train": {"prompts_per_step": 2, "minibatches": 2}})
    write_jsonl(run.data, rows)
    assert len(list(run.run().folder.glob("gradient-*.pt"))) == 2

import gzip
import json
from collections import Counter

import pyarrow
import pyarrow.parquet
import pytest

from oneloop.runtime.errors import UserError
from oneloop.tasks.goals.context_table import write_table
from oneloop.tasks.goals.conversations import read_conversations
from oneloop.tasks.goals.task import ConversationsConfig, ConversationsTask
from tests.support.goals import Pipeline, messages, rows
from tests.support.runs import read_jsonl, write_jsonl

CHAT = messages("a", 2)
KEYED = {"a": [{"turn_index": 1, "messages": CHAT[:1]}, {"turn_index": 2, "messages": CHAT[:3]}]}
LAYOUTS = {
    "wildchat": {"conversation_hash": "a", "conversation": [m | {"toxic": False, "country": "X"} for m in CHAT]},
    "openai": {"id": "a", "messages": CHAT},
    "sharegpt": {
        "id": "a",
        "conversations": [
            {"from": {"user": "human", "assistant": "gpt"}[m["role"]], "value": m["content"]} for m in CHAT
        ],
    },
}


def write(path, value):
    path.write_text(json.dumps(value))
    return str(path)


@pytest.mark.parametrize("suffix", [".json", ".jsonl", ".parquet"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_file(tmp_path, layout, suffix):
    source, row = tmp_path / f"source{suffix}", LAYOUTS[layout]
    if suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), source)
    else:
        write(source, [row] if suffix == ".json" else row)
    assert Pipeline(tmp_path, []).call("prepare", f"prepare.source={source}").read("train.json") == KEYED


def test_turns_keyed_by_id_are_read_and_written_as_they_are(tmp_path):
    source = tmp_path / "source.json.gz"
    source.write_bytes(gzip.compress(json.dumps(KEYED, indent=2).encode("utf-16")))
    assert Pipeline(tmp_path, []).call("prepare", f"prepare.source={source}").read("train.json") == KEYED


@pytest.mark.parametrize(("bounds", "kept"), [("[:2]", "ab"), ("[-1:]", "d"), ("[25%:]", "bcd")])
def test_a_slice_of_turns_keyed_by_id_counts_conversations(tmp_path, bounds, kept):
    source = write(tmp_path / "train.json", dict.fromkeys("abcd", KEYED["a"]))
    assert [conversation.id for conversation in read_conversations(source + bounds)] == list(kept)


def test_a_system_message_stays_and_an_id_is_made_up(tmp_path):
    system = {"role": "system", "content": "Be brief."}
    (one,) = read_conversations(write(tmp_path / "one.json", {"messages": [system, *CHAT]}))
    (two,) = read_conversations(write(tmp_path / "two.json", {"messages": [system, *CHAT[:3]]}))
    assert [one.prefix(turn) for turn in one.turns] == [[system, CHAT[0]], [system, *CHAT[:3]]]
    assert one.id == two.id != ""


@pytest.mark.parametrize(
    ("value", "words"),
    [
        ({"id": "a", "messages": [CHAT[0], CHAT[0]]}, "message 2 has the role user, where assistant is due"),
        ({"id": "a", "messages": [{"role": "user", "content": " "}]}, "message 1 is empty"),
        ({"id": "a", "messages": [CHAT[1]]}, "must end with one from the user"),
        ({"id": "a", "messages": [{"role": "cat", "content": "?"}]}, "unknown role"),
        ({"id": "a", "text": "hi"}, "no column named"),
        ({"a": KEYED["a"][1:]}, "turn_index must run from 1 to 1"),
        ({"a": [{"turn_index": 1, "messages": CHAT[:2]}]}, "must end with one from the user"),
        ({"a": [{"turn_index": 1, "messages": CHAT[:3]}]}, "must end with the user's message number 1"),
        ({"a": [{"turn_index": 1, "messages": CHAT[2:3]}, KEYED["a"][1]]}, "turn_index 1 are not the beginning"),
        ({"b": KEYED["a"], "a": 3}, "must be a list"),
    ],
)
def test_a_malformed_conversation_is_named(tmp_path, value, words):
    with pytest.raises(UserError, match=f"conversation 'a'.*{words}"):
        read_conversations(write(tmp_path / "bad.json", value))


MIXED = [
    {"id": "fine", "messages": messages("fine"), "language": "English", "toxic": False},
    {"id": "french", "messages": messages("french"), "language": "French"},
    {"id": "toxic", "messages": messages("toxic"), "toxic": True},
    {"id": "redacted", "messages": [m | {"redacted": n == 5} for n, m in enumerate(messages("redacted"))]},
    {"id": "short", "messages": messages("short", 2)},
    {"id": "broken", "messages": messages("broken")[1:]},
    {"id": "copy", "messages": messages("fine")},
    {"id": "start", "messages": messages("long", 3)},
    {"id": "long", "messages": messages("long", 9)},
]


@pytest.mark.parametrize(
    ("change", "kept"),
    [
        ("language=english", "fine long"),
        ("language=null", "fine french long"),
        ("keep_flagged=true", "fine long redacted toxic"),
        ("min_turns=2", "fine long short"),
        ("max_characters=100", "fine start"),
        ("max_conversations=1", "fine"),
    ],
)
def test_filters(tmp_path, change, kept):
    run = Pipeline(tmp_path, MIXED, {"prepare": {"min_turns": 3, "malformed": "drop"}})
    assert sorted(run.call("prepare", f"prepare.{change}").read("train.json")) == kept.split()


def test_prepare_refuses(tmp_path):
    with pytest.raises(UserError, match=r"(?s)line 6, conversation 'broken'.*prepare.malformed=drop"):
        Pipeline(tmp_path, MIXED).call("prepare")
    with pytest.raises(UserError, match="two different conversations have the id 'c0'"):
        Pipeline(tmp_path, [*rows(1), {"id": "c0", "messages": CHAT}]).call("prepare")
    run = Pipeline(tmp_path, rows(9), {"prepare": {"eval_conversations": 3}})
    with pytest.raises(UserError, match="holds out 9, and only 9"):
        run.call("prepare", "prepare.test_conversations=6")
    with pytest.raises(UserError, match="holds another split"):
        run.call("prepare").call("prepare").call("prepare", "seed=1")


def test_no_conversation_is_on_two_sides(tmp_path):
    twins = [row | {"id": f"twin of {row['id']}"} for row in rows(20)]
    starts = [row | {"id": f"start of {row['id']}"} for row in rows(20, turns=2)]
    sizes = {"prepare": {"eval_conversations": 6, "test_conversations": 4}}

    def openings(name, conversations, *overrides):
        run = Pipeline(tmp_path / name, conversations, sizes).call("prepare", *overrides)
        splits = (run.read(f"{split}.json").values() for split in ("train", "eval", "test"))
        return [[turns[0]["messages"][0]["content"] for turns in split] for split in splits]

    splits = openings("all", starts + rows(20) + twins)
    assert list(map(len, splits)) == [10, 6, 4]
    assert len(set().union(*splits)) == 20
    assert splits == openings("reversed", rows(20)[::-1]) != openings("seed", rows(20), "seed=1")


def test_mt_bench_101_is_split_whole(tmp_path, public_data):
    source = public_data / "conversations/mtbench101.jsonl"
    run = Pipeline(tmp_path, []).call("prepare", f"prepare={{source: {source}, eval_conversations: 50}}")
    distinct = {json.dumps(row["messages"][:-1]) for row in read_jsonl(source)}  # one of the 200 is there twice
    written = [
        json.dumps(turns[-1]["messages"]) for name in ("train.json", "eval.json") for turns in run.read(name).values()
    ]
    assert sorted(written) == sorted(distinct)
    assert len(run.read("eval.json")) == 50


class Files:
    """Six training and two held-out conversations of four turns, with their table."""

    def __init__(self, folder):
        self.rows, self.table = rows(8, turns=4), folder / "contexts.json"
        self.train, self.eval = (
            write_jsonl(folder / "t.jsonl", self.rows[:6]),
            write_jsonl(folder / "e.jsonl", self.rows[6:]),
        )
        both = read_conversations(str(self.train)) + read_conversations(str(self.eval))
        contexts = {c.id: [f"goal of {c.id} at {turn}" for turn in c.turns] for c in both}
        write_table(self.table, contexts, {c.id: c.hashes for c in both}, {})

    def task(self, fits=lambda prompt: True, seed=0, **settings):
        files = {"train_file": str(self.train), "eval_file": str(self.eval), "contexts_file": str(self.table)}
        task = ConversationsTask(ConversationsConfig(name="conversations", **files, **settings), seed)
        task.prepare(None, fits)
        return task

    def edit_table(self, change):
        self.table.write_text(json.dumps(change(json.loads(self.table.read_text()))))


@pytest.fixture
def files(tmp_path):
    return Files(tmp_path)


def chops(task, epochs=600):
    return [task.in_epoch(task.examples("train")[0], epoch) for epoch in range(epochs)]


def test_the_chop_is_uniform_over_the_turns_that_fit_and_reproducible(files, capsys):
    def fits(prompt):
        return len(prompt) <= 5 and "c5" not in prompt[0]["content"]

    task = files.task(fits)
    assert "9 of 24 turns in task.train_file are over the prompt limit" in capsys.readouterr().out
    assert [example.info["conversation"] for example in task.examples("train")] == ["c0", "c1", "c2", "c3", "c4"]
    counts = Counter(example.info["turn"] for example in chops(task))
    assert sorted(counts) == [1, 2, 3]
    assert all(160 < count < 240 for count in counts.values())
    for example in chops(task, 10) + task.examples("eval"):
        name, turn = example.info["conversation"], example.info["turn"]
        assert (example.prompt, example.goals) == (messages(name, turn)[:-1], f"goal of {name} at {turn}")
    assert chops(task, 20) == chops(files.task(fits), 20) != chops(files.task(fits, seed=1), 20)
    assert task.examples("eval") == files.task(fits).examples("eval")


def test_coverage_is_checked_at_start_up(files, capsys):
    files.edit_table(lambda table: {key: text for key, text in table.items() if key != "c2:3"})
    with pytest.raises(UserError, match=r"is not the table that contexts\.meta\.json describes"):
        files.task()
    files.table.with_name("contexts.meta.json").unlink()
    with pytest.raises(UserError, match="lacks contexts for 1 of 6 conversations: 'c2:3'"):
        files.task()
    assert "only its keys can be checked" in capsys.readouterr().out
    assert len(files.task(missing_contexts="drop").examples("train")) == 5
    files.edit_table(lambda table: table | {"c2": "text"})
    with pytest.raises(UserError, match="'c2' holds 'text'"):
        files.task()


def test_a_table_from_other_conversations_is_refused(files):
    files.train.write_text(files.train.read_text().replace("c3 hears 2", "c3 hears more"))
    with pytest.raises(UserError, match="made from other conversations: conversation 'c3', turn 3"):
        files.task(missing_contexts="drop")


@pytest.mark.parametrize(
    "row",
    [
        {"id": "c0", "messages": messages("new")},
        {"id": "start", "messages": messages("c1", 2)},
        {"id": "sequel", "messages": messages("c1", 5)},
    ],
)
def test_the_task_refuses_a_conversation_on_both_sides(files, row):
    write_jsonl(files.eval, [files.rows[6], row])
    with pytest.raises(UserError, match=f"task.train_file also holds '{row['id']}',"):
        files.task()


def test_a_template_error_or_no_fitting_turn_is_named(files):
    def refusing(prompt):
        if prompt[-1]["content"] == "c1 asks 2":
            raise UserError("the template refused")
        return True

    with pytest.raises(UserError, match="conversation 'c1', turn 2: the template refused"):
        files.task(refusing)
    with pytest.raises(UserError, match=r"no turn of 'c0'.* is within the prompt limit"):
        files.task(lambda prompt: False)

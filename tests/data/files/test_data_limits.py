"""JSON is read through a window, and input that cannot fit in memory is refused before the memory is spent."""

import base64
import gzip
import json
import os
import random
import resource
import threading
from types import SimpleNamespace

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from oneloop import UserError
from oneloop.data.files import json_rows, sizes, text_lines
from oneloop.data.files.sources import read_rows
from oneloop.runtime import device
from oneloop.tasks.goals import split
from oneloop.tasks.goals.conversations import read_conversations

BUDGET = 300_000
ROW_LIMIT = 2000
TOO_MANY = r"its rows need more than .* such as \[:100000\]"
TINY = '{"prompt": "a"}'


@pytest.fixture
def write(tmp_path):
    def file(name, text, encoding="utf-8"):
        content = text.encode(encoding)
        (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
        return str(tmp_path / name)

    return file


@pytest.fixture
def small_budget(monkeypatch):
    monkeypatch.setattr(sizes, "MIN_BUDGET", 0)
    monkeypatch.setattr(sizes, "memory_left", lambda: BUDGET / sizes.SHARE)


@pytest.fixture
def small_rows(monkeypatch):
    for module in (text_lines, json_rows, sizes):
        monkeypatch.setattr(module, "MAX_ROW_CHARACTERS", ROW_LIMIT)
    for module in (text_lines, sizes):
        monkeypatch.setattr(module, "BLOCK_CHARACTERS", 100)
    monkeypatch.setattr(json_rows, "_WINDOW", ROW_LIMIT + 16)


def count(source):
    return sum(1 for _ in read_rows(source))


def outcome(source):
    try:
        return list(read_rows(source))
    except UserError as error:
        return str(error)


def random_document(rng):
    """Its text as an array, its text in the layout drawn, and the line of each row."""

    def value(depth):
        if depth < 3 and rng.random() < 0.3:
            return rng.choice([[value(depth + 1), value(depth + 1)], {"a": value(depth + 1)}, [], {}])
        text = "".join(rng.choices('x,"\\\n {}[]é😀\u2028\ufeff', k=rng.randrange(20)))
        return rng.choice([text, text, None, True, -12345, 1.5e-30, float("-inf")])

    def space():
        return "".join(rng.choices(" \n\t", k=rng.choice([0, 0, 1, 12])))

    is_array = rng.random() < 0.7
    text, parts, lines = space() + "[" * is_array, [], []
    for number in range(rng.randint(1, 5)):
        indent = rng.choice([None, 0, 2]) if is_array or number else 2
        parts.append(json.dumps({"a": value(0), "b": value(0)}, indent=indent, ensure_ascii=rng.random() < 0.5))
        text += space() + ("," + space()) * (is_array and number > 0)
        lines.append(text.count("\n") + 1)
        text += parts[-1]
    text += space() + "]" * is_array + space()
    return text if is_array else f"[{','.join(parts)}]", text, lines


def test_a_tiny_window_gives_the_rows_of_json_loads(write, monkeypatch):
    rng = random.Random(0)
    for _ in range(400):
        monkeypatch.setattr(text_lines, "BLOCK_CHARACTERS", rng.randint(1, 30))
        array, text, lines = random_document(rng)
        saved = text.replace("\n", rng.choice(["\n", "\r\n", "\r", "\n\ufeff\ufeff"]))
        file = write(rng.choice(["a.json", "a.json.gz"]), saved, rng.choice(["utf-8-sig", "utf-16"]))
        origins = [f"{file}, line {line} (row {number})" for number, line in enumerate(lines, 1)]
        assert list(read_rows(file)) == list(zip(origins, json.loads(array), strict=True))


def test_a_tiny_window_gives_the_same_messages(write, monkeypatch):
    rng, refused = random.Random(1), 0
    for _ in range(400):
        text = random_document(rng)[1]
        start = rng.randrange(len(text))
        file = write("a.json", text[:start] + rng.choice(["", *'"x,]}']) + text[start + rng.choice([0, 1, 1000]) :])
        monkeypatch.setattr(text_lines, "BLOCK_CHARACTERS", 10_000)
        whole = outcome(file)
        monkeypatch.setattr(text_lines, "BLOCK_CHARACTERS", rng.randint(1, 30))
        assert outcome(file) == whole
        refused += isinstance(whole, str)
    assert refused > 200


def test_a_slice_reads_no_further_than_its_rows(write):
    file = write("a.json.gz", "[" + f"{TINY}," * 10_000 + "\0")
    assert count(f"{file}[:100]") == 100
    assert "line 1: this line holds a NUL byte" in outcome(file)


@pytest.mark.parametrize(
    ("start", "filling", "message"),
    [
        ('{"a": "', "x", r"line 2 \(row 2\): a row may hold"),
        ('{"a": "', "\\u00e9", r"line 2 \(row 2\): a row may hold"),
        ('{"a": [', "-Infinity,\n", r"line 2 \(row 2\): a row may hold"),
        ('{"a": ', " ", r"line 2 \(row 2\): a row may hold"),
        ('{"a": x', "x", r"line 2 \(row 2\): not JSON .* column 7"),
        ("", " ", "line 2: white space goes on"),
        (f"{TINY}]", "\n", "white space goes on"),
    ],
)
def test_an_endless_row_is_refused_without_reading_to_its_end(write, small_rows, start, filling, message):
    file = write("a.json", f"[{TINY},\n{start}{filling * 2 * ROW_LIMIT}\0")
    with pytest.raises(UserError, match=f"a.json.*{message}"):
        count(f"{file}[:9]")


def test_a_row_in_an_array_may_reach_the_limit(write, small_rows):
    longest = {"a": "x" * (ROW_LIMIT - len('{"a": ""}'))}
    assert count(write("a.json", json.dumps([longest] * 3))) == 3
    assert "(row 2): a row may hold" in outcome(write("a.json", json.dumps([longest, {"ab": longest["a"]}])))


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.csv.gz"])
def test_endless_blank_lines_are_refused(write, small_rows, small_budget, name):
    assert f"{name}: white space goes on" in outcome(write(name, "\n" * 100 * ROW_LIMIT + "."))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", f"{TINY}\n" * 1000),
        ("a.json.gz", json.dumps([{"prompt": "a"}] * 1000, indent=2)),
        ("long.json.gz", json.dumps([{"prompt": "a" * 40_000}] * 10)),
        ("a.csv", "prompt\n" + "a\n" * 1000),
        ("quoted.tsv.gz", "prompt\n" + '"a\nb"\n' * 1000),
    ],
    ids=lambda value: value[:13],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_large_file_is_refused_before_its_first_row_and_a_slice_is_not(write, small_budget, name, text, encoding):
    file = write(name, text, encoding)
    with pytest.raises(UserError, match=f"{name}: {TOO_MANY}"):
        next(read_rows(file))
    assert count(f"{file}[:5]") == count(f"{file}[-5:]") == 5
    with pytest.raises(UserError, match=rf"{name}\[1:\]: {TOO_MANY}"):
        count(f"{file}[1:]")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("cells.csv", "a,b\n" + ('x,"' + "line\n" * 15_000 + '"\n') * 2),
        ("blank.csv", "a,b\nx,y\n" + ",\n\n" * 5000 + "x,y\n"),
        ("escapes.json", json.dumps([{"a": "語" * 30_000}] * 2)),
        ("indented.json", json.dumps([{"a": [0] * 2000}] * 2, indent=40)),
        ("keys.json", json.dumps([{"a": '{"a": 1}' * 2000, "b": ["a"] * 2000}] * 2)),
    ],
    ids=lambda value: value[:13],
)
def test_a_file_that_only_looks_large_is_read(write, small_budget, name, text):
    assert count(write(name, text)) == count(write(name, text, "utf-32")) == 2


def test_the_start_of_a_file_speaks_for_the_rest_unless_it_may_pack_better(write, small_budget, monkeypatch):
    monkeypatch.setattr(sizes, "SAMPLE_CHARACTERS", 1000)
    noise = base64.b85encode(random.Random(0).randbytes(100_000)).decode()
    assert count(write("a.jsonl.gz", json.dumps({"a": "x" * 70_000 + noise}))) == 1
    monkeypatch.setattr(sizes, "_json_counts", lambda blocks: [(next(blocks), 1, sizes.BLOCK_CHARACTERS)])
    with pytest.raises(UserError, match=TOO_MANY):
        next(read_rows(write("a.jsonl", json.dumps({"a": "x" * 2 * BUDGET}))))


def test_a_pipe_is_read_once(tmp_path, small_budget):
    os.mkfifo(pipe := tmp_path / "a.json")
    threading.Thread(target=pipe.write_text, args=(f"[{TINY}]",), daemon=True).start()
    assert count(str(pipe)) == 1


def test_parquet_is_refused_by_its_metadata_or_else_by_its_rows(tmp_path, small_budget):
    file = tmp_path / "a.parquet"
    for prompts in (["a"] * 1000, [str(n) * 40_000 for n in range(10)]):
        pq.write_table(pa.table({"prompt": prompts}), file)
        with pytest.raises(UserError, match=f"^{file}: {TOO_MANY}"):
            next(read_rows(str(file)))
        assert count(f"{file}[:5]") == 5
    pq.write_table(pa.table({"prompt": ["a" * 20_000] * 512}), file)  # stored once, in a dictionary
    before, rows = pa.total_allocated_bytes(), read_rows(str(file))
    next(rows)
    assert pa.total_allocated_bytes() - before < 200 * 20_000
    with pytest.raises(UserError, match=TOO_MANY):
        list(rows)


def test_rows_that_take_more_than_their_text_are_refused(write, small_budget, monkeypatch):
    rows = read_rows(write("a.jsonl", f"{TINY}\n" * 100))
    next(rows)
    monkeypatch.setattr(sizes, "memory_left", lambda: BUDGET / 10)
    with pytest.raises(UserError, match=TOO_MANY):
        list(rows)


def test_prepare_streams_a_source_that_could_not_be_held(write, small_budget):
    rows = ({"id": str(n), "messages": [{"role": "user", "content": str(n)}]} for n in range(1000))
    file = write("a.jsonl", "\n".join(map(json.dumps, rows)))
    assert split._filter_conversations(file, split.PrepareConfig(min_turns=2))[1]["with too few turns"] == 1000
    with pytest.raises(UserError, match=TOO_MANY):
        read_conversations(file)


@pytest.mark.parametrize(
    ("group", "limits", "cap", "left"),
    [
        ("0::/", {"memory.max": "max"}, resource.RLIM_INFINITY, 4000 - 100),
        ("0::/job/step", {"job/memory.max": "2000", "job/step/memory.max": "max"}, 9000, 1000 - 100),
        ("4:memory:/job\n0::/", {"memory/memory.limit_in_bytes": "3000"}, 9000, 1500 - 100),
        ("", {}, 1000, 1000 - 300),
    ],
)
def test_memory_left_is_the_least_of_all_limits(tmp_path, monkeypatch, group, limits, cap, left):
    for name, text in {"own": group, **limits}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(device, "CGROUPS", tmp_path)
    monkeypatch.setattr(device, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=8000))
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: SimpleNamespace(rss=150, shared=50, vms=300))
    monkeypatch.setattr(resource, "getrlimit", lambda _: (cap, cap))
    assert sizes.memory_left() == left

"""Every format, saved in every usual way, gives the rows that were written."""

import csv
import gzip
import io
import json
import random
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pydantic import TypeAdapter, ValidationError

from oneloop import UserError
from oneloop.data.files.sources import DataSource, read_rows
from oneloop.settings import yaml_text
from oneloop.tasks.sudoku.config import SudokuConfig
from oneloop.tasks.sudoku.task import SudokuTask
from tests.support.runs import write_jsonl

ROWS = [{"prompt": 'Café, "noir"; two\nlines\u2028😀', "answer": "007"}, {"prompt": "NA", "answer": "1.50"}]
NUMBERED = [{"n": n} for n in range(200)]
LIMIT = 16 * 1024 * 1024


def table(rows, delimiter=",", **options):
    text = io.StringIO()
    writer = csv.DictWriter(text, rows[0], delimiter=delimiter, lineterminator="\n", **options)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


LAYOUTS = {
    "lines.jsonl": lambda rows: "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows),
    "lines.json": lambda rows: "\n\n".join(json.dumps(row) for row in rows),
    "spread.jsonl": lambda rows: "\n".join(json.dumps(row, indent=2) for row in rows),
    "array.json": json.dumps,
    "indented.JSON": lambda rows: json.dumps(rows, indent=2, ensure_ascii=False),
    "commas.csv": table,
    "semicolons.csv": lambda rows: table(rows, ";"),
    "quoted.csv": lambda rows: table(rows, ";", quoting=csv.QUOTE_ALL),
    "tabs.tsv": lambda rows: table(rows, "\t"),
}
SAVINGS = {
    "plain": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-be"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank rows": lambda text: f"\n \n{text}\n\n".encode(),
    "gzip": lambda text: gzip.compress(text.encode("utf-8-sig")),
}


@pytest.fixture
def read(tmp_path):
    def rows(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return values(tmp_path / name)

    return rows


def values(source):
    return [row for _, row in read_rows(str(source))]


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_way_to_save_gives_the_same_rows(read, name):
    for saving, save in SAVINGS.items():
        assert read(name + ".gz" * (saving == "gzip"), save(LAYOUTS[name](ROWS))) == ROWS, saving


@pytest.mark.parametrize(
    "text",
    [
        " Prompt ,FINAL  Answer\nhi,007\n",
        "prompt, final_answer\nhi, 007\n",
        "sep=;\nprompt;final_answer\nhi;007\n",
        ",,\nprompt,final_answer,\n,,\nhi,007,\n",
        ",prompt,final_answer\n0,hi,007\n",
    ],
)
def test_spreadsheet_habits(read, text):
    assert read("a.csv", text) == [{"prompt": "hi", "final_answer": "007"}]


def test_empty_cells_long_cells_and_single_columns(read):
    assert read("a.csv", f"a,b\n{'x' * 200_000},\n") == [{"a": "x" * 200_000, "b": None}]
    assert read("a.tsv", "prompt\none, two\n") == [{"prompt": "one, two"}]


def test_random_rows_survive_every_layout(read):
    rng = random.Random(0)
    for _ in range(300):
        rows = [
            {name: "x" + "".join(rng.choices(',;\t|"\n\\ {}[]0é😀\u2028\x0c', k=rng.randrange(8))) for name in "abc"}
            for _ in range(rng.randint(1, 4))
        ]
        name, save = rng.choice(list(LAYOUTS)), rng.choice(list(SAVINGS.values()))
        assert read(name, save(LAYOUTS[name](rows))) == rows


def test_random_damage_gives_rows_or_a_message_with_the_file(read):
    rng, refused = random.Random(1), 0
    for _ in range(600):
        name = rng.choice(list(LAYOUTS))
        content = bytearray(rng.choice(list(SAVINGS.values()))(LAYOUTS[name](ROWS)))
        start = rng.randrange(len(content))
        content[start : start + rng.choice([0, 1, 1000])] = rng.randbytes(rng.randrange(3))
        try:
            json.dumps(read(name, content), ensure_ascii=False).encode()
        except UserError as error:
            assert name in str(error)
            refused += 1
    assert refused > 200


BAD = {
    "syntax": ("a.jsonl", '{"a": 1}\n\n{"a": }\n', "line 3: not JSON"),
    "no object": ("a.jsonl", '{"a": 1}\n"text"\n', "line 2: a row must be a JSON object"),
    "two on a line": ("a.jsonl", '{"a": 1}{"a": 2}\n', "line 1: text follows"),
    "key twice": ("a.jsonl", '{"a": 1, "a": 2}\n', "line 1: the key 'a' appears twice"),
    "surrogate": ("a.jsonl", '{"a": 1}\n{"a": [{"b": "\\ud83d"}]}\n', "line 2: .* surrogate"),
    "escaped NUL": ("a.jsonl", '{"a": "\\u0000"}\n', "line 1: .* NUL"),
    "NUL": ("a.csv", "a\nb\nc\0\n", "line 3: .* NUL"),
    "code page": ("a.csv", "a\nb\ncafé\n".encode("cp1252"), "line 3: .* UTF-8"),
    "in an array": ("a.json", '[\n{"a": 1},\n{"a":\n oops}]', r"line 3 \(row 2\): not JSON .* line 2 of the row"),
    "open array": ("a.json", '[\n{"a": 1},\n', "line 3: the array must end"),
    "extra cell": ("a.csv", 'a,b\n"x\ny",1\nx,y,2\n', "line 4: its 3 cells"),
    "unnamed cell": ("a.csv", "a,b,\nx,y,2\n", "line 2: its 3 cells"),
    "missing cell": ("a.csv", "\na,b\nx\n", "line 3: its 1 cells .* line 2"),
    "open quote": ("a.csv", 'a,b\nx,"y\nz,1\n', "line 2: the quotes"),
    "column twice": ("a.csv", "a, A\n1,2\n", "line 1: 2 columns are named 'a'"),
    "header twice": ("a.csv", "a,b\n1,2\na,b\n", "line 3: .* repeats the header"),
    "cut gzip": ("a.jsonl.gz", gzip.compress(b'{"a": 1}\n')[:-6], "cut short"),
    "no Parquet": ("a.parquet", "a,b\n", "cannot be read as Parquet"),
    "suffix": ("a.xlsx", "PK", "must end in one of"),
    "very deep": ("a.jsonl", '{"a": ' + "[" * 100_000 + "]\n", "line 1: .* 32 levels"),
}


@pytest.mark.parametrize("case", BAD)
def test_a_bad_row_is_named(read, case):
    name, content, message = BAD[case]
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        read(name, content)


def test_nesting_limit(read):
    assert read("a.jsonl", '{"a":' * 32 + "1" + "}" * 32)
    with pytest.raises(UserError, match="32 levels"):
        read("a.jsonl", '{"a":' * 33 + "1" + "}" * 33)


def test_size_limit_is_per_row(read):
    half = "x" * (LIMIT // 2)
    assert len(read("a.json", json.dumps([{"a": half}] * 3))) == 3
    for name, content in {
        "a.jsonl": f'\n{{"a": "{half}{half}"}}',
        "a.json": f'[\n{{"a": "{half}",\n"b": "{half}"}}]',
        "a.csv": f'a\n"{half}\n{half}"',
    }.items():
        with pytest.raises(UserError, match=r"line 2.*16,777,216 characters"):
            read(name, content)


def test_slices_are_pythons(tmp_path):
    file, rng = write_jsonl(tmp_path / "a.jsonl", NUMBERED), random.Random(0)
    for _ in range(60):
        start, stop = (rng.choice([None, 0, rng.randint(-250, 250), rng.randint(-250, 250)]) for _ in range(2))
        assert values(f"{file}[{start}:{stop}]".replace("None", "")) == NUMBERED[start:stop]
    assert values(f"{file}[:90%]") == NUMBERED[:180]
    assert values(f"{file}[90%:]") == values(f"{file}[-10%:]") == NUMBERED[180:]
    assert next(read_rows(f"{file}[33:163]"))[0] == f"{file}, line 34"


def test_parquet(tmp_path):
    pq.write_table(pa.Table.from_pylist(ROWS), file := tmp_path / "a.parquet")
    assert values(file) == ROWS
    assert list(read_rows(f"{file}[1:]")) == [(f"{file}, row 2", ROWS[1])]


def test_data_sets_by_subset_split_and_slice(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    (folder := tmp_path / "set").mkdir()
    write_jsonl(folder / "a.jsonl", NUMBERED)
    write_jsonl(folder / "b.jsonl", ROWS)
    subsets = [
        {"config_name": "default", "data_files": [{"split": "train", "path": "a.jsonl"}]},
        {"config_name": "other", "data_files": [{"split": "test", "path": "b.jsonl"}]},
    ]
    (folder / "README.md").write_text(f"---\n{yaml_text.dump({'configs': subsets})}---\n")
    assert values(f"{folder}:train[33:163]") == NUMBERED[33:163]
    assert values(f"{folder}:other:test") == ROWS
    with pytest.raises(UserError, match=r"set:valid .*train"):
        values(f"{folder}:valid")
    datasets.DatasetDict(test=datasets.Dataset.from_list(ROWS)).save_to_disk(tmp_path / "saved")
    assert values(f"{tmp_path}/saved:test") == ROWS
    datasets.Dataset.from_list(ROWS).save_to_disk(tmp_path / "whole")
    assert values(f"{tmp_path}/whole:train") == ROWS
    for name, held in {"saved:train": "test", "whole:test": "train"}.items():
        with pytest.raises(UserError, match=f"{name}: no such split. It has {held}"):
            values(f"{tmp_path}/{name}")


def test_a_missing_library_is_named(monkeypatch, read):
    monkeypatch.setitem(sys.modules, "datasets", None)
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(UserError, match="pip install datasets"):
        values("owner/name:train")
    with pytest.raises(UserError, match="pip install pyarrow"):
        read("a.parquet", "")


def test_a_source_is_found_beside_its_config(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", ROWS)
    (tmp_path / "set").mkdir()

    def resolve(text):
        return TypeAdapter(DataSource).validate_python(yaml_text.parse(text, "config", tmp_path))

    assert resolve("a.jsonl[33:163]") == f"{tmp_path}/a.jsonl[33:163]"
    assert resolve("set:train[:5]") == f"{tmp_path}/set:train[:5]"
    assert resolve("owner/name:main:test[:5]") == "owner/name:main:test[:5]"
    for text, message in {
        "owner/b.jsonl": "not in the working directory",
        "owner/name": "needs its split",
        "a.jsonl[1:9:2]": "A slice is written",
        "a.jsonl:train": "has no splits",
        "set": "is a folder",
    }.items():
        with pytest.raises(ValidationError, match=message):
            resolve(text)


def test_puzzle_files_are_decoded_like_data_files(tmp_path):
    file = tmp_path / "puzzles.txt"
    for save in SAVINGS.values():
        file.write_bytes(save("# one puzzle\n1234/3412/2143/4..1\n"))
        task = SudokuTask(SudokuConfig(name="sudoku", size=4, train_file=str(file), eval_puzzles=0), 0)
        assert task.puzzles["train"] == {"1234341221434001": "1234341221434321"}

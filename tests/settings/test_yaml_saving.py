"""Configs as editors and other programs write them."""

import json

import pytest

from oneloop import UserError
from oneloop.settings import yaml_text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_windows_files_hold_the_same_settings(tmp_path, encoding):
    (file := tmp_path / "a.yaml").write_bytes("lr: 2e-6\r\nname: 007\r\ntext: café\r\n".encode(encoding))
    assert yaml_text.read(file) == {"lr": 0.000002, "name": "007", "text": "café"}


def test_escaped_emoji_are_whole_and_half_of_one_is_refused():
    assert yaml_text.parse(json.dumps({"text": "😀"}), "a.yaml") == {"text": "😀"}
    with pytest.raises(UserError, match=r"a\.yaml"):
        yaml_text.parse(json.dumps({"text": "\ud83d"}), "a.yaml")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a:\n\tb: 1\n", "Line 2 has a tab"),
        ("a:\xa01\nb: 2\n", "Line 1 has a no-break space"),
        ("a: 1\na: 2\n", "line 2: duplicate key 'a'"),
    ],
)
def test_a_slip_is_named(text, message):
    with pytest.raises(UserError, match=message):
        yaml_text.parse(text.encode(), "a.yaml")


def test_a_merged_key_that_is_overridden_is_no_duplicate():
    text = "phases: [{train: &a {lr: 1}}, {train: &b {<<: *a, lr: 2}}]\ntrain: {<<: *b}"
    assert yaml_text.parse(text, "a.yaml")["train"] == {"lr": 2}

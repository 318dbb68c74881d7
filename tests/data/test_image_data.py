"""Images in rows and in files: the forms that are read, and what is said of the others."""

import base64
import io
import json
import os
import random
import struct

import datasets
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image, ImageDraw, ImageOps

from oneloop import UserError
from oneloop.data.image_rows import ImageExampleFile
from oneloop.runtime import ranks
from oneloop.runtime.image_files import ImageFile, ImageTempFile
from tests.support.runs import write_jsonl
from tests.support.vision import picture


def encoded(image, kind="PNG", **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def user(*parts):
    return [{"role": "user", "content": [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]}]


ONE, TWO = encoded(picture(1)), encoded(picture(2))
INLINE = f"data:image/png;base64,{base64.b64encode(ONE).decode()}"
BARE = {"type": "image"}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "in here").mkdir()
    (tmp_path / "in here/1.png").write_bytes(ONE)
    (tmp_path / "2.png").write_bytes(TWO)
    return tmp_path


def read(source, **columns):
    """Each example's text, and its images' bytes."""
    examples = ImageExampleFile(str(source), columns).examples
    texts = [e.prompt if isinstance(e.prompt, str) else "|".join(m["content"] for m in e.prompt) for e in examples]
    return [(text, [file.read() for file in e.images or ()]) for text, e in zip(texts, examples, strict=True)]


@pytest.mark.parametrize(
    ("row", "text", "images"),
    [
        ({"prompt": "Hm?", "image": "in here/1.png"}, "Hm?", [ONE]),
        ({"prompt": "Hm?", "Image": " in here\\1.png "}, "Hm?", [ONE]),
        ({"prompt": "Hm?", "image": ["2.png"], "images": None}, "Hm?", [TWO]),
        ({"prompt": "Hm?", "images": '["2.png", "in here/1.png"]'}, "Hm?", [TWO, ONE]),
        ({"prompt": "Hm?", "image": {"bytes": None, "path": "2.png"}}, "Hm?", [TWO]),
        ({"prompt": "Hm?", "image": INLINE}, "Hm?", [ONE]),
        ({"prompt": "Hm?", "image": "file://FOLDER/in%20here/1.png"}, "Hm?", [ONE]),
        ({"prompt": "Hm?", "image": "", "images": []}, "Hm?", []),
        ({"prompt": "An <image> tag", "image": None}, "An <image> tag", []),
        ({"prompt": "", "image": "2.png"}, "<image>", [TWO]),
        ({"prompt": "Is <image> <image>?", "images": ["2.png", "2.png"]}, "Is <image> <image>?", [TWO, TWO]),
        ({"conversations": [{"from": "human", "value": "<image>\nHm?"}], "image": "2.png"}, "<image>\nHm?", [TWO]),
        ({"instruction": "Hm?", "output": "Yes", "image": "2.png"}, "Hm?", [TWO]),
        ({"prompt": user("A", BARE, "B"), "image": "2.png"}, "A<image>B", [TWO]),
        ({"prompt": user(BARE | {"image": "2.png"}, BARE), "image": INLINE}, "<image><image>", [TWO, ONE]),
        ({"messages": user({"type": "image_url", "image_url": {"url": INLINE}}, "Hm?")}, "<image>Hm?", [ONE]),
        ({"messages": json.dumps(user(BARE | {"path": "2.png"}))}, "<image>", [TWO]),
        ({"messages": user(BARE | {"base64": INLINE.partition(",")[2]})}, "<image>", [ONE]),
    ],
)
def test_the_forms_of_a_row(folder, row, text, images):
    row = json.loads(json.dumps(row).replace("FOLDER", str(folder)))
    assert read(write_jsonl(folder / "rows.jsonl", [row])) == [(text, images)]


def test_turns_behind_the_answer_take_their_images_along(folder):
    said = [{"role": "assistant", "content": "Yes"}], [{"role": "assistant", "content": "No", "weight": 0}]
    row = {"messages": [*user(BARE), *said[0], *user(BARE), *said[1]], "images": ["2.png", "in here/1.png"]}
    assert read(write_jsonl(folder / "rows.jsonl", [row])) == [("<image>", [TWO])]


def test_columns_can_be_renamed_to_image_and_away_from_it(folder):
    file = write_jsonl(folder / "rows.jsonl", [{"prompt": "Hm?", "image": "python:3", "meta": {"photo": "2.png"}}])
    assert read(file, docker="image") == [("Hm?", [])]
    assert read(file, image="meta.photo") == [("Hm?", [TWO])]


@pytest.mark.parametrize("result", [[{"image": "nginx:1"}], {"type": "image", "url": "https://localhost/1.png"}])
def test_a_tools_json_is_no_image(folder, result):
    file = write_jsonl(folder / "rows.jsonl", [{"messages": [*user("Hm?"), {"role": "tool", "content": result}]}])
    assert read(file) == [(f"Hm?|{json.dumps(result)}", [])]


def test_a_renamed_column_keeps_no_base64(folder, capsys):
    rows = [{"chat": user(BARE | {"url": INLINE, "max_pixels": 9})}, {"chat": user("An <image>"), "image": None}]
    ranks.PRINTED_ONCE.clear()
    first, _ = ImageExampleFile(str(write_jsonl(folder / "rows.jsonl", rows)), {"messages": "chat"}).examples
    assert "base64" not in repr(first.info) and first.images[0].read() == ONE
    said = capsys.readouterr().out
    assert "`max_pixels` has no effect" in said and "its row has no image" in said


def test_a_table_of_paths(folder):
    (folder / "rows.csv").write_text("\ufeffPrompt;Image\r\nHm?;2.png\r\nAnd?;\r\n")
    assert read(folder / "rows.csv") == [("Hm?", [TWO]), ("And?", [])]


@pytest.mark.parametrize("cell", [lambda own: own, lambda own: {"bytes": own, "path": "gone.png"}], ids=["raw", "hub"])
def test_bytes_in_parquet_leave_the_rows(folder, monkeypatch, cell):
    monkeypatch.setattr("tempfile.tempdir", str(folder / "in here"))
    rows = [{"prompt": "A", "images": [cell(ONE), cell(TWO)], "mask": b"kept"}, {"prompt": "B", "images": None}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file := folder / "rows.parquet")
    assert read(file) == [("A", [ONE, TWO]), ("B", [])]
    info = ImageExampleFile(str(file), {}).examples[0].info
    assert info["mask"] == b"kept" and all(isinstance(own, ImageFile) for own in info["images"])
    assert os.listdir(folder / "in here") == ["1.png"]  # noqa: PTH208


def test_a_data_url_leaves_its_row_too(folder):
    (example,) = ImageExampleFile(
        str(write_jsonl(folder / "r.jsonl", [{"prompt": INLINE, "image": INLINE}])), {}
    ).examples
    assert example.prompt == INLINE and example.info["image"] is example.images[0]


def test_parts_in_parquet_have_each_others_keys(folder):
    rows = [{"messages": user("A", BARE | {"image": {"bytes": ONE}})}, {"messages": user("B")}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file := folder / "rows.parquet")
    assert read(file) == [("A<image>", [ONE]), ("B", [])]


def test_a_data_set_gives_its_bytes_undecoded(folder):
    features = datasets.Features(prompt=datasets.Value("string"), images=datasets.List(datasets.Image()))
    cells = [[{"bytes": ONE, "path": None}, {"bytes": b"damaged", "path": None}]]
    datasets.Dataset.from_dict({"prompt": ["A"], "images": cells}, features).save_to_disk(folder / "set")
    assert read(f"{folder / 'set'}:train") == [("A", [ONE, b"damaged"])]


def test_a_nodes_ranks_share_one_temporary_file(monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    first, second = ImageTempFile(label := str(random.random())), ImageTempFile(label)
    files = [ImageFile("", temp_file, temp_file.add(own)) for own in (ONE, TWO) for temp_file in (first, second)]
    first.unlink()
    assert os.fstat(first.descriptor).st_ino == os.fstat(second.descriptor).st_ino and not first.path.exists()
    assert [file.read() for file in files] == [ONE, ONE, TWO, TWO]


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"prompt": "Hm?", "image": "https://localhost/1.png"}, "is a URL"),
        ({"prompt": user({"type": "image_url", "image_url": {"url": "s3://bucket/1.png"}})}, "is a URL"),
        ({"prompt": user({"type": "image", "image": ["2.png", "2.png"]})}, "several images"),
        ({"prompt": "Hm?", "image": 7}, "task.columns"),
        ({"prompt": "Hm?", "image": "2.png", "images": ["2.png"]}, "both"),
        ({"prompt": "<image><image>", "image": "2.png"}, "2 times, for 1 image"),
        ({"prompt": user(BARE, "Hm?")}, "1 image parts that name no image, and the row has 0"),
        ({"prompt": user(BARE), "images": ["2.png", "2.png"]}, "the row has 2"),
        ({"messages": [*user("Draw"), {"role": "assistant", "content": [BARE]}], "image": "2.png"}, "only a user's"),
        ({"prompt": "Hm?", "image": INLINE[:-3]}, "base64"),
        ({"prompt": user({"type": "video", "video": "1.mp4"})}, "text parts"),
    ],
)
def test_a_row_that_is_refused(folder, row, words):
    with pytest.raises(UserError, match=rf"rows.jsonl, line 2.*{words}"):
        read(write_jsonl(folder / "rows.jsonl", [{"prompt": "Fine"}, row]))


def flag():
    """Red at the top left, on white."""
    image = Image.new("RGB", (48, 32), "white")
    ImageDraw.Draw(image).rectangle((0, 0, 15, 15), "red")
    return image


def turned(orientation, undone_by, kind="JPEG"):
    (exif := Image.Exif())[0x0112] = orientation
    return encoded(flag().transpose(undone_by), kind, exif=exif, quality=100)


def cut_out(mode="RGBA"):
    """What is transparent is black underneath."""
    image = Image.new("RGBA", (48, 32), (0, 0, 0, 0))
    ImageDraw.Draw(image).rectangle((0, 0, 15, 15), "red")
    return image.convert(mode)


@pytest.mark.parametrize(
    "saved",
    [
        lambda: turned(6, Image.Transpose.ROTATE_90),
        lambda: turned(8, Image.Transpose.ROTATE_270, "WEBP"),
        lambda: turned(3, Image.Transpose.ROTATE_180, "PNG"),
        lambda: turned(2, Image.Transpose.FLIP_LEFT_RIGHT),
        lambda: encoded(flag().convert("CMYK"), "JPEG", quality=100),
        lambda: encoded(flag().convert("CMYK"), "TIFF"),
        lambda: encoded(cut_out()),
        lambda: encoded(cut_out(), "WEBP", lossless=True),
        lambda: encoded(cut_out(), "GIF"),
        lambda: encoded(flag(), "MPO", save_all=True, append_images=[picture(0)], quality=100),
        lambda: encoded(flag(), "JPEG", progressive=True, quality=100) + b"a video, as in a motion photo",
    ],
)
def test_an_image_is_read_as_it_looks(tmp_path, saved):
    (tmp_path / "photo.jpg").write_bytes(saved())
    seen = ImageFile(str(tmp_path / "photo.jpg")).open()
    assert (seen.mode, seen.size) == ("RGB", (48, 32))
    assert np.abs(np.asarray(seen, float) - np.asarray(flag())).mean() < 3


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_each_orientation_is_undone_once(tmp_path, orientation, kind):
    (exif := Image.Exif())[0x0112] = orientation
    picture(0).save(file := tmp_path / "photo", kind, exif=exif)
    seen, expected = ImageFile(str(file)).open(), ImageOps.exif_transpose(Image.open(io.BytesIO(file.read_bytes())))
    assert seen.tobytes() == expected.tobytes() == ImageOps.exif_transpose(seen).tobytes()


def test_a_tag_of_the_wrong_type_does_no_harm(tmp_path):
    """Orientation 6, and an XResolution that is text."""
    tags = struct.pack("<HHHIHH HHI4sI", 2, 0x0112, 3, 1, 6, 0, 0x011A, 2, 3, b"72", 0)
    flag().save(file := tmp_path / "photo.jpg", exif=b"Exif\0\0II*\0\x08\0\0\0" + tags)
    assert ImageFile(str(file)).open().size == (32, 48)


@pytest.mark.parametrize("name", ["scan.png", "scan.pgm"])
def test_16_bits_of_grey_are_scaled(tmp_path, name):
    Image.fromarray(np.array([[0, 0x8000, 0xFFFF]], np.uint16)).save(tmp_path / name)
    assert np.asarray(ImageFile(str(tmp_path / name)).open())[0, :, 0].tolist() == [0, 128, 255]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (lambda: b"", "is empty"),
        (lambda: ONE[:-200], "cut short"),
        (lambda: encoded(picture(0, (64, 64)), "JPEG")[:-500], "cut short"),
        (lambda: b"<html>Not found</html>", "none of JPEG"),
        (lambda: encoded(flag(), "EPS"), "none of JPEG"),
        (lambda: b"\0\0\0\x18ftypheic\0\0\0\0", "HEIC"),
        (lambda: b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (lambda: encoded(Image.new("F", (4, 4)), "TIFF"), "32 bits"),
        (lambda: b"P4 10000 9000\n", "over 89,000,000 pixels"),
        (lambda: b"P4 90000 90000\n", "over 89,000,000 pixels"),
    ],
)
def test_a_file_that_is_refused(tmp_path, content, words):
    (tmp_path / "1.png").write_bytes(content())
    with pytest.raises(UserError, match=rf"1\.png.*{words}"):
        ImageFile(str(tmp_path / "1.png")).open()


def test_what_is_no_small_file_is_not_read(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(1 << 40)
    for name, words in {"pipe": "not a file", "huge": "the limit", "": "not a file", "x" * 999: "too long"}.items():
        with pytest.raises(UserError, match=words):
            ImageFile(str(tmp_path / name)).open()

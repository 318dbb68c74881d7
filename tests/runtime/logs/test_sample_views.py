"""What the files of samples hold, and what TensorBoard shows of them."""

import html
import json
import random
import re

import pytest
from tensorboard import plugin_util
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.custom_scalar.layout_pb2 import Layout
from tensorboard.util.tensor_util import make_ndarray

from oneloop import UserError, read_samples
from oneloop.runtime.logs.logs import write_records
from tests.support.callers import TALK
from tests.support.ranks import ROOT
from tests.support.runs import NO_EXPORT, ROWS, read_jsonl, write_jsonl

HOSTILE = [
    "<script>alert(1)</script><img src=x onerror=alert(1)>",
    "</td></tr></table>\n\n# heading\n\n![picture](x) [link](javascript:alert(1)) **bold** ```\n<!-- comment",
    "if x < 1:\n    return '&amp;'",
    "| a | b |\n|---|---|\n\n<details>",
]


def as_the_browser_gets_it(board, tag):
    (event,) = board.Tensors(f"{tag}/text_summary")
    return plugin_util.markdown_to_safe_html(event.tensor_proto.string_val[0])


def text_of(cell):
    return html.unescape(re.sub(r"</?pre>", "", cell).replace("<br>", "\n")).replace("\xa0", " ")


def test_a_group_is_shown_as_the_loss_sees_it_and_all_text_stays_text(trial):
    run = trial(NO_EXPORT, {"objective": {"name": "routed", "mode": "dyme"}})
    write_jsonl(run.data, [{"prompt": text, "completion": HOSTILE[n - 1]} for n, text in enumerate(HOSTILE)])
    board = EventAccumulator(str(run.run().out / "tensorboard")).Reload()
    page = as_the_browser_gets_it(board, "samples")
    ours = {"h3", "p", "strong", "br", "table", "tbody", "tr", "th", "td", "pre"}
    assert set(re.findall(r"<(\w+)", page)) <= ours

    sections = page.split("<h3>")[1:]
    assert len(sections) == 4
    for section in sections:
        row = int(re.match(r"train.jsonl, line (\d)</h3>", section)[1]) - 1
        samples = [sample for sample in run.samples() if sample["source"] == f"train.jsonl, line {row + 1}"]
        prompt, reference = map(text_of, re.findall(r"</strong> (.*?)</p>", section))
        assert HOSTILE[row] in prompt and reference == HOSTILE[row - 1] == samples[0]["reference"]
        headings = [text_of(cell).strip() for cell in re.findall(r"<th>(.*?)</th>", section)]
        rows = [re.findall(r"<td>(.*?)</td>", line) for line in section.split("<tr>")[2:]]
        columns = dict(zip(headings, zip(*rows, strict=True), strict=True))
        samples.sort(key=lambda sample: -sample["reward"])
        assert columns["reward"] == columns["rewards/accuracy"] == tuple(f"{s['reward']:.4g}" for s in samples)
        assert columns["route"] == tuple(sample["route"] for sample in samples)
        if samples[0]["advantage"] is not None:
            assert columns["advantage"] == tuple(f"{sample['advantage']:.4g}" for sample in samples)
    assert "advantage" in page


def test_histograms_and_the_six_curves(trial):
    run = trial(NO_EXPORT, {"task": {"eval_file": {"easy": "train.jsonl"}}}).run()
    board = EventAccumulator(str(run.out / "tensorboard")).Reload()
    rewards = [sample["reward"] for sample in run.samples()]
    buckets = make_ndarray(board.Tensors("histograms/reward")[0].tensor_proto)  # Each has its edges and its count.
    assert (buckets[0, 0], buckets[-1, 1], buckets[:, 2].sum()) == pytest.approx((min(rewards), max(rewards), 16))
    lengths = make_ndarray(board.Tensors("eval_histograms/easy/length")[-1].tensor_proto)
    assert lengths[:, 2].sum() == len(ROWS) and lengths[-1, 1] == 12

    (event,) = board.Tensors("custom_scalars__config__")
    (category,) = Layout.FromString(event.tensor_proto.string_val[0]).category
    patterns = [chart.multiline.tag[0] for chart in category.chart]
    matches = [[tag for tag in board.Tags()["scalars"] if re.match(pattern, tag)] for pattern in patterns]
    assert [len(tags) for tags in matches] == [1] * 6 and matches[0] == ["eval/easy/reward"]


def test_an_episodes_history_is_stored_once(trial, tiny):
    long = {"task": {"least_turns": 12}, "rollout": {"turns": 12, "group_size": 2}, "train": {"prompts_per_step": 1}}
    run = trial(NO_EXPORT, TALK, long, model=tiny("qwen3")).run()
    stored = read_jsonl(run.out / "rollouts/step-1.jsonl")
    assert len(stored) == 24 and [line["turn"] for line in stored if "prompt" in line] == [0, 0]
    stored_ids = sum(len(line.get(key, ())) for line in stored for key in ("prompt_ids", "prompt_ids_added"))
    stored_ids += sum(len(line["completion_ids"]) for line in stored)
    assert stored_ids == sum(len(s["prompt_ids"] + s["completion_ids"]) for s in run.samples() if "ended" in s)


def random_turns(generator):
    """Episodes whose prompts go on from the last turn, rewrite some of it, or have no ids because of a secret."""
    for episode in range(3):
        history = []
        for turn in range(generator.randint(1, 5)):
            kept = history[: generator.choice([len(history), generator.randint(0, len(history))])]
            prompt = kept + generator.choices(range(97, 100), k=generator.randint(0, 3))
            completion = generator.choices(range(97, 100), k=generator.randint(0, 3))
            history = prompt + completion
            yield {
                "example_id": 0,
                "episode": episode,
                "turn": turn,
                "prompt": bytes(prompt).decode(),
                "completion": bytes(completion).decode(),
                "prompt_ids": generator.choice([prompt, prompt, None]),
                "completion_ids": generator.choice([completion, completion, None]),
                "teacher_prompt_ids": [0, *prompt],
            }


def test_what_is_written_is_read_back_whole(tmp_path):
    for seed in range(100):
        records = list(random_turns(random.Random(seed)))
        write_records(tmp_path / "samples.jsonl", records)
        assert list(read_samples(tmp_path / "samples.jsonl")) == records
    assert list(read_samples(write_jsonl(tmp_path / "of_a_release.jsonl", records))) == records


def test_a_stored_file_of_format_2_opens_whole():
    """`whole.jsonl` has the same samples as the trainer held them, which is format 1."""
    folder = ROOT / "tests/fixtures/samples-format-2"
    assert list(read_samples(folder / "stored.jsonl")) == read_jsonl(folder / "whole.jsonl")


def test_a_turn_without_the_turn_before_it_is_refused(tmp_path):
    line = {"example_id": 0, "episode": 0, "turn": 3, "prompt_kept": 5, "prompt_added": "x"}
    other = {"example_id": 0, "episode": 1, "turn": 2, "prompt": "a", "completion": "b"}
    for text in (json.dumps(line), json.dumps(other)[:-5], "[]"):
        (tmp_path / "samples.jsonl").write_text(f"{json.dumps(other)}\n{text}\n")
        with pytest.raises(UserError, match=r"samples\.jsonl, line 2"):
            list(read_samples(tmp_path / "samples.jsonl"))

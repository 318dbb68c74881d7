"""Runs with images: what they refuse before weights load, what they show, and how they resume."""

import functools
import io
import json
import random
import shutil

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from oneloop.models.loading import load_network
from oneloop.plan.prepare import prepare_run
from oneloop.settings.load import load_run
from tests.support import plain
from tests.support.kills import die_at
from tests.support.ranks import ROOT, Ranks
from tests.support.runs import NO_EXPORT, write_jsonl
from tests.support.vision import FIVE, ROWS, Stock, picture, with_pictures

pytestmark = pytest.mark.families


@pytest.fixture
def hollow(seeing, tmp_path):
    """Its file of weights is empty, so whatever is said of a run with it is said before they load."""

    def folder(name="Qwen3-VL"):
        own = shutil.copytree(seeing(name), tmp_path / f"hollow-{name}")
        (own / "model.safetensors").write_bytes(b"")
        return own

    return folder


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda file: file.unlink(), "is missing"),
        (lambda file: file.write_bytes(file.read_bytes()[:-99]), "cut short"),
        (lambda file: file.write_bytes(b"P4 10000 10000\n"), "pixels"),
        (lambda file: picture(0, (900, 2)).save(file), "aspect ratio"),
    ],
    ids=["missing", "damaged", "oversized", "thin"],
)
def test_a_bad_image_is_named_by_file_and_row(trial, hollow, spoil, words):
    run = with_pictures(trial(model=hollow()))
    spoil(run.folder / "pictures/2.png")
    run.attempt(world=2).refused("train.jsonl, line 4", words)


def test_an_image_of_too_many_tokens_is_refused_or_dropped(trial, seeing):
    run = with_pictures(trial(NO_EXPORT, {"rollout": {"max_prompt_tokens": 70}}, model=seeing("Qwen3-VL")), ROWS[1:3])
    run.attempt().refused("line 1", "task.processor_kwargs")
    assert all("images" not in sample for sample in run.run("task.overlong_prompts=drop").samples())


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("task.processor_kwargs={max_pixel: 1}", "Did you mean 'max_pixels'"),
        ("task.processor_kwargs={size: big}", "task.processor_kwargs"),
        ("task.chat_template=false", "only a chat template"),
        ("task.chat_template_kwargs={chat_template: '{{ messages }}'}", "writes 0 images"),
    ],
)
def test_settings_that_do_not_go_with_images(trial, hollow, override, words):
    with_pictures(trial(model=hollow())).attempt(override).refused(words)


@pytest.mark.parametrize("published_as", ["size", "max_pixels"])
def test_max_pixels_caps_an_images_tokens(trial, hollow, published_as):
    """Qwen2.5-VL's file has that key itself. 40 by 24 pixels become 24 by 8, and a token covers 8 by 8."""
    settings = json.loads((file := (model := hollow("Qwen2.5-VL")) / "preprocessor_config.json").read_text())
    if published_as == "max_pixels":
        file.write_text(json.dumps(settings | {"size": None, "min_pixels": 64, "max_pixels": 2048}))
    run = with_pictures(trial(model=model), ROWS[:1])
    assert "takes 3 tokens" in run.run("--dry-run", "task.processor_kwargs={max_pixels: 400}").output


def test_other_teachers_are_refused(trial, hollow, tiny):
    run, resized = with_pictures(trial({"objective": {"name": "distill"}}, model=hollow())), hollow("Qwen3-VL-MoE")
    settings = json.loads((file := resized / "preprocessor_config.json").read_text())
    file.write_text(json.dumps(settings | {"image_mean": [0.4] * 3}))
    for teacher, words in ((tiny(), "is none of"), (hollow("Gemma-3"), "another tokenizer"), (resized, "other tokens")):
        run.attempt(f"objective.teacher.path={teacher}").refused("the student's processor", words)


def test_a_tower_that_cannot_be_driven_is_refused(trial, hollow, published):
    with_pictures(trial(model=published("Mistral-3"))).attempt().refused("line 1", "Images work with", "task.columns")
    for file in (bare := hollow()).glob("*processor_config.json"):
        file.unlink()
    with_pictures(trial(model=bare)).attempt().refused("line 1", "no processor")


def test_a_tower_that_gives_nan_is_refused_before_training(trial, seeing, tmp_path):
    model = shutil.copytree(seeing("Qwen2.5-VL"), tmp_path / "model")
    weights = load_file(model / "model.safetensors")
    for name, weight in weights.items():
        if "patch_embed" in name:
            weight.fill_(torch.nan)
    save_file(weights, model / "model.safetensors", {"format": "pt"})
    with_pictures(trial(model=model)).attempt().refused("With an image, the logits of")


def test_to_a_text_model_they_are_ordinary_columns(trial):
    run = with_pictures(trial(NO_EXPORT, {"model": {"train_vision": True}}), [ROWS[0] | {"image": "gone.png"}]).run()
    assert "does not see the images in `image`" in run.output and "model.train_vision has no effect" in run.output
    assert run.samples()[0]["info"]["image"] == "gone.png" and "images" not in run.samples()[0]


def test_an_adapter_without_layers_in_the_tower_cannot_train_it(trial, seeing):
    first = with_pictures(trial({"model": {"lora": {"rank": 4}}}, model=seeing("SmolVLM"))).run()
    second = with_pictures(trial({"model": {"train_vision": True}}, model=first.out / "final"))
    second.attempt().refused("model.train_vision", "--merge")
    assert second.run("model.train_vision=false").metrics()[0]["rollout/logprob_gap"] < 1e-4


def test_the_processors_template_overrules_the_tokenizers(trial, seeing, tmp_path):
    """Qwen2.5-VL is published with one for text in its tokenizer's files."""
    folder = shutil.copytree(seeing("Qwen2.5-VL"), tmp_path / "model")
    template = folder / "chat_template.jinja"
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template.read_text()}))
    template.write_text("{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}")
    ours, usual = (with_pictures(trial(NO_EXPORT, model=own)).run() for own in (folder, seeing("Qwen2.5-VL")))
    assert ours.samples() == [
        s | {"images": o["images"]} if "images" in s else s
        for s, o in zip(usual.samples(), ours.samples(), strict=True)
    ]


@pytest.mark.parametrize("name", ["SmolVLM", "Qwen3-VL", "Gemma-3"])
def test_the_spelling_of_an_image_token_stays_text(trial, seeing, name):
    spelled = "<image> <|image_pad|>\ufdd10\ufdd1 <start_of_image> <image_soft_token>"
    parts = [{"type": "text", "text": spelled}, {"type": "image"}]
    rows = [{"prompt": [{"role": "user", "content": parts}], "image": "pictures/1.png"}, {"prompt": spelled}]
    run = with_pictures(trial(NO_EXPORT, model=seeing(name)), rows).run()
    stock = Stock(plain.load(run.model), run.model)
    for sample in run.samples():
        assert spelled in sample["prompt"]
        assert (stock.model.config.image_token_id in sample["prompt_ids"]) == ("images" in sample)
        torch.testing.assert_close(stock.chosen(sample), torch.tensor(sample["logprobs"]), atol=1e-4, rtol=0)


def test_bytes_train_as_files_do_and_reach_a_reward_as_images(trial, seeing):
    files, held = (with_pictures(trial(NO_EXPORT, model=seeing("Qwen3-VL")), ROWS[:3]) for _ in range(2))
    rows = [row | {"image": (held.folder / row["image"]).read_bytes() if "image" in row else None} for row in ROWS[:3]]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), held.folder / "rows.parquet")
    shutil.rmtree(held.folder / "pictures")
    (held.folder / "wide.py").write_text("def wide(image, **_):\n    return [own and own.width for own in image]\n")
    held.run("task.train_file=rows.parquet", "task.rewards.wide={function: 'wide.py:wide', weight: 0}", world=2)
    assert plain.distance(held.gradient(), files.run(world=2).gradient()) == 0
    assert {sample["rewards"]["wide"] for sample in held.samples()} == {40, None}


PLACING = """
from PIL import Image
from oneloop import Example, Task

PARTS = [{"type": "text", "text": "Is "}, {"type": "image"}, {"type": "text", "text": " red?"}]


class Placing(Task):
    def examples(self, split):
        images = [Image.new("RGB", (8, 8), "red")]
        return [Example("", "No", {"parts": n}, images=images) for n in (0, 1)] * (split == "train")

    def prompt(self, example, agent, history):
        return [{"role": "user", "content": PARTS}] if example.info["parts"] else "Is <image> red?"

    def score(self, samples):
        return [sample.example.images[0].open().width for sample in samples]
"""


def test_a_tasks_prompt_places_its_images(trial, seeing):
    run = trial(NO_EXPORT, {"objective": {"name": "self_distill", "context": "reference"}}, model=seeing("Qwen3-VL"))
    (run.folder / "placing.py").write_text(PLACING)
    run.config.write_text(json.dumps(run.settings | {"task": {"name": "placing.py:Placing"}}))
    (prompt,) = {sample["prompt"] for sample in run.run().samples()}
    assert "user\nIs <|vision_start|><|image_pad|><|vision_end|> red?<|im_end|>" in prompt


def test_agents_with_whole_models_cannot_train_a_tower(trial, hollow):
    run = trial({"rollout": {"agents": 2}, "model": {"train_vision": True}}, model=hollow())
    (run.folder / "placing.py").write_text(PLACING + "\n    score_joint = score\n")
    run.config.write_text(json.dumps(run.settings | {"task": {"name": "placing.py:Placing"}}))
    run.attempt().refused("share one tower")


def test_a_resume_notices_another_processor(trial, seeing, tmp_path):
    run = with_pictures(
        trial({"checkpoint": {"every": 1}}, model=shutil.copytree(seeing("SmolVLM"), tmp_path / "m"))
    ).run()
    settings = json.loads((file := run.model / "preprocessor_config.json").read_text())
    file.write_text(json.dumps(settings | {"do_image_splitting": False}))
    run.attempt("train.steps=2").refused("image processor")


def test_an_objective_that_rewrites_a_prompt_is_stopped(trial, seeing):
    run = with_pictures(trial({"objective": {"name": "cut.py:Cut"}}, model=seeing("Qwen3-VL")))
    code = "import dataclasses, oneloop\nclass Cut(oneloop.Grpo):\n    def rows(self, groups):\n"
    code += "        rows = super().rows(groups)\n        for row in rows:\n"
    code += "            row.sample = dataclasses.replace(row.sample, prompt_ids=row.sample.prompt_ids[1:])\n"
    (run.folder / "cut.py").write_text(code + "        return rows\n")
    run.attempt().refused("Cut.rows", "loses the images")


def test_only_so_many_features_are_kept(trial, seeing):
    """Two epochs over 12 images of 15 tokens. With prompts of up to 80 tokens there is room for 10."""
    rows = [{"prompt": "?", "completion": "No", "image": f"{number}.png"} for number in range(12)]
    passes = []
    for limit in (80, 1024):
        settings = {"objective": {"name": "sft"}, "train": {"steps": 24, "prompts_per_step": 1}}
        run = trial(NO_EXPORT, settings, {"rollout": {"max_prompt_tokens": limit}}, model=seeing("Qwen3-VL"))
        for number in range(12):
            picture(number).save(run.folder / f"{number}.png")
        write_jsonl(run.data, rows)
        passes.append(sum(line["perf/images_encoded"] for line in run.run(record=False).metrics()))
    assert passes[0] > passes[1] == 11  # one is kept from the start-up check


def test_what_a_person_sees(trial, seeing):
    run = with_pictures(trial(NO_EXPORT, model=seeing("Qwen3-VL")), ROWS[:1])
    Image.new("RGB", (40, 24), (200, 30, 90)).save(run.folder / "pictures/0.png")
    said = run.run("--dry-run").output
    assert "0.png takes 15 tokens" in said and "<|vision_start|><|image_pad|>×15<|vision_end|>What" in said
    assert "update: vision tower" in said and "An image takes up to 15 tokens" in said
    events = EventAccumulator(str(run.run().out / "tensorboard")).Reload()
    sheet = Image.open(io.BytesIO(events.Images("samples/1")[0].encoded_image_string))
    assert sheet.getpixel((128, 128)) == (200, 30, 90) and np.asarray(sheet)[:, 256:].min() < 99  # text is beside it
    assert b"with the image `samples/1`" in events.Tensors("samples/text_summary")[0].tensor_proto.string_val[0]


@pytest.mark.parametrize("model", [{"lora": {"rank": 4}}, {"train_vision": True}], ids=["kept features", "trained"])
def test_a_killed_run_resumes_bit_for_bit(trial, seeing, model):
    settings = {"model": model, "train": {"steps": 4, "prompts_per_step": 3}, "checkpoint": {"every": 1}}
    whole, killed = (with_pictures(trial(settings, model=seeing("Qwen3-VL"))) for _ in range(2))
    outcome = killed.attempt(world=2, setup=[functools.partial(die_at, "step", "return", 3, 1)])
    assert "<killed" in outcome.output
    picture(9).save(changed := killed.folder / "pictures/1.png")
    killed.attempt(world=2).refused("other data", "task.train_file")
    shutil.copy(whole.folder / "pictures/1.png", changed)
    assert "Resuming" in killed.run(world=2).output
    assert plain.distance(killed.weights(), whole.run(world=2).weights()) == 0


def random_trees(config):
    """Prompts that begin alike and part before, between and behind images, and turns that go on from them."""
    (spec,) = prepare_run(load_run(config))
    network, rng = load_network(spec.model, spec.config, images=spec.images), random.Random(0)
    stock, encode = Stock(plain.load(spec.model.base), config.parent / "model"), spec.model.tokenizer.encode
    pieces = [([40 + n] * size, None) for n, size in enumerate((1, 3, 17))]
    for number, (file, own) in enumerate(zip(spec.images.files, spec.images.expansions, strict=True)):
        ids = encode(own.text, add_special_tokens=False)
        pieces.append(([50, *(~number if n == spec.chat.image_token_id else n for n in ids), 51], file.name))
    for attempt in range(8):
        start = rng.choices(pieces, k=rng.randint(0, 2))
        prompts = [start + rng.choices(pieces, k=rng.randint(1, 2)) for _ in range(3)]
        rows = [(prompt, [rng.randint(60, 61) for _ in range(rng.randint(1, 4))]) for prompt in prompts * 2]
        pairs = [([n for ids, _ in prompt for n in ids], completion) for prompt, completion in rows]
        with torch.no_grad():
            ours = network.forward_packed([[p] for p in pairs] if attempt % 2 else pairs, lambda s, head: head(s))
            samples = (
                {"prompt_ids": spec.chat.stock_ids(ids), "completion_ids": own, "images": [n for _, n in prompt if n]}
                for (ids, own), (prompt, _) in zip(pairs, rows, strict=True)
            )
            torch.testing.assert_close(
                ours.log_softmax(-1), torch.cat(list(map(stock.logp, samples))), atol=1e-4, rtol=0
            )
    return 0


def in_a_group(config):
    from oneloop.runtime.faults.failure import run_ranks

    run_ranks(lambda: random_trees(config))


@pytest.mark.parametrize("name", FIVE)
def test_any_tree_of_prompts_gives_the_stock_logits(trial, seeing, name):
    run = with_pictures(trial(model=seeing(name)))
    (run.folder / "model").symlink_to(run.model)
    Ranks(in_a_group, run.config, cwd=run.folder).wait().succeeded()


def test_the_recipe_on_the_pretrained_smolvlm(trial):
    run = trial()
    run.config = ROOT / "configs/images.yaml"
    Image.new("RGB", (64, 64), "red").save(run.folder / "red.png")
    write_jsonl(run.data, [{"prompt": "Name the colour.", "image": "red.png", "completion": "Red."}])
    sizes = "train={steps: 1, prompts_per_step: 1}", "rollout.max_new_tokens=4", "checkpoint.every=0"
    run.run(f"output_dir={run.out}", f"task={{train_file: {run.data}, eval_file: {run.data}}}", *sizes)
    before, step = run.metrics()
    assert before["eval/reward"] == 1 and step["rollout/logprob_gap"] < 1e-3
    assert len(run.samples()[0]["prompt_ids"]) == 79

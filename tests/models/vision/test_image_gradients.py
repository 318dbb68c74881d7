"""Vision-language models through the real trainer, against the stock model on its processor's output."""

import itertools
import json

import pytest
import torch
from safetensors.torch import load_file

from oneloop import check_gradient, evaluate
from oneloop.models.vision.vision_network import VisionNetwork
from tests.support import plain
from tests.support.adapters import as_checkpointed
from tests.support.pool import in_pool
from tests.support.runs import NO_EXPORT, read_jsonl, reward
from tests.support.vision import FIVE, ROWS, VISION, Stock, stock_processor, with_pictures, write_vision_model

pytestmark = pytest.mark.families
TWO_STEPS = {"train": {"steps": 2}, "rollout": {"max_new_tokens": 8}, "checkpoint": {"every": 1}}


def in_tower(name):
    return any(part in name for part in ("vis", "connector", "multi_modal"))


def stock_gradient(model, loss, like):
    """A weight that the stock pass does not reach has a gradient of zero."""
    gradient = plain.gradient(model, loss)
    return {name: gradient.get(name, torch.zeros_like(own)) for name, own in like.items()}


def assert_gradient(run, model, loss, number=1, trains_tower=False):
    """The tower's part and the rest, each on its own."""
    ours = run.gradient(number)
    theirs = stock_gradient(model, loss, ours)
    assert any(map(in_tower, ours)) == trains_tower
    for side in {False, trains_tower}:
        parts = ({name: t for name, t in own.items() if in_tower(name) == side} for own in (ours, theirs))
        assert plain.distance(*parts) < 1e-4


def assert_grpo(run, trains_tower=False, **options):
    model, samples = plain.load(run.model), run.samples()
    loss = Stock(model, run.model, **options).loss(samples, plain.advantages(samples))
    assert_gradient(run, model, loss, trains_tower=trains_tower)
    assert run.metrics()[0]["rollout/logprob_gap"] < 1e-4


@pytest.mark.parametrize("trains_tower", [False, True], ids=["frozen", "trained"])
@pytest.mark.parametrize("world", [1, 2])
@pytest.mark.parametrize("name", VISION)
def test_the_gradient_the_sharing_and_the_export(trial, seeing, name, world, trains_tower):
    """The second step, so that nothing that the first has kept can be stale."""
    sharding = {"train": {"sharding": "full" if world == 2 and trains_tower else "auto"}}
    run = trial(TWO_STEPS, sharding, {"model": {"train_vision": trains_tower}}, model=seeing(name))
    with_pictures(run).run(world=world)
    assert "attention sdpa, shared prompts" in run.output and "otherwise" not in run.output, run.output
    assert f"3 images (tower {'trained' if trains_tower else 'frozen'})" in run.output

    model, samples = as_checkpointed(run, 1), run.samples(2)
    first, second = (next(s for s in samples if s["info"]["number"] == number) for number in (0, 1))
    assert first["prompt_ids"] == second["prompt_ids"] and first["images"] != second["images"]
    assert_gradient(run, model, Stock(model, run.model).loss(samples, plain.advantages(samples)), 2, trains_tower)
    unshared = sum(len(sample["prompt_ids"]) + len(sample["completion_ids"]) for sample in samples)
    assert run.metrics()[1]["tokens/forwarded"] < unshared / 2
    assert all(line["rollout/logprob_gap"] < 1e-4 for line in run.metrics())
    if world == 1:  # A trained tower runs to sample and to train, and in step 1 also for the start of moved/logprob.
        assert [line["perf/images_encoded"] for line in run.metrics()] == ([9, 6] if trains_tower else [2, 0])

    final, source, written = run.out / "final", load_file(run.model / "model.safetensors"), run.weights()
    assert written.keys() == source.keys()
    assert all(written[key].equal(source[key]) for key in source if in_tower(key)) != trains_tower
    with torch.no_grad():
        ours, theirs = Stock(as_checkpointed(run, 2), run.model), Stock(plain.load(final), final)
        torch.testing.assert_close(theirs.chosen(first), ours.chosen(first), atol=1e-4, rtol=0)
        assert (ours.chosen(first) - ours.chosen(first | {"images": second["images"]})).abs().max() > 1e-3


@pytest.mark.parametrize(("trains_tower", "sharding"), [(False, "full"), (True, "full"), (True, "gathered")])
@pytest.mark.parametrize("name", FIVE)
def test_one_rank_has_no_image(trial, seeing, name, trains_tower, sharding):
    """Two prompts of about one length, so that each rank takes one."""
    train = {"prompts_per_step": 2, "sharding": sharding, "activation_checkpointing": sharding == "full"}
    run = trial(NO_EXPORT, {"train": train, "model": {"train_vision": trains_tower}}, model=seeing(name))
    with_pictures(run, [ROWS[1], {"prompt": ROWS[1]["prompt"] + "." * 16}]).run(world=2)
    assert_grpo(run, trains_tower)
    # A trained tower runs to sample, to train and for moved/logprob. A frozen one's are kept from the start-up check.
    assert run.metrics()[0]["perf/images_encoded"] == 3 * trains_tower


@pytest.mark.parametrize("trains_tower", [False, True], ids=["frozen", "trained"])
@pytest.mark.parametrize("name", FIVE)
def test_an_adapter_and_its_export(trial, seeing, name, trains_tower):
    settings = {"model": {"lora": {"rank": 4}, "train_vision": trains_tower}}
    run = with_pictures(trial(TWO_STEPS, settings, model=seeing(name))).run(world=2)
    model, samples = as_checkpointed(run, 1), run.samples(2)
    assert_gradient(run, model, Stock(model, run.model).loss(samples, plain.advantages(samples)), 2, trains_tower)
    assert all(line["rollout/logprob_gap"] < 1e-4 for line in run.metrics())
    shown, final = next(sample for sample in samples if "images" in sample), run.out / "final"
    with torch.no_grad():
        ours, theirs = Stock(as_checkpointed(run, 2), run.model), Stock(plain.load(run.model, final), final)
        torch.testing.assert_close(theirs.chosen(shown), ours.chosen(shown), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "train",
    [{"attention": "padded"}, {"share_prefix": False}, {"micro_batch_tokens": 90}],
    ids=lambda train: next(iter(train)),
)
@pytest.mark.parametrize("name", FIVE)
def test_other_ways_to_the_same_gradient(trial, seeing, name, train):
    run = trial(NO_EXPORT, {"train": train, "model": {"train_vision": True}}, model=seeing(name))
    assert_grpo(with_pictures(run).run(), trains_tower=True)


def spoil_the_features_on_packed_sequences():
    right = VisionNetwork._embed

    def embed(network, tokens, ids):
        inputs = right(network, tokens, ids)
        if network.attn_backend != "padded" and (ids < 0).any():
            inputs["inputs_embeds"] = inputs["inputs_embeds"].flip(-1)
        return inputs

    VisionNetwork._embed = embed


def test_a_model_whose_packed_logits_are_wrong_with_an_image_runs_padded(trial, seeing):
    run = with_pictures(trial(NO_EXPORT, model=seeing("Qwen2.5-VL")))
    run.run(setup=[spoil_the_features_on_packed_sequences])
    assert "attention padded (with an image, packed logits are" in run.output
    assert_grpo(run, trains_tower=False)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SmolVLM", {"do_image_splitting": False}),
        ("Qwen2.5-VL", {"size": {"shortest_edge": 64, "longest_edge": 400}}),
        ("Gemma-3", {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 8, "pan_and_scan_max_num_crops": 2}),
    ],
)
def test_the_ids_are_the_processors_with_its_arguments(trial, seeing, name, options):
    lengths = []
    for own in ({}, options):
        run = with_pictures(trial(NO_EXPORT, {"task": {"processor_kwargs": own}}, model=seeing(name))).run()
        assert_grpo(run, **own)
        processor = stock_processor(run.model)
        for sample in run.samples()[::4]:
            row, images = ROWS[sample["info"]["number"]], sample.get("images")
            parts = [{"type": "image"}] * ("image" in row) + [{"type": "text", "text": row["prompt"]}]
            messages = row["prompt"] if "images" in row else [{"role": "user", "content": parts}]
            text = processor.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
            made = processor(images=images and [images], text=[text], add_special_tokens=False, **own)
            assert sample["prompt_ids"] == list(made["input_ids"][0])
        lengths.append(sum(len(sample["prompt_ids"]) for sample in run.samples()))
    assert lengths[0] != lengths[1]


@pytest.mark.parametrize("name", FIVE)
def test_a_sampled_image_token_is_a_token_like_any(trial, seeing, name):
    token = json.loads((seeing(name) / "config.json").read_text())
    token = token.get("image_token_id") or token["image_token_index"]
    rollout = {"group_size": 32, "max_new_tokens": 60}
    run = with_pictures(trial(NO_EXPORT, {"rollout": rollout}, model=seeing(name))).run()
    assert any(token in sample["completion_ids"][:-1] and "images" in sample for sample in run.samples())
    assert_grpo(run)


@pytest.mark.parametrize("name", FIVE)
def test_sft_on_every_turn(trial, seeing, name):
    turns = [("user", "Hello"), ("assistant", "Hi"), ("user", "<image>And this?"), ("assistant", "Noise")]
    turns += [("user", "Or <image>"), ("assistant", "More")]
    talk = {"messages": [{"role": role, "content": text} for role, text in turns], "images": ROWS[3]["images"]}
    settings = {"objective": {"name": "sft"}, "task": {"train_turns": "all"}, "model": {"train_vision": True}}
    run = with_pictures(trial(NO_EXPORT, settings, model=seeing(name)), [*ROWS[:3], talk]).run(world=2)
    model, samples = plain.load(run.model), run.samples()
    samples = [s | {"images": s["images"][: s["turn"]]} if s["info"]["number"] == 3 else s for s in samples]
    assert len(samples) == 6
    assert_gradient(run, model, Stock(model, run.model).loss(samples), trains_tower=True)


def divergences(student, teacher, samples, alpha):
    pairs = ((student.logp(s), teacher.logp(s, "teacher_prompt_ids").detach()) for s in samples)
    return sum(plain.divergence(p.double().exp(), q.double().exp(), alpha).sum() for p, q in pairs)


@pytest.mark.parametrize("name", FIVE)
def test_self_distillation(trial, seeing, name):
    objective = {"name": "self_distill", "context": "reference", "top_k": None}
    run = trial(NO_EXPORT, {"objective": objective, "model": {"train_vision": True}}, model=seeing(name))
    with_pictures(run, [ROWS[0] | {"completion": "An <image> of noise"}, *ROWS[1:]]).run(world=2)
    model, samples = plain.load(run.model), run.samples()
    stock = Stock(model, run.model)
    assert all(len(sample["teacher_prompt_ids"]) > len(sample["prompt_ids"]) for sample in samples)
    assert_gradient(run, model, divergences(stock, stock, samples, 0.5) / plain.tokens(samples), trains_tower=True)


@pytest.mark.parametrize("source", [{"on_policy_fraction": 1}, {"on_policy_fraction": 0, "seq_kd": True}])
@pytest.mark.parametrize("name", ["Qwen3-VL", "Gemma-3"])
def test_a_teacher_with_the_same_processor(trial, seeing, name, source):
    objective = {"name": "distill", "teacher": {"path": seeing(name, 1)}, "top_k": None, "alpha": 0.5} | source
    run = with_pictures(trial(NO_EXPORT, {"objective": objective}, model=seeing(name))).run(world=2)
    model, samples = plain.load(run.model), run.samples()
    sides = Stock(model, run.model), Stock(plain.load(seeing(name, 1)), run.model)
    assert_gradient(run, model, divergences(*sides, samples, 0.5) / plain.tokens(samples))


@pytest.mark.parametrize(
    "layers",
    [
        (reward("only_first_prompt"), {"objective": {"name": "routed"}}),
        ({"objective": {"kl_beta": 0.1}, "train": {"passes": 2}},),
    ],
    ids=["routed", "kl"],
)
def test_check_gradient_passes(trial, seeing, layers):
    run = with_pictures(trial(*layers, {"model": {"train_vision": True}}, model=seeing("Qwen3-VL")))
    assert "passes the check" in in_pool(check_gradient.main, [str(run.config)], 2, run.folder).succeeded().output


@pytest.mark.parametrize("name", ["Qwen3-VL", "Qwen3.5", "Gemma-3"])
def test_episodes_behind_an_image(trial, seeing, name):
    run = trial(NO_EXPORT, {"rollout": {"turns": 2, "handoff": "none"}}, model=seeing(name))
    (run.folder / "again.py").write_text(AGAIN)
    run.config.write_text(json.dumps(run.settings | {"task": {"name": "again.py:Again"}}))
    with_pictures(run).run()
    model, samples = plain.load(run.model), run.samples()
    episodes = [list(turns) for _, turns in itertools.groupby(samples, lambda s: (s["example_id"], s["episode"]))]
    assert {len(turns) for turns in episodes} == {2} and run.metrics()[0]["rollout/logprob_gap"] < 1e-4
    advantages = plain.advantages([turns[0] | {"turn": None} for turns in episodes])
    assert_gradient(run, model, Stock(model, run.model).loss(samples, [a for a in advantages for _ in range(2)]))


AGAIN = """
from oneloop import Example, Task


class Again(Task):
    def examples(self, split):
        asked = [{"role": "system", "content": "Look closely at what you are shown."}, {"role": "user", "content": "?"}]
        return [Example(asked, images=[f"pictures/{n}.png"]) for n in range(3)] * (split == "train")

    def prompt(self, example, agent, history):
        said = [{"role": "assistant", "content": action.texts[0]} for action in history]
        return [*example.prompt, *said, *[{"role": "user", "content": "Again."}] * len(said)]

    def score(self, samples):
        assert all(min(sample.prompt_ids) >= 0 for sample in samples)
        return [sum(sample.completion_ids) % 7 for sample in samples]
"""


@pytest.mark.parametrize("trains_tower", [False, True], ids=["frozen", "trained"])
@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", FIVE)
def test_in_bf16_it_rounds_no_worse_than_the_stock_model(trial, tmp_path, name, stored, trains_tower):
    model = write_vision_model(tmp_path / "model", name, dtype=stored)
    run = trial({"train": {"precision": "bf16"}, "model": {"train_vision": trains_tower}}, model=model)
    assert "attention sdpa, shared prompts" in with_pictures(run).run().output
    ours, samples = run.gradient(), run.samples()
    exact, rounded = (
        stock_gradient(own, Stock(own, model).loss(samples, plain.advantages(samples)), ours)
        for own in (plain.load(model), plain.load(model).bfloat16())
    )
    assert plain.distance(ours, exact) < 2 * plain.distance(rounded, exact)
    source, written = load_file(model / "model.safetensors"), run.weights()
    assert all(written[key].equal(source[key].float()) for key in source if in_tower(key)) != trains_tower


def test_evaluate_decodes_as_the_stock_model_does(trial, seeing):
    run = with_pictures(trial({"task": {"eval_file": "train.jsonl"}}, model=seeing("Qwen2.5-VL")))
    in_pool(evaluate.main, [str(run.config), f"--output={run.out}"], 2, run.folder).succeeded()
    stock, samples = Stock(plain.load(run.model), run.model), read_jsonl(run.out / "samples.jsonl")
    assert [len(sample.get("images", ())) for sample in samples] == [1, 1, 0, 2]
    for sample in samples:
        assert stock.logp(sample).argmax(-1).tolist() == sample["completion_ids"]

"""Images in the real vLLM, whose pixels come from its own processor."""

import pytest
import torch

from tests.support import plain
from tests.support.on_vllm import EAGER, VLLM, delta_rule_in_plain_torch, gaps
from tests.support.runs import NO_EXPORT
from tests.support.vision import ROWS, Stock, with_pictures

pytestmark = pytest.mark.vllm
TRAINED = {"model": {"train_vision": True}}
PHASES = {
    "phases": [{"name": "full"} | TRAINED, {"name": "lora", "model": {"lora": {"rank": 8}}}],
    "train": {"steps": 2},
}


@torch.no_grad()
def gap_with(stock, samples, **changed):
    apart = (stock.chosen(sample | changed) - torch.tensor(sample["logprobs"]) for sample in samples)
    return float(torch.cat(list(apart)).abs().mean())


def of_row(samples, number):
    return [sample for sample in samples if sample["info"]["number"] == number]


@pytest.mark.parametrize("name", ["SmolVLM", "Qwen2.5-VL", "Qwen3-VL", "Qwen3-VL-MoE"])
def test_the_gap_after_an_update_of_the_tower_and_of_an_adapter(trial, seeing, name):
    """The same images come in each step, so features that vLLM kept would be stale."""
    run = with_pictures(trial(VLLM, PHASES, model=seeing(name))).run(env=EAGER)
    print("gaps:", name, gaps(run, "full"), gaps(run, "lora"))
    assert max(gaps(run, "full") + gaps(run, "lora")) < 1e-3
    assert ("LoRA as an adapter" in run.output) == (name != "Qwen3-VL-MoE")
    stock, samples = Stock(plain.load(run.model), run.model), run.samples(1, "full")
    assert gap_with(stock, samples) < 1e-3
    assert gap_with(stock, of_row(samples, 0), images=of_row(samples, 1)[0]["images"]) > 0.01


def test_qwen3_5_in_bf16(trial, seeing):
    """vLLM has the delta rule in no other precision, and rounding alone is over 1e-3."""
    run = with_pictures(trial(VLLM, PHASES, {"train": {"precision": "bf16"}}, model=seeing("Qwen3.5"))).run(env=EAGER)
    stock, samples = Stock(plain.load(run.model), run.model), run.samples(1, "full")
    with_another = gap_with(stock, of_row(samples, 0), images=of_row(samples, 1)[0]["images"])
    print("gaps:", gaps(run, "full"), gaps(run, "lora"), "with another image:", with_another)
    assert max(gaps(run, "full") + gaps(run, "lora")) < min(0.03, with_another / 3)


def test_qwen3_5_in_fp32_with_a_stand_in_for_its_kernel(trial, seeing):
    run = with_pictures(trial(VLLM, PHASES, model=seeing("Qwen3.5"))).run(setup=[delta_rule_in_plain_torch], env=EAGER)
    print("gaps:", gaps(run, "full"), gaps(run, "lora"))
    assert max(gaps(run, "full") + gaps(run, "lora")) < 1e-3


def test_two_ranks_share_an_engine_and_an_adapter_on_the_tower_is_merged(trial, seeing):
    settings = {"model": {"lora": {"rank": 8}}, "train": {"steps": 2}, "rollout": {"vllm": {"tensor_parallel": 2}}}
    options = {"task": {"processor_kwargs": {"max_pixels": 400}}}
    run = with_pictures(trial(VLLM, NO_EXPORT, TRAINED, settings, options, model=seeing("Qwen2.5-VL")))
    assert max(gaps(run.run(world=2, env=EAGER))) < 1e-3 and "LoRA merged" in run.output


def forgetting_in_sleep():
    """On a GPU, sleep gives back the memory of all but buffers. Also, one prompt goes in at a time."""
    from oneloop.engines.vllm import vllm_images

    def sleep(engine):
        with torch.inference_mode():
            for features in engine.model.deepstack_input_embeds:
                features.normal_()
        engine.loaded_version = None

    vllm_images.VllmImageEngine.sleep, vllm_images.PROMPTS_AT_ONCE = sleep, 1


def test_qwen3_vl_wakes_up_whole(trial, seeing):
    run = trial(VLLM, NO_EXPORT, {"train": {"steps": 4, "prompts_per_step": 2}}, model=seeing("Qwen3-VL"))
    assert max(gaps(with_pictures(run, [ROWS[0], *[ROWS[2]] * 3]).run(setup=[forgetting_in_sleep], env=EAGER))) < 1e-3


def test_the_pretrained_smolvlm(trial):
    settings = {"task": {"processor_kwargs": {"do_image_splitting": False}}, "model": {"lora": {"rank": 8}}}
    sizes = {"train": {"prompts_per_step": 1, "steps": 2, "lr": 1e-3}, "rollout": {"max_new_tokens": 6}}
    run = trial(VLLM, NO_EXPORT, settings, sizes, model="HuggingFaceTB/SmolVLM-256M-Instruct")
    print("gaps:", found := gaps(with_pictures(run, ROWS[:1]).run(env=EAGER)))
    assert max(found) < 1e-3


def test_gemma_3_is_refused_on_a_cpu(trial, seeing):
    with_pictures(trial(VLLM, model=seeing("Gemma-3"))).attempt(env=EAGER).refused("see later ones", "engine=torch")


def without_the_refusal():
    from oneloop.engines.vllm import vllm_images

    vllm_images.check_device = lambda _: None


def test_but_for_that_gemma_3_is_right(trial, seeing):
    """So its tower's names, its pixels and its tokens' places are those that vLLM takes."""
    run = with_pictures(trial(VLLM, NO_EXPORT, {"rollout": {"max_logprob_gap": 1}}, model=seeing("Gemma-3")))
    samples, stock = run.run(setup=[without_the_refusal], env=EAGER).samples(), Stock(plain.load(run.model), run.model)
    assert gap_with(stock, samples) > 0.01
    stock.model.register_forward_pre_hook(lambda _, a, k: (a, k | {"token_type_ids": None}), with_kwargs=True)
    assert gap_with(stock, samples) < 1e-3

"""Tiny vision-language models with real processors, pictures, and the stock computation on them."""

import json
import random

import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoImageProcessor, AutoTokenizer

from tests.support.families import DENSE, FAMILIES, MROPE, NO_HEAD_DIM, QWEN_VIT, VIT, Family, unsettle
from tests.support.runs import write_jsonl
from tests.support.templates import tokenizer_for

WIDE = {"hidden_size": 64, "initializer_range": 0.1}  # vLLM's CPU kernels take no smaller heads
QWEN2_5_VIT = {key: value for key, value in QWEN_VIT.items() if key != "num_position_embeddings"} | WIDE
QWEN2_5_VIT |= {"out_hidden_size": 128, "window_size": 16, "fullatt_block_indexes": [1]}
QWEN3_VIT = QWEN_VIT | WIDE | {"deepstack_visual_indexes": [0, 1]}
THREE_AXES = {"rope_parameters": MROPE | {"mrope_section": [6, 5, 5], "rope_theta": 100.0}}
VISION = {
    "SmolVLM": Family(
        "Idefics3ForConditionalGeneration",
        "smolvlm",
        DENSE | {"model_type": "llama"},
        {"vision_config": VIT | WIDE | {"image_size": 16, "patch_size": 4}, "scale_factor": 2},
    ),
    "Qwen2.5-VL": Family(
        "Qwen2_5_VLForConditionalGeneration",
        "qwen2_5_vl",
        NO_HEAD_DIM | {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [6, 5, 5]}},
        {"vision_config": QWEN2_5_VIT},
    ),
    "Qwen3-VL": Family(
        "Qwen3VLForConditionalGeneration",
        "qwen3_vl",
        DENSE | THREE_AXES | {"num_hidden_layers": 3},
        {"vision_config": QWEN3_VIT},
    ),
    "Qwen3-VL-MoE": FAMILIES["Qwen3-VL-MoE"]._replace(
        wrapper={"vision_config": QWEN3_VIT | {"deepstack_visual_indexes": [1]}}, experts="fused"
    ),
    "Qwen3.5": FAMILIES["Qwen3.5"]._replace(wrapper={"vision_config": QWEN_VIT | WIDE}),
    "Qwen3.5-MoE": FAMILIES["Qwen3.5-MoE"]._replace(wrapper={"vision_config": QWEN_VIT | WIDE}),
    "Gemma-3": FAMILIES["Gemma-3"]._replace(
        text=FAMILIES["Gemma-3"].text | {"sliding_window": 12},
        wrapper=FAMILIES["Gemma-3"].wrapper | {"mm_tokens_per_image": 16},
    ),
}
FIVE = ("SmolVLM", "Qwen2.5-VL", "Qwen3-VL", "Qwen3.5", "Gemma-3")
QWEN_TOKENS = {
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
}
GEMMA_TOKENS = {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
TILES = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
NORMALIZED = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}


def _published(name):
    """The tokenizer, the outer config's ids, and the processor's two files."""
    template = VISION[name].template
    if name == "SmolVLM":
        tokenizer = tokenizer_for(template, special=["<image>", "<fake_token_around_image>", "<global-img>", *TILES])
        images = {"image_processor_type": "Idefics3ImageProcessor", "size": {"longest_edge": 32}}
        images |= {"max_image_size": {"longest_edge": 16}, "do_image_splitting": True}
        return (
            tokenizer,
            {"image_token_id": "<image>"},
            images,
            {"processor_class": "Idefics3Processor", "image_seq_len": 4},
        )
    if name == "Gemma-3":
        tokenizer = tokenizer_for(template, special=GEMMA_TOKENS.values(), words=["\n" * n for n in (1, 2, 3, 4)])
        tokenizer._set_model_specific_special_tokens(GEMMA_TOKENS)
        images = {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 16, "width": 16}}
        tokens = {f"{key}_index": token for key, token in GEMMA_TOKENS.items()}
        return tokenizer, tokens, images, {"processor_class": "Gemma3Processor", "image_seq_length": 16}
    images = {"image_processor_type": "Qwen2VLImageProcessorFast", "patch_size": 4, "merge_size": 2}
    images |= {"temporal_patch_size": 2, "size": {"shortest_edge": 64, "longest_edge": 2048}}
    own = {"processor_class": "Qwen2_5_VLProcessor" if name == "Qwen2.5-VL" else "Qwen3VLProcessor"}
    return tokenizer_for(template, special=QWEN_TOKENS.values()), QWEN_TOKENS, images, own


def write_vision_model(folder, name, seed=0, dtype=torch.float32):
    family, (tokenizer, tokens, images, processor) = VISION[name], _published(name)
    model_class = getattr(transformers, family.model_class)
    ids = {"eos_token_id": tokenizer.eos_token_id, "bos_token_id": tokenizer.bos_token_id, "pad_token_id": 0}
    settings = {"text_config": family.text | ids | {"vocab_size": 320}, "initializer_range": 0.1} | family.wrapper
    settings |= {key: tokenizer.convert_tokens_to_ids(token) for key, token in tokens.items()}
    settings |= {"pad_token_id": 0} if name == "SmolVLM" else {}
    torch.manual_seed(seed)
    model = model_class(AutoConfig.for_model(model_class.config_class.model_type, **json.loads(json.dumps(settings))))
    unsettle(model)
    for weight in (weight for key, weight in model.named_parameters() if "mm_input_projection" in key):
        weight.data.normal_(std=0.1)  # it starts at zero, and all images would look alike
    model.generation_config.eos_token_id = [tokenizer.eos_token_id, *range(200, 220)]
    model.to(dtype).save_pretrained(folder, save_original_format=family.experts == "converted")
    if name == "Gemma-3":  # as published. transformers drops this level on loading, and a new model has none.
        stored = load_file(file := folder / "model.safetensors")
        stored = {key.replace("vision_tower.", "vision_tower.vision_model."): t.clone() for key, t in stored.items()}
        save_file(stored, file, {"format": "pt"})
    tokenizer.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(images | NORMALIZED))
    (folder / "processor_config.json").write_text(json.dumps(processor))
    return folder


def picture(seed, size=(40, 24)):
    return Image.frombytes("RGB", size, random.Random(seed).randbytes(3 * size[0] * size[1]))


ASKED = "What is shown here, all things considered?"
BETWEEN = [{"type": "text", "text": "Is"}, {"type": "image"}, {"type": "text", "text": "like"}, {"type": "image"}]
# Two images behind the same words, a row without any, and one with two, of which the first has another row too.
ROWS = [
    {"prompt": ASKED, "image": "pictures/0.png", "completion": "Noise"},
    {"prompt": ASKED, "image": "pictures/1.png", "completion": "Other noise"},
    {"prompt": "Name a colour.", "completion": "Red"},
    {
        "prompt": [{"role": "user", "content": BETWEEN}],
        "images": ["pictures/0.png", "pictures/2.png"],
        "completion": "No",
    },
]


def with_pictures(run, rows=ROWS):
    (run.folder / "pictures").mkdir(exist_ok=True)
    for number, size in enumerate([(40, 24), (40, 24), (16, 56)]):
        picture(number, size).save(run.folder / f"pictures/{number}.png")
    write_jsonl(run.data, [row | {"number": number} for number, row in enumerate(rows)])
    return run


def stock_processor(folder):
    """Put together from its parts, since its own loader wants torchvision for videos."""
    own = json.loads((folder / "processor_config.json").read_text())
    whole = getattr(transformers, own.pop("processor_class"))
    lenient = type(whole.__name__, (whole,), {"check_argument_for_proper_class": lambda *_: None})
    return lenient(
        image_processor=AutoImageProcessor.from_pretrained(folder),
        tokenizer=AutoTokenizer.from_pretrained(folder),
        **own,
    )


def logits(model, processor, prompt_ids, completion_ids, paths, **options):
    """The stock model on the processor's pixels. It refuses an image token without an image, so where the model has
    sampled one, it gets another id with that token's embedding.
    """
    token, ids = model.config.image_token_id, torch.tensor([prompt_ids + completion_ids])
    inputs = {"input_ids": ids.clone()}
    if paths:
        images = [Image.open(path) for path in paths]
        made = processor(images=[images], text=[processor.image_token * len(images)], return_tensors="pt", **options)
        wanted = int((made["input_ids"] == token).sum())
        is_image = (ids == token) & ((ids == token).cumsum(1) <= wanted)
        inputs["input_ids"][(ids == token) & ~is_image] = 0
        inputs |= {key: value for key, value in made.items() if "pixel" in key or "grid" in key}
        inputs |= {key: is_image.long() for key in made if key.endswith("token_type_ids")}
    with model.get_input_embeddings().register_forward_pre_hook(lambda *_: ids):
        return model(**inputs, use_cache=False).logits[0, len(prompt_ids) - 1 : -1, : model.tokens]


class Stock:
    """The losses of plain.py, for samples with images."""

    def __init__(self, model, folder, **options):
        self.model, self.processor, self.options = model, stock_processor(folder), options

    def logp(self, sample, prompt="prompt_ids"):
        own = logits(
            self.model, self.processor, sample[prompt], sample["completion_ids"], sample.get("images"), **self.options
        )
        return own.log_softmax(-1)

    def chosen(self, sample):
        return self.logp(sample)[range(len(sample["completion_ids"])), sample["completion_ids"]]

    def loss(self, samples, advantages=None):
        pairs = zip(samples, advantages or [1] * len(samples), strict=True)
        total = sum(advantage * self.chosen(sample).sum() for sample, advantage in pairs)
        return -total / sum(len(sample["completion_ids"]) for sample in samples)

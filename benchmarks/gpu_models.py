"""Models with random weights in their published shapes, and prompts for them. Nothing is downloaded."""

import functools
import itertools
import json
import random
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from oneloop.models.hf.scratch import byte_tokenizer

from .runs import RUNS, write_rows

FOLDER = RUNS / "gpu"
SIZES = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
QWEN = {
    "vocab_size": 151936,
    "tie_word_embeddings": True,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
}
HYBRID = {"head_dim": 256, "layer_types": ["linear_attention", "full_attention"] * 2, "linear_num_key_heads": 4}
MAMBA = {"head_dim": 64, "hybrid_override_pattern": "M-M*", "mamba_num_heads": 16, "n_groups": 2}
WINDOWS = {"head_dim": 64, "sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"] * 2}
BOTH_EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 2}  # so that rounding cannot choose others
MODELS: dict[str, tuple[str, tuple[int, ...], dict[str, Any]]] = {
    "Qwen2.5-1.5B": ("qwen2", (28, 1536, 8960, 12, 2), QWEN),
    "Qwen3-0.6B": ("qwen3", (28, 1024, 3072, 16, 8), QWEN | {"head_dim": 128}),
    "toy": ("qwen3", (4, 512, 1536, 8, 2), {"head_dim": 64}),
    "biases": ("qwen2", (4, 512, 1536, 8, 2), {"head_dim": 64, "rope_parameters": QWEN["rope_parameters"]}),
    "window": ("mistral", (4, 512, 1536, 8, 2), {"head_dim": 64, "sliding_window": 24}),
    "soft cap": ("gemma2", (4, 512, 1536, 8, 2), {"head_dim": 64, "sliding_window": 24, "attn_logit_softcapping": 1.0}),
    "delta rule": ("qwen3_5_text", (4, 512, 1536, 4, 2), HYBRID | {"linear_num_value_heads": 8}),
    "Mamba-2": ("nemotron_h", (4, 512, 1536, 8, 2), MAMBA),
    "sinks": ("gpt_oss", (4, 512, 512, 8, 2), WINDOWS | BOTH_EXPERTS),
    "wide heads": ("gemma4_text", (4, 512, 1536, 8, 2), WINDOWS | {"hidden_size_per_layer_input": 0}),
}
SMALL = (2, 64, 128, 2, 1)
SMALL_VOCABULARY = 4096  # so that few samples end early, and two trainers sample about equally many tokens
PADDING_ROWS = 271  # as in Qwen's heads


@functools.cache
def model_folder(name: str, small: bool) -> Path:
    kind, sizes, settings = MODELS[name]
    settings = {"vocab_size": 1024} | settings | dict(zip(SIZES, SMALL if small else sizes, strict=True))
    if small:
        settings |= {"vocab_size": SMALL_VOCABULARY, "head_dim": 32}
    if "layer_types" in settings:
        settings["num_hidden_layers"] = len(settings["layer_types"])
    folder, tokenizer = FOLDER / "models" / name.replace(" ", "-"), byte_tokenizer([])
    ids = {"eos_token_id": tokenizer.eos_token_id, "bos_token_id": None, "pad_token_id": None}
    config = AutoConfig.for_model(kind, max_position_embeddings=32768, **ids, **settings)
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for layer in model.model.layers if name == "biases" else ():  # of Qwen2.5's size, where the rotation is slow
        for projection, size in ((layer.self_attn.k_proj, 170), (layer.self_attn.q_proj, 66)):
            projection.bias.data.view(-1, config.head_dim // 2)[:, -3:] = size
    for layer in model.model.layers if name == "wide heads" else ():  # Gemma 4 leaves the scores' scale to this norm
        layer.self_attn.k_norm.weight.data *= layer.self_attn.head_dim**-0.5
    model.save_pretrained(folder)
    del model
    torch.cuda.empty_cache()
    tokenizer.save_pretrained(folder)
    # A byte is still a token. The others can only be sampled, and give the softmax its true size.
    described = json.loads((folder / "tokenizer.json").read_text())
    fillers = map("".join, itertools.product("abcdefghijklmnopqrstuvwxyz", repeat=4))
    vocabulary = tokenizer.get_vocab()
    vocabulary |= dict(zip(fillers, range(len(vocabulary), config.vocab_size - PADDING_ROWS), strict=False))
    described["model"]["vocab"] = vocabulary
    (folder / "tokenizer.json").write_text(json.dumps(described))
    return folder


@functools.cache  # a second call would write the file while another check reads it
def rows_file(prompts: int, prompt: int, completion: int) -> Path:
    """Lengths are in tokens. The prompts have their first third in common."""
    rng = random.Random(0)

    def text(length: int) -> str:
        return "".join(rng.choices("abcdefgh", k=length))

    start = text(prompt // 3)
    texts = [start + text(prompt - len(start) - 2) for _ in range(prompts)]  # the template adds two
    rows = [{"prompt": content, "completion": text(completion - 1)} for content in texts]
    return write_rows(f"gpu/rows-{prompts}-{prompt}-{completion}.jsonl", rows)

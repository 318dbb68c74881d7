"""Tiny real models with random weights."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from oneloop.models.hf.scratch import byte_tokenizer

SMALL = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 1024,
    "initializer_range": 0.2,
}
GEMMA = {"sliding_window": 5, "attn_logit_softcapping": 1.0, "final_logit_softcapping": 3.0, "query_pre_attn_scalar": 4}
MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
FOR_VLLM = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 32, "initializer_range": 0.1}
ARCHITECTURES = {
    "llama": ("llama", SMALL | {"tie_word_embeddings": True, "attention_dropout": 0.5}),
    "qwen2": ("qwen2", SMALL | {"padding_rows": 59}),
    "qwen3": ("qwen3", SMALL),
    "gemma2": ("gemma2", SMALL | GEMMA),
    "gpt2": ("gpt2", {"n_embd": 32, "n_layer": 2, "n_head": 4, "initializer_range": 0.2}),
    "gpt1": ("openai-gpt", {"n_embd": 32, "n_layer": 2, "n_head": 4, "initializer_range": 0.2}),
    "moe": ("qwen3_moe", SMALL | MOE),
    "granite": ("granite", SMALL | {"logits_scaling": 4.0}),
    "lfm2": ("lfm2", SMALL | {"layer_types": ["conv", "full_attention"], "block_multiple_of": 8}),
    "gemma3n": ("gemma3n_text", SMALL | {"hidden_size_per_layer_input": 8, "num_kv_shared_layers": 0}),
    "solar": ("solar_open", SMALL | MOE | {"n_routed_experts": 4}),
    "bigcode": ("gpt_bigcode", {"n_embd": 128, "n_layer": 2, "n_head": 4}),
    # These cannot be packed: Mamba-1's recurrence, chunked attention, a window kept in the mask.
    "jamba": ("jamba", SMALL | {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1}),
    "llama4": ("llama4_text", SMALL | {"intermediate_size_mlp": 48, "attention_chunk_size": 20, "moe_layers": []}),
    "phimoe": ("phimoe", SMALL | {"sliding_window": 20, "num_local_experts": 4}),
    "wide": ("qwen3", SMALL | FOR_VLLM | {"tie_word_embeddings": True, "padding_rows": 59}),
}


def write_model(folder, name, seed=0, tokenizer=None, stops=range(200, 220), **settings):
    """The end token is made likely, so that samples stop at many different lengths."""
    tokenizer = tokenizer or byte_tokenizer([])
    kind, defaults = ARCHITECTURES[name]
    settings = defaults | settings
    rows, end = len(tokenizer) + settings.pop("padding_rows", 0), tokenizer.eos_token_id
    config = AutoConfig.for_model(
        kind, vocab_size=rows, eos_token_id=end, bos_token_id=None, pad_token_id=None, **settings
    )
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(config)
    model.generation_config.eos_token_id = [end, *stops]
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder

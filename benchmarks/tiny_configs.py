"""Any architecture's default config, shrunk by the names of its keys."""

import dataclasses
import re
from typing import Any

from transformers import CONFIG_MAPPING

LAYERS, VOCABULARY, REACH = 4, 320, 24
SIZES = {  # the first pattern that matches a whole key counts
    r".*vocab_size.*": VOCABULARY,
    r"hidden_size|d_model|n_embd|emb_dim|embed_dim|embedding_(size|dim)|word_embed_proj_dim|out_hidden_size": 64,
    r"attention_hidden_size": 128,
    r"base_channels|hidden_size_global|lru_width|(in|out)put_embedding_size|mamba_d_ssm": 64,
    r"(num_hidden|n|num|decoder|encoder)_layers?|depth|num_blocks": LAYERS,
    r"(swa_)?num_(attention_)?heads|n_heads?|(de|en)coder_attention_heads|linear_num_(value_)?heads": 4,
    r"(swa_)?num_(key_value|kv)_heads|linear_num_key_heads": 2,
    r"index_n_heads": 32,  # with few, many keys tie at a score of zero
    r"mamba_(n|num)_heads|n_mamba_heads": 4,
    r"mamba_(d_head|head_?dim)": 32,
    r"qk_(rope|nope)_head_dim|rotary_dim": 8,
    r"(?!qk_head_dim).*head_dim|kv_channels|d_head|.*lora_rank|hidden_size_per_layer_input|laurel_rank": 16,
    r".*(intermediate_size|ffn_dim|ffn_hidden_size).*|n_inner|d_inner|dff|d_ff|dim_ff": 64,
    r"(moe_)?(num|n)_(local_|routed_)?experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|moe_(top_?)?k|top_k_experts": 2,
    r"n_groups?|topk_group|mamba_n_?groups|first_k_dense_replace|num_dense_layers": 1,
    r"(ssm_)?state_size|mamba_d_state|(mamba_)?chunk_size": 16,
    r"sliding_window(_size)?|attention_(chunk|window)_size|window_size|index_topk": REACH,
    r"max_window_layers|num_kv_shared_layers|full_attention_interval|no_rope_layer_interval|sliding_window_pattern": 2,
}
HYBRID = ["linear_attention", "full_attention"] * 2
ROPE = {"rope_type": "default", "rope_theta": 1e4}
INDEXER = {"indexer_n_heads": 32, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_budget": REACH}
SPECIAL: dict[str, dict[str, Any]] = {  # what the names do not tell, and what a default config leaves out
    "bamba": {"attn_layer_indices": [1, 3]},
    "falcon_h1": {"mamba_d_head": 16},
    "gemma3n_text": {"layer_types": ["sliding_attention", "full_attention"] * 2},
    "gemma4_text": {"layer_types": ["sliding_attention", "full_attention"] * 2, "global_head_dim": 32},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": HYBRID},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "blt": {"encoder_hash_byte_group_vocab": 64},
    "cohere_compass_text": {"rope_parameters": {"full_attention": ROPE | {"mrope_section": [3, 3, 2]}}},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 64, "moe_num_experts": 4, "moe_top_k": 2},
    },
    "dots1": {"n_shared_experts": 1},
    "emu3": {"vocabulary_map": {"<image>": 300, "<|extra_200|>": 301, "<|visual token 000000|>": 302}},
    "kimi_linear": {"layer_types": HYBRID},
    "minicpm3": {"dim_model_base": 32},
    "qwen4_exp_text": INDEXER | {"indexer_compress_ratio": 4},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * LAYERS},
    "xlstm": {"qk_dim_factor": 1.0},
    "zamba": {"attention_head_dim": 32, "layers_block_type": ["linear_attention", "hybrid"] * 2},
    "zamba2": {
        "attention_head_dim": 32,
        "layers_block_type": ["linear_attention", "hybrid"] * 2,
        "hybrid_layer_ids": [1, 3],
    },
    "zaya": {"num_experts_per_tok": 1},
}


def tiny(kind: str, eos: int) -> Any:
    return CONFIG_MAPPING[kind](**_settings(CONFIG_MAPPING[kind], eos))


def _settings(config_class: Any, eos: int) -> dict[str, Any]:
    default = config_class()
    values = {field.name: vars(default).get(field.name) for field in dataclasses.fields(default)}
    settings: dict[str, Any] = {}
    for key, value in values.items():
        size = next((size for pattern, size in SIZES.items() if re.fullmatch(pattern, key)), None)
        if key in default.sub_configs and value is not None:
            settings[key] = _settings(type(value), eos) | {"model_type": value.model_type}
        elif key.endswith("_token_id") and key[:3] in ("bos", "eos", "pad") and value is not None:
            settings[key] = eos if key == "eos_token_id" else 0
        elif size and (
            (type(value) is int and value > 0) or (value is None and re.search("key_value|head_dim|experts", key))
        ):
            settings[key] = size
        elif key in ("initializer_range", "init_std"):
            settings[key] = 0.1
        elif key == "is_decoder":
            settings[key] = True
    if "kv_lora_rank" in values:  # latent attention has a key for each head, and rotates a part of it
        settings |= {"num_key_value_heads": 4} | ({"head_dim": 8} if "head_dim" in settings else {})
    return settings | SPECIAL.get(config_class.model_type, {})

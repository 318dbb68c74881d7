"""Today's model families at a tiny size, with random weights, in the form in which each is published.

That is its class, its wrapper, its tensors' names and its chat template. Sizes suit vLLM's CPU kernels.
"""

import json
import shutil
from typing import NamedTuple

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from tests.support.templates import tokenizer_for

DENSE = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 2048,
    "initializer_range": 0.1,
}
NO_HEAD_DIM = {key: value for key, value in DENSE.items() if key != "head_dim"} | {"hidden_size": 128}
MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
WINDOW = {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]}
DELTA = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
}
MROPE = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [2, 1, 1], "mrope_interleaved": True}
QWEN3_5 = DENSE | DELTA | {"rope_parameters": MROPE | {"partial_rotary_factor": 0.25}}
QWEN3_VL = {
    "moe_intermediate_size": 96,
    "norm_topk_prob": True,
    "rope_parameters": MROPE | {"mrope_section": [6, 5, 5]},
}
LATENT = {"kv_lora_rank": 512, "q_lora_rank": 32, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
LATENT |= {"head_dim": 64, "num_key_value_heads": 4}
DEEPSEEK_MOE = {
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "first_k_dense_replace": 1,
}
DEEPSEEK_MOE |= {"n_group": 1, "topk_group": 1, "topk_method": "noaux_tc", "scoring_func": "sigmoid"}
SHARED_EXPERT = MOE | {"shared_expert_intermediate_size": 32}
MAMBA2 = {"mamba_num_heads": 4, "mamba_head_dim": 32, "ssm_state_size": 16, "n_groups": 2, "chunk_size": 16}
NEMOTRON = {"hybrid_override_pattern": "M*-E", "num_hidden_layers": 4, "n_routed_experts": 4}
NEMOTRON |= {"moe_intermediate_size": 32, "moe_shared_expert_intermediate_size": 32}
GPT_OSS = {"intermediate_size": 64, "num_local_experts": 4, "num_experts_per_tok": 2, "max_position_embeddings": 131072}
LFM2 = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"], "conv_dim": 128, "block_dim": 128}
GEMMA4 = {"num_hidden_layers": 4, "layer_types": WINDOW["layer_types"] * 2, "num_kv_shared_layers": 2}
GEMMA4 |= {"global_head_dim": 64, "hidden_size_per_layer_input": 8, "final_logit_softcapping": 3.0}
GEMMA4_MOE = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
GEMMA4_MOE |= {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
VIT = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2}
QWEN_VIT = {"hidden_size": 32, "intermediate_size": 32, "depth": 3, "num_heads": 2, "out_hidden_size": 64}
QWEN_VIT |= {"patch_size": 4, "num_position_embeddings": 16}
GEMMA4_VIT = VIT | {"num_key_value_heads": 2, "head_dim": 16, "patch_size": 4, "position_embedding_size": 16}
SIGLIP = VIT | {"image_size": 16, "patch_size": 4, "vision_use_head": False}


class Family(NamedTuple):
    model_class: str
    template: str
    text: dict
    wrapper: dict | None = None  # the outer config's settings
    experts: str = "converted"  # how its files hold them, if not as `save_pretrained` does


def gemma4(text):
    return Family("Gemma4ForConditionalGeneration", "gemma4", DENSE | WINDOW | text, {"vision_config": GEMMA4_VIT})


FAMILIES = {
    "Qwen3.5": Family("Qwen3_5ForConditionalGeneration", "qwen3_5_nothink", QWEN3_5, {"vision_config": QWEN_VIT}),
    "Qwen3.5-MoE": Family(
        "Qwen3_5MoeForConditionalGeneration", "qwen3_6", QWEN3_5 | SHARED_EXPERT, {"vision_config": QWEN_VIT}, "fused"
    ),
    "Qwen3-Next": Family("Qwen3NextForCausalLM", "qwen3_instruct_2507", DENSE | DELTA | SHARED_EXPERT),
    "Qwen3-MoE": Family("Qwen3MoeForCausalLM", "qwen3", DENSE | MOE),
    "Qwen3-VL-MoE": Family(
        "Qwen3VLMoeForConditionalGeneration",
        "qwen3_vl",
        DENSE | MOE | QWEN3_VL,
        {"vision_config": QWEN_VIT | {"deepstack_visual_indexes": [1]}},
        "transposed",
    ),
    "GLM-4": Family("Glm4ForCausalLM", "glm4moe", DENSE),
    "DeepSeek-V3": Family("DeepseekV3ForCausalLM", "deepseekv3", DENSE | LATENT | DEEPSEEK_MOE),
    "LFM2": Family("Lfm2ForCausalLM", "lfm2", NO_HEAD_DIM | LFM2),
    "Nemotron-H": Family("NemotronHForCausalLM", "nemotron_3_nano", DENSE | MAMBA2 | NEMOTRON),
    "gpt-oss": Family("GptOssForCausalLM", "gptoss", DENSE | WINDOW | GPT_OSS),
    "Granite": Family("GraniteForCausalLM", "smollm2", NO_HEAD_DIM | {"logits_scaling": 3.0}),
    "Cohere": Family("Cohere2ForCausalLM", "cohere", NO_HEAD_DIM | WINDOW | {"logit_scale": 0.25}),
    "Gemma-3": Family(
        "Gemma3ForConditionalGeneration",
        "gemma3",
        DENSE | WINDOW | {"query_pre_attn_scalar": 32},
        {"vision_config": SIGLIP, "mm_tokens_per_image": 4},
    ),
    "Gemma-4": gemma4(GEMMA4),
    "Gemma-4-MoE": gemma4(GEMMA4_MOE | {"global_head_dim": 64}),
    "Mistral-3": Family(
        "Mistral3ForConditionalGeneration",
        "mistral_v3",
        DENSE | {"model_type": "mistral", "sliding_window": None, "tie_word_embeddings": False},
        {"vision_config": VIT | {"model_type": "pixtral", "head_dim": 16, "image_size": 16, "patch_size": 4}},
    ),
    "Mixtral": Family("MixtralForCausalLM", "mistral", DENSE | {"num_local_experts": 4}),
    "OLMo-2": Family("Olmo2ForCausalLM", "olmo3_instruct", NO_HEAD_DIM),
    "OLMo-3": Family("Olmo3ForCausalLM", "olmo3_instruct", NO_HEAD_DIM | WINDOW),
    "SmolLM3": Family("SmolLM3ForCausalLM", "smollm2", NO_HEAD_DIM | {"no_rope_layer_interval": 2}),
}
DELTA_RULE = ("Qwen3.5", "Qwen3.5-MoE", "Qwen3-Next")  # vLLM's CPU build runs these only in bf16
PROCESSOR = {"preprocessor_config.json": {"do_resize": False}, "processor_config.json": {"image_seq_length": 4}}


def write_family(folder, name, dtype=torch.float32, **settings):
    """The end token is made likely, so that samples stop at many different lengths."""
    family = FAMILIES[name]
    tokenizer, model_class = tokenizer_for(family.template), getattr(transformers, family.model_class)
    ids = {"eos_token_id": tokenizer.eos_token_id, "bos_token_id": tokenizer.bos_token_id, "pad_token_id": 0}
    text = family.text | ids | {"vocab_size": 320} | settings
    if name.startswith("Gemma-4"):
        text["vocab_size_per_layer_input"] = text["vocab_size"]
    if family.wrapper:
        outer = {"initializer_range": 0.1} | {key: text[key] for key in text.keys() & {"tie_word_embeddings"}}
        text = {"text_config": text} | json.loads(json.dumps(family.wrapper)) | outer
    torch.manual_seed(0)
    model = model_class(AutoConfig.for_model(model_class.config_class.model_type, **text))
    unsettle(model)
    model.generation_config.eos_token_id = [tokenizer.eos_token_id, *range(200, 220)]
    model.to(dtype).save_pretrained(folder, save_original_format=family.experts == "converted")
    if family.experts == "transposed":
        stored = load_file(folder / "model.safetensors")
        turned = {key: (t.mT if ".experts." in key else t).contiguous().clone() for key, t in stored.items()}
        save_file(turned, folder / "model.safetensors", {"format": "pt"})
    tokenizer.save_pretrained(folder)
    for file, content in PROCESSOR.items() if family.wrapper else ():
        (folder / file).write_text(json.dumps(content))
    return folder


@torch.no_grad()
def unsettle(model):
    """As initialized, norms are all alike, sinks take next to nothing, and a state is gone in two tokens."""
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight.uniform_(-4, -1)
        elif name.endswith(("sinks", "dt_bias")):
            weight.normal_()
        elif weight.dim() == 1:
            weight += 0.1 * torch.randn_like(weight)
        elif "conv" in name.rpartition(".")[0].rpartition(".")[2]:
            weight.normal_(std=0.5)
        if name.endswith("k_norm.weight") and model.config.model_type == "gemma4":
            weight *= len(weight) ** -0.5  # it does not scale its scores, and even the stock gradient would be 3e-4 off
    for name, buffer in model.named_buffers():
        if name.endswith(("e_score_correction_bias", "layer_scalar")):
            buffer += 0.1 * torch.randn_like(buffer)


def quantized_twins(folder, method):
    """gpt-oss in MXFP4 or Mistral 3 in FP8, and the same weights in fp32, worked out from the formats' definitions."""
    name = {"mxfp4": "gpt-oss", "fp8": "Mistral-3"}[method]
    whole = write_family(folder / "whole", name)
    small = shutil.copytree(whole, folder / "small")
    plain, packed = (load_file(small / "model.safetensors") for _ in range(2))
    for key, weight in plain.items():
        if method == "mxfp4" and key.endswith(("experts.gate_up_proj", "experts.down_proj")):
            codes = torch.randint(16, packed.pop(key).mT.shape).unflatten(-1, (-1, 32))
            exponents = torch.randint(120, 123, codes.shape[:-1])
            values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes % 8] * (1 - 2 * (codes // 8))
            plain[key] = (values * 2.0 ** (exponents[..., None] - 127)).flatten(-2).mT.contiguous()
            packed[f"{key}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).byte()
            packed[f"{key}_scales"] = exponents.byte()
        elif method == "fp8" and key.startswith("language_model") and key.endswith("_proj.weight"):
            packed[key], packed[f"{key}_scale_inv"] = (weight * 64).to(torch.float8_e4m3fn), torch.tensor(1 / 64)
            packed[key.replace("weight", "activation_scale")] = torch.tensor(1.0)
            plain[key] = packed[key].float() / 64
    described = {"quant_method": method}
    if method == "fp8":
        described |= {"activation_scheme": "static", "weight_block_size": None}
        described |= {"modules_to_not_convert": ["model.vision_tower", "model.multi_modal_projector", "lm_head"]}
    config = json.loads((small / "config.json").read_text()) | {"quantization_config": described}
    (small / "config.json").write_text(json.dumps(config))
    for own, tensors in ((whole, plain), (small, packed)):
        save_file({key: t.clone() for key, t in tensors.items()}, own / "model.safetensors", {"format": "pt"})
    return small, whole

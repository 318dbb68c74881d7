"""What the tests of the real vLLM share."""

import itertools

import torch
import torch.nn.functional as F

VLLM = {"rollout": {"engine": "vllm", "vllm": {"args": {"enforce_eager": True}}}}
EAGER = {"TORCHDYNAMO_DISABLE": "1"}
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def gaps(run, phase=""):
    return [line["rollout/logprob_gap"] for line in run.metrics(phase) if line["step"]]


def delta_rule_in_plain_torch():
    """A token at a time, in fp32. The weights, their layout, the gates and the states' slots are vLLM's."""
    from vllm import _custom_ops
    from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention as gdn

    from oneloop.engines.vllm import vllm_quirks

    def core(mixed_qkv, b, a, core_attn_out, layer_name):
        context = gdn.get_forward_context()
        layer = context.no_compile_layers[gdn._resolve_layer_name(layer_name)]
        if context.attn_metadata is None:
            return
        batch = context.attn_metadata[layer.prefix]
        bounds, taps = batch.non_spec_query_start_loc.tolist(), layer.conv1d.weight.flatten(1)
        for row, (start, stop) in enumerate(itertools.pairwise(bounds)):
            window, state = (cache[batch.non_spec_state_indices_tensor[row]] for cache in layer.kv_cache)
            window = window.view(len(taps), -1)
            if row >= batch.num_decodes and not batch.has_initial_state[row]:
                window.zero_(), state.zero_()
            for t in range(start, stop):
                recent = torch.cat([window, mixed_qkv[t, :, None]], 1)
                window.copy_(recent[:, 1:])
                q, k, v = (x[0, 0] for x in layer.rearrange_mixed_qkv(F.silu((recent * taps).sum(1))[None]))
                q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
                q, k = (x.repeat_interleave(len(v) // len(x), 0) for x in (q, k))
                state *= (-layer.A_log.exp() * F.softplus(a[t] + layer.dt_bias)).exp()[:, None, None]
                missing = (v - torch.einsum("hvk,hk->hv", state, k)) * b[t].sigmoid()[:, None]
                state += missing[:, :, None] * k[:, None]
                core_attn_out[t] = torch.einsum("hvk,hk->hv", state, q) * q.shape[1] ** -0.5

    gdn.register_cpu_gdn_attention_ops, torch.ops.vllm.cpu_gdn_attention_core = lambda: None, core
    del _custom_ops.causal_conv1d_weight_pack
    vllm_quirks.check_precision = lambda *_: None


def sync_only_once():
    from oneloop.engines.vllm.vllm_engine import VllmEngine

    load = VllmEngine._load

    def once(self, network):
        load(self, network)
        VllmEngine._load = lambda *_: None

    VllmEngine._load = once

"""What vLLM needs before it starts: environment variables, the arguments of `vllm.LLM`, and the model's config."""

import os
import sysconfig
from typing import Any

import torch

from oneloop.engines.vllm import vllm_quirks
from oneloop.engines.vllm.vllm_reload import require_layerwise_reload
from oneloop.models.hf.model_spec import ModelSpec
from oneloop.runtime.errors import UserError
from oneloop.settings.choices import VllmChoices
from oneloop.settings.schema import VllmConfig

DEFAULT_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_LOGGING_LEVEL": "WARNING",
    "VLLM_MAX_STOP_STRINGS": "1024",  # The default of 4 is meant for servers, but later versions apply it here too.
    # vLLM reads the variables that torchrun would set, though it joins the existing process group.
    "RANK": "0",
    "LOCAL_RANK": "0",
    "WORLD_SIZE": "1",
}


def set_environment() -> None:
    """Set the environment variables that vLLM needs to run inside this process, and put Python's scripts on PATH.

    Call this before importing vLLM, which reads some on import. Raise `UserError` if the user has set VLLM_RELOAD_MODE
    to anything but "layerwise".
    """
    for name, value in DEFAULT_ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    # FlashInfer runs `ninja`, which pip put beside this Python. Only an activated environment has it on the PATH.
    scripts_folder = sysconfig.get_path("scripts")
    search_path = os.get_exec_path()
    if scripts_folder not in search_path:
        os.environ["PATH"] = os.pathsep.join([*search_path, scripts_folder])
    require_layerwise_reload()


def write_trainer_config(spec: ModelSpec, folder: str) -> None:
    """Write a config.json into `folder` that describes the model as the trainer builds it."""
    model = spec.skeleton()
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)


def llm_arguments(
    spec: ModelSpec,
    config: VllmConfig,
    choices: VllmChoices,
    dtype: torch.dtype,
    max_model_len: int,
    for_model: dict[str, Any],
) -> dict[str, Any]:
    """Return the keyword arguments for `vllm.LLM`, except those for LoRA.

    `for_model` are further defaults that this model needs. The user's `rollout.vllm.args` may override the defaults.
    Setting RoPE there, or an argument that training depends on, raises `UserError`.
    """
    from vllm import EngineArgs

    defaults: dict[str, Any] = {
        "enable_prefix_caching": True,
        "seed": 0,
        "max_logprobs": -1,  # This means no limit. The kept sets of top-k and top-p are read from the top tokens.
        "kv_cache_memory_bytes": choices.cache_bytes,
    }
    if hasattr(EngineArgs, "enable_extensible_kv_cache"):
        defaults["enable_extensible_kv_cache"] = False  # It would cap torch's allocator, and so the trainer too.
    if not torch.cuda.is_available():
        defaults |= vllm_quirks.cpu_arguments()
    if choices.most_samples:
        defaults["max_num_seqs"] = choices.most_samples
    defaults |= for_model

    fixed = {
        "model": spec.base,
        "dtype": str(dtype).removeprefix("torch."),
        "max_model_len": max_model_len,
        "gpu_memory_utilization": choices.share,
        "tensor_parallel_size": config.tensor_parallel,
        "distributed_executor_backend": "external_launcher",
        "load_format": "dummy",  # The first sync fills in the weights.
        "logprobs_mode": "processed_logprobs",  # These are after temperature, as the trainer computes them.
        "generation_config": "vllm",  # The model's own top-p and penalties must not apply.
    }
    user_arguments = config.args
    conflicts = sorted(fixed.keys() & user_arguments.keys())
    if conflicts:
        raise UserError(f"rollout.vllm.args.{conflicts[0]}: oneloop sets this itself, from other keys. Remove it.")
    if "rope" in repr(user_arguments.get("hf_overrides")):
        raise UserError(
            "rollout.vllm.args.hf_overrides: the trainer would not get these RoPE settings, and so would train "
            "another model than the one that samples. Put them into the model's config.json."
        )
    return defaults | user_arguments | fixed | {"enable_sleep_mode": choices.sleeps and torch.cuda.is_available()}

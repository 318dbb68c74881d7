"""vLLM inside the trainer's process. Weights reach it as tensors, and never through the disk."""

import os
from array import array
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from oneloop.engines.engine import Completion, Engine, Request, Sampling
from oneloop.models.model_spec import ModelSpec
from oneloop.models.network import Network
from oneloop.runtime.errors import UserError, brief
from oneloop.settings.schema import VllmConfig

ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_LOGGING_LEVEL": "WARNING",
    # vLLM reads what torchrun would set, though it joins the process group that exists.
    "RANK": "0",
    "LOCAL_RANK": "0",
    "WORLD_SIZE": "1",
}
_STARTED: list[Any] = []  # kept for good: an LLM that is collected destroys every process group, the trainer's too


class VllmEngine(Engine):
    name = "vllm"

    def __init__(
        self, spec: ModelSpec, config: VllmConfig, dtype: torch.dtype, max_model_len: int, share: float
    ) -> None:
        # vLLM takes these from the environment alone, some of them as it is imported.
        os.environ.update(ENVIRONMENT | dict(os.environ) | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"})
        from vllm import LLM, EngineArgs

        self.ranks_per_copy, self.dtype = config.tensor_parallel, dtype
        self.holds: object = None  # the version of the network's weights
        defaults = {"enable_prefix_caching": True, "enable_sleep_mode": torch.cuda.is_available(), "seed": 0}
        if hasattr(EngineArgs, "enable_extensible_kv_cache"):  # it caps torch's allocator, and so the trainer too
            defaults["enable_extensible_kv_cache"] = False
        fixed = {
            "model": spec.base,
            "dtype": str(dtype).removeprefix("torch."),
            "max_model_len": max_model_len,
            "gpu_memory_utilization": share,
            "tensor_parallel_size": config.tensor_parallel,
            "distributed_executor_backend": "external_launcher",
            "load_format": "dummy",  # the first sync fills it
            "logprobs_mode": "processed_logprobs",  # after temperature, as the trainer computes them
            "generation_config": "vllm",  # not the model's own top-p and penalties
        }
        if clash := sorted(fixed.keys() & config.args.keys()):
            raise UserError(f"rollout.vllm.args.{clash[0]}: oneloop sets this itself, from other keys.")
        arguments = defaults | config.args | fixed
        self.can_sleep, self.asleep = bool(arguments["enable_sleep_mode"]), False
        if self.can_sleep:
            torch.cuda.empty_cache()
        if config.tensor_parallel > 1 and not torch.cuda.is_available():
            _keep_to_gloo()
        with torch.random.fork_rng(devices=[torch.cuda.current_device()] if torch.cuda.is_available() else []):
            self.llm = LLM(**arguments)  # it reseeds the global generators
        _STARTED.append(self.llm)
        (self.model,) = self.llm.apply_model(lambda model: model)
        self.written = _record_loads(self.model)

        def hide_padding_rows(module: Any, inputs: Any, logits: Tensor | None) -> None:
            if logits is not None:
                logits[..., spec.vocab_size :] = -torch.inf

        if spec.vocab_size < spec.architecture.get_text_config().vocab_size:
            self.model.logits_processor.register_forward_hook(hide_padding_rows)

    def sync(self, network: Network) -> None:
        if self.holds is network.version:
            return
        if self.asleep:
            torch.cuda.empty_cache()
            self.llm.wake_up(tags=["weights"])
        self._load(network)
        if self.asleep:
            torch.cuda.empty_cache()
            self.llm.wake_up()
        if not self.llm.reset_prefix_cache():
            raise RuntimeError("vLLM kept its prefix cache, which the new weights make stale")
        self.holds, self.asleep = network.version, False

    def _load(self, network: Network) -> None:
        expected = {name for name, _ in self.model.named_parameters()}
        self.written.clear()
        self.llm.collective_rpc("reload_weights", kwargs={"weights_iterator": network.stock_weights(self.dtype)})
        if missing := sorted(expected - self.written):
            raise RuntimeError(f"the sync left {len(missing)} of vLLM's parameters unwritten, such as {missing[0]}")

    def generate(self, network: Network, requests: Sequence[Request], sampling: Sampling) -> list[Completion]:
        from vllm import SamplingParams

        settings = [
            SamplingParams(
                seed=request.seed,  # one request per sample: with n > 1, neighbouring seeds share streams
                max_tokens=sampling.max_new_tokens,
                temperature=sampling.temperature,
                top_p=sampling.top_p,
                top_k=sampling.top_k or 0,
                ignore_eos=True,
                stop_token_ids=sorted(sampling.stop_ids),
                stop=list(sampling.stop_strings),
                detokenize=bool(sampling.stop_strings),
                skip_special_tokens=False,
                logprobs=0,  # the sampled token's alone
                flat_logprobs=True,
            )
            for request in requests
        ]
        prompts = [{"prompt_token_ids": request.prompt_ids} for request in requests]
        results = self.llm.generate(prompts, settings, use_tqdm=False) if requests else []
        return [
            Completion(
                array("i", output.token_ids),
                array("f", output.logprobs.logprobs),
                truncated=output.finish_reason == "length",
            )
            for result in results
            for output in result.outputs
        ]

    def sleep(self) -> None:
        if self.can_sleep and not self.asleep:
            self.llm.sleep(level=2)  # discards the weights too: every sync sends all of them
            self.holds, self.asleep = None, True


def _record_loads(model: Any) -> set[str]:
    """A set that the names of the model's parameters are added to as they are loaded.

    `reload_weights` returns nothing, and only logs a warning about a parameter that it got nothing for. Its steps
    differ between versions, so they cannot be taken here. That leaves wrapping the one method that knows.
    """
    load_weights, written = model.load_weights, set[str]()

    def recording(weights: Any) -> set[str]:
        try:
            written.update(names := load_weights(weights))
        except (ValueError, KeyError) as error:
            raise UserError(
                f"vLLM does not take this architecture's tensors under transformers' names ({brief(error)}). "
                "Set rollout.engine=torch."
            ) from None
        return names

    model.load_weights = recording
    return written


def _keep_to_gloo() -> None:
    """Left alone, vLLM's CPU ranks talk through files in /dev/shm whose names are the same in every run.

    They outlive the run, and no later or concurrent one could then start. vLLM has no setting for it.
    """
    from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator

    CpuCommunicator._all_group_ranks_share_shm_group_name = lambda _: False

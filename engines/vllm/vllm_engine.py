"""vLLM inside the trainer's process. Weights reach it as tensors, and never through the disk."""

import collections
import contextlib
import functools
import os
import sysconfig
import tempfile
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from oneloop.engines.engine import Completion, Engine, Request, Sampling, Stream
from oneloop.engines.vllm import adapter_probe, vllm_lora, vllm_quirks
from oneloop.engines.vllm.staged_adapter import Factors
from oneloop.engines.vllm.vllm_reload import WeightLoadTracker, require_layerwise_reload
from oneloop.models.hf.layout import as_saved, tied
from oneloop.models.hf.model_spec import ModelSpec
from oneloop.models.network import Network
from oneloop.models.shapes import Shapes
from oneloop.models.whole_weights import stock_weights
from oneloop.runtime import ranks
from oneloop.runtime.errors import UserError
from oneloop.runtime.logs.metrics import memory_in_use
from oneloop.settings.choices import VllmChoices
from oneloop.settings.schema import VllmConfig

ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_LOGGING_LEVEL": "WARNING",
    "VLLM_MAX_STOP_STRINGS": "1024",  # its default of 4 is meant for servers, and later versions apply it here too
    # vLLM reads what torchrun would set, though it joins the process group that exists.
    "RANK": "0",
    "LOCAL_RANK": "0",
    "WORLD_SIZE": "1",
}
_STARTED: list[Any] = []  # kept for good: an LLM that is collected destroys every process group, the trainer's too


class VllmEngine(Engine):
    name = "vllm"

    def __init__(
        self,
        spec: ModelSpec,
        shapes: Shapes,
        config: VllmConfig,
        choices: VllmChoices,
        dtype: torch.dtype,
        max_model_len: int,
    ) -> None:
        """`shapes` has the adapter that any phase will train."""
        set_environment()
        from vllm import LLM, EngineArgs
        from vllm.model_executor.layers.logits_processor import LogitsProcessor

        self.ranks_per_copy, self.dtype, self.choices = config.tensor_parallel, dtype, choices
        self.bucket_bytes, self.can_sleep, self.asleep = config.sync_bucket_mib * 2**20, choices.sleeps, False
        self.holds: object = None  # the version of the network's weights
        self.holds_base: object = None  # and of the base under its adapter
        self.keys: dict[int, int] = {}  # of the unfinished requests, by vLLM's numbers for them
        defaults: dict[str, Any] = {"enable_prefix_caching": True, "seed": 0}
        defaults["kv_cache_memory_bytes"] = choices.cache_bytes
        if hasattr(EngineArgs, "enable_extensible_kv_cache"):  # it caps torch's allocator, and so the trainer too
            defaults["enable_extensible_kv_cache"] = False
        if not torch.cuda.is_available():
            defaults |= vllm_quirks.cpu_arguments()
        if choices.most_samples:
            defaults["max_num_seqs"] = choices.most_samples
        if shapes.tower:
            defaults |= self._tower_arguments()
        if spec.quantization or not spec.is_whole:
            self.description = tempfile.TemporaryDirectory(prefix="oneloop-")
            defaults["hf_config_path"] = _described(spec, self.description.name)
        fixed = {
            "model": spec.base,
            "dtype": str(dtype).removeprefix("torch."),
            "max_model_len": max_model_len,
            "gpu_memory_utilization": choices.share,
            "tensor_parallel_size": config.tensor_parallel,
            "distributed_executor_backend": "external_launcher",
            "load_format": "dummy",  # the first sync fills it
            "logprobs_mode": "processed_logprobs",  # after temperature, as the trainer computes them
            "generation_config": "vllm",  # not the model's own top-p and penalties
        }
        if clash := sorted(fixed.keys() & config.args.keys()):
            raise UserError(f"rollout.vllm.args.{clash[0]}: oneloop sets this itself, from other keys.")
        if "rope" in repr(config.args.get("hf_overrides")):
            raise UserError(
                "rollout.vllm.args.hf_overrides: the trainer would not get these RoPE settings, and so would train "
                "another model than the one that samples. Put them into the model's config.json."
            )
        arguments = defaults | config.args | fixed | {"enable_sleep_mode": choices.sleeps and torch.cuda.is_available()}
        self.why_merged: str | None = "rollout.vllm.lora says so" if config.lora == "merged" else None
        if shapes.adapted and not self._merges(self.why_merged or vllm_lora.obstacle(arguments, shapes), config):
            arguments |= vllm_lora.engine_arguments(shapes)
        torch.cuda.empty_cache()
        before = memory_in_use()
        if config.tensor_parallel > 1 and not torch.cuda.is_available():
            vllm_quirks.keep_to_gloo()
        stock_classes = vllm_quirks.StockClasses(skeleton := spec.skeleton())
        devices = [torch.cuda.current_device()] if torch.cuda.is_available() else []
        with torch.random.fork_rng(devices), vllm_lora.naming_the_way_out():
            self.llm = LLM(**arguments)  # it reseeds the global generators
        _STARTED.append(self.llm)
        (self.model,) = self.llm.apply_model(lambda model: model)
        stock_classes.take_back(self.model)
        self.loads = WeightLoadTracker(self.model)
        # A tied head is sent where vLLM has a layer for it, which may keep a copy in its kernel's layout.
        self.unsent = {name for name in tied(skeleton) if not self.loads.has_place_for(name)}
        self.memory = memory_in_use() - before
        self.slot = vllm_lora.AdapterSlot(self.llm, self.model) if shapes.adapted and not self.why_merged else None
        self.config, self.has_probed = config, False

        def hide_padding_rows(module: Any, inputs: Any, logits: Tensor | None) -> None:
            if logits is not None:
                logits[..., spec.vocab_size :] = -torch.inf

        if spec.vocab_size < spec.architecture.get_text_config().vocab_size:
            for module in (module for module in self.model.modules() if isinstance(module, LogitsProcessor)):
                module.register_forward_hook(hide_padding_rows)

    def _tower_arguments(self) -> dict[str, Any]:
        return {"language_model_only": True}  # vLLM then builds no tower, and needs no processor

    def _merges(self, reason: str | None, config: VllmConfig) -> bool:
        if reason and config.lora == "adapter":
            raise UserError(f"rollout.vllm.lora: {reason}. Use auto or merged.")
        self.why_merged = reason
        return reason is not None

    def _slot_for(self, network: Network) -> vllm_lora.AdapterSlot | None:
        return self.slot if network.spec.lora and not self.why_merged else None

    def describe(self, network: Network) -> str:
        how = "LoRA as an adapter" if self._slot_for(network) else f"LoRA merged: {self.why_merged}"
        return f"{self.name} ({how})" if network.spec.lora else self.name

    def prepare(self, network: Network) -> None:
        """Find out whether vLLM serves this network's adapter correctly. If it does not, it gets merged weights."""
        slot = self._slot_for(network)
        if self.has_probed or not slot:
            return
        self._wake_up_around(lambda: self._load_stock_weights(network, merge=False))
        self.has_probed, self.holds, self.holds_base = True, None, network.spec
        where = ranks.first_of_any(slot.refusal_of(adapter_probe.zero_factors(network), network))
        where = where or adapter_probe.first_unserved_layer(
            network, functools.partial(self._sample_with, network, slot)
        )
        if where:
            slot.unload()
            self._merges(f"vLLM cannot serve an adapter on {where}", self.config)

    def _sample_with(
        self, network: Network, slot: vllm_lora.AdapterSlot, factors: Factors, requests: Sequence[Request]
    ) -> list[Completion]:
        # The other layers get zeros, since vLLM fills the parts of a fused layer together.
        slot.activate(adapter_probe.zero_factors(network) | factors, network)
        self.llm.reset_prefix_cache()
        return self.generate(network, requests, Sampling(adapter_probe.NEW_TOKENS, 1.0, frozenset()))

    def sync(self, network: Network) -> None:
        if self.holds is network.version:
            return
        self._wake_up_around(lambda: self._load(network))
        if not self.llm.reset_prefix_cache():
            raise RuntimeError("vLLM kept its prefix cache, which the new weights make stale")
        self.holds = network.version

    def _wake_up_around(self, load: Callable[[], None]) -> None:
        """The weights get their memory back first, and the KV cache only once they are loaded."""
        if self.asleep:
            torch.cuda.empty_cache()
            self.llm.wake_up(tags=["weights"])
            ranks.all_gather(None)  # if that ran out of memory on one rank, no GPU may be left waiting for it
        load()
        if self.asleep:
            torch.cuda.empty_cache()
            self.llm.wake_up()
        self.asleep = False

    def _load(self, network: Network) -> None:
        """Under an adapter that is served as one, the base is sent once, and again only after sleep."""
        slot = self._slot_for(network)
        if not slot or self.holds_base is not network.spec:
            self._load_stock_weights(network, merge=not slot)
        if slot:
            slot.load(network, self.bucket_bytes, is_new_base=self.holds_base is not network.spec)
        self.holds_base = network.spec if slot else None

    def _load_stock_weights(self, network: Network, merge: bool) -> None:
        def weights() -> Iterator[tuple[str, Tensor]]:
            whole = stock_weights(network.model, self.dtype, merge, self.bucket_bytes)
            return as_saved(network.model, (pair for pair in whole if pair[0] not in self.unsent))

        self._reload(weights())
        if self.loads.lost_some:  # only ever in the first sync, and on all ranks alike
            self._reload(weights())

    def _reload(self, weights: Iterator[tuple[str, Tensor]]) -> None:
        self.loads.written.clear()
        if not torch.cuda.is_available():
            vllm_quirks.forget_expert_kernels(self.model)
        try:
            self.llm.collective_rpc("reload_weights", kwargs={"weights_iterator": weights})
        except Exception:
            collections.deque(weights, maxlen=0)  # the other ranks' GPUs must get through their gathers, to save
            raise
        if missing := self.loads.missing():
            raise RuntimeError(
                f"the sync left {len(missing)} of vLLM's parameters unwritten, such as {missing[0]}. "
                "rollout.engine=torch needs no sync."
            )

    def generate(self, network: Network, requests: Sequence[Request], sampling: Sampling) -> list[Completion]:
        finished = self._step(network, sampling, dict(enumerate(requests)))
        while self.keys:  # as vLLM's own `generate` does, which would keep every result whole
            finished |= self._step(network, sampling, {})
        return [finished[number] for number in range(len(requests))]

    @contextlib.contextmanager
    def stream(self, network: Network, sampling: Sampling) -> Iterator[Stream]:
        """Its prefix cache holds each episode's history. The ranks of a copy follow their first, step by step."""
        from vllm.distributed import get_tp_group

        def shared(message: Any) -> Any:
            if self.ranks_per_copy > 1:
                torch.distributed.broadcast_object_list(box := [message], group=get_tp_group().cpu_group, group_src=0)
                return box[0]
            return message

        yield lambda requests: self._step(network, sampling, shared(requests))
        while (requests := shared(None)) is not None:
            self._step(network, sampling, requests)

    def _step(self, network: Network, sampling: Sampling, requests: Mapping[int, Request]) -> dict[int, Completion]:
        if requests:
            prompts = [request.prompt_ids for request in requests.values()]
            settings, slot = [_settings(request, sampling) for request in requests.values()], self._slot_for(network)
            self.keys |= dict(enumerate(requests, self.llm.request_counter.counter))
            self._enqueue(network, prompts, settings, slot and slot.request)
        finished = {}
        for result in (result for result in (self.llm.llm_engine.step() if self.keys else ()) if result.finished):
            (output,) = result.outputs
            ids, logprobs = array("i", output.token_ids), array("f", output.logprobs.logprobs)
            assert output.logprobs.token_ids == list(ids), "vLLM gave other tokens' log-probabilities"
            finished[self.keys.pop(int(result.request_id))] = Completion(
                ids, logprobs, output.finish_reason == "length"
            )
            if ranks.rank() % self.ranks_per_copy == 0:
                self.prefilled += len(result.prompt_token_ids) - (result.num_cached_tokens or 0)
        return finished

    def _enqueue(self, network: Network, prompts: Sequence[Sequence[int]], settings: Sequence[Any], lora: Any) -> None:
        self.llm.enqueue([{"prompt_token_ids": ids} for ids in prompts], settings, lora_request=lora, use_tqdm=False)

    def sleep(self) -> None:
        if self.can_sleep and not self.asleep:
            self.llm.sleep(level=2)  # discards the weights too, which the trainer has
            self.holds, self.holds_base, self.asleep = None, None, True


def set_environment() -> None:
    """vLLM takes these settings from the environment alone, some of them as it is imported."""
    os.environ.update(ENVIRONMENT | dict(os.environ) | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"})
    # FlashInfer runs `ninja`, which pip put beside this Python. Only an activated environment has it on the PATH.
    scripts, path = sysconfig.get_path("scripts"), os.get_exec_path()
    if scripts not in path:
        os.environ["PATH"] = os.pathsep.join([*path, scripts])
    require_layerwise_reload()


def _settings(request: Request, sampling: Sampling) -> Any:
    from vllm import SamplingParams

    return SamplingParams(
        seed=request.seed,  # one request per sample: with n > 1, neighbouring seeds share streams
        max_tokens=request.max_new_tokens or sampling.max_new_tokens,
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


def _described(spec: ModelSpec, folder: str) -> str:
    """The model as the trainer has it, where the base's own config.json says otherwise."""
    model = spec.skeleton()
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    return folder

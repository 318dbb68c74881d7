"""The engine that runs vLLM inside the trainer's process. Weights reach vLLM as tensors, and never through the disk."""

import contextlib
import functools
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from oneloop.engines.engine import Completion, Engine, Request, Sampling, Stream
from oneloop.engines.vllm import adapter_probe, vllm_lora, vllm_quirks
from oneloop.engines.vllm.staged_adapter import Factors
from oneloop.engines.vllm.vllm_reload import WeightLoadTracker
from oneloop.engines.vllm.vllm_start import llm_arguments, set_environment, write_trainer_config
from oneloop.engines.vllm.vllm_stream import VllmStream
from oneloop.models.hf.layout import as_saved, tied_weight_names
from oneloop.models.hf.model_spec import ModelSpec
from oneloop.models.network import Network
from oneloop.models.shapes import Shapes
from oneloop.models.whole_weights import stock_weights
from oneloop.runtime import ranks
from oneloop.runtime.errors import UserError
from oneloop.runtime.logs.metrics import memory_in_use
from oneloop.settings.choices import VllmChoices
from oneloop.settings.schema import VllmConfig

# Every `vllm.LLM` stays in this list. If one were garbage-collected, it would destroy the trainer's process groups too.
_STARTED_LLMS: list[Any] = []


class VllmEngine(Engine):
    """The inference engine that samples with vLLM, and gets the trainer's weights in each `sync`.

    Under LoRA, vLLM serves the adapter as an adapter if it can, and a sync then sends only the adapter. Otherwise a
    sync sends all weights, with the adapter merged into them.
    """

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
        """Start vLLM in this process with dummy weights, which the first `sync` replaces by the trainer's.

        This sets vLLM's environment variables, decides whether a LoRA adapter is served as an adapter or merged, and
        masks the logits of ids that the tokenizer lacks. `choices` has vLLM's memory settings. `shapes` has the model's
        sizes, and must describe the LoRA adapter if any training phase has one.
        """
        set_environment()
        from vllm import LLM
        from vllm.model_executor.layers.logits_processor import LogitsProcessor

        self.config = config
        self.choices = choices
        self.dtype = dtype
        self.ranks_per_copy = config.tensor_parallel
        self.bucket_bytes = config.sync_bucket_mib * 2**20
        self.can_sleep = choices.sleeps
        self.asleep = False
        self.loaded_version: object = None  # the `Network.version` of the weights that vLLM has
        self.loaded_base: object = None  # the `ModelSpec` of the base weights that vLLM has under its adapter
        self.has_probed = False
        self.why_merged: str | None = "rollout.vllm.lora says so" if config.lora == "merged" else None

        arguments = llm_arguments(spec, config, choices, dtype, max_model_len, self._arguments_for_model(spec, shapes))
        if shapes.adapted and not self.why_merged:
            obstacle = vllm_lora.why_adapter_unsupported(arguments, shapes)
            if obstacle:
                self._fall_back_to_merging(obstacle)
            else:
                arguments |= vllm_lora.engine_arguments(shapes)

        torch.cuda.empty_cache()
        memory_before = memory_in_use()
        if not torch.cuda.is_available():
            vllm_quirks.allow_chunked_prefill_on_cpu()
            if config.tensor_parallel > 1:
                vllm_quirks.disable_shared_memory()
        skeleton = spec.skeleton()
        stock_classes = vllm_quirks.StockClasses(skeleton)
        devices = [torch.cuda.current_device()] if torch.cuda.is_available() else []
        # vLLM reseeds the global random generators as it starts, so torch's states are restored afterwards.
        with torch.random.fork_rng(devices), vllm_lora.explain_unsupported_targets():
            self.llm = LLM(**arguments)
        _STARTED_LLMS.append(self.llm)
        (self.model,) = self.llm.apply_model(lambda model: model)
        stock_classes.restore(self.model)
        self.max_batch_size = self.llm.llm_engine.vllm_config.scheduler_config.max_num_seqs
        self.load_tracker = WeightLoadTracker(self.model)
        # A tied head is sent only if vLLM has a parameter for it. That layer may keep a copy in its kernel's layout.
        self.skipped_weights = {
            name for name in tied_weight_names(skeleton) if not self.load_tracker.has_parameter(name)
        }
        self.memory = memory_in_use() - memory_before

        self.adapter_slot: vllm_lora.AdapterSlot | None = None
        if shapes.adapted and not self.why_merged:
            self.adapter_slot = vllm_lora.AdapterSlot(self.llm, self.model)
        if spec.vocab_size < spec.architecture.get_text_config().vocab_size:
            for module in self.model.modules():
                if isinstance(module, LogitsProcessor):
                    module.register_forward_hook(functools.partial(_mask_padding_logits, spec.vocab_size))

    def _arguments_for_model(self, spec: ModelSpec, shapes: Shapes) -> dict[str, Any]:
        """Return the arguments for `vllm.LLM` that make it build the same model as the trainer.

        If the trainer's model lacks the original's quantization or vision encoder, a matching config.json is written to
        a temporary folder for vLLM.
        """
        arguments = self._tower_arguments() if shapes.tower else {}
        if spec.quantization or not spec.is_whole:
            self.config_folder = tempfile.TemporaryDirectory(prefix="oneloop-")
            write_trainer_config(spec, self.config_folder.name)
            arguments["hf_config_path"] = self.config_folder.name
        return arguments

    def _tower_arguments(self) -> dict[str, Any]:
        """Return the arguments for `vllm.LLM` that load only the language model, without the vision encoder."""
        return {"language_model_only": True}

    def _fall_back_to_merging(self, reason: str) -> None:
        """Record `reason` as why vLLM cannot serve the LoRA adapter, so that later weight syncs send merged weights.

        Raise `UserError` if `rollout.vllm.lora` is "adapter", which forbids merging.
        """
        if self.config.lora == "adapter":
            raise UserError(f"rollout.vllm.lora: {reason}. Use auto or merged.")
        self.why_merged = reason

    def _adapter_slot_for(self, network: Network) -> vllm_lora.AdapterSlot | None:
        """Return the object that loads a LoRA adapter into vLLM, or None if the network has none or it is merged."""
        if network.spec.lora and not self.why_merged:
            return self.adapter_slot
        return None

    def describe(self, network: Network) -> str:
        """Return the engine's name and how it serves any LoRA adapter, for the first line that a run prints."""
        if not network.spec.lora:
            return self.name
        if self._adapter_slot_for(network):
            return f"{self.name} (LoRA as an adapter)"
        return f"{self.name} (LoRA merged: {self.why_merged})"

    def prepare(self, network: Network) -> None:
        """Test once whether vLLM applies a LoRA adapter as the trainer does, and fall back to merged weights if not.

        The test wakes vLLM, loads the base weights, and samples with random adapters. If the config forbids merging, a
        failure raises `UserError`. Without an unmerged adapter, nothing happens. All ranks must call this.
        """
        slot = self._adapter_slot_for(network)
        if self.has_probed or not slot:
            return
        self._wake_up_and_load(lambda: self._load_model_weights(network, merge=False))
        self.has_probed = True
        self.loaded_version = None
        self.loaded_base = network.spec

        load_failure = slot.try_activate(adapter_probe.zero_factors(network), network)
        unsupported_layers = ranks.first_problem_of_any_rank(load_failure)
        if not unsupported_layers:
            sample = functools.partial(self._sample_with_adapter, network, slot)
            unsupported_layers = adapter_probe.first_unserved_layer(network, sample)
        if unsupported_layers:
            slot.unload()
            self._fall_back_to_merging(f"vLLM cannot serve an adapter on {unsupported_layers}")

    def _sample_with_adapter(
        self, network: Network, slot: vllm_lora.AdapterSlot, factors: Factors, requests: Sequence[Request]
    ) -> list[Completion]:
        """Replace vLLM's LoRA adapter by the matrices `factors`, and sample 8 tokens for each request at temperature 1.

        Adapted layers that `factors` lacks get zeros. vLLM's prefix cache is reset first. This serves the start-up test
        of vLLM's LoRA support.
        """
        # The other layers get zeros, since vLLM fills the parts of a fused layer together.
        slot.activate(adapter_probe.zero_factors(network) | factors, network)
        self.llm.reset_prefix_cache()
        sampling = Sampling(max_new_tokens=adapter_probe.NEW_TOKENS, temperature=1.0, stop_ids=frozenset())
        return self.generate(network, requests, sampling)

    def sync(self, network: Network) -> None:
        """Wake vLLM, load the network's current weights, and reset the prefix cache. All ranks must call this.

        Nothing happens if vLLM already has this version of the weights.
        """
        if self.loaded_version is network.version:
            return
        self._wake_up_and_load(lambda: self._load(network))
        if not self.llm.reset_prefix_cache():
            raise RuntimeError("vLLM kept its prefix cache, which the new weights make stale")
        self.loaded_version = network.version

    def _wake_up_and_load(self, load_weights: Callable[[], None]) -> None:
        """Call `load_weights`, and wake vLLM if it is asleep. All ranks must call this.

        Waking allocates the weights' GPU memory before that call, and the KV cache after it.
        """
        if self.asleep:
            torch.cuda.empty_cache()
            self.llm.wake_up(tags=["weights"])
            # Barrier: if one rank ran out of memory just now, no GPU may be left waiting for it in an all-gather.
            ranks.all_gather(None)
        load_weights()
        if self.asleep:
            torch.cuda.empty_cache()
            self.llm.wake_up()
        self.asleep = False

    def _load(self, network: Network) -> None:
        """Send vLLM the trainer's weights. All ranks must call this.

        If vLLM serves a LoRA adapter unmerged, the adapter is sent, and the base weights only if vLLM lacks them.
        Otherwise all weights are sent, with any adapter merged into them.
        """
        slot = self._adapter_slot_for(network)
        if not slot:
            self._load_model_weights(network, merge=True)
            self.loaded_base = None
            return
        is_new_base = self.loaded_base is not network.spec
        if is_new_base:
            self._load_model_weights(network, merge=False)
        slot.load(network, self.bucket_bytes, is_new_base)
        self.loaded_base = network.spec

    def _load_model_weights(self, network: Network, merge: bool) -> None:
        """All-gather the model's weights in buckets, and load them into vLLM. All ranks must call this.

        With `merge`, any LoRA adapter is added to the weights that are sent. If vLLM loses some parameters in the first
        load, the weights are sent a second time.
        """

        def named_weights() -> Iterator[tuple[str, Tensor]]:
            """Return a new iterator over the tensors, named and laid out as in a checkpoint."""
            gathered = stock_weights(network.model, self.dtype, merge, self.bucket_bytes)
            wanted = ((name, tensor) for name, tensor in gathered if name not in self.skipped_weights)
            return as_saved(network.model, wanted)

        self._reload(named_weights())
        if self.load_tracker.must_reload_again:  # This happens only in the first sync, and on all ranks alike.
            self._reload(named_weights())

    def _reload(self, weights: Iterator[tuple[str, Tensor]]) -> None:
        """Pass these named tensors to vLLM's `reload_weights`, and raise if any of its parameters is left unwritten.

        If vLLM raises, the iterator is still run to its end, since the other ranks wait in its all-gathers. On the CPU,
        the mixture-of-experts kernels are dropped first, so that vLLM rebuilds them.
        """
        self.load_tracker.written.clear()
        if not torch.cuda.is_available():
            vllm_quirks.forget_expert_kernels(self.model)
        try:
            self.llm.collective_rpc("reload_weights", kwargs={"weights_iterator": weights})
        except Exception:
            # The iterator all-gathers as it goes. The other ranks' GPUs must finish that to save a checkpoint.
            for _ in weights:
                pass
            raise
        missing = self.load_tracker.missing()
        if missing:
            raise RuntimeError(
                f"the sync left {len(missing)} of vLLM's parameters unwritten, such as {missing[0]}. "
                "rollout.engine=torch needs no sync."
            )

    def generate(self, network: Network, requests: Sequence[Request], sampling: Sampling) -> list[Completion]:
        """Sample one completion for each of this rank's requests. All ranks must call this, even with no requests."""
        # `LLM.generate` runs the same loop, but would keep each of vLLM's full result objects until the end.
        stream = self._new_stream(network, sampling)
        finished = stream.step(dict(enumerate(requests)))
        while len(finished) < len(requests):
            finished |= stream.step({})
        return [finished[index] for index in range(len(requests))]

    @contextlib.contextmanager
    def stream(self, network: Network, sampling: Sampling) -> Iterator[Stream]:
        """Yield a `Stream` for continuous batching. All ranks must call this."""
        stream = self._new_stream(network, sampling)
        yield stream
        stream.catch_up()

    def _new_stream(self, network: Network, sampling: Sampling) -> VllmStream:
        """Return a stream without requests, which samples with any adapter that vLLM serves for this network."""
        slot = self._adapter_slot_for(network)
        enqueue = functools.partial(self._enqueue, network, lora_request=slot.request if slot else None)
        return VllmStream(self, self.llm, enqueue, sampling, network.spec.vocab_size)

    def _enqueue(
        self, network: Network, prompts: Sequence[Sequence[int]], sampling_params: Sequence[Any], lora_request: Any
    ) -> None:
        """Add one request to vLLM's queue for each prompt."""
        inputs = [{"prompt_token_ids": ids} for ids in prompts]
        self.llm.enqueue(inputs, sampling_params, lora_request=lora_request, use_tqdm=False)

    def sleep(self) -> None:
        """Free vLLM's weights and KV cache until the next `sync`, if this engine was set up to sleep."""
        if self.can_sleep and not self.asleep:
            self.llm.sleep(level=2)  # Level 2 discards the weights too. The trainer still has them.
            self.loaded_version = None
            self.loaded_base = None
            self.asleep = True


def _mask_padding_logits(vocab_size: int, module: Any, inputs: Any, logits: Tensor | None) -> None:
    """Set the logits from index `vocab_size` on to -inf, in place, since the tokenizer lacks those ids.

    With `vocab_size` bound, this is a forward hook.
    """
    if logits is not None:
        logits[..., vocab_size:] = -torch.inf

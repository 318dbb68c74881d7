"""Which engine a phase gets, and how much memory."""

import importlib.util
from collections.abc import Sequence
from dataclasses import replace

import torch

from oneloop.engines.engine import Engine
from oneloop.engines.torch_engine import TorchEngine
from oneloop.engines.vllm_engine import VllmEngine
from oneloop.models.loading import compute_dtype
from oneloop.models.lora import new_config
from oneloop.plan import memory
from oneloop.plan.phase_spec import PhaseSpec
from oneloop.runtime import ranks
from oneloop.runtime.errors import UserError
from oneloop.settings.schema import Config

PREFILL_MICRO_BATCHES = 4  # a pass without gradient holds one layer's activations, not all


def torch_engine(config: Config) -> TorchEngine:
    return TorchEngine(config.rollout.batch_size, PREFILL_MICRO_BATCHES * config.train.micro_batch_tokens)


def engine_kind(config: Config) -> tuple[str, str]:
    """The engine's name, and why `auto` did not take vLLM."""
    installed = importlib.util.find_spec("vllm") is not None
    if config.rollout.engine == "vllm" and not installed:
        raise UserError("rollout.engine: vLLM is not installed. `pip install vllm`, or set rollout.engine=torch.")
    if config.rollout.engine != "auto":
        return config.rollout.engine, ""
    if not torch.cuda.is_available():
        return "torch", "no GPU"
    return ("vllm", "") if installed else ("torch", "vLLM is not installed")


def plan_memory(spec: PhaseSpec, hardware: memory.Hardware | None = None) -> memory.Plan:
    """For this machine, unless `hardware` describes another, on which `auto` is taken to find vLLM."""
    uses_vllm = spec.config.rollout.engine != "torch" if hardware else engine_kind(spec.config)[0] == "vllm"
    model = spec.model
    if spec.config.model.lora and not model.lora:  # a later phase adds the adapter
        model = replace(model, lora=new_config(model.skeleton(), spec.config.model.lora, model.base))
    return memory.plan(spec, model, hardware or memory.this_machine(ranks.world_size()), uses_vllm)


class Engines:
    """Builds each phase's engine. vLLM cannot be torn down within a process, so the phases share one."""

    def __init__(self, specs: Sequence[PhaseSpec]) -> None:
        self.specs = [spec for spec in specs if spec.samples]
        self._vllm: VllmEngine | None = None

    def for_phase(self, spec: PhaseSpec) -> Engine:
        config = spec.config
        if not spec.samples or engine_kind(config)[0] == "torch":
            return torch_engine(config)
        if self._vllm is None:
            plans = [plan_memory(other) for other in self.specs]
            for problem in (problem for plan in plans if plan.hardware.is_cuda for problem in plan.problems()):
                ranks.print0_once(f"warning: {problem}")
            share = min(plan.vllm_share or 1 for plan in plans)
            length = max(other.max_model_len for other in self.specs)
            self._vllm = VllmEngine(spec.model, config.rollout.vllm, compute_dtype(config.train), length, share)
            self._vllm.sleep()
        return self._vllm

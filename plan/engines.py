"""Which engine a phase gets, and how much memory."""

from collections.abc import Sequence

from oneloop.engines.engine import Engine, engine_kind
from oneloop.engines.torch_engine import TorchEngine
from oneloop.engines.vllm_engine import VllmEngine
from oneloop.models.loading import compute_dtype
from oneloop.plan.memory import plan_memory
from oneloop.plan.phase_spec import PhaseSpec
from oneloop.runtime import ranks


class Engines:
    """Builds each phase's engine. vLLM cannot be torn down within a process, so the phases share one."""

    def __init__(self, specs: Sequence[PhaseSpec]) -> None:
        self.specs = [spec for spec in specs if spec.samples]
        self._vllm: VllmEngine | None = None

    def for_phase(self, spec: PhaseSpec) -> Engine:
        config = spec.config
        if not spec.samples or engine_kind(config)[0] == "torch":
            return TorchEngine.of(config)
        if self._vllm is None:
            plans = [plan_memory(other) for other in self.specs]
            for problem in (problem for plan in plans if plan.hardware.is_cuda for problem in plan.problems()):
                ranks.print0_once(f"warning: {problem}")
            share = min(plan.vllm_share or 1 for plan in plans)
            length = max(other.max_model_len for other in self.specs)
            self._vllm = VllmEngine(spec.model, config.rollout.vllm, compute_dtype(config.train), length, share)
            self._vllm.sleep()
        return self._vllm

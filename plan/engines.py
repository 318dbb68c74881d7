"""Which engine a phase gets, beside what the memory plan chose for it."""

import functools
from collections.abc import Sequence

from oneloop.engines.builtin.torch_engine import TorchEngine
from oneloop.engines.engine import Engine, engine_kind
from oneloop.engines.vllm import vllm_images, vllm_quirks
from oneloop.engines.vllm.vllm_engine import VllmEngine
from oneloop.models.loading import compute_dtype
from oneloop.models.shapes import Shapes
from oneloop.plan.memory.advice import advise
from oneloop.plan.memory.choosing import Planner
from oneloop.plan.phase_spec import PhaseSpec
from oneloop.runtime import ranks
from oneloop.settings.choices import Choices


class Engines:
    """Builds each phase's engine. vLLM cannot be torn down within a process, so the phases share one."""

    def __init__(self, specs: Sequence[PhaseSpec]) -> None:
        planner = Planner()
        self.plans = {spec.config.phase: plan for spec, plan in zip(specs, planner.plan(specs), strict=True)}
        self.sampling = [spec for spec in specs if spec.needs_engine]
        self.configs = [spec.config for spec in specs]
        self._vllm: VllmEngine | None = None
        for spec in (spec for spec in self.sampling if engine_kind(spec.config)[0] == "vllm"):
            vllm_quirks.check_precision(spec.model, compute_dtype(spec.config.train))
            if spec.images:
                vllm_images.check_device(spec.model)
        if planner.hardware.is_cuda and any(plan.problems() for plan in self.plans.values()):
            self._warn(specs, planner)

    def _warn(self, specs: Sequence[PhaseSpec], planner: Planner) -> None:
        """The plan is an estimate, so the run goes on."""
        for phase, plan in self.plans.items():
            where = f"phase {phase}" if phase else "the run"
            for problem in plan.problems():
                ranks.print0(f"warning: by the memory plan, {where} does not fit. {problem}")
        for line in ranks.on_rank0(lambda: advise(specs, planner)):
            ranks.print0(line)

    def for_phase(self, spec: PhaseSpec) -> tuple[Engine, Choices]:
        config, plan = spec.config, self.plans[spec.config.phase]
        if not spec.needs_engine or engine_kind(config)[0] == "torch":
            return TorchEngine.of(config), plan.choices
        if self._vllm is None:
            assert plan.vllm
            length = max(other.max_model_len for other in self.sampling)
            shapes = Shapes.of(spec.model, next((c.model for c in self.configs if c.model.lora), None))
            images = [other.images for other in self.sampling if other.images]
            build = functools.partial(vllm_images.VllmImageEngine, images=images) if images else VllmEngine
            self._vllm = build(spec.model, shapes, config.rollout.vllm, plan.vllm, compute_dtype(config.train), length)
            self._vllm.sleep()
        return self._vllm, plan.choices

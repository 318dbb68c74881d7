"""Make the memory plan of a run's phases, and build the sampling engine of each: vLLM or the built-in torch engine."""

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
    """Builds each phase's sampling engine. vLLM cannot be torn down within a process, so the phases share one.

    The constructor plans the memory of all phases, and warns if any does not fit. All ranks must call it.
    """

    def __init__(self, specs: Sequence[PhaseSpec]) -> None:
        """Plan the GPU memory of every training phase, and warn if one does not fit. All ranks must call this.

        No sampling engine starts yet. Raises `UserError` if vLLM cannot run the model in this precision or on this
        device.
        """
        planner = Planner()
        self.plans = {spec.config.phase: plan for spec, plan in zip(specs, planner.plan(specs), strict=True)}
        self.sampling_specs = [spec for spec in specs if spec.needs_engine]
        self.configs = [spec.config for spec in specs]
        self._vllm: VllmEngine | None = None
        for spec in self.sampling_specs:
            if _uses_vllm(spec):
                vllm_quirks.check_precision(spec.model, compute_dtype(spec.config.train))
                if spec.images:
                    vllm_images.check_device(spec.model)
        if planner.hardware.is_cuda and any(plan.problems() for plan in self.plans.values()):
            self._warn_that_run_does_not_fit(specs, planner)

    def _warn_that_run_does_not_fit(self, specs: Sequence[PhaseSpec], planner: Planner) -> None:
        """Print why the run may not fit in memory, and what would help. The plan is an estimate, so the run goes on."""
        for phase, plan in self.plans.items():
            where = f"phase {phase}" if phase else "the run"
            for problem in plan.problems():
                ranks.print0(f"warning: by the memory plan, {where} does not fit. {problem}")
        for line in ranks.on_rank0(lambda: advise(specs, planner)):
            ranks.print0(line)

    def for_phase(self, spec: PhaseSpec) -> tuple[Engine, Choices]:
        """Return a training phase's sampling engine, and the trainer's memory settings, such as the micro-batch size.

        The built-in torch engine is made anew on each call. vLLM is started on first use, put to sleep if it is set up
        to sleep, and then shared by all phases.
        """
        choices = self.plans[spec.config.phase].choices
        if not _uses_vllm(spec):
            return TorchEngine.from_config(spec.config), choices
        if self._vllm is None:
            self._vllm = self._start_vllm(spec)
            self._vllm.sleep()
        return self._vllm, choices

    def _start_vllm(self, spec: PhaseSpec) -> VllmEngine:
        """Start and return one vLLM engine that can serve all of the run's training phases.

        It is sized for their longest context, their images and their LoRA adapter. Its other settings come from `spec`.
        """
        config = spec.config
        vllm_choices = self.plans[config.phase].vllm
        assert vllm_choices
        max_model_len = max(other.max_model_len for other in self.sampling_specs)
        lora_model_config = next((other.model for other in self.configs if other.model.lora), None)
        shapes = Shapes.of(spec.model, lora_model_config)
        images = [other.images for other in self.sampling_specs if other.images]
        build = functools.partial(vllm_images.VllmImageEngine, images=images) if images else VllmEngine
        return build(spec.model, shapes, config.rollout.vllm, vllm_choices, compute_dtype(config.train), max_model_len)


def _uses_vllm(spec: PhaseSpec) -> bool:
    """Whether this training phase generates any samples, and does so with vLLM."""
    return spec.needs_engine and engine_kind(spec.config).name == "vllm"

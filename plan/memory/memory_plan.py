"""The estimated bytes for each use of memory in one phase, the peaks that they add up to, and whether those fit."""

from dataclasses import dataclass

from oneloop.plan.memory.hardware import GIB, Hardware
from oneloop.plan.memory.image_memory import ImageBytes
from oneloop.settings.choices import Choices, VllmChoices

NO_IMAGES = ImageBytes(0, 0, 0, 0)


@dataclass
class MemoryPlan:
    """The settings chosen for one training phase, and the estimated bytes on each rank for each use of memory."""

    hardware: Hardware
    choices: Choices
    weights: float
    optimizer: float = 0.0
    teacher: float = 0.0  # the weights of the teacher and of the KL reference
    reward_models: float = 0.0  # their unsharded weights, with room for a forward pass
    graphs: float = 0.0  # what CUDA graphs keep from one step to the next
    gradients: float = 0.0  # this rank's shard
    gathered: float = 0.0  # all-gathered weights and their gradients, of all layers or only of the running ones
    activations: float = 0.0  # including a chunk of logits, and the teacher's final hidden states
    teacher_sampling: float = 0.0  # a teacher's unsharded weights and KV cache while it samples, in the update's room
    engine_weights: float = 0.0
    engine_cache: float = 0.0  # the engine's KV cache
    cache_per_sequence: float = 0.0  # vLLM's cache for one sample of the longest length
    state_per_sample: float = 0.0  # vLLM's cache for the recurrent layers of one sample, however short the sample is
    syncing: float = 0.0  # the buffers for copying new weights into vLLM
    vllm: VllmChoices | None = None
    images: ImageBytes = NO_IMAGES
    generates: bool = False  # A phase that does not sample never wakes vLLM.

    @property
    def resident(self) -> float:
        """The estimated bytes on each rank that stay allocated both while sampling and during the training update."""
        tensors = self.weights + self.optimizer + self.teacher + self.reward_models + self.images.kept + self.graphs
        return self.hardware.overhead + tensors

    @property
    def update_peak(self) -> float:
        """The estimated peak bytes on each rank during the training update, including vLLM's unless it sleeps."""
        awake_vllm = self.engine_weights + self.engine_cache if self.vllm and not self.vllm.sleeps else 0
        working = self.gradients + self.gathered + self.activations + self.images.updating
        return self.resident + max(working, self.teacher_sampling) + awake_vllm

    @property
    def sampling_peak(self) -> float:
        """The estimated peak bytes on each rank while generating, including the engine's weights and KV cache.

        If the phase never generates, it is just the bytes that always stay allocated, such as the weights.
        """
        if not self.generates:
            return self.resident
        return self.resident + self.syncing + self.engine_weights + max(self.engine_cache, self.cache_per_sequence)

    @property
    def room_for_cache(self) -> float:
        """The bytes that are free for the engine's KV cache while sampling."""
        return self.hardware.memory - self.resident - self.syncing - self.engine_weights

    @property
    def shortfall(self) -> float:
        """The bytes by which this plan does not fit on a device, or 0 if it fits.

        It sums the excess of the training update, the excess of sampling, and what the KV cache lacks to hold one
        sequence.
        """
        memory = self.hardware.memory
        lacking = (self.update_peak - memory, self.sampling_peak - memory, self.cache_per_sequence - self.engine_cache)
        return sum(size for size in lacking if size > 1)  # One byte may be a rounding error.

    def problems(self) -> list[str]:
        """Return a sentence for each of the update, sampling and vLLM's KV cache that does not fit in memory, or [].

        If the weights and their training state alone do not fit, the only sentence says that.
        """
        memory = self.hardware.memory

        def too_large(what: str, size: float) -> str:
            """Return a sentence that `what` would take `size` bytes, beside the device's memory, both in GiB."""
            return f"{what} would take {size / GIB:.2f} GiB of {memory / GIB:.2f}."

        if self.resident + self.gradients > memory:
            return [too_large("The weights and their training state alone", self.resident + self.gradients)]
        problems = []
        if self.update_peak > memory:
            problems.append(too_large("The update", self.update_peak))
        if self.sampling_peak > memory + 1:
            problems.append(too_large("Sampling", self.sampling_peak))
        elif self.engine_cache < self.cache_per_sequence:
            problems.append(
                f"vLLM's cache would be {self.engine_cache / GIB:.2f} GiB, and one sequence needs "
                f"{self.cache_per_sequence / GIB:.2f}."
            )
        return problems

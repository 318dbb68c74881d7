"""vLLM's part of the memory plan: what it needs, which share of each GPU it gets, and whether it sleeps."""

import math
from collections.abc import Sequence

from oneloop.models.shapes import Shapes
from oneloop.plan.memory.estimate import Estimator
from oneloop.plan.memory.hardware import GIB, Hardware
from oneloop.plan.memory.memory_plan import MemoryPlan
from oneloop.plan.memory.recurrent_memory import recurrent_state_bytes
from oneloop.plan.phase_spec import PhaseSpec
from oneloop.runtime.errors import UserError
from oneloop.settings.choices import VllmChoices
from oneloop.settings.schema import VllmConfig

VLLM_WORKSPACE = 3 * GIB  # for vLLM's activations, sampler and CUDA graphs, which come out of its share
VLLM_BLOCK = 16  # tokens in a page of vLLM's KV cache
VLLM_SLOTS = 1024  # the most samples that vLLM runs at once
EVALUATED_AT_ONCE = 64  # Each engine's cache has room for so many evaluation samples, however small a step's batch is.


class VllmEstimator(Estimator):
    """Estimates the memory of a training phase that samples with vLLM."""

    uses_vllm = True

    def _add_engine(self, plan: MemoryPlan) -> None:
        """Write into `plan` the estimated bytes of vLLM's weights and workspace, its KV cache, and weight-sync buffers.

        The cache is as large as a training step or an evaluation could use. The cache for one sequence of the longest
        length, and for one sample's recurrent state, are recorded too.
        """
        model = self.model
        config = self.spec.config.rollout.vllm
        bytes_per_token = self.itemsize * sum(
            layer.cached_per_rank(config.tensor_parallel) for layer in model.attention
        )
        if model.recurrent:
            # vLLM then makes every layer's pages as large as a recurrent state, and each sample has two to itself.
            largest_state = max(recurrent_state_bytes(layer, self.itemsize) for layer in model.recurrent)
            bytes_per_token_and_layer = bytes_per_token / max(1, len(model.attention))
            page = largest_state / config.tensor_parallel + VLLM_BLOCK * bytes_per_token_and_layer
            plan.state_per_sample = 2 * page * (len(model.recurrent) + len(model.windows))

        def cache_bytes(samples: int, group_size: int) -> float:
            """Return the bytes of vLLM's cache for `samples` completions, with one prompt for each group."""
            return bytes_per_token * self._cache_tokens(samples, group_size) + plan.state_per_sample * samples

        engines = max(1, self.hardware.ranks // config.tensor_parallel)
        for_training = cache_bytes(self._training_samples_per_engine(engines), self.spec.config.rollout.group_size)
        for_evaluation = cache_bytes(self._evaluation_samples_per_engine(engines), 1)
        plan.engine_weights = self.itemsize * model.total / config.tensor_parallel + VLLM_WORKSPACE
        plan.cache_per_sequence = bytes_per_token * self.spec.max_model_len + plan.state_per_sample
        plan.engine_cache = max(for_training, for_evaluation, 2 * plan.cache_per_sequence, GIB)

        largest_piece = model.largest_table
        if model.has_experts:  # A layer with experts is converted to vLLM's names as a whole.
            largest_piece = max(largest_piece, model.largest_layer)
        # Three buckets exist at once: the current one, its copy in vLLM's layout, and the previous one, of which vLLM
        # may still hold a tensor.
        plan.syncing = 3 * max(config.sync_bucket_mib * 2**20, self.itemsize * largest_piece)

    def _training_samples_per_engine(self, engines: int) -> int:
        """Return how many completions each vLLM engine generates in a training step, if there are `engines` engines.

        It is 0 if the phase only evaluates, or trains only on text that the model does not sample, as in SFT.
        """
        spec = self.spec
        if not spec.train_examples or "student" not in spec.objective.authors:
            return 0
        return math.ceil(self.samples_being_written / engines)

    def _evaluation_samples_per_engine(self, engines: int) -> int:
        """Return how many evaluation completions the KV cache of each of `engines` vLLM engines should hold at once.

        It is one engine's share of the largest held-out set, and at most 64 if the phase also trains.
        """
        spec = self.spec
        largest_set = max(map(len, spec.eval_sets.values()), default=0)
        samples = math.ceil(largest_set * spec.config.eval.samples / engines)
        return min(samples, EVALUATED_AT_ONCE) if spec.train_examples else samples

    def _cache_tokens(self, samples: int, group_size: int) -> int:
        """Return the most tokens in vLLM's KV cache for `samples` completions, if each `group_size` share a prompt.

        This includes room for one more prompt, and for two more cache pages for each completion.
        """
        return super()._cache_tokens(samples, group_size) + self.spec.prompt_limit + samples * 2 * VLLM_BLOCK


def check_tensor_parallel(spec: PhaseSpec, model: Shapes) -> None:
    """Raise a UserError if vLLM cannot split the model's attention heads over `rollout.vllm.tensor_parallel` ranks."""
    size = spec.config.rollout.vllm.tensor_parallel
    for layer in set(model.attention):
        if not layer.splits_over(size):
            raise UserError(
                f"rollout.vllm.tensor_parallel: vLLM cannot split {layer.query_heads} attention heads and "
                f"{layer.cached_heads} key-value heads over {size} ranks."
            )


def check_vllm_can_share_a_gpu(config: VllmConfig, runs_per_gpu: int) -> None:
    """Raise a UserError if runs share a GPU, and a setting would make vLLM go by the whole GPU's free memory.

    vLLM measures that when it sizes its own cache and when it falls asleep, and fails if another run has changed it.
    """
    if runs_per_gpu == 1:
        return
    settings = {
        "gpu_memory_utilization": config.gpu_memory_utilization,
        "sleep": config.sleep is True,
        "args.enable_sleep_mode": config.args.get("enable_sleep_mode"),
    }
    for key, value in settings.items():
        if value:
            raise UserError(
                f"rollout.vllm.{key}: it cannot be set while runs share a GPU (variants_per_gpu). Remove it."
            )


def share_with_vllm(config: VllmConfig, plans: Sequence[MemoryPlan], hardware: Hardware, usable_share: float) -> None:
    """Decide vLLM's share of each GPU, its KV cache size and whether it sleeps, and write these into all the plans.

    Values that `config` sets are kept. For a model with recurrent layers, it also caps the samples that run at once.
    `plans` are the memory plans of the first training phase that samples and of all later ones, since one engine stays
    in memory for them all. `usable_share` is the share of a device that a plan may fill.
    """
    check_vllm_can_share_a_gpu(config, hardware.runs_per_gpu)
    memory = hardware.memory
    sampling_plans = [plan for plan in plans if plan.engine_cache]
    weights = max(plan.engine_weights for plan in sampling_plans)
    wanted_cache = max(plan.engine_cache for plan in sampling_plans)
    possible_cache = min(plan.room_for_cache for plan in sampling_plans)
    can_sleep = hardware.is_cuda and hardware.runs_per_gpu == 1
    if hardware.runs_per_gpu > 1:  # vLLM stays awake, so its cache must also fit beside the update.
        possible_cache = min(possible_cache, *(usable_share * memory - plan.update_peak - weights for plan in plans))
    wanted_percent = math.ceil(100 * (weights + wanted_cache) / memory)
    possible_percent = math.floor(100 * (weights + possible_cache) / memory)
    percent = min(wanted_percent, possible_percent)
    share = config.gpu_memory_utilization or max(0.01, min(usable_share, percent / 100))
    cache = config.args.get("kv_cache_memory_bytes") or max(0, share * memory - weights)

    sleeps = config.sleep
    if sleeps == "auto":
        is_tight = any(plan.update_peak + weights + cache > usable_share * memory for plan in plans)
        sleeps = config.args.get("enable_sleep_mode", is_tight and can_sleep)

    # vLLM refuses to start without a recurrent state for each sample that it may run at once.
    state_bytes = max(plan.state_per_sample for plan in sampling_plans)
    most_samples = max(1, min(VLLM_SLOTS, int(cache / state_bytes))) if state_bytes else None

    cache_bytes = None  # vLLM then takes what it finds left of its share.
    if not config.gpu_memory_utilization and int(cache):
        cache_bytes = int(cache)
    for plan in plans:
        plan.engine_weights = weights
        plan.engine_cache = cache
        plan.vllm = VllmChoices(share / hardware.runs_per_gpu, cache_bytes, bool(sleeps), most_samples)

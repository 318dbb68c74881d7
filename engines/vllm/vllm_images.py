"""The vLLM engine for a run whose prompts have images.

vLLM's own processor computes each image's pixel values. The prompt's token ids are ours, and vLLM does not expand them.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from oneloop.engines.engine import Completion, Request, Sampling
from oneloop.engines.vllm.vllm_engine import VllmEngine
from oneloop.models.hf.model_spec import ModelSpec
from oneloop.models.network import Network
from oneloop.models.vision.processor import Images
from oneloop.runtime.errors import UserError

PROMPTS_AT_ONCE = 128  # the most prompts that `generate` submits together, and the most images that stay processed


def check_device(spec: ModelSpec) -> None:
    """Raise a `UserError` for Gemma 3 without a GPU, since vLLM's CPU attention cannot be bidirectional in an image."""
    if spec.architecture.model_type == "gemma3" and not torch.cuda.is_available():
        raise UserError(
            f"rollout.engine: in {spec.name} an image's tokens see later ones, which vLLM's attention on a CPU "
            "cannot do. Set rollout.engine=torch."
        )


class VllmImageEngine(VllmEngine):
    """A `VllmEngine` that also runs the model's vision tower, and takes prompts with images."""

    def __init__(self, *arguments: Any, images: Sequence[Images]) -> None:
        """Start vLLM with the model's vision encoder, and set up a cache of processed images.

        `arguments` go to `VllmEngine`. `images` has each training phase's images, from which the image processor's
        options and the most images in one prompt are taken.
        """
        self.processor_options = images[0].processor.options
        self.max_images_per_prompt = max(phase_images.max_per_prompt for phase_images in images)
        # All samples of a group, and all turns of an episode, show the same images.
        self._process_image_cached = functools.lru_cache(PROMPTS_AT_ONCE)(self._process_image)
        super().__init__(*arguments)

    def _tower_arguments(self) -> dict[str, Any]:
        """Return the arguments for `vllm.LLM` that set the most images in a prompt and the image processor's options.

        They also turn off videos, the processor's cache and normalization on the device. If the KV cache has a fixed
        size, they skip the memory profiling with images.
        """
        return {
            "limit_mm_per_prompt": {"image": self.max_images_per_prompt, "video": 0},
            "mm_processor_kwargs": self.processor_options,
            # This cache would fill 8 GiB on each rank with images that do not come again.
            "mm_processor_cache_gb": 0,
            # The constants for normalizing on the device would be among the dummy weights, and no sync sends them.
            "mm_device_do_normalize": False,
            "skip_mm_profiling": bool(self.choices and self.choices.cache_bytes),
        }

    def sync(self, network: Network) -> None:
        """Load the network's current weights into vLLM, and clear its prefix cache and its cached image features.

        This wakes vLLM if it is asleep. Nothing happens if vLLM already has these weights. All ranks must call this.
        """
        is_stale = self.loaded_version is not network.version
        super().sync(network)
        if is_stale:
            # The vision tower may have been trained, or may now be another agent's.
            self.llm.llm_engine.reset_encoder_cache()
            # Qwen3-VL adds these features to text tokens too. They are not buffers, so sleep loses their contents.
            with torch.inference_mode():
                for features in getattr(self.model, "deepstack_input_embeds", ()):
                    features.zero_()

    def generate(self, network: Network, requests: Sequence[Request], sampling: Sampling) -> list[Completion]:
        """Sample one completion for each of this rank's requests, `PROMPTS_AT_ONCE` prompts at a time.

        A waiting request holds its pixel values in memory, so a large evaluation cannot be submitted at once.
        """
        groups = [list(group) for _, group in itertools.groupby(requests, lambda request: request.prompt_ids)]
        completions = []
        for start in range(0, len(groups), PROMPTS_AT_ONCE):
            batch = [request for group in groups[start : start + PROMPTS_AT_ONCE] for request in group]
            completions += super().generate(network, batch, sampling)
        return completions

    def sleep(self) -> None:
        """Drop the cached pixel values, and free vLLM's weights and KV cache if this engine was set up to sleep."""
        self._process_image_cached.cache_clear()
        super().sleep()

    def _enqueue(
        self, network: Network, prompts: Sequence[Sequence[int]], sampling_params: Sequence[Any], lora_request: Any
    ) -> None:
        """Add one request to vLLM's queue for each prompt, with the images that negative ids in the prompt stand for.

        Each of the `sampling_params` is changed to report only the final output. This bypasses `LLM.enqueue`, which
        would process an image again for each sample, and insert its tokens itself.
        """
        from vllm.inputs.engine import tokens_input
        from vllm.sampling_params import RequestOutputKind

        for ids, params in zip(prompts, sampling_params, strict=True):
            if network.images and min(ids) < 0:
                prompt = self._multimodal_input(network.images, ids)
            else:
                prompt = tokens_input(list(ids))
            params.output_kind = RequestOutputKind.FINAL_ONLY
            request_id = str(next(self.llm.request_counter))
            self.llm.llm_engine.add_request(request_id, prompt, params, lora_request=lora_request)

    def _multimodal_input(self, images: Images, ids: Sequence[int]) -> Any:
        """Build vLLM's multimodal input for a prompt in which negative ids stand for the tokens of images.

        The input has the ids with the real image token put in, and each image's pixel values, position and hash. vLLM
        uses the hash in the keys of its encoder cache and its prefix cache.
        """
        from vllm.inputs.engine import mm_input
        from vllm.multimodal.inputs import MultiModalKwargsItems, PlaceholderRange

        id_array = np.asarray(ids)
        occurrences = images.places(ids)
        placeholders = []
        for _, token_indices in occurrences:
            # Text tokens may lie between an image's first token and its last.
            is_embed = torch.from_numpy(id_array[token_indices[0] : token_indices[-1] + 1] < 0)
            mask = None if is_embed.all() else is_embed
            placeholders.append(PlaceholderRange(int(token_indices[0]), len(is_embed), mask))
        token_ids = np.where(id_array < 0, images.processor.token_id, id_array).tolist()
        pixel_inputs = [self._process_image_cached(images, number) for number, _ in occurrences]
        digests = [images.files[number].digest.hex() for number, _ in occurrences]
        return mm_input(
            token_ids, MultiModalKwargsItems({"image": pixel_inputs}), {"image": digests}, {"image": placeholders}
        )

    def _process_image(self, images: Images, number: int) -> Any:
        """Run vLLM's processor on the image with the index `number`, and return its inputs for the vision encoder.

        Raise a `UserError` if vLLM gives the image another number of tokens than the trainer does.
        """
        processor = images.processor
        file = images.files[number]
        image_only_prompt = {
            "prompt_token_ids": [processor.stock.tokenizer.convert_tokens_to_ids(processor.placeholder)],
            "multi_modal_data": {"image": [file.open()]},
            "multi_modal_uuids": {"image": [file.digest.hex()]},
        }
        (processed,) = self.llm.renderer.render_cmpl([image_only_prompt])
        vllm_tokens = processed["mm_placeholders"]["image"][0].get_num_embeds()
        trainer_tokens = images.expansions[number].tokens
        if vllm_tokens != trainer_tokens:
            raise UserError(
                f"vLLM makes {vllm_tokens} tokens of the image {file}, but the model's processor makes "
                f"{trainer_tokens}. Look at task.processor_kwargs, or set rollout.engine=torch."
            )
        return processed["mm_kwargs"]["image"][0]

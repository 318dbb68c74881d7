"""vLLM for a run that has images. Its own processor makes each image's pixels, and our ids go in as they are."""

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

PROMPTS_AT_ONCE = 128


def check_device(spec: ModelSpec) -> None:
    if spec.architecture.model_type == "gemma3" and not torch.cuda.is_available():
        raise UserError(
            f"rollout.engine: in {spec.name} an image's tokens see later ones, which vLLM's attention on a CPU "
            "cannot do. Set rollout.engine=torch."
        )


class VllmImageEngine(VllmEngine):
    def __init__(self, *arguments: Any, images: Sequence[Images]) -> None:
        """`images` are those of all phases, whose processors agree."""
        self.options, self.most = images[0].processor.options, max(own.most_in_a_prompt for own in images)
        self._pixels = functools.lru_cache(PROMPTS_AT_ONCE)(self._processed)  # for a group's samples and turns
        super().__init__(*arguments)

    def _tower_arguments(self) -> dict[str, Any]:
        return {
            "limit_mm_per_prompt": {"image": self.most, "video": 0},
            "mm_processor_kwargs": self.options,
            "mm_processor_cache_gb": 0,  # it would fill 8 GiB on each rank with images that do not come again
            "mm_device_do_normalize": False,  # its constants would be among the dummy weights, and no sync has them
            "skip_mm_profiling": bool(self.choices and self.choices.cache_bytes),
        }

    def sync(self, network: Network) -> None:
        is_stale = self.holds is not network.version
        super().sync(network)
        if is_stale:
            self.llm.llm_engine.reset_encoder_cache()  # the tower may be trained, or another agent's
            with torch.inference_mode():  # Qwen3-VL adds these to text too. They are no buffers, so sleep loses them.
                for features in getattr(self.model, "deepstack_input_embeds", ()):
                    features.zero_()

    def generate(self, network: Network, requests: Sequence[Request], sampling: Sampling) -> list[Completion]:
        """A waiting request holds its pixels, so a large evaluation goes in parts."""
        groups, completions = [list(run) for _, run in itertools.groupby(requests, lambda own: own.prompt_ids)], []
        for first in range(0, len(groups), PROMPTS_AT_ONCE):
            part = [request for group in groups[first : first + PROMPTS_AT_ONCE] for request in group]
            completions += super().generate(network, part, sampling)
        return completions

    def sleep(self) -> None:
        self._pixels.cache_clear()
        super().sleep()

    def _enqueue(self, network: Network, prompts: Sequence[Sequence[int]], settings: Sequence[Any], lora: Any) -> None:
        """As `LLM.enqueue` does, which would process an image again for each sample, and put in its tokens itself."""
        from vllm.inputs.engine import tokens_input
        from vllm.sampling_params import RequestOutputKind

        for ids, own in zip(prompts, settings, strict=True):
            has_images = network.images and min(ids) < 0
            prompt = self._with_images(network.images, ids) if has_images else tokens_input(list(ids))  # type: ignore[arg-type]
            own.output_kind = RequestOutputKind.FINAL_ONLY
            self.llm.llm_engine.add_request(str(next(self.llm.request_counter)), prompt, own, lora_request=lora)

    def _with_images(self, images: Images, ids: Sequence[int]) -> Any:
        """An image's digest is in the keys of vLLM's caches, of features and of prefixes."""
        from vllm.inputs.engine import mm_input
        from vllm.multimodal.inputs import MultiModalKwargsItems, PlaceholderRange

        marked, places, ranges = np.asarray(ids), images.places(ids), []
        for _, own in places:
            is_embed = torch.from_numpy(marked[own[0] : own[-1] + 1] < 0)
            ranges.append(PlaceholderRange(int(own[0]), len(is_embed), None if is_embed.all() else is_embed))
        return mm_input(
            np.where(marked < 0, images.processor.token_id, marked).tolist(),
            MultiModalKwargsItems({"image": [self._pixels(images, number) for number, _ in places]}),
            {"image": [images.files[number].digest.hex() for number, _ in places]},
            {"image": ranges},
        )

    def _processed(self, images: Images, number: int) -> Any:
        processor, file = images.processor, images.files[number]
        alone = {
            "prompt_token_ids": [processor.stock.tokenizer.convert_tokens_to_ids(processor.placeholder)],
            "multi_modal_data": {"image": [file.open()]},
            "multi_modal_uuids": {"image": [file.digest.hex()]},
        }
        (made,) = self.llm.renderer.render_cmpl([alone])
        theirs, ours = made["mm_placeholders"]["image"][0].get_num_embeds(), images.expansions[number].tokens
        if theirs != ours:
            raise UserError(
                f"vLLM makes {theirs} tokens of the image {file}, and the model's processor {ours}. "
                "Look at task.processor_kwargs, or set rollout.engine=torch."
            )
        return made["mm_kwargs"]["image"][0]

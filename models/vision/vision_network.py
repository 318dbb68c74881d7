"""The network of a phase that has images. It gives the stock language model embeddings in place of ids.

Shapes: B rows, L their length, N all their tokens, K tokens of an image, W model width.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from oneloop.models import parts
from oneloop.models.network import Network
from oneloop.models.packed import attention, recurrence
from oneloop.models.packed.packing import Pack, Path
from oneloop.models.vision.bidirectional import within_images
from oneloop.models.vision.processor import Images
from oneloop.models.vision.tower import Tower, kept_bytes
from oneloop.runtime import ranks
from oneloop.runtime.logs.metrics import Metrics
from oneloop.runtime.ranks import upload
from oneloop.settings.schema import Config


class VisionNetwork(Network):
    images: Images

    def __init__(self, *arguments: Any, images: Images, config: Config) -> None:
        super().__init__(*arguments)
        room = kept_bytes(config, self.spec.architecture, images, ranks.world_size(), self.dtype.itemsize)
        self.images, self.tower = images, Tower(self.model, images, self.dtype, self.device, room)
        self.sees_both_ways = self.model.config.model_type == "gemma3"
        self.has_three_axes = hasattr(self.model.base_model, "get_rope_index")
        self._offsets_for = functools.cache(self._offsets)
        parts.language_model(self.model).register_forward_pre_hook(_with_deepstack, with_kwargs=True)

    def over_pack(self, rows: Pack, attend: attention.Attend, recur: recurrence.Recur, **options: Any) -> Any:
        inputs, positions = self._embedded(rows.tokens_N[None], rows.tokens), rows.positions_N[None]
        if rows.tokens.min() < 0:
            attend = within_images(attend, rows) if self.sees_both_ways else attend
            if self.has_three_axes:
                positions = positions + self._off_the_line(rows.tokens, [path for path, _ in rows.segments])[:, None]
        return self.backbone(None, positions, attend, recur, **inputs, **options)

    def stock_inputs(self, tokens_BL: Tensor, behind: Sequence[int] = ()) -> dict[str, Any]:
        (count, length), tokens = tokens_BL.shape, tokens_BL.flatten().cpu().numpy()
        inputs = self._embedded(tokens_BL, tokens)
        if self.sees_both_ways and tokens.min() < 0:
            inputs["token_type_ids"] = (tokens_BL < 0).long()
        if self.has_three_axes:
            paths = [(range(row * length, (row + 1) * length),) for row in range(count)]
            line_L = torch.arange(length, device=self.device) + self.next_position(behind)
            inputs["position_ids"] = line_L + self._off_the_line(tokens, paths).view(3, count, length)
        return inputs

    def next_position(self, ids: Sequence[int] | np.ndarray) -> int:
        places = self.images.places(ids) if self.has_three_axes else ()
        return len(ids) + sum(int(self._offsets_for(self.images.expansions[n].grid)[0, -1]) for n, _ in places)

    def take_counts(self) -> Metrics:
        passes, self.tower.passes = sum(ranks.all_gather(self.tower.passes)), 0
        return super().take_counts() | {"perf/images_encoded": passes}

    def _embedded(self, tokens_BL: Tensor, tokens: np.ndarray) -> dict[str, Any]:
        """`tokens` are the same on the host, end to end. An image token that the model sampled is a token like any."""
        embeddings_BLW = self.model.get_input_embeddings()(tokens_BL.clamp(min=0)) + self.tower.touch()
        if not (places := self.images.places(tokens)):
            return {"inputs_embeds": embeddings_BLW}
        first, *deeper = torch.cat(self.tower.features([number for number, _ in places]), 1)
        index = upload(np.concatenate([own for _, own in places]), self.device)
        inputs = {"inputs_embeds": embeddings_BLW.flatten(0, 1).index_copy(0, index, first).view_as(embeddings_BLW)}
        if not deeper:
            return inputs
        return inputs | {"deepstack": {"visual_pos_masks": tokens_BL < 0, "deepstack_visual_embeds": deeper}}

    def _off_the_line(self, tokens: np.ndarray, paths: Sequence[Path]) -> Tensor:
        """[3, N]: how far Qwen's positions are from a token's count along its path. Each path ends in one segment."""
        offsets_3N, steps_N = np.zeros((3, len(tokens)), np.int64), np.zeros(len(tokens) + 1, np.int64)
        for number, place_K in self.images.places(tokens):
            offsets = self._offsets_for(self.images.expansions[number].grid)
            offsets_3N[:, place_K], steps_N[place_K[-1] + 1] = offsets[:, :-1], offsets[0, -1]
        before = steps_N.cumsum()  # the sum over all images that end before a place
        for *ancestors, own in paths:
            inherited = sum(before[part.stop] - before[part.start] for part in ancestors)
            offsets_3N[:, own.start : own.stop] += before[own.start : own.stop] - before[own.start] + inherited
        return upload(offsets_3N, self.device)

    def _offsets(self, grid: tuple[int, ...]) -> np.ndarray:
        """[3, K + 1]: the same for an image at the start of a row, and for the token behind it."""
        tokens = int(np.prod(grid)) // self.model.config.vision_config.spatial_merge_size**2
        types = torch.tensor([[1] * tokens + [0]])
        positions, _ = self.model.base_model.get_rope_index(
            types * self.images.processor.token_id, mm_token_type_ids=types, image_grid_thw=torch.tensor([grid])
        )
        return positions[:, 0].numpy() - np.arange(tokens + 1)


def _with_deepstack(module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
    """Qwen3-VL adds features in its first layers too. Its wrapper sets these arguments itself, and passes on others."""
    return args, {name: value for name, value in kwargs.items() if name != "deepstack"} | kwargs.get("deepstack", {})

"""The start-up check with an image, which compares our logits with those of the unmodified transformers model."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from oneloop.models.packed import attn_backend
from oneloop.models.vision.processor import Images
from oneloop.models.vision.vision_network import VisionNetwork
from oneloop.records import Pair
from oneloop.runtime.errors import UserError


@torch.no_grad()
def choose_backend(network: VisionNetwork, wanted: str) -> None:
    """Set the network's attention backend as for a text model, and check its logits on a prompt with an image.

    `wanted` is `train.attention`. If the logits differ from the transformers model's and `wanted` is `auto`, fall back
    to padded batches, and say why in `network.attn_note`. If they still differ, raise a UserError. The count of encoded
    images is reset afterwards. All ranks must call this.
    """
    vision_config = network.model.config.vision_config
    tower_attention = vision_config._attn_implementation
    decoder_attention = network.model.config.get_text_config()._attn_implementation
    prompt, completion = _test_sample(network.images)
    tolerance = attn_backend.TOLERANCE[network.dtype]

    def set_backend(name: str) -> None:
        network.model.config._attn_implementation = decoder_attention  # Each choice starts from the unmodified model.
        attn_backend.choose_backend(network, name)
        vision_config._attn_implementation = tower_attention  # The outer config has passed its new choice down.

    def relative_error(expected: Tensor) -> float:
        actual = network.forward_packed([(prompt, completion)], lambda states, head: head(states))
        return attn_backend.relative_error_on_rank0(actual - actual.mean(-1, keepdim=True), expected)

    set_backend("padded")
    input_ids = np.array([*prompt, *completion[:-1]])
    expected = network(lambda: _stock_logits(network, input_ids, len(completion)))
    set_backend(wanted)
    error = relative_error(expected)
    is_close = error <= tolerance  # This is false for NaN too.
    if not is_close and wanted == "auto" and network.attn_backend != "padded":
        set_backend("padded")
        network.attn_note = f"with an image, packed logits are {error:.1%} off the stock model's"
        error = relative_error(expected)
        is_close = error <= tolerance
    if not is_close:
        raise UserError(
            f"With an image, the logits of {network.spec.name} are {error:.1%} off the stock model's. "
            "Use train.attention=auto, and the version of transformers that constraints.txt names."
        )
    network.tower.num_encoded = 0


def _test_sample(images: Images) -> Pair:
    """Return the token ids of a test prompt, with the data's smallest image amid text, and of a short completion.

    The image's tokens have the negative id ~N, where N is the image's index.
    """
    image_token_id = images.processor.token_id
    smallest = min(range(len(images.files)), key=lambda number: images.expansions[number].pixels)
    expanded_ids = images.processor.stock.tokenizer.encode(images.expansions[smallest].text, add_special_tokens=False)
    image_ids = [~smallest if token == image_token_id else token for token in expanded_ids]
    text_ids = [token for token in range(40, 50) if token != image_token_id]
    return text_ids[:2] + image_ids + text_ids[2:4], text_ids[4:]


@contextmanager
def stock_model_inputs(
    model: Any, images: Images | None, ids: np.ndarray, device: torch.device
) -> Iterator[dict[str, Any]]:
    """Yield the unmodified transformers model's keyword arguments for one sequence of ids. Negative ids are images.

    Call the model within this context. It would mistake a sampled image token for an image, so `input_ids` hides such a
    token, and a hook gives the true ids to the embedding layer alone.
    """
    true_ids = torch.tensor(ids, dtype=torch.long, device=device)[None]
    if not images or ids.min() >= 0:
        yield {"input_ids": true_ids}
        return
    with model.get_input_embeddings().register_forward_pre_hook(lambda *_: true_ids.clamp(min=0)):
        yield {name: value.to(device) for name, value in images.stock_inputs(ids).items()}


def _stock_logits(network: VisionNetwork, ids: np.ndarray, num_positions: int) -> Tensor:
    """Return the unmodified transformers model's logits at the last `num_positions` of `ids`, minus their means."""
    model = network.model
    with (
        stock_model_inputs(model, network.images, ids, network.device) as inputs,
        network.tower.autocast(),
        network.unflattened(),
    ):
        output = model(**inputs, use_cache=False, logits_to_keep=num_positions)
        logits = output.logits[0, :, : network.spec.vocab_size].float()
    return logits - logits.mean(-1, keepdim=True)

"""The start-up check with an image: our pass against the stock model, given its processor's output."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from oneloop.models.packed import attn_backend
from oneloop.models.vision.processor import Images
from oneloop.models.vision.vision_network import VisionNetwork
from oneloop.runtime.errors import UserError


@torch.no_grad()
def choose_backend(network: VisionNetwork, wanted: str) -> None:
    """As for text, and then on the padded path if only that is right with the smallest image. Collective."""
    config, images = network.model.config, network.images
    own = config.vision_config._attn_implementation

    def choose(name: str) -> None:
        attn_backend.choose_backend(network, name)
        config.vision_config._attn_implementation = own  # the outer config hands its choice down

    def distance() -> float:
        actual = network.forward_packed([(prompt, completion)], lambda states, head: head(states))
        return attn_backend.relative(actual - actual.mean(-1, keepdim=True), expected)

    number = min(range(len(images.files)), key=lambda own: images.expansions[own].pixels)
    shown = images.processor.stock.tokenizer.encode(images.expansions[number].text, add_special_tokens=False)
    words = [own for own in range(40, 50) if own != images.processor.token_id]
    prompt = [*words[:2], *(~number if own == images.processor.token_id else own for own in shown), *words[2:4]]
    completion, tolerance = words[4:], attn_backend.TOLERANCE[network.dtype]
    choose("padded")
    expected = network(lambda: _stock_logits(network, np.array(prompt + completion[:-1]), len(completion)))
    choose(wanted)
    if (apart := distance()) > tolerance and wanted == "auto" and network.attn_backend != "padded":
        choose("padded")
        network.attn_note, apart = f"with an image, packed logits are {apart:.1%} off the stock model's", distance()
    if apart > tolerance:
        raise UserError(
            f"With an image, the logits of {network.spec.name} are {apart:.1%} off the stock model's. "
            "Use train.attention=auto, and the version of transformers that constraints.txt names."
        )
    network.tower.passes = 0


@contextmanager
def as_the_stock_model_takes_it(
    model: Any, images: Images | None, ids: np.ndarray, device: torch.device
) -> Iterator[dict[str, Any]]:
    """One row's arguments. The stock model would take a sampled image token for an image, so only its embedding
    is shown that id.
    """
    true_ids = torch.tensor(ids, dtype=torch.long, device=device)[None]
    if not images or ids.min() >= 0:
        yield {"input_ids": true_ids}
        return
    with model.get_input_embeddings().register_forward_pre_hook(lambda *_: true_ids.clamp(min=0)):
        yield {name: value.to(device) for name, value in images.stock_inputs(ids).items()}


def _stock_logits(network: VisionNetwork, ids: np.ndarray, last: int) -> Tensor:
    model = network.model
    with (
        as_the_stock_model_takes_it(model, network.images, ids, network.device) as inputs,
        network.tower.casting(),
        network.unflattened(),
    ):
        logits = model(**inputs, use_cache=False, logits_to_keep=last).logits[0, :, : network.spec.vocab_size].float()
    return logits - logits.mean(-1, keepdim=True)

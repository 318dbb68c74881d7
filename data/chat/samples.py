"""Between a prompt or a completion and its `Sample`."""

from collections.abc import Sequence

import numpy as np

from oneloop.data.chat.chat_format import ChatFormat
from oneloop.records import Episode, Example, Prompt, Sample
from oneloop.runtime import ranks
from oneloop.runtime.errors import UserError
from oneloop.settings.schema import RolloutConfig


def encode_example_prompt(chat: ChatFormat, prompt: Prompt, example: Example) -> list[int]:
    """Apply the chat template to a prompt and tokenize it. An error names the example's file and row."""
    try:
        return chat.encode_prompt(prompt, example)
    except UserError as error:
        error.args = (f"{example.origin or 'An example'}: {error}",)
        raise


def pending_sample(
    chat: ChatFormat,
    rollout: RolloutConfig,
    episode: Episode,
    prompt: Prompt,
    prompt_ids: Sequence[int] | np.ndarray,
    agent: int = 0,
) -> Sample:
    """Return a sample for the episode's next turn, which has this prompt and no completion yet."""
    turn = len(episode.groups) // rollout.agents
    open_tag = chat.open_tag(prompt_ids)  # type: ignore[arg-type]
    return Sample(
        episode.example,
        prompt,
        prompt_ids,
        completion_ids=[],
        agent=agent,
        turn=turn,
        weight=rollout.turn_weights[turn] if turn < len(rollout.turn_weights) else 1.0,
        example_id=episode.example_id,
        open_tag=open_tag,
        opening=chat.opening(prompt_ids, open_tag),  # type: ignore[arg-type]
        trainer_state=episode.trainer_state,
        image_token_id=chat.image_token_id,
    )


def decode_completions(chat: ChatFormat, samples: Sequence[Sample]) -> None:
    """Set each sample's `text` from its completion ids. The ranks share the decoding, so all must call this."""
    pieces = ranks.pieces_for(sum(sample.length for sample in samples))
    texts = ranks.divided(chat.decode, [sample.stored.completion_ids for sample in samples], pieces)
    for sample, text in zip(samples, texts, strict=True):
        sample.text = text

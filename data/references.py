"""Turn an example's reference answer into a `Sample`, which SFT and distillation can train on."""

import copy
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from oneloop.data.chat.chat_format import ChatFormat
from oneloop.records import Example, Message, Prompt, Sample, join_turns
from oneloop.runtime import ranks
from oneloop.runtime.errors import Note, prefix_errors_with

NO_IDS = np.zeros(0, np.int32)


class _EarlierPrompt(NamedTuple):
    """The prompt of an assistant turn within the conversation, as a change to the previous such prompt's ids."""

    messages: int  # how many of the conversation's messages come before the turn
    kept_ids: int  # how many ids it has in common with the previous prompt
    new_ids: np.ndarray


class _EncodedTurn(NamedTuple):
    """One tokenized turn of a reference, in the compact form in which it is sent between ranks."""

    prompt: _EarlierPrompt | None  # None for the turn that answers the whole prompt
    ids: "array[int]"
    text: str
    deviation: str | None  # how the turn differs from what the chat template would write, if it does


@dataclass(frozen=True)
class ReferenceEncoder:
    """Tokenizes reference answers. With `all_turns`, the earlier assistant turns of a conversation count too."""

    chat: ChatFormat
    all_turns: bool
    is_trained_on: bool  # If so, the user is told where a reference differs from the chat template's text.

    def turns(self, prompt: Prompt, example: Example) -> list[tuple[Prompt, Message]]:
        """Return `(prompt, assistant message)` for each SFT target of the example, ending with any reference answer.

        With `all_turns`, the assistant messages within the prompt come first, except those that are empty, have
        `weight` 0 or precede the first user message.
        """
        turns: list[tuple[Prompt, Message]] = []
        if self.all_turns and not isinstance(prompt, str):
            user_has_spoken = False
            for index, message in enumerate(prompt):
                user_has_spoken = user_has_spoken or message["role"] == "user"
                if user_has_spoken and message["role"] == "assistant" and message.get("weight", 1):
                    content = message.get("content") or ""
                    if content.strip() or message.get("tool_calls"):
                        turns.append((prompt[:index], message | {"content": content}))
        if example.reference:
            turns.append((prompt, example.reference))
        return turns

    def encode(self, sample: Sample) -> Sample | None:
        """Return a copy of the sample whose completion is the data's reference answer, tokenized, or None without one.

        With `all_turns`, the result also holds the assistant turns within the prompt.
        """
        return self._as_sample(sample, self._tokenize(sample))

    def encode_all(self, samples: Sequence[Sample]) -> list[Sample | None]:
        """Return for each sample a copy whose completion is the data's reference answer, or None if it has none.

        The ranks share the tokenizing, so all must call this.
        """
        encoded = ranks.map_across_ranks(self._tokenize, samples)
        return [self._as_sample(sample, turns) for sample, turns in zip(samples, encoded, strict=True)]

    def _tokenize(self, sample: Sample) -> list[_EncodedTurn]:
        """Tokenize each assistant turn of the example that is an SFT target, and return each turn's ids and text.

        A turn within the prompt also gets its own prompt's ids, stored as a change to the previous turn's prompt.
        """
        chat = self.chat
        encoded = []
        previous_text, previous_ids = "", NO_IDS
        for prompt, reply in self.turns(sample.prompt, sample.example):
            with prefix_errors_with(sample.example.origin):
                prompt_text, target = chat.target(prompt, sample.example, reply)
            ids = chat.encode_target(prompt_text, target)
            earlier_prompt = None
            if prompt is not sample.prompt:
                kept, new_ids = chat.encode_incrementally(prompt_text, previous_text, previous_ids)
                earlier_prompt = _EarlierPrompt(len(prompt), kept, np.array(new_ids, np.int32))
                previous_text = prompt_text
                previous_ids = np.concatenate([previous_ids[:kept], earlier_prompt.new_ids])
            encoded.append(
                _EncodedTurn(earlier_prompt, array("i", ids), chat.decode_verbatim(ids[:-1]), target.deviation)
            )
        return encoded

    def _as_sample(self, sample: Sample, encoded_turns: Sequence[_EncodedTurn]) -> Sample | None:
        """Return an unscored copy of the sample whose completion is these tokenized SFT targets, or None without any.

        With `all_turns`, they are joined into one multi-turn sample. If the targets are trained on, a note is printed
        where one differs from the chat template's own rendering.
        """
        turns: list[Sample] = []
        previous_ids = NO_IDS
        for encoded in encoded_turns:
            if encoded.deviation and self.is_trained_on:
                ranks.print0_once(Note(encoded.deviation, sample.example.origin))
            turn = _without_score_and_turns(sample).with_completion(encoded.ids)
            turn.text = encoded.text
            turn.author = "reference"
            if self.all_turns:
                turn.turn = len(turns)
            if encoded.prompt:
                previous_ids = np.concatenate([previous_ids[: encoded.prompt.kept_ids], encoded.prompt.new_ids])
                turn.prompt = sample.prompt[: encoded.prompt.messages]
                turn.prompt_ids = previous_ids
            turns.append(turn)
        if not turns:
            return None
        return join_turns(turns) if self.all_turns else turns[0]


def _without_score_and_turns(sample: Sample) -> Sample:
    """Return a shallow copy of the sample with its score, turns, ending, messages and tool counts cleared."""
    sample = copy.copy(sample)
    sample.turns = ()
    sample.score = sample.ended = sample.messages = sample.tool_use = sample.requests = None
    return sample

"""Between text and token ids. Every prompt is tokenized here and nowhere else."""

from collections.abc import Iterable, Sequence
from typing import Any

from oneloop.records import Message, Prompt
from oneloop.runtime.errors import UserError, brief
from oneloop.settings.schema import TaskConfig


class ChatFormat:
    """One model's way to write a conversation and to end a turn."""

    def __init__(self, tokenizer: Any, config: TaskConfig, declared_stop_ids: Iterable[int] = ()) -> None:
        self.tokenizer = tokenizer
        self.config = config
        self.templated = config.chat_template and tokenizer.chat_template is not None
        declared = list(declared_stop_ids)
        ends = [end for end in (self._turn_end(), tokenizer.eos_token_id, *declared) if end is not None]
        if not ends:
            raise UserError(f"The tokenizer of {tokenizer.name_or_path} has no end-of-sequence token.")
        self.end_id: int = ends[0]
        self.stop_ids = frozenset(ends)

    def messages(self, prompt: Prompt) -> list[Message]:
        """The prompt as a fresh list of messages, with the system prompt."""
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
        if self.config.system_prompt and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": self.config.system_prompt})
        return messages

    def render(self, prompt: Prompt) -> str:
        messages = self.messages(prompt)
        if self.templated:
            try:
                return self._apply_template(messages, add_generation_prompt=True)
            except Exception as error:
                raise UserError(f"the model's chat template refused the prompt ({brief(error)}).") from None
        if all(message["role"] == "system" for message in messages[:-1]):
            return "\n\n".join(message["content"] for message in messages)
        return "".join(f"{m['role'].title()}: {m['content']}\n\n" for m in messages) + "Assistant:"

    def encode_prompt(self, prompt: Prompt) -> list[int]:
        # A template writes its own BOS.
        return self.tokenizer.encode(self.render(prompt), add_special_tokens=not self.templated)

    def encode_completion(self, text: str) -> list[int]:
        """A finished answer, with the token that ends the turn."""
        return [*self.tokenizer.encode(text, add_special_tokens=False), self.end_id]

    def decode(self, ids: Sequence[int]) -> str:
        """A completion as rewards see it: without special tokens, and cut behind the first stop string."""
        if ids and ids[-1] in self.stop_ids:
            ids = ids[:-1]
        text = self.tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        return text[: min((text.index(s) + len(s) for s in self.config.stop if s in text), default=None)]

    def _apply_template(self, messages: list[Message], add_generation_prompt: bool) -> str:
        return self.tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=add_generation_prompt, **self.config.chat_template_kwargs
        )

    def _turn_end(self) -> int | None:
        """The special token that the template puts behind an answer. It is not always the tokenizer's EOS."""
        if not self.templated:
            return None
        marker = "oneloop-answer"
        try:
            text = self._apply_template(
                [{"role": "user", "content": "?"}, {"role": "assistant", "content": marker}], False
            )
        except Exception as error:
            raise UserError(
                f"The model's chat template fails on a plain exchange ({brief(error)}). "
                "Check task.chat_template_kwargs, or set task.chat_template=false."
            ) from None
        after = self.tokenizer.encode(text.partition(marker)[2].strip(), add_special_tokens=False)
        token = self.tokenizer.added_tokens_decoder.get(after[0]) if after else None
        return after[0] if token is not None and token.special else None

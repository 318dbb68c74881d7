"""A sequence classifier as a reward. Each rank holds all of it, and scores its own share of the samples."""

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from pydantic import Field, NonNegativeInt
from transformers import AutoModelForSequenceClassification

from oneloop.data.chat.control_tokens import ControlTokens
from oneloop.data.chat.template import ChatTemplate
from oneloop.models.hf.model_spec import read_architecture, read_tokenizer
from oneloop.models.hf.stored_weights import check_tensors_of
from oneloop.records import Sample, as_messages
from oneloop.runtime import ranks
from oneloop.runtime.errors import UserError, brief, located, nearest
from oneloop.settings.fields import Shorthand
from oneloop.settings.paths import ModelPath

Encoded = dict[str, list[int]]
ACTIVATIONS = 24  # values for each token and unit of width that a pass without gradient holds at once


class RewardModelConfig(Shorthand):
    path: ModelPath
    """A sequence classifier's hub name or folder. A bare string stands for this key alone."""
    label: str | NonNegativeInt | None = None
    """Of a model with several outputs, the one whose probability is the reward. A single output is taken as it is."""
    input: Literal["auto", "chat", "text", "pair", "completion"] = "auto"
    """Its chat template, prompt and completion as one text or as a pair, or the completion alone.
    `auto`: `chat` if it has a template, else `text`."""
    batch_tokens: Annotated[int, Field(gt=0, le=1 << 24)] = 8192
    """Tokens in one of its passes, padding included. A memory knob."""


class RewardModel:
    """Building one reads no weights. The first call does."""

    def __init__(self, key: str, config: RewardModelConfig) -> None:
        self.key, self.config, self.dtype = key, config, torch.float32
        if Path(config.path, "adapter_config.json").exists():
            raise UserError(
                f"{key}: {config.path} is an adapter, and a reward model must be whole. Merge it into its base with "
                "peft's merge_and_unload, and save that."
            )
        self.architecture = read_architecture(config.path, key)
        if not any(name.endswith("ForSequenceClassification") for name in self.architecture.architectures or ()):
            kind = ", ".join(self.architecture.architectures or ["a model of no stated class"])
            raise UserError(f"{key}: {config.path} is {kind}, and a reward needs a trained sequence classifier.")
        if (getattr(self.architecture, "quantization_config", None) or {}).get("quant_method") == "fp8":
            raise UserError(
                f"{key}: {config.path} is quantized to FP8, whose scales transformers can misread. "
                "Use the unquantized model."
            )
        self.tokenizer, self.label = read_tokenizer(Path(config.path), config.path, key), self._label()
        self.tokenizer.truncation_side = "left"
        self.input = config.input if config.input != "auto" else "chat" if self.tokenizer.chat_template else "text"
        if self.input == "chat":
            if not self.tokenizer.chat_template:
                raise UserError(f"{key}.input: {config.path} has no chat template. Use text, pair or completion.")
            ends = [end for end in [self.tokenizer.eos_token_id] if end is not None]
            self.control = ControlTokens(self.tokenizer, ChatTemplate(self.tokenizer, {}), ends)
        own_limit = getattr(self.architecture.get_text_config(), "max_position_embeddings", None)
        self.limit = int(min(self.tokenizer.model_max_length, own_limit or 1 << 30))
        self._model: Any = None

    def _label(self) -> int | None:
        wanted, names = self.config.label, {name: number for number, name in self.architecture.id2label.items()}
        if self.architecture.num_labels == 1:
            if wanted is not None:
                raise UserError(f"{self.key}.label: it can have no effect, since {self.config.path} has one output.")
            return None
        if wanted is None:
            raise UserError(f"{self.key}.label: say which is the good one of its outputs: {', '.join(names):.300}.")
        if (number := names.get(str(wanted), wanted)) not in names.values():
            raise UserError(f"{self.key}.label: {self.config.path} has no '{wanted}'. {nearest(str(wanted), names)}")
        return int(number)

    @functools.cached_property
    def weight_count(self) -> int:
        with torch.device("meta"):
            return AutoModelForSequenceClassification.from_config(self.architecture).num_parameters()

    def elements(self, longest: int) -> int:
        """Of its weights and one pass, for the memory plan."""
        tokens = max(self.config.batch_tokens, min(longest, self.limit))
        return self.weight_count + ACTIVATIONS * tokens * self.architecture.get_text_config().hidden_size

    def load(self) -> None:
        if self._model is not None:
            return
        options = {"dtype": self.dtype, "output_loading_info": True, "trust_remote_code": False}
        try:
            model, report = AutoModelForSequenceClassification.from_pretrained(self.config.path, **options)
        except Exception as error:
            raise UserError(f"{self.key}: cannot read the weights of {self.config.path} ({brief(error)}).") from None
        if missing := sorted(report["missing_keys"]):
            raise UserError(f"{self.key}: {self.config.path} lacks {missing[0]}, so its scores would be random.")
        if not getattr(self.architecture, "quantization_config", None):
            with located(f"{self.key}: {self.config.path}"):
                check_tensors_of(model, self.config.path)
        model.config.get_text_config().use_cache = False
        self._model = model.to(ranks.device()).eval()

    def unload(self) -> None:
        self._model = None

    @torch.no_grad()
    def __call__(self, samples: Sequence[Sample]) -> tuple[list[float], list[bool]]:
        """Each sample's reward, and whether it lost its start to the model's limit."""
        self.load()
        inputs, were_cut = zip(*map(self._encode, samples), strict=True)
        if any(were_cut):
            ranks.print0_once(
                f"warning: {self.key} reads {self.limit} tokens, so longer samples lose their start (task/…/cut)."
            )
        rewards = [0.0] * len(samples)
        for batch in self._batches([len(own["input_ids"]) for own in inputs]):
            for number, reward in zip(batch, self._score([inputs[number] for number in batch]), strict=True):
                rewards[number] = reward
        return rewards, list(were_cut)

    def _encode(self, sample: Sample) -> tuple[Encoded, bool]:
        """The spelling of a special token stays text, or a policy could learn to write one."""
        turns, completion = as_messages(sample.prompt), sample.whole_text
        if sample.example.system and turns[0]["role"] != "system":
            turns.insert(0, {"role": "system", "content": sample.example.system})
        if self.input == "chat":
            messages = [*turns, *(sample.messages or [{"role": "assistant", "content": completion}])]
            if sample.messages:
                messages = list(self.control.template.acceptable(messages, sample.example.tools))
            ids = self.control.encode(
                self.control.template.render(*self.control.as_text([messages, sample.example.tools]))
            )
            return {"input_ids": ids[-self.limit :]}, len(ids) > self.limit
        is_text = isinstance(sample.prompt, str)
        prompt = "\n\n".join(message["content"] for message in turns)
        texts = {
            "text": [prompt + "\n\n" * (not is_text) + completion],
            "pair": [prompt, completion],
            "completion": [completion],
        }[self.input]
        encode = functools.partial(
            self.tokenizer, *([text] for text in texts), split_special_tokens=True, return_attention_mask=False
        )
        is_cut = len((batch := encode(verbose=False))["input_ids"][0]) > self.limit
        batch = encode(truncation=True, max_length=self.limit) if is_cut else batch
        return {name: rows[0] or [self.tokenizer.eos_token_id or 0] for name, rows in batch.items()}, is_cut

    def _batches(self, lengths: Sequence[int]) -> Iterator[list[int]]:
        """Longest first, so that little of a batch is padding."""
        order = sorted(range(len(lengths)), key=lambda number: -lengths[number])
        while order:
            size = max(1, self.config.batch_tokens // lengths[order[0]])
            yield order[:size]
            order = order[size:]

    def _score(self, inputs: Sequence[Encoded]) -> list[float]:
        # A decoder reads the last token that is not padding. Where it has no such id, any that ends no row will do.
        ends = {own["input_ids"][-1] for own in inputs}
        if (padding := getattr(self.architecture.get_text_config(), "pad_token_id", None)) is None:
            padding = self._model.config.get_text_config().pad_token_id = min({*range(len(ends) + 1)} - ends)
        width, inputs = len(inputs[0]["input_ids"]), [i | {"attention_mask": [1] * len(i["input_ids"])} for i in inputs]
        batch = {
            name: [own[name] + [padding * (name == "input_ids")] * (width - len(own[name])) for own in inputs]
            for name in inputs[0]
        }
        logits = self._model(**{name: torch.tensor(rows, device=ranks.device()) for name, rows in batch.items()}).logits
        if self.label is None:
            return logits[:, 0].float().tolist()
        is_independent = self.architecture.problem_type == "multi_label_classification"
        return (logits.float().sigmoid() if is_independent else logits.float().softmax(-1))[:, self.label].tolist()

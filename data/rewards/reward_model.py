"""Uses a sequence classifier as a reward. Each rank holds the whole model, and scores its own share of the samples."""

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification

from oneloop.data.chat.control_tokens import ControlTokens
from oneloop.data.chat.template import ChatTemplate
from oneloop.data.rewards.reward_config import RewardModelConfig
from oneloop.models.hf.config_files import read_architecture, read_tokenizer
from oneloop.models.hf.stored_weights import check_skipped_tensors
from oneloop.records import Message, Sample, as_messages
from oneloop.runtime import ranks
from oneloop.runtime.errors import UserError, did_you_mean, prefix_errors_with, summarize_error

ModelInputs = dict[str, list[int]]  # one sample's `input_ids`, and any other lists that the tokenizer returns
# A forward pass without gradients holds about so many values at once, for each token and each unit of hidden size.
ACTIVATION_FACTOR = 24


class RewardModel:
    """A sequence classifier that gives samples their rewards. Its weights are loaded at the first call."""

    def __init__(self, key: str, config: RewardModelConfig) -> None:
        """Read and check the reward model's config and tokenizer, without loading its weights.

        It also chooses the input form, the output label and the maximum length. `key` is its config key, for errors.
        """
        self.key = key
        self.config = config
        self.dtype = torch.float32
        self.architecture = self._read_and_check_architecture()
        self.tokenizer = read_tokenizer(Path(config.path), config.path, key)
        self.tokenizer.truncation_side = "left"
        self.label_index = self._find_label_index()

        self.input_form = config.input
        if self.input_form == "auto":
            self.input_form = "chat" if self.tokenizer.chat_template else "text"
        if self.input_form == "chat":
            if not self.tokenizer.chat_template:
                raise UserError(f"{key}.input: {config.path} has no chat template. Use text, pair or completion.")
            eos_ids = [] if self.tokenizer.eos_token_id is None else [self.tokenizer.eos_token_id]
            self.control = ControlTokens(self.tokenizer, ChatTemplate(self.tokenizer, {}), eos_ids)

        max_positions = getattr(self.architecture.get_text_config(), "max_position_embeddings", None)
        self.max_length = int(min(self.tokenizer.model_max_length, max_positions or 1 << 30))
        self._model: Any = None

    def _read_and_check_architecture(self) -> Any:
        """Return the model's Hugging Face config. Refuses an adapter, an FP8 model, and any that is no classifier."""
        path = self.config.path
        if Path(path, "adapter_config.json").exists():
            raise UserError(
                f"{self.key}: {path} is an adapter, and a reward model must be whole. Merge it into its base with "
                "peft's merge_and_unload, and save that."
            )
        architecture = read_architecture(path, self.key)
        if not any(name.endswith("ForSequenceClassification") for name in architecture.architectures or ()):
            classes = ", ".join(architecture.architectures or ["a model of no stated class"])
            raise UserError(f"{self.key}: {path} is {classes}, and a reward needs a trained sequence classifier.")
        quantization = getattr(architecture, "quantization_config", None) or {}
        if quantization.get("quant_method") == "fp8":
            raise UserError(
                f"{self.key}: {path} is quantized to FP8, whose scales transformers can misread. "
                "Use the unquantized model."
            )
        return architecture

    def _find_label_index(self) -> int | None:
        """Return the index of the output that the config's `label` names, or None if the model has a single output.

        Raises `UserError` if `label` is unknown, is missing for several outputs, or is set for a single output.
        """
        label = self.config.label
        index_by_name = {name: index for index, name in self.architecture.id2label.items()}
        if self.architecture.num_labels == 1:
            if label is not None:
                raise UserError(f"{self.key}.label: it can have no effect, since {self.config.path} has one output.")
            return None
        if label is None:
            names = ", ".join(index_by_name)
            raise UserError(f"{self.key}.label: say which is the good one of its outputs: {names:.300}.")
        index = index_by_name.get(str(label), label)
        if index not in index_by_name.values():
            suggestion = did_you_mean(str(label), index_by_name)
            raise UserError(f"{self.key}.label: {self.config.path} has no '{label}'. {suggestion}")
        return int(index)

    @functools.cached_property
    def weight_count(self) -> int:
        """The number of the model's parameters, counted without loading them."""
        with torch.device("meta"):
            return AutoModelForSequenceClassification.from_config(self.architecture).num_parameters()

    def peak_element_count(self, longest_sample: int) -> int:
        """Estimate the peak memory in tensor elements: the weights, and the activations of one forward pass.

        `longest_sample` is the length of the longest sample in tokens.
        """
        tokens = max(self.config.batch_tokens, min(longest_sample, self.max_length))
        return self.weight_count + ACTIVATION_FACTOR * tokens * self.architecture.get_text_config().hidden_size

    def load(self) -> None:
        """Load the reward model onto this rank's device in eval mode, unless it is loaded already.

        Raises `UserError` if the weights cannot be read, or do not match the architecture. Prints a note about stored
        tensors that are not the model's.
        """
        if self._model is not None:
            return
        options = {"dtype": self.dtype, "output_loading_info": True, "trust_remote_code": False}
        try:
            model, report = AutoModelForSequenceClassification.from_pretrained(self.config.path, **options)
        except Exception as error:
            raise UserError(
                f"{self.key}: cannot read the weights of {self.config.path} ({summarize_error(error)})."
            ) from None
        missing = sorted(report["missing_keys"])
        if missing:
            raise UserError(f"{self.key}: {self.config.path} lacks {missing[0]}, so its scores would be random.")
        if not getattr(self.architecture, "quantization_config", None):
            with prefix_errors_with(f"{self.key}: {self.config.path}"):
                check_skipped_tensors(model, self.config.path)
        model.config.get_text_config().use_cache = False
        self._model = model.to(ranks.device()).eval()

    def unload(self) -> None:
        """Free the weights. The next call loads them again."""
        self._model = None

    @torch.no_grad()
    def __call__(self, samples: Sequence[Sample]) -> tuple[list[float], list[bool]]:
        """Score the samples in batches. Return the list of rewards, and a list that says which samples were truncated.

        The model is loaded if need be. A sample that is too long loses its start, and a warning is printed once.
        """
        self.load()
        inputs, were_cut = zip(*map(self._encode, samples), strict=True)
        if any(were_cut):
            ranks.print0_once(
                f"warning: {self.key} reads {self.max_length} tokens, so longer samples lose their start (task/…/cut)."
            )
        lengths = [len(sample_inputs["input_ids"]) for sample_inputs in inputs]
        rewards = [0.0] * len(samples)
        for indices in self._batch_indices(lengths):
            batch_rewards = self._score_batch([inputs[index] for index in indices])
            for index, reward in zip(indices, batch_rewards, strict=True):
                rewards[index] = reward
        return rewards, list(were_cut)

    def _encode(self, sample: Sample) -> tuple[ModelInputs, bool]:
        """Tokenize a sample for the reward model, and return the model's inputs and whether they were truncated.

        The example's system message goes before the prompt. The spelling of a special token stays ordinary text, since
        the policy could otherwise learn to write such tokens.
        """
        prompt_messages = as_messages(sample.prompt)
        if sample.example.system and prompt_messages[0]["role"] != "system":
            prompt_messages.insert(0, {"role": "system", "content": sample.example.system})
        if self.input_form == "chat":
            return self._encode_as_chat(sample, prompt_messages)
        return self._encode_as_text(sample, prompt_messages)

    def _encode_as_chat(self, sample: Sample, prompt_messages: list[Message]) -> tuple[ModelInputs, bool]:
        """Tokenize prompt and completion with the reward model's chat template, truncating from the left to fit.

        With tools, the completion is all the calls, results and replies. Returns the model's inputs, and whether they
        were truncated.
        """
        template = self.control.template
        tools = sample.example.tools
        if sample.messages:
            messages = list(template.with_renderable_calls([*prompt_messages, *sample.messages], tools))
        else:
            messages = [*prompt_messages, {"role": "assistant", "content": sample.whole_text}]
        text = template.render(self.control.escape(messages), self.control.escape(tools))
        ids = self.control.encode(text)
        return {"input_ids": ids[-self.max_length :]}, len(ids) > self.max_length

    def _encode_as_text(self, sample: Sample, prompt_messages: list[Message]) -> tuple[ModelInputs, bool]:
        """Tokenize a sample without a chat template. Return the model's inputs, and whether they were truncated.

        The config's `input` chooses prompt and completion as one text, as a sentence pair, or the completion alone.
        """
        prompt = "\n\n".join(message["content"] for message in prompt_messages)
        if self.input_form == "text":
            separator = "" if isinstance(sample.prompt, str) else "\n\n"
            texts = [prompt + separator + sample.whole_text]
        elif self.input_form == "pair":
            texts = [prompt, sample.whole_text]
        else:
            texts = [sample.whole_text]

        batches_of_one = [[text] for text in texts]
        tokenize = functools.partial(
            self.tokenizer, *batches_of_one, split_special_tokens=True, return_attention_mask=False
        )
        encoded = tokenize(verbose=False)
        is_cut = len(encoded["input_ids"][0]) > self.max_length
        if is_cut:
            encoded = tokenize(truncation=True, max_length=self.max_length)
        instead_of_nothing = [self.tokenizer.eos_token_id or 0]  # An empty text still needs one token.
        return {name: values[0] or instead_of_nothing for name, values in encoded.items()}, is_cut

    def _batch_indices(self, lengths: Sequence[int]) -> Iterator[list[int]]:
        """Yield batches of sample indices, longest first. A padded batch fits `batch_tokens`, or has one sample."""
        remaining = sorted(range(len(lengths)), key=lambda index: -lengths[index])
        while remaining:
            batch_size = max(1, self.config.batch_tokens // lengths[remaining[0]])
            yield remaining[:batch_size]
            remaining = remaining[batch_size:]

    def _score_batch(self, inputs: Sequence[ModelInputs]) -> list[float]:
        """Run one forward pass, and return each sample's reward: the single logit, or the chosen label's probability.

        The longest sample must come first. If the model has no pad token, an id is chosen and set in its config.
        """
        pad_id = getattr(self.architecture.get_text_config(), "pad_token_id", None)
        if pad_id is None:
            # A decoder classifies at the last token that is not padding, so any id that ends no sample can be padding.
            last_ids = {sample_inputs["input_ids"][-1] for sample_inputs in inputs}
            pad_id = min(set(range(len(last_ids) + 1)) - last_ids)
            self._model.config.get_text_config().pad_token_id = pad_id

        logits = self._model(**_pad_right(inputs, pad_id)).logits.float()
        if self.label_index is None:
            return logits[:, 0].tolist()
        is_multi_label = self.architecture.problem_type == "multi_label_classification"
        probabilities = logits.sigmoid() if is_multi_label else logits.softmax(-1)
        return probabilities[:, self.label_index].tolist()


def _pad_right(inputs: Sequence[ModelInputs], pad_id: int) -> dict[str, torch.Tensor]:
    """Pad all samples to the length of the first, and return them as tensors on the device, with an attention mask."""
    width = len(inputs[0]["input_ids"])
    masked = [sample_inputs | {"attention_mask": [1] * len(sample_inputs["input_ids"])} for sample_inputs in inputs]
    batch = {}
    for name in masked[0]:
        fill = pad_id if name == "input_ids" else 0
        padded = [sample_inputs[name] + [fill] * (width - len(sample_inputs[name])) for sample_inputs in masked]
        batch[name] = torch.tensor(padded, device=ranks.device())
    return batch

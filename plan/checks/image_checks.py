"""Prepare and check a run's images before any weights load.

Every image is read once. A bad one is refused with its file and row, and each of the others gets a number.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from oneloop.data.chat.control_tokens import BREAK
from oneloop.data.chat.image_chat import ImageChat
from oneloop.data.image_rows import NO_IMAGES_HINT, ImageSources, check_placeholders
from oneloop.data.messages import is_image_part, to_messages
from oneloop.engines.engine import engine_kind
from oneloop.models.hf.model_spec import ModelSpec, has_vision_tower
from oneloop.models.shapes import Shapes
from oneloop.models.vision.processor import MODEL_TYPES, THREADS, Images, Processor
from oneloop.plan.checks.screening import UNIFORM_CHECKS
from oneloop.plan.phase_spec import PhaseSpec
from oneloop.records import Example
from oneloop.runtime import ranks
from oneloop.runtime.errors import UserError, prefix_errors_with
from oneloop.runtime.image_files import ImageFile, digest_of
from oneloop.runtime.task_names import naming_task

T = TypeVar("T")
R = TypeVar("R")
MAX_LISTED_PROBLEMS = 5  # how many unusable images an error message names
ITEMS_PER_BATCH = 32 * THREADS  # how many items the thread pool is given at a time
SUPPORTED_FAMILIES = "SmolVLM (not SmolVLM2), Qwen2.5-VL, Qwen3-VL, Qwen3.5 and Gemma 3"


class _ExampleSet(NamedTuple):
    """The examples of a training set or an evaluation set, and whether any of them has an image."""

    examples: Any
    has_images: bool


class TaskData(NamedTuple):
    """A task's spec, and its examples as the task has returned them. `held_out` is a list, or lists by set name."""

    spec: PhaseSpec
    train: Any
    held_out: Any


def prepare_images(tasks: Sequence[TaskData]) -> list[TaskData]:
    """Read and check the images of a phase's tasks, which share one table of images, and return the tasks' new data.

    A task with images gets a spec with `images` and a chat format that places them, and examples that hold their images
    as `ImageFile`s. Any other task is returned unchanged.

    Raises `UserError` for an unreadable image, or a model that cannot take images. Prints a note if the model or a
    reward model will not see the images. All ranks must call this.
    """
    converted, examples_by_task = zip(*map(_with_converted_images, tasks), strict=True)
    image_examples = [example for examples in examples_by_task for example in examples]
    if not image_examples:
        return list(converted)
    spec = next(task.spec for task, examples in zip(converted, examples_by_task, strict=True) if examples)
    images = _read_images(image_examples, Processor(spec.model, spec.config.task.processor_kwargs))
    return [
        task._replace(spec=_with_image_chat(task.spec, images, examples[0])) if examples else task
        for task, examples in zip(converted, examples_by_task, strict=True)
    ]


def _with_converted_images(task: TaskData) -> tuple[TaskData, list[Example]]:
    """Return the task's data with all images as `ImageFile`s, and the examples that have images."""
    spec = task.spec
    label = (spec.config.phase, spec.config.task.name, *([spec.task_name] if spec.task_name else []))
    sources = ImageSources(Path.cwd(), repr(label))
    held_out_by_name = task.held_out if isinstance(task.held_out, Mapping) else {"": task.held_out}
    with naming_task(spec.task_name):
        try:
            train_set = _convert_images(task.train, sources, spec)
            eval_sets = {name: _convert_images(examples, sources, spec) for name, examples in held_out_by_name.items()}
        finally:
            sources.temp_file.unlink()
        image_examples = []
        for example_set in (train_set, *eval_sets.values()):
            if example_set.has_images:
                image_examples += [example for example in example_set.examples if example.images]
        if not image_examples:
            for column in spec.task.unseen_image_columns():
                note = f"note: {spec.model.name} reads only text, so it does not see the images in `{column}`."
                ranks.print0_once(note)
            return task, []
        _check_model_takes_images(spec, image_examples[0])

    held_out_by_name = {name: example_set.examples for name, example_set in eval_sets.items()}
    held_out = held_out_by_name if isinstance(task.held_out, Mapping) else held_out_by_name[""]
    return TaskData(spec, train_set.examples, held_out), image_examples


def _with_image_chat(spec: PhaseSpec, images: Images, example: Example) -> PhaseSpec:
    """Return the spec with these images, and a chat format that places them. That is tried on `example`."""
    model = spec.model
    chat = ImageChat(model.tokenizer, spec.config.task, model.stop_ids, spec.chat.tools, images, images.processor)
    with naming_task(spec.task_name):
        with prefix_errors_with(example.origin):
            # BREAK marks a control token that has to stay text, which the stock processor cannot do.
            if BREAK not in chat.render(example.prompt, example):
                chat.check_against_processor(example.prompt, example)
        for key in spec.task.reward_models_by_key():
            ranks.print0_once(f"note: {key} reads the text alone, and does not see the images.")
    return dataclasses.replace(spec, images=images, chat=chat)


def _convert_images(examples: Any, sources: ImageSources, spec: PhaseSpec) -> _ExampleSet:
    """Return the examples with all their images as `ImageFile`s, and whether they have any images.

    A user's task may give paths, bytes or Pillow images, either in `Example.images` or as parts of messages. `sources`
    makes the `ImageFile`s. If the task declares its prompts to be all alike (`uniform_prompts`), only the first 200
    examples decide whether there are images.
    """
    count = len(examples) if isinstance(examples, Sequence) else 0
    if spec.task.uniform_prompts:
        count = min(count, UNIFORM_CHECKS)
    if not any(_has_images(examples[index], spec.model) for index in range(count)):
        return _ExampleSet(examples, has_images=False)
    converted = []
    for example in examples:
        needs_converting = _has_images(example, spec.model) and not _has_only_image_files(example)
        converted.append(_with_image_files(example, sources) if needs_converting else example)
    return _ExampleSet(converted, has_images=True)


def _has_images(example: Any, model: ModelSpec) -> bool:
    """Whether the example has `images`, or, for a model with a vision tower, an image as a part of a message."""
    if not isinstance(example, Example):  # screening.py reports this mistake.
        return False
    if example.images:
        return True
    if not (has_vision_tower(model) and isinstance(example.prompt, list)):
        return False
    for message in example.prompt:
        content = message.get("content") if isinstance(message, dict) else None
        if isinstance(content, list) and any(is_image_part(part) for part in content):
            return True
    return False


def _has_only_image_files(example: Example) -> bool:
    """Whether the example's images are converted already, to a list of one or more `ImageFile`s."""
    if not (isinstance(example.images, list) and example.images):
        return False
    return all(isinstance(image, ImageFile) for image in example.images)


def _with_image_files(example: Example, sources: ImageSources) -> Example:
    """Return a copy of the example with all its images as `ImageFile`s in `images`, also those from its messages.

    A chat prompt is normalized to standard messages too. Raises `UserError` if the prompt's `<image>` placeholders do
    not match its images.
    """
    origin = example.origin or "an example"
    with prefix_errors_with(example.origin):
        prompt, images = sources.extract_images(example.prompt, sources.files(example.images, origin), origin)
        if isinstance(prompt, list):
            prompt = to_messages(prompt, "its prompt")
        check_placeholders(prompt, len(images))
    return dataclasses.replace(example, prompt=prompt, images=images)


def _check_model_takes_images(spec: PhaseSpec, example: Example) -> None:
    """Raise `UserError` if this model or config cannot take images. The message names `example`, which has one."""
    model = spec.model
    config = spec.config
    opening = f"{example.origin or 'An example'} has an image"
    if not has_vision_tower(model):
        raise UserError(f"{opening}, and {model.name} reads only text.")
    if model.architecture.model_type not in MODEL_TYPES:
        raise UserError(
            f"{opening}, and {model.name} is a {model.architecture.model_type}. Images work with {SUPPORTED_FAMILIES}. "
            "To train on the text alone, give the column another name, as in task.columns: {other: image}."
        )
    if model.lacks_tokenizer:
        raise UserError(
            f"{opening}, and {model.name} has no tokenizer files. To plan a run with images, download the model's "
            "tokenizer and processor too."
        )
    if not any("processor_config" in name for name in model.processor_files):
        raise UserError(
            f"{opening}, and {model.name} has no processor. Copy preprocessor_config.json and processor_config.json "
            "from the model that it was trained from."
        )
    has_lora = config.model.lora or model.lora
    if config.model.train_vision and config.rollout.policies > 1 and not has_lora:
        raise UserError(
            "model.train_vision: agents with whole models share one tower. Set model.lora, or leave the tower frozen."
        )
    if not spec.chat.uses_chat_template:
        raise UserError(
            f"{opening}, which only a chat template can place. Use a model that has one, with task.chat_template=true."
        )


def _read_images(examples: Sequence[Example], processor: Processor) -> Images:
    """Decode each of the examples' images once, and return a table that numbers them and holds each one's tokens.

    Each `ImageFile` also gets the hash of its content as `digest`. An unusable image raises `UserError`. The ranks
    share the work, so all must call this. The processor runs once for each distinct size, since the tokens depend only
    on that.
    """
    origin_by_file: dict[ImageFile, str] = {}
    for example in examples:
        origin = example.origin or "An example"
        origin_by_file |= {file: origin for file in example.images or () if file not in origin_by_file}

    def digest_and_size(file: ImageFile) -> tuple[bytes, tuple[int, int]]:
        """Read and decode an image file, and return the hash of its bytes and its (width, height)."""
        content = file.read()
        return digest_of(content), file.open(content).size

    size_by_file = {}
    for file, (digest, size) in zip(origin_by_file, _map_on_all_ranks(digest_and_size, origin_by_file), strict=True):
        file.digest = digest
        size_by_file[file] = size

    # In reverse order, the first example with an image of each size is the one that remains.
    origin_by_size = {size: origin_by_file[file] for file, size in reversed(size_by_file.items())}
    expansion_by_size = {}
    shared_texts: dict[str, str] = {}  # Expansions with equal texts share one string.
    for size, expansion in zip(origin_by_size, _map_on_all_ranks(processor.expansion, origin_by_size), strict=True):
        expansion_by_size[size] = expansion._replace(text=shared_texts.setdefault(expansion.text, expansion.text))

    images = Images(processor, max_per_prompt=max(len(example.images or ()) for example in examples))
    for file, size in size_by_file.items():
        images.add(file, expansion_by_size[size])
    return images


def _map_on_all_ranks(function: Callable[[T], R], origin_by_item: Mapping[T, str]) -> list[R]:
    """Apply the function to each key of the mapping, spread over ranks and threads, and return all results in order.

    The mapping's values say where each key came from, such as a file and line. If any call raises `UserError`, all
    ranks raise one that lists the first few failures with those places. The function must not return a string, which
    would count as a failure. All ranks must call this.
    """

    def result_or_error(item: T) -> R | str:
        """Return the mapped function's result for this item, or the message of the `UserError` that it raises."""
        try:
            return function(item)
        except UserError as error:
            return str(error)

    local_items = ranks.shard(list(origin_by_item))
    # The first item runs alone, since a tokenizer sets itself up in its first call, which is not thread-safe.
    local_results = [result_or_error(item) for item in local_items[:1]]
    with ThreadPoolExecutor(THREADS) as pool:
        for first in range(1, len(local_items), ITEMS_PER_BATCH):
            local_results += pool.map(result_or_error, local_items[first : first + ITEMS_PER_BATCH])
    results: list[Any] = ranks.unshard(local_results)

    problems = [
        f"{origin}: {result}"
        for origin, result in zip(origin_by_item.values(), results, strict=True)
        if isinstance(result, str)
    ]
    if problems:
        message = "\n".join(problems[:MAX_LISTED_PROBLEMS])
        if len(problems) > 1:
            message += f"\nIn all, {len(problems)} of {len(results)} cannot be used."
        if len(problems) == len(results) and "missing" in problems[0]:
            message += f" {NO_IMAGES_HINT}"
        raise UserError(message)
    return results


def check_image_settings_agree(specs: Sequence[PhaseSpec]) -> None:
    """Raise `UserError` if the training phases' image settings conflict with the LoRA adapter or vLLM that they share.

    Phases with LoRA must agree on `model.train_vision`, and a saved adapter must cover the vision tower if that is to
    be trained. Phases that sample images with vLLM must agree on `task.processor_kwargs`.
    """
    start_model = specs[0].model
    lora_configs = [spec.config for spec in specs if start_model.lora or spec.config.model.lora]
    if len({config.model.train_vision for config in lora_configs}) > 1:
        raise UserError(
            "phases: each phase goes on training the adapter of the phase before it, so model.train_vision must agree."
        )
    trains_tower = specs[0].config.model.train_vision and any(spec.images for spec in specs)
    if start_model.lora and trains_tower and not Shapes.of(start_model).adapts_tower:
        raise UserError(
            f"model.train_vision: the adapter {start_model.name} has no layer in the vision tower. "
            "Merge it with evaluate.py --merge, and start a new one from that."
        )
    vllm_processor_kwargs = [
        spec.config.task.processor_kwargs
        for spec in specs
        if spec.images and spec.needs_engine and engine_kind(spec.config).name == "vllm"
    ]
    if any(kwargs != vllm_processor_kwargs[0] for kwargs in vllm_processor_kwargs):
        raise UserError("phases: they share one vLLM, so task.processor_kwargs must agree.")


def teacher_image_chat(spec: PhaseSpec, teacher: ModelSpec) -> ImageChat:
    """Return the object that renders and tokenizes prompts with images for a separate teacher model in distillation.

    The teacher's prompts hold the student's image tokens. So this raises `UserError` unless both models have the same
    tokenizer, and turn an image into the same tokens and pixels.
    """
    assert spec.images
    opening = "objective.teacher.path: with images, a teacher needs the student's processor"
    if not (has_vision_tower(teacher) and teacher.architecture.model_type in MODEL_TYPES and teacher.processor_files):
        raise UserError(f"{opening}, and {teacher.name} is none of {SUPPORTED_FAMILIES}, or has no processor.")
    if teacher.tokenizer.get_vocab() != spec.model.tokenizer.get_vocab():
        raise UserError(f"{opening}, and {teacher.name} has another tokenizer.")

    mismatch_message = f"{opening}, and that of {teacher.name} makes other tokens or pixels of an image."
    student_processor = spec.images.processor
    if teacher.architecture.image_token_id != student_processor.token_id:
        raise UserError(mismatch_message)
    processor = Processor(teacher, student_processor.options)
    if not student_processor.is_equivalent_to(processor):
        raise UserError(mismatch_message)
    return ImageChat(teacher.tokenizer, spec.config.task, teacher.stop_ids, spec.chat.tools, spec.images, processor)

"""Read every image once before weights load, to refuse a bad one by file and row, and to number the others."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from oneloop.data.chat.control_tokens import BREAK
from oneloop.data.chat.image_chat import ImageChat
from oneloop.data.image_rows import NO_IMAGES, ImageSources, check_places
from oneloop.data.messages import is_image_part, to_messages
from oneloop.engines.engine import engine_kind
from oneloop.models.hf.model_spec import ModelSpec, has_tower
from oneloop.models.shapes import Shapes
from oneloop.models.vision.processor import MODEL_TYPES, THREADS, Images, Processor
from oneloop.plan.phase_spec import PhaseSpec
from oneloop.plan.screening import UNIFORM_CHECKS
from oneloop.records import Example
from oneloop.runtime import ranks
from oneloop.runtime.errors import UserError, located
from oneloop.runtime.image_files import ImageFile, digest_of

T = TypeVar("T")
R = TypeVar("R")
NAMED = 5  # of the images that cannot be used
FAMILIES = "SmolVLM (not SmolVLM2), Qwen2.5-VL, Qwen3-VL, Qwen3.5 and Gemma 3"


def with_images(spec: PhaseSpec, train: Any, held_out: Any) -> tuple[PhaseSpec, Any, Any]:
    """Returns the spec with `images` and their `chat`, if an example has any, and the examples in our form."""
    sources = ImageSources(Path.cwd(), repr((spec.config.phase, spec.config.task.name)))
    named = held_out if isinstance(held_out, Mapping) else {"": held_out}
    try:
        sets = [_in_our_form(examples, sources, spec) for examples in (train, *named.values())]
    finally:
        sources.spill.unlink()
    showing = [example for examples, has_any in sets if has_any for example in examples if example.images]
    if not showing:
        for column in spec.task.unseen_image_columns():
            ranks.print0_once(f"note: {spec.model.name} reads only text, so it does not see the images in `{column}`.")
        return spec, train, held_out

    _check_model(spec, showing[0])
    processor = Processor(spec.model, spec.config.task.processor_kwargs)
    images = _numbered(showing, processor)
    chat = ImageChat(spec.model.tokenizer, spec.config.task, spec.model.stop_ids, spec.chat.tools, images, processor)
    with located(showing[0].origin):
        if BREAK not in chat.render(showing[0].prompt, showing[0]):  # which the processor could not keep as text
            chat.check_against_processor(showing[0].prompt, showing[0])
    for key in spec.task.reward_models_by_key():
        ranks.print0_once(f"note: {key} reads the text alone, and does not see the images.")
    train, *others = (examples for examples, _ in sets)
    return (
        dataclasses.replace(spec, images=images, chat=chat),
        train,
        dict(zip(named, others, strict=True)) if named is held_out else others[0],
    )


def _in_our_form(examples: Any, sources: ImageSources, spec: PhaseSpec) -> tuple[Any, bool]:
    """And whether they have images. A task's own may be paths, bytes or Pillow's, in `images` or in message parts."""

    def has_images(example: Any) -> bool:
        if not isinstance(example, Example):  # screening.py says so
            return False
        turns = example.prompt if isinstance(example.prompt, list) else ()
        contents = (turn.get("content") for turn in turns if isinstance(turn, dict))
        parts = (part for content in contents if isinstance(content, list) for part in content)
        return bool(example.images) or (has_tower(spec.model) and any(map(is_image_part, parts)))

    def converted(example: Example) -> Example:
        origin = example.origin or "an example"
        with located(example.origin):
            prompt, images = sources.placed(example.prompt, sources.files(example.images, origin), origin)
            prompt = to_messages(prompt, "its prompt") if isinstance(prompt, list) else prompt
            check_places(prompt, len(images))
        return dataclasses.replace(example, prompt=prompt, images=images)

    count = len(examples) if isinstance(examples, Sequence) else 0
    if not any(
        has_images(examples[n]) for n in range(min(count, UNIFORM_CHECKS) if spec.task.uniform_prompts else count)
    ):
        return examples, False
    return [converted(own) if has_images(own) and not _is_ours(own) else own for own in examples], True


def _is_ours(example: Example) -> bool:
    return isinstance(example.images, list) and all(isinstance(file, ImageFile) for file in example.images or [None])


def _check_model(spec: PhaseSpec, example: Example) -> None:
    model, said = spec.model, f"{example.origin or 'An example'} has an image"
    if not has_tower(model):
        raise UserError(f"{said}, and {model.name} reads only text.")
    if model.architecture.model_type not in MODEL_TYPES:
        raise UserError(
            f"{said}, and {model.name} is a {model.architecture.model_type}. Images work with {FAMILIES}. "
            "To train on the text alone, give the column another name, as in task.columns: {other: image}."
        )
    if model.lacks_tokenizer:
        raise UserError(
            f"{said}, and {model.name} has no tokenizer files. To plan a run with images, download the model's "
            "tokenizer and processor too."
        )
    if not any("processor_config" in name for name in model.processor_files):
        raise UserError(
            f"{said}, and {model.name} has no processor. Copy preprocessor_config.json and processor_config.json "
            "from the model that it was trained from."
        )
    if (
        spec.config.model.train_vision
        and spec.config.rollout.policies > 1
        and not (spec.config.model.lora or model.lora)
    ):
        raise UserError(
            "model.train_vision: agents with whole models share one tower. Set model.lora, or leave it frozen."
        )
    if not spec.chat.templated:
        raise UserError(f"{said}, which only a chat template can place. The model needs one, and task.chat_template.")


def _numbered(showing: Sequence[Example], processor: Processor) -> Images:
    """Each rank decodes its share of the files, and asks the processor about its share of their sizes."""
    origins: dict[ImageFile, str] = {}
    for example in showing:
        origins |= {file: example.origin or "An example" for file in example.images or () if file not in origins}

    def measured(file: ImageFile) -> tuple[bytes, tuple[int, int]]:
        content = file.read()
        return digest_of(content), file.open(content).size

    sizes = {}
    for file, (digest, size) in zip(origins, _each(measured, list(origins), list(origins.values())), strict=True):
        file.digest, sizes[file] = digest, size
    firsts = {size: origins[file] for file, size in reversed(sizes.items())}
    expansions = dict(zip(firsts, _each(processor.expansion, list(firsts), list(firsts.values())), strict=True))
    images, texts = Images(processor, most_in_a_prompt=max(len(own.images or ()) for own in showing)), dict[str, str]()
    expansions = {size: own._replace(text=texts.setdefault(own.text, own.text)) for size, own in expansions.items()}
    for file, size in sizes.items():
        images.add(file, expansions[size])
    return images


def _each(work: Callable[[T], R], items: Sequence[T], origins: Sequence[str]) -> list[R]:
    """If any fails, all ranks name the first few, and say how many do. Collective."""

    def attempt(item: T) -> R | str:
        try:
            return work(item)
        except UserError as error:
            return str(error)

    def results() -> Iterator[R | str]:
        own = ranks.shard(items)
        yield from map(attempt, own[:1])  # a tokenizer sets itself up in its first call, which is not for threads
        with ThreadPoolExecutor(THREADS) as pool:
            for first in range(1, len(own), 32 * THREADS):
                yield from pool.map(attempt, own[first : first + 32 * THREADS])

    done: list[Any] = ranks.unshard(list(results()))
    if problems := [f"{origin}: {own}" for origin, own in zip(origins, done, strict=True) if isinstance(own, str)]:
        more = f"\nIn all, {len(problems)} of {len(items)} cannot be used." * (len(problems) > 1)
        raise UserError(
            "\n".join(problems[:NAMED])
            + more
            + f" {NO_IMAGES}" * (len(problems) == len(items) and "missing" in problems[0])
        )
    return done


def check_phases(specs: Sequence[PhaseSpec]) -> None:
    configs, adapter = [spec.config for spec in specs], specs[0].model.lora
    adapting = [config for config in configs if adapter or config.model.lora]
    if len({config.model.train_vision for config in adapting}) > 1:
        raise UserError("phases: each goes on training the adapter before it, so model.train_vision must agree.")
    if adapter and configs[0].model.train_vision and any(spec.images for spec in specs):
        if not Shapes.of(specs[0].model).adapts_tower:
            raise UserError(
                f"model.train_vision: the adapter {specs[0].model.name} has no layer in the vision tower. "
                "Merge it with evaluate.py --merge, and start a new one from that."
            )
    seen = [spec for spec in specs if spec.images and spec.needs_engine and engine_kind(spec.config)[0] == "vllm"]
    if any(own.config.task.processor_kwargs != seen[0].config.task.processor_kwargs for own in seen):
        raise UserError("phases: they share one vLLM, so task.processor_kwargs must agree.")


def for_teacher(spec: PhaseSpec, teacher: ModelSpec) -> ImageChat:
    """Its prompts hold the student's image tokens, so the two must make the same of an image."""
    assert spec.images
    said, ours = "objective.teacher.path: with images, a teacher needs the student's processor", spec.images.processor
    if not (has_tower(teacher) and teacher.architecture.model_type in MODEL_TYPES and teacher.processor_files):
        raise UserError(f"{said}, and {teacher.name} is none of {FAMILIES}, or has no processor.")
    if teacher.tokenizer.get_vocab() != spec.model.tokenizer.get_vocab():
        raise UserError(f"{said}, and {teacher.name} has another tokenizer.")
    is_alike = teacher.architecture.image_token_id == ours.token_id
    if not (is_alike and ours.is_like(theirs := Processor(teacher, ours.options))):
        raise UserError(f"{said}, and that of {teacher.name} makes other tokens or pixels of an image.")
    return ImageChat(teacher.tokenizer, spec.config.task, teacher.stop_ids, spec.chat.tools, spec.images, theirs)

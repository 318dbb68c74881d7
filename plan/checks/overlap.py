"""Warn of held-out prompts that are also trained on. Their scores measure memorisation, and not generalisation."""

import json
from collections.abc import Sequence

from oneloop.data.task import writes_own_prompts
from oneloop.plan.phase_spec import PhaseSpec
from oneloop.records import Example, as_messages
from oneloop.runtime import ranks
from oneloop.runtime.logs.json_text import to_json
from oneloop.runtime.task_names import naming_task


def warn_of_shared_prompts(specs: Sequence[PhaseSpec]) -> None:
    """Warn of each held-out set that shares prompts with the training data of its own phase or an earlier phase.

    A dataset that makes its examples on demand, and so is not a list, is not checked.
    """
    training_specs: list[PhaseSpec] = []
    for spec in specs:
        training_specs += spec.task_specs
        for task_spec in spec.task_specs:
            with naming_task(task_spec.task_name):
                _warn_of_leaked_sets(task_spec, training_specs)


def _warn_of_leaked_sets(spec: PhaseSpec, training_specs: Sequence[PhaseSpec]) -> None:
    """Warn of each of one task's held-out sets that shares prompts with the training data of any `training_specs`."""
    for name, examples in spec.eval_sets.items():
        leaked = _examples_also_trained_on(spec, examples, training_specs)
        if leaked:
            label = f"held-out examples of the set `{name}`" if name else "held-out examples"
            first = f" (first: {leaked[0].origin})" if leaked[0].origin else ""
            ranks.print0_once(
                f"warning: {len(leaked)} of the {len(examples)} {label} have a prompt that is also in the "
                f"training data{first}, so their scores will be too high. Keep the two sets apart, as with "
                "the slices [:90%] and [90%:]."
            )


def _examples_also_trained_on(
    spec: PhaseSpec, held_out: Sequence[Example], training_specs: Sequence[PhaseSpec]
) -> list[Example]:
    """Return those of the `held_out` examples that have the same prompt as a training example of any `training_specs`.

    `spec` is the training phase that `held_out` belongs to. A dataset that is not a list is skipped, since it makes its
    examples on demand.
    """
    if not isinstance(held_out, list):
        return []
    held_out_last_messages = {_last_message_text(example) for example in held_out}
    leaked_indices = set()
    for training_spec in training_specs:
        if not isinstance(training_spec.train_examples, list):
            continue
        # Two tasks of a mix may pose the same problem with other system prompts, or one with tools and one without.
        is_other_task = training_spec.task_name != spec.task_name
        compares_columns = _reads_columns(spec) and _reads_columns(training_spec)
        trained_keys = {
            _problem_key(training_spec, example, not is_other_task, compares_columns)
            for example in training_spec.train_examples
            if _last_message_text(example) in held_out_last_messages  # This cheap test rules out nearly all examples.
        }
        if not trained_keys:
            continue
        for index, example in enumerate(held_out):
            if _problem_key(spec, example, not is_other_task, compares_columns) in trained_keys:
                leaked_indices.add(index)
    return [held_out[index] for index in sorted(leaked_indices)]


def _reads_columns(spec: PhaseSpec) -> bool:
    """Whether an environment, an agent or a task that writes its prompts may make the problem from other columns."""
    return writes_own_prompts(spec.task) or bool(spec.outside_agent or (spec.toolbox and spec.toolbox.environments))


def _last_message_text(example: Example) -> str:
    """Return the content of the last message in the example's prompt, as a string without surrounding whitespace."""
    return str(as_messages(example.prompt)[-1].get("content")).strip()


def _problem_key(spec: PhaseSpec, example: Example, with_system: bool, with_columns: bool) -> str:
    """Return a string that is equal for two examples if they pose the same problem: the same messages and images.

    The two flags say whether system messages count, and whether the other columns do.
    """
    turns = [
        (message["role"], str(message.get("content")).strip())
        for message in spec.chat.messages(example.prompt, example)
        if with_system or message["role"] != "system"
    ]
    images = [image.digest.hex() for image in example.images or ()] if spec.images else []
    return json.dumps([turns, images, to_json(example.info) if with_columns else ""])

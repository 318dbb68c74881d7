"""Warn of held-out prompts that are also trained on. Their scores measure memory, and not what was learned."""

import json
from collections.abc import Sequence

from oneloop.data.task import writes_own_prompts
from oneloop.plan.phase_spec import PhaseSpec
from oneloop.records import Example, as_messages
from oneloop.runtime import ranks
from oneloop.runtime.logs.json_text import to_json


def warn_of_shared_prompts(specs: Sequence[PhaseSpec]) -> None:
    """A phase's held-out sets are compared with its training set, and with those of the phases before it."""
    for place, spec in enumerate(specs):
        for name, examples in spec.eval_sets.items():
            shared = _shared(spec, examples, specs[: place + 1])
            if shared:
                label = f"held-out examples of the set `{name}`" if name else "held-out examples"
                first = f" (first: {shared[0].origin})" if shared[0].origin else ""
                ranks.print0_once(
                    f"warning: {len(shared)} of the {len(examples)} {label} have a prompt that is also in the "
                    f"training data{first}, so their scores will be too high. Keep the two sets apart, as with "
                    "the slices [:90%] and [90%:]."
                )


def _shared(spec: PhaseSpec, held_out: Sequence[Example], trained: Sequence[PhaseSpec]) -> list[Example]:
    if not isinstance(held_out, list):
        return []
    endings = set(map(_last_message, held_out))  # a quick test, which nearly all training examples fail
    problems = set[str]()
    for phase in trained:
        if isinstance(phase.train_examples, list):  # Any other sequence makes its examples on demand.
            alike = (example for example in phase.train_examples if _last_message(example) in endings)
            problems |= {_problem(phase, example) for example in alike}
    return [example for example in held_out if problems and _problem(spec, example) in problems]


def _last_message(example: Example) -> str:
    return str(as_messages(example.prompt)[-1].get("content")).strip()


def _problem(spec: PhaseSpec, example: Example) -> str:
    """All that sets the problem. An environment, or a task that writes its own prompts, reads the other columns."""
    turns = [
        (message["role"], str(message.get("content")).strip())
        for message in spec.chat.messages(example.prompt, example)
    ]
    images = [image.digest.hex() for image in example.images or ()] if spec.images else []
    writes_prompts = writes_own_prompts(spec.task)
    reads_columns = writes_prompts or bool(spec.toolbox and spec.toolbox.environments)
    return json.dumps([turns, images, to_json(example.info) if reads_columns else ""])

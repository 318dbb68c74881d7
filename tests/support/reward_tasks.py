"""A task of two prompts around a test's own reward functions, scored without the trainer."""

import textwrap

from oneloop import Sample
from oneloop.data.prompts import PromptsConfig, PromptsTask
from oneloop.settings.validate import validate
from tests.support.runs import write_jsonl

CHAT = [{"role": "user", "content": "Hi"}]
ROWS = [{"prompt": "2+2?", "completion": "4", "level": 1}, {"prompt": CHAT, "completion": "Yes", "level": 2}]


def write_task(folder, code="", held_out=None, **functions):
    """Each keyword gives a reward's settings. Its function is the one of its name in `code`, unless they name one."""
    (file := folder / "mine.py").write_text("import asyncio, threading, time\n" + textwrap.dedent(code))
    settings = {
        "name": "prompts",
        "train_file": str(write_jsonl(folder / "train.jsonl", ROWS)),
        "eval_file": held_out and str(write_jsonl(folder / "eval.jsonl", held_out)),
        "rewards": {name: own and {"function": f"{file}:{name}"} | own for name, own in functions.items()},
    }
    return PromptsTask(validate(PromptsConfig, settings, "task"), 0)


def score(task, texts=("It is 4", "yes")):
    pairs = zip(task.examples("train"), texts, strict=True)
    return task.score([Sample(example, example.prompt, [1], [5, 6], text) for example, text in pairs])


def totals(task):
    return [result.reward for result in score(task)]

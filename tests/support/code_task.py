"""A small problem for the code task, and ways to put chosen replies through it."""

from types import SimpleNamespace

from oneloop import JointAction, Sample
from oneloop.settings.validate import validate
from oneloop.tasks.code.task import CodeConfig, CodeTask
from tests.support.runs import write_jsonl

SQUARE = {
    "task_id": "Square/0",
    "entry_point": "f",
    "prompt": 'def f(x):\n    """x squared, plus 1."""\n',
    "canonical_solution": "    return x * x + 1\n",
    "test": "def check(candidate):\n"
    + "".join(f"    assert candidate({x}) == {y}\n" for x, y in [(2, 5), (3, 10), (0, 1), (-2, 5)]),
}
SQUARES = "def aux(x):\n    return x * x"
WRONG_FOR_NEGATIVES = "def aux(x):\n    return x * abs(x)"
ADDS_ONE = "def f(x):\n    y = aux(x)\n    return y + 1"
ADDS_SEVEN = "def f(x):\n    y = aux(x)\n    return y + 7"
ALONE = "def f(x):\n    return x * x + 1"


def code_task(folder, agents=2, rows=(SQUARE,), fits=lambda _: True, **settings):
    file = write_jsonl(folder / "problems.jsonl", rows)
    task = CodeTask(validate(CodeConfig, {"name": "code", "train_file": str(file)} | settings, "task"), seed=0)
    task.prepare(SimpleNamespace(rollout=SimpleNamespace(agents=agents, turns=2)), fits)
    return task


def played(task, *replies):
    """A scored action on the first problem, for each list of the agents' replies."""
    example = task.examples("train")[0]
    actions = [JointAction(example, [Sample(example, "", [], [], text) for text in texts]) for texts in replies]
    for action, score in zip(actions, task.score_joint(actions), strict=True):
        action.score = score
    return actions


def next_prompts(task, action):
    return task.prompts([(action.example, (action,))], len(action.samples))[0]


class Scripted(CodeTask):
    """Random weights write no code. Here a sample's first token chooses its reply from `task.replies`."""

    class Config(CodeConfig):
        replies: list[list[str]]

    def score_joint(self, actions):
        def reply(sample):
            choices = self.config.replies[sample.agent]
            return Sample(sample.example, "", [], [], choices[sample.completion_ids[0] % len(choices)])

        return super().score_joint([JointAction(a.example, list(map(reply, a.samples)), a.history) for a in actions])


def scripted(folder, *replies, **settings):
    """The layer that makes a `trial` train on SQUARE, with each agent's possible replies."""
    file = str(write_jsonl(folder / "problems.jsonl", [SQUARE]))
    task = {"name": f"{__file__}:Scripted", "train_file": file, "replies": list(replies)} | settings
    return {"task": task, "rollout": {"agents": len(replies), "max_new_tokens": 4}, "train": {"prompts_per_step": 1}}


class Restless(CodeTask):
    """The task as it is, less a term that differs from sample to sample, so that every group has a gradient."""

    def score_joint(self, actions):
        scores = super().score_joint(actions)
        for action, score in zip(actions, scores, strict=True):
            score.reward -= sum(token for sample in action.samples for token in sample.completion_ids) % 997 / 997
        return scores

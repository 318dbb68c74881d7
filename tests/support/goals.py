"""Small conversations, a scripted model, and a folder in which the steps of goal_contexts.py run."""

import functools
import json
import random

from oneloop.settings import yaml_text
from oneloop.settings.nested import merge
from oneloop.tasks.goals import command
from oneloop.tasks.goals.settings import load_settings
from oneloop.tasks.llm_client import ServerReply, Usage
from tests.support.ranks import Ranks
from tests.support.runs import read_jsonl, write_jsonl

FEW = {"new_goals": 2, "fresh_sets": 1, "set_size": 2, "set_comparisons": 2, "max_goals": 6, "goal_comparisons": 1}
TOPICS = [f"{verb} {noun}" for verb in ("Buy", "Mend", "Sell", "Paint") for noun in ("boats", "kites", "lamps", "rugs")]


def messages(name, turns=3):
    """With the assistant's last answer."""
    pairs = [(("user", f"{name} asks {k}"), ("assistant", f"{name} hears {k}")) for k in range(1, turns + 1)]
    return [{"role": role, "content": content} for pair in pairs for role, content in pair]


def rows(count, turns=3):
    return [{"id": f"c{number}", "messages": messages(f"c{number}", turns)} for number in range(count)]


def numbered(goals):
    return "\n".join(f"{number}. The user wants to {goal.lower()}." for number, goal in enumerate(goals, 1))


def erratic(prompt, seed):
    """Any change to the prompt or the seed changes the answer."""
    rng = random.Random(f"{prompt}{seed}")
    return rng.choice("1234") if "one digit" in prompt else numbered(rng.sample(TOPICS, 3))


def erratic_chat(body):
    return erratic(body["messages"][-1]["content"], body["seed"])


def vector(text):
    """Unrelated texts are nearly orthogonal."""
    rng = random.Random(text)
    return [round(rng.gauss(0, 1), 3) for _ in range(32)]


class Scripted:
    """A chat provider and an embedder, from `answer(prompt, seed)` and `embed(text)`."""

    def __init__(self, answer=erratic, embed=vector):
        self.answer, self.embed_one, self.usage, self.prompts, self.decodings = answer, embed, Usage(), [], set()

    def generate(self, asks, decoding):
        self.prompts += [ask.messages[-1]["content"] for ask in asks]
        self.decodings.add(decoding)
        return [ServerReply(self.answer(ask.messages[-1]["content"], ask.seed)) for ask in asks]

    def choose(self, asks):
        return [int(reply.text) if reply.text.isdigit() else None for reply in self.generate(asks, None)]

    def embed(self, texts):
        return [self.embed_one(text) for text in texts]


def served(server, model="chat", **settings):
    return {"server": {"base_url": server.url, "model": model, "backoff": 0.001} | settings}


class Pipeline:
    """A config in a folder of its own. `call` runs a step in this process, and `start` runs the real command."""

    def __init__(self, folder, conversations, *layers):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.out, self.config = folder, folder / "goals", folder / "goals.yaml"
        source = write_jsonl(folder / "chats.jsonl", conversations)
        base = {
            "output_dir": str(self.out),
            "prepare": {"source": str(source), "min_turns": 1, "eval_conversations": 0},
            "precompute": {"good": FEW},
        }
        self.config.write_text(
            yaml_text.dump(json.loads(json.dumps(functools.reduce(merge, layers, base), default=str)))
        )

    def call(self, step, *overrides):
        command.STEPS[step][0](load_settings(self.config, overrides))
        return self

    def start(self, step, *overrides, **options):
        return Ranks(command.main, [step, str(self.config), *overrides], cwd=self.folder, **options)

    def read(self, name):
        return json.loads((self.out / name).read_text())

    def finished_ids(self):
        return [r["id"] for path in self.out.glob("shards/*/contexts.jsonl") for r in read_jsonl(path) if "id" in r]

"""Tiny random models that call tools, and the plain computation over whole transcripts."""

import itertools
import json
import math
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from oneloop.models.hf.scratch import byte_tokenizer
from tests.support import plain
from tests.support.models import write_model

ENVIRONMENTS = Path(__file__).with_name("environments.py")
BOX = {"task": {"environment": f"{ENVIRONMENTS}:Box", "rewards": {"accuracy": f"{ENVIRONMENTS}:of_transcript"}}}
BOX |= {"rollout": {"turns": 4, "max_new_tokens": 8, "max_model_len": 400}}
TALK = {"task": {"name": f"{ENVIRONMENTS}:Talk"}, "rollout": {"turns": 6, "handoff": "none", "max_new_tokens": 8}}
SUMMARISING = {"task": {"keeps": 2}}
# Qwen's form of a call, with little else.
TEMPLATE = (
    "{% if tools %}<|system|>{% for t in tools %}{{ t.function.name }} {% endfor %}<|end|>{% endif %}"
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% for c in m.tool_calls or [] %}"
    "<tool_call>{{ {'name': c.function.name, 'arguments': c.function.arguments} | tojson }}</tool_call>"
    "{% endfor %}<|end|>\n{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})} </tool_call>"


LOOKS = call("look", side="top"), call("look", side="back")


def write_caller(folder, calls=LOOKS, name="qwen3", seed=0, template=TEMPLATE):
    """Each call is one token. A turn is a few calls and digits, so episodes end after different numbers of turns."""
    tokenizer = byte_tokenizer(list(calls))
    tokenizer.chat_template = template
    write_model(folder, name, seed, tokenizer, stops=(), tie_word_embeddings=False, max_position_embeddings=4096)
    model = AutoModelForCausalLM.from_pretrained(folder)
    chances = dict.fromkeys(calls, 0.45 / len(calls)) | dict.fromkeys("1234", 0.07) | {"<|end|>": 0.27}
    with torch.no_grad():  # one large, constant feature stands in for a bias of the head
        model.get_input_embeddings().weight[:, 0] = 12
        head = model.get_output_embeddings().weight.mul_(0.5)
        head[:, 0] = -4
        for text, chance in chances.items():
            head[tokenizer.convert_tokens_to_ids(text), 0] = math.log(chance) / math.sqrt(head.shape[1])
    model.save_pretrained(folder)
    return folder


def episodes(lines):
    return [list(turns) for _, turns in itertools.groupby(lines, lambda line: (line["example_id"], line["episode"]))]


def continues(turn, before, key="prompt_ids"):
    written = before[key] + before["completion_ids"]
    return turn[key][: len(written)] == written


def transcript_logits(model, turns, key="prompt_ids"):
    """Of the model's own tokens, from one stock pass over each transcript. A rewritten history is a new one."""
    starts = [n for n in range(len(turns)) if n == 0 or not continues(turns[n], turns[n - 1], key)]
    parts = []
    for run in (turns[a:b] for a, b in itertools.pairwise([*starts, len(turns)])):
        ids = torch.tensor([run[-1][key] + run[-1]["completion_ids"]])
        logits = model(input_ids=ids, use_cache=False).logits[0, :, : model.tokens]
        parts += [logits[len(turn[key]) - 1 :][: len(turn["completion_ids"])] for turn in run]
    return torch.cat(parts)


def transcript_logprobs(model, turns):
    ids = [token for turn in turns for token in turn["completion_ids"]]
    return transcript_logits(model, turns).log_softmax(-1)[range(len(ids)), ids]


def advantages(played):
    return plain.advantages([{"example_id": turns[0]["example_id"], "reward": turns[-1]["reward"]} for turns in played])


def grpo_loss(model, lines, per_episode=False):
    played = episodes(lines)
    terms = [-a * transcript_logprobs(model, turns) for turns, a in zip(played, advantages(played), strict=True)]
    return sum(term.mean() for term in terms) / len(terms) if per_episode else torch.cat(terms).mean()


def distill_loss(model, teacher, lines):
    divergences = []
    for turns in episodes(lines):
        p = transcript_logits(model, turns).double().softmax(-1)
        q = transcript_logits(teacher, turns, "teacher_prompt_ids").detach().double().softmax(-1)
        divergences.append(plain.divergence(p, q, 0.5))
    return torch.cat(divergences).mean()

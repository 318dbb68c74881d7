"""The plain computation that the trainer is held to: stock models, one row at a time, nothing of oneloop."""

import copy
import functools
import itertools
from pathlib import Path

import torch
import transformers
from peft import PeftModel
from transformers import AutoConfig, AutoTokenizer

UNCHANGING = set()  # The folders of the session's tiny models, which no test writes to.


def load(folder, adapter=None):
    """As the class that its config.json names. The caller may change the result."""
    stock = copy.deepcopy(_read_once(folder)) if folder in UNCHANGING else _read(folder)
    model = PeftModel.from_pretrained(stock, Path(adapter), is_trainable=True) if adapter else stock
    model.tokens = stock.tokens
    return model.eval()


def _read(folder):
    (name,) = AutoConfig.from_pretrained(folder).architectures
    model = getattr(transformers, name).from_pretrained(folder, attn_implementation="eager", dtype=torch.float32)
    model.tokens = len(AutoTokenizer.from_pretrained(folder))
    return model


_read_once = functools.cache(_read)


def logits(model, prompt_ids, completion_ids):
    everything = model(input_ids=torch.tensor([prompt_ids + completion_ids]), use_cache=False).logits[0]
    return everything[len(prompt_ids) - 1 : -1, : model.tokens]


def logprobs(model, sample, temperature=1.0):
    ids = sample["completion_ids"]
    return (logits(model, sample["prompt_ids"], ids) / temperature).log_softmax(-1)[range(len(ids)), ids]


def advantages(samples):
    values = []
    for _, group in itertools.groupby(samples, key=lambda s: (s["example_id"], s.get("agent"), s.get("turn"))):
        rewards = torch.tensor([sample["reward"] for sample in group], dtype=torch.float64)
        values += ((rewards - rewards.mean()) / (rewards.std() + 1e-4)).tolist()
    return values


def tokens(samples):
    return sum(len(sample["completion_ids"]) for sample in samples)


def grpo_loss(model, samples, temperature=1.0):
    pairs = zip(samples, advantages(samples), strict=True)
    return -sum(advantage * logprobs(model, sample, temperature).sum() for sample, advantage in pairs) / tokens(samples)


def sft_loss(model, samples):
    return -sum(logprobs(model, sample).sum() for sample in samples) / tokens(samples)


def gradient(model, loss):
    model.zero_grad()
    loss.backward()
    named = ((name.removeprefix("base_model.model."), p) for name, p in model.named_parameters() if p.requires_grad)
    return {name: weight.grad.clone() for name, weight in named if weight.grad is not None}  # a vision tower has none


def adamw_step(model, gradient, lr=1e-2):
    """The first step, on the trainer's own gradient: Adam would blow up rounding in near-zero entries of another."""
    for name, weight in model.named_parameters():
        weight.grad = gradient.get(name.removeprefix("base_model.model."))
    torch.optim.AdamW(model.parameters(), lr, weight_decay=0).step()


def distance(actual, expected):
    """Between two sets of tensors, relative to the second."""
    assert actual.keys() == expected.keys()
    flat = [torch.cat([tensors[name].flatten().double() for name in expected]) for tensors in (actual, expected)]
    assert flat[1].norm() > 1e-6, "the expected value is zero, so the comparison would show nothing"
    return float((flat[0] - flat[1]).norm() / flat[1].norm())


def write_adapter(folder, base, seed=0, size=0.1):
    """An adapter made by peft alone, with B away from zero."""
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(seed)
    model = get_peft_model(load(base), LoraConfig(r=4, lora_alpha=8, target_modules="all-linear", lora_dropout=0.3))
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(std=size)
    model.save_pretrained(folder)
    return folder


def divergence(p, q, alpha):
    def kl(left, right):
        return (left * (left / right).log()).sum(-1)

    mixture = (1 - alpha) * p + alpha * q
    return {0: kl(q, p), 1: kl(p, q)}.get(alpha, (1 - alpha) * kl(p, mixture) + alpha * kl(q, mixture))


@torch.no_grad()
def teacher_logits(model, sample):
    return logits(model, sample["teacher_prompt_ids"], sample.get("teacher_completion_ids", sample["completion_ids"]))


def token_divergences(model, teach, sample, alpha=0.5, top_k=None, temperature=1.0):
    """`teach(sample)` gives the teacher's logits."""
    p = (logits(model, sample["prompt_ids"], sample["completion_ids"]).double() / temperature).softmax(-1)
    q = (teach(sample).double() / temperature).softmax(-1)
    if top_k:
        kept = p.topk(top_k).indices
        p, q = (torch.cat([s.gather(1, kept), 1 - s.gather(1, kept).sum(1, keepdim=True)], 1) for s in (p, q))
    return divergence(p, q, alpha)


def distill_loss(model, teach, samples, **options):
    return sum(token_divergences(model, teach, sample, **options).sum() for sample in samples) / tokens(samples)

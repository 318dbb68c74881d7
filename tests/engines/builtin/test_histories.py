"""The built-in engine's cache for episodes, against the stock model on each whole history."""

import random

import pytest
import torch

from oneloop.engines.builtin.torch_engine import TorchEngine
from oneloop.engines.engine import Request, Sampling
from tests.support import callers, plain
from tests.support.callers import SUMMARISING, TALK
from tests.support.families import FAMILIES
from tests.support.networks import network_of
from tests.support.ranks import in_group
from tests.support.runs import NO_EXPORT


def episodes_come_and_go(file, folder):
    network, model, rng = network_of(file), plain.load(folder), random.Random(0)
    engine, start = TorchEngine(8, 40), list(range(20))
    resting = {key: start + [key // 2] * (key // 2) for key in range(6)}
    asked, fresh = {}, len(start) + 1 + 2
    with engine.stream(network, Sampling(70, 0.7, frozenset(range(30)))) as step:
        for _ in range(150):
            due = [key for key in resting if rng.random() < 0.3]
            requests = {key: Request(resting.pop(key), rng.getrandbits(30), rng.choice([1, 4, None])) for key in due}
            asked |= requests
            for key, (ids, logprobs, is_cut, _) in step(requests).items():
                prompt, _, limit, *_ = asked.pop(key)
                with torch.no_grad():
                    expected = plain.logprobs(model, {"prompt_ids": prompt, "completion_ids": list(ids)}, 0.7)
                torch.testing.assert_close(torch.tensor(logprobs), expected, atol=1e-4, rtol=0)
                assert is_cut == (ids[-1] >= 30) and (len(ids) == (limit or 70) or not is_cut)
                added = rng.choices(range(200), k=rng.choice([0, 1, 9]))
                resting[key] = prompt + list(ids) + added
                fresh += 1 + len(added)
    assert 100 < engine.prefilled <= fresh + 2 * len(start)


@pytest.mark.parametrize("name", ["llama", "gemma2", "lfm2", "gpt2"])
def test_each_turn_has_the_stock_models_probabilities(trial, tiny, name):
    in_group(episodes_come_and_go, trial(model=tiny(name)).config, tiny(name))


@pytest.mark.families
@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_plays_and_trains_on_episodes(trial, published, name):
    run = trial(NO_EXPORT, TALK, SUMMARISING, {"train": {"prompts_per_step": 2}}, model=published(name)).run()
    model, lines, metrics = plain.load(run.model), run.samples(), run.metrics()[0]
    assert plain.distance(run.gradient(), plain.gradient(model, callers.grpo_loss(model, lines))) < 1e-4
    assert metrics["rollout/logprob_gap"] < 1e-4 and "tokenized whole" not in run.output
    assert metrics["tokens/prefilled"] < sum(len(line["prompt_ids"]) for line in lines) / 2

"""Inputs for an objective's methods, without a trainer."""

import torch

from oneloop import Example, Group, Grpo, Row, Sample, Score, Tokens
from oneloop.settings.validate import build_config


def group_of(rewards):
    """Each is a number, None for an ungraded sample, or a `Score`."""
    scores = [r if isinstance(r, Score) else Score(r or 0.0, graded=r is not None) for r in rewards]
    return Group(0, Example("Q"), [Sample(Example("Q"), "Q", [0], [1, 2], "", score=score) for score in scores])


def advantages(rewards, scale=None, **options):
    settings = {"output_dir": ".", "model": {"path": "org/model"}, "task": {"name": "sudoku"}}
    objective = Grpo(build_config(settings | {"objective": {"scale_rewards": scale} | options}))
    return objective.advantages(list(map(group_of, rewards)))


def tokens_of(lengths, logp, **others):
    rows, ones = [Row(Sample(Example(""), "", [0], [0] * length, "")) for length in lengths], torch.ones_like(logp)
    usual = {"entropy": ones, "untempered_logp": logp, "divergence": 0 * ones, "advantage": ones}
    usual |= {"old_logp": logp.detach(), "sampler_logp": logp.detach(), "reference_logp": None, "teacher_logp": None}
    usual["add_mean"] = lambda *_: None
    row = torch.arange(len(rows)).repeat_interleave(torch.tensor(lengths))
    return Tokens(rows, row, logp, sampled=ones.bool(), weights={"policy": ones}, **usual | others)

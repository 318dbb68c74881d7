"""A row, a loss or a key that can have no effect is named."""

import pytest

from oneloop import UserError
from oneloop.plan.prepare import prepare_run
from oneloop.runtime import ranks
from oneloop.settings import yaml_text
from oneloop.settings.load import load_run
from tests.support.ranks import ROOT
from tests.support.runs import NO_EXPORT

OWN = ROOT / "tests/support/own_objectives.py"
HEAD = "import torch\nfrom oneloop import *\n"
ROWS = "class Mine(Objective):\n  def rows(self, groups): return [{} for g in groups for s in g.samples]"
LOSS = "class Mine(Grpo):\n  def token_losses(self, t): return {}"
READS_ADVANTAGE = "\n  def token_losses(self, t): return {'policy': t.advantage * t.logp}"


def own(trial, code, *layers):
    run = trial(NO_EXPORT, {"objective": {"name": "mine.py:Mine"}}, *layers)
    (run.folder / "mine.py").write_text(HEAD + code)
    return run


@pytest.mark.parametrize(
    ("code", "words"),
    [
        (ROWS.format("Row(s, policy=Term(1.0, 1))"), ["Mine.rows", "no `advantage`"]),
        (ROWS.format("Row(s, policy=Term(1.0, 1))") + READS_ADVANTAGE, ["mine.py:5", "tokens.advantage is None"]),
        (ROWS.format("Row(s, advantage=1.0)"), ["Mine.rows", "no row a term"]),
        (ROWS.format("Row(s, policy=1.0, advantage=1.0)"), ["Mine", "oneloop.Term"]),
        (ROWS.format("Row(s, policy=Term(1.0, 1), advantage=[1.0] * 99)"), ["Mine", "advantage", "[99]"]),
        (ROWS.format("Row(s, policy=Term(1.0, 1), advantage=float('nan'))"), ["Mine", "not finite"]),
        (ROWS.format("Row(s, cross_entropy=Term([1.0] * 99, 1))"), ["Mine", "`cross_entropy` weight", "[99]"]),
        ("class Mine(Grpo):\n  def advantages(self, groups): return [0.5] * 16", ["Mine.advantages", "each group"]),
        (LOSS.format("t.logp"), ["Mine.token_losses", "dict"]),
        (LOSS.format("{'polcy': t.logp}"), ["Mine.token_losses", "Did you mean 'policy'?"]),
        (LOSS.format("{}"), ["Mine.token_losses", "no loss for `policy`"]),
        (LOSS.format("{'policy': t.logp.mean()}"), ["Mine.token_losses", "shape []"]),
        (LOSS.format("{'policy': t.advantage * t.old_logp}"), ["`policy` loss of Mine", "without a gradient"]),
        (LOSS.format("{'policy': t.logp, 'entropy': t.entropy}"), ["Mine.token_losses", "`entropy`", "none of its"]),
        (LOSS.format("super().token_losses(t) | {'cross_entropy': t.logp}"), ["`cross_entropy`", "none of its rows"]),
        (LOSS.format("{'policy': t.logp + t.divergence}"), ["divergence is None", "DistillOptions"]),
        (LOSS.format("{'policy': t.logp - t.teacher_logp}"), ["mine.py:4", "teacher_logp is None", "DistillOptions"]),
    ],
)
def test_a_mistake_names_the_objective(trial, code, words):
    own(trial, code).attempt().refused(*words)


@pytest.mark.parametrize("name", ["reference_logp", "untempered_logp"])
def test_an_input_that_no_code_names_is_missing_until_it_is_requested(trial, name):
    code = LOSS.format(f"{{'policy': t.logp + getattr(t, '{name.upper()}'.lower())}}")
    runs = [
        own(trial, code + more, {"rollout": {"temperature": 0.5}}) for more in ("", f"\n  token_inputs = ['{name}']")
    ]
    runs[0].attempt(world=2).refused(f"tokens.{name} is None", "token_inputs")
    runs[1].run()


def test_names_are_found_through_modules_tables_decorators_and_partials(trial):
    code = """
import functools, helper
def timed(method):
    return lambda *arguments: method(*arguments)
TABLE = {"cold": functools.partial(lambda scale, t: scale * t.untempered_logp, 2)}
class Mine(Grpo):
    @timed
    def token_losses(self, t):
        return {name: loss + helper.drift(t) + TABLE["cold"](t) for name, loss in super().token_losses(t).items()}
"""
    run = own(trial, code, {"objective": {"entropy_bonus": 0.1}, "rollout": {"temperature": 0.5}})
    (run.folder / "helper.py").write_text("def drift(tokens): return tokens.logp - tokens.reference_logp")
    assert "warning" not in run.attempt().succeeded().output


def test_inputs_may_be_changed_in_place(trial):
    code = """
class Mine(Grpo):
    def token_losses(self, t):
        t.old_logp {0} 1
        t.reference_logp {0} 2
        t.log_metric("rate", 0.25, t.sampled.float())
        return {{"policy": t.old_logp * t.reference_logp * t.logp}}
"""
    in_place, anew = (
        code.format("-="),
        code.replace("old_logp {0}", "old_logp = t.old_logp -").format("= t.reference_logp -"),
    )
    for passes in (1, 2):
        runs = [own(trial, one, {"train": {"passes": passes}}).run() for one in (in_place, anew)]
        assert runs[0].metrics()[0]["grad_norm"] == runs[1].metrics()[0]["grad_norm"]
        assert runs[0].metrics()[0]["policy/rate"] == 0.25


def test_some_rows_without_an_advantage_train_as_with_zero(trial):
    rows = (f"Row(s, policy=Term(1.0, 1), advantage=1.0 if s.reward > 0.5 else {other})" for other in ("None", "0"))
    lacking, zero = (own(trial, ROWS.format(row)).run() for row in rows)
    assert lacking.metrics()[0]["grad_norm"] == zero.metrics()[0]["grad_norm"] > 0
    assert "no `advantage`" in lacking.output and "warning" not in zero.output


@pytest.mark.parametrize(
    ("code", "words"),
    [
        (LOSS.format("{'policy': t.logp}").replace("token_losses", "token_loss"), "Did you mean `token_losses`?"),
        (
            LOSS.format("{'policy': t.logp * t.teacher_logp}") + "\n  class Config(Grpo.Config, DistillOptions): pass",
            "the model itself",
        ),
    ],
)
def test_a_class_that_cannot_do_what_it_seems_to_gets_a_warning(trial, capsys, code, words):
    ranks.print0_once.cache_clear()
    prepare_run(load_run(own(trial, code).config))
    assert words in capsys.readouterr().out


@pytest.fixture
def prepared(trial, capsys):
    """What start-up prints."""

    def prepare(objective, *overrides):
        ranks.print0_once.cache_clear()
        (spec,) = prepare_run(load_run(trial({"objective": objective}).config, overrides))
        return spec, [line for line in capsys.readouterr().out.splitlines() if line.startswith("warning")]

    return prepare


@pytest.mark.parametrize(
    ("key", "objective"),
    [
        ("kl_with_ratio", {"kl_with_ratio": True}),
        ("sapo_temperatures", {"sapo_temperatures": [1, 2]}),
        ("sapo_temperatures", {"sapo_temperatures": [1, 2], "loss": "sapo"}),  # with one update per batch
        ("sampler_mask_range", {"sampler_mask_range": [0.5, 2]}),
        ("sampler_mask", {"name": f"{OWN}:Reinforce", "sampler_mask": "token"}),
        ("entropy_bonus", {"name": f"{OWN}:Reinforce", "entropy_bonus": 0.1}),
        ("advantage", {"name": f"{OWN}:OwnAdvantages", "advantage": "rloo"}),
        ("advantage", {"name": "routed", "mode": "opsd_only", "advantage": "rloo"}),
        ("mask", {"name": "routed", "mask": "with_context"}),
    ],
)
def test_a_new_key_without_effect_is_refused(prepared, key, objective):
    with pytest.raises(UserError, match=f"objective.{key}: it can have no effect, since"):
        prepared(objective)


@pytest.mark.parametrize(
    ("key", "objective", "overrides"),
    [
        ("clip_high", {"clip_high": 0.3}, []),
        ("clip_high", {"clip_high": 0.3, "loss": "sapo"}, ["train.passes=2"]),
        ("loss=dppo", {"loss": "dppo"}, []),
        ("loss=cispo", {"name": f"{OWN}:Reinforce", "loss": "cispo"}, ["train.passes=2"]),
        ("sampler_correction", {"sampler_correction": 3, "sampler_mask": "token"}, []),
        ("kl_beta", {"name": f"{OWN}:Reinforce", "kl_beta": 0.1}, []),
        ("kl_beta", {"name": f"{OWN}:OwnBeta", "kl_beta": 0.1}, []),
        ("kl_beta", {"name": "routed", "mode": "trimode", "kl_beta": 0.1}, []),
        ("top_k", {"name": "routed", "top_k": 5}, []),
        ("alpha", {"name": f"{ROOT}/examples/rlsd.py:Rlsd", "alpha": 1}, []),
    ],
)
def test_a_released_key_without_effect_gets_a_warning(prepared, key, objective, overrides):
    (warning,) = prepared(objective, *overrides)[1]
    assert warning.startswith(f"warning: objective.{key} ")


@pytest.mark.parametrize(
    "objective",
    [
        {"loss": "dppo", "clip_high": 0.3, "kl_beta": 0.1, "kl_with_ratio": True, "advantage": "gdpo"},
        {"name": f"{ROOT}/examples/high_entropy.py:HighEntropy", "clip_high": 0.3, "entropy_bonus": 0.1},
        {"name": f"{OWN}:PerToken", "form": "list", "advantage": "rloo"},
        {"name": f"{OWN}:Reinforce", "loss": "dr_grpo", "mask_truncated": True},
        {"name": "routed", "mode": "rlsd", "per_completion_opsd": True, "top_k": 5, "kl_beta": 0.1},
        {"name": "self_distill", "sampler_mask": "sequence", "alpha": 1},
    ],
)
def test_keys_that_act_pass_in_silence_and_so_does_the_config_that_names_every_key(prepared, objective):
    spec, warnings = prepared(objective, "train.passes=2")
    every_key = yaml_text.parse(yaml_text.dump(spec.config.objective.model_dump(mode="json")), "")
    assert warnings == prepared(every_key, "train.passes=2")[1] == []


def test_a_key_that_the_users_own_code_reads_is_theirs(trial, capsys):
    run = own(trial, LOSS.format("{'policy': t.logp.clamp(max=self.config.clip_high)}"))
    prepare_run(load_run(run.config, ["objective.clip_high=0.4"]))
    assert "warning" not in capsys.readouterr().out


def test_a_teacher_of_another_tokenizer_has_no_logp_for_the_students_tokens(prepared, tiny):
    objective = {"name": f"{ROOT}/examples/distill_advantage.py:DistillAdvantage"}
    with pytest.raises(UserError, match=r"DistillAdvantage .* the student's tokenizer"):
        prepared(objective | {"teacher": {"path": str(ROOT / "configs/models/tiny.yaml")}})

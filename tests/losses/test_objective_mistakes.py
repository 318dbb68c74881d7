"""A row, a loss or a key that can have no effect is named."""

import re

import pytest
import torch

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
        (
            ROWS.format("Row(s, policy=Term(-1.0, 1), advantage=1.0)"),
            ["Mine", "negative `policy` weight", "`advantage`"],
        ),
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
        (LOSS.format("{'policy': t.logp, 'cross_entropy': 0 * t.logp}"), ["`cross_entropy`", "none of its rows"]),
        (LOSS.format("{'policy': super().token_losses(t)['cross_entropy']}"), ["KeyError", "`-tokens.logp`"]),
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


def test_a_misspelt_method_gets_a_warning_at_start_up(trial, capsys):
    ranks.PRINTED_ONCE.clear()
    code = LOSS.format("{'policy': t.logp}").replace("token_losses", "token_loss")
    prepare_run(load_run(own(trial, code).config))
    assert "Did you mean `token_losses`?" in capsys.readouterr().out


def test_a_teacher_that_knows_no_more_than_the_student_gets_a_warning(trial):
    config = "\n  class Config(Grpo.Config, DistillOptions): pass"
    assert "the model itself" in own(trial, LOSS.format("{'policy': t.logp * t.teacher_logp}") + config).run().output


def test_rows_without_any_term_get_a_warning(trial):
    assert "Mine.rows gave no row a term" in own(trial, ROWS.format("Row(s, advantage=1.0)")).run().output


@pytest.mark.parametrize(
    ("loss", "idle_terms"),
    [
        ("{'policy': t.logp, 'cross_entropy': -t.logp}", ["cross_entropy"]),
        ("super().token_losses(t) | {'entropy': -t.entropy}", ["entropy"]),
        ("{name: 2 * loss for name, loss in super().token_losses(t).items()}", []),
    ],
)
def test_a_loss_for_a_term_that_own_rows_lack_gets_a_warning(trial, loss, idle_terms):
    code = LOSS.format(loss) + "\n  def rows(self, groups): return super().rows(groups)"
    assert re.findall(r"warning: .* a loss for `(\w+)`, but no row", own(trial, code).run().output) == idle_terms


def test_a_key_that_own_code_may_read_is_not_called_useless(trial, capsys):
    ranks.PRINTED_ONCE.clear()
    code = LOSS.format("{'policy': self.config.alpha * t.logp}") + "\n  class Config(Grpo.Config, DistillOptions): pass"
    prepare_run(load_run(own(trial, code, {"objective": {"alpha": 0.3}}).config))
    assert "objective.alpha has no effect unless the code of Mine reads it" in capsys.readouterr().out


def test_an_entropy_loss_whose_factor_is_zero_is_no_mistake(trial):
    code = LOSS.format("{'policy': t.logp, 'entropy': -self.config.entropy_bonus * t.entropy}")
    assert own(trial, code).run().metrics()[0]["grad_norm"] > 0


@pytest.mark.parametrize("loss", ["super().token_losses(tokens)", "{'policy': -tokens.advantage * tokens.logp}"])
def test_a_line_that_logs_a_metric_changes_nothing_else(trial, loss):
    """The line names `rows`. The class has its own advantages, so it may have groups of one."""
    code = f"""
class Mine(Grpo):
    def advantages(self, groups):
        return [[sample.reward for sample in group.samples] for group in groups]

    def token_losses(self, tokens):
        LINE
        return {loss}
"""
    settings = {"objective": {"advantage": "rloo", "kl_beta": 0.1}, "rollout": {"group_size": 1}}
    lines = ("pass", 'tokens.log_metric("batch", len(tokens.rows))')
    silent, logging = (own(trial, code.replace("LINE", line), settings).run() for line in lines)

    def results(run):
        metrics = {name: value for name, value in run.metrics()[0].items() if not name.startswith(("time/", "perf/"))}
        return metrics, [line for line in run.output.splitlines() if line.startswith(("note", "warning"))]

    metrics, messages = results(logging)
    assert metrics.pop("policy/batch") == 4
    assert metrics == results(silent)[0] and metrics["grad_norm"] > 0
    assert [line.replace(str(logging.folder), str(silent.folder)) for line in messages] == results(silent)[1]
    assert any("objective.advantage" in line for line in messages)
    torch.testing.assert_close(logging.gradient(), silent.gradient(), rtol=0, atol=0)


def test_built_in_advantages_refuse_groups_of_one_also_when_an_override_calls_them(trial):
    code = "class Mine(Grpo):\n  def advantages(self, groups): return super().advantages(groups)"
    own(trial, code, {"rollout": {"group_size": 1}}).attempt().refused("rollout.group_size", "at least 2")


@pytest.fixture
def prepared(trial, capsys):
    """Returns the phase's spec, and the lines about the objective's keys that start-up prints."""

    def prepare(objective, *overrides):
        ranks.PRINTED_ONCE.clear()
        (spec,) = prepare_run(load_run(trial({"objective": objective}).config, overrides))
        return spec, [line for line in capsys.readouterr().out.splitlines() if "objective." in line]

    return prepare


@pytest.mark.parametrize(
    ("key", "objective", "overrides"),
    [
        ("kl_with_ratio", {"kl_with_ratio": True}, []),
        ("sapo_temperatures", {"sapo_temperatures": [1, 2]}, []),
        ("sapo_temperatures", {"sapo_temperatures": [1, 2], "loss": "sapo"}, []),  # with one update per batch
        ("sampler_mask_range", {"sampler_mask_range": [0.5, 2]}, []),
        ("advantage", {"name": "routed", "mode": "opsd_only", "advantage": "rloo"}, []),
        ("mask", {"name": "routed", "mask": "with_context"}, []),
        ("clip_high", {"clip_high": 0.3}, []),
        ("clip_high", {"clip_high": 0.3, "loss": "sapo"}, ["train.passes=2"]),
        ("loss=dppo", {"loss": "dppo"}, []),
        ("sampler_correction", {"sampler_correction": 3, "sampler_mask": "token"}, []),
        ("kl_beta", {"name": "routed", "mode": "trimode", "kl_beta": 0.1}, []),
        ("top_k", {"name": "routed", "top_k": 5}, []),
    ],
)
def test_a_key_without_effect_gets_a_warning(prepared, key, objective, overrides):
    assert prepared(objective, *overrides)[1][-1].startswith(f"warning: objective.{key} ")


@pytest.mark.parametrize(
    ("name", "method", "key", "value"),
    [
        (f"{OWN}:Reinforce", "token_losses", "sampler_mask", "token"),
        (f"{OWN}:Reinforce", "token_losses", "entropy_bonus", 0.1),
        (f"{OWN}:Reinforce", "token_losses", "kl_beta", 0.1),
        (f"{OWN}:Reinforce", "token_losses", "loss", "cispo"),
        (f"{OWN}:Reinforce", "token_losses", "clip_high", 0.4),  # Its own code may read that, so there is no warning.
        (f"{OWN}:OwnAdvantages", "advantages", "advantage", "rloo"),
    ],
)
def test_a_key_of_an_overridden_method_gets_a_note(prepared, name, method, key, value):
    (note,) = prepared({"name": name, key: value})[1]
    assert note.startswith("note: ") and f"overrides `{method}`, whose built-in version reads objective.{key}." in note


@pytest.mark.parametrize(
    "objective",
    [
        {"loss": "dppo", "clip_high": 0.3, "kl_beta": 0.1, "kl_with_ratio": True, "advantage": "gdpo"},
        {"name": f"{OWN}:OwnAdvantages", "clip_high": 0.3, "entropy_bonus": 0.1},
        {"name": f"{OWN}:Reinforce", "loss": "dr_grpo", "mask_truncated": True},
        {"name": "routed", "mode": "rlsd", "per_completion_opsd": True, "top_k": 5, "kl_beta": 0.1},
        {"name": "self_distill", "sampler_mask": "sequence", "alpha": 1},
    ],
)
def test_keys_that_act_pass_in_silence_and_so_does_the_config_that_names_every_key(prepared, objective):
    spec, warnings = prepared(objective, "train.passes=2")
    every_key = yaml_text.parse(yaml_text.dump(spec.config.objective.model_dump(mode="json")), "")
    assert warnings == prepared(every_key, "train.passes=2")[1] == []


def test_a_teacher_of_another_tokenizer_has_no_logp_for_the_students_tokens(prepared, tiny):
    objective = {"name": f"{ROOT}/examples/distill_advantage.py:DistillAdvantage"}
    with pytest.raises(UserError, match=r"DistillAdvantage .* the student's tokenizer"):
        prepared(objective | {"teacher": {"path": str(ROOT / "configs/models/tiny.yaml")}})

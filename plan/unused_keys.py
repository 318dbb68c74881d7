"""Keys of the objective that are set and can have no effect. Each is named, with the reason, before weights load."""

import difflib
import inspect
from collections.abc import Iterable, Iterator

from pydantic import BaseModel

from oneloop.losses.grpo import Grpo, GrpoConfig
from oneloop.losses.objective import Objective
from oneloop.losses.options import ContextOptions, DistillOptions, PolicyOptions, SamplerOptions
from oneloop.losses.routed import Routed
from oneloop.runtime import ranks
from oneloop.runtime.errors import UserError
from oneloop.settings.own_code import is_built_in, is_own, names_in, reaches_built_in

# The others get a warning, since configs that set them in vain have run with a release.
REFUSED = (
    "advantage",
    "entropy_bonus",
    "kl_with_ratio",
    "sapo_temperatures",
    "sampler_mask",
    "sampler_mask_range",
    "mask",
)
OF_DIVERGENCE = ("alpha", "top_k", "add_tail", "sampled_token")
NO_RATIO = "the ratio is always 1 while train.minibatches and train.passes are"
WITHOUT_RATIO = {"gspo": "grpo", "sapo": "grpo", "cispo": "dapo", "dppo": "dapo"}


def check_keys(objective: Objective) -> None:
    config, said = objective.config, set(names_in(type(objective)))
    if "config.advantage" not in said:  # rows and tokens have one too
        said.discard("advantage")
    for keys, why in _idle(objective):
        for key in (key for key in keys if key not in said and _is_set(config, key)):
            if key in REFUSED:
                raise UserError(f"objective.{key}: it can have no effect, since {why}. Remove it.")
            ranks.print0_once(f"warning: objective.{key} has no effect, since {why}.")
            said.add(key)
    for warning in _doubts(objective):
        ranks.print0_once(f"warning: {warning}")


def _doubts(objective: Objective) -> Iterator[str]:
    cls, config, policy, run = type(objective), objective.config, objective.policy_options, objective.run
    name, said, base = cls.__name__, names_in(cls), next(filter(is_built_in, cls.__mro__))
    hooks = [hook for hook in ("rows", "advantages", "token_losses", "divergence", "metrics") if hasattr(base, hook)]
    for own in sorted({own for own, member in vars(cls).items() if callable(member)} - said - {*dir(base)}):
        for hook in difflib.get_close_matches(own, [h for h in hooks if not is_own(cls, h)], 1, cutoff=0.85):
            yield f"nothing calls {name}.{own}. Did you mean `{hook}`?"
    if twin := WITHOUT_RATIO.get(policy.loss):
        if not reaches_built_in(cls, "token_losses"):
            yield f"objective.loss={policy.loss} gives only the denominator of {twin}, since {name} has its own loss."
        elif run.train.minibatches * run.train.passes == 1:
            yield f"objective.loss={policy.loss} trains just as {twin} does, since {NO_RATIO}."
    if getattr(config, "advantage", None) == "maxrl" and run.rollout.overlong_buffer:
        yield "rollout.overlong_buffer subtracts from rewards, and `maxrl` stops the run at the first negative one."
    is_taught = "teacher_logp" in objective.requested_inputs or "distill" in said
    if (options := objective.distill_options) and is_taught and base in (Objective, Grpo):
        if not options.teacher.path and not said & {"Context", "context"}:
            yield (
                f"the teacher of {name} is the model itself, behind the same prompt, so it has nothing new to teach. "
                "Set objective.teacher.path, or give rows a `context`."
            )
    if not isinstance(config, PolicyOptions) and getattr(config, "kl_beta", None) and "kl_beta" not in said:
        yield (
            f"objective.kl_beta has no effect, since {name} declares it and never reads it. "
            "For the built-in KL term, let its Config subclass oneloop.Grpo.Config."
        )


def _idle(objective: Objective) -> Iterator[tuple[Iterable[str], str]]:
    """Keys that the built-in code will not read, and why."""
    cls, policy, train = type(objective), objective.policy_options, objective.run.train
    name, names, base = cls.__name__, names_in(cls), next(filter(is_built_in, cls.__mro__))
    of_policy, of_distill = (_keys(options, but=SamplerOptions) for options in (GrpoConfig, DistillOptions))
    if isinstance(objective, Routed):
        if "grpo" not in objective.routes:
            yield of_policy, f"the mode {objective.config.mode} sends no sample to GRPO"
        if "opsd" not in objective.routes:
            keys = [*of_distill, *_keys(ContextOptions), "mask"]
            yield [key for key in keys if key != "accuracy_reward"], f"the mode {objective.config.mode} never distils"
    if not reaches_built_in(cls, "token_losses"):
        keys = [*_keys(PolicyOptions), "importance_clip"]
        yield [key for key in keys if key != "loss"], f"{name}.token_losses takes the place of the built-in loss"
    if not (isinstance(objective, Grpo) and objective.compares_samples):
        yield ["advantage", "scale_rewards"], f"{name} makes its own advantages"
    if base is Objective:
        if "policy" not in names:
            yield of_policy, f"{name} gives no row a `policy` term"
        yield ["mask_truncated"], f"{name} makes its own rows"
    if base in (Objective, Grpo) and not names & {"distill", "divergence"}:
        yield [*OF_DIVERGENCE, "importance_clip", "aggregation"], f"{name} gives no row a `distill` term"
        if "teacher_logp" not in objective.requested_inputs and not is_own(cls, "probe"):
            yield ["teacher"], f"{name} gives no row a `distill` term, and does not read `tokens.teacher_logp`"
    if not reaches_built_in(cls, "divergence"):
        yield OF_DIVERGENCE, f"{name}.divergence takes the place of the built-in one"
    if "student" not in objective.authors:
        yield _keys(SamplerOptions), "the student writes no sample"

    if not policy.kl_beta:
        yield ["kl_with_ratio"], "objective.kl_beta is 0"
    if policy.loss == "sapo":
        yield ["clip_low", "clip_high"], "`sapo` has a gate in place of the clip"
    else:
        yield ["sapo_temperatures"], "objective.loss is not `sapo`"
    if getattr(objective.config, "sampler_mask", None):
        yield ["sampler_correction"], "objective.sampler_mask takes its place"
    else:
        yield ["sampler_mask_range"], "objective.sampler_mask is not set"
    if train.minibatches * train.passes == 1:
        yield ["clip_low", "clip_high", "sapo_temperatures", "importance_clip"], NO_RATIO


def _keys(options: type[BaseModel], but: type[BaseModel] | None = None) -> list[str]:
    return [key for key in options.model_fields if key != "name" and not (but and key in but.model_fields)]


def _is_set(config: BaseModel, key: str) -> bool:
    """To another value than its built-in default, as a run's config.yaml names every key.

    A key that the user's Config declares again, with another type, is theirs.
    """
    declared = [own[key] for base in type(config).__mro__ if key in (own := inspect.get_annotations(base))]
    if len(declared) > 1 and declared[0] != declared[-1] and not is_built_in(type(config)) and key in REFUSED:
        return False
    owners = (base for base in type(config).__mro__ if is_built_in(base) and key in getattr(base, "model_fields", ()))
    if not (owner := next(owners, None)):
        return False
    return getattr(config, key) != owner.model_fields[key].get_default(call_default_factory=True)  # type: ignore[attr-defined]

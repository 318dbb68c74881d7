"""Keys of the objective that are set and can have no effect. Each is named, with the reason, before weights load."""

from collections.abc import Iterable, Iterator

from pydantic import BaseModel

from oneloop.losses.grpo import Grpo, GrpoConfig
from oneloop.losses.objective import Objective
from oneloop.losses.options import ContextOptions, DistillOptions, PolicyOptions, SamplerOptions
from oneloop.losses.own_code import is_built_in, is_own, names_in, reaches_built_in
from oneloop.losses.routed import Routed
from oneloop.runtime import ranks
from oneloop.runtime.errors import UserError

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
WITHOUT_RATIO = {"gspo": "grpo", "sapo": "grpo", "cispo": "dapo", "dppo": "dapo"}


def check_keys(objective: Objective) -> None:
    config, name, said = objective.config, type(objective).__name__, set(names_in(type(objective)))
    if "config.advantage" not in said:  # rows and tokens have one too
        said.discard("advantage")
    for keys, why in _idle(objective):
        for key in (key for key in keys if key not in said and _is_set(config, key)):
            if key in REFUSED:
                raise UserError(f"objective.{key}: it can have no effect, since {why}. Remove it.")
            ranks.print0_once(f"warning: objective.{key} has no effect, since {why}.")
            said.add(key)
    if not isinstance(config, PolicyOptions) and getattr(config, "kl_beta", None) and "kl_beta" not in said:
        ranks.print0_once(
            f"warning: objective.kl_beta has no effect, since {name} declares it and never reads it. "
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
        why = "the ratio is always 1 while train.minibatches and train.passes are"
        yield ["clip_low", "clip_high", "sapo_temperatures", "importance_clip"], why
        if twin := WITHOUT_RATIO.get(policy.loss):
            ranks.print0_once(f"warning: objective.loss={policy.loss} trains just as {twin} does, since {why}.")


def _keys(options: type[BaseModel], but: type[BaseModel] | None = None) -> list[str]:
    return [key for key in options.model_fields if key != "name" and not (but and key in but.model_fields)]


def _is_set(config: BaseModel, key: str) -> bool:
    """To another value than its built-in default, as a run's config.yaml names every key."""
    owners = (base for base in type(config).__mro__ if is_built_in(base) and key in getattr(base, "model_fields", ()))
    if not (owner := next(owners, None)):
        return False
    return getattr(config, key) != owner.model_fields[key].get_default(call_default_factory=True)  # type: ignore[attr-defined]

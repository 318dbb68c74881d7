"""The trainer's sharded network, without a run around it. For use inside `in_group`."""

from oneloop.models.hf.model_spec import read_model_spec
from oneloop.models.loading import load_network
from oneloop.plan.memory.choosing import plan_memory
from oneloop.plan.prepare import prepare_phase
from oneloop.settings.load import load_run


def network_of(file, *overrides):
    (config,) = load_run(file, list(overrides)).phases
    spec = prepare_phase(config, read_model_spec(config.model))
    return load_network(spec.model, config, plan_memory(spec).choices)

"""The trainer's sharded network, without a run around it. For use inside `in_group`."""

from oneloop.models.loading import load_network
from oneloop.models.model_spec import read_model_spec
from oneloop.settings.load import load_run


def network_of(file, *overrides):
    (config,) = load_run(file, list(overrides)).phases
    return load_network(read_model_spec(config.model), config)

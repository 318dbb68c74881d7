"""The trainer's sharded network, without a run around it. For use inside `in_group`."""

from oneloop.models.loading import load_network
from oneloop.models.source import open_source
from oneloop.settings.load import load_run


def network_of(file, *overrides):
    (config,) = load_run(file, list(overrides)).phases
    return load_network(open_source(config.model), config)

"""The layers' trained weights as one flat tensor: the same steps and files as with one tensor for each."""

from collections import Counter
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from oneloop import Example, Sample, train
from oneloop.engines.vllm.staged_adapter import StagedAdapter
from oneloop.models.loading import load_network
from oneloop.plan.memory.choosing import plan_memory
from oneloop.plan.prepare import prepare_run
from oneloop.records import Row, Term
from oneloop.settings.load import load_run
from oneloop.update.learner import Learner
from tests.support import plain
from tests.support.models import write_model
from tests.support.networks import network_of
from tests.support.ranks import in_group

SFT = {"objective": {"name": "sft"}}


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.counts[str(operator)] += 1
        return operator(*args, **kwargs or {})


def operators_outside_the_graphs(file):
    """Of an update and of the adapter's sync, views included."""
    (spec,) = prepare_run(load_run(file, []))
    network = load_network(spec.model, spec.config, plan_memory(spec).choices)
    learner, staged = Learner(network, spec.config, 1.0, (), None), StagedAdapter(network)
    rows = [Row(Sample(Example(""), "", [1, 2, n], [3, 4], ""), cross_entropy=Term(1.0, count=2)) for n in range(4)]

    def load(factors):
        for pair in factors.values():
            for factor in pair:
                torch.empty(factor.shape).copy_(factor)

    def step():
        assert train.update(learner, spec.objective, rows, 1e-3)["perf/replayed_share"] == 1
        staged.sync(network, load)

    step()
    graphs = network.replay._graphs
    graphs.update({size: replace(pair, forward=lambda: None, backward=lambda: None) for size, pair in graphs.items()})
    with Operators() as operators:
        step()
    return operators.counts


def compare_operators(*files):
    shallow, deep = map(operators_outside_the_graphs, files)
    assert shallow == deep and any("adamw" in name for name in deep) and any("reduce_scatter" in name for name in deep)


def test_an_update_and_a_sync_take_the_same_operators_for_4_adapter_tensors_and_for_16(trial, tmp_path):
    settings = {"model": {"lora": {"rank": 4, "targets": ["q_proj", "v_proj"]}}, "train": {"cuda_graph": True}}
    models = [write_model(tmp_path / str(layers), "llama", num_hidden_layers=layers) for layers in (1, 4)]
    in_group(compare_operators, *(trial(SFT, settings, model=model).config for model in models), world=2)


def staged_syncs(file, adapter_folder):
    """The copies here take a slice of each matrix, as vLLM's do under tensor parallelism."""
    network, expected = network_of(file), plain.load(*adapter_folder)
    layer = next(iter(network.shapes.adapted))
    stock = expected.get_submodule(f"base_model.model.{layer}")
    for computes in (False, True):
        staged, held, loads = StagedAdapter(network), {}, []

        def load(factors, computes=computes, held=held, loads=loads):
            loads.append(1)
            a, b = factors[layer]
            held["a"] = torch.empty(a.shape).copy_(a)
            held["b"] = torch.empty(b[1:].shape).copy_(b[1:] + 0 if computes else b[1:])

        for factor in (1, -2, 3):
            before = network.snapshot()
            with network.swapped_weights({name: factor * weight for name, weight in before.items()}):
                staged.sync(network, load)
            torch.testing.assert_close(held["b"] @ held["a"], factor**2 * stock.get_delta_weight("default")[1:])
        assert len(loads) == (3 if computes else 1)


def test_a_staged_adapter_repeats_copies_and_loads_again_where_more_was_done(trial, tiny, adapter):
    output = in_group(staged_syncs, trial(model=adapter).config, (tiny(), adapter), world=2).output
    assert output.count("each sync takes vLLM's slower way") == 1


@pytest.mark.parametrize(
    ("lora", "flat", "world"),
    [
        ({"rank": 5}, "train.sharding=gathered", 3),
        ({"rank": 1}, "train.shard_group_size=2", 4),
        (None, "train.cuda_graph=true", 3),
    ],
    ids=["rows that the ranks do not divide", "empty shards and replicas", "full weights"],
)
@pytest.mark.processes
def test_a_run_may_change_between_flat_and_separate_weights_at_each_resume(trial, lora, flat, world):
    settings = {"model": {"lora": lora}, "train": {"steps": 3, "weight_decay": 0.1}, "checkpoint": {"every": 1}}
    separate = trial(SFT, settings).run("train.sharding=full", world=2)
    changing = trial(SFT, settings).run(flat, "train.steps=1", world=world)
    changing.run("train.sharding=full", "train.steps=2", world=2).run(flat, world=world)
    for prefix in ("weights/", "adam/exp_avg/", "adam/exp_avg_sq/", "adam/step/"):
        actual, expected = (run.checkpoint_weights(3, prefix) for run in (changing, separate))
        assert expected and actual.keys() == expected.keys() and plain.distance(actual, expected) < 1e-4
    assert changing.weights().keys() == separate.weights().keys()
    assert plain.distance(changing.weights(), separate.weights()) < 1e-4

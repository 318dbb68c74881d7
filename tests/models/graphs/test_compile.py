"""`train.compile`: the plain gradient, and no compiling once the first step is over."""

import functools
import random

import pytest
import torch

from oneloop.models.graphs.fixed_shapes import PackSize, pad
from oneloop.models.graphs.replay import fixed_pass
from oneloop.models.packed.packing import pack
from tests.support import flash_on_cpu, plain
from tests.support.models import write_model
from tests.support.networks import network_of
from tests.support.packs import flat, random_episodes
from tests.support.ranks import in_group
from tests.support.runs import NO_EXPORT, write_jsonl

pytestmark = pytest.mark.compile
ROWS = [{"prompt": "Go on. " * n + str(n), "completion": "x" * (1 + n % 7), "number": n} for n in range(40)]


def announce_graphs(backend):
    from torch._dynamo.utils import counters
    from torch.optim.optimizer import register_optimizer_step_post_hook

    torch.compile = functools.partial(torch.compile, backend=backend)
    register_optimizer_step_post_hook(lambda *_: print(f"<graphs {counters['stats']['unique_graphs']}>"))


def graphs_by_step(run, world, backend):
    write_jsonl(run.data, ROWS)
    run.run(
        "train={compile: true, steps: 20, prompts_per_step: 2, micro_batch_tokens: 200, logit_chunk_tokens: 28}",
        world=world,
        setup=[functools.partial(announce_graphs, backend)],
    )
    assert "| compiled" in run.output
    assert len({line["tokens/forwarded"] for line in run.metrics()}) > 10
    return [int(part.partition(">")[0]) for part in run.output.split("<graphs ")[1:]]


def test_inductor_gives_the_plain_gradient_and_compiles_once(trial, tmp_path):
    folder = write_model(tmp_path / "model", "qwen2", num_hidden_layers=12)
    run = trial(NO_EXPORT, {"rollout": {"temperature": 0.7}}, model=folder)
    graphs = graphs_by_step(run, 1, "inductor")
    assert graphs == [graphs[0]] * 20 and 0 < graphs[0] < 12  # the layers share their code
    model = plain.load(run.model)
    assert plain.distance(run.gradient(), plain.gradient(model, plain.grpo_loss(model, run.samples(), 0.7))) < 1e-4


def compile_the_fixed_pass(file, base, adapter):
    """Start-up has compiled the eager pass too, whose graphs end at the attention."""
    from torch._dynamo.backends.debugging import aot_eager

    def backend(graph, inputs):
        code = graph.print_readable(print_output=False)
        graphs.append(("_varlen_attn" in code, "silu" in code))
        return aot_eager(graph, inputs)

    graphs = []
    torch.compile = functools.partial(torch.compile, backend=backend)
    flash_on_cpu.install()
    network, model, rng = network_of(file), plain.load(base, adapter), random.Random(0)
    # Each has the attention and the MLP. The first layer's input needs no gradient, so it is compiled apart.
    assert [has_mlp for has_attention, has_mlp in graphs if has_attention] == [True, True]
    graphs.clear()
    for _ in range(3):
        episodes = random_episodes(rng)
        rows = pack(episodes, True, network.device)
        size = PackSize.of(rows).with_room(rng.uniform(1, 4))
        inputs = pad(rows, size, network.device)
        network.zero_grad()
        states = network(functools.partial(fixed_pass, network, inputs, size.longest))
        network.head(states[rows.picks_T]).logsumexp(-1).sum().backward()
        loss = sum(plain.logits(model, *pair).logsumexp(-1).sum() for pair in flat(episodes))
        assert plain.distance(network.gradients(), plain.gradient(model, loss)) < 1e-4
    assert not graphs, graphs


def test_in_the_pass_of_fixed_shapes_a_layer_is_one_graph_with_its_attention_for_all_sizes(trial, tmp_path):
    base = write_model(tmp_path / "model", "llama", num_hidden_layers=4)
    adapter = plain.write_adapter(tmp_path / "adapter", base)
    run = trial({"train": {"compile": True, "cuda_graph": True, "attention": "varlen"}}, model=adapter)
    in_group(compile_the_fixed_pass, run.config, base, adapter)


def test_a_teacher_an_adapter_and_recomputation_on_two_ranks(trial, tiny, adapter):
    """Traced in full, but with no code generated, which takes most of the time."""
    objective = {"name": "self_distill", "context": "reference", "teacher": "frozen_base", "top_k": 20}
    run = trial(NO_EXPORT, {"objective": objective, "train": {"activation_checkpointing": True}}, model=adapter)
    graphs = graphs_by_step(run, 2, "aot_eager")
    assert len(set(graphs)) == 1 and graphs[0] > 0
    model, teach = plain.load(tiny(), adapter), functools.partial(plain.teacher_logits, plain.load(tiny()))
    expected = plain.gradient(model, plain.distill_loss(model, teach, run.samples(), top_k=20))
    assert plain.distance(run.gradient(), expected) < 1e-4


@pytest.mark.parametrize("name", ["Qwen3.5-MoE", "Gemma-4"])
def test_recurrent_layers_experts_and_shared_keys_compile_once(trial, published, name):
    run = trial(NO_EXPORT, model=published(name))
    graphs = graphs_by_step(run, 1, "aot_eager")
    assert len(set(graphs)) == 1 and graphs[0] > 0
    model = plain.load(run.model)
    assert plain.distance(run.gradient(), plain.gradient(model, plain.grpo_loss(model, run.samples()))) < 1e-4

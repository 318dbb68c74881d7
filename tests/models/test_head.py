"""The head's summed gradient and oneDNN's matmul, against what torch does by itself."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from oneloop.models.head import BLOCK_LOGITS, ChosenLogprobs, Head
from oneloop.models.linear import HAS_MKL_AND_ONEDNN, fixed_weights, route_linears_to_onednn
from tests.support import plain
from tests.support.models import write_model


def calls(work):
    """The result of `work`, and the shapes that each operator was called with."""
    with torch.profiler.profile(record_shapes=True) as profiler:
        result = work()
    return result, [(event.name, event.input_shapes) for event in profiler.events()]


@pytest.mark.parametrize(("has_bias", "softcap"), [(False, None), (True, 3.0)])
def test_chunks_add_to_one_gradient(has_bias, softcap):
    """The weight is also the embedding, and has two rows of padding."""
    torch.manual_seed(0)
    weight, bias = torch.randn(12, 5, requires_grad=True), torch.randn(12, requires_grad=True)
    ids, leaves = torch.randint(10, (9,)), [weight, bias][: 1 + has_bias]
    logits = (weight[ids] @ weight.T + bias * has_bias)[:, :10]
    expected = torch.autograd.grad((3 * (logits / 3).tanh() if softcap else logits).square().sum(), leaves)

    head = Head(10, weight, bias if has_bias else None, softcap).with_summed_gradient()
    chunks = [checkpoint(head, states, use_reentrant=False) for states in weight[ids].split(3)]
    actual, seen = calls(lambda: torch.autograd.grad(torch.cat(chunks).square().sum(), leaves))
    torch.testing.assert_close(actual, expected)
    assert [shapes[0] for name, shapes in seen if name == "aten::addmm_"] == [[12, 5]] * 2
    assert not head.total


@pytest.mark.parametrize(("frozen", "chunk", "matmuls"), [(True, 4, 3 * 2), (False, 9, 3), (False, 4, 3 * 3 + 2)])
@pytest.mark.parametrize(("has_bias", "softcap", "temperature"), [(False, None, 1.0), (True, 3.0, 0.7)])
def test_logprobs_and_their_gradient_take_one_pass(monkeypatch, frozen, chunk, matmuls, has_bias, softcap, temperature):
    """Only a trained head of several chunks makes any logits twice."""
    monkeypatch.setitem(BLOCK_LOGITS, "cpu", 30)
    torch.manual_seed(0)
    weight, bias = (torch.randn(*shape, requires_grad=not frozen) for shape in ((12, 5), (12,)))
    states, ids, gradient = torch.randn(9, 5, requires_grad=True), torch.randint(10, (9,)), torch.randn(9)
    leaves = [states] if frozen else [states, weight, bias][: 2 + has_bias]
    logits = (states @ weight.T + bias * has_bias)[:, :10]
    expected = torch.distributions.Categorical(logits=(3 * (logits / 3).tanh() if softcap else logits) / temperature)

    def ours():
        head = Head(10, weight, bias if has_bias else None, softcap)
        logp, entropy = ChosenLogprobs(head, temperature, chunk)(states, ids)
        return logp, entropy, torch.autograd.grad(logp, leaves, gradient)

    actual, seen = calls(ours)
    logp = expected.log_prob(ids)
    torch.testing.assert_close(actual, (logp, expected.entropy(), torch.autograd.grad(logp, leaves, gradient)))
    with_weight = [name for name, shapes in seen if "mm" in name and any(5 in shape for shape in shapes)]
    assert len(with_weight) == matmuls


needs_onednn = pytest.mark.skipif(not HAS_MKL_AND_ONEDNN, reason="this torch lacks MKL or oneDNN")


@needs_onednn
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize(("rows", "outputs"), [((), 256), ((1,), 256), ((7, 1), 513), ((2, 90), 300), ((3,), 255)])
def test_large_layers_go_through_onednn(rows, outputs, frozen, monkeypatch):
    monkeypatch.setattr("oneloop.models.linear.IS_INTEL", False)
    torch.manual_seed(0)
    layer = torch.nn.Linear(256, outputs).requires_grad_(not frozen)
    inputs = torch.randn(*rows, 512, requires_grad=True)  # every other one is used, so they are not contiguous
    leaves = [inputs] if frozen else [inputs, layer.weight, layer.bias]
    expected = F.linear(inputs[..., ::2], layer.weight, layer.bias)
    route_linears_to_onednn(layer)
    actual, seen = calls(lambda: layer(inputs[..., ::2]))
    assert any(name.startswith("mkldnn::") for name, _ in seen) == (outputs >= 256)
    torch.testing.assert_close(actual, expected)
    for gradient in (torch.randn_like(actual), torch.ones(()).expand_as(actual)):
        ours, torchs = (torch.autograd.grad(out, leaves, gradient, retain_graph=True) for out in (actual, expected))
        torch.testing.assert_close(ours, torchs)


@needs_onednn
@torch.no_grad()
def test_fixed_weights_are_reordered_once_and_forgotten_afterwards():
    torch.manual_seed(0)
    layer, batches = torch.nn.Linear(256, 301), [torch.randn(rows, 1, 256) for rows in (1, 7, 16, 130)]
    route_linears_to_onednn(layer)
    for _ in range(2):
        expected = [F.linear(inputs, layer.weight, layer.bias) for inputs in batches]
        torch.testing.assert_close(layer(batches[0]), expected[0])
        with fixed_weights():
            actual, seen = calls(lambda: [layer(inputs) for inputs in batches])
        torch.testing.assert_close(actual, expected)
        assert [name for name, _ in seen].count("mkldnn::_reorder_linear_weight") == 1
        layer.weight.neg_()


@needs_onednn
@torch.no_grad()
def test_on_intel_only_the_few_rows_of_decoding_go_through_onednn(monkeypatch):
    monkeypatch.setattr("oneloop.models.linear.IS_INTEL", True)
    route_linears_to_onednn(layer := torch.nn.Linear(256, 256))

    def uses_onednn(rows):
        return any(name.startswith("mkldnn::") for name, _ in calls(lambda: layer(torch.ones(rows, 256)))[1])

    with fixed_weights():
        assert (uses_onednn(32), uses_onednn(700)) == (True, False)
    assert not uses_onednn(32)


def announce_matmuls():
    from oneloop.models import linear

    matmul, linear.IS_INTEL = linear._matmul, False
    linear._matmul = lambda x, weight: print("<onednn>" + "<reordered>" * weight.is_mkldnn) or matmul(x, weight)


@needs_onednn
@pytest.mark.parametrize(("recomputed", "world"), [(False, 2), (True, 1), ("selective", 1)])
def test_a_wide_model_samples_and_learns_through_onednn(trial, tmp_path, recomputed, world):
    folder = write_model(tmp_path / "model", "llama", hidden_size=256, intermediate_size=256, initializer_range=0.05)
    train = {"activation_checkpointing": recomputed, "logit_chunk_tokens": 8, "steps": 2}
    run = trial({"train": train}, model=folder).run(world=world, setup=[announce_matmuls])
    assert run.output.count("<onednn>") > run.output.count("<reordered>") > 0
    assert run.metrics()[1]["rollout/logprob_gap"] < 1e-4  # the second step samples from the new weights
    model = plain.load(folder)
    for sample in run.samples():
        assert plain.logprobs(model, sample).tolist() == pytest.approx(sample["logprobs"], abs=1e-4)
    assert plain.distance(run.gradient(), plain.gradient(model, plain.grpo_loss(model, run.samples()))) < 1e-4


def take_onednn_away():
    from oneloop.models import linear

    linear.HAS_MKL_AND_ONEDNN = False


@needs_onednn
def test_a_run_says_when_it_cannot_use_onednn(trial):
    assert "oneDNN" not in trial().run().output
    assert "on cpu (no oneDNN matmuls" in trial().run(setup=[take_onednn_away]).output

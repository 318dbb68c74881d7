"""Decides up to which size a phase replays its micro-batches as CUDA graphs, and counts the graphs' memory.

This choice is made last, so `train.cuda_graph: auto` takes only memory that all other choices have left over.
"""

from dataclasses import replace

from oneloop.models.graphs.replay import ON_PADDED_ROWS, WITHOUT_FLASH
from oneloop.plan.memory.estimate import Estimator
from oneloop.plan.memory.memory_plan import MemoryPlan

# Python takes some 5 ms to launch a layer's two passes. A GPU like the H100 does this much arithmetic meanwhile.
FLOPS_WHILE_LAUNCHING_A_LAYER = 2e12
# The graphs keep unsharded copies of the trained weights: one as their input, one as their output, and three while
# they cut and join the flat tensor.
COPIES_OF_THE_WEIGHTS = 5
FEWEST_TOKENS = 512  # Hardly any micro-batch is smaller.


def with_graphs(estimator: Estimator, plan: MemoryPlan, usable_memory: float) -> MemoryPlan:
    """Return the memory plan with CUDA graphs turned on for training micro-batches, or with the reason why not.

    With `train.cuda_graph: auto`, graphs cover only micro-batches so small that kernel launches dominate, and must keep
    the peak within `usable_memory` bytes. With `true`, they cover every size, whether or not they fit. The plan is
    returned as it is if the phase does not train, or is on a CPU with `auto`.
    """
    setting = estimator.spec.config.train.cuda_graph
    if not estimator.spec.train_examples or (setting == "auto" and not estimator.hardware.is_cuda):
        return plan
    obstacle = _obstacle(estimator, plan)
    if obstacle:
        return _without_graphs(plan, obstacle)
    largest_micro_batch = estimator.micro_batch_tokens(plan.choices)
    if setting is True:
        return _with_graphs_up_to(estimator, plan, largest_micro_batch)

    model = estimator.model
    flops_per_token_and_layer = (4 if model.adapted else 6) * model.active / model.layers
    tokens = min(largest_micro_batch, int(FLOPS_WHILE_LAUNCHING_A_LAYER / flops_per_token_and_layer))
    # Graphs need the trained weights in one flat tensor. An adapter is flat in any case. Flattening full weights would
    # slow down the micro-batches that are too large for a graph, so there the graphs must cover every size.
    fewest_tokens = min(largest_micro_batch, FEWEST_TOKENS) if plan.choices.flat else largest_micro_batch
    if tokens < fewest_tokens:
        return _without_graphs(plan, "the micro-batches are large enough to keep the GPU busy")
    while tokens >= fewest_tokens:
        candidate = _with_graphs_up_to(estimator, plan, tokens)
        if max(candidate.update_peak, candidate.sampling_peak) <= usable_memory:
            return candidate
        tokens //= 2
    return _without_graphs(plan, "they do not fit")


def _obstacle(estimator: Estimator, plan: MemoryPlan) -> str | None:
    """Return the first reason why this training phase cannot use CUDA graphs, or None if it can."""
    train = estimator.spec.config.train
    if train.cuda_graph is False:
        return "train.cuda_graph is false"
    if plan.choices.sharding == "full":
        return "the weights are fully sharded"
    if train.optimizer != "adamw":
        return "they need train.optimizer=adamw"
    if estimator.spec.images:
        return "a pass with images has no fixed shapes"
    if estimator.model.recurrent:
        return "recurrent layers have no pass of fixed shapes"
    if train.router_aux_loss_coef:
        return "a balancing loss needs the routers' logits"
    if train.attention == "padded":
        return ON_PADDED_ROWS
    lacks_flash_attention = estimator.itemsize == 4 or train.attention == "sdpa" or estimator.model.has_wide_heads
    if lacks_flash_attention and train.cuda_graph == "auto":
        return WITHOUT_FLASH
    return None


def _without_graphs(plan: MemoryPlan, reason: str) -> MemoryPlan:
    """Return a copy of the plan that records why it has no CUDA graphs."""
    return replace(plan, choices=replace(plan.choices, why_no_replay=reason))


def _with_graphs_up_to(estimator: Estimator, plan: MemoryPlan, tokens: int) -> MemoryPlan:
    """Return a copy of the memory plan with CUDA graphs for micro-batches of up to `tokens` tokens, and their cost.

    It also turns on flat weights (the layers' trained weights in one tensor), which graphs need, and estimates the
    all-gathered weights again for that. The graphs' cost is five copies of the trained weights, plus activations that
    are never freed. The plan keeps its own room for activations too, since eager passes run beside the graphs.
    """
    choices = replace(plan.choices, flat=True, replay_tokens=tokens)
    weight_copies = COPIES_OF_THE_WEIGHTS * estimator.itemsize * estimator.model.trained
    graphs = weight_copies + estimator.layer_activation_bytes(choices, tokens)
    return replace(plan, choices=choices, graphs=graphs, gathered=estimator.gathered_bytes(choices))

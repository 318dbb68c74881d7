"""Which micro-batches a phase replays as CUDA graphs, and the memory that the graphs keep.

This choice comes last, and `auto` takes only memory that all other choices have left over.
"""

from dataclasses import replace

from oneloop.models.graphs.replay import ON_PADDED_ROWS, WITHOUT_FLASH
from oneloop.plan.memory.estimate import Estimator, MemoryPlan

# Python takes some 5 ms to launch a layer's two passes. A GPU like the H100 does this much arithmetic meanwhile.
FLOPS_WHILE_LAUNCHING_A_LAYER = 2e12
# Whole copies of the trained weights: the graphs' input and output, and three while they cut and join the flat tensor.
COPIES_OF_THE_WEIGHTS = 5
FEWEST_TOKENS = 512  # hardly a micro-batch is smaller


def with_graphs(estimator: Estimator, plan: MemoryPlan, usable_memory: float) -> MemoryPlan:
    """The plan with graphs, or with the reason why it has none."""
    setting = estimator.spec.config.train.cuda_graph
    if not estimator.spec.train_examples or (setting == "auto" and not estimator.hardware.is_cuda):
        return plan
    obstacle = _obstacle(estimator, plan)
    if obstacle:
        return _without_graphs(plan, obstacle)
    largest = estimator.micro_batch_tokens(plan.choices)
    if setting is True:
        return _replaying(estimator, plan, largest)

    model = estimator.model
    flops_per_token = (4 if model.adapted else 6) * model.active / model.layers
    tokens = min(largest, int(FLOPS_WHILE_LAUNCHING_A_LAYER / flops_per_token))
    # Graphs need flat weights. An adapter is flat in any case, but full weights would slow the larger micro-batches.
    fewest = min(largest, FEWEST_TOKENS) if plan.choices.flat else largest
    if tokens < fewest:
        return _without_graphs(plan, "the micro-batches are large enough to keep the GPU busy")
    while tokens >= fewest:
        candidate = _replaying(estimator, plan, tokens)
        if max(candidate.updating, candidate.sampling) <= usable_memory:
            return candidate
        tokens //= 2
    return _without_graphs(plan, "they do not fit")


def _obstacle(estimator: Estimator, plan: MemoryPlan) -> str | None:
    train = estimator.spec.config.train
    lacks_flash = estimator.size == 4 or train.attention == "sdpa" or estimator.model.has_wide_heads
    obstacles = {
        "train.cuda_graph is false": train.cuda_graph is False,
        "the weights are fully sharded": plan.choices.sharding == "full",
        "they need train.optimizer=adamw": train.optimizer != "adamw",
        "a pass with images has no fixed shapes": estimator.spec.images,
        "recurrent layers have no pass of fixed shapes": estimator.model.recurrent,
        "a balancing loss needs the routers' logits": train.router_aux_loss_coef,
        ON_PADDED_ROWS: train.attention == "padded",
        WITHOUT_FLASH: lacks_flash and train.cuda_graph == "auto",
    }
    return next((reason for reason, applies in obstacles.items() if applies), None)


def _without_graphs(plan: MemoryPlan, reason: str) -> MemoryPlan:
    return replace(plan, choices=replace(plan.choices, why_no_replay=reason))


def _replaying(estimator: Estimator, plan: MemoryPlan, tokens: int) -> MemoryPlan:
    """The graphs keep their activations for good. An eager pass, as in a new graph's check, needs room beside them."""
    choices = replace(plan.choices, flat=True, replay_tokens=tokens)
    weights = COPIES_OF_THE_WEIGHTS * estimator.size * estimator.model.trained
    graphs = weights + estimator.kept_by_layers(choices, tokens)
    return replace(plan, choices=choices, graphs=graphs, gathered=estimator.gathered(choices))

"""How much the fixed shapes of CUDA graphs pad the packs of configs/run.yaml, over 200 steps of each phase on 8 GPUs.

Prompts and references are the recipe's, in SmolLM2's tokens, and the real schedule deals them out. No model samples.
GRPO's completions are drawn in three ways:

- "at the limit": all differ and have 24 tokens, as those of an untrained model do.
- "learning": each is the reference or has a digit wrong. The chance of a wrong one falls from 50% to 5%, so ever more
  groups have equal rewards and are not trained on, and the packs shrink to a third.
- "unlearning": that chance rises from 2% to 20%. The first packs are tiny, and later ones outgrow their sizes.
"""

import random
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from oneloop.models.graphs.fixed_shapes import GraphSizes, PackSize
from oneloop.models.packed.packing import pack
from oneloop.models.packed.schedule import schedule
from oneloop.plan.memory.choosing import MICRO_BATCHES
from oneloop.plan.phase_spec import PhaseSpec
from oneloop.plan.prepare import prepare_run
from oneloop.records import Pair
from oneloop.settings.load import load_run

from .runs import ROOT
from .workloads import MODEL

STEPS, RANKS, BUDGET = 200, 8, MICRO_BATCHES[0]
Draw = Callable[[Pair, float, random.Random], list[Pair]]  # an example's rows, when this share of the phase is over


class Padding(NamedTuple):
    mean_tokens: float  # of a pack
    share: float  # padding over real tokens
    most_sizes: int  # that any rank has had in all
    eager_share: float  # of the packs, which no size held


def reference(example: Pair, progress: float, generator: random.Random) -> list[Pair]:
    return [example]


def at_the_limit(example: Pair, progress: float, generator: random.Random) -> list[Pair]:
    return [(example[0], generator.choices(range(1000), k=24)) for _ in range(8)]


def learning(example: Pair, progress: float, generator: random.Random) -> list[Pair]:
    return right_or_wrong(example, 0.5 - 0.45 * progress, generator)


def unlearning(example: Pair, progress: float, generator: random.Random) -> list[Pair]:
    return right_or_wrong(example, 0.02 + 0.18 * progress, generator)


def right_or_wrong(example: Pair, chance: float, generator: random.Random) -> list[Pair]:
    prompt, right = example
    completions = [list(right) for _ in range(8)]
    for completion in completions:
        if generator.random() < chance:
            completion[len(right) // 2] = generator.randrange(9)
    is_equal = all(completion == right for completion in completions)
    return [] if is_equal else [(prompt, completion) for completion in completions]


def measure(examples: Sequence[Pair], prompts_per_step: int, draw: Draw, steps: int = STEPS) -> Padding:
    generator, sizes_by_rank = random.Random(0), [GraphSizes(BUDGET) for _ in range(RANKS)]
    tokens, padded, eager = list[int](), 0, 0
    used_by_rank = [set[PackSize | None]() for _ in range(RANKS)]
    for step in range(steps):
        drawn = generator.sample(examples, prompts_per_step)
        rows = [row for example in drawn for row in draw(example, step / steps, generator)]
        for one_round in schedule(rows, RANKS, BUDGET, share_prefix=True, padded=False):
            for sizes, used, numbers in zip(sizes_by_rank, used_by_rank, one_round, strict=True):
                if numbers:
                    needed = PackSize.of(pack([rows[number] for number in numbers], True, torch.device("cpu")))
                    size = sizes.choose(needed)
                    used.add(size)
                    tokens.append(needed.tokens)
                    padded += (size or needed).tokens
                    eager += size is None
    most_sizes = max(len(used - {None}) for used in used_by_rank)
    return Padding(sum(tokens) / len(tokens), padded / sum(tokens) - 1, most_sizes, eager / len(tokens))


def tokenized(spec: PhaseSpec) -> Iterator[Pair]:
    for example in spec.train_examples:
        assert example.reference
        prompt_text, target = spec.chat.target(example.prompt, example, example.reference)
        yield spec.chat.control.encode(prompt_text), spec.chat.encode_target(prompt_text, target)


def main() -> None:
    overrides = [f"model.path={MODEL}", "task.train_puzzles=200", "task.eval_puzzles=2"]
    print("| Phase | Completions | Tokens in a pack | Padding | Sizes | Eager packs |\n|---|---|---|---|---|---|")
    for spec in prepare_run(load_run(ROOT / "configs/run.yaml", overrides)):
        examples = list(tokenized(spec))
        for draw in [reference] if spec.config.objective.name == "sft" else [at_the_limit, learning, unlearning]:
            result = measure(examples, spec.config.train.prompts_per_step, draw)
            figures = f"{result.mean_tokens:,.0f} | {result.share:.1%} | {result.most_sizes} | {result.eager_share:.1%}"
            print(f"| {spec.config.phase} | {draw.__name__.replace('_', ' ')} | {figures} |", flush=True)


if __name__ == "__main__":
    main()

"""What the host adds to a small update: its operators and its time, on a model too narrow to have any arithmetic.

The model has Qwen2.5-1.5B's 28 layers at a width of 32, in bf16 under FSDP2, on the varlen route with a stand-in for
the kernel. The batch is one GPU's share of a GRPO step of configs/run.yaml. Operators are those that reach a kernel,
so no views. What the CPU's stand-in for a CUDA graph replays is left out of all figures.

A processor without bf16 instructions is slow even at this width. So the update is also timed on rows that are a twelfth
as long, which take the same operators.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import time
from array import array
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from transformers import AutoModelForCausalLM, Qwen2Config

from oneloop import Example, Sample
from oneloop.models.hf.scratch import byte_tokenizer
from oneloop.models.loading import load_network
from oneloop.models.packed import attn_backend, varlen
from oneloop.plan.memory.choosing import plan_memory
from oneloop.plan.prepare import prepare_run
from oneloop.records import Row, Term
from oneloop.runtime.faults.failure import run_ranks
from oneloop.settings.load import load_run
from oneloop.train import update
from oneloop.update.learner import Learner

ROOT = Path(__file__).resolve().parents[1]
FOLDER = ROOT / "runs" / "benchmarks" / "update_overhead"
PROMPTS, GROUP, COMMON_START, PROMPT, COMPLETION = 4, 8, 76, 230, 24
WARM_UPDATES, TIMED_UPDATES = 2, 9
SHORTER = 12


class OperatorCount(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operator: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if not operator.is_view and operator is not torch.ops.aten._unsafe_view.default:
            self.count += 1
        return operator(*args, **kwargs or {})


def leave_out_replays() -> list[float]:
    """Hide each replay from the count of operators. The list gets the seconds of each."""
    from oneloop.models.graphs.recorded_graphs import RecordedGraphs

    seconds, capture = list[float](), RecordedGraphs.capture

    def capture_hidden(graphs: RecordedGraphs, work: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
        replay, result = capture(graphs, work)

        def hidden_replay() -> None:
            start = time.perf_counter()
            with _disable_current_modes():
                replay()
            seconds.append(time.perf_counter() - start)

        return hidden_replay, result

    RecordedGraphs.capture = capture_hidden  # type: ignore[method-assign,assignment]
    return seconds


def use_a_stand_in_kernel() -> None:
    """It costs almost nothing, and is no attention. So the start-up check of the logits must not see it."""

    def kernel(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Tensor:
        return query + key.mean(0)[:1] * 0 + value.mean(0)[:1] * 0

    varlen.KERNELS["varlen"] = kernel
    attn_backend._logits_problem = lambda network, expected: None


def batch(seed: int, shorter: int = 1) -> list[Row]:
    generator, length = random.Random(seed), COMPLETION // shorter
    start, rows = generator.choices(range(256), k=COMMON_START // shorter), []
    for number in range(PROMPTS):
        example, prompt = Example(""), start + generator.choices(range(256), k=PROMPT // shorter - len(start))
        for _ in range(GROUP):
            ids, logprobs = array("i", generator.choices(range(256), k=length)), array("f", [-5.5] * length)
            sample = Sample(example, "", prompt, ids, "", logprobs, example_id=number)
            rows.append(Row(sample, policy=Term(1.0, count=length), advantage=generator.gauss(0, 1)))
    return rows


def measure_here(overrides: list[str]) -> int:
    torch.set_num_threads(1)
    use_a_stand_in_kernel()
    replays = leave_out_replays() if "train.cuda_graph=true" in overrides else []
    (spec,) = prepare_run(load_run(FOLDER / "config.yaml", overrides))
    network = load_network(spec.model, spec.config, plan_memory(spec).choices)
    learner = Learner(network, spec.config, 1.0, (), None)

    def milliseconds(shorter: int) -> float:
        seconds = []
        for seed in range(WARM_UPDATES + TIMED_UPDATES):
            rows = batch(seed, shorter)
            replays.clear()
            start = time.perf_counter()
            update(learner, spec.objective, rows, 1e-6)
            seconds.append(time.perf_counter() - start - sum(replays))
        return 1000 * median(seconds[WARM_UPDATES:])

    times = f"{milliseconds(1):.1f} | {milliseconds(SHORTER):.1f}"
    with OperatorCount() as operators:
        metrics = update(learner, spec.objective, batch(0), 1e-6)
    assert metrics.get("perf/replayed_share", 0) == ("train.cuda_graph=true" in overrides), network.choices
    print(f"{metrics['tokens/forwarded']:,} | {operators.count:,} | {times}")
    return 0


def write_model_and_config() -> None:
    tokenizer = byte_tokenizer([])
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = Qwen2Config(vocab_size=len(tokenizer), num_hidden_layers=28, tie_word_embeddings=True, **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(FOLDER / "model")
    tokenizer.save_pretrained(FOLDER / "model")
    (FOLDER / "train.jsonl").write_text(json.dumps({"prompt": "Unused.", "completion": "1"}) + "\n")
    settings = {
        "model": {"path": str(FOLDER / "model")},
        "task": {"name": "prompts", "train_file": str(FOLDER / "train.jsonl"), "rewards": {"a": "exact_match"}},
        "rollout": {"group_size": GROUP, "max_new_tokens": COMPLETION, "max_logprob_gap": 10},
        "train": {"precision": "bf16", "attention": "varlen", "prompts_per_step": PROMPTS, "micro_batch_tokens": 8192},
    }
    (FOLDER / "config.yaml").write_text(json.dumps(settings))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--beside", metavar="COMMIT", help="also measure this commit's update")
    parser.add_argument("--here", nargs="*", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.here is not None:
        run_ranks(lambda: measure_here(args.here))
    from benchmarks.runs import KEEP_MEMORY, export_commit

    write_model_and_config()
    ways = {"eager": (ROOT, []), "replayed": (ROOT, ["train.cuda_graph=true"])}
    if args.beside:
        ways = {args.beside: (export_commit(args.beside, FOLDER / "beside"), [])} | ways
    print("| Weights | Update | Tokens | Operators | Host time, ms | On short rows, ms |\n|---|---|---|---|---|---|")
    for weights, lora in (("LoRA", ["model.lora={rank: 4}"]), ("Full", [])):
        for way, (tree, overrides) in ways.items():
            # Run as a file, so that it imports the oneloop of that tree.
            command = [sys.executable, "-P", __file__, "--here", *lora, *overrides]
            environment = os.environ | KEEP_MEMORY | {"PYTHONPATH": str(tree), "CUDA_VISIBLE_DEVICES": ""}
            result = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True)
            print(f"| {weights} | {way} | {result.stdout.splitlines()[-1]} |", flush=True)


if __name__ == "__main__":
    main()

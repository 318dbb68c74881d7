"""What a large batch costs the host: memory per sampled token, and the time and evenness of dividing its rows.

The real loop takes a batch from the engine to its micro-batches and its file of samples, on two ranks. Only the
engine is a stand-in: it quotes this manual, in SmolLM2's tokens. Memory is the growth of the peak from one size to
the next.
"""

import json
import random
import sys
import time
from array import array
from collections.abc import Sequence
from pathlib import Path

from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from oneloop.engines.engine import Completion, Engine, Request, Sampling
from oneloop.models.network import Network
from oneloop.models.packed.schedule import schedule
from oneloop.phase import Phase
from oneloop.plan.memory.choosing import plan_memory
from oneloop.plan.prepare import prepare_run
from oneloop.plan.resume.phases_left import prepare_start
from oneloop.records import Pair
from oneloop.runtime.faults.failure import run_ranks
from oneloop.settings.load import load_run
from oneloop.train import collect_batch
from oneloop.update.forward_backward import split_into_minibatches

from . import workloads
from .runs import ROOT, RUNS, launcher, measure, write_rows

FOLDER = RUNS / "host"
GROUP, LENGTH, SIZES = 16, 8192, (32, 96)
OBJECTIVES = {
    "GRPO": "{name: grpo}",
    "Self-distillation": "{name: self_distill, context: reference}",
    "Across tokenizers": f"{{name: distill, on_policy_fraction: 1, teacher: {{path: {FOLDER / 'teacher'}}}}}",
}


class Quoting(Engine):
    name = "quoting"

    def generate(self, network: Network, requests: Sequence[Request], sampling: Sampling) -> list[Completion]:
        text = "".join(page.read_text() for page in sorted(ROOT.glob("docs/*.md")))
        ids = array("i", network.spec.tokenizer.encode(text, split_special_tokens=True))
        starts = (request.seed % (len(ids) - LENGTH) for request in requests)
        return [Completion(ids[start : start + LENGTH], array("f", [-1.0]) * LENGTH, True) for start in starts]


def one_batch(overrides: list[str]) -> int:
    (spec,) = prepare_run(load_run(FOLDER / "config.yaml", overrides))
    phase = Phase(spec, prepare_start(spec, [spec], False), Quoting(), plan_memory(spec).choices)
    groups, rows, metrics = collect_batch(phase)
    assert split_into_minibatches(phase.learners[0], rows)[0].micro_batches
    phase.record_update(groups, rows, metrics | {"tokens/forwarded": 0, "time/update": 1, "time/step": 1})
    phase.evaluate_and_log(groups, rows)
    return 0


def write_model(folder: Path, tokenizer_of: str) -> None:
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_of)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = AutoConfig.for_model("llama", vocab_size=len(tokenizer), max_position_embeddings=4 * LENGTH, **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def memory() -> None:
    write_model(FOLDER / "student", workloads.MODEL)
    write_model(FOLDER / "teacher", "openai-community/gpt2")
    data = write_rows("host/rows.jsonl", ({"prompt": f"Problem {n}.", "completion": "42"} for n in range(max(SIZES))))
    settings = {
        "model": {"path": str(FOLDER / "student")},
        "task": {"name": "prompts", "train_file": str(data), "rewards": {"varied": workloads.REWARD}},
        "rollout": {"group_size": GROUP, "max_new_tokens": LENGTH},
        "output_dir": str(FOLDER / "run"),
        "log": {"rollouts_every": 1},
    }
    (FOLDER / "config.yaml").write_text(json.dumps(settings))
    print("| Objective | Bytes per sampled token and rank |\n|---|---|")
    for label, objective in OBJECTIVES.items():
        command = [*launcher(2), "-m", "benchmarks.host", f"objective={objective}"]
        small, large = (measure([*command, f"train.prompts_per_step={n}"], "host/run").peak_mb for n in SIZES)
        print(f"| {label} | {(large - small) * 2**20 / ((SIZES[1] - SIZES[0]) * GROUP * LENGTH):.1f} |", flush=True)


def batch_of(prompts: int, samples: int, longest: int) -> list[Pair]:
    rng, start, pairs = random.Random(0), list(range(100)), list[Pair]()
    for _ in range(prompts):
        prompt = start + rng.choices(range(50000), k=rng.randint(100, 900))
        pairs += [(prompt, range(rng.randint(longest // 8, longest))) for _ in range(samples)]
    return pairs


def division() -> None:
    print("\n| Prompts × samples | Longest | Seconds | Idle ranks of 8 | Busiest over mean |\n|---|---|---|---|---|")
    for prompts, samples, longest in ((4, 8, 24), (2048, 16, 256), (2048, 16, 16384), (32768, 1, 256)):
        pairs = batch_of(prompts, samples, longest)
        start, rounds = time.perf_counter(), schedule(pairs, 8, 8192, True, False)
        seconds, loads = time.perf_counter() - start, [0] * 8
        for rank, batch in (entry for one_round in rounds for entry in enumerate(one_round) if entry[1]):
            own = {id(pairs[row][0]): len(pairs[row][0]) - 100 for row in batch}
            loads[rank] += 100 + sum(own.values()) + sum(len(pairs[row][1]) - 1 for row in batch)
        busiest = 8 * max(loads) / sum(loads)
        print(f"| {prompts} × {samples} | {longest} | {seconds:.2f} | {loads.count(0)} | {busiest:.2f} |")


if __name__ == "__main__":
    if sys.argv[1:]:
        run_ranks(lambda: one_batch(sys.argv[1:]))
    memory()
    division()

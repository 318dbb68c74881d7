"""What do partial rollouts save, and how do they learn? `python -m benchmarks.in_flight lengths` or `learning`.

`lengths` needs vLLM. It trains a tiny random model whose replies are cut to log-normal lengths.
`learning` trains SmolLM2-135M-Instruct to repeat a list of words, on the built-in engine. It resumes if stopped.
"""

import argparse
import difflib
import itertools
import json
import math
import os
import random
import re
import shutil
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from statistics import fmean, quantiles
from typing import Any

from .learning import print_table
from .runs import RUNS, Panel, measure, metrics, plot_seeds, resume, write_rows

MEDIAN_LENGTH, SIGMA, LONGEST = 200, 1.0, 4096
LENGTHS_STEPS, PROMPTS_PER_STEP, GROUP_SIZE = 40, 4, 8
SEEDS = (1, 2, 3)
WORDS = {
    "train": "apple river stone cloud horse table green window paper music garden winter bread chair ocean light "
    "forest train glass tiger bridge candle sugar island market pencil silver storm village wheel yellow cotton "
    "doctor engine flower hammer jacket kitchen lemon mirror needle orange pocket rabbit salt tower uncle valley",
    "eval": "basket castle desert eagle feather guitar honey iron jungle ladder meadow night olive pepper queen rocket "
    "shadow thunder violin water anchor butter carpet dragon elbow finger grape harbor insect kettle",
}
METHODS = {"Synchronous": 1, "in_flight: 2": 2}
# Each has a name for its folders, and its settings. A synchronous run has a ratio of 1, at which CISPO trains as DAPO.
LEARNERS = {
    "Synchronous": ("1", []),
    "in_flight: 2": ("2", ["rollout.in_flight=2"]),
    "in_flight: 2, loss: cispo": ("cispo", ["rollout.in_flight=2", "objective.loss=cispo"]),
}


def length_of(seed: int) -> int:
    """The length of the sample with this seed. A sample has the same seed with and without partial rollouts."""
    return min(LONGEST, math.ceil(random.Random(seed).lognormvariate(math.log(MEDIAN_LENGTH), SIGMA)))


def train_with_lognormal_lengths() -> None:
    """Run train.py on the rest of the command line. vLLM gets no stop tokens, and each sample's length as its limit."""
    from oneloop import train
    from oneloop.engines.vllm.vllm_stream import VllmStream

    step = VllmStream.step

    def step_with_lengths(stream: VllmStream, requests: Any) -> Any:
        never_stops = replace(stream.sampling, stop_ids=frozenset())
        limited = {
            key: request._replace(max_new_tokens=length_of(request.seed) - request.resumes_at, sampling=never_stops)
            for key, request in requests.items()
        }
        return step(stream, limited)

    VllmStream.step = step_with_lengths  # type: ignore[method-assign, assignment]
    train.main(sys.argv[1:])


def trained_samples(name: str) -> list[dict[str, Any]]:
    """Every sample of the run, with the step that trained on it."""
    files = {step: RUNS / name / f"rollouts/step-{step}.jsonl" for step in range(1, LENGTHS_STEPS + 1)}
    return [json.loads(line) | {"step": step} for step, file in files.items() for line in file.read_text().splitlines()]


def lengths() -> None:
    from tests.support.models import write_model
    from tests.support.runs import REWARDS

    model = write_model(RUNS / "in_flight/model", "wide", max_position_embeddings=2 * LONGEST)
    prompts = [{"prompt": f"Problem number {number}."} for number in range(LENGTHS_STEPS * PROMPTS_PER_STEP)]
    task = {"name": "prompts", "train_file": str(write_rows("in_flight/prompts.jsonl", prompts))}
    settings = {
        "model": {"path": str(model)},
        "task": task | {"rewards": {"accuracy": f"{REWARDS}:noise"}},
        "rollout": {"engine": "vllm", "vllm": {"args": {"enforce_eager": True}}, "max_new_tokens": LONGEST},
        "train": {"steps": LENGTHS_STEPS, "prompts_per_step": PROMPTS_PER_STEP, "lr": 1e-4},
        "log": {"rollouts_every": 1},
    }
    config = write_rows("in_flight/lengths.yaml", [settings])
    program = "from benchmarks.in_flight import train_with_lognormal_lengths as main; main()"
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    columns = {}
    for method, in_flight in METHODS.items():
        name = f"in_flight/lengths-{in_flight}"
        shutil.rmtree(RUNS / name, ignore_errors=True)
        overrides = [f"output_dir={RUNS / name}", f"rollout.in_flight={in_flight}"]
        measure([sys.executable, "-c", program, str(config), *overrides], name)
        columns[method] = describe_lengths_run(name)
    rows = next(iter(columns.values()))
    print_table(("", *columns), [(row, *(column[row] for column in columns.values())) for row in rows])


def describe_lengths_run(name: str) -> dict[str, str]:
    lines, samples = metrics(name), trained_samples(name)

    def total(metric: str) -> float:
        return sum(line.get(metric, 0) for line in lines)

    sizes = [len(sample["completion_ids"]) for sample in samples]
    groups = [(sample["step"], sample["example_id"]) for sample in samples[::GROUP_SIZE]]
    percentiles = quantiles(sizes, n=100, method="inclusive")
    lags = [sample["step"] - 1 - version for sample in samples for version in sample.get("versions", ())] or [0]
    prompt_tokens = sum(len(sample["prompt_ids"]) for sample in samples)
    return {
        "Trained tokens": f"{sum(sizes):,}",
        "Decoding iterations": f"{total('rollout/decode_steps'):,}",
        "Iterations for each trained token": f"{total('rollout/decode_steps') / sum(sizes):.4f}",
        "Tokens prefilled": f"{total('tokens/prefilled'):,}" if total("tokens/prefilled") else f"≤ {prompt_tokens:,}",
        "Seconds of sampling": f"{total('time/sample'):.0f}",
        "Seconds of whole steps": f"{total('time/step'):.0f}",
        "Groups trained on, and distinct draws": f"{len(groups)}, {len({example for _, example in groups})}",
        "Length at 10%, 50%, 90% and 99%": ", ".join(f"{percentiles[at - 1]:.0f}" for at in (10, 50, 90, 99)),
        "A token's lag, mean and most": f"{fmean(lags):.2f}, {max(lags)}",
    }


def similarity(completions: Sequence[Any], words: Sequence[str], **_: Any) -> list[float]:
    """The reward: how like the wanted list the reply's words are, from 0 to 1."""
    texts = [completion if isinstance(completion, str) else completion[-1]["content"] for completion in completions]
    pairs = zip(texts, words, strict=True)
    return [difflib.SequenceMatcher(None, re.findall(r"\w+", text), wanted.split()).ratio() for text, wanted in pairs]


def word_lists(split: str, count: int) -> str:
    """Write a file of lists of 2 to 60 words, with a median of 10. Held-out lists have words of their own."""
    rng = random.Random(split)
    vocabulary = WORDS[split].split()
    rows = []
    for _ in range(count):
        size = min(60, max(2, round(rng.lognormvariate(math.log(10), 0.8))))
        words = " ".join(rng.choices(vocabulary, k=size))
        rows.append({"prompt": f"Here are some words: {words}\nWhich words were they?", "words": words})
    return str(write_rows(f"in_flight/{split}.jsonl", rows))


def learning_config() -> str:
    files = {"train_file": word_lists("train", 1000), "eval_file": word_lists("eval", 48)}
    settings = {
        "model": {"path": "HuggingFaceTB/SmolLM2-135M-Instruct"},
        "task": {"name": "prompts", "rewards": {"similarity": "benchmarks.in_flight:similarity"}} | files,
        "rollout": {"group_size": GROUP_SIZE, "max_new_tokens": 80},
        "train": {"steps": 20, "prompts_per_step": PROMPTS_PER_STEP, "lr": 2e-5},
        "eval": {"every": 4},
        "checkpoint": {"every": 10, "keep": 1, "save_final": False},
    }
    return str(write_rows("in_flight/learning.yaml", [settings]))


def learning() -> None:
    config = learning_config()
    names = {
        (method, seed): f"in_flight/learning-{LEARNERS[method][0]}-{seed}" for method in LEARNERS for seed in SEEDS
    }
    os.environ["OMP_NUM_THREADS"] = "1"  # All seeds run at once.
    with ThreadPoolExecutor(len(SEEDS)) as pool:
        runs = [
            pool.submit(resume, config, name, f"seed={seed}", *LEARNERS[method][1])
            for (method, seed), name in names.items()
        ]
    for run in runs:
        run.result()

    by_step: dict[str, list] = {method: [] for method in LEARNERS}
    by_iterations: dict[str, list] = {method: [] for method in LEARNERS}
    table = []
    for (method, seed), name in names.items():
        lines = metrics(name)
        iterations = list(itertools.accumulate(line.get("rollout/decode_steps", 0) for line in lines))
        scores = [(line["step"], line["eval/reward"]) for line in lines if "eval/reward" in line]
        by_step[method].append(scores)
        by_iterations[method].append([(iterations[step], score) for step, score in scores])
        table.append((method, str(seed), *(f"{score:.2f}" for _, score in scores), f"{iterations[-1]:,}"))
    print_table(("", "Seed", *(f"Step {step}" for step, _ in scores), "Decoding iterations"), table)
    panels = [Panel("Held-out reward", by_step), Panel("Held-out reward", by_iterations, x="decoding iterations")]
    plot_seeds("in_flight.png", panels)


if __name__ == "__main__":
    experiments = {function.__name__: function for function in (lengths, learning)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("name", choices=experiments)
    experiments[parser.parse_args().name]()

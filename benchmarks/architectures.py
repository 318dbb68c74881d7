"""Every causal language model that transformers has built in, at a tiny size, through one step of the real trainer.

Each either shares prompts, runs padded, or is refused with a reason. One that trains is held to the stock model:
its gradient, the sampler's log-probabilities and its export. Rows are longer than any window or chunk, which in turn
are longer than the rows of the start-up check, so a rule that the check cannot see shows here.
"""

import argparse
import json
import os
import re
import shutil
import sys
from collections import Counter
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from oneloop.models.hf.scratch import byte_tokenizer
from tests.support import plain
from tests.support.families import unsettle
from tests.support.runs import ROWS, Trial, write_jsonl

from . import tiny_configs
from .runs import RUNS

FOLDER = RUNS / f"architectures-{transformers.__version__}"
LIMIT = 1e-3  # random weights leave some models' own fp32 gradient 3e-4 from their fp64 one
MOST_WEIGHTS = 50_000_000
OUTCOMES = ("shares", "padded", "only SFT", "refused", "not built", "crashed", "WRONG")


def write_model(kind: str, folder: Path) -> None:
    tokenizer = byte_tokenizer([])
    config = tiny_configs.tiny(kind, tokenizer.eos_token_id)
    auto = transformers.AutoModelForCausalLM
    if config.get_text_config() is not config and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        auto = transformers.AutoModelForImageTextToText
    with torch.device("meta"):
        if (size := auto.from_config(config).num_parameters()) > MOST_WEIGHTS:
            raise ValueError(f"it still has {size:,} weights")
    torch.manual_seed(0)
    model = auto.from_config(config, dtype=torch.float32).eval()
    unsettle(model)
    model.generation_config = transformers.GenerationConfig(eos_token_id=[tokenizer.eos_token_id, *range(200, 220)])
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def judge(kind: str, folder: Path, overrides: list[str]) -> tuple[str, str]:
    try:
        write_model(kind, folder / "model")
        model = plain.load(folder / "model")
    except Exception as error:
        return "not built", f"{type(error).__name__}: {error}"
    run = Trial(folder, folder / "model", {"checkpoint": {"every": 1}})
    write_jsonl(run.data, [row | {"prompt": f"Think it over, and be brief. {row['prompt'] * 2}"} for row in ROWS])
    outcome = run.attempt(*overrides)
    if cannot_sample := "rollout/logprob_gap is" in outcome.output:  # SFT has no sampler whose gap would stop it
        shutil.rmtree(run.out)
        outcome = run.attempt(*overrides, "objective.name=sft")
    if any(outcome.codes):
        if said := re.search(r"^error: (.*)", outcome.output, re.MULTILINE):
            return "refused", said[1].replace(str(run.model), kind)
        return "crashed", outcome.output.strip().splitlines()[-1]

    samples, loss = run.samples(), plain.sft_loss if cannot_sample else plain.grpo_loss
    expected, actual = plain.gradient(model, loss(model, samples)), run.gradient()
    actual = {name: gradient for name, gradient in actual.items() if gradient is not None}  # of weights without a use
    found = {"gradient": plain.distance(actual, expected), "gap": run.metrics()[0].get("rollout/logprob_gap", 0)}
    model.load_state_dict(run.checkpoint_weights(1), strict=False)
    with torch.no_grad():
        trained, exported = (plain.logprobs(own, samples[0]) for own in (model, plain.load(run.out / "final")))
    found["export"] = float((trained - exported).abs().max())
    figures = ", ".join(f"{name} {value:.0e}" for name, value in found.items())
    if not all(value < LIMIT for value in found.values()):
        return "WRONG", figures
    if cannot_sample:
        return (
            "only SFT",
            f"its cache gives other logits than its forward pass, which stops a run that samples; {figures}",
        )
    padded = re.search(r"attention padded \((.*)\) \|", outcome.output)
    return ("padded", f"{padded[1]}; {figures}") if padded else ("shares", figures)


def _save_verdict(kind: str, overrides: list[str]) -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    shutil.rmtree(folder := FOLDER / kind, ignore_errors=True)
    try:
        outcome, why = judge(kind, folder, overrides)
    except Exception as error:
        outcome, why = "crashed", f"in the comparison: {type(error).__name__}: {error}"
    why = " ".join(why.split())[:240]
    (FOLDER / f"{kind}.json").write_text(json.dumps([outcome, why]))
    if outcome not in ("crashed", "WRONG"):
        shutil.rmtree(folder, ignore_errors=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", help="values of model_type, to run again (default: all that are not done)")
    parser.add_argument("--set", action="append", default=[], metavar="key=value", help="override a key of the runs")
    args = parser.parse_args()
    os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="")
    torch.set_num_threads(1)
    FOLDER.mkdir(parents=True, exist_ok=True)
    verdicts: dict[str, Any] = {}
    for kind in args.kinds or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        if args.kinds or not (FOLDER / f"{kind}.json").exists():
            _save_verdict(kind, args.set)
        verdicts[kind] = json.loads((FOLDER / f"{kind}.json").read_text())
        print(f"| {kind} | {' | '.join(verdicts[kind])} |", flush=True)
    counts = Counter(outcome for outcome, _ in verdicts.values())
    print(f"\ntransformers {transformers.__version__}: " + ", ".join(f"{counts[name]} {name}" for name in OUTCOMES))
    sys.exit(bool(counts["WRONG"] or counts["crashed"]))


if __name__ == "__main__":
    main()

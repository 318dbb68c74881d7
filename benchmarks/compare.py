"""Check that the working tree trains exactly as a commit does: python -m benchmarks.compare [COMMIT]

Each case runs in both trees, on 1 and 2 ranks. Metrics, samples and exports must be equal bit for bit. The working
tree then resumes the commit's checkpoint, and must end as the commit did. After a change to the order of sums,
`--tolerance 1e-3` allows numbers, and each export as a whole, that relative distance. Token ids must still be equal.

It uses only the public surface (train.py, configs, the run folder), and this process never imports oneloop.
"""

import argparse
import json
import math
import multiprocessing
import os
import runpy
import shutil
import socket
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from tqdm import tqdm

from .runs import ROOT, export_commit

STEPS = 3
TIME_LIMIT = 300
TASK = f"{Path(__file__).with_name('toy_tasks.py')}:Noise"
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
SIZES = HEADS | {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "initializer_range": 0.2}
MODELS = {
    "student.yaml": {"model_type": "llama", "settings": SIZES | {"tie_word_embeddings": True}, "words": ["ll", "is"]},
    "teacher.yaml": {"model_type": "qwen3", "settings": SIZES, "words": ["ello", "is", " th"]},
}
BASE = {
    "model": {"path": "student.yaml"},
    "task": {"name": TASK, "stop": list("aeiouAEIOU")},  # so that lengths differ
    "rollout": {"group_size": 4, "max_new_tokens": 12, "temperature": 0.8},
    "train": {"steps": STEPS, "lr": 3e-3, "micro_batch_tokens": 80, "logit_chunk_tokens": 20},
    "eval": {"every": 2, "loss": True},
    "checkpoint": {"every": 1},
    "log": {"rollouts_every": 1},
}
# An adapter needs an exported base, which the first phase writes.
LORA = [
    {"name": "base", "objective": {"name": "sft"}, "train": {"steps": 1}},
    {"name": "lora", "objective": {"name": "self_distill", "teacher": "frozen_base"}, "model": {"lora": {"rank": 4}}},
]
OTHER_TOKENIZER = "teacher: {path: teacher.yaml}"
CASES = {
    "sft": ["objective.name=sft"],
    "grpo_kl": ["objective.kl_beta=0.1"],
    "grpo_off_policy": ["objective.loss=gspo", "train={minibatches: 2, passes: 2}", "rollout.resample_rounds=1"],
    "grpo_padded": ["train.attention=padded", "rollout.overlong_buffer=4"],
    "self_distill": ["objective={name: self_distill, top_k: 20, max_teacher_prompt_tokens: 130}", "train.passes=2"],
    "self_distill_lora_bf16": [f"phases={json.dumps(LORA)}", "train.precision=bf16"],
    "distill_across_tokenizers": [f"objective={{name: distill, {OTHER_TOKENIZER}, seq_kd: 0.5}}"],
    "routed": ["objective={name: routed, mode: rlsd, per_completion_opsd: true, kl_beta: 0.1}"],
    "routed_by_teacher": [
        f"objective={{name: routed, mode: grpo_opsd_joint, {OTHER_TOKENIZER}, correct_threshold: 0.9}}",
        "objective={recoverable: logprob_gain, recoverable_tau: -2.0}",
    ],
    "two_agents": ["rollout={agents: 2, turns: 2, turn_weights: [1.2, 0.8]}", "objective.kl_beta=0.1"],
    "two_agents_routed": [
        "rollout.agents=2",
        "objective={name: routed, mode: opsd_on_wrong, correct_threshold: 0.9, recoverable: logprob_gain}",
        "objective.recoverable_tau=-1.5",
    ],
}

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["torch._dynamo", "torch.distributed.fsdp", "torch.utils.tensorboard", "peft"])


def train(tree: Path, config: Path, folder: Path, overrides: list[str], ranks: int) -> None:
    """As torchrun would start `tree`'s train.py, but without importing torch anew."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "WORLD_SIZE": str(ranks)}
    command, log = [str(tree / "train.py"), str(config), f"output_dir={folder}", *overrides], folder.with_suffix(".log")
    environments = [group | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(ranks)]
    processes = [CONTEXT.Process(target=_rank, args=(command, own, log), daemon=True) for own in environments]
    for process in processes:
        process.start()
    for process in processes:
        process.join(TIME_LIMIT)
    if any(process.exitcode != 0 for process in processes):
        sys.exit(f"{' '.join(command)} failed:\n{log.read_text()[-3000:]}")


def _rank(command: list[str], environment: dict[str, str], log: Path) -> None:
    assert "oneloop" not in sys.modules, "it would stand in for both trees"
    os.environ.update(environment)
    os.chdir(log.parent)
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    tqdm.set_lock(threading.RLock())  # its default is a semaphore, which a forked rank would leak
    sys.argv = command
    sys.path.insert(0, str(Path(command[0]).parent))
    runpy.run_path(command[0], run_name="__main__")


def results(folder: Path) -> dict[str, Any]:
    """All that a run computed, by a name that says where it stands. Times and memory only have to be there."""
    found: dict[str, Any] = {}
    for path in sorted([*folder.rglob("*.jsonl"), *folder.rglob("*.safetensors")]):
        name = str(path.relative_to(folder))
        if path.suffix == ".safetensors":
            found[name] = path.read_bytes()
            continue
        for number, line in enumerate(path.read_text().splitlines(), 1):
            for key, value in json.loads(line).items():
                found[f"{name}, line {number}, {key}"] = key.startswith(("time/", "perf/")) or value
    return found


def is_close(expected: Any, actual: Any, tolerance: float) -> bool:
    if expected == actual or not tolerance or type(expected) is not type(actual):
        return expected == actual
    if isinstance(expected, bytes):
        files = (sorted(safetensors.numpy.load(file).items()) for file in (expected, actual))
        theirs, ours = (np.concatenate([tensor.ravel() for _, tensor in file]) for file in files)
        return bool(np.linalg.norm(ours - theirs) <= tolerance * np.linalg.norm(theirs))
    if isinstance(expected, list) and len(expected) == len(actual):
        return all(is_close(one, other, tolerance) for one, other in zip(expected, actual, strict=True))
    return isinstance(expected, float) and math.isclose(expected, actual, rel_tol=tolerance, abs_tol=tolerance / 10)


def differences(expected: dict[str, Any], actual: dict[str, Any], tolerance: float) -> Iterator[str]:
    """A later commit may log more, but not less."""
    if not any(value for name, value in expected.items() if name.endswith("grad_norm")):
        yield "the case has no gradient, so it shows nothing"
    for name, value in expected.items():
        if name not in actual:
            yield f"{name} is missing"
        elif not is_close(value, actual[name], tolerance) and not (tolerance and name.endswith("tokens/forwarded")):
            yield f"{name} differs" if isinstance(value, bytes) else f"{name}: {value!r:.60}, now {actual[name]!r:.60}"


def rewind(folder: Path) -> None:
    """Leave a run as if it had been killed before its last checkpoint."""
    (last,) = folder.rglob(f"checkpoints/step-{STEPS}")
    phase = last.parents[1]
    shutil.rmtree(last)
    shutil.rmtree(phase / "final")
    (phase / "finished.json").unlink()


def compare(other: Path, scratch: Path, cases: list[str], tolerance: float) -> int:
    """Returns how many comparisons with the tree `other` found a difference."""
    for name, settings in (MODELS | {"config.yaml": BASE}).items():
        (scratch / name).write_text(json.dumps(settings))
    failures = 0
    for case, ranks in ((case, ranks) for case in cases for ranks in (1, 2)):
        theirs, ours = scratch / f"{case}-{ranks}-theirs", scratch / f"{case}-{ranks}-ours"
        train(other, scratch / "config.yaml", theirs, CASES[case], ranks)
        expected = results(theirs)
        rewind(theirs)
        for label, folder in (("from the start", ours), ("resumed", theirs)):
            train(ROOT, scratch / "config.yaml", folder, CASES[case], ranks)
            found = list(differences(expected, results(folder), tolerance))
            if folder == theirs and f"checkpoints/step-{STEPS - 1}." not in folder.with_suffix(".log").read_text():
                found.insert(0, "it started over, and did not resume")
            verdict = f"{len(found)} differences. First: {found[0]}" if found else f"{len(expected)} values equal"
            print(f"{case:26} ranks {ranks}  {label:15} {verdict}", flush=True)
            failures += bool(found)
    return failures


def main() -> None:
    parser = argparse.ArgumentParser(description="Check that the working tree trains exactly as a commit does.")
    parser.add_argument("commit", nargs="?", default="HEAD")
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES), metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--tolerance", type=float, default=0.0, help="relative (default: none)")
    args = parser.parse_args()
    # Sums repeat bit for bit only on the CPU, with one number of threads.
    os.environ.update(CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
    with tempfile.TemporaryDirectory() as other, tempfile.TemporaryDirectory() as scratch:
        if failures := compare(export_commit(args.commit, Path(other)), Path(scratch), args.only, args.tolerance):
            sys.exit(f"{failures} runs differ from {args.commit}.")
    print(f"The working tree trains as {args.commit} does, {'to rounding' if args.tolerance else 'bit for bit'}.")


if __name__ == "__main__":
    main()

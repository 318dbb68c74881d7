"""Every CUDA-only path in the real trainer, against the stock model in fp32. See gpu_check.sh.

Gradients come from checkpoints: with a first beta of 0, Adam's first moment is the last gradient.
"""

import argparse
import functools
import importlib.util
import json
import random
import sys
from collections.abc import Callable
from statistics import fmean

import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from oneloop.models.scratch import write_model

from .runs import RUNS, metrics, resume, train, write_rows
from .workloads import REWARD

FOLDER = RUNS / "gpu"
CONFIG = FOLDER / "config.yaml"
STEPS = 3
BF16_GRADIENT, FP32_GRADIENT, BF16_GAP, FP32_GAP = 0.06, 1e-3, 0.05, 1e-3


def prepare(width: int, prompt_length: int) -> None:
    """Prompts come eight times each with different completions, so that SFT shares them as GRPO would."""
    rng = random.Random(0)

    def text(length: int) -> str:
        return "".join(rng.choices("abcdefgh", k=length))

    prompts = [text(prompt_length + 7 * number) for number in range(4)]
    rows = [{"prompt": prompt, "completion": text(rng.randint(4, 48))} for prompt in prompts for _ in range(8)]
    data = write_rows("gpu/rows.jsonl", rows)
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": 4, "head_dim": 64}
    sizes |= {"num_attention_heads": 8, "num_key_value_heads": 2, "max_position_embeddings": 4096}
    extras: dict[str, dict[str, float]] = {
        "qwen3": {"vocab_size": 384, "tie_word_embeddings": True},  # with padding rows
        "mistral": {"sliding_window": 24},
        "gemma2": {"sliding_window": 24, "attn_logit_softcapping": 1.0},
    }
    for kind, extra in extras.items():
        (FOLDER / f"{kind}.yaml").write_text(json.dumps({"model_type": kind, "settings": sizes | extra}))
        write_model(FOLDER / f"{kind}.yaml", 0, FOLDER / kind)
    settings = {
        "model": {"path": str(FOLDER / "qwen3")},
        "task": {"name": "prompts", "train_file": str(data), "rewards": {"r": REWARD}},
        "rollout": {"engine": "torch", "max_new_tokens": 32, "max_prompt_tokens": 2048, "temperature": 0.8},
        "train": {"steps": STEPS, "lr": 1e-4, "betas": [0, 0.9], "max_grad_norm": None, "precision": "bf16"},
    }
    CONFIG.write_text(json.dumps(settings))


@functools.cache
def gradient(kind: str, path: str, precision: str, *overrides: str, ranks: int = 1) -> tuple[torch.Tensor, str]:
    name = f"gpu/{kind}-{path}-{precision}-{len(overrides)}-{ranks}"
    settings = f"train={{lr: 0, prompts_per_step: 32, attention: {path}, precision: {precision}}}"
    train(CONFIG, name, f"model.path={FOLDER / kind}", "objective.name=sft", settings, *overrides, ranks=ranks)
    dcp_to_torch_save(RUNS / name / f"checkpoints/step-{STEPS}", FOLDER / "state.pt")
    state = torch.load(FOLDER / "state.pt", map_location="cpu")
    return torch.cat([state[key].flatten() for key in sorted(state) if key.startswith("adam/exp_avg/")]), name


def gradient_check(kind: str, path: str, precision: str, *overrides: str, ranks: int = 1) -> tuple[float, str]:
    (expected, _), (actual, name) = (
        gradient(kind, "padded", "fp32"),
        gradient(kind, path, precision, *overrides, ranks=ranks),
    )
    return float((actual - expected).norm() / expected.norm()), name


def gap_check(name: str, *overrides: str, ranks: int = 1) -> tuple[float, str]:
    """The largest gap between sampler and trainer while the weights move, and again after a resume."""
    train(CONFIG, f"gpu/{name}", *overrides, ranks=ranks)
    resume(CONFIG, f"gpu/{name}", *overrides, f"train.steps={STEPS + 1}", ranks=ranks)
    return max(line["rollout/logprob_gap"] for line in metrics(f"gpu/{name}")), f"gpu/{name}"


def checks() -> list[tuple[str, set[str], float, Callable[[], tuple[float, str]]]]:
    """Each one's label, needs, limit and measurement."""
    grad, gap = (functools.partial(functools.partial, check) for check in (gradient_check, gap_check))
    vllm, lora = "rollout.engine=vllm", "model.lora.rank=8"
    selective = "train.activation_checkpointing=selective"
    taught = "objective={name: self_distill, context: reference}"
    return [
        ("gradient: padded, bf16", set(), BF16_GRADIENT, grad("qwen3", "padded", "bf16")),
        ("gradient: sdpa, fp32", set(), FP32_GRADIENT, grad("qwen3", "sdpa", "fp32")),
        ("gradient: sdpa, soft-capping", set(), BF16_GRADIENT, grad("gemma2", "sdpa", "bf16")),
        ("gradient: varlen", {"GPU"}, BF16_GRADIENT, grad("qwen3", "varlen", "bf16")),
        (
            "gradient: varlen, unshared",
            {"GPU"},
            BF16_GRADIENT,
            grad("qwen3", "varlen", "bf16", "train.share_prefix=false"),
        ),
        ("gradient: varlen, window", {"GPU"}, BF16_GRADIENT, grad("mistral", "varlen", "bf16")),
        ("gradient: varlen, selective", {"GPU"}, BF16_GRADIENT, grad("qwen3", "varlen", "bf16", selective)),
        ("gradient: flash-attn", {"GPU", "flash_attn"}, BF16_GRADIENT, grad("qwen3", "flash-attn", "bf16")),
        (
            "gradient: flash-attn, window, cap",
            {"GPU", "flash_attn"},
            BF16_GRADIENT,
            grad("gemma2", "flash-attn", "bf16"),
        ),
        ("gradient: NCCL", {"2 GPUs"}, FP32_GRADIENT, grad("qwen3", "sdpa", "fp32", ranks=2)),
        (
            "gradient: hybrid",
            {"4 GPUs"},
            FP32_GRADIENT,
            grad("qwen3", "sdpa", "fp32", "train.shard_group_size=2", ranks=4),
        ),
        ("gap: torch engine, EMA teacher", set(), BF16_GAP, gap("torch", taught)),
        (
            "gap: torch engine, fp32, LoRA, KL",
            {"GPU"},
            FP32_GAP,
            gap("fp32", lora, "train.precision=fp32", "objective.kl_beta=0.1"),
        ),
        ("gap: vLLM with sleep", {"GPU", "vllm"}, BF16_GAP, gap("vllm", vllm)),
        ("gap: vLLM with sleep, LoRA", {"GPU", "vllm"}, BF16_GAP, gap("vllm-lora", vllm, lora)),
        ("gap: vLLM on two ranks", {"2 GPUs", "vllm"}, BF16_GAP, gap("vllm-2", vllm, ranks=2)),
        (
            "gap: vLLM, tensor parallel",
            {"2 GPUs", "vllm"},
            BF16_GAP,
            gap("vllm-tp", vllm, "rollout.vllm.tensor_parallel=2", ranks=2),
        ),
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="go on without a GPU, with a smaller model")
    parser.add_argument("--only", default="", help="run the checks whose label holds this text")
    args, gpus = parser.parse_args(), torch.cuda.device_count()
    if not gpus and not args.cpu:
        sys.exit("There is no GPU. --cpu runs the parts that need none.")
    present = {name for name, count in (("GPU", 1), ("2 GPUs", 2), ("4 GPUs", 4)) if gpus >= count}
    present |= {name for name in ("flash_attn", "vllm") if importlib.util.find_spec(name)}
    prepare(*((1024, 1000) if gpus else (32, 30)))
    print(f"torch {torch.__version__} on {torch.cuda.get_device_name() if gpus else 'the CPU'}\n")
    print("| Check | Error | Limit | ms per step | Result |\n|---|---|---|---|---|")
    failures = 0
    for label, needs, limit, measure in (check for check in checks() if args.only in check[0]):
        if needs - present:
            print(f"| {label} | | | | not run: needs {', '.join(sorted(needs - present))} |", flush=True)
            continue
        try:
            error, name = measure()
        except RuntimeError as crash:
            print(f"| {label} | | | | CRASHED |\n{crash}", flush=True)
            failures += 1
            continue
        step = 1000 * fmean(line["time/step"] for line in metrics(name)[1:STEPS])  # the first one warms up
        print(f"| {label} | {error:.1e} | {limit:g} | {step:.0f} | {'ok' if error < limit else 'FAILED'} |", flush=True)
        failures += not error < limit
    return failures


if __name__ == "__main__":
    sys.exit(main())

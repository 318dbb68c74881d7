"""TRL's side of the speed benchmark, in a process of its own: `python -m benchmarks.trl_peer SPEC.json`."""

import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset, Image
from peft import LoraConfig
from transformers import TrainerCallback

from examples.box import Box, named

from .reward import varied


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


class Timer(TrainerCallback):
    def __init__(self) -> None:
        self.steps: list[dict[str, float]] = []

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.steps.append({"time/step": -now(), "time/sample": 0.0, "time/sync": 0.0})

    def on_step_end(self, *_: Any, **__: Any) -> None:
        step = self.steps[-1]
        step["time/step"] += now()
        step["time/update"] = step["time/step"] - step["time/sample"]
        step["time/sample"] -= step["time/sync"]  # TRL syncs inside its generation call

    def watch(self, owner: Any, method: str, part: str) -> None:
        original = getattr(owner, method)

        def timed(*args: Any, **kwargs: Any) -> Any:
            start, result = now(), original(*args, **kwargs)
            self.steps[-1][part] += now() - start
            return result

        setattr(owner, method, timed)


def read_rows(file: str) -> list[dict[str, Any]]:
    return [json.loads(line) for line in Path(file).read_text().splitlines()]


def arguments(spec: dict[str, Any]) -> dict[str, Any]:
    """Those that all of TRL's trainers take."""
    batch, cuda = spec["prompts"] * spec["group"], torch.cuda.is_available()
    return {
        "output_dir": spec["output"],
        "max_steps": spec["steps"],
        "learning_rate": spec["lr"],
        "per_device_train_batch_size": spec["micro_batch"],
        "gradient_accumulation_steps": batch // spec["micro_batch"],
        "gradient_checkpointing": False,
        "optim": "adamw_torch_fused",
        "bf16": cuda,
        "use_cpu": not cuda,
        "model_init_kwargs": {"dtype": "float32"},
        "save_strategy": "no",
        "report_to": "none",
        "logging_steps": 1,
    }


def build(spec: dict[str, Any]) -> Any:
    from trl import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer
    from trl.experimental.sdpo import SDPOConfig, SDPOTrainer

    rows, common = read_rows(spec["data"]), arguments(spec)
    if spec["objective"] == "sft":
        data = [row | {"completion": [{"role": "assistant", "content": row["completion"]}]} for row in rows]
        return SFTTrainer(spec["model"], SFTConfig(**common), train_dataset=Dataset.from_list(data))
    common |= {"num_generations": spec["group"], "max_completion_length": spec["new_tokens"], "temperature": 1.0}
    common |= {"use_vllm": True, "vllm_mode": "colocate"} if spec["engine"] == "vllm" else {}
    inputs = {"model": spec["model"], "reward_funcs": varied, "train_dataset": Dataset.from_list(rows)}
    if "tool_rounds" in spec:
        inputs |= {"environment_factory": Box, "reward_funcs": [named, varied]}
        common |= {"max_tool_calling_iterations": spec["tool_rounds"]}
    if "lora" in spec:  # with images
        inputs["train_dataset"] = inputs["train_dataset"].cast_column("image", Image())
        inputs["peft_config"] = LoraConfig(**spec["lora"])
    if spec["objective"] == "grpo":
        return GRPOTrainer(args=GRPOConfig(**common), **inputs)
    common |= {"distillation_mode": "topk_logits", "distillation_topk": 100, "distillation_add_tail": True}
    common |= {"distillation_alpha": 0.5, "teacher_model_kind": "ema", "max_prompt_length": None}
    common |= {"include_environment_feedback": True, "use_successful_as_teacher": False}
    common |= {"reprompt_template": "{prompt}{solution}{feedback}", "feedback_template": "\n\n{feedback_raw}"}
    return SDPOTrainer(args=SDPOConfig(**common), **inputs)


if __name__ == "__main__":
    spec, timer = json.loads(Path(sys.argv[1]).read_text()), Timer()
    trainer = build(spec)
    trainer.add_callback(timer)
    if spec["objective"] != "sft":
        timer.watch(trainer, "_generate", "time/sample")
    if spec["objective"] != "sft" and spec["engine"] == "vllm":
        timer.watch(trainer.vllm_generation, "sync_weights", "time/sync")
    trainer.train()
    for step, logged in zip(timer.steps, trainer.state.log_history, strict=False):
        step["rollout/length"] = logged.get("completions/mean_length", 0)
        step["tools/calls"] = logged.get("tools/call_frequency", 0)
        step["grad_norm"] = logged["grad_norm"]
        step["perf/peak_memory_gib"] = torch.cuda.max_memory_allocated() / 2**30
    Path(spec["output"], "metrics.jsonl").write_text("".join(json.dumps(step) + "\n" for step in timer.steps))

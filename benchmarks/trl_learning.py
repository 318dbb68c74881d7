"""TRL's side of the time to a target: `python -m benchmarks.trl_learning CONFIG [key=value ...]`.

It takes the model, the files, the batch and the rate from our recipe. The two trainers' default losses are the same.
It logs under our metrics' names, and resumes.
"""

import argparse
import fcntl
import json
import os
import shutil
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from datasets import Dataset
from transformers import TrainerCallback
from transformers.trainer_utils import get_last_checkpoint
from trl import GRPOConfig, GRPOTrainer

from examples.moves import right_place
from oneloop.settings.load import load_run

from .trl_peer import arguments, now, read_rows


class Log(TrainerCallback):
    """Its lines go into the trainer's own history, so that a checkpoint holds those up to its step."""

    def __init__(self, config: Any) -> None:
        self.config, self.held_out, self.began = config, read_rows(config.task.eval_file), 0.0

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        if not state.global_step:
            state.log_history.append({"step": 0, "eval/reward": self.accuracy(**parts)})

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.began = now()

    def on_step_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        line = {"step": state.global_step, "time/step": now() - self.began}
        if state.global_step % self.config.eval.every == 0:
            line["eval/reward"] = self.accuracy(**parts)
        state.log_history.append(line)
        print(line, flush=True)

    @torch.no_grad()
    def accuracy(self, model: Any, processing_class: Any, **_: Any) -> float:
        """Greedy, as ours is. TRL's own evaluation samples."""
        tokenizer, limit = processing_class, self.config.rollout.max_new_tokens
        prompts = [row["prompt"] for row in self.held_out]
        batch = tokenizer.apply_chat_template(
            prompts,
            add_generation_prompt=True,
            padding=True,
            return_tensors="pt",
            tokenizer_kwargs={"padding_side": "left"},
        ).to(model.device)
        ids = model.generate(**batch, max_new_tokens=limit, do_sample=False, use_cache=True)
        texts = tokenizer.batch_decode(ids[:, batch["input_ids"].shape[1] :], skip_special_tokens=True)
        return fmean(right_place([[{"content": text}] for text in texts], [row["completion"] for row in self.held_out]))


def reward(completions: list[Any], reference: list[str], **_: Any) -> Any:
    """TRL keeps a column named `completion` from its rewards."""
    return right_place(completions, reference)


def last_whole_checkpoint(folder: Path) -> str | None:
    """A kill during a save leaves one whose state, which is written last, is missing or cut short."""
    while checkpoint := get_last_checkpoint(str(folder)):
        try:
            json.loads(Path(checkpoint, "trainer_state.json").read_text())
            return checkpoint
        except (FileNotFoundError, ValueError):
            shutil.rmtree(checkpoint)
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--micro-batch", type=int, default=16, help="samples in each of TRL's passes")
    args = parser.parse_intermixed_args()
    config: Any = load_run(args.config, args.overrides).phases[0]
    train, rollout, folder = config.train, config.rollout, Path(config.output_dir)
    folder.mkdir(parents=True, exist_ok=True)
    fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_EX)  # a second copy would share the cores, so it waits
    spec = {"output": str(folder), "steps": train.steps, "lr": train.lr, "micro_batch": args.micro_batch}
    settings = arguments(spec | {"prompts": train.prompts_per_step, "group": rollout.group_size})
    settings |= {
        "seed": config.seed,
        "num_generations": rollout.group_size,
        "max_completion_length": rollout.max_new_tokens,
        "temperature": rollout.temperature,
        "lr_scheduler_type": "constant",
        "save_strategy": "steps",
        "save_steps": config.checkpoint.every,
        "save_total_limit": 2,
    }
    data = Dataset.from_list(read_rows(config.task.train_file)).rename_column("completion", "reference")
    trainer = GRPOTrainer(config.model.path, reward, GRPOConfig(**settings), data, callbacks=[Log(config)])
    trainer.train(resume_from_checkpoint=last_whole_checkpoint(folder))
    lines = [line for line in trainer.state.log_history if line.keys() & {"time/step", "eval/reward"}]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


if __name__ == "__main__":
    main()

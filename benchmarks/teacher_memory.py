"""Peak memory of LoRA GRPO and of LoRA self-distillation with `frozen_base`, on one and the same batch."""

import json
import zlib
from typing import Any

SHAPE = "rollout={engine: torch, group_size: 8, max_new_tokens: 24}"
FILLER = "The orchard had rows of pear trees, and the pickers filled one crate for each row before noon. "
OBJECTIVES = {
    "grpo": "{name: grpo}",
    "top-100": "{name: self_distill, teacher: frozen_base, context: column}",
    "whole-vocabulary": "{name: self_distill, teacher: frozen_base, context: column, top_k: null}",
}


def varied(completions: list[str], **_: Any) -> list[float]:
    """Differs within every group, so that GRPO skips no row."""
    return [zlib.crc32(f"{number}{text}".encode()) / 2**32 for number, text in enumerate(completions)]


def main() -> None:
    from .runs import RUNS, train, write_rows

    rows = ({"prompt": f"Story {n}. {FILLER * 9}What happened next?", "context": FILLER * 10} for n in range(4))
    task = f"{{name: prompts, train_file: {write_rows('memory/rows.jsonl', rows)}, rewards: {{r: {__file__}:varied}}}}"
    model = "model={path: HuggingFaceTB/SmolLM2-135M-Instruct, lora: {rank: 32}}"
    common = (
        "phases=null",
        model,
        f"task={task}",
        SHAPE,
        "train.steps=1",
        "checkpoint.every=0",
        "log.rollouts_every=1",
    )
    peaks, batches = {}, set()
    for name, objective in OBJECTIVES.items():
        peaks[name] = train("configs/quickstart.yaml", f"memory/{name}", *common, f"objective={objective}").peak_mb
        samples = map(json.loads, (RUNS / f"memory/{name}/rollouts/step-1.jsonl").read_text().splitlines())
        batches.add(repr([(sample["prompt_ids"], sample["completion_ids"]) for sample in samples]))
        print(f"{name}: {peaks[name]:.0f} MB, {peaks[name] / peaks['grpo'] - 1:+.1%}", flush=True)
    assert len(batches) == 1, "the runs did not sample the same batch"


if __name__ == "__main__":
    main()

"""Time and memory at ten times the prompts and ten times the prompt length, and memory over 500 steps."""

import json
import random
from statistics import median

from . import workloads
from .runs import RUNS, metrics, train, write_rows

SIZES = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 4, "num_attention_heads": 4}
SIZES |= {"num_key_value_heads": 2, "head_dim": 64, "max_position_embeddings": 4096}


def run(name: str, prompts: int, length: int, *overrides: str) -> list[dict[str, float]]:
    rng = random.Random(0)
    data = write_rows(
        f"scaling/{name}.jsonl", ({"prompt": "".join(rng.choices("abcdefgh", k=length))} for _ in range(200))
    )
    (model := RUNS / "scaling/model.yaml").write_text(json.dumps({"model_type": "qwen3", "settings": SIZES}))
    train(
        "configs/quickstart.yaml",
        f"scaling/{name}",
        "phases=null",
        f"model.path={model}",
        f"task={{name: prompts, train_file: {data}, rewards: {{varied: {workloads.REWARD}}}}}",
        "rollout={max_new_tokens: 24, max_prompt_tokens: 2048}",
        f"train={{steps: 4, prompts_per_step: {prompts}, micro_batch_tokens: 2048}}",
        *overrides,
    )
    return metrics(f"scaling/{name}")


print("| Prompts | Prompt tokens | Tokens forwarded | Seconds per step | Peak GiB |\n|---|---|---|---|---|")
for prompts, length in ((4, 100), (40, 100), (4, 1000)):
    _, *steps = run(f"{prompts}x{length}", prompts, length)
    tokens, seconds = (median(step[name] for step in steps) for name in ("tokens/forwarded", "time/step"))
    print(f"| {prompts} | {length} | {tokens} | {seconds:.2f} | {steps[-1]['perf/peak_memory_gib']:.2f} |", flush=True)
steps = run("long", 2, 30, "train.steps=500", "checkpoint.every=50")
print("Peak GiB by step:", {step: round(steps[step - 1]["perf/peak_memory_gib"], 4) for step in (10, 100, 250, 500)})

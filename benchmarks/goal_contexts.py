"""The four steps on SmolLM2, by their documented commands: the time of each, and the figures of the manual.

python -m benchmarks.goal_contexts CONVERSATIONS

Steps resume, so remove runs/goals/smollm2 and runs/goals_smollm2 to time them afresh.
"""

import json
import resource
import shutil
import subprocess
import sys
from pathlib import Path

from .runs import ROOT, plot

STEPS = "configs/goals/smollm2.yaml"
COMMANDS = {
    "prepare": [
        "goal_contexts.py",
        "prepare",
        STEPS,
        f"prepare.source={json.dumps(str(Path(sys.argv[1]).absolute()))}",
    ],
    "precompute": ["goal_contexts.py", "precompute", STEPS],
    "train": ["train.py", "configs/goals_smollm2.yaml"],
    "judge": ["goal_contexts.py", "judge", STEPS],
}

for name, command in COMMANDS.items():
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    subprocess.run([sys.executable, *command], cwd=ROOT, check=True)
    print(f"{name}: {sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before:.0f} s of CPU", flush=True)

lines = [json.loads(line) for line in (ROOT / "runs/goals_smollm2/metrics.jsonl").read_text().splitlines()]
curves = {
    label: [(line["step"], line[metric]) for line in lines if metric in line]
    for label, metric in (("training batch", "loss"), ("held out", "eval/loss"))
}
print("held-out divergence:", ", ".join(f"{value:.4f} at step {step}" for step, value in curves["held out"]))
plot("goal_divergence.png", {"Divergence from the teacher": curves})
shutil.copy(ROOT / "runs/goals/smollm2/judge/report.png", ROOT / "docs/figures/goal_judge.png")

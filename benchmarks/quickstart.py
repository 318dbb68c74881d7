"""The quickstart on three seeds: its time, and held-out exact match after each phase."""

from .runs import curve, train

print("| Seed | Seconds | SFT steps | After SFT | After GRPO |\n|---|---|---|---|---|")
for seed in range(3):
    name = f"quickstart/{seed}"
    seconds = train("configs/quickstart.yaml", name, f"seed={seed}").seconds
    (steps, sft), (_, grpo) = (curve(f"{name}/{phase}", "eval/exact_match")[-1] for phase in ("sft", "grpo"))
    print(f"| {seed} | {seconds:.0f} | {steps} | {sft:.3f} | {grpo:.3f} |", flush=True)

"""From random weights and a reward of 0 or 1, every group is wrong. GRPO has no signal; routing does."""

from .runs import curve, plot, train

PENALTIES = ("bad", "malformed", "empty", "singleton", "missing")
ALL_OR_NOTHING = (
    *(f"task.penalty_{name}=0" for name in PENALTIES),
    "task={reward_good: 0, cardinality_mismatch_penalty: 0, exact_match_bonus: 1, empties: 4}",
)
TRAIN = "train={steps: 400, prompts_per_step: 16, lr: 1e-3, warmup_steps: 10}"
COMMON = ("phases=null", TRAIN, "rollout.group_size=4", "eval.every=50", "checkpoint.every=0", *ALL_OR_NOTHING)
OBJECTIVES = {
    "grpo": "{name: grpo}",
    "dyme": "{name: routed, mode: dyme}",
    "rlsd": "{name: routed, mode: rlsd, per_completion_opsd: true, context_template: '{context}'}",
}

for name, objective in OBJECTIVES.items():
    train("configs/quickstart.yaml", f"routed/{name}", *COMMON, f"objective={objective}")
scores = {name: curve(f"routed/{name}", "eval/exact_match") for name in OBJECTIVES}
for name, points in scores.items():
    flat = curve(f"routed/{name}", "reward/equal_groups")[0][1]
    print(f"{name}: exact match {points[0][1]:.3f} to {points[-1][1]:.3f}; all-wrong groups at step 1: {flat:.0%}")
shares = {route: curve("routed/rlsd", f"route/{route}")[::10] for route in ("sft", "opsd", "grpo")}
plot("routed.png", {"Held-out exact match": scores, "rlsd: share of samples per route": shares})

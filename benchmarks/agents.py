"""Tiny agents learn to cooperate under each kind of sharing, and a second turn learns to use feedback."""

from oneloop.settings import yaml_text

from .runs import ROOT, RUNS, curve, plot, train, write_rows

CONFIG = "configs/quickstart.yaml"
COMMON = (
    "phases=null",
    "rollout={max_new_tokens: 1, group_size: 16}",
    "train={steps: 200, prompts_per_step: 9, lr: 1e-3}",
    "eval={every: 20, samples: 64, temperature: 1.0}",  # sampled, so that step 0 is chance
    "checkpoint.every=0",
)
SUM, GUESS = "task.name=benchmarks/toy_tasks.py:Sum", "task.name=benchmarks/toy_tasks.py:Guess"

# An export for adapters to sit on. They leave the head frozen, so it starts large enough for a confident choice.
tiny = yaml_text.read(ROOT / "configs/models/tiny.yaml")
settings = {"initializer_range": 0.2, "tie_word_embeddings": False}
model = write_rows("agents/model.yaml", [tiny | {"settings": tiny["settings"] | settings}])
train(CONFIG, "agents/base", *COMMON, GUESS, f"model.path={model}", "train={steps: 1, lr: 0}")
cooperation = {}
for sharing in ("adapters", "separate", "shared"):
    weights = [
        f"model.path={RUNS / 'agents/base/final'}",
        *["model.lora.rank=8", "train.lr=2e-3"] * (sharing == "adapters"),
    ]
    train(CONFIG, f"agents/{sharing}", *COMMON, SUM, *weights, "rollout.agents=2", f"rollout.sharing={sharing}")
    cooperation[sharing] = curve(f"agents/{sharing}", "eval/reward")
train(CONFIG, "agents/turns", *COMMON, GUESS, "rollout.turns=2")
turns = {f"turn {turn + 1}": curve("agents/turns", f"eval/turn_{turn}/reward") for turn in (0, 1)}
for label, points in (cooperation | turns).items():
    print(f"{label}: {points[0][1]:.3f} to {points[-1][1]:.3f}")
plot("agents.png", {"Two agents: shared reward": cooperation, "Two turns: reward per turn": turns})

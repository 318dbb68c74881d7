"""GPT-2, which never ends a turn, follows SmolLM2-Instruct across tokenizers. Evaluation has new countries."""

from . import capitals
from .runs import curve, plot, train, write_rows


def rows(held_out: bool) -> list[dict[str, str]]:
    countries = dict.fromkeys(row["country"] for row in capitals.questions(held_out))
    return [{"prompt": capitals.FORMS[0].format(country), "country": country} for country in countries]


train_file, eval_file = write_rows("distill/train.jsonl", rows(False)), write_rows("distill/eval.jsonl", rows(True))
train(
    "configs/distill.yaml",
    "distill/run",
    "model={path: openai-community/gpt2, lora: {rank: 16}}",
    f"task={{train_file: {train_file}, eval_file: {eval_file}, system_prompt: Be brief.}}",
    f"task.rewards={{accuracy: {capitals.__file__}:teachers_form}}",  # read by evaluation, never by the loss
    "objective={teacher: {path: HuggingFaceTB/SmolLM2-135M-Instruct}, seq_kd: true}",
    "rollout={group_size: 1, max_new_tokens: 14, temperature: 0.7}",
    "train={steps: 40, prompts_per_step: 8, lr: 2e-3, warmup_steps: 0}",
    "eval.every=5",
    "checkpoint.every=0",
)
shares = {
    "in the teacher's form": curve("distill/run", "eval/reward"),
    "stopped": [(step, 1 - value) for step, value in curve("distill/run", "eval/truncated")],
}
print(shares)
plot("distill.png", {"Held-out answers": shares, "Hybrid loss": {"loss": curve("distill/run", "loss")}})

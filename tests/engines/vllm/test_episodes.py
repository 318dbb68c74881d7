import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support import callers, plain
from tests.support.callers import BOX
from tests.support.on_vllm import EAGER, SMOLLM, VLLM, gaps
from tests.support.outside_agents import agent
from tests.support.ranks import ROOT
from tests.support.runs import NO_EXPORT, write_jsonl
from tests.support.stale import EVERY_STEP, Versions, in_flight
from tests.support.templates import FOLDER

pytestmark = pytest.mark.vllm


def test_smollm_plays_with_tools_on_two_ranks(trial, tmp_path):
    """It has not been trained to call tools, and follows the examples in its prompt."""
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    tokenizer.chat_template = (FOLDER / "qwen2_5.jinja").read_text()
    tokenizer.save_pretrained(tmp_path / "model")
    AutoModelForCausalLM.from_pretrained(SMOLLM).save_pretrained(tmp_path / "model")
    task = {"environment": f"{ROOT}/examples/box.py:Box", "rewards": {"varied": f"{ROOT}/benchmarks/reward.py:varied"}}
    rollout = {"turns": 3, "max_new_tokens": 32, "temperature": 0.7}
    sizes = {"task": task, "rollout": rollout, "train": {"steps": 2, "prompts_per_step": 2, "lr": 1e-6}}
    run = trial(NO_EXPORT, VLLM, sizes, model=tmp_path / "model")
    ask, shown = {"role": "user", "content": "What is on the box?"}, []
    for label in "58":
        call = {"type": "function", "function": {"name": "look", "arguments": {"side": "top"}}}
        shown += [ask | {"content": f"{ask['content']} Answer with the digit alone."}]
        shown += [{"role": "assistant", "content": "", "tool_calls": [call]}]
        shown += [{"role": "tool", "content": f"top: {label}"}, {"role": "assistant", "content": label}]
    write_jsonl(run.data, [{"prompt": [*shown, ask], "label": label} for label in "37"])
    run.run(world=2, record=False, env=EAGER)
    print("gaps:", gaps(run), "calls:", [line["tools/calls"] for line in run.metrics()])
    assert "engine vllm" in run.output and len(gaps(run)) == 2 and max(gaps(run)) < 1e-3
    assert all(line["tools/calls"] > line["tools/errors"] and line["grad_norm"] > 0 for line in run.metrics())
    later = [line for line in run.samples() if line["turn"] == 1]
    assert any(f"top: {line['info']['label']}\n</tool_response>" in line["prompt"] for line in later)
    assert run.metrics()[0]["tokens/prefilled"] < sum(len(line["prompt_ids"]) for line in run.samples()) / 2


def test_ranks_that_share_an_engine_play_each_episode_once(trial, caller):
    shared = {"rollout": {"vllm": {"tensor_parallel": 2}}, "train": {"steps": 2}, "task": {"eval_file": "train.jsonl"}}
    run = trial(NO_EXPORT, VLLM, BOX, shared, model=caller(name="wide")).run(world=2, env=EAGER)
    model, lines = plain.load(run.model), run.samples()
    assert len(callers.episodes(lines)) == 16 < len(lines) and max(gaps(run)) < 1e-3
    assert plain.distance(run.gradient(), plain.gradient(model, callers.grpo_loss(model, lines))) < 1e-4


def test_the_recipe_of_a_mix_runs_on_two_ranks(trial, public_data):
    run = trial()
    run.config = ROOT / "configs/mix_smollm2.yaml"
    limits = "task.tasks={code: {rollout: {max_new_tokens: 40}}, calculator: {rollout: {turns: 2, max_new_tokens: 48}}}"
    sizes = ["rollout={group_size: 2, max_new_tokens: 24}", "train.steps=2", "eval={max_examples: 1}", limits]
    engine = "rollout={engine: vllm, vllm: {args: {enforce_eager: true}}}"
    saving = "checkpoint={every: 0, save_final: false}"
    run.run(
        f"output_dir={run.out}", *sizes, engine, saving, world=2, record=False, env=EAGER | {"DATA": str(public_data)}
    )
    assert "engine vllm" in run.output and len(gaps(run)) == 2 and max(gaps(run)) < 1e-3
    lines = run.samples()
    longest = {"maths": 24, "code": 40, "calculator": 48}
    assert {line["task"] for line in lines} == set(longest)
    for line in lines:
        assert len(line["completion_ids"]) <= longest[line["task"]]
        assert ("syntax" in line["rewards"]) == ("Python function" in line["prompt"]) == (line["task"] == "code")
        assert ("calculate" in line["prompt"]) == ("episode" in line) == (line["task"] == "calculator")
    assert {f"eval/{name}/rewards/accuracy" for name in (*longest, "mean")} <= run.metrics()[-1].keys()


@pytest.mark.parametrize(("name", "tensor_parallel", "multiple"), [("summarises", 1, 1), ("side_by_side", 2, 2)])
def test_an_outside_agent_has_the_plain_gradient_on_two_ranks(trial, caller, name, tensor_parallel, multiple):
    pace = in_flight(3, multiple, max_new_tokens=8, vllm={"tensor_parallel": tensor_parallel})
    run = trial(EVERY_STEP, VLLM, agent(name, concurrency=6), pace, model=caller(name="wide")).run(world=2, env=EAGER)
    checked = [Versions(run).check(step) for step in (1, 2, 3)]
    print("gaps:", gaps(run), checked)
    assert "engine vllm" in run.output and max(gaps(run)) < 1e-3 and max(step.distance for step in checked) < 1e-4
    assert (max(step.most_versions for step in checked) > 1) == (multiple > 1)

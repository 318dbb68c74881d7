import json

import pytest

from oneloop import evaluate
from oneloop.models.hf.scratch import byte_tokenizer
from tests.support import plain
from tests.support.models import write_model
from tests.support.on_vllm import EAGER, VLLM, gaps
from tests.support.ranks import Ranks
from tests.support.runs import read_jsonl, reward
from tests.support.tasks import RELAY

pytestmark = pytest.mark.vllm


def test_the_three_distillation_objectives(trial, tiny, tmp_path):
    teacher = write_model(tmp_path / "teacher", "gpt2", tokenizer=byte_tokenizer(["ello", "is"]))
    objectives = {
        "self_distill": {},
        "distill": {"teacher": {"path": teacher}, "seq_kd": 0.5, "on_policy_fraction": 0.7},
        "routed": {"mode": "rlsd", "per_completion_opsd": True},
    }
    phases = [{"name": name, "objective": {"name": name} | options} for name, options in objectives.items()]
    run = trial(VLLM, reward("by_prompt"), {"phases": phases, "train": {"steps": 3}}, model=tiny("wide"))
    assert run.run(world=2, env=EAGER).output.count("engine vllm") == 3
    for name in objectives:
        assert [line["loss/distill"] > 0 for line in run.metrics(name)] == [True] * 3
        assert max(gaps(run, name)) < 1e-3


@pytest.mark.parametrize(("lora", "world"), [(None, 1), ({"rank": 4}, 2)], ids=["separate", "adapters"])
def test_agents_with_each_kind_of_sharing(trial, tiny, lora, world):
    phases = [{"name": "shared", "rollout": {"sharing": "shared"}}, {"name": "own", "model": {"lora": lora}}]
    run = trial(VLLM, RELAY, {"phases": phases, "train": {"steps": 3}}, model=tiny("wide")).run(world=world, env=EAGER)
    assert max(gaps(run, "shared")) < 1e-3
    for line in run.metrics("own"):
        assert max(line[f"agent_{agent}/rollout/logprob_gap"] for agent in (0, 1)) < 1e-3


def vllm_alone(model, adapter, prompts, file):
    from vllm import LLM, SamplingParams
    from vllm.lora.request import LoRARequest

    llm = LLM(str(model), dtype="float32", enforce_eager=True, max_model_len=128, enable_lora=True)
    settings = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)
    prompts = [{"prompt_token_ids": ids} for ids in prompts]
    results = llm.generate(prompts, settings, lora_request=LoRARequest("adapter", 1, str(adapter)))
    file.write_text(json.dumps([list(result.outputs[0].token_ids) for result in results]))


def test_exports_load_in_vllm_and_answer_as_in_training(trial, tmp_path):
    """An adapter on top of a full-weight export, through vLLM's own loaders and through evaluate.py."""
    phases = [{"name": "full"}, {"name": "lora", "model": {"lora": {"rank": 8}}}]
    model = write_model(tmp_path / "model", "wide", padding_rows=0)
    run = trial({"phases": phases, "task": {"eval_file": "train.jsonl"}, "train": {"steps": 2}}, model=model).run()
    arguments = [str(run.config), f"model.path={run.out / 'lora/final'}", "--output", str(tmp_path / "scores")]
    Ranks(evaluate.main, [*arguments, f"rollout={json.dumps(VLLM['rollout'])}"], env=EAGER).wait().succeeded()
    results, samples = (
        json.loads((tmp_path / "scores/results.json").read_text()),
        read_jsonl(tmp_path / "scores/samples.jsonl"),
    )
    assert results["metrics"]["greedy"]["eval/reward"] == run.metrics("lora")[-1]["eval/reward"]
    base = plain.load(run.out / "full/final")
    assert any(
        plain.logits(base, s["prompt_ids"], s["completion_ids"]).argmax(-1).tolist() != s["completion_ids"]
        for s in samples
    )

    inputs = (run.out / "full/final", run.out / "lora/final", [s["prompt_ids"] for s in samples], tmp_path / "ids.json")
    Ranks(vllm_alone, *inputs, env=EAGER | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}).wait().succeeded()
    for sample, ids in zip(samples, json.loads((tmp_path / "ids.json").read_text()), strict=True):
        assert ids[: len(sample["completion_ids"])] == sample["completion_ids"]

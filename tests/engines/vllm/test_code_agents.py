import signal
import time

import pytest

from tests.support import code_task
from tests.support.on_vllm import EAGER, SMOLLM, VLLM
from tests.support.ranks import ROOT

pytestmark = pytest.mark.vllm


def test_two_smollm_agents_play_two_turns_of_humaneval_and_resume_after_a_kill(trial, public_data):
    problem = f"{public_data}/humaneval/HumanEval.jsonl.gz[53:54]"  # the shortest solution: add(x, y)
    settings = {
        "extends": ROOT / "configs/code_magrpo_two_turns.yaml",
        "model": {"lora": {"rank": 8}},
        "task": {"name": f"{code_task.__file__}:Restless", "train_file": problem, "eval_file": None},
        "rollout": {"group_size": 2, "max_new_tokens": 24, "max_prompt_tokens": 512},
        "train": {"steps": 2, "prompts_per_step": 1, "lr": 1e-3},
        "checkpoint": {"every": 1},
    }
    run = trial(VLLM, settings, model=SMOLLM)
    first = run.start(env=EAGER, record=False)
    try:
        deadline = time.monotonic() + 900
        while first.processes[0].is_alive() and not (run.out / "checkpoints/step-1").exists():
            assert time.monotonic() < deadline
            time.sleep(0.1)
    finally:
        first.signal(signal.SIGKILL)
    killed = first.wait()
    assert killed.codes == [-signal.SIGKILL], killed.output
    assert not (run.out / "finished.json").exists()

    output = run.start(env=EAGER, record=False).wait(900).succeeded().output
    assert "engine vllm" in output and "Resuming from" in output
    assert [(line["step"], line["rollout/turns"]) for line in run.metrics()] == [(1, 2), (2, 2)]
    for agent in (0, 1):
        gaps = [line[f"agent_{agent}/rollout/logprob_gap"] for line in run.metrics()]
        print(f"agent {agent} gaps:", gaps)
        assert max(gaps) < 1e-3
        assert all(line[f"agent_{agent}/grad_norm"] > 0 for line in run.metrics())
    helper, main = run.weights("final/agent_0"), run.weights("final/agent_1")
    moved = [name for name in helper if "lora_B" in name]  # these start at zero
    assert moved and all(
        helper[name].any() and main[name].any() and not helper[name].equal(main[name]) for name in moved
    )
    samples = [sample for step in (1, 2) for sample in run.samples(step)]
    print("share of samples that the sandbox ran:", sum(s["rewards"]["format"] for s in samples) / len(samples))
    assert any(sample["rewards"]["tests"] == 1 for sample in samples)
    assert all(("Feedback:" in sample["prompt"]) == sample["turn"] for sample in samples)

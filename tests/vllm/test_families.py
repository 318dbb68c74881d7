"""Each family as published, in the real vLLM: with full weights, and then under an adapter."""

import pytest

from tests.support.families import FAMILIES, write_family
from tests.vllm.conftest import EAGER, VLLM
from tests.vllm.test_engine import gaps

pytestmark = pytest.mark.vllm
PHASES = {"phases": [{"name": "full"}, {"name": "lora", "model": {"lora": {"rank": 8}}}], "train": {"steps": 2}}
S={"Cohere":{"sliding_window":512},"Nemotron-H":{"hybrid_override_pattern":"M*-M"}}

@pytest.mark.parametrize("name", FAMILIES)
def test_the_gap_after_an_update(trial, tmp_path, name):
    bf={"train":{"precision":"bf16"}} if name in ("Qwen3.5","Qwen3.5-MoE","Qwen3-Next") else {}
    run = trial(VLLM, PHASES, bf, model=write_family(tmp_path/"m",name,**S.get(name,{}))).run(env=EAGER)
    print(name, gaps(run, "full"), gaps(run, "lora"), [l for l in run.output.splitlines() if "engine vllm" in l][-1].split("|")[1])
    assert max(gaps(run, "full") + gaps(run, "lora")) < 1e-3

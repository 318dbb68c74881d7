"""Partial rollouts and kept sets on the real vLLM."""

import pytest

from tests.support import mixes
from tests.support.on_vllm import EAGER, VLLM, sync_only_once
from tests.support.runs import NO_EXPORT
from tests.support.stale import EVERY_STEP, Versions, in_flight, trained

pytestmark = pytest.mark.vllm


def say_what_moves():
    from oneloop.in_flight import pool

    samples_to_move = pool.samples_to_move

    def saying(*arguments):
        keys = samples_to_move(*arguments)
        print("<moved>" if keys else "", end="")
        return keys

    pool.samples_to_move = saying


def give_rank_0_a_queue():
    """Its scheduler runs two requests at once, as if its KV cache were full."""
    from oneloop.engines.vllm.vllm_engine import VllmEngine
    from oneloop.runtime import ranks

    prepare = VllmEngine.prepare

    def cramped(self, network):
        if ranks.is_rank0():
            self.llm.llm_engine.engine_core.engine_core.scheduler.max_num_active_reqs = 2
        prepare(self, network)

    VllmEngine.prepare = cramped


def test_two_engines_pause_resume_and_share_a_queue_under_top_p(trial, tiny):
    """A greedy evaluation runs between the steps, and prefills are cut into chunks."""
    chunks = {"rollout": {"vllm": {"args": {"max_num_batched_tokens": 48, "max_num_seqs": 16}}}}
    evaluated = {"task": {"eval_file": "train.jsonl"}, "eval": {"every": 2}}
    run = trial(VLLM, EVERY_STEP, in_flight(5, multiple=3, top_p=0.8), evaluated, chunks, model=tiny("wide"))
    run.run(world=2, env=EAGER, setup=[give_rank_0_a_queue, say_what_moves])
    Versions(run).assert_right(steps=range(1, 6), most_versions=3)
    assert "<moved>" in run.output
    assert sorted(line["example_id"] for line in trained(run)) == sorted(list(range(10)) * 4)


def test_ranks_that_share_an_engine_pause_replies_and_episodes_under_top_k(trial, caller):
    tasks = {"long": mixes.LONG | {"weight": 1, "stop": ["11", "23"]}, "box": mixes.BOX}
    layers = VLLM, EVERY_STEP, in_flight(4, multiple=3, top_k=5), {"rollout": {"vllm": {"tensor_parallel": 2}}}
    run = mixes.mix_trial(trial, tasks, *layers, model=caller(name="wide")).run(world=2, env=EAGER)
    Versions(run).assert_right(steps=range(1, 5), most_versions=2)


def test_a_skipped_sync_is_caught_among_stale_tokens(trial, tiny):
    run = trial(VLLM, NO_EXPORT, in_flight(4), model=tiny("wide"))
    run.attempt(setup=[sync_only_once], env=EAGER).refused("rollout/logprob_gap", "stale weights")
    assert len(run.metrics()) == 1

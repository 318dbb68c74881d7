"""`expert_edits` against an OpenAI-compatible server on loopback."""

import json

import pytest

from oneloop import UserError
from tests.support.code_task import ADDS_SEVEN, SQUARE, SQUARES, code_task, next_prompts, played, scripted
from tests.support.llm_server import LlmServer, Raw

EDITS = json.dumps({"aux": "Keep the square.", "main": "Add 1, not 7."})


@pytest.fixture
def expert(monkeypatch):
    """It gives `answers` first, where a `Raw` is an HTTP error, and then EDITS."""

    def chat(_):
        return server.answers.pop(0) if server.answers else f"Here:\n```json\n{EDITS}\n```"

    def fault(_):
        return server.answers.pop(0) if server.answers and isinstance(server.answers[0], Raw) else None

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with LlmServer(chat, fault=fault) as server:
        model, server.answers = {"base_url": server.url, "model": "wise", "retries": 0}, []
        server.external = lambda **more: {"mode": "expert_edits", "expert_model": model | more}
        yield server


def test_each_agent_trains_behind_the_edit_for_its_role(trial, tmp_path, expert):
    layer = scripted(tmp_path, [SQUARES], [ADDS_SEVEN, "No idea."], external=expert.external())
    run = trial(layer, {"rollout": {"turns": 2}, "train": {"prompts_per_step": 2}}).run()
    shown = {(s["turn"], s["agent"], "Keep the square." in s["prompt"], "Add 1," in s["prompt"]) for s in run.samples()}
    assert shown == {(0, 0, False, False), (0, 1, False, False), (1, 0, True, False), (1, 1, False, True)}
    assert run.metrics()[0]["grad_norm"] > 0
    _, *requests = expert.bodies  # behind the start-up check, one for each episode
    assert len(requests) == 2
    for request in requests:
        assert (request["model"], request["max_tokens"], request["temperature"]) == ("wise", 2048, 0.3)
        text = request["messages"][0]["content"]
        assert SQUARE["prompt"] in text and SQUARES in text and "assert" not in text


def test_one_agent_and_the_sampling_settings(tmp_path, expert):
    task = code_task(tmp_path, agents=1, external=expert.external(max_tokens=99, temperature=None))
    expert.answers = ['{"main": "Square it."}']
    assert "Feedback:\nSquare it.\n" in next_prompts(task, *played(task, ["def f(x):\n    return x"]))[0]
    request = expert.bodies[-1]
    assert request["max_tokens"] == 99 and "temperature" not in request
    assert "aux" not in request["messages"][0]["content"]


def test_a_reply_without_json_is_asked_for_three_times(tmp_path, expert, capsys):
    task = code_task(tmp_path, external=expert.external())
    (action,) = played(task, [SQUARES, ADDS_SEVEN])
    expert.answers = ["Hm."] * 2
    assert "Add 1, not 7." in next_prompts(task, action)[1]
    assert not capsys.readouterr().err
    expert.answers = ["Hm."] * 3
    assert "Feedback" not in next_prompts(task, action)[1]
    assert "Square/0 gets no edit" in capsys.readouterr().err


def test_a_failing_server_is_an_error_at_start_up_and_later(tmp_path, expert):
    expert.answers = [Raw(404)]
    with pytest.raises(UserError, match=r"task\.external\.expert_model: .* 404"):
        code_task(tmp_path, external=expert.external())
    task = code_task(tmp_path, external=expert.external())
    expert.answers = [Raw(500)]
    with pytest.raises(UserError, match=r"task\.external\.expert_model: .* 500"):
        next_prompts(task, *played(task, [SQUARES, ADDS_SEVEN]))

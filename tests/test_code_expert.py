"""`expert_edits` against an OpenAI-compatible server on loopback."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from oneloop import UserError
from tests.support.code_task import ADDS_SEVEN, SQUARE, SQUARES, code_task, next_prompts, played, scripted

EDITS = json.dumps({"aux": "Keep the square.", "main": "Add 1, not 7."})


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        server.requests.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        answer = server.answers.pop(0) if server.answers else f"Here:\n```json\n{EDITS}\n```"
        body = json.dumps({"choices": [{"message": {"role": "assistant", "content": answer}}]}).encode()
        self.send_response(answer if isinstance(answer, int) else 200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def expert(monkeypatch):
    """It gives `answers` first, where a number is an HTTP status, and then EDITS."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.answers = [], []
        model = {"base_url": f"http://127.0.0.1:{server.server_port}/v1", "model": "wise", "retries": 0}
        server.external = lambda **more: {"mode": "expert_edits", "expert_model": model | more}
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield server
        server.shutdown()


def test_each_agent_trains_behind_the_edit_for_its_role(trial, tmp_path, expert):
    layer = scripted(tmp_path, [SQUARES], [ADDS_SEVEN, "No idea."], external=expert.external())
    run = trial(layer, {"rollout": {"turns": 2}, "train": {"prompts_per_step": 2}}).run()
    shown = {(s["turn"], s["agent"], "Keep the square." in s["prompt"], "Add 1," in s["prompt"]) for s in run.samples()}
    assert shown == {(0, 0, False, False), (0, 1, False, False), (1, 0, True, False), (1, 1, False, True)}
    assert run.metrics()[0]["grad_norm"] > 0
    _, *requests = expert.requests  # behind the start-up check, one for each episode
    assert len(requests) == 2
    for request in requests:
        assert (request["model"], request["max_tokens"], request["temperature"]) == ("wise", 2048, 0.3)
        text = request["messages"][0]["content"]
        assert SQUARE["prompt"] in text and SQUARES in text and "assert" not in text


def test_one_agent_and_the_sampling_settings(tmp_path, expert):
    task = code_task(tmp_path, agents=1, external=expert.external(max_tokens=99, temperature=None))
    expert.answers = ['{"main": "Square it."}']
    assert "Feedback:\nSquare it.\n" in next_prompts(task, *played(task, ["def f(x):\n    return x"]))[0]
    request = expert.requests[-1]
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
    expert.answers = [404]
    with pytest.raises(UserError, match=r"task\.external\.expert_model: .* 404"):
        code_task(tmp_path, external=expert.external())
    task = code_task(tmp_path, external=expert.external())
    expert.answers = [500]
    with pytest.raises(UserError, match=r"task\.external\.expert_model: .* 500"):
        next_prompts(task, *played(task, [SQUARES, ADDS_SEVEN]))

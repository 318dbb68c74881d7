import json
import threading
from contextlib import closing

import pytest

from oneloop.configs.validate import validate
from oneloop.runtime.errors import UserError
from oneloop.runtime.llm_client import LlmClient, ServerConfig, ServerError, ServerUnavailable, Usage
from tests.support.llm_server import HANG, LlmServer, Raw

HELLO = [{"role": "user", "content": "hello"}]
SECRET = "sk-test-0123456789"


def echo(body):
    return body["messages"][-1]["content"].upper()


def client(server, **settings):
    return closing(LlmClient(ServerConfig(base_url=server.url, model="m", **{"backoff": 0.0} | settings), "expert"))


def in_turn(*faults):
    left = iter(faults)
    return lambda body: next(left, None)


def reply(content):
    return Raw(200, json.dumps({"choices": [{"message": {"content": content}}]}))


def test_it_survives_each_kind_of_fault():
    faults = [Raw(429), Raw(500), Raw(503, "<html>"), HANG, reply(""), reply(None), Raw(200, "{}"), Raw(200, "")]
    with LlmServer(echo, fault=in_turn(*faults)) as server, client(server, retries=20, timeout=1.0) as llm:
        assert llm.complete(HELLO) == "HELLO"
    assert llm.usage.retries == len(server.bodies) - 1 >= len(faults)


def test_waits_double_and_follow_retry_after():
    faults = in_turn(Raw(500), Raw(500), Raw(429, headers=(("retry-after", "30"),)), *[Raw(500)] * 9)
    with LlmServer(echo, fault=faults) as server, client(server, retries=6, backoff=2.0) as llm:
        waits = []
        llm._closed.wait = waits.append
        with pytest.raises(ServerError, match=r"expert: .* answered 500 .* last of 7 tries"):
            llm.complete(HELLO)
    assert len(server.bodies) == 7
    assert all(low <= wait <= 1.25 * low for wait, low in zip(waits, [2, 4, 30, 16, 32, 60], strict=True))


@pytest.mark.parametrize(("status", "kind"), [(400, ServerError), (401, ServerUnavailable), (404, ServerUnavailable)])
def test_a_refusal_is_not_retried_and_does_not_quote_the_key(monkeypatch, status, kind):
    monkeypatch.setenv("TEST_KEY", SECRET)
    refusal = Raw(status, json.dumps({"error": {"message": f"refused {SECRET}"}}))
    with (
        LlmServer(echo, fault=in_turn(refusal)) as server,
        client(server, api_key_env="TEST_KEY") as llm,
        pytest.raises(ServerError, match=r"refused \[key\]") as caught,
    ):
        llm.complete(HELLO)
    assert type(caught.value) is kind
    assert server.keys == {f"Bearer {SECRET}"}
    assert len(server.bodies) == 1


def test_replies_keep_their_order_and_concurrency_is_a_cap():
    three, lock, active, peaks = threading.Barrier(3), threading.Lock(), set(), []

    def chat(body):
        with lock:
            active.add(echo(body))
            peaks.append(len(active))
        three.wait(timeout=30)
        with lock:
            active.remove(echo(body))
        return echo(body)

    with LlmServer(chat) as server, client(server, concurrency=3, extra_body={"a": 1}) as llm:
        prompts = [[{"role": "user", "content": letter}] for letter in "abcdefghi"]
        assert llm.complete_all(prompts, max_tokens=5, extra_body={"b": 2}) == list("ABCDEFGHI")
    assert max(peaks) == 3
    assert llm.usage == Usage(requests=9, prompt_tokens=63, completion_tokens=18)
    assert {(body["model"], body["max_tokens"], body["a"], body["b"]) for body in server.bodies} == {("m", 5, 1, 2)}


def test_embeddings_keep_their_order_and_no_other_key_is_sent(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", SECRET)
    with (
        LlmServer(echo, lambda text: [float(text)], in_turn(Raw(200, '{"data": []}'))) as server,
        client(server) as llm,
    ):
        assert llm.embed([str(number) for number in range(100)]) == [[number] for number in range(100)]
    assert SECRET not in str(server.keys)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"api_key_env": SECRET}, "expert.api_key_env: must be the NAME"),
        ({"api_key_env": "TEST_UNSET"}, "TEST_UNSET is not set"),
        ({"api_key_env": "TEST_BROKEN"}, "TEST_BROKEN holds a space"),
        ({"base_url": f"http://me:{SECRET}@127.0.0.1/v1"}, "expert.base_url: must hold no password"),
        ({"base_url": "127.0.0.1:8000"}, "expert.base_url: must be an address"),
    ],
)
def test_mistakes_are_named_without_the_key(monkeypatch, settings, words):
    monkeypatch.setenv("TEST_BROKEN", f"{SECRET}\nmore")
    with pytest.raises(UserError, match=words) as caught:
        LlmClient(
            validate(ServerConfig, {"base_url": "http://127.0.0.1/v1", "model": "m"} | settings, "expert"), "expert"
        )
    assert SECRET not in str(caught.value)

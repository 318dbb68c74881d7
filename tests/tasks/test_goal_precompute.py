import itertools
import json
import random
import signal
import socket
import threading
from types import SimpleNamespace

import pytest

from oneloop.runtime.errors import UserError
from tests.support.goals import Pipeline, erratic_chat, messages, rows, served, vector
from tests.support.llm_server import HANG, LlmServer, Raw

CONVERSATIONS = rows(8, turns=2)
SECRET = "sk-test-0123456789"


def pipeline(folder, server, conversations=CONVERSATIONS, **settings):
    models = {"chat": served(server, **settings), "embedding": served(server, "embed", **settings), "workers": 3}
    return Pipeline(folder, conversations, {"precompute": models}).call("prepare")


def asked_about(server):
    return {prompt.split()[2] for prompt in server.prompts()}


def table_bytes(run):
    return [(run.out / name).read_bytes() for name in ("contexts.json", "contexts.meta.json")]


@pytest.fixture
def server():
    with LlmServer(erratic_chat, vector) as server:
        yield server


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    with LlmServer(erratic_chat, vector) as server:
        run = pipeline(tmp_path_factory.mktemp("unbroken"), server).call("precompute", "precompute.workers=1")
    run.requests = len(server.bodies)
    return run


def test_the_table_and_the_traces(unbroken):
    table = unbroken.read("contexts.json")
    assert list(table) == [f"c{number}:{turn}" for number in range(8) for turn in (1, 2)]
    stored = [json.loads(path.read_text()) for path in (unbroken.out / "traces").iterdir()]
    assert {f"{trace['id']}:{turn['turn']}": turn["context"] for trace in stored for turn in trace["turns"]} == table


@pytest.mark.processes
def test_killed_at_random_moments(tmp_path, server, unbroken):
    run, rng = pipeline(tmp_path, server), random.Random(0)
    journal = run.out / "shards/0-of-1/contexts.jsonl"
    for _ in range(3):
        due, fuse = threading.Event(), itertools.count(rng.randrange(8), -1)

        def fault(body, due=due, fuse=fuse):
            """Two workers ask about a third conversation once one is finished. The kill comes some requests later."""
            if len(asked_about(server)) > 2 and next(fuse) <= 0:
                due.set()
                return HANG

        server.bodies, server.fault, done = [], fault, set(run.finished_ids())
        process = run.start("precompute", "precompute.workers=2")
        while not due.wait(0.1) and process.processes[0].is_alive():
            pass
        process.signal(signal.SIGKILL)
        assert process.wait().codes == [-signal.SIGKILL]
        assert not asked_about(server) & done
        assert set(run.finished_ids()) >= done
        assert len(run.finished_ids()) > len(done)

    server.fault = lambda body: None
    server.bodies, done = [], set(run.finished_ids())
    with journal.open("a") as file:  # as a kill in the middle of a write leaves it
        file.write('{"version": 1, "id": "c7", "hash')
    run.call("precompute")
    assert asked_about(server) == {row["id"] for row in CONVERSATIONS} - done
    assert sorted(run.finished_ids()) == [row["id"] for row in CONVERSATIONS]
    assert table_bytes(run) == table_bytes(unbroken)


def test_a_faulty_server_gives_the_same_table(tmp_path, server, unbroken, capsys):
    empty = Raw(200, '{"choices": [{"message": {"content": ""}}], "data": []}')
    faults = itertools.chain([HANG], itertools.cycle([Raw(429), None, None, Raw(500), None, None, empty, None, None]))
    server.fault = lambda body: next(faults)
    run = pipeline(tmp_path, server, retries=30, timeout=1.5, backoff=0.0).call("precompute")
    assert table_bytes(run) == table_bytes(unbroken)
    assert len(server.bodies) > 1.4 * unbroken.requests
    shown = capsys.readouterr()
    assert "tokens in" in shown.err
    assert "retries" in shown.out


def test_conversations_run_in_parallel(tmp_path, server):
    together = threading.Barrier(3)

    def chat(body):
        if "trying to achieve" in body["messages"][0]["content"]:
            together.wait(timeout=30)
        return erratic_chat(body)

    server.chat = chat
    run = pipeline(tmp_path, server, rows(3, turns=1), retries=0).call("precompute", "precompute.traces=false")
    assert len(run.read("contexts.json")) == 3
    assert not (run.out / "traces").exists()


def test_shards_merge_into_the_same_table(tmp_path, server, unbroken):
    run = pipeline(tmp_path, server).call("precompute", "precompute={num_shards: 3, shard_index: 1}")
    assert asked_about(server) == {"c1", "c4", "c7"}
    with pytest.raises(UserError, match="5 of the 8 conversations: 'c0', 'c2', 'c3', 'c5', 'c6'"):
        run.call("merge")
    for index in (0, 1):  # the number of shards may change
        run.call("precompute", f"precompute={{num_shards: 2, shard_index: {index}}}")
    assert table_bytes(run.call("merge")) == table_bytes(unbroken)
    assert len(server.bodies) == unbroken.requests


def test_failures_are_listed_and_the_key_is_written_nowhere(tmp_path, server):
    refusal = Raw(400, json.dumps({"error": {"message": f"over the maximum context length, {SECRET}"}}))
    server.fault = lambda body: refusal if "c1 asks 2" in str(body) else None
    run = pipeline(tmp_path, server, rows(3, turns=2), api_key_env="TEST_KEY")
    outcome = run.start("precompute", env={"TEST_KEY": SECRET}).wait()
    outcome.refused("1 of 3 conversations failed", "conversation 'c1', turn 2", "maximum context length")
    assert list(run.read("shards/0-of-1/failed.json")) == ["c1"]
    assert list(run.read("contexts.json")) == ["c0:1", "c0:2", "c2:1", "c2:2"]
    assert server.keys == {f"Bearer {SECRET}"}
    assert SECRET not in outcome.output + "".join(p.read_text() for p in tmp_path.rglob("*") if p.is_file())

    with pytest.raises(UserError, match=r"precompute\.embedding\.server\.api_key_env: TEST_KEY is not set"):
        run.call("precompute")
    server.bodies, server.fault = [], lambda body: None
    run.call("precompute", "precompute.chat.server.api_key_env=null", "precompute.embedding.server.api_key_env=null")
    assert asked_about(server) == {"c1"}
    assert run.read("shards/0-of-1/failed.json") == {}


def test_an_unreachable_server_stops_the_run(tmp_path):
    with socket.socket() as closed:  # ours, and not listening
        closed.bind(("127.0.0.1", 0))
        run = pipeline(tmp_path, SimpleNamespace(url=f"http://127.0.0.1:{closed.getsockname()[1]}/v1"))
        with pytest.raises(UserError, match=r"7 were not tried:\n.*'c0', turn 1: precompute.chat.* cannot be reached"):
            run.call("precompute", "precompute.workers=1")


def test_other_settings_or_conversations_are_refused(tmp_path, server):
    name = "../x:1/é"  # an id is text, also in a trace's name
    run = pipeline(tmp_path, server, [{"id": name, "messages": messages("c", 1)}]).call("precompute")
    assert list(run.read("contexts.json")) == [f"{name}:1"]
    assert len(list((run.out / "traces").iterdir())) == 1
    for change in ("seed=1", "precompute.good.decay=0.5", "precompute.chat.server.model=other"):
        with pytest.raises(UserError, match=rf"'{name}' from other settings:\n  {change.partition('=')[0]}: "):
            run.call("precompute", change)
    server.bodies = []
    run.call("precompute", "precompute.chat.server.timeout=9", "precompute.good.attempts=9")
    assert not server.bodies

    (run.out / "train.json").write_text((run.out / "train.json").read_text().replace("asks", "begs"))
    for step in ("precompute", "merge"):
        with pytest.raises(UserError, match=f"other conversations: '{name}' has changed"):
            run.call(step)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ("precompute.chat=null", "precompute.chat: required"),
        ("precompute.chat.local=some/model", "precompute.chat: give `local` or `server`"),
        ("precompute.shard_index=1", "shard_index must be below num_shards"),
        ("precompute.good.decai=1", "precompute.good.decai: unknown key. Did you mean 'decay'"),
        ("precompute.chat.server.path=x", "precompute.chat.server.path: unknown key. Known: "),
        ("output_dir=/nonexistent", "Run `goal_contexts.py prepare` first"),
    ],
)
def test_mistakes_in_the_settings(unbroken, change, words):
    with pytest.raises(UserError, match=words):
        unbroken.call("precompute", change)

"""By default tools share no state, environments are closed, no process is left, and a result is text."""

import json
from decimal import Decimal
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from PIL import Image

from oneloop import UserError
from oneloop.data.chat.tool_calls import ToolCall, ToolCallParser
from oneloop.data.tool_values import tool_result_text
from oneloop.plan.prepare import prepare_run
from oneloop.settings.load import load_run
from tests.support.callers import call, episodes
from tests.support.calls import chat_of
from tests.support.runs import NO_EXPORT

FILE = '''
import asyncio, contextlib, io, os, pathlib, subprocess, threading, time
from PIL import Image
from tests.support.environments import Box

def log(text):
    with pathlib.Path(__file__).with_name("log.txt").open("a") as file:
        print(text, file=file)

def run(code: str) -> str:
    """Runs code.

    Args:
        code: The code.
    """
    with contextlib.redirect_stdout(buffer := io.StringIO()):
        time.sleep(0.002)
        exec(code)
        time.sleep(0.002)
    return buffer.getvalue()

WAITING = []
async def meet() -> str:
    """Returns once another call has begun too."""
    WAITING.append(None)
    while len(WAITING) < 2:
        await asyncio.sleep(0.01)
    return "met"

class Session(Box):
    def __init__(self):
        self.is_open, self.thread = True, threading.get_ident()
        log("opened")
    def close(self):
        assert self.is_open
        self.is_open = False
        log("closed" if threading.get_ident() == self.thread else "closed elsewhere")

class AsyncSession(Session):
    async def close(self):
        log("closed")

class BrokenSession(Session):
    def reset(self, number, **row):
        return super().reset(1 // (number - 2))

class Door(Box):
    def close(self, door: str = "front") -> str:
        """Closes a door.

        Args:
            door: Which.
        """

def all_open(environments, **_):
    return [float(environment.is_open) for environment in environments]

def down_on_rank_1(completions, **_):
    time.sleep(60 * (os.environ["RANK"] == "0"))
    raise ConnectionError("the grader is down")

def still_running(completions, **_):
    import psutil
    ids = pathlib.Path(__file__).with_name("log.txt").read_text().split()
    for _ in range(100):
        alive = [p for p in psutil.process_iter(["status"]) if str(p.pid) in ids and p.info["status"] != "zombie"]
        time.sleep(0.05 * bool(alive))
    return [len(alive)] * len(completions)

def start():
    log(subprocess.Popen(["sleep", "300"]).pid)
    log(subprocess.check_output("sleep 300 >/dev/null 2>&1 & echo $!", shell=True, text=True))

def hang() -> str:
    """Starts processes and hangs."""
    start()
    os.system(f"echo $$ >> {pathlib.Path(__file__).with_name('log.txt')}; exec sleep 300")

async def hang_async() -> str:
    """Starts processes and hangs."""
    log((await asyncio.create_subprocess_exec("sleep", "300")).pid)
    await asyncio.sleep(300)

class Shell(Box):
    def look(self, side: str) -> str:
        """In box 0 it hangs. In the others it starts a process, and later says whether that still runs.

        Args:
            side: Any.
        """
        time.sleep(60 * (self.number == 0))
        if not hasattr(self, "processes"):
            self.processes = [subprocess.Popen(["sleep", "300"], env=env) for env in (None, {"PATH": os.defpath})]
        return "running"
    def get_reward(self):
        return float(all(process.poll() is None for process in getattr(self, "processes", ())))

def leave() -> str:
    """Starts processes and returns."""
    start()

def draw() -> Image.Image:
    """Draws."""

class Unspeakable(Exception):
    def __str__(self):
        raise RuntimeError

def mumble() -> str:
    """Fails."""
    raise Unspeakable
'''


@pytest.fixture
def own(trial, caller):
    def written(task, calls=None, **rollout):
        layer = {"task": task, "rollout": {"turns": 3, "max_new_tokens": 4} | rollout}
        run = trial(NO_EXPORT, layer, model=caller(calls) if calls else caller())
        (run.folder / "own.py").write_text(FILE)
        return run

    return written


def logged(run):
    return [line for line in (run.folder / "log.txt").read_text().splitlines() if line]


def calls_and_results(run):
    for turns in episodes(run.samples()):
        messages = turns[-1]["messages"]
        calls = [own["function"] for message in messages[:-1] for own in message.get("tool_calls", ())]
        yield from zip(calls, [message["content"] for message in messages if message["role"] == "tool"], strict=True)


def test_each_call_of_a_tool_that_redirects_stdout_gets_its_own_output(own):
    run = own({"tools": ["own.py:run"]}, tuple(call("run", code=f"print({n})") for n in range(3)), group_size=32).run()
    pairs = [(function["arguments"]["code"], result) for function, result in calls_and_results(run)]
    assert len(pairs) > 10 and all(code == f"print({result.strip()})" for code, result in pairs)


def test_async_tools_run_at_once_by_default(own):
    run = own({"tools": ["own.py:meet"]}, (call("meet"),), tool_timeout_seconds=20).run()
    assert {result for _, result in calls_and_results(run)} == {"met"}


@pytest.mark.parametrize(("name", "concurrency"), [("Session", None), ("Session", 4), ("AsyncSession", None)])
def test_an_environment_is_closed_after_its_rewards_and_close_is_no_tool(own, name, concurrency):
    task = {"environment": f"own.py:{name}", "rewards": {"accuracy": "own.py:all_open"}}
    run = own(task, tool_concurrency=concurrency).run()
    assert sorted(logged(run)) == ["closed"] * 17 + ["opened"] * 17  # with the one that start-up looks at
    assert run.metrics()[0]["rewards/accuracy"] == 1 and "close" not in run.samples()[0]["prompt"]


def test_a_close_that_takes_arguments_is_a_tool(own):
    (spec,) = prepare_run(load_run(own({"environment": "own.py:Door"}).config))
    assert [tool["function"]["name"] for tool in spec.toolbox.environments[""].schemas] == ["close", "look"]


@pytest.mark.processes
def test_environments_are_closed_when_the_run_fails(own):
    run = own({"environment": "own.py:BrokenSession"})
    run.attempt().refused("BrokenSession.reset")
    assert logged(run).count("opened") == logged(run).count("closed") > 2

    run = own({"environment": "own.py:Session", "rewards": {"accuracy": "own.py:down_on_rank_1"}})
    run.attempt(world=2).refused("the grader is down")
    assert logged(run).count("opened") == len(logged(run)) / 2 > 8


@pytest.mark.processes
@pytest.mark.parametrize(("tool", "concurrency"), [("hang", None), ("hang", 8), ("hang_async", None)])
def test_a_late_calls_processes_end_with_it(own, tool, concurrency):
    task = {"tools": [f"own.py:{tool}"], "rewards": {"accuracy": "own.py:still_running"}}
    run = own(task, (call(tool),), tool_timeout_seconds=0.3, tool_concurrency=concurrency, turns=2, group_size=2)
    (metrics,) = run.run("train.prompts_per_step=2", env={"NEW": "process"}).metrics()
    assert metrics["tools/errors/timeout"] > 0 and logged(run) and metrics["rewards/accuracy"] == 0


@pytest.mark.processes
def test_a_late_call_ends_no_process_of_another_episode(own):
    run = own({"environment": "own.py:Shell"}, tool_timeout_seconds=0.2, turns=2, group_size=2, lock_step=True)
    (metrics,) = run.run("train.prompts_per_step=12", env={"NEW": "process"}).metrics()
    assert 0 < metrics["tools/errors/timeout"] < metrics["tools/calls"] and metrics["rewards/Shell"] == 1


@pytest.mark.processes
def test_no_process_of_a_tool_outlives_the_run(own):
    run = own({"tools": ["own.py:leave"]}, (call("leave"),), turns=2, group_size=2).run(env={"NEW": "process"})
    started = [process for process in psutil.process_iter() if str(process.pid) in logged(run)]
    _, alive = psutil.wait_procs(started, timeout=0.5)
    assert logged(run) and all(process.status() == psutil.STATUS_ZOMBIE for process in alive)


PICTURE = Image.new("RGB", (2, 2))


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (PICTURE, "an image"),
        ({"screenshot": [PICTURE]}, "an image"),
        ([{"type": "text", "text": "See."}, {"type": "image_url", "image_url": {"url": "a.png"}}], "`image_url`"),
        ("data:image/png;base64,AAAA", "data: URL"),
        (b"\x89PNG", "bytes"),
        ((number for number in range(3)), "class generator"),
        ([object()], "class object"),
        (SimpleNamespace(screenshot=PICTURE), "class Image"),
        (np.zeros((4, 4, 3)), "array"),
        (np.zeros((40, 40)), r"array of the shape \(40, 40\)"),
    ],
)
def test_a_result_that_is_not_text_is_refused_by_name(value, words):
    with pytest.raises(UserError, match=f"the tool look returned .*{words}"):
        tool_result_text(value, "look")


@pytest.mark.parametrize(
    "value",
    [
        7,
        None,
        {"type": "file", "source": "a.py"},
        [{"type": "video", "data": {"title": "x"}}],
        Decimal("0.10"),
        np.arange(3),
    ],
)
def test_plain_data_goes_through_str(value):
    assert tool_result_text(value, "look") == str(value)


def test_a_tool_that_is_declared_to_return_an_image_is_refused_before_weights_load(own):
    with pytest.raises(UserError, match="draw returns an image"):
        prepare_run(load_run(own({"tools": ["own.py:draw"]}).config))


def test_an_exception_that_cannot_be_printed_costs_its_call(own):
    run = own({"tools": ["own.py:mumble"]}, (call("mumble"),)).run()
    assert all("Unspeakable" in json.loads(result)["error"] for _, result in calls_and_results(run))
    assert run.metrics()[0]["tools/errors/raised"] > 0


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": ["string", "integer"]}, "3.10", "3.10"),
        ({"type": ["string", "integer"]}, "1,250", "1,250"),
        ({"type": ["string", "integer"]}, "007", "007"),
        ({"type": ["string", "integer"]}, "1_000", "1_000"),
        ({"type": ["string", "integer"]}, "true", "true"),
        ({"type": ["string", "integer"]}, '"7"', '"7"'),
        ({"type": ["string", "integer"]}, "12", 12),
        ({"type": ["string", "number"]}, "3.10", "3.10"),
        ({"type": ["string", "number"]}, "3.5", 3.5),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "42", "42"),
        ({"anyOf": [{"type": "string"}, {"type": "array"}]}, '["a"]', ["a"]),
        ({"type": "string", "nullable": True}, "None", None),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"type": "integer"}, "1,250", "1,250"),
        ({"type": "number"}, "3.10", 3.1),
    ],
)
def test_an_argument_that_is_written_as_text_reaches_the_tool_as_its_schema_says(reader, schema, text, value):
    tools = [{"type": "function", "function": {"name": "look", "parameters": {"properties": {"x": schema}}}}]
    written = f"<tool_call>\n<function=look>\n<parameter=x>\n{text}\n</parameter>\n</function>\n</tool_call>"
    assert repr(reader.read(written, tools)[1]) == repr([ToolCall("look", {"x": value})])


@pytest.fixture(scope="module")
def reader():
    return ToolCallParser(chat_of("qwen3_5_nothink"))

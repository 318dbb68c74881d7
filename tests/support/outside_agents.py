"""Agents for `task.agent`. Most use `openai` as its manual shows, and none knows of the trainer."""

import asyncio
import json
import subprocess
import sys
import time
import urllib.error
import urllib.request
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai

LOOK = {"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}
STOPS = ["12", "21", "34", "43", "11", "22"]
SYNC_CLIENT = openai.OpenAI(api_key="none", base_url="http://127.0.0.1:1", max_retries=0)  # Making one takes 25 ms.
ASYNC_CLIENT = openai.AsyncOpenAI(api_key="none", base_url="http://127.0.0.1:1")


def agent(name, turns=8, **settings):
    """A layer of a trial's config."""
    task = {"agent": {"function": f"{__file__}:{name}"} | settings, "rewards": {"accuracy": None}}
    return {"task": task, "rollout": {"turns": turns, "max_new_tokens": 8, "max_model_len": 400}}


def user(text):
    return {"role": "user", "content": text}


def noise(value):
    return zlib.crc32(repr(value).encode()) % 100 / 100


def asker(base_url, api_key, model):
    client = SYNC_CLIENT.with_options(base_url=base_url, api_key=api_key)
    return lambda messages, **more: client.chat.completions.create(model=model, messages=messages, **more).choices[0]


def talk(ask, messages, turns, number=0):
    """It answers each call, and after a reply without one it asks for more."""
    for _ in range(turns):
        reply = ask(messages, tools=[LOOK]).message
        messages.append(reply)
        for call in reply.tool_calls or ():
            side = json.loads(call.function.arguments)["side"]
            messages.append({"role": "tool", "tool_call_id": call.id, "content": f"{side}: {number}"})
        if not reply.tool_calls:
            messages.append(user("Go on."))
    return [message["content"] if isinstance(message, dict) else message.content for message in messages]


def loops(row, base_url, api_key, model):
    return noise(talk(asker(base_url, api_key, model), row["messages"], 3, row["number"]))


def twenty_turns(row, base_url, api_key, model):
    return noise(talk(asker(base_url, api_key, model), row["messages"], 20))


def leaves_the_reward(row, url, key, name):
    talk(asker(url, key, name), row["messages"], 2)


def never_stops(row, base_url, api_key, model):
    talk(asker(base_url, api_key, model), row["messages"], 1000)


def summarises(row, base_url, api_key, model):
    ask, messages = asker(base_url, api_key, model), row["messages"]
    talk(ask, messages, 2, row["number"])
    summary = ask([user(f"Sum up: {messages[-1]['content']}")], temperature=0, top_p=0.5).message.content
    return noise(talk(ask, [user(row["prompt"]), user(f"So far: {summary}")], 2, row["number"]))


def side_by_side(row, base_url, api_key, model):
    """The main conversation has a turn, then three helpers have two each, and then it has one more."""
    ask, messages = asker(base_url, api_key, model), row["messages"]
    talk(ask, messages, 1)
    with ThreadPoolExecutor(3) as pool:
        reports = list(pool.map(lambda name: talk(ask, [user(f"Helper {name}: {row['prompt']}")], 2), "abc"))
    return noise(talk(ask, [*messages, user(f"Reports: {noise(reports)}")], 1))


async def on_pydantic_ai(row, base_url, api_key, model):
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    provider = OpenAIProvider(base_url=base_url, api_key=api_key)
    looker = Agent(OpenAIChatModel(model, provider=provider), instructions="Look first.", retries=8)

    @looker.tool_plain
    def look(side: str) -> str:
        """Reads the box's label."""
        return f"{side}: {row['number']}"

    async with looker:
        result = await looker.run(row["prompt"])
    return noise(result.output)


def post(base_url, api_key, body, path="/chat/completions"):
    """Returns the status and the JSON body. Bytes are sent as they are, and None makes a GET."""
    data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
    request = urllib.request.Request(base_url + path, data, {"Authorization": f"Bearer {api_key}"})
    try:
        with urllib.request.urlopen(request) as response:
            return response.status, json.load(response)
    except urllib.error.HTTPError as error:
        return error.code, json.load(error)


def bad_in_its_row(row, base_url, api_key, model):
    """The row's column `fault` says what it does wrong."""
    ask, fault = asker(base_url, api_key, model), row["fault"]
    if fault == "makes no call":
        return 1.0
    texts = talk(ask, row["messages"], 1)
    if fault == "raises":
        raise KeyError("no such parcel")
    if fault == "exits":
        sys.exit(3)
    if fault == "hangs in a child":
        subprocess.run(["sleep", "600"])
    while fault == "spins":
        time.sleep(0.001)
    while fault == "floods":
        post(base_url, api_key, {"messages": [user("Again")]})
    if fault == "sends a huge body":
        ask([user("x" * 5_000_000)])
    if fault == "sends a malformed body":
        ask([{"role": "nobody"}])
    return noise(texts)


async def bad_and_async(row, base_url, api_key, model):
    """Its episodes share a client. It blocks in a task that it has started."""
    client = ASYNC_CLIENT.with_options(base_url=base_url, api_key=api_key)

    async def use_tool():
        await asyncio.sleep(600 if row["fault"] == "hangs" else 0.1)
        while row["fault"] == "blocks":
            time.sleep(0.01)
        await asyncio.sleep(0.2)

    for _ in range(2):
        response = await client.chat.completions.create(model=model, messages=row["messages"])
        await asyncio.gather(use_tool())
    return noise(response.choices[0].message.content)


def returns_a_score(row, base_url, api_key, model):
    from oneloop import Score

    value = loops(row, base_url, api_key, model)
    return Score(2 * value, {"half": value}, metrics={"number": row.get("metric", row["number"])}, weights={"half": 2})


def leaves_a_trace(row, base_url, api_key, model):
    """It starts a process, notes that and the endpoint in a file, and then does as the row's `fault` says."""
    with subprocess.Popen(["sleep", "600"]) as child:
        with Path("traces").open("a") as file:
            file.write(f"{child.pid} {base_url}\n")
        if row["fault"] == "waits":
            child.wait()
        child.kill()
    if row["fault"] == "stops the run":
        return "good"
    return loops(row, base_url, api_key, model)


def counts_its_peers(row, base_url, api_key, model, running=[]):  # noqa: B006
    running.append(api_key)
    talk(asker(base_url, api_key, model), row["messages"], 2)
    count = len(running)
    running.remove(api_key)
    return count


def stops_at_pairs(row, base_url, api_key, model):
    return noise(asker(base_url, api_key, model)(row["messages"], stop=STOPS).message.content)


def too_few(row, client): ...


def seen(prompts, completions, completion_ids, log_extra, **_):
    log_extra("given", list(zip(prompts, completions, completion_ids, strict=True)))
    return [noise(ids) for ids in completion_ids]

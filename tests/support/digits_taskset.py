"""A verifiers taskset, with a harness that runs in this process. The stock ones download their packages."""

import itertools
import zlib

import openai
import verifiers.v1 as vf

__all__ = ["Digits", "TwoTurns"]


class DigitData(vf.TaskData):
    digit: str


class DigitTask(vf.Task[DigitData]):
    @vf.reward(weight=2.0)
    async def said(self, trace: vf.Trace) -> float:
        if self.data.digit == "4":
            raise ValueError("the grader is down")
        return float(self.data.digit in trace.last_reply)

    @vf.reward
    async def noise(self, trace: vf.Trace) -> float:
        return zlib.crc32(trace.last_reply.encode()) % 100 / 100

    @vf.metric
    async def turns(self, trace: vf.Trace) -> float:
        return trace.num_turns


class Digits(vf.Taskset[DigitTask, vf.TasksetConfig]):
    INFINITE = True

    def load(self):
        for number in itertools.count():
            yield DigitTask(DigitData(prompt=f"Say {number}.", digit=str(number)), self.config.task)


class TwoTurns(vf.Harness[vf.HarnessConfig]):
    EXECUTES_CODE = False
    NEEDS_CONTAINER = False

    async def launch(self, ctx, trace, runtime, endpoint, secret, mcp_urls, data):
        messages = [{"role": "user", "content": data.prompt}]
        async with openai.AsyncOpenAI(base_url=endpoint, api_key=secret) as client:
            for _ in range(2):
                response = await client.chat.completions.create(model=ctx.model, messages=messages)
                messages += [response.choices[0].message, {"role": "user", "content": "Again."}]
        return vf.ProgramResult(exit_code=0, stdout="", stderr="")

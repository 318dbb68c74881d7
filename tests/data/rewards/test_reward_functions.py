"""The built-in rewards, and how a user's own are called."""

import functools
import signal
import socketserver
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from oneloop import Sample, UserError
from oneloop.data.rewards import built_in
from tests.support.reward_tasks import CHAT, score, totals, write_task

OWN = {"timeout_seconds": 20}


@pytest.fixture
def build(tmp_path):
    return functools.partial(write_task, tmp_path)


def test_format_pattern():
    assert built_in.format_pattern(["<a>x\ny</a>", "<a>x"], pattern="<a>.*</a>") == [1, 0]


def test_math_answer_on_any_thread():
    arguments = [r"So $\boxed{0.5}$", r"$\boxed{3}$", "no idea", "1"], [r"\frac{1}{2}", "#### 2", "2", None]
    assert built_in.math_answer(*arguments) == [1, 0, 0, None]
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(built_in.math_answer, *arguments).result() == [1, 0, 0, None]


def test_math_answer_tells_its_own_failure_from_a_wrong_answer(build, monkeypatch):
    from math_verify.errors import TimeoutException

    def verify(*_, **__):
        raise TimeoutException

    task = build(maths={"function": "math_answer"})
    assert score(task, ["$2 + 2$", ""])[0].rewards == {"maths": 1}
    monkeypatch.setattr(sys.modules["math_verify"], "verify", verify)
    assert score(task, ["$2 + 2$", ""])[0].rewards == {"maths": None}


def test_the_reward_is_the_weighted_sum(build):
    task = build(
        number={"function": "final_number", "weight": 2},
        same={"function": "exact_match", "weight": 0.5, "args": {"ignore_case": True}},
        long={"function": "format_pattern", "weight": -0.25, "args": {"pattern": " "}},
        removed=None,
    )
    assert totals(task) == [2 - 0.25, 0.5]
    assert score(task)[1].rewards == {"number": None, "same": 1, "long": 0}


def test_a_think_block_that_the_prompt_opened_holds_no_answer(build):
    code = "def own(completion_answers): return [len(answer) for answer in completion_answers]"
    task = build(code, number={"function": "final_number"}, own=OWN)
    example = task.examples("train")[0]
    samples = [Sample(example, "", [], [], text, open_tag="<think>") for text in ("maybe 4", "5?</think> It is 4")]
    assert [result.rewards for result in task.score(samples)] == [{"number": 0, "own": 0}, {"number": 1, "own": 7}]


def test_a_reward_of_weight_0_grades_nothing(build):
    task = build(number={"function": "final_number"}, same={"function": "exact_match", "weight": 0})
    assert [result.graded for result in score(task)] == [True, False]


def test_functions_get_trls_arguments_and_may_give_feedback(build):
    code = """
        def everything(**given):
            assert callable(given.pop("log_metric")) and callable(given.pop("log_extra"))
            del given["trainer_state"]
            text = repr(sorted(given.items()))
            given["prompts"][1].append("changed")
            return [(1, text), None]

        def narrow(level, scale):
            return [{"reward": n * scale, "feedback": f"level {n}"} for n in level]
    """
    task = build(code, everything=OWN, narrow={"args": {"scale": 10}})
    expected = {
        "prompts": ["2+2?", CHAT],
        "completions": ["It is 4", [{"role": "assistant", "content": "yes"}]],
        "completion_ids": [[5, 6], [5, 6]],
        "completion": ["4", "Yes"],
        "level": [1, 2],
    }
    results = [(result.reward, result.feedback) for result in score(task)]
    assert results == [(11, f"{sorted(expected.items())}\nlevel 1"), (20, "level 2")]
    assert task.examples("train")[1].prompt == CHAT


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"function": "format_pattern", "args": {"pattern": "(a"}}, "not a regular expression"),
        ({"function": "format_pattern"}, "args.pattern must be"),
        ({"function": "exact_match", "args": {"ignorecase": True}}, "Did you mean 'ignore_case'"),
        ({"function": "exact_match", "args": {"ignore_case": "false"}}, "true or false"),
        ({"function": "exact_match"}, "needs 'completion'.* task.eval_file"),
        (OWN, "needs 'level'.* task.eval_file"),
        ({"args": {"other": 1}}, "takes no 'other'"),
    ],
)
def test_mistakes_are_refused_at_start_up(build, settings, message):
    with pytest.raises(UserError, match=f"task.rewards.mine.*{message}"):
        build("def mine(level): ...", held_out=[{"prompt": "?"}], mine=settings)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("def mine(): return ['1', 0]", "returned '1'"),
        ("def mine(): return [1e999, 0]", "returned inf"),
        ("def mine(): return [(1, 2), 0]", "Feedback is text"),
        ("def mine(): return 1", "a list of 2 values"),
        ("async def mine(): raise TimeoutError('the judge')", "raised TimeoutError: the judge\n.*mine.py:2"),
        ("async def mine(): raise SystemExit", "raised SystemExit"),
    ],
)
def test_bad_results_are_refused(build, code, message):
    with pytest.raises(UserError, match=f"task.rewards.mine.*{message}"):
        score(build(code, mine=OWN))


def test_async_functions_run_beside_each_other_and_beside_sync_ones(build):
    code = """
        all_three = threading.Barrier(3, timeout=10)

        def plain():
            all_three.wait()
            return [threading.current_thread() is threading.main_thread(), 0]

        async def first():
            await asyncio.to_thread(all_three.wait)
            return [10, 20]

        class Judge:
            async def __call__(self):
                await asyncio.to_thread(all_three.wait)
                return [100, 200]

        second = Judge()
        wrapped = lambda: asyncio.sleep(0, [1000, 2000])
    """
    assert totals(build(code, plain=OWN, first=OWN, second=OWN, wrapped=OWN)) == [1111, 2220]


def test_a_connection_lasts_across_steps(build):
    class Counter(socketserver.StreamRequestHandler):
        def handle(self):
            for number, _ in enumerate(self.rfile, 1):
                self.wfile.write(b"%d\n" % number)

    code = """
        streams = []

        async def judge(port):
            if not streams:
                streams.extend(await asyncio.open_connection("127.0.0.1", port))
            streams[1].write(b"?\\n")
            count = int(await streams[0].readline())
            if count == 3:
                streams[1].close()
            return [count, 0]
    """
    with socketserver.TCPServer(("127.0.0.1", 0), Counter) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        task = build(code, judge=OWN | {"args": {"port": server.server_address[1]}})
        assert [totals(task)[0] for _ in range(3)] == [1, 2, 3]


@pytest.mark.parametrize(
    "code",
    [
        "def slow(): threading.Event().wait()",
        "def slow():\n while True: pass",
        "def slow():\n try: time.sleep(1000)\n except: return [0, 0]",
        "def slow():\n try: time.sleep(1000)\n except: time.sleep(1000)",
        "async def slow(): await asyncio.Event().wait()",
        "async def slow():\n try: await asyncio.sleep(1000)\n except: return [0, 0]",
        "async def slow():\n time.sleep(0.2)\n return [0, 0]",
    ],
)
def test_a_time_out_is_an_error_and_never_a_reward(build, code):
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    with pytest.raises(UserError, match=r"task.rewards.slow did not finish within 0.05 s.*slow.timeout_seconds"):
        score(build(code, slow={"timeout_seconds": 0.05}))
    assert [signal.getsignal(number) for number in signal.valid_signals()] == handlers


def test_a_limit_counts_only_the_functions_own_time(build):
    code = "async def quick(): return [1, 2]\ndef slow(): return time.sleep(1.1) or [10, 20]"
    assert totals(build(code, slow={"timeout_seconds": None}, quick={"timeout_seconds": 1})) == [11, 22]


def test_a_time_out_on_one_rank_stops_the_trainer(trial, tmp_path):
    (file := tmp_path / "judge.py").write_text(
        "import asyncio, os\n"
        "async def judge(completions):\n"
        "    return await asyncio.sleep(1000 * int(os.environ['RANK']), [0] * len(completions))\n"
    )
    run = trial({"task": {"rewards": {"judge": {"function": f"{file}:judge", "timeout_seconds": 0.5}}}})
    run.attempt(world=2).refused("task.rewards.judge.timeout_seconds")

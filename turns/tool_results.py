"""From one call of a tool to the text that the model is shown."""

import copy
import functools
import inspect
from collections.abc import Generator
from dataclasses import dataclass, field
from typing import Any

from oneloop.data.chat.control_tokens import MAX_TEXT_BYTES, ControlTokens
from oneloop.data.chat.tool_calls import ToolCall
from oneloop.data.tool_values import as_text
from oneloop.data.toolbox import Functions, valid_text
from oneloop.records import Sample
from oneloop.runtime import ranks
from oneloop.runtime.errors import UserError, nearest, text_of
from oneloop.runtime.faults.time_limits import Limit, TimeLimit
from oneloop.runtime.faults.workers import Job
from oneloop.runtime.redaction import redact
from oneloop.settings import plugins
from oneloop.settings.schema import RolloutConfig

ERRORS = ("raised", "timeout", "unknown_tool", "bad_arguments", "unreadable")
USE = ("calls", "errors", *(f"errors/{kind}" for kind in ERRORS), "cut", "seconds")
CHARACTERS_PER_TOKEN = 8  # more than a text's mean, so that megabytes are not tokenized
Script = Generator[Job | Sample, Any, Any]  # yields a job for its outcome, or a blank turn for the model to write


@dataclass(frozen=True)
class _Failure:
    """Said once for each tool, since one with a bug of its own would otherwise only look hard to use."""

    tool: str
    is_late: bool
    text: str = field(compare=False)

    def __str__(self) -> str:
        key = " rollout.tool_timeout_seconds sets the limit." * self.is_late
        return f"warning: the tool {self.text}\nThe model is shown that, and tools/errors counts all such.{key}"


def result_of(call: ToolCall, functions: Functions, options: RolloutConfig, use: dict[str, float]) -> Script:
    """The kind of error, if any, and the text for the model. Whatever goes wrong costs this call alone."""
    if call.flaw:
        return "unreadable", f"The call cannot be read ({call.flaw})."
    if not (function := functions.get(call.name)):
        return "unknown_tool", f"There is no tool {call.name}. {nearest(call.name, functions)}"
    try:
        inspect.signature(function).bind(**call.arguments)
    except TypeError as error:
        return "bad_arguments", f"{call.name}: {error}"
    late = f"{call.name} did not finish within {(seconds := options.tool_timeout_seconds) or 0:g} s."
    way_out = "With rollout.tool_concurrency above 1, calls run on threads, and one that hangs is left behind."
    if (options.tool_concurrency or 1) > 1:
        way_out = "With rollout.tool_concurrency unset, a signal can interrupt most such calls."
    outcome = yield Job(
        functools.partial(function, **copy.deepcopy(call.arguments)),
        Limit(seconds, "rollout", late, way_out),
        then=functools.partial(as_text, tool=call.name),
        safe_at_once=getattr(getattr(function, "__self__", None), "safe_at_once", None),
    )
    use["seconds"] += outcome.seconds
    if (raised := outcome.error) is None:
        return None, outcome.value
    if isinstance(raised, UserError):  # its own way to stop the run
        raise raised
    is_late = isinstance(raised, TimeLimit)
    file = getattr(getattr(function, "__code__", None), "co_filename", "")
    said = late if is_late else f"{call.name} raised {plugins.blame(raised, file)}"
    ranks.print0_once(_Failure(call.name, is_late, said + about_threads(said, options)))
    return ("timeout", late) if is_late else ("raised", redact(text_of(raised)) or type(raised).__name__)


def shortened(control: ControlTokens, text: str, most: int, use: dict[str, float]) -> str:
    """Without as much of its middle as it takes to have at most so many tokens."""
    kept = min(len(text), most * CHARACTERS_PER_TOKEN, MAX_TEXT_BYTES // 8)
    while True:
        gap = f"\n[{len(text) - kept} characters cut]\n" * (kept < len(text))
        shown = valid_text(text[: kept - kept // 2] + gap + text[len(text) - kept // 2 :])
        size = len(shown.encode())
        if size <= most or (size := len(control.encode(control.as_text(shown, True), wholly=True))) <= most or not kept:
            use["cut"] += bool(gap)
            return shown
        kept = min(kept - 1, kept * most // size)


def about_threads(message: str, options: RolloutConfig) -> str:
    if "thread" in message.lower() and (options.tool_concurrency or 1) > 1:
        return "\nWith rollout.tool_concurrency unset, all plain calls run on the main thread."
    return ""

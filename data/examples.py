"""From the rows of a data file to examples: plain prompts, OpenAI's messages, ShareGPT, Alpaca and verl's columns."""

import functools
import math
from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import Any

from oneloop.data.files.sources import read_rows
from oneloop.data.files.table_rows import column_name
from oneloop.data.messages import from_text, spells_messages, to_messages, to_tools
from oneloop.records import Example, Message, Prompt
from oneloop.runtime.errors import UserError

PROMPT_COLUMNS = ("prompt", "messages", "conversations")
ALPACA = {"prompt": "instruction", "completion": "output"}
OVERRULED = "the last turn of the messages (`completion` stands in for it)"
NO_PROMPT: Any = object()
_plain = functools.lru_cache(maxsize=1024)(column_name)


class ExampleFile:
    """`columns` maps our names to the file's. Names match whatever their case and spacing."""

    def __init__(self, source: str, columns: Mapping[str, str], needs_prompt: bool = True) -> None:
        self.source, self.columns, self.needs_prompt = source, columns, needs_prompt
        self.missing, self.seen = dict(columns), dict[str, None]()
        self.unread: dict[str, set[str]] = {}  # columns that no prompt took, with the names that they go by
        headers = [*columns.values(), *PROMPT_COLUMNS, *ALPACA.values(), "completion"]
        self.examples = [self._example(origin, row) for origin, row in self._rows(headers)]
        if not self.examples:
            raise UserError(f"{source} is empty: it holds no example.")
        for ours in self.missing:
            raise self._no_column(source, ours)

    def _rows(self, headers: list[str]) -> Iterator[tuple[str, dict[str, Any]]]:
        return read_rows(self.source, headers)

    def _parse(
        self, value: Any, is_chat: bool, may_cut: bool, row: "Cells", origin: str
    ) -> tuple[Example, Message | None]:
        """The example without an answer, and the turn that its messages end in, if that is one."""
        prompt, last_turn = ("", None) if value is NO_PROMPT else _prompt(value, is_chat, may_cut, origin)
        return Example(prompt, None, row.values, origin), last_turn

    def _example(self, origin: str, given: dict[str, Any]) -> Example:
        row = Cells(given, self.columns)
        if not row.keys.keys() & PROMPT_COLUMNS and "instruction" in row.keys:
            row = Cells(given, {ours: t for ours, t in ALPACA.items() if ours not in row.keys} | dict(self.columns))
        if self.missing:
            self.missing = {ours: theirs for ours, theirs in self.missing.items() if ours not in row.sources}
            self._remember_names(given)
        wanted = [name for name in PROMPT_COLUMNS if name in self.columns] or PROMPT_COLUMNS
        present = [name for name in wanted if name in row.keys and name not in self.missing]
        if not (self.needs_prompt or any(row.peek(name) for name in present)):  # an environment's `reset` writes it
            value, is_chat, completion = NO_PROMPT, False, row.pop("completion")
        elif present:
            name = next((name for name in present if row.values[row.keys[name]] is not None), present[0])
            source = _plain(row.sources.get(name, name))
            value = _alpaca(row, name) if source == "instruction" else row.pop(name)
            row.read.add(row.keys[name])
            completion, is_chat = row.pop("completion"), name != "prompt" or source in PROMPT_COLUMNS[1:]
        else:
            self._remember_names(given)
            raise self._no_column(origin, wanted[0])

        example, last_turn = self._parse(value, is_chat, completion is None, row, origin)
        is_turn = not isinstance(example.prompt, str) and spells_messages(completion)
        if (turn := _completion(from_text(completion) if is_turn else completion, origin)) and last_turn:
            if turn["content"] != last_turn["content"]:
                self.unread[OVERRULED] = set()
            else:
                turn = last_turn | turn
        if turn := turn or last_turn:
            self._add_answer(example, turn, row)
        self._add_system_and_tools(example, row)
        for key, value in given.items():
            if key not in self.unread and value not in (None, "", []) and not (names := row.names_of(key)) & row.read:
                self.unread[key] = names
        return example

    def _add_answer(self, example: Example, turn: Message, row: "Cells") -> None:
        reply = {key: value for key, value in turn.items() if key not in ("role", "content")}
        if isinstance(reasoning := row.peek("reasoning_content"), str):
            reply = {"reasoning_content": reasoning} | reply
        example.completion = None if reply.get("tool_calls") and not turn["content"] else turn["content"]
        example.reply = reply or None

    def _add_system_and_tools(self, example: Example, row: "Cells") -> None:
        first = {} if isinstance(example.prompt, str) else example.prompt[0]
        if isinstance(system := row.peek("system"), str) and system.strip():
            if first.get("role") != "system" or first["content"] == system:
                example.system = row.take("system")
        for name in ("tools", "functions"):  # OpenAI's key, and its older one
            if not example.tools and (tools := to_tools(row.peek(name), example.origin)) is not None:
                example.tools = tools or None
                row.take(name)

    def _remember_names(self, row: dict[str, Any]) -> None:
        for key, value in row.items():
            inner = value if isinstance(value, dict) else {}
            self.seen |= dict.fromkeys([key, *(f"{key}.{name}" for name in inner)])

    def _no_column(self, origin: str, ours: str) -> UserError:
        theirs, names = self.columns.get(ours, ours), ", ".join(self.seen)
        return UserError(
            f"{origin}: no column '{theirs}'. It has {names:.300}. Set task.columns.{ours} to one of them."
        )


class Cells:
    """One row, with our names added to the file's, and a record of what has been read."""

    def __init__(self, given: dict[str, Any], columns: Mapping[str, str]) -> None:
        self.values, self.keys = dict(given), {_plain(key): key for key in given}
        self.sources: dict[str, str] = {}  # by our name, the file's column that holds it
        self.read: set[str] = set()
        for ours, theirs in columns.items():
            key, self.values[ours] = _look_up(given, theirs)
            if key is not None:
                self.sources[ours] = key
        self.keys |= {name: name for name in columns}

    def peek(self, name: str) -> Any:
        """A column that task.columns gives another name loses the meaning of its own."""
        key = self.keys.get(name)
        return None if key is None or (name not in self.sources and key in self.sources.values()) else self.values[key]

    def take(self, name: str) -> Any:
        if (value := self.peek(name)) is not None:
            self.read.add(self.keys[name])
        return value

    def pop(self, name: str) -> Any:
        return self.values.pop(self.keys.get(name, name), None)

    def names_of(self, key: str) -> set[str]:
        """As which the file's column is known."""
        names = {ours for ours, theirs in self.sources.items() if theirs == key}
        names |= set() if _plain(key) in self.sources else {key}
        is_answer = {"completion", "reasoning_content"} & set(map(_plain, names))
        return names | {"completion"} if is_answer else names


def _look_up(row: dict[str, Any], name: str) -> tuple[str | None, Any]:
    """The column and its value. `a.b` is a column of that name, or else the key `b` within the column `a`."""
    if (key := name if name in row else next((k for k in row if _plain(str(k)) == _plain(name)), None)) is not None:
        return key, row[key]
    outer, dot, inner = name.partition(".")
    key, value = _look_up(row, outer) if dot else (None, None)
    if isinstance(value := from_text(value), dict) and (found := _look_up(value, inner))[0] is not None:
        return key, found[1]
    return None, None


def _alpaca(row: Cells, name: str) -> Any:
    """The instruction, with the input behind it, and any `history` of [question, answer] pairs before it."""
    instruction = row.pop(name)
    if not isinstance(instruction, str | None):
        return instruction
    extra = _as_text(row.take("input")) if isinstance(row.peek("input"), str | int | float) else None
    text = "\n\n".join(part for part in (instruction, extra) if part and part.strip())
    history = from_text(row.peek("history"))
    if not isinstance(history, list) or not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in history):
        return text
    row.take("history")
    turns = [turn for pair in history for turn in zip(("user", "assistant"), pair, strict=True)]
    return [{"role": role, "content": said} for role, said in (*turns, ("user", text))] if turns and text else text


def _prompt(value: Any, is_chat: bool, may_cut: bool, origin: str) -> tuple[Prompt, Message | None]:
    """The prompt, and the answer where its messages end in one. An answer whose `weight` is 0 is none."""
    if value is None or (isinstance(value, str) and not value.strip()):
        raise UserError(f"{origin}: the prompt is empty. Fill it in, or remove the row.")
    if not (is_chat or isinstance(value, list) or spells_messages(value)):
        if not isinstance(value, str):
            raise UserError(f"{origin}: the prompt must be text or a list of messages, not {value!r:.80}.")
        return value, None
    messages, answer = to_messages(value, origin), None
    if messages[-1]["role"] == "assistant":
        wanted = [n for n, turn in enumerate(messages) if turn["role"] == "assistant" and turn.get("weight", 1)]
        place = wanted[-1] if may_cut and wanted and wanted[-1] > 0 else len(messages) - 1
        messages, answer = messages[:place], messages[place] if messages[place].get("weight", 1) else None
    if all(message["role"] == "assistant" for message in messages):
        raise UserError(f"{origin}: the messages hold no turn for the assistant to answer.")
    return messages, answer


def _as_text(value: str | float | Decimal | None) -> str | None:
    if isinstance(value, str | None):
        return value
    if isinstance(value, float) and math.isnan(value):  # how pandas writes a missing value
        return None
    return str(value).lower() if isinstance(value, bool) else format(Decimal(str(value)), "f")


def _completion(value: Any, origin: str) -> Message | None:
    match value:
        case None | str() | int() | float() | Decimal():
            return None if (text := _as_text(value)) is None else {"content": text}
        case [str() | int() | float() as only]:  # verl's ground truth can be a list
            return _completion(only, origin)
        case [dict() as turn] | ({"role": _} as turn):
            (message,) = to_messages([turn], origin)
            if message["role"] == "assistant":
                return message if message.get("weight", 1) else None
    raise UserError(
        f"{origin}: the completion must be text, a number or one assistant turn, not {value!r:.80}. "
        "A reward function of your own can read any value under another name."
    )

"""The conversations of one episode, as a tree of turns. It gives each request its token ids.

A request that repeats an earlier request and its reply, and then goes on, continues that turn. Its prompt is that
turn's exact token ids and what the chat template writes for the new messages. Any other request is tokenized anew, and
begins a branch. Either way, only a turn's own completion is trained on.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from oneloop.data.chat.between_turns import ids_between_turns
from oneloop.data.chat.chat_format import pending_sample
from oneloop.data.chat.control_tokens import TextTooLong
from oneloop.data.chat.tool_calls import split_reasoning
from oneloop.plan.phase_spec import PhaseSpec
from oneloop.records import ExampleState, Message, Sample, Tools
from oneloop.runtime.ranks import derive_seed
from oneloop.turns.endpoint.openai_format import context_error
from oneloop.turns.responder import next_prompt_ids

MAX_CHARACTERS_PER_TOKEN = 32  # A request that would need longer tokens to fit is refused without being tokenized.


@dataclass(eq=False)
class Turn:
    """One request and the model's reply to it."""

    sample: Sample  # Its example has the request's tools.
    messages: list[Message]  # the conversation as the model sees it. The reply is appended when it is delivered.
    parent: "Turn | None"  # the turn that this one continues
    seed: int
    children: list["Turn"] = field(default_factory=list)


class Histories:
    """The turns of one episode whose replies the agent has been given."""

    def __init__(self, spec: PhaseSpec, episode: ExampleState) -> None:
        self.spec = spec
        self.episode = episode
        self.turns: list[Turn] = []  # in the order of their replies
        self.times_asked = Counter[int]()  # by the hash of a prompt

    def begin_turn(self, messages: list[Message], tools: Tools) -> Turn:
        """Return a new turn with the prompt for a request.

        Raises `ApiError` if the prompt fills the context, and `UserError` if the chat template refuses it.
        """
        spec = self.spec
        if len(repr((messages, tools))) > MAX_CHARACTERS_PER_TOKEN * spec.max_model_len:
            raise context_error(spec.max_model_len, None)
        example = replace(self.episode.example, tools=tools)
        parent = self._continued_turn(messages, tools)
        try:
            prompt_ids = self._ids_after(parent, messages[len(parent.messages) :]) if parent else None
            if parent and prompt_ids is not None:
                messages = [*parent.messages, *messages[len(parent.messages) :]]
            else:
                parent = None
                prompt_ids = np.array(spec.chat.encode_prompt(messages, example), np.int32)
        except TextTooLong:
            raise context_error(spec.max_model_len, None) from None
        if len(prompt_ids) > spec.later_prompt_limit:
            raise context_error(spec.max_model_len, len(prompt_ids))

        sample = pending_sample(spec.chat, spec.config.rollout, self.episode, list(messages), prompt_ids)
        sample.example = example
        # Requests that are made side by side arrive in any order, so the seed derives from the prompt.
        prompt_hash = derive_seed(prompt_ids.tobytes().hex())
        self.times_asked[prompt_hash] += 1
        return Turn(
            sample, messages, parent, derive_seed(self.episode.seed, prompt_hash, self.times_asked[prompt_hash])
        )

    def add(self, turn: Turn, reply: Message) -> None:
        """Record a turn whose reply the agent has been given, so that later requests can continue it."""
        turn.messages.append(reply)
        self.turns.append(turn)
        if turn.parent:
            turn.parent.children.append(turn)

    def depth_first(self) -> list[Turn]:
        """Return the turns so that each conversation is in one piece, and the one with the last reply comes last.

        Packing and the exchange between ranks then find each turn's history in the turn before it.
        """
        final_path = set(self.final_path())
        stack = _in_stack_order([turn for turn in self.turns if not turn.parent], final_path)
        ordered = []
        while stack:
            turn = stack.pop()
            ordered.append(turn)
            stack += _in_stack_order(turn.children, final_path)
        return ordered

    def final_path(self) -> list[Turn]:
        """Return the turns of the conversation that has the episode's last reply, from its first turn on."""
        path = [self.turns[-1]]
        while path[-1].parent:
            path.append(path[-1].parent)
        return path[::-1]

    def _continued_turn(self, messages: Sequence[Message], tools: Tools) -> Turn | None:
        """Return the turn with the longest conversation that these messages repeat, or None if there is none.

        Replies that were written side by side may differ only in their tokens. Their calls' ids tell them apart.
        """

        def preference(turn: Turn) -> tuple[int, bool]:
            reply_index = len(turn.messages) - 1
            return reply_index, _call_ids(messages[reply_index]) == _call_ids(turn.messages[reply_index])

        candidates = [
            turn
            for turn in reversed(self.turns)
            if len(turn.messages) <= len(messages) and turn.sample.example.tools == tools
        ]
        for turn in sorted(candidates, key=preference, reverse=True):
            if all(_repeats(messages[index], turn.messages[index]) for index in reversed(range(len(turn.messages)))):
                return turn
        return None

    def _ids_after(self, turn: Turn, new_messages: Sequence[Message]) -> np.ndarray | None:
        """Return the turn's ids and then those of the new messages, or None if the template cannot append them."""
        names = [call["function"]["name"] for call in turn.messages[-1].get("tool_calls", ())]
        for index, message in enumerate(new_messages[: len(names)]):
            if message["role"] == "tool":  # The results may come in another order than the calls.
                names[index] = message.get("name", names[index])
        last_id = turn.sample.stored.completion_ids[-1]
        new_ids = ids_between_turns(self.spec.chat, last_id, names, new_messages, turn.sample.example.tools)
        return None if new_ids is None else next_prompt_ids(turn.sample, new_ids)


def _in_stack_order(siblings: Sequence[Turn], final_path: set[Turn]) -> list[Turn]:
    """Sort turns that have one parent, so that the one to visit last is first. No timing affects this order."""
    return sorted(siblings, key=lambda turn: (turn in final_path, turn.seed), reverse=True)


def _repeats(sent: Message, known: Message) -> bool:
    """Whether a request's message is the known one, as a client would send it back.

    In an assistant's message, the client may have stripped the text, written the calls' JSON and ids anew, and dropped
    the reasoning or moved it into the text.
    """
    if sent["role"] != known["role"]:
        return False
    if sent["role"] != "assistant":
        return (sent["content"], sent.get("name")) == (known["content"], known.get("name"))
    if _functions(sent) != _functions(known):
        return False
    reasoning, content = sent.get("reasoning_content", ""), sent["content"]
    if content.strip() != known["content"].strip():
        reasoning, content = split_reasoning(content)
    has_same_reasoning = reasoning.strip() in ("", known.get("reasoning_content", "").strip())
    return has_same_reasoning and content.strip() == known["content"].strip()


def _functions(message: Message) -> list[dict[str, object]]:
    """Return the name and the parsed arguments of each of the message's calls."""
    return [call["function"] for call in message.get("tool_calls", ())]


def _call_ids(message: Message) -> list[str]:
    """Return the ids of the message's calls."""
    return [call["id"] for call in message.get("tool_calls", ())]

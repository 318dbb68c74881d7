"""The lines of a file of samples: one for each turn."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from oneloop.data.chat.chat_format import ChatFormat
from oneloop.records import Group, Pair, Row, Sample, pairs_of
from oneloop.runtime import redaction
from oneloop.settings.schema import Config


class _Trained(NamedTuple):
    """A turn's part of its row."""

    advantage: Any = None
    route: str | None = None
    for_teacher: Pair | None = None


def sample_records(
    groups: Sequence[Group], rows: Sequence[Row], chat: ChatFormat, config: Config
) -> list[dict[str, Any]]:
    trained = {id(turn): own for row in rows for turn, own in _by_turn(row)}
    is_team = config.rollout.agents * config.rollout.turns > 1
    records, spelled = [], dict[int, str]()  # a group's samples share their prompt's ids, and so its text
    numbers = defaultdict[int, Iterator[int]](itertools.count)  # in an evaluation each episode is a group of its own
    for group, sample in ((owner, member) for owner in groups for member in owner.samples):
        number = next(numbers[group.example_id])
        for turn in sample.turns or [sample]:
            own, score, (prompt_ids, ids) = trained.get(id(turn), _Trained()), sample.score, turn.stored.pair
            if id(prompt_ids) not in spelled:
                spelled[id(prompt_ids)] = chat.tokenizer.decode(chat.stock_ids(prompt_ids))
            where_they_apply = {
                "agent": turn.agent if is_team and not sample.turns else None,
                "episode": number if sample.turns else None,
                "turn": turn.turn if is_team or sample.turns else None,
                "turn_reward": turn.reward if sample.turns and turn.graded else None,
                "images": group.example.images,
                "route": own.route,
                "feedback": score and score.feedback,
                "extra": score and score.extra,
                "teacher_prompt_ids": own.for_teacher and chat.stock_ids(own.for_teacher[0]),
                "teacher_completion_ids": own.for_teacher and turn.alignment and turn.alignment.ids,
            }
            record = {
                "example_id": group.example_id,
                "prompt": spelled[id(prompt_ids)],
                "completion": turn.text,
                "reward": sample.reward if sample.graded else None,
                "rewards": score.rewards if score else {},
                "advantage": own.advantage,
                "truncated": turn.truncated,
                "author": sample.author,
                "info": group.example.info,
                "prompt_ids": chat.stock_ids(prompt_ids),
                "completion_ids": ids,
                "logprobs": turn.stored.logprobs,
            }
            record |= {key: value for key, value in where_they_apply.items() if value is not None}
            records.append(_without_ids_of_secrets(record, chat) if redaction.registered() else record)
        if sample.turns:
            records[-1] |= {"ended": sample.ended} | ({"messages": sample.messages} if sample.messages else {})
    return records


def _without_ids_of_secrets(record: dict[str, Any], chat: ChatFormat) -> dict[str, Any]:
    """The logs redact text, and token ids would spell the secret all the same."""
    texts = {"prompt_ids": record["prompt"], "completion_ids": record["completion"]}
    if "teacher_completion_ids" in record:
        texts["teacher_completion_ids"] = record["completion"]
    if "teacher_prompt_ids" in record:  # The teacher may have a larger vocabulary.
        vocabulary = len(chat.tokenizer)
        known_ids = [token for token in record["teacher_prompt_ids"] if token < vocabulary]
        texts["teacher_prompt_ids"] = record["prompt"] + chat.spell(known_ids)
    return record | {key: None for key, text in texts.items() if redaction.holds_secret(text)}


def _by_turn(row: Row) -> Iterator[tuple[Sample, _Trained]]:
    start, advantage = 0, row.advantage
    pairs = iter(pairs_of(row.teacher_input.ids) if row.teacher_input else ())
    for turn in row.sample.turns or [row.sample]:
        own = advantage if advantage is None or isinstance(advantage, float) else advantage[start : start + turn.length]
        yield turn, _Trained(own, row.route, next(pairs, None))
        start += turn.length

"""What flows through a step: examples become groups of scored samples, and groups become rows."""

import copy
from array import array
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from oneloop.id_lists import OWN_PROMPT, USERS_PROMPT, list_when_read
from oneloop.thinking import answer_of

Message = dict[str, Any]
Prompt = str | list[Message]
Tools = list[dict[str, Any]] | None  # JSON schemas
Author = Literal["student", "reference", "teacher"]
Placement = Literal["user", "system_first", "system_before_user", "system_after_user"]
PerToken = float | Sequence[float]  # one number for all of a completion's tokens, or one for each. Arrays will do.
Pair = tuple[Sequence[int], Sequence[int]]  # prompt ids, completion ids
Ids = Pair | list[Pair]  # of a row. An episode has a pair for each turn.
Ending = Literal["reply", "done", "turns", "context", "truncated"]
TERMS = ("policy", "cross_entropy", "distill", "entropy")
WHOLE_REWARD = "reward"  # where a config key names a reward: the weighted sum of all


@dataclass(slots=True)
class Example:
    """One problem. `completion` is its reference answer, and `origin` names it in error messages."""

    prompt: Prompt
    completion: str | None = None
    info: dict[str, Any] = field(default_factory=dict)
    origin: str = ""
    goals: str | None = None  # what `context: goals` shows the teacher
    system: str | None = field(default=None, kw_only=True)  # for a prompt without one, over `task.system_prompt`
    tools: Tools = field(default=None, kw_only=True)
    reply: Message | None = field(default=None, kw_only=True)  # the answer's other keys: reasoning, `tool_calls`
    images: Sequence[Any] | None = field(default=None, kw_only=True)  # for each `<image>` in the prompt, or before it

    @property
    def reference(self) -> Message | None:
        """The assistant's turn to train on, if there is one."""
        turn = (self.reply or {}) | {"role": "assistant", "content": self.completion or ""}
        return turn if turn["content"].strip() or turn.get("tool_calls") else None


@dataclass(slots=True)
class Score:
    """A task's verdict on one sample.

    `rewards` holds the named parts of `reward`, with None where one did not apply. Each entry of
    `metrics` is averaged over the samples that have it. `feedback` is text for a teacher. `done` ends the
    episode if this action is handed off, and `details` is anything picklable that a later turn's prompt needs.

    If nothing could grade the sample, `graded` is false, and the loop sets `reward` to its group's mean.
    """

    reward: float
    rewards: dict[str, float | None] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)
    feedback: str | None = None
    done: bool = False
    details: Any = None
    graded: bool = field(default=True, kw_only=True)
    failures: dict[str, str | None] | None = field(default=None, kw_only=True)  # why, for each reward that may fail
    weights: dict[str, float] | None = field(default=None, kw_only=True)  # of `rewards` in `reward`, where not 1
    extra: dict[str, Any] | None = field(default=None, kw_only=True)  # for the files of samples
    no_reference: Collection[str] = field(default=(), kw_only=True)  # rewards that can grade no sample of this row

    def value_of(self, name: str) -> float | None:
        """A named reward, or the whole reward under the name `reward`. None if it was not measured."""
        if name == WHOLE_REWARD and name not in self.rewards:
            return self.reward if self.graded else None
        return self.rewards.get(name)


class TrainerState(NamedTuple):
    """How far the phase was when a sample was drawn, under the names that TRL's reward functions read."""

    global_step: int = 0  # steps that were finished
    max_steps: int = 1
    epoch: float = 0.0


class Alignment(NamedTuple):
    """A completion in a teacher's tokens, cut into spans that both sides cover with the same bytes."""

    ids: Sequence[int]
    ends: Sequence[int]  # how many of the student's tokens are used up at the end of each span
    teacher_ends: Sequence[int]


@dataclass
class Sample:
    """One completion, with the exact ids that it was written behind.

    `completion_ids` and `logprobs` may be given as arrays, of 4 bytes a token. Each becomes a list when it is first
    read. Every rank holds every sample, so the loop reads `raw_ids`, `raw_logprobs` and `length`, which make none.

    A whole episode is one sample too. It has its first turn's prompt, the ids of all its `turns` end to end, and its
    last turn's text.
    """

    example: Example
    prompt: Prompt
    prompt_ids: list[int]
    completion_ids: list[int]
    text: str
    logprobs: list[float] | None = None  # the sampler's; None unless the student wrote it
    truncated: bool = False
    author: Author = "student"
    score: Score | None = None
    agent: int = 0
    turn: int = 0
    weight: float = 1.0  # its turn's, on every term
    alignment: Alignment | None = None  # if the teacher has another vocabulary
    example_id: int = field(default=0, kw_only=True)  # its group's
    open_tag: str = field(default="", kw_only=True)  # of a think block that the prompt left open
    opening: str = field(default="", kw_only=True)  # that tag and the space after it, if the chat template wrote them
    trainer_state: TrainerState = field(default=TrainerState(), kw_only=True)
    image_token_id: int | None = field(default=None, kw_only=True)  # if its phase has images
    turns: Sequence["Sample"] = field(default=(), kw_only=True)  # these are for an episode
    ended: Ending | None = field(default=None, kw_only=True)
    messages: list[Message] | None = field(default=None, kw_only=True)  # with tools: all that follows the prompt
    environment: Any = field(default=None, kw_only=True)  # while it is scored
    tool_use: dict[str, float] | None = field(default=None, kw_only=True)  # calls, errors and seconds

    def _stored(self, name: str) -> Any:
        return vars(self)[name] if name in vars(self) else getattr(self, name)  # a subclass may have slots

    @property
    def raw_ids(self) -> Sequence[int]:
        return self._stored("completion_ids")

    @property
    def ids(self) -> Ids:
        if self.turns:
            return [turn.pair for turn in self.turns]
        return self.prompt_ids if self.image_token_id is None else OWN_PROMPT.fget(self), self.raw_ids

    @property
    def pair(self) -> Pair:
        """As the loop has them. A turn's prompt may be a view of its episode's ids, and an image's are negative."""
        return self._stored("prompt_ids"), self.raw_ids

    @property
    def raw_logprobs(self) -> Sequence[float] | None:
        return self._stored("logprobs")

    @property
    def length(self) -> int:
        return len(self.raw_ids)

    @property
    def answer(self) -> str:
        """The text behind the thinking. It is empty if the thinking never ends."""
        return answer_of(self.open_tag + self.text)

    @property
    def whole_text(self) -> str:
        """The assistant's turn as the conversation has it, of which the chat template may have written the start."""
        return self.opening + self.text

    @property
    def graded(self) -> bool:
        return self.score is not None and self.score.graded

    @property
    def for_teacher(self) -> Alignment:
        each_token = range(1, self.length + 1)
        return self.alignment or Alignment(self.raw_ids, each_token, each_token)

    @property
    def reward(self) -> float:
        assert self.score is not None, "this sample has not been scored"
        return self.score.reward


Sample.completion_ids, Sample.logprobs = list_when_read("completion_ids"), list_when_read("logprobs")
Sample.prompt_ids = USERS_PROMPT


def joined(turns: Sequence[Sample]) -> Sample:
    """Turns as one sample."""
    whole, last = copy.copy(turns[0]), turns[-1]
    whole.turns, whole.text, whole.open_tag, whole.weight, whole.alignment = turns, last.text, last.open_tag, 1.0, None
    whole.opening, whole.truncated = last.opening, any(turn.truncated for turn in turns)
    ids, logprobs = array("i"), array("f")
    for turn in turns:
        ids.extend(turn.raw_ids)
        logprobs.extend(turn.raw_logprobs or ())
    vars(whole).update(completion_ids=ids, logprobs=logprobs or None)
    return whole


def as_messages(prompt: Prompt) -> list[Message]:
    """A new list."""
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)


def pairs_of(ids: Ids) -> list[Pair]:
    return ids if isinstance(ids, list) else [ids]


@dataclass(slots=True)
class JointAction:
    """One sample from each agent in one turn, behind the actions that the earlier turns handed off."""

    example: Example
    samples: list[Sample]
    history: tuple["JointAction", ...] = ()
    score: Score | None = None

    @property
    def texts(self) -> list[str]:
        return [sample.text for sample in self.samples]

    @property
    def graded(self) -> bool:
        return self.score is not None and self.score.graded

    @property
    def reward(self) -> float:
        assert self.score is not None, "this action has not been scored"
        return self.score.reward


@dataclass(slots=True)
class Group:
    """One agent's samples of one prompt. `example_id` is the example's place in the run's stream of examples."""

    example_id: int
    example: Example
    samples: list[Sample]
    reference: Sample | None = None  # the example's own answer, if the objective `needs_references`
    teacher_gain: float | None = None  # of the objective's `probe`: teacher's mean log-probability less sampler's

    @property
    def rewards(self) -> list[float]:
        """Of the samples that were graded."""
        return [sample.reward for sample in self.samples if sample.graded]


@dataclass(eq=False)
class Episode:
    """One example on its way through the turns: all of its group, or without a handoff one sample of it."""

    example_id: int
    example: Example
    seed: int
    trainer_state: TrainerState
    history: tuple[JointAction, ...] = ()  # the action that each turn handed off
    groups: list[Group] = field(default_factory=list)
    ended: Ending | None = None


def groups_of(episodes: Iterable[Episode]) -> list[Group]:
    return [group for episode in episodes for group in episode.groups]


def samples_of(groups: Iterable[Group]) -> list[Sample]:
    return [sample for group in groups for sample in group.samples]


def is_nonzero(value: Any) -> bool:
    return any(value) if _is_per_token(value) else bool(value)


def _is_per_token(value: Any) -> bool:
    return isinstance(value, Sequence) or getattr(value, "ndim", 0) > 0


@dataclass(slots=True)
class Term:
    """A row's part in one loss term: sum(weight * token loss) / (sum of `count` over the whole step)."""

    weight: PerToken
    count: float

    @property
    def active(self) -> bool:
        return is_nonzero(self.weight)

    def scaled(self, factor: float) -> "Term":
        weight: Any = self.weight
        return Term([factor * one for one in weight] if _is_per_token(weight) else factor * weight, self.count)


class Context(NamedTuple):
    """What a teacher is shown: `template` with `text`, cut to fit, in place of `{context}`. Without text, nothing."""

    text: str = ""
    template: str = "{context}"
    kinds: tuple[str, ...] = ()


class TeacherInput(NamedTuple):
    ids: Ids
    was_cut: bool  # whether the context lost its end


@dataclass(slots=True, eq=False)
class Row:
    """One sample as the trainer sees it. A term that is None neither trains nor counts."""

    sample: Sample
    policy: Term | None = None  # times the surrogate loss of `advantage`
    cross_entropy: Term | None = None
    distill: Term | None = None  # times the divergence from the teacher behind `context`
    advantage: PerToken | None = None
    context: Context | None = None
    route: str | None = None
    teacher_input: TeacherInput | None = None  # the loop builds it from `context`
    entropy: Term | None = field(default=None, kw_only=True)  # the loop adds it for `entropy_bonus`

    def trains(self, term: str) -> bool:
        if term == "distill":
            return self.is_distilled
        return (own := getattr(self, term)) is not None and own.active

    @property
    def active(self) -> bool:
        terms = (self.policy, self.cross_entropy, self.distill, self.entropy)
        return self.sample.weight != 0 and any(term and term.active for term in terms)

    @property
    def is_distilled(self) -> bool:
        return self.distill is not None and self.distill.active and len(self.sample.for_teacher.ends) > 0

    def is_taught(self, requested: Collection[str]) -> bool:
        """Whether a teacher reads it, given the inputs that the objective requests for every row."""
        if "teacher_logp" in requested or "divergence" in requested:
            return self.active and len(self.sample.for_teacher.ends) > 0
        return self.is_distilled

    @property
    def ids(self) -> Ids:
        return self.sample.ids

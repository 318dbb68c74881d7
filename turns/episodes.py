"""Whole episodes, as with tools, an agent or `rollout.handoff: none`. Each sample goes through its turns on its own.

One rank runs and scores an episode from start to end, since that rank has its KV cache and its environment. When all
episodes have ended, the ranks exchange them, and each episode becomes one `Sample` that holds its turns.
"""

import copy
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from oneloop.data import scoring
from oneloop.engines.engine import Engine, Request, Sampling, Stream
from oneloop.models.network import Network
from oneloop.models.packed.packing import runs_of_turns
from oneloop.plan.phase_spec import PhaseSpec
from oneloop.records import ExampleState, Group, JointAction, Sample, Score, Tools, join_turns, samples_of
from oneloop.runtime import ranks
from oneloop.runtime.errors import UserError
from oneloop.runtime.logs.metrics import Stopwatch, mean_by_key
from oneloop.runtime.ranks import derive_seed
from oneloop.turns.responder import Ready, run_turns
from oneloop.turns.task_turns import TaskTurns
from oneloop.turns.tool_results import hint_about_threads
from oneloop.turns.tool_turns import ToolEpisodeRecord, ToolTurns

if TYPE_CHECKING:
    from oneloop.turns.endpoint.agent_turns import AgentTurns

EPISODE_FIELDS = ("prompt", "score", "ended", "messages", "tool_use", "requests")  # These do not follow from its turns.


def run_groups_of_episodes(
    spec: PhaseSpec,
    network: Network,
    engine: Engine,
    timer: Stopwatch,
    examples: Sequence[ExampleState],
    sampling: Sampling,
) -> None:
    """Run and score `rollout.group_size` multi-turn episodes of each example. All ranks must call this.

    Each example's `groups` is set to one group, with one sample per episode. An episode that could not be graded gets
    the mean reward of its group.
    """
    group_size = spec.config.rollout.group_size
    episodes = [new_episode(example, index) for example in examples for index in range(group_size)]
    run_episodes(spec, network, engine, timer, episodes, sampling)
    for index, example in enumerate(examples):
        form_group(example, episodes[index * group_size : (index + 1) * group_size])


def new_episode(example: ExampleState, index: int) -> ExampleState:
    """Return the state of the example's episode with this index in its group, with a seed of its own."""
    seed = derive_seed(example.seed, "episode", index)
    return ExampleState(example.example_id, example.example, seed, example.trainer_state)


def form_group(example: ExampleState, episodes: Sequence[ExampleState]) -> None:
    """Set the example's `groups` to one group of these scored episodes. An ungraded one gets the mean reward."""
    samples = samples_of(episode.groups[0] for episode in episodes)
    scoring.give_ungraded_the_mean_reward(samples)
    example.groups = [Group(example.example_id, example.example, samples)]


def run_episodes(
    spec: PhaseSpec,
    network: Network,
    engine: Engine,
    timer: Stopwatch,
    episodes: Sequence[ExampleState],
    sampling: Sampling,
) -> None:
    """Sync the engine's weights, and run and score each multi-turn episode to its end. All ranks must call this.

    The ranks share the episodes out, and then exchange the results. So on every rank, each episode's `groups` ends up
    as one group of one sample, which holds all its turns.
    """
    with timer("sync"):
        engine.sync(network)
    local_samples: list[Sample] = []
    with engine.stream(network, sampling) as stream:
        for batch in _local_batches(episodes, engine):
            if spec.outside_agent:
                with start_endpoint(spec, network, engine, timer, sampling) as agent_turns:
                    local_samples += agent_turns.play(batch, stream)
                continue
            write = StreamWriter(spec, stream, timer, batch)
            if spec.toolbox:
                with ToolTurns(spec, timer) as tools:
                    run_turns(batch, write, tools)
                    with timer("score"):
                        local_samples += score_at_the_end(spec, tools.played)
            else:
                run_turns(batch, write, TaskTurns(spec, timer, is_scored=spec.has_rewards, on_all_ranks=False))
                local_samples += map(add_up_turn_scores, batch)
    exchange(episodes, local_samples, spec.max_model_len)


def start_endpoint(
    spec: PhaseSpec, network: Network, engine: Engine, timer: Stopwatch, sampling: Sampling
) -> "AgentTurns":
    """Start the endpoint for `task.agent`. It is imported only here, since its server library is an extra."""
    from oneloop.turns.endpoint.agent_turns import AgentTurns

    return AgentTurns(spec, network, sampling, timer, engine.max_batch_size)


def _local_batches(episodes: Sequence[ExampleState], engine: Engine) -> Iterator[list[ExampleState]]:
    """Yield this rank's share of the episodes, in batches of as many as its sampling engine can run at once.

    An example's episodes stay on one rank, so that they share their prompt, unless an engine would then have no work.
    Under tensor parallelism, only each engine's first rank gets any.
    """
    engine_index, rank_in_engine = divmod(ranks.rank(), engine.ranks_per_copy)
    if rank_in_engine > 0:
        return
    engine_count = ranks.world_size() // engine.ranks_per_copy
    groups = [list(group) for _, group in itertools.groupby(episodes, lambda episode: episode.example_id)]
    if len(groups) >= engine_count:
        local_groups = ranks.shard(groups, engine_index, engine_count)
    else:
        local_groups = [list(ranks.shard(episodes, engine_index, engine_count))]

    batch: list[ExampleState] = []
    for group in local_groups:
        if batch and len(batch) + len(group) > engine.max_concurrent_episodes:
            yield batch
            batch = []
        batch += group
        while len(batch) > engine.max_concurrent_episodes:
            yield batch[: engine.max_concurrent_episodes]
            batch = batch[engine.max_concurrent_episodes :]
    if batch:
        yield batch


class StreamWriter:
    """Has the engine write the turns of a batch of episodes. It is the `write` function of `run_turns`."""

    def __init__(self, spec: PhaseSpec, stream: Stream, timer: Stopwatch, batch: Sequence[ExampleState]) -> None:
        """Store the arguments, and give each episode its index in `batch` as the key of its requests to the engine."""
        self.spec = spec
        self.stream = stream
        self.timer = timer
        self.batch = batch
        self.keys = {episode: key for key, episode in enumerate(batch)}
        self.pending: dict[int, Sample] = {}  # the turns that the engine is writing, by their episodes' keys

    def __call__(self, ready: Ready) -> list[ExampleState]:
        """Submit these episodes' next prompts to the engine, and return the episodes whose completion has finished.

        Those may include episodes of earlier calls. Each finished completion is decoded, and appended to its episode's
        `groups` as a group of one sample. If `spec.in_lock_step` is set, this waits for all submitted prompts.
        """
        spec = self.spec
        requests = {}
        for episode, (sample,) in ready:
            key = self.keys[episode]
            requests[key] = turn_request(spec, episode, sample)
            self.pending[key] = sample
        with self.timer("sample"):
            finished = self.stream(requests)
            while spec.in_lock_step and len(finished) < len(self.pending):
                finished |= self.stream({})

        for key, completion in finished.items():
            turn = self.pending.pop(key).with_sampled_tokens(*completion)
            turn.text = spec.chat.decode(completion.ids)
            episode = self.batch[key]
            episode.groups.append(Group(episode.example_id, episode.example, [turn]))
        return [self.batch[key] for key in sorted(finished)]


def turn_request(spec: PhaseSpec, episode: ExampleState, turn: Sample) -> Request:
    """Return the engine's request for one turn of an episode. This also stores the turn's prompt ids as an array."""
    prompt_ids = np.asarray(turn.stored.prompt_ids, np.int32)
    turn.prompt_ids = prompt_ids
    max_new_tokens = min(spec.config.rollout.max_new_tokens, spec.max_model_len - len(prompt_ids))
    return Request(prompt_ids.tolist(), derive_seed(episode.seed, turn.turn), max_new_tokens)


def _as_one_sample(episode: ExampleState) -> Sample:
    """Join the turns of a finished episode into one sample, which also records why the episode ended."""
    sample = join_turns(samples_of(episode.groups))
    sample.ended = episode.ended
    return sample


def add_up_turn_scores(episode: ExampleState) -> Sample:
    """Return a finished episode as one sample, whose total and named rewards are the sums over its turns.

    An earlier turn without a grade adds nothing to the total. If the last turn has no grade, the episode has none. The
    feedback is the latest that any turn got. A metric is the last turn's, or else the mean over the turns.
    """
    sample = _as_one_sample(episode)
    scores = [turn.score for turn in sample.turns if turn.score]
    if not scores:
        return sample
    named_rewards: dict[str, float | None] = {}
    for name in dict.fromkeys(name for score in scores for name in score.rewards):
        values = [value for score in scores if (value := score.rewards.get(name)) is not None]
        named_rewards[name] = sum(values) if values else None
    sample.score = dataclasses.replace(
        scores[-1],
        reward=sum(score.reward for score in scores if score.graded),
        rewards=named_rewards,
        metrics=mean_by_key(score.metrics for score in scores) | scores[-1].metrics,
        feedback=next((score.feedback for score in reversed(scores) if score.feedback), None),
    )
    return sample


def score_at_the_end(spec: PhaseSpec, played: dict[ExampleState, ToolEpisodeRecord]) -> list[Sample]:
    """Join each finished tool-use episode into one sample, score it, and return the samples.

    The reward is the task's plus the environment's own. Each sample gets its messages and tool counts from `played`,
    and its environment only while the reward functions run. A note is printed if environments that make up their own
    problems gave all episodes the same prompt.
    """
    samples = [_as_one_sample(episode) for episode in played]
    for sample, record in zip(samples, played.values(), strict=True):
        sample.messages = record.messages
        sample.environment = record.environment
        sample.tool_use = record.tool_use

    task_scores = [Score(0.0, graded=False) for _ in samples]
    if spec.task.has_rewards:
        try:
            task_scores = scoring.checked_scores(
                spec.task, [JointAction(sample.example, [sample]) for sample in samples]
            )
        except UserError as error:
            raise UserError(f"{error}{hint_about_threads(str(error), spec.config.rollout)}") from None
    for sample, task_score, record in zip(samples, task_scores, played.values(), strict=True):
        if spec.has_rewards:
            sample.score = _with_environments_reward(task_score, record)
        sample.environment = None
    _note_if_all_prompts_are_equal(samples)
    return samples


def _with_environments_reward(score: Score, played: ToolEpisodeRecord) -> Score:
    """Return a copy of the task's score with the environment's reward, from `played`, added to its total and parts.

    The environment's reward alone makes the score graded, unless one of the task's reward functions failed. If the
    environment's `get_reward` failed, the score is ungraded.
    """
    earned = [reward for reward in played.rewards.values() if reward is not None]
    total = scoring.add_scores(score, Score(sum(earned), played.rewards, graded=bool(earned)))
    return dataclasses.replace(total, graded=total.graded and not played.reward_failed)


def _note_if_all_prompts_are_equal(samples: Sequence[Sample]) -> None:
    """Tell the user if an environment that makes up its own problems gave every episode the same one."""
    has_data = any(sample.example.prompt or sample.example.info for sample in samples)
    if len(samples) > 1 and not has_data and all(sample.prompt == samples[0].prompt for sample in samples):
        ranks.print0_once(
            "note: `reset` gave all episodes the same prompt. Each episode has a new instance, so a counter or a "
            "generator that __init__ sets up starts over every time. If problems should differ, keep it outside."
        )


class _PackedEpisode(NamedTuple):
    """An episode as it is sent between ranks. Turns that continue each other send the ids of their history once."""

    turns: list[Sample]  # without their examples and prompt ids
    prompt_lengths: list[int]
    histories: list[Sequence[int]]  # for each turn, ids that begin with its prompt
    fields: dict[str, Any]
    tools: list[Tools] | None  # for each turn of an outside agent, the tools of its request


def exchange(episodes: Sequence[ExampleState], local_samples: Sequence[Sample], max_tokens: int) -> None:
    """All-gather each rank's finished episodes, `local_samples`, into `episodes`. All ranks must call this.

    Each episode gets its sample as its only group and its only `history` entry, and its `ended` is set. `max_tokens`,
    the context window's size, only decides in how many pieces the data is sent.
    """
    pieces = ranks.pieces_for(len(episodes) * max_tokens)
    all_packed = ranks.unshard([_pack(sample) for sample in local_samples], pieces)
    for episode, packed in zip(episodes, all_packed, strict=True):
        for turn, length, history in zip(packed.turns, packed.prompt_lengths, packed.histories, strict=True):
            turn.example = episode.example
            turn.prompt_ids = history[:length]
        for turn, tools in zip(packed.turns, packed.tools or (), strict=False):
            turn.example = dataclasses.replace(episode.example, tools=tools)  # A teacher's prompt shows these too.
        sample = join_turns(packed.turns)
        for name, value in packed.fields.items():
            setattr(sample, name, value)
        for note in sample.requests.notes if sample.requests else ():
            ranks.print0_once(note)
        episode.groups = [Group(episode.example_id, episode.example, [sample])]
        episode.ended = sample.ended
        episode.history = (JointAction(episode.example, [sample], score=sample.score),)


def _pack(sample: Sample) -> _PackedEpisode:
    """Return a compact copy of an episode's sample for sending to other ranks.

    Its turns lose their example and prompt ids. Turns that continue each other share one sequence of ids instead, of
    which each turn's prompt is a prefix.
    """
    turns: list[Any] = [copy.copy(turn) for turn in sample.turns]
    for turn in turns:
        turn.example = None
        turn.prompt_ids = ()
    fields = {name: getattr(sample, name) for name in EPISODE_FIELDS}
    prompt_lengths = [len(turn.stored.prompt_ids) for turn in sample.turns]
    tools = [turn.example.tools for turn in sample.turns] if sample.requests else None
    return _PackedEpisode(turns, prompt_lengths, shared_histories(sample.turns), fields, tools)


def shared_histories(turns: Sequence[Sample]) -> list[Sequence[int]]:
    """Return, for each turn, ids that begin with its prompt. Turns that continue each other get the same object."""
    histories = []
    for continuing_turns in runs_of_turns([turn.stored.pair for turn in turns]):
        last_prompt_ids, _ = continuing_turns[-1]
        histories += [last_prompt_ids] * len(continuing_turns)  # pickle sends one object once.
    return histories

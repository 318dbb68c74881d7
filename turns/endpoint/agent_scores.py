"""Makes one scored sample of each of an agent's episodes."""

from array import array
from collections.abc import Sequence
from dataclasses import replace

from oneloop.data import scoring
from oneloop.data.chat.chat_format import pending_sample
from oneloop.plan.outside_agent import AGENT_KEY, AGENT_REWARD
from oneloop.plan.phase_spec import PhaseSpec
from oneloop.records import AgentRequests, ExampleState, JointAction, KeptSets, Sample, Score, join_turns
from oneloop.runtime.errors import Note
from oneloop.turns.endpoint.agent_runs import AgentRun


def score_runs(spec: PhaseSpec, runs: Sequence[AgentRun]) -> list[Sample]:
    """Return a sample for each ended run. Its reward is the agent's own plus that of the task's reward functions."""
    samples = {run: _as_sample(spec, run) for run in runs}
    sound_runs = [run for run in runs if not _has_failed(spec, run)]
    task_scores = [Score(0.0, graded=False) for _ in sound_runs]
    if spec.task.has_rewards and sound_runs:
        actions = [JointAction(samples[run].example, [samples[run]]) for run in sound_runs]
        task_scores = scoring.checked_scores(spec.task, actions)
    for run, task_score in zip(sound_runs, task_scores, strict=True):
        samples[run].score = _with_agents_score(task_score, run.score)

    for run, sample in samples.items():
        if sample.score is None:
            sample.score = _score_of_failure(spec, run)
        continued = sum(turn.parent is not None for turn in run.histories.turns)
        sample.requests = AgentRequests(len(run.histories.turns), continued, run.session.refused, tuple(run.notes))
    return list(samples.values())


def _has_failed(spec: PhaseSpec, run: AgentRun) -> bool:
    """Whether the episode cannot be scored as usual.

    Few agents catch the refusal at the limit on turns or context. The task's rewards then score what there is.
    """
    can_be_scored_anyway = run.limit_reached and run.histories.turns and spec.task.has_rewards
    return bool(run.failure and not can_be_scored_anyway)


def _as_sample(spec: PhaseSpec, run: AgentRun) -> Sample:
    """Join a run's turns into one sample. Its `messages` are those of the conversation that has the last reply."""
    episode = run.session.episode
    turns = [turn.sample for turn in run.histories.depth_first()] if run.histories.turns else [_blank(spec, episode)]
    for index, turn in enumerate(turns):
        turn.turn = index
        turn.trainer_state = episode.trainer_state
    sample = join_turns(turns)
    if run.histories.turns:
        path = run.histories.final_path()
        sample.prompt = path[0].sample.prompt
        sample.example = path[0].sample.example
        sample.messages = path[-1].messages[len(sample.prompt) :]
    sample.ended = run.limit_reached or ("failed" if run.failure else "done")
    return sample


def _blank(spec: PhaseSpec, episode: ExampleState) -> Sample:
    """Return the stand-in turn of an episode without a reply. It has one token, and the weight 0 in every loss."""
    ids = array("i", [spec.chat.end_id])
    kept_sets = KeptSets(ids, array("i", [1])) if spec.training_top_k else None
    turn = pending_sample(spec.chat, spec.config.rollout, episode, episode.example.prompt, ids.tolist())
    turn = turn.with_sampled_tokens(ids, array("f", [0.0]), False, kept_sets)
    turn.weight = 0.0
    return turn


def _with_agents_score(task_score: Score, own: Score | None) -> Score:
    """Return the task's score with the agent's own added. That alone grades an episode, unless a reward has failed."""
    score = replace(task_score, failures=(task_score.failures or {}) | {AGENT_REWARD: None})
    if own is None:
        return score
    has_failed_reward = any((task_score.failures or {}).values())
    return replace(
        score,
        reward=score.reward + own.reward,
        rewards=score.rewards | own.rewards,
        weights=(score.weights or {}) | (own.weights or {}),
        metrics=score.metrics | own.metrics,
        feedback="\n".join(filter(None, (score.feedback, own.feedback))) or None,
        extra=((score.extra or {}) | (own.extra or {})) or None,
        graded=score.graded or (own.graded and not has_failed_reward),
    )


def _score_of_failure(spec: PhaseSpec, run: AgentRun) -> Score:
    """Return the score of an episode whose agent has failed: `task.agent.failure_reward`, or else no grade."""
    assert spec.outside_agent and run.failure
    cause = f"{AGENT_KEY} {run.failure}"
    last_refusal = run.session.last_refusal
    if last_refusal and last_refusal[:60] not in cause:
        cause += f"\nThe endpoint's last refusal was: {last_refusal:.300}"
    unmeasured: dict[str, float | None] = dict.fromkeys(spec.task.reward_names)
    score = Score(0.0, unmeasured, extra={"failure": cause}, failures={AGENT_REWARD: cause}, graded=False)
    reward = spec.outside_agent.config.failure_reward
    if reward is None:
        return score
    run.note(Note(f"a failed episode gets {AGENT_KEY}.failure_reward, and ended/failed counts them.", cause))
    return replace(score, reward=reward, rewards=unmeasured | {AGENT_REWARD: reward}, failures=None, graded=True)

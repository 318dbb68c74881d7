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
    completed_runs = [run for run in runs if not run.failure]
    task_scores = [Score(0.0, graded=False) for _ in completed_runs]
    if spec.task.has_rewards and completed_runs:
        actions = [JointAction(samples[run].example, [samples[run]]) for run in completed_runs]
        task_scores = scoring.checked_scores(spec.task, actions)
    for run, task_score in zip(completed_runs, task_scores, strict=True):
        score = replace(task_score, failures=(task_score.failures or {}) | {AGENT_REWARD: None})
        samples[run].score = scoring.add_scores(score, run.score) if run.score else score

    for run, sample in samples.items():
        if sample.score is None:
            sample.score = _score_of_failure(spec, run)
        continued = sum(turn.parent is not None for turn in run.histories.turns)
        sample.requests = AgentRequests(len(run.histories.turns), continued, run.session.refused, tuple(run.notes))
    return list(samples.values())


def _as_sample(spec: PhaseSpec, run: AgentRun) -> Sample:
    """Join a run's turns into one sample. Its `messages` are those of the conversation that has the last reply."""
    episode = run.session.episode
    turns = (
        [turn.sample for turn in run.histories.depth_first()]
        if run.histories.turns
        else [_stand_in_turn(spec, episode)]
    )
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


def _stand_in_turn(spec: PhaseSpec, episode: ExampleState) -> Sample:
    """Return the stand-in turn of an episode without a reply. It has one token, and the weight 0 in every loss."""
    ids = array("i", [spec.chat.end_id])
    kept_sets = KeptSets(ids, array("i", [1])) if spec.training_top_k else None
    turn = pending_sample(spec.chat, spec.config.rollout, episode, episode.example.prompt, ids.tolist())
    turn = turn.with_sampled_tokens(ids, array("f", [0.0]), False, kept_sets)
    turn.weight = 0.0
    return turn


def _score_of_failure(spec: PhaseSpec, run: AgentRun) -> Score:
    """Return the score of an episode whose agent has failed: `task.agent.failure_reward`, or else no grade.

    An episode without a reply never gets a grade, since the model cannot have caused its failure.
    """
    assert spec.outside_agent and run.failure
    cause = f"{AGENT_KEY} {run.failure}"
    last_refusal = run.session.last_refusal
    if last_refusal and last_refusal[:60] not in cause:
        cause += f"\nThe endpoint's last refusal was: {last_refusal:.300}"
    unmeasured: dict[str, float | None] = dict.fromkeys(spec.task.reward_names)
    score = Score(0.0, unmeasured, extra={"failure": cause}, failures={AGENT_REWARD: cause}, graded=False)
    reward = spec.outside_agent.config.failure_reward
    if reward is None or not run.histories.turns:
        return score
    run.note(Note(f"an episode has failed, and gets {AGENT_KEY}.failure_reward.", cause))
    return replace(
        score, reward=reward, rewards=unmeasured | {AGENT_REWARD: reward}, failures={AGENT_REWARD: None}, graded=True
    )

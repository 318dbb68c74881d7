"""From examples to scored groups: turns, agents and handoff. One agent and one turn is the plain case.

Ranks share the sampling and the scoring, and all end with every group. Each turn is sampled behind a prompt of
its own and becomes rows of its own, so every trained token has exactly the context that it was sampled in.
"""

import dataclasses
import itertools
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from oneloop.engines.engine import Engine, Request, Sampling
from oneloop.loop import scoring
from oneloop.loop.engines import torch_engine
from oneloop.loop.job import Job
from oneloop.models.agents import Agents
from oneloop.models.network import Network
from oneloop.records import Author, Example, Group, JointAction, Prompt, Sample
from oneloop.runtime import ranks
from oneloop.runtime.logs import Metrics, Stopwatch
from oneloop.runtime.seeds import derive_seed


@dataclass
class Episode:
    """One example on its way through the turns."""

    example_id: int
    example: Example
    seed: int
    history: tuple[JointAction, ...] = ()  # the action that each turn handed off
    groups: list[Group] = field(default_factory=list)
    outgrown: bool = False  # its next prompt was over the limit


@dataclass
class Rollout:
    job: Job
    agents: Agents
    engine: Engine
    clock: Stopwatch
    teacher: Network | None = None

    def for_step(self, draw: Callable[[int], Mapping[int, Example]], step: int) -> tuple[list[Group], Metrics]:
        """A batch. With dynamic sampling, new examples take the place of those whose rewards are all equal."""
        config = self.job.config
        episodes = self.for_training(draw(config.train.prompts_per_step), step)
        metrics = {}
        if config.rollout.resample_rounds:
            rewards = [sample.reward for episode in episodes for group in episode.groups for sample in group.samples]
            metrics = {"reward/mean_before_resampling": fmean(rewards), "rollout/resampled": 0}
        for _ in range(config.rollout.resample_rounds):
            kept = [e for e in episodes if any(len({s.reward for s in group.samples}) > 1 for group in e.groups)]
            if missing := len(episodes) - len(kept):
                episodes = kept + self.for_training(draw(missing), step)
                metrics["rollout/resampled"] += missing
        if config.rollout.turns > 1:
            metrics["rollout/turns"] = fmean(len(episode.history) for episode in episodes)
            metrics["rollout/outgrown"] = fmean(episode.outgrown for episode in episodes)
        return [group for episode in episodes for group in episode.groups], metrics

    def for_training(self, examples: Mapping[int, Example], step: int) -> list[Episode]:
        """Each example's completions come from the author that the objective names."""
        config, objective = self.job.config, self.job.objective
        seed = derive_seed(config.seed, config.phase, step)
        episodes = [Episode(number, example, derive_seed(seed, number)) for number, example in examples.items()]
        sampling = self._sampling(config.rollout.temperature)
        for author in objective.authors:
            own = [episode for episode in episodes if objective.author(derive_seed(episode.seed, "author")) == author]
            self._play(own, author, 1 if author == "reference" else config.rollout.group_size, sampling)
        for sample in (sample for episode in episodes for group in episode.groups for sample in group.samples):
            scoring.penalize_length(sample, config.rollout)
        return episodes

    def for_evaluation(self, examples: Sequence[Example], samples: int, temperature: float) -> list[Episode]:
        """Each sample is an episode of its own, so that no handoff can choose among them by reward."""
        config = self.job.config
        episodes = [
            Episode(number, example, derive_seed(config.seed, "eval", number, copy))
            for number, example in enumerate(examples)
            for copy in range(samples)
        ]
        self._play(episodes, "student", 1, self._sampling(temperature, config.eval.top_p, config.eval.top_k))
        return episodes

    def _sampling(self, temperature: float, top_p: float = 1.0, top_k: int | None = None) -> Sampling:
        config = self.job.config
        stops = self.job.chat.stop_ids, tuple(config.task.stop)
        return Sampling(config.rollout.max_new_tokens, temperature, *stops, top_p, top_k)

    def _play(self, episodes: Sequence[Episode], author: Author, size: int, sampling: Sampling) -> None:
        """All episodes go through each turn as one batch."""
        options = self.job.config.rollout
        for turn in range(options.turns):
            ready = self._prompts(episodes, turn)
            episodes = [episode for episode, _ in ready]
            if not episodes:
                return
            for agent in range(options.agents):
                self._answer([(episode, blanks[agent]) for episode, blanks in ready], author, size, sampling)
            tables = [self._joint_actions(episode) for episode in episodes]
            if self.job.task.has_rewards and author == "student":
                with self.clock("score"):
                    scoring.score_actions(self.job, tables)
            episodes = [
                episode for episode, table in zip(episodes, tables, strict=True) if self._hand_off(episode, table)
            ]

    def _prompts(self, episodes: Sequence[Episode], turn: int) -> list[tuple[Episode, list[Sample]]]:
        """Each episode that can go on, with a sample per agent that has a prompt and no completion yet."""
        job = self.job
        own = [(episode.example, episode.history) for episode in ranks.shard(episodes)]
        with scoring.blamed_on_task(job, "prompt"):
            prompts: list[list[Prompt]] = list(job.task.prompts(own, job.config.rollout.agents)) if own else []
        encoded = [[(p, job.encode(p, example)) for p in row] for row, (example, _) in zip(prompts, own, strict=True)]
        weight = (job.config.rollout.turn_weights[turn:] or [1.0])[0]
        ready = []
        for episode, row in zip(episodes, ranks.unshard(encoded), strict=True):
            longest = max(len(ids) for _, ids in row)
            if turn == 0:
                job.check_length(longest, episode.example)
            if longest > job.prompt_limit:  # a model's own text made it so, which should not end the run
                episode.outgrown = True
                ranks.print0_once(
                    "warning: a later turn's prompt is over the limit, which ends its episode (rollout/outgrown)."
                )
                continue
            blanks = [
                Sample(episode.example, prompt, ids, [], "", agent=agent, turn=turn, weight=weight)
                for agent, (prompt, ids) in enumerate(row)
            ]
            ready.append((episode, blanks))
        return ready

    def _answer(self, blanks: Sequence[tuple[Episode, Sample]], author: Author, size: int, sampling: Sampling) -> None:
        """Add one agent's group to each episode."""
        tools = self.job.teaching
        if author == "reference":
            samples = [tools.reference(blank) for _, blank in blanks]
        else:
            slots = [(episode, blank, number) for episode, blank in blanks for number in range(size)]
            seeds = [derive_seed(episode.seed, blank.turn, blank.agent, number) for episode, blank, number in slots]
            write = self._student_writes if author == "student" else self._teacher_writes
            samples = list(write([blank for _, blank, _ in slots], seeds, sampling))
        for place, (episode, _) in enumerate(blanks):
            members = [sample for sample in samples[place * size : (place + 1) * size] if sample]
            episode.groups.append(Group(episode.example_id, episode.example, members))

    def _student_writes(self, blanks: Sequence[Sample], seeds: Sequence[int], sampling: Sampling) -> list[Sample]:
        requests = [Request(blank.prompt_ids, seed) for blank, seed in zip(blanks, seeds, strict=True)]
        with self.agents.acting(blanks[0].agent):
            with self.clock("sync"):
                self.engine.sync(self.agents.network)
            with self.clock("sample"):
                completions = self.engine.sample(self.agents.network, requests, sampling)
        return [
            dataclasses.replace(
                blank, completion_ids=ids, text=self.job.chat.decode(ids), logprobs=logprobs, truncated=cut
            )
            for blank, (ids, logprobs, cut) in zip(blanks, completions, strict=True)
        ]

    def _teacher_writes(self, blanks: Sequence[Sample], seeds: Sequence[int], sampling: Sampling) -> list[Sample]:
        """Always with the built-in engine, since vLLM holds the student."""
        tools = self.job.teaching
        assert self.teacher, "only a `model` teacher writes"
        requests = [Request(tools.chat.encode_prompt(b.prompt), seed) for b, seed in zip(blanks, seeds, strict=True)]
        self.engine.sleep()
        with self.clock("sample"):
            sampling = dataclasses.replace(sampling, stop_ids=tools.chat.stop_ids)
            completions = torch_engine(self.job.config).sample(self.teacher, requests, sampling)
        return [
            dataclasses.replace(
                blank,
                completion_ids=tools.student_ids(ids),
                text=tools.chat.decode(ids),
                truncated=cut,
                author="teacher",
            )
            for blank, (ids, _, cut) in zip(blanks, completions, strict=True)
        ]

    def _joint_actions(self, episode: Episode) -> list[JointAction]:
        options = self.job.config.rollout
        replies = [group.samples for group in episode.groups[-options.agents :]]
        combinations = itertools.product(*replies) if options.joint == "cross" else zip(*replies, strict=True)
        return [JointAction(episode.example, list(samples), episode.history) for samples in combinations]

    def _hand_off(self, episode: Episode, actions: Sequence[JointAction]) -> bool:
        """Choose the scored action that the next turn builds on. Returns whether there is a next turn."""
        options = self.job.config.rollout
        if options.handoff == "best":
            chosen = max(actions, key=lambda action: action.reward)
        else:
            chosen = random.Random(derive_seed(episode.seed, len(episode.history), "handoff")).choice(actions)
        episode.history += (chosen,)
        if chosen.score is None:
            return True
        is_solved = options.stop_reward is not None and fmean(a.reward for a in actions) >= options.stop_reward
        return not (chosen.score.done or is_solved)

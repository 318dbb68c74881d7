"""From examples to scored groups: turns, agents and tools. One agent and one turn is the plain case.

Ranks share the sampling and the scoring, and all end with every group. Each turn keeps the ids of the prompt
that it was sampled behind, so every trained token has exactly that context.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from oneloop.data import scoring
from oneloop.engines.engine import Engine, Request, Sampling
from oneloop.plan.phase_spec import PhaseSpec
from oneloop.records import Author, Episode, Example, Group, Sample, groups_of, samples_of
from oneloop.runtime import ranks
from oneloop.runtime.logs.metrics import Metrics, Stopwatch, mean_or_nan
from oneloop.runtime.ranks import derive_seed
from oneloop.turns import episodes as apart
from oneloop.turns import teacher_turns
from oneloop.turns.responder import Ready, Responder
from oneloop.turns.task_turns import TaskTurns
from oneloop.turns.tool_turns import ToolTurns
from oneloop.update.agents import Agents
from oneloop.update.teachers import Teacher


def play(episodes: Sequence[Episode], write: Callable[[Ready], Sequence[Episode]], world: Responder) -> None:
    """Turns of every kind. The model writes, and the world responds: a task with rewards and prompts, or tools.

    Either side may return only some of what it was given, and the rest later, so that neither waits for the other.
    """
    ready, writing = world.begin(episodes), 0
    while ready or writing or world.is_busy:
        answered = write(ready)
        writing += len(ready) - len(answered)
        ready = world.respond(answered, wait=not writing)


@dataclass
class Rollout:
    spec: PhaseSpec
    agents: Agents
    engine: Engine
    clock: Stopwatch
    teachers: Sequence[Teacher] = ()  # one for each set of weights

    def sample_and_score(self, draw: Callable[[int], Mapping[int, Example]], step: int) -> tuple[list[Group], Metrics]:
        """A batch. With dynamic sampling, new examples take the place of those whose rewards are all equal."""
        config, prefilled = self.spec.config, self.engine.prefilled
        episodes = self.for_training(draw(config.train.prompts_per_step), step, step - 1)
        metrics = {}
        if config.rollout.resample_rounds:
            mean = mean_or_nan(reward for group in groups_of(episodes) for reward in group.rewards)
            metrics = {"reward/mean_before_resampling": mean, "rollout/resampled": 0}
        for _ in range(config.rollout.resample_rounds):
            kept = [e for e in episodes if not all(map(scoring.needs_resampling, e.groups))]
            if not (missing := len(episodes) - len(kept)):
                break
            episodes = kept + self.for_training(draw(missing), step, step - 1)
            metrics["rollout/resampled"] += missing
        if config.rollout.has_episodes:
            metrics["tokens/prefilled"] = sum(ranks.all_gather(self.engine.prefilled - prefilled))
        elif config.rollout.turns > 1:
            metrics["rollout/turns"] = fmean(len(episode.history) for episode in episodes)
            metrics["rollout/outgrown"] = fmean(episode.ended == "context" for episode in episodes)
        return self.for_objective(episodes), metrics

    def for_training(self, examples: Mapping[int, Example], step: int, finished: int) -> list[Episode]:
        """Each example's completions come from the author that the objective names. `step` seeds them."""
        config, objective = self.spec.config, self.spec.objective
        seed, state = derive_seed(config.seed, config.phase, step), self.spec.trainer_state(finished)
        episodes = [Episode(number, example, derive_seed(seed, number), state) for number, example in examples.items()]
        sampling = self._sampling(config.rollout.temperature)
        for author in objective.authors:
            own = [episode for episode in episodes if objective.author(derive_seed(episode.seed, "author")) == author]
            if author == "student" and config.rollout.has_episodes:
                self._apart(parts := apart.split(own, config.rollout.group_size), sampling)
                apart.merge(own, parts)
            else:
                self._in_groups(own, author, 1 if author == "reference" else config.rollout.group_size, sampling)
        for sample in samples_of(groups_of(episodes)):
            scoring.penalize_length(sample, config.rollout)
        return episodes

    def for_objective(self, episodes: Sequence[Episode]) -> list[Group]:
        """The groups, with all that an objective needs of a tokenizer or a teacher. The engine goes to sleep."""
        self.engine.sleep()
        groups, objective = groups_of(episodes), self.spec.objective
        if objective.needs_references:
            for group, reference in zip(groups, self.spec.references([g.samples[0] for g in groups]), strict=True):
                group.reference = reference
        if teacher := self.spec.teacher:
            teacher.align(samples_of(groups))
            if probes := {row: group for group in groups if (row := objective.probe(group))}:
                teacher.add_inputs(list(probes))
                teacher_turns.measure_gains(self.spec, self.agents, self.teachers, probes)
        return groups

    def for_evaluation(
        self, examples: Sequence[Example], samples: int, temperature: float, finished: int = 0
    ) -> list[Episode]:
        """Each sample is an episode of its own, so that no handoff can choose among them by reward."""
        config, state = self.spec.config, self.spec.trainer_state(finished)
        episodes = [
            Episode(number, example, derive_seed(config.seed, "eval", number, copy), state)
            for number, example in enumerate(examples)
            for copy in range(samples)
        ]
        sampling = self._sampling(temperature, config.eval.top_p, config.eval.top_k)
        if config.rollout.has_episodes:
            self._apart(episodes, sampling)
        else:
            self._in_groups(episodes, "student", 1, sampling)
        return episodes

    def _sampling(self, temperature: float, top_p: float = 1.0, top_k: int | None = None) -> Sampling:
        config = self.spec.config
        stops = self.spec.chat.stop_ids, tuple(config.task.stop)
        return Sampling(config.rollout.max_new_tokens, temperature, *stops, top_p, top_k)

    def _in_groups(self, episodes: Sequence[Episode], author: Author, size: int, sampling: Sampling) -> None:
        """All ranks take all episodes through each turn as one batch."""
        options, is_student = self.spec.config.rollout, author == "student"

        def write(ready: Ready) -> list[Episode]:
            for agent in range(options.agents):
                self._answer([(episode, blanks[agent]) for episode, blanks in ready], author, size, sampling)
            return [episode for episode, _ in ready]

        turns, is_scored = options.turns if is_student else 1, is_student and self.spec.task.has_rewards
        play(episodes, write, TaskTurns(self.spec, self.clock, turns, is_scored))

    def _apart(self, episodes: Sequence[Episode], sampling: Sampling) -> None:
        """Without a handoff, each rank plays its own episodes, and waits for no other until all have ended."""
        spec, options, own = self.spec, self.spec.config.rollout, list[Sample]()
        with self.clock("sync"):
            self.engine.sync(self.agents.network)
        with self.engine.stream(self.agents.network, sampling) as stream:
            for batch in apart.own_batches(episodes, self.engine):
                write = apart.StreamWriter(spec, stream, self.clock, batch)
                if spec.toolbox:
                    with ToolTurns(spec, self.clock) as tools:
                        play(batch, write, tools)
                        with self.clock("score"):
                            own += apart.scored_at_the_end(spec, tools.played)
                else:
                    play(batch, write, TaskTurns(spec, self.clock, options.turns, spec.has_rewards, shared=False))
                    own += map(apart.with_turns_added_up, batch)
        apart.exchange(episodes, own, spec.max_model_len)

    def _answer(self, blanks: Sequence[tuple[Episode, Sample]], author: Author, size: int, sampling: Sampling) -> None:
        """Add one agent's group to each episode."""
        if author == "reference":
            samples = self.spec.references([blank for _, blank in blanks])
        else:
            slots = [(episode, blank, number) for episode, blank in blanks for number in range(size)]
            seeds = [derive_seed(episode.seed, blank.turn, blank.agent, number) for episode, blank, number in slots]
            write = self._student_writes if author == "student" else self._teacher_writes
            samples = list(write([blank for _, blank, _ in slots], seeds, sampling))
        for place, (episode, _) in enumerate(blanks):
            members = [sample for sample in samples[place * size : (place + 1) * size] if sample]
            episode.groups.append(Group(episode.example_id, episode.example, members))

    def _student_writes(self, blanks: Sequence[Sample], seeds: Sequence[int], sampling: Sampling) -> list[Sample]:
        requests = [Request(blank.stored.prompt_ids, seed) for blank, seed in zip(blanks, seeds, strict=True)]
        with self.agents.acting(blanks[0].agent):
            with self.clock("sync"):  # for where train.py's does not reach: the first step, another agent, after sleep
                self.engine.sync(self.agents.network)
            with self.clock("sample"):
                completions = self.engine.sample(self.agents.network, requests, sampling)
        samples = [
            replace(blank, completion_ids=ids, logprobs=logprobs, truncated=cut)
            for blank, (ids, logprobs, cut) in zip(blanks, completions, strict=True)
        ]
        return self.spec.with_texts(samples)

    def _teacher_writes(self, blanks: Sequence[Sample], seeds: Sequence[int], sampling: Sampling) -> list[Sample]:
        self.engine.sleep()
        return teacher_turns.write(self.spec, self.teachers[0], self.clock, blanks, seeds, sampling)

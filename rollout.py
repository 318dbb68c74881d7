"""From examples to scored groups. Ranks share the sampling and the scoring, and all end with every group."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from oneloop.configs import plugins
from oneloop.models.engine import Engine, Request, Sampling
from oneloop.models.network import Network
from oneloop.prepare import Job
from oneloop.records import Author, Example, Group, Sample, Score
from oneloop.runtime import ranks
from oneloop.runtime.errors import UserError
from oneloop.runtime.logs import Stopwatch
from oneloop.runtime.seeds import derive_seed


@dataclass
class Rollout:
    job: Job
    network: Network
    engine: Engine
    clock: Stopwatch

    def for_training(self, examples: Mapping[int, Example], step: int) -> list[Group]:
        """Each example's completions come from the author that the objective names."""
        config = self.job.config
        seed = derive_seed(config.seed, config.phase, step)
        authors = {number: self.job.objective.author(derive_seed(seed, number, "author")) for number in examples}
        sampling = self._sampling(config.rollout.temperature)
        groups: list[Group] = []
        for author in self.job.objective.authors:
            own = {number: example for number, example in examples.items() if authors[number] == author}
            groups += self._groups(own, author, config.rollout.group_size, sampling, seed)
        return sorted(groups, key=lambda group: group.example_id)

    def for_evaluation(self, examples: Sequence[Example]) -> list[Group]:
        config, options = self.job.config, self.job.config.eval
        usual = 0.0 if options.samples == 1 else config.rollout.temperature
        sampling = self._sampling(
            usual if options.temperature is None else options.temperature, options.top_p, options.top_k
        )
        seed = derive_seed(config.seed, "eval")
        return self._groups(dict(enumerate(examples)), "student", options.samples, sampling, seed)

    def _sampling(self, temperature: float, top_p: float = 1.0, top_k: int | None = None) -> Sampling:
        config = self.job.config
        stops = self.job.chat.stop_ids, tuple(config.task.stop)
        return Sampling(config.rollout.max_new_tokens, temperature, *stops, top_p, top_k)

    def _groups(
        self, examples: Mapping[int, Example], author: Author, size: int, sampling: Sampling, seed: int
    ) -> list[Group]:
        chat = self.job.chat
        groups = [Group(number, example, []) for number, example in examples.items()]
        prompts = [self.job.encode(group.example) for group in groups]
        if author == "reference":
            for group, prompt_ids in zip(groups, prompts, strict=True):
                if text := group.example.completion:
                    ids = chat.encode_completion(text)
                    group.samples.append(
                        Sample(group.example, group.example.prompt, prompt_ids, ids, text, author=author)
                    )
            return groups

        requests = [
            Request(prompt_ids, derive_seed(seed, group.example_id, number))
            for group, prompt_ids in zip(groups, prompts, strict=True)
            for number in range(size)
        ]
        with self.clock("sync"):
            self.engine.sync(self.network)
        with self.clock("sample"):
            completions = self.engine.sample(self.network, requests, sampling)
        for number, (request, (ids, logprobs, truncated)) in enumerate(zip(requests, completions, strict=True)):
            group = groups[number // size]
            example = group.example
            group.samples.append(
                Sample(example, example.prompt, request.prompt_ids, ids, chat.decode(ids), logprobs, truncated)
            )
        if self.job.task.has_rewards:
            with self.clock("score"):
                self._score(groups)
        return groups

    def _score(self, groups: Sequence[Group]) -> None:
        own = [sample for group in ranks.share(groups) for sample in group.samples]
        scores = ranks.concatenate(self._checked_scores(own) if own else [])
        for sample, score in zip((sample for group in groups for sample in group.samples), scores, strict=True):
            sample.score = score

    def _checked_scores(self, samples: Sequence[Sample]) -> list[Score]:
        name = f"{type(self.job.task).__name__}.score"
        try:
            results = list(self.job.task.score(samples))
            scores = [result if isinstance(result, Score) else Score(float(result)) for result in results]
        except UserError:
            raise
        except Exception as error:
            file = self.job.config.task.name.rpartition(":")[0]
            if not file:  # a fault of ours deserves its traceback
                raise
            raise UserError(f"{name} failed: {plugins.blame(error, file)}") from None
        if len(scores) != len(samples):
            raise UserError(f"{name} returned {len(scores)} scores for {len(samples)} samples.")
        for sample, score in zip(samples, scores, strict=True):
            if not math.isfinite(score.reward):
                raise UserError(f"{name} returned {score.reward} for the completion {sample.text!r:.200}.")
        return scores

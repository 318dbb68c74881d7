"""One learner for each set of weights. A run with one agent is a team of one."""

from collections.abc import Iterator, Sequence
from statistics import fmean

from torch import Tensor

from oneloop.loop import report
from oneloop.loop.job import Job
from oneloop.loop.scoring import means
from oneloop.loop.step_loss import LossSetup
from oneloop.loop.update import Learner
from oneloop.losses.cross_tokenizer import VocabularyMatch
from oneloop.models.agents import Agents
from oneloop.models.loading import load_network
from oneloop.models.teachers import Teacher
from oneloop.records import Row
from oneloop.runtime.checkpoint import agent_prefix
from oneloop.runtime.logs import Metrics


class Team:
    def __init__(self, job: Job, agents: Agents) -> None:
        self.agents, network, teaching, config = agents, agents.network, job.teaching, job.config
        self.other_model = load_network(teaching.source, config, frozen=True) if teaching.kind == "model" else None
        match = None
        if teaching.aligner:
            sizes = network.spec.vocab_size, teaching.source.vocab_size
            pairs = {s: t for s, t in teaching.aligner.matched_ids().items() if s < sizes[0] and t < sizes[1]}
            match = VocabularyMatch.of(pairs, *sizes, network.device)
        only_sft = set(job.objective.authors) == {"reference"} and not teaching.kind
        self.learners = []
        for agent in range(agents.count):
            with agents.acting(agent):
                temperature = 1.0 if only_sft else config.rollout.temperature
                setup = LossSetup(network, temperature, config.train.logit_chunk_tokens, job.objective.policy_options)
                if teaching.kind and teaching.options:
                    rate = teaching.options.teacher.update_rate
                    setup.teacher = Teacher(teaching.kind, self.other_model or network, rate, teaching.swapped_ids)
                    setup.distill, setup.match = teaching.options, match
                self.learners.append(Learner(config, setup))

    def update(self, rows: Sequence[Row], lr: float) -> Metrics:
        """Each agent's loss has its own denominators and optimizer. Metrics are the agents' means, and each one's."""
        results = [learner.update(own, lr) for learner, own in self._in_turn(rows)]
        if len(results) == 1:
            return results[0]
        metrics = means(results) | {"tokens/forwarded": sum(result["tokens/forwarded"] for result in results)}
        for agent, result in enumerate(results):
            metrics |= report.under(f"agent_{agent}", result)
        return metrics

    def held_out_loss(self, rows: Sequence[Row]) -> float:
        return fmean([learner.held_out_loss(own) for learner, own in self._in_turn(rows)])

    def teacher_gains(self, rows: Sequence[Row]) -> list[float]:
        gains: dict[Row, float] = {}
        for learner, own in self._in_turn(rows):
            gains |= learner.teacher_gains(own)
        return [gains.get(row, 0.0) for row in rows]

    def tensors(self) -> dict[str, Tensor]:
        """All that a checkpoint holds, to be read or filled in place."""
        return {
            agent_prefix(agent) + name: tensor
            for agent, learner in enumerate(self.learners)
            for name, tensor in learner.tensors(self.agents.snapshots.get(agent)).items()
        }

    def _in_turn(self, rows: Sequence[Row]) -> Iterator[tuple[Learner, list[Row]]]:
        """Each learner with its rows, while its weights are in the network."""
        for agent, learner in enumerate(self.learners):
            with self.agents.acting(agent):
                yield learner, [row for row in rows if row.sample.agent == agent or len(self.learners) == 1]

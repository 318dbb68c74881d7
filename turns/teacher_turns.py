"""A teacher's part in a rollout: it writes completions for the student, or says how much it could help with one."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from oneloop.engines.builtin.torch_engine import TorchEngine
from oneloop.engines.engine import Request, Sampling
from oneloop.plan.phase_spec import PhaseSpec
from oneloop.records import Group, Row, Sample
from oneloop.runtime import ranks
from oneloop.runtime.logs.metrics import Stopwatch
from oneloop.update.agents import Agents
from oneloop.update.teachers import Teacher


def write(
    spec: PhaseSpec,
    teacher: Teacher,
    clock: Stopwatch,
    blanks: Sequence[Sample],
    seeds: Sequence[int],
    sampling: Sampling,
) -> list[Sample]:
    """Always with the built-in engine, since vLLM holds the student. The samples have the student's ids. Collective."""
    assert spec.teacher, "only an objective with a teacher can have it write"
    chat, for_student = spec.teacher.chat, spec.teacher.for_student
    distinct = {id(blank): blank for blank in blanks}
    encoded = ranks.divided(lambda blank: chat.encode_prompt(blank.prompt, blank.example), list(distinct.values()))
    prompts = dict(zip(distinct, encoded, strict=True))
    requests = [Request(prompts[id(blank)], seed) for blank, seed in zip(blanks, seeds, strict=True)]
    with clock("sample"):
        sampling = replace(sampling, stop_ids=chat.stop_ids)
        completions = TorchEngine.of(spec.config).sample(teacher.network, requests, sampling)

    written = [(b, prompts[id(b)], completion.ids) for b, completion in zip(blanks, completions, strict=True)]
    pieces = ranks.pieces_for(len(blanks) * sampling.max_new_tokens)
    translated = ranks.divided(lambda one: for_student(*one), written, pieces)
    samples = spec.with_texts(
        [
            replace(blank, completion_ids=ids or [], truncated=completion.truncated, author="teacher")
            for blank, ids, completion in zip(blanks, translated, completions, strict=True)
        ]
    )
    for sample in (sample for sample in samples if not sample.length):
        sample.completion_ids, sample.weight = [spec.chat.end_id], 0.0
        ranks.print0_once(
            "warning: the teacher was cut off before it wrote anything that the student's template takes. "
            "Such samples are not trained on. Raise rollout.max_new_tokens."
        )
    return samples


def measure_gains(spec: PhaseSpec, agents: Agents, teachers: Sequence[Teacher], probes: Mapping[Row, Group]) -> None:
    """Set each group's `teacher_gain`, over the tokens that line up with the teacher's. Collective."""
    for group in probes.values():
        group.teacher_gain = 0.0
    for agent, rows in agents.in_turn([row for row in probes if row.sample.for_teacher.ends]):
        pairs = [row.teacher_input.ids for row in rows if row.teacher_input]
        for row, total in zip(rows, teachers[agent].logprobs(pairs, spec.config.rollout.temperature), strict=True):
            covered = row.sample.for_teacher.ends[-1]
            probes[row].teacher_gain = (total - sum((row.sample.stored.logprobs or [])[:covered])) / covered

"""A teacher's part in a rollout. It writes completions for the student, or scores the student's own."""

from collections.abc import Sequence
from dataclasses import replace

from oneloop.data.chat.chat_format import decode_completions
from oneloop.engines.builtin.torch_engine import TorchEngine
from oneloop.engines.engine import Request, Sampling
from oneloop.plan.phase_spec import PhaseSpec
from oneloop.records import Group, Row, Sample
from oneloop.runtime import ranks
from oneloop.runtime.logs.metrics import Stopwatch
from oneloop.update.agents import Agents
from oneloop.update.teachers import Teacher


def sample_from_teacher(
    spec: PhaseSpec,
    teacher: Teacher,
    timer: Stopwatch,
    pending: Sequence[Sample],
    seeds: Sequence[int],
    sampling: Sampling,
) -> list[Sample]:
    """Have the teacher complete each prompt in `pending`, and return new samples in the student's token ids.

    It samples with the built-in engine, since vLLM holds the student. A completion that leaves no tokens for the
    student becomes an end token with weight 0, and a warning is printed. All ranks must call this.
    """
    assert spec.teacher, "only an objective with a teacher can have it write"
    chat, for_student = spec.teacher.chat, spec.teacher.for_student
    distinct = {id(sample): sample for sample in pending}  # A group repeats one pending sample.
    encoded = ranks.map_across_ranks(
        lambda sample: chat.encode_prompt(sample.prompt, sample.example), list(distinct.values())
    )
    teacher_prompts = dict(zip(distinct, encoded, strict=True))
    requests = [Request(teacher_prompts[id(sample)], seed) for sample, seed in zip(pending, seeds, strict=True)]
    with timer("sample"):
        sampling = replace(sampling, stop_ids=chat.stop_ids, reports_kept_sets=False)
        completions = TorchEngine.from_config(spec.config).sample(teacher.network, requests, sampling)

    def translate(index: int) -> Sequence[int] | None:
        """Return the teacher's completion at this index in the student's token ids, or None if nothing is left."""
        return for_student(pending[index], teacher_prompts[id(pending[index])], completions[index].ids)

    pieces = ranks.pieces_for(len(pending) * sampling.max_new_tokens)
    student_ids = ranks.map_across_ranks(translate, range(len(pending)), pieces)
    samples = [
        sample.with_completion(ids or [], truncated=completion.truncated)
        for sample, ids, completion in zip(pending, student_ids, completions, strict=True)
    ]
    decode_completions(spec.chat, samples)
    for sample in samples:
        sample.author = "teacher"
        if not sample.length:
            sample.completion_ids = [spec.chat.end_id]
            sample.weight = 0.0
            ranks.print0_once(
                "warning: the teacher was cut off before it wrote anything that the student's template takes. "
                "Such samples are not trained on. Raise rollout.max_new_tokens."
            )
    return samples


def measure_gains(spec: PhaseSpec, agents: Agents, teachers: Sequence[Teacher], groups: Sequence[Group]) -> None:
    """Measure how much likelier the teacher finds one sample of each group than the policy that sampled it did.

    The difference in mean log-probability per token is stored in `group.teacher_gain`. Only tokens that line up with
    the teacher's tokens count, and without any the gain is 0. `objective.probe(group)` picks the sample, or returns
    None to skip the group. All ranks must call this.
    """
    assert spec.teacher
    group_by_row: dict[Row, Group] = {}
    for group in groups:
        probe = spec.objective.probe(group)
        if probe:
            group_by_row[probe] = group
            group.teacher_gain = 0.0
    if not group_by_row:
        return
    spec.teacher.add_inputs(list(group_by_row))

    aligned_rows = [row for row in group_by_row if row.sample.for_teacher.ends]
    for agent in agents.each_swapped_in():
        rows = agents.rows_of(agent, aligned_rows)
        teacher_ids = [row.teacher_input.ids for row in rows if row.teacher_input]
        teacher_sums = teachers[agent].summed_logprobs(teacher_ids, spec.config.rollout.temperature)
        for row, teacher_sum in zip(rows, teacher_sums, strict=True):
            aligned_tokens = row.sample.for_teacher.ends[-1]
            sampler_sum = sum((row.sample.stored.logprobs or [])[:aligned_tokens])
            group_by_row[row].teacher_gain = (teacher_sum - sampler_sum) / aligned_tokens

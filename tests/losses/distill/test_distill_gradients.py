"""The three distillation objectives in the real trainer, against plain computations."""

import functools
import itertools
import re

import pytest
import torch
from transformers import AutoTokenizer

from oneloop.models.hf.scratch import byte_tokenizer
from tests.support import plain
from tests.support.models import write_model
from tests.support.runs import NO_EXPORT, ROWS, reward, write_jsonl

KINDS = ["ema", "trust_region", "live", "model", "frozen_base"]
RATE = 0.3
SMALL_PIECES = {"micro_batch_tokens": 60, "logit_chunk_tokens": 20}


@pytest.fixture
def trial(trial):
    return functools.partial(trial, NO_EXPORT)


def teacher_settings(kind, tiny):
    return {"kind": kind, "update_rate": RATE} | ({"path": tiny("wide")} if kind == "model" else {})


def second_step(trial, tiny, adapter, kind, layers, world, lora):
    """A run at its second step, where the kinds differ, with the plain student and teacher of that step."""
    run = trial(*layers, {"objective": {"teacher": teacher_settings(kind, tiny)}}, model=adapter if lora else tiny())
    run.run("train.steps=2", world=world)
    student, start, average = (plain.load(tiny(), adapter if lora else None) for _ in range(3))
    plain.adamw_step(student, run.gradient(1))
    for ours, theirs in zip(average.parameters(), student.parameters(), strict=True):
        ours.data.lerp_(theirs, RATE)
    shares = {
        "ema": {average: 1},
        "trust_region": {start: 1 - RATE, student: RATE},
        "live": {student: 1},
        "model": {plain.load(tiny("wide")): 1},
        "frozen_base": {plain.load(tiny()): 1},
    }[kind]
    return run, student, lambda sample: sum(share * plain.teacher_logits(m, sample) for m, share in shares.items())


# Over the two objectives, every kind meets one rank and several, and both LoRA and full weights if it can.
@pytest.mark.parametrize(
    ("kind", "world", "lora"),
    [("ema", 2, False), ("trust_region", 3, True), ("live", 1, False), ("model", 1, True), ("frozen_base", 2, True)],
)
def test_self_distill(trial, tiny, adapter, kind, world, lora):
    objective = {"name": "self_distill", "context": "reference", "top_k": 20, "context_template": "{context}"}
    layer = {"objective": objective, "task": {"rewards": {"accuracy": None}}, "rollout": {"temperature": 0.8}}
    run, student, teach = second_step(trial, tiny, adapter, kind, [layer, {"train": SMALL_PIECES}], world, lora)
    loss = plain.distill_loss(student, teach, run.samples(2), top_k=20, temperature=0.8)
    assert run.metrics()[1]["loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert plain.distance(run.gradient(2), plain.gradient(student, loss)) < 1e-4


def routed_loss(student, teach, samples, tokenizer, weights=(1, 1, 1), joint=False, gate=False):
    advantages = plain.advantages(samples)
    policy = [(s, a) for s, a in zip(samples, advantages, strict=True) if s["route"] == "grpo"]
    distilled = [s for s in samples if s["route"] == "opsd" or (joint and s["route"] == "grpo")]
    answers = {row["number"]: [*tokenizer.encode(row["completion"]), tokenizer.eos_token_id] for row in ROWS}
    taught = [s | {"completion_ids": answers[s["info"]["number"]]} for s in samples if s["route"] == "sft"]
    assert policy and distilled and taught, "the case must take every route"
    gates = [max(0, 1 - s["rewards"]["accuracy"]) if gate else 1 for s in distilled]
    terms = (
        -sum(a * plain.logprobs(student, s).sum() for s, a in policy) / plain.tokens([s for s, _ in policy]),
        sum(g * plain.token_divergences(student, teach, s).sum() for s, g in zip(distilled, gates, strict=True))
        / plain.tokens(distilled),
        plain.sft_loss(student, taught),
    )
    return sum(weight * term for weight, term in zip(weights, terms, strict=True))


@pytest.mark.parametrize(
    ("kind", "world", "lora"),
    [("ema", 1, True), ("trust_region", 1, False), ("live", 2, True), ("model", 2, False), ("frozen_base", 1, True)],
)
def test_routed(trial, tiny, adapter, kind, world, lora):
    """Per completion, so that every teacher leaves rows on all three routes."""
    objective = {"name": "routed", "mode": "rlsd", "per_completion_opsd": True, "context_template": "{context}"}
    objective |= {"grpo_weight": 0.7, "opsd_weight": 2.0, "sft_weight": 0.1}
    layers = [reward("by_prompt"), {"objective": objective, "rollout": {"group_size": 6}, "train": SMALL_PIECES}]
    run, student, teach = second_step(trial, tiny, adapter, kind, layers, world, lora)
    loss = routed_loss(student, teach, run.samples(2), AutoTokenizer.from_pretrained(tiny()), (0.7, 2.0, 0.1))
    assert plain.distance(run.gradient(2), plain.gradient(student, loss)) < 1e-4
    assert not (run.folder / "gradient-3.pt").exists()


@pytest.mark.parametrize(("mode", "gate"), [("opsd_on_wrong", False), ("grpo_opsd_joint", True)])
def test_routed_per_prompt_where_one_rank_alone_may_distil(trial, tiny, mode, gate):
    """Prompt 0 goes to GRPO, prompt 1 has feedback and is distilled, and the other two have nothing to show."""
    objective = {"name": "routed", "mode": mode, "context": "demonstration", "acc_gate": gate}
    run = trial(reward("by_prompt"), {"objective": objective, "rollout": {"group_size": 6}}).run(world=3)
    student, samples = plain.load(tiny()), run.samples()
    assert {(s["info"]["number"], s["route"]) for s in samples} == {(0, "grpo"), (1, "opsd"), (2, "sft"), (3, "sft")}
    assert [run.metrics()[0][f"route/{route}"] for route in ("grpo", "opsd", "sft")] == [0.25, 0.25, 0.5]
    teach, tokenizer = functools.partial(plain.teacher_logits, student), AutoTokenizer.from_pretrained(tiny())
    loss = routed_loss(student, teach, samples, tokenizer, joint=mode == "grpo_opsd_joint", gate=gate)
    assert plain.distance(run.gradient(), plain.gradient(student, loss)) < 1e-4


@pytest.mark.parametrize("kind", ["ema", "model"])
def test_masked_rows_cost_nothing_and_leave_two_ranks_without_any(trial, tiny, kind):
    objective = {
        "name": "self_distill",
        "context": "column",
        "mask": "with_context",
        "teacher": teacher_settings(kind, tiny),
    }
    run = trial({"objective": objective})
    write_jsonl(run.data, [row | {"context": "" if row["number"] else "A hint"} for row in ROWS])
    samples = [sample for sample in run.run(world=3).samples() if "teacher_prompt_ids" in sample]
    assert {sample["info"]["number"] for sample in samples} == {0}
    assert run.metrics()[0]["tokens/forwarded"] == 3 * len(samples[0]["prompt_ids"]) + plain.tokens(samples) - len(
        samples
    )
    student, teacher = plain.load(tiny()), plain.load(tiny("wide" if kind == "model" else "llama"))
    loss = plain.distill_loss(student, functools.partial(plain.teacher_logits, teacher), samples, top_k=100)
    assert plain.distance(run.gradient(), plain.gradient(student, loss)) < 1e-4


@pytest.mark.parametrize(("world", "teacher"), [(1, "gemma2"), (1, "granite"), (2, "phimoe"), (1, "lfm2"), (3, "gpt2")])
def test_distill_on_a_mix_of_three_authors(trial, tiny, world, teacher):
    objective = {
        "name": "distill",
        "teacher": {"path": tiny(teacher)},
        "on_policy_fraction": 0.33,
        "seq_kd": 0.5,
        "alpha": 0,
    }
    run = trial(
        {"objective": objective, "train": SMALL_PIECES | {"prompts_per_step": 12}, "rollout": {"group_size": 2}}
    )
    student, samples = plain.load(tiny()), run.run(world=world).samples()
    assert {sample["author"] for sample in samples} == {"student", "teacher", "reference"}
    loss = plain.distill_loss(
        student, functools.partial(plain.teacher_logits, plain.load(tiny(teacher))), samples, alpha=0
    )
    assert plain.distance(run.gradient(), plain.gradient(student, loss)) < 1e-4


def test_the_importance_weight_and_the_sampled_token(trial, tiny):
    objective = {"name": "distill", "teacher": {"path": tiny("wide")}, "on_policy_fraction": 1}
    objective |= {"sampled_token": True, "alpha": 1, "importance_clip": 1.2}
    run = trial({"objective": objective, "train": {"passes": 2}}).run()
    student, teacher, samples = plain.load(tiny()), plain.load(tiny("wide")), run.samples()
    old = [plain.logprobs(student, s).detach() for s in samples]
    plain.adamw_step(student, run.gradient(1))
    loss = 0
    for sample, old_logp in zip(samples, old, strict=True):
        logp = plain.logprobs(student, sample)
        factor = (logp - old_logp).exp().clamp(max=1.2) * (logp - plain.logprobs(teacher, sample))
        loss += (factor.detach() * logp).sum() / plain.tokens(samples)
    assert plain.distance(run.gradient(2), plain.gradient(student, loss)) < 1e-4


@pytest.fixture(scope="module")
def two_vocabularies(tmp_path_factory):
    """Their words overlap without nesting, so spans are one-to-many, many-to-one and many-to-many."""
    student, teacher = (
        byte_tokenizer(["ll", "ou", "is", "se", "re"]),
        byte_tokenizer(["ello", "our", "is", " th", "ea"]),
    )
    teacher.chat_template = teacher.chat_template.replace("{{ m.content }}", " {{ m.content }}\n")
    folder = tmp_path_factory.mktemp("vocabularies")
    return (
        write_model(folder / "s", "llama", tokenizer=student),
        write_model(folder / "t", "qwen3", seed=4, tokenizer=teacher),  # a seed that passes `check_smooth`
    )


def check_smooth(p, q):
    """Of sorted probabilities. ULD has no gradient where one meets the teacher's, or where two on opposite sides of
    the teacher's trade places. Within fp32's rounding of such a point, the processor would decide the result.
    """
    gap = p - q
    crossing = gap[:-1].sign() != gap[1:].sign()
    margins = torch.cat([gap.abs() / p, (1 - p[1:] / p[:-1])[crossing]])
    assert margins.min() > 5e-6, "these models meet a kink of ULD; give the teacher another seed"


def spans(tokenizers, sample):
    """Where both sides have spelled the same number of bytes. Both are byte-level, and their words are ASCII."""
    sides = []
    for tokenizer, ids in zip(tokenizers, (sample["completion_ids"], sample["teacher_completion_ids"]), strict=True):
        stopped = [0.5] * (not sample["truncated"])
        sides.append(
            list(
                itertools.accumulate(
                    [*map(len, tokenizer.convert_ids_to_tokens(ids[: len(ids) - len(stopped)])), *stopped]
                )
            )
        )
    shared = [(-1, -1)] + [(sides[0].index(end), sides[1].index(end)) for end in sides[0] if end in sides[1]]
    return [((a + 1, b), (c + 1, d)) for (a, c), (b, d) in itertools.pairwise(shared)]


@pytest.mark.parametrize(("world", "kind"), [(1, "uld"), (3, "hybrid")])
def test_distill_across_tokenizers(trial, two_vocabularies, world, kind):
    objective = {
        "name": "distill",
        "teacher": {"path": two_vocabularies[1]},
        "seq_kd": 0.5,
        "on_policy_fraction": 0.33,
        "cross_tokenizer_loss": kind,
    }
    layer = {"objective": objective, "train": SMALL_PIECES | {"prompts_per_step": 12}, "rollout": {"group_size": 2}}
    run = trial(layer, model=two_vocabularies[0]).run(world=world)
    (student, teacher), samples = map(plain.load, two_vocabularies), run.samples()
    tokenizers = [AutoTokenizer.from_pretrained(folder) for folder in two_vocabularies]
    assert {sample["author"] for sample in samples} == {"student", "teacher", "reference"}
    assert tokenizers[1].decode(samples[0]["teacher_prompt_ids"]).endswith("\n<|assistant|>")

    stops = set(range(200, 220))  # declared stop ids other than the end token are paired with nothing
    words = [
        {w: i for w, i in t.get_vocab().items() if i not in stops and (w == "<|end|>" or w[:2] != "<|")}
        for t in tokenizers
    ]
    matched = [[side[word] for word in sorted(words[0].keys() & words[1].keys())] for side in words]
    rest = [[i for i in range(len(t)) if i not in ids] for t, ids in zip(tokenizers, matched, strict=True)]

    def uld(p, q):
        ours, theirs = (torch.cat([s.sort(descending=True).values, s.new_zeros(300 - len(s))]) for s in (p, q))
        check_smooth(ours[: len(p)], theirs[: len(p)])
        return (ours - theirs).abs().sum()

    def merged(probabilities, ids, first, last):
        return probabilities[last] * torch.prod(probabilities[range(first, last), ids[first:last]].clamp(min=1e-8))

    losses, shapes = [], set()
    for sample in samples:
        student_p = plain.logits(student, sample["prompt_ids"], sample["completion_ids"]).double().softmax(-1)
        teacher_p = plain.teacher_logits(teacher, sample).double().softmax(-1)
        for ours, theirs in spans(tokenizers, sample):
            shapes.add((ours[1] > ours[0], theirs[1] > theirs[0]))
            p, q = (
                merged(student_p, sample["completion_ids"], *ours),
                merged(teacher_p, sample["teacher_completion_ids"], *theirs),
            )
            buckets = (torch.cat([s[ids], 1 - s[ids].sum()[None]]) for s, ids in zip((p, q), matched, strict=True))
            share = len(matched[1]) / len(q)
            hybrid = share * plain.divergence(*buckets, 0.5) + (1 - share) * uld(p[rest[0]], q[rest[1]])
            losses.append(hybrid if kind == "hybrid" else uld(p, q))
    assert len(shapes) == 4
    assert plain.distance(run.gradient(), plain.gradient(student, sum(losses) / len(losses))) < 1e-4


@pytest.mark.parametrize(("kind", "world"), list(zip(KINDS, [1, 1, 1, 1, 2], strict=True)))
def test_every_teacher_and_objective_runs_in_bf16(trial, tiny, two_vocabularies, kind, world):
    """With a fresh adapter, whose first pass with rows is the teacher's."""
    teacher = teacher_settings(kind, tiny)
    phases = [
        {"name": "self", "objective": {"name": "self_distill", "context": "reference", "teacher": teacher}},
        {"name": "routed", "objective": {"name": "routed", "mode": "opsd_on_wrong", "teacher": teacher}},
    ]
    if kind == "model":
        phases.append({"name": "other", "objective": {"name": "distill", "teacher": {"path": two_vocabularies[1]}}})
    layer = {"phases": phases, "train": {"precision": "bf16", "steps": 2}, "model": {"lora": {"rank": 4}}}
    run = trial(reward("by_prompt"), layer).run(world=world, record=False)
    for phase in phases:
        assert all(line["loss/distill"] > 0 and line["grad_norm"] > 0 for line in run.metrics(phase["name"]))
    student, other = plain.load(tiny()), plain.load(tiny("wide" if kind == "model" else "llama"))
    loss = plain.distill_loss(
        student, functools.partial(plain.teacher_logits, other), run.samples(1, "self"), top_k=100
    )
    assert run.metrics("self")[0]["loss"] == pytest.approx(loss.item(), rel=0.05)


def test_logprob_gain_asks_the_real_teacher(trial, tiny):
    objective = {"name": "routed", "mode": "opsd_on_wrong", "teacher": "live", "correct_threshold": 2}
    everything = trial({"objective": objective | {"recoverable": "always"}}).run().samples()
    model = plain.load(tiny())
    gains = [
        (plain.logprobs(model, s | {"prompt_ids": s["teacher_prompt_ids"]}) - plain.logprobs(model, s)).mean().item()
        for s in everything[::4]
    ]
    tau = sum(sorted(gains)[1:3]) / 2
    run = trial({"objective": objective | {"recoverable": "logprob_gain", "recoverable_tau": tau}}).run(world=3)
    assert [sample["route"] for sample in run.samples()[::4]] == ["opsd" if gain > tau else "sft" for gain in gains]


def watch_logits():
    from oneloop.models.network import Head, Network

    call, read = Head.__call__, Network.forward_packed
    Head.__call__ = lambda self, states: print(f"<logits {len(states)}>") or call(self, states)
    Network.forward_packed = lambda self, pairs, consume, *more: read(
        self, pairs, lambda *a: print("<pass>") or consume(*a), *more
    )


def test_logits_exist_only_a_chunk_at_a_time(trial):
    objective = {"name": "self_distill", "context": "reference", "teacher": "trust_region"}
    run = trial({"objective": objective, "train": {"logit_chunk_tokens": 20}}).run(setup=[watch_logits])
    *_, update, _measuring_the_movement = run.output.split("<pass>")
    assert plain.tokens(run.samples()) > 50
    assert max(map(int, re.findall(r"<logits (\d+)>", update))) == 5

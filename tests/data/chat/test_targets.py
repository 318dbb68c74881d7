"""Prompt plus target is what the model's own template writes, for the student and for a teacher."""

import json
import random

import pytest
import torch
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from oneloop import Example, Sample, UserError
from oneloop.data.chat.two_templates import TemplateAdapter
from tests.support import plain
from tests.support.models import write_model
from tests.support.runs import NO_EXPORT, write_jsonl
from tests.support.templates import (
    ASK,
    CALL,
    CALLING,
    CONVERSATIONS,
    FOLDER,
    NAMES,
    RESULT,
    TIN,
    TRACK,
    chat_for,
    outcome,
    tokenizer_for,
    written,
)

SFT = {"objective": {"name": "sft"}, "task": {"rewards": {"accuracy": None}}}
CALL_TEXT = '<tool_call>\n{"name": "track", "arguments": {"parcel": "A17"}}\n</tool_call>'
AS_LOGGED = CALLING | {"tool_calls": [CALL | {"function": {"name": "track", "arguments": '{"parcel":"A17"}'}}]}
THOUGHT = TIN | {"reasoning_content": "Hm."}


@pytest.mark.families
@pytest.mark.parametrize("part", range(4))
def test_every_published_template_is_followed_or_the_run_says_why_not(part):
    outcomes = {
        (name, kind): outcome(chat, kind)
        for name in NAMES[part::4]
        for chat in [chat_for(name)]
        for kind in CONVERSATIONS
    }
    assert sum(result == "equal" for result in outcomes.values()) > len(outcomes) / 2
    assert {kind for (_, kind), result in outcomes.items() if result == "refused"} <= {"system", "tool result"}


@pytest.mark.parametrize(
    ("name", "reply", "target", "said"),
    [
        ("qwen3", TIN, "<think>\n\n</think>\n\nTin.<|im_end|>", None),
        ("qwen3", THOUGHT, "<think>\nHm.\n</think>\n\nTin.<|im_end|>", None),
        ("qwen3", TIN | {"reasoning": "Hm."}, "<think>\nHm.\n</think>\n\nTin.<|im_end|>", None),
        ("qwen3", TIN | {"thinking": "Hm."}, "<think>\nHm.\n</think>\n\nTin.<|im_end|>", None),
        ("qwen3_5_think", TIN, "\n</think>\n\nTin.<|im_end|>", None),
        ("qwen2_5", CALLING, f"{CALL_TEXT}<|im_end|>", None),
        ("qwen2_5", AS_LOGGED, f"{CALL_TEXT}<|im_end|>", None),
        ("qwen2_5", TIN | {"content": "Tin.<|im_end|>\n"}, "Tin.<|im_end|>", "ends in <|im_end|>"),
        ("qwen2_5", TIN | {"reasoning_details": [{"text": "Hm."}]}, "Tin.<|im_end|>", "`reasoning_details` is not"),
        ("qwen2_5", THOUGHT | {"content": "    x"}, "<think>\nHm.\n</think>\n\n    x<|im_end|>", "drops reasoning"),
        ("qwen3", TIN | {"content": "A <think> tag."}, "<think>\n\n</think>\n\nA <think> tag.<|im_end|>", None),
        ("qwen3", TIN | {"content": "A </think> tag."}, "A </think> tag.<|im_end|>", "changes an answer"),
        ("qwen3", TIN | {"reasoning": "<think>Hm.</think>"}, "<think>\nHm.\n</think>\n\nTin.<|im_end|>", None),
        ("qwen3", THOUGHT | {"content": "<think>Hm.</think>Tin."}, "<think>\nHm.\n</think>\n\nTin.<|im_end|>", "goes"),
        ("qwen2_5", THOUGHT, "<think>\nHm.\n</think>\n\nTin.<|im_end|>", "drops reasoning"),
        ("smollm2", CALLING, f"{CALL_TEXT}<|im_end|>", "drops tool calls"),
        ("mistral", TIN, " Tin.<eos>", None),
        ("smolvlm", TIN, " Tin.<end_of_utterance>", None),
        ("phi3", TIN, "Tin.<|end|>", None),
        ("cohere2", TIN, "Tin.<|END_RESPONSE|><|END_OF_TURN_TOKEN|>", None),
        ("inkling", TIN, "<|content_text|>Tin.<|end_message|><|content_model_end_sampling|>", None),
        ("gptoss", TIN, "<|channel|>final<|message|>Tin.<|return|>", None),
        (
            "gptoss",
            TIN | {"content": "<|channel|>final<|message|>Tin."},
            "<|channel|>final<|message|>Tin.<|return|>",
            "goes where",
        ),
        ("gptoss", CALLING, ' to=functions.track<|channel|>commentary json<|message|>{"parcel": "A17"}<|call|>', None),
        ("deepseek_r1_distill", TIN, "\n</think>\n\nTin.<｜end▁of▁sentence｜>", "closes the think block"),
        (
            "deepseek_r1_distill",
            TIN | {"content": "<think>Hm.</think>Tin."},
            "Hm.\n</think>\n\nTin.<｜end▁of▁sentence｜>",
            "closes",
        ),
        ("qwen3_5_nothink", THOUGHT, "Tin.<|im_end|>", "reasoning is not trained on"),
        (
            "llama3_1",
            CALLING | {"content": "Wait."},
            'Wait.\n{"name": "track", "parameters": {"parcel": "A17"}}<|eot_id|>',
            "changes",
        ),
    ],
)
def test_targets(name, reply, target, said):
    chat = chat_for(name)
    _, ids, deviation = written(chat, [ASK, reply])
    assert chat.tokenizer.decode(ids) == target and ids[-1] in chat.stop_ids
    assert said in deviation if said else deviation is None


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "deepseek_r1_distill", "gptoss", "gemma4_v5", "qwen2_5"])
def test_a_tag_that_an_answer_speaks_of_or_was_asked_for_stays_where_it_is(name):
    chat = chat_for(name)
    for text in (
        "Strip r'<think>.*?</think>' from it.",
        "Mistral writes [THINK] and gpt-oss <|channel|>analysis<|message|> first.",
        "<reasoning>Why</reasoning><answer>4</answer>",
    ):
        for content in (text, f"<think>\nHm.\n</think>\n\n{text}"):
            assert text in chat.tokenizer.decode(written(chat, [ASK, TIN | {"content": content}])[1])


def test_a_flag_in_quotes_is_a_flag():
    assert chat_for("qwen3", chat_template_kwargs={"enable_thinking": "False"}).render("?").endswith("</think>\n\n")


def test_glm_stops_by_beginning_the_next_turn():
    chat = chat_for("glm5_1", stops=["<|user|>", "<|observation|>"])
    ends = [chat.tokenizer.decode(written(chat, [ASK, reply])[1][-1]) for reply in (TIN, CALLING)]
    assert ends == ["<|user|>", "<|observation|>"]


@pytest.mark.parametrize(
    ("name", "calls", "message"),
    [
        ("gptoss", [CALL, CALL], "cannot write this turn's 2 tool calls"),
        ("qwen2_5", [{"id": "1"}], "a tool call has a `function`"),
        ("smollm2", [{"name": "track", "arguments": '{"parcel": '}], "must be a JSON object"),
    ],
)
def test_calls_that_cannot_be_written_are_refused(name, calls, message):
    with pytest.raises(UserError, match=message):
        written(chat_for(name), [ASK, CALLING | {"tool_calls": calls}])


def test_a_template_gets_each_part_in_its_own_form():
    for name in ("qwen2_5", "gptoss", "gemma4", "llama3_1"):
        chat = chat_for(name)
        own = chat.tokenizer.apply_chat_template([ASK, CALLING, RESULT], [TRACK], None, None, True, tokenize=False)
        assert chat.render([ASK, AS_LOGGED, RESULT], Example("", tools=[TRACK])) == own and "Finds a parcel." in own
        assert "Finds a parcel." in chat.render([ASK], Example("", tools=[TRACK["function"]]))
        assert "Be brief." in chat.render([{"role": "developer", "content": "Be brief."}, ASK])


def test_the_prompt_keeps_its_ids_where_one_token_would_cover_its_end():
    chat = chat_for("qwen3_5_think")
    prompt_ids, ids, _ = written(chat, [ASK, TIN])
    assert prompt_ids == chat.tokenizer.apply_chat_template([ASK], add_generation_prompt=True)["input_ids"]
    assert chat.tokenizer.convert_ids_to_tokens(ids[:3]) == ["Ċ", "</think>", "\n\n"]


def sentence_piece(name, scheme):
    """It writes a space as ▁, and puts one before a text."""
    pieces = ["<unk>", *sorted({*map(chr, range(33, 127)), "\n", "▁"}), "▁T", "▁▁"]
    backend = Tokenizer(models.BPE({p: n for n, p in enumerate(pieces)}, [("▁", "T"), ("▁", "▁")], unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    backend.decoder = decoders.Metaspace(prepend_scheme=scheme)
    backend.add_special_tokens([AddedToken(t, normalized=True) for t in ("<|end|>", "<|user|>", "<|assistant|>")])
    template = (FOLDER / f"{name}.jinja").read_text()
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template)


@pytest.mark.parametrize("scheme", ["first", "always"])
@pytest.mark.parametrize(("name", "first"), [("mistral", "▁T"), ("mistral_v3", "T"), ("phi3", "T")])
def test_a_target_has_the_leading_space_that_it_has_in_the_whole(name, first, scheme):
    chat = chat_for(sentence_piece(name, scheme))
    prompt_ids, ids, _ = written(chat, [ASK, TIN])
    whole = chat.tokenizer.apply_chat_template([ASK, TIN])["input_ids"]
    assert prompt_ids + ids == whole[: len(prompt_ids + ids)]
    assert chat.tokenizer.convert_ids_to_tokens(ids[:2]) == [first, "i"]


@pytest.mark.parametrize("name", ["qwen2_5", "llama3_1", "deepseekv3_v3", "gptoss", "phi3"])
def test_a_control_tokens_spelling_stays_text(name):
    rng, chat = random.Random(0), chat_for(sentence_piece(name, "first") if name == "phi3" else name)
    tokenizer, clean = chat.tokenizer, written(chat, [ASK, TIN], [TRACK])
    tokens = sorted(
        {n for ids in clean[:2] for n in ids if tokenizer.added_tokens_decoder.get(n, AddedToken("")).special}
    )
    for _ in range(20):
        text = f"a{''.join(rng.choices([*map(tokenizer.decode, tokens), '<', '|', 'é' * (name != 'phi3')], k=4))}z"
        tool = {"type": "function", "function": TRACK["function"] | {"description": text}}
        both = written(chat, [ASK | {"content": text}, TIN | {"content": text}], [tool])
        for ids, usual in zip(both[:2], clean[:2], strict=True):
            assert [n for n in ids if n in tokens] == [n for n in usual if n in tokens]
            assert text in tokenizer.decode(ids)


def test_think_tags_and_a_users_own_tokens_stay_tokens_and_formatted_prompts_keep_theirs():
    tokenizer = tokenizer_for("qwen3", special=["<think>", "</think>", "<move>"])
    think, move, end = tokenizer.convert_tokens_to_ids(["<think>", "<move>", "<|im_end|>"])
    prompt_ids, ids, _ = written(chat_for(tokenizer), [ASK | {"content": "Use <think>."}, TIN | {"content": "<move>"}])
    assert think in prompt_ids and {think, move} <= set(ids)
    assert chat_for(tokenizer).decode(ids) == "<think>\n\n</think>\n\n<move>"
    assert chat_for(tokenizer, chat_template=False).encode_prompt("<|im_end|>") == [end]


@pytest.fixture(scope="module")
def model_with(tmp_path_factory):
    """A base model: it declares `<|endoftext|>` alone as its end."""

    def folder(name, **options):
        tokenizer = tokenizer_for(name, eos="<|endoftext|>", **options)
        return write_model(
            tmp_path_factory.mktemp(name), "llama", tokenizer=tokenizer, stops=[], max_position_embeddings=2048
        )

    return folder


def test_sft_trains_the_templates_text_and_its_export_stops_there(trial, model_with):
    base = model_with("qwen3")
    rows = [
        {"messages": [ASK, TIN]},
        {"messages": [ASK, THOUGHT]},
        {"messages": [ASK, CALLING], "tools": [TRACK]},
        {"messages": [ASK, CALLING, RESULT, TIN], "tools": [TRACK]},
    ]
    run = trial(SFT, model=base)
    write_jsonl(
        run.data, [*rows[:3], rows[3] | {"messages": [ASK, AS_LOGGED, RESULT, TIN], "tools": json.dumps([TRACK])}]
    )
    samples, tokenizer, model = run.run(world=2).samples(), AutoTokenizer.from_pretrained(base), plain.load(base)
    expected = []
    for row in rows:
        prompt = tokenizer.apply_chat_template(row["messages"][:-1], row.get("tools"), add_generation_prompt=True)
        whole = tokenizer.apply_chat_template(row["messages"], row.get("tools"))["input_ids"]
        expected.append({"prompt_ids": prompt["input_ids"], "completion_ids": whole[len(prompt["input_ids"]) : -1]})
    assert sorted((s["prompt_ids"], s["completion_ids"]) for s in samples) == sorted(
        tuple(e.values()) for e in expected
    )
    assert plain.distance(run.gradient(), plain.gradient(model, plain.sft_loss(model, expected))) < 1e-4
    assert "note:" not in run.output

    end = tokenizer.convert_tokens_to_ids("<|im_end|>")
    for folder, length in ((base, 5), (run.out / "final", 1)):
        prompt = torch.tensor([expected[0]["prompt_ids"]])
        ids = AutoModelForCausalLM.from_pretrained(folder).generate(
            prompt, max_new_tokens=5, sequence_bias=[[[end], 1e4]]
        )
        assert ids[0, prompt.shape[1] :].tolist() == [end] * length


def test_routing_trains_the_same_targets_and_each_deviation_is_said_once(trial, model_with):
    layer = {"objective": {"name": "routed"}, "task": {"rewards": {"accuracy": "exact_match"}}, "train": {"steps": 2}}
    run = trial(NO_EXPORT, layer, model=model_with("smollm2"))
    rows = [{"messages": [ASK, THOUGHT], "tools": [TRACK]}] * 3 + [
        {"prompt": "What does <|im_end|> mean?", "completion": "Stop."}
    ]
    write_jsonl(run.data, rows)
    run.run("train.lr=0", world=2)
    for said in ("drops reasoning", "leaves out the tools", "line 4 spells the control token <|im_end|>"):
        assert run.output.count(said) == 1, run.output
    tokenizer, model = AutoTokenizer.from_pretrained(run.model), plain.load(run.model)
    end, references = tokenizer.convert_tokens_to_ids("<|im_end|>"), []
    for sample in run.samples()[::4]:
        assert sample["prompt_ids"].count(end) == 2  # of the default system turn, and of the user's
        text = "Stop." if "mean?" in sample["prompt"] else "<think>\nHm.\n</think>\n\nTin."
        references.append({"prompt_ids": sample["prompt_ids"], "completion_ids": [*tokenizer.encode(text), end]})
    assert plain.distance(run.gradient(), plain.gradient(model, plain.sft_loss(model, references))) < 1e-4


@pytest.mark.parametrize(
    ("student", "teacher", "text", "teacher_prompt_ends"),
    [
        ("qwen2_5", "deepseek_r1_distill", "Tin.", "<｜Assistant｜><think>\n\n</think>\n\n"),
        ("qwen2_5", "qwen3", "Tin.", "assistant\n<think>\n\n</think>\n\n"),
        ("qwen2_5", "gptoss", "Tin.", "assistant<|channel|>final<|message|>"),
        ("qwen3", "qwen3_5_think", "<think>\nHm.", "<|im_start|>assistant\n"),
        ("qwen3_5_think", "qwen3", "Hm.", "assistant\n<think>\n"),
    ],
)
def test_a_teacher_reads_a_completion_in_the_place_that_its_template_gives_it(
    student, teacher, text, teacher_prompt_ends
):
    ours, theirs = chat_for(student), chat_for(teacher)
    sample = Sample(Example("?"), "?", [], [], text, open_tag=ours.open_tag(ours.encode_prompt("?")))
    prompt = TemplateAdapter.if_needed(ours, theirs).for_teacher(theirs.render("?"), sample)
    assert prompt.endswith(teacher_prompt_ends)


@pytest.mark.parametrize(
    ("text", "truncated", "expected"),
    [
        (
            "<think>Hm.</think>Tin.",
            False,
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Tin.",
        ),
        ("<think>Hm", True, "<|channel|>analysis<|message|>Hm"),
        ("<thinking>Hm.</thinking>4", False, "<|channel|>final<|message|><thinking>Hm.</thinking>4"),
        ("Ti", True, "<|channel|>final<|message|>Ti"),
    ],
)
def test_what_a_teacher_writes_takes_the_students_form(text, truncated, expected):
    templates = TemplateAdapter.if_needed(chat_for("gptoss"), chat_for("qwen3"))
    assert templates.for_student(Sample(Example("?"), "?", [], [], "", truncated=truncated), text) == expected


def test_a_teacher_with_another_template_gets_the_tools_and_its_own_tags(trial, model_with):
    teacher = model_with("qwen3_5_think", special=["<think>", "</think>"])
    objective = {"name": "distill", "teacher": {"path": teacher}, "on_policy_fraction": 0}
    run = trial(NO_EXPORT, {"objective": objective, "train": {"prompts_per_step": 1}}, model=model_with("qwen3"))
    write_jsonl(run.data, [{"messages": [ASK, THOUGHT], "tools": [TRACK]}])
    (sample,) = run.run().samples()
    whole = AutoTokenizer.from_pretrained(teacher).apply_chat_template([ASK, THOUGHT], [TRACK])["input_ids"]
    assert sample["teacher_prompt_ids"] + sample["teacher_completion_ids"] == whole[:-1]


def test_a_teacher_that_only_thought_teaches_a_student_that_may_not_think_nothing(trial, model_with):
    teacher = {"path": model_with("deepseek_r1_distill")}
    layer = {"objective": {"name": "distill", "teacher": teacher, "on_policy_fraction": 0, "seq_kd": True}}
    run = trial(NO_EXPORT, layer, {"rollout": {"max_new_tokens": 1}}, model=model_with("qwen3_5_nothink"))
    run.run("train.prompts_per_step=1", record=False)
    assert "the teacher was cut off" in run.output and run.metrics()[0]["grad_norm"] == 0

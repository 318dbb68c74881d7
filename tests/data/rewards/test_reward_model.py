"""A sequence classifier as the reward, against the stock model on one sample at a time."""

import functools
import shutil

import pytest
import torch
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

from oneloop import Example, Sample, UserError
from oneloop.data.rewards.reward_config import RewardModelConfig
from oneloop.data.rewards.reward_model import RewardModel
from oneloop.plan.memory.choosing import plan_memory
from oneloop.plan.memory.hardware import GIB, Hardware
from oneloop.plan.prepare import prepare_run
from oneloop.plan.report import memory_table
from oneloop.settings.load import load_run
from tests.support.runs import NO_EXPORT, write_jsonl

SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


@pytest.fixture(scope="module")
def judge(tiny, tmp_path_factory):
    """A decoder with a chat template and one output, as most reward models are. It names no padding token."""
    folder = tmp_path_factory.mktemp("judge")
    torch.manual_seed(3)
    config = AutoConfig.from_pretrained(tiny(), num_labels=1, pad_token_id=None)
    AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    AutoTokenizer.from_pretrained(tiny()).save_pretrained(folder)
    return folder


def with_model(model):
    return {"task": {"rewards": {"accuracy": None, "judge": {"model": model}}}}


def sample_of(prompt, text):
    return Sample(Example(prompt), prompt, [], [], text)


@functools.cache
def stock_classifier(path):
    return AutoTokenizer.from_pretrained(path), AutoModelForSequenceClassification.from_pretrained(path)


@torch.no_grad()
def stock_logits(path, encode):
    tokenizer, model = stock_classifier(path)
    return [model(**{name: torch.tensor([ids]) for name, ids in one.items()}).logits[0] for one in encode(tokenizer)]


@pytest.mark.parametrize(("world", "batch_tokens"), [(1, 8192), (2, 100)])
def test_batched_scores_are_those_of_each_conversation_alone(trial, judge, world, batch_tokens):
    run = trial(NO_EXPORT, with_model({"path": judge, "batch_tokens": batch_tokens}))
    write_jsonl(run.data, [{"prompt": text, "question": text} for text in ("Hi", "Name a colour.", "2+2?")])
    samples = [sample for sample in run.run(world=world).samples() if "<|" not in sample["completion"]]
    turns = [(("user", s["info"]["question"]), ("assistant", s["completion"])) for s in samples]
    chats = [[{"role": role, "content": text} for role, text in chat] for chat in turns]
    expected = stock_logits(judge, lambda tokenizer: map(tokenizer.apply_chat_template, chats))
    assert len(samples) > 8 and run.metrics()[0]["grad_norm"] > 0
    assert [sample["reward"] for sample in samples] == pytest.approx([float(one) for one in expected], abs=1e-4)


@pytest.mark.families
@pytest.mark.parametrize("form", ["auto", "pair", "completion"])
def test_a_real_classifier(form):
    pairs = [("The film was", " a delight."), ("My view:", " Dull, slow and far too long."), ("Say nothing.", "")]
    model = RewardModel("key", RewardModelConfig(path=SENTIMENT, label="POSITIVE", input=form))
    rewards, _ = model([sample_of(*pair) for pair in pairs])
    texts = [{"auto": ["".join(pair)], "pair": pair, "completion": pair[1:]}[form] for pair in pairs]
    logits = stock_logits(SENTIMENT, lambda t: ({"input_ids": t(*([x] for x in own))["input_ids"][0]} for own in texts))
    assert rewards == pytest.approx([float(one.softmax(0)[1]) for one in logits], abs=1e-4)
    assert rewards[0] > 0.99 and rewards[1] < 0.01


@pytest.mark.families
def test_a_long_sample_loses_its_start_and_a_special_token_stays_text(judge, capsys):
    model = RewardModel("key", RewardModelConfig(path=SENTIMENT, label=1))
    texts = [("Wonderful. " * 900, "Awful. " * 300), ("", "Fine [SEP] day"), ("", "Fine [ SEP ] day")]
    (long, spelled, spaced), were_cut = model([sample_of(*pair) for pair in texts])
    assert long < 0.1 and were_cut == [True, False, False] and "lose their start" in capsys.readouterr().out
    assert spelled == pytest.approx(spaced, abs=1e-6)
    chat = RewardModel("key", RewardModelConfig(path=str(judge)))
    ids = [chat._encode(sample_of("Hi", text))[0]["input_ids"] for text in ("<|user|>", "a")]
    assert len(ids[0]) - len(ids[1]) == len("<|user|>") - 1


def test_the_plan_counts_it_without_loading_it(trial):
    def plan(*layers):
        (spec,) = prepare_run(load_run(trial(*layers).config, ["train.precision=auto"]))
        assert all(function.model._model is None for function in spec.task.functions if function.model)
        return plan_memory(spec, Hardware(80 * GIB, 8))

    with_it = plan(with_model({"path": SENTIMENT, "label": 1, "batch_tokens": 1}))
    assert 2 * 66_955_010 < with_it.update_peak - plan().update_peak < 2 * 80e6  # whole on each GPU, in bf16
    assert any("reward models" in line for line in memory_table(with_it))


def test_a_resume_refuses_other_weights(trial, judge, tmp_path):
    copy = shutil.copytree(judge, tmp_path / "judge")
    run = trial(with_model(copy), {"checkpoint": {"every": 1}}).run()
    run.run("train.steps=2", "task.rewards.judge.model={path: %s, batch_tokens: 50}" % copy)  # noqa: UP031
    AutoModelForSequenceClassification.from_config(AutoConfig.from_pretrained(judge)).save_pretrained(copy)
    run.attempt("train.steps=3").refused("task.rewards.judge.model.path", "not those")


def test_mistakes_are_named_before_weights_load(trial, tiny, judge):
    for model, words in [
        (tiny(), "needs a trained sequence classifier"),
        (SENTIMENT, "label: say which .* NEGATIVE, POSITIVE"),
        ({"path": SENTIMENT, "label": "POSITIV"}, "Did you mean 'POSITIVE'"),
        ({"path": SENTIMENT, "label": 2}, "has no '2'"),
        ({"path": SENTIMENT, "label": 1, "input": "chat"}, "no chat template"),
        ({"path": judge, "label": 0}, "label: it can have no effect"),
    ]:
        with pytest.raises(UserError, match=f"task.rewards.judge.model.*{words}"):
            prepare_run(load_run(trial(with_model(model)).config))
    for other in ("function=exact_match", "isolated=true"):
        with pytest.raises(UserError, match=r"task\.rewards\.judge: "):
            load_run(trial(with_model(judge)).config, [f"task.rewards.judge.{other}"])

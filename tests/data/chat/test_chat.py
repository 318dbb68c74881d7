"""Prompts become exactly the ids that the model's own template gives."""

import copy

import pytest
from tokenizers.processors import TemplateProcessing
from transformers import AutoTokenizer

from oneloop import Example, TaskConfig
from oneloop.data.chat.chat_format import ChatFormat
from oneloop.models.hf.model_spec import read_model_spec
from oneloop.models.hf.scratch import byte_tokenizer
from oneloop.settings.schema import ModelConfig

USER = {"role": "user", "content": "Hi"}
TEMPLATE = (
    "<s>{% for m in messages %}{{ m.role }}:{{ m.content }}<turn>\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% if enable_thinking is false %}<done>{% endif %}{% endif %}"
)


def chat(tokenizer, stop_ids=(), **settings):
    return ChatFormat(tokenizer, TaskConfig(name="prompts", **settings), stop_ids)


def target_ids(form, text, prompt="Hi"):
    example = Example(prompt, text)
    return form.encode_target(*form.target(prompt, example, example.reference))


def cached(name):
    try:
        return AutoTokenizer.from_pretrained(name, local_files_only=True)
    except OSError:
        pytest.skip(f"{name} is not in the hub cache")


@pytest.fixture(scope="module")
def tokenizer():
    """As in Llama 3 and Gemma, both the tokenizer and the template write a BOS, and a turn does not end in EOS."""
    tokenizer = byte_tokenizer([])
    tokenizer.add_special_tokens({"bos_token": "<s>", "extra_special_tokens": ["<turn>"]})
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", tokenizer.bos_token_id)]
    )
    tokenizer.chat_template = TEMPLATE
    return tokenizer


@pytest.mark.parametrize("templated", [True, False])
def test_a_prompt_has_one_bos(tokenizer, templated):
    assert tokenizer.encode("x")[0] == tokenizer.bos_token_id
    form = chat(tokenizer, chat_template=templated)
    expected = "<s>user:Hi<turn>assistant:" if templated else "<s>Hi"
    assert tokenizer.decode(form.encode_prompt("Hi")).replace("\n", "") == expected
    assert tokenizer.bos_token_id not in target_ids(form, "Yes")


def test_the_system_prompt_goes_before_prompts_that_have_none(tokenizer):
    form, prompt = chat(tokenizer, system_prompt="Be brief"), [USER]
    before = copy.deepcopy(prompt)
    assert form.render("Hi") == form.render(prompt) == "<s>system:Be brief<turn>\nuser:Hi<turn>\nassistant:"
    assert prompt == before
    assert form.render([{"role": "system", "content": "Own"}, USER]) == "<s>system:Own<turn>\nuser:Hi<turn>\nassistant:"


def test_template_arguments_reach_the_template(tokenizer):
    off = chat(tokenizer, chat_template_kwargs={"enable_thinking": False})
    assert off.render("Hi") == chat(tokenizer).render("Hi") + "<done>"


def test_an_answer_ends_with_the_templates_token(tokenizer):
    form, turn = chat(tokenizer), tokenizer.convert_tokens_to_ids("<turn>")
    assert tokenizer.decode(target_ids(form, "Yes")) == "Yes<turn>"
    assert form.stop_ids == {turn, tokenizer.eos_token_id}


def test_every_declared_stop_id_ends_a_turn(tiny):
    source = read_model_spec(ModelConfig(path=str(tiny())))
    form, text = chat(source.tokenizer, source.stop_ids), source.tokenizer.encode("Yes")
    assert form.stop_ids == {source.tokenizer.eos_token_id, *range(200, 220)}
    assert {form.decode([*text, stop]) for stop in form.stop_ids} == {"Yes"}


def test_text_is_cut_behind_the_first_stop_string(tokenizer):
    assert chat(tokenizer, stop=["c", "b"]).decode(tokenizer.encode("abcd", add_special_tokens=False)) == "ab"


def test_smollm2_gets_its_templates_own_ids():
    tokenizer = cached("HuggingFaceTB/SmolLM2-135M-Instruct")
    form = chat(tokenizer)
    assert form.encode_prompt("Hi") == tokenizer.apply_chat_template([USER], add_generation_prompt=True)["input_ids"]
    whole = tokenizer.apply_chat_template([USER, {"role": "assistant", "content": "Hello there"}])["input_ids"]
    assert form.encode_prompt("Hi") + target_ids(form, "Hello there") + tokenizer.encode("\n") == whole


def test_gpt2_gets_plain_text():
    form = chat(cached("openai-community/gpt2"))
    assert form.encode_prompt("Hello world") == [15496, 995]
    assert target_ids(form, "Hello", "Say:") == [15496, 50256]
    assert form.render([USER, {"role": "assistant", "content": "Yes?"}, USER]) == (
        "User: Hi\n\nAssistant: Yes?\n\nUser: Hi\n\nAssistant:"
    )

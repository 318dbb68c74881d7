"""A folder as another tool saved it loads, or its fault is named before any weights load."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from oneloop import UserError
from oneloop.models.hf.model_spec import read_model_spec
from oneloop.settings.schema import ModelConfig
from tests.support import plain
from tests.support.runs import ROWS, write_jsonl


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny(), tmp_path / "model")


def read(path, **settings):
    return read_model_spec(ModelConfig(path=str(path), **settings))


def change(file, **keys):
    file.write_text(json.dumps(json.loads(file.read_text()) | keys))


def remove(folder, *patterns):
    for file in (file for pattern in patterns for file in folder.glob(pattern)):
        file.unlink()


def weights_as(name):
    return lambda folder: (folder / "model.safetensors").rename(folder / name)


def compiled(folder):
    tensors = load_file(file := folder / "model.safetensors")
    save_file({f"_orig_mod.{name}": tensor.clone() for name, tensor in tensors.items()}, file)


def half_of_the_shards(folder):
    weights_as("a.safetensors")(folder)
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"x": "a.safetensors", "y": "b.safetensors"}}')


def a_trainers_output(folder):
    for step in (90, 100):
        (folder / f"checkpoint-{step}").mkdir()
        shutil.copy(folder / "config.json", folder / f"checkpoint-{step}")
    remove(folder, "*.*")


OWN_CODE = {"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config", "AutoModelForCausalLM": "mine.Model"}}
FAULTS = {
    "has no tokenizer files": lambda folder: remove(folder, "tokenizer*"),
    "no tokenizer files, such as": lambda folder: remove(folder, "tokenizer.json"),
    "needs remote code": lambda folder: change(folder / "config.json", **OWN_CODE),
    "holds no weights": weights_as("training_args.bin"),
    "holds GGUF": weights_as("model.gguf"),
    "holds verl's shards": weights_as("model_world_size_8_rank_0.pt"),
    "holds FSDP's shards": weights_as("__0_0.distcp"),
    "b.safetensors is missing": half_of_the_shards,
    "tokenizer.json is a Git LFS": lambda folder: (folder / "tokenizer.json").write_text("version https://git-lfs."),
    "holds model.fp16.safetensors, but no": weights_as("model.fp16.safetensors"),
    "no language-model head": lambda folder: change(folder / "config.json", tie_word_embeddings=False),
    "Git LFS pointer": lambda folder: (folder / "model.safetensors").write_text("version https://git-lfs.github.com"),
    "cut short": lambda folder: (f := folder / "model.safetensors").write_bytes(f.read_bytes()[:-9]),
    "as torch.compile wraps them": compiled,
    r"has the shape \[261, 32\], and its config.json says \[300": lambda f: change(f / "config.json", vocab_size=300),
    "cannot read the generation_config.json": lambda folder: (folder / "generation_config.json").write_text("{"),
    r"Did you mean .*checkpoint-100\?": a_trainers_output,
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_is_named(folder, message, monkeypatch):
    monkeypatch.setattr("builtins.input", lambda *_: pytest.fail("it asked on the terminal"))
    FAULTS[message](folder)
    with pytest.raises(UserError, match=f"^model.path: .*{message}"):
        read(folder)


def test_a_file_is_no_model(folder):
    with pytest.raises(UserError, match=r"is a file\. Name the model's folder"):
        read(folder / "model.safetensors")


def test_a_processors_template_is_found_and_code_that_transformers_has_is_not_needed(folder):
    template = (folder / "chat_template.jinja").read_text()
    remove(folder, "chat_template.jinja", "generation_config.json")
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    change(folder / "config.json", auto_map=OWN_CODE["auto_map"])
    spec = read(folder)
    assert (spec.tokenizer.chat_template, type(spec.skeleton()).__name__) == (template, "LlamaForCausalLM")


def test_tokens_beyond_the_embedding_are_named_and_refused_where_they_are_used(trial, folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<move>"])
    tokenizer.save_pretrained(folder)
    run = trial({"objective": {"name": "sft"}}, model=folder)
    assert "261 rows, and none for these tokens of the tokenizer: <move>" in run.run("--dry-run").output
    write_jsonl(run.data, [*ROWS, {"prompt": "Go", "completion": "<move>"}])
    run.attempt().refused("line 5", "<move>", "resize_token_embeddings")
    assert not run.out.exists()


def test_an_adapter_brings_its_template_and_must_fit_its_base(tiny, adapter, tmp_path):
    own = shutil.copytree(adapter, tmp_path / "adapter")
    (own / "chat_template.jinja").write_text("{{ messages }}")
    assert read(own).tokenizer.chat_template == "{{ messages }}"
    with pytest.raises(UserError, match="a model of another size"):
        read(own, base=str(tiny("wide")))
    resized = {"base_model.model.lm_head.weight": torch.zeros(300, 32)}
    save_file(load_file(file := own / "adapter_model.safetensors") | resized, tmp_path / "new")
    (tmp_path / "new").replace(file)
    with pytest.raises(UserError, match=r"a resized lm_head\.weight"):
        read(own)


def test_an_adapter_whose_base_has_moved_trains_with_model_base(trial, tiny, adapter, tmp_path):
    moved = shutil.copytree(adapter, tmp_path / "adapter")
    torch.save(load_file(moved / "adapter_model.safetensors"), moved / "adapter_model.bin")  # as peft once saved it
    remove(moved, "*.safetensors")
    for gone in ("/gone/model", None):
        change(moved / "adapter_config.json", base_model_name_or_path=gone)
        with pytest.raises(UserError, match=r"is an adapter for .* Set model\.base"):
            read(moved)
    with pytest.raises(UserError, match=r"model\.base: it is for an adapter"):
        read(tiny(), base=str(tiny()))
    run = trial({"model": {"base": tiny()}, "objective": {"name": "sft"}}, model=moved).run()
    model = plain.load(tiny(), adapter)
    assert plain.distance(run.gradient(), plain.gradient(model, plain.sft_loss(model, run.samples()))) < 1e-4
    assert read(run.out / "final").base == str(tiny())

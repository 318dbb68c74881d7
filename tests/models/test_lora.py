"""An adapter that peft made either computes here what it does there, or is refused."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from oneloop.models import lora
from oneloop.models.hf.model_spec import read_model_spec
from oneloop.models.hf.weight_files import write_export
from oneloop.models.loading import load_network
from oneloop.runtime.errors import UserError
from oneloop.settings.schema import Config, LoraConfig, ModelConfig, ObjectiveConfig, TaskConfig
from tests.support import plain
from tests.support.adapters import made_by_peft
from tests.support.models import write_model
from tests.support.ranks import in_group

IDS = torch.tensor([[1, 2, 3, 4, 5]])


def edited(adapter, folder, **fields):
    file = shutil.copytree(adapter, folder) / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))
    return ModelConfig(path=str(folder))


@pytest.mark.parametrize(
    "fields",
    [
        {"init_lora_weights": "pissa_niter_4"},
        {"init_lora_weights": "olora"},
        {"alora_invocation_tokens": [1, 2], "task_type": "CAUSAL_LM"},
        {"layer_replication": [[0, 2], [1, 2]]},
        {"use_dora": True},
        {"revision": "v2", "base_model_name_or_path": "/no/such/folder"},
        {"bias": "all"},
        {"modules_to_save": ["norm"]},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_other_kinds_of_adapter_are_refused_by_their_setting(adapter, tmp_path, fields):
    with pytest.raises(UserError, match=rf"teacher: .* not a plain LoRA adapter: it sets {next(iter(fields))}\."):
        read_model_spec(edited(adapter, tmp_path / "adapter", **fields), key="teacher")


def test_saved_embeddings_are_refused_if_they_differ_from_the_base(trial, tiny, tmp_path):
    file = made_by_peft(tmp_path / "adapter", tiny(), save_embedding_layers=True) / lora.WEIGHTS_FILE
    trial(model=file.parent).run()
    save_file({name: tensor + ("embed_tokens" in name) for name, tensor in load_file(file).items()}, file)
    trial(model=file.parent).attempt().refused("embed_tokens", "Merge it")


def test_targets_that_the_base_lacks_are_named(adapter, tmp_path):
    source = read_model_spec(edited(adapter, tmp_path / "adapter", target_modules=["c_attn"]))
    with pytest.raises(UserError, match=r"model\.lora: .*c_attn"):
        lora.inject(source.skeleton(), source.lora)


def network_of(**settings):
    model = ModelConfig(**settings)
    config = Config(output_dir=".", model=model, task=TaskConfig(name="prompts"), objective=ObjectiveConfig())
    return load_network(read_model_spec(model), config)


@torch.no_grad()
def check_round_trips(base, adapter, moe, out):
    network = network_of(path=str(adapter))
    with lora.switched_off(network.model):  # the merge below shows that each layer gets its own scale back
        without = network.forward_packed([([1], [2, 3, 4, 5, 0])], lambda states, head: head(states))
    torch.testing.assert_close(without, plain.load(base)(IDS).logits[0], atol=1e-4, rtol=0)
    write_export(network, out / "adapter")
    write_export(network, out / "merged", merge=True)
    expected = plain.load(base, adapter)(IDS).logits
    assert not torch.allclose(expected[0], without, atol=0.1)
    for model in (plain.load(base, out / "adapter"), plain.load(out / "merged")):
        torch.testing.assert_close(model(IDS).logits, expected, atol=1e-4, rtol=0)
    assert AutoTokenizer.from_pretrained(out / "merged").model_max_length == 77

    write_export(network_of(path=str(moe), lora=LoraConfig(rank=2)), out / "moe")
    saved = load_file(out / "moe" / lora.WEIGHTS_FILE).keys()
    assert {key.split(".")[4] for key in saved if ".mlp." in key} == {"0"}
    assert saved == {
        n.replace(".default", "") for n, _ in plain.load(moe, out / "moe").named_parameters() if "lora_" in n
    }


def test_scales_ranks_and_dense_layers_beside_experts_make_the_round_trip(tiny, tmp_path):
    base = shutil.copytree(tiny(), tmp_path / "base")
    AutoTokenizer.from_pretrained(base, model_max_length=77).save_pretrained(base)
    settings = {"use_rslora": True, "rank_pattern": {"q_proj": 2}, "alpha_pattern": {"v_proj": 3}}
    adapter = made_by_peft(tmp_path / "adapter", base, layers_to_transform=[1], **settings)
    moe = write_model(tmp_path / "moe", "moe", mlp_only_layers=[0])
    in_group(check_round_trips, base, adapter, moe, tmp_path / "out")

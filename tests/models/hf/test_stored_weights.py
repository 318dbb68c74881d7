"""Every tensor and setting in a model's files is used as it is stored, or is named."""

import contextlib
import functools
import io
import json
import random
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from oneloop import UserError, evaluate
from oneloop.models.hf import fp8
from oneloop.models.hf.model_spec import read_model_spec
from oneloop.plan.prepare import prepare_run
from oneloop.runtime import ranks
from oneloop.settings.load import load_run
from oneloop.settings.schema import ModelConfig
from oneloop.update.agents import Agents
from tests.support import plain
from tests.support.families import write_family
from tests.support.hub_server import HubServer
from tests.support.pool import in_pool
from tests.support.ranks import in_group

STILL = {"objective": {"name": "sft"}, "train": {"lr": 0}}
DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.int8)


def save(tensors, file):
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, file, {"format": "pt"})


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def changed_at_random(tensors, rng):
    """The tensors with one added, dropped or retyped, what was done, and to which name."""
    kind, name = rng.choice(["add", "drop", "retype"]), rng.choice(sorted(tensors))
    if kind == "drop":
        return {key: tensor for key, tensor in tensors.items() if key != name}, kind, name
    if kind == "retype":  # with noise, so that any rounding on the way shows
        noisy = tensors[name].float() + 1e-3 * torch.rand(tensors[name].shape)
        return tensors | {name: noisy.to(rng.choice(DTYPES))}, kind, name
    names = [f"{name}_scale", name.replace("weight", "bias"), name.replace(".0.", ".7."), f"v_head.{name}"]
    names += [name.removeprefix("model."), name.replace("lora_A", "lora_magnitude_vector")]
    added = rng.choice([other for other in names if other not in tensors])
    return tensors | {added: tensors[name] + 1}, kind, added


def load_changed_copies(config_file, source, folder, count):
    """Each load is exported at once, and the export must hold the values of the files."""
    rng, outcomes = random.Random(0), set()
    torch.manual_seed(0)
    (file,) = shutil.copytree(source, folder / "changed").glob("*.safetensors")
    whole = {name: tensor.bfloat16() for name, tensor in load_file(file).items()}
    if (folder / "changed/config.json").exists():
        edit_json(folder / "changed/config.json", dtype="bfloat16")
    (config,) = load_run(config_file, [f"model.path={folder / 'changed'}"]).phases
    for number in range(count):
        tensors, kind, name = changed_at_random(whole, rng)
        file.unlink()
        save(tensors, file)
        ranks.PRINTED_ONCE.clear()
        try:
            with contextlib.redirect_stdout(io.StringIO()) as said:
                (export := folder / str(number)).mkdir()
                Agents(read_model_spec(config.model), config).export(export)
        except UserError:
            assert kind != "retype" or tensors[name].dtype.itemsize == 1, name
            outcomes.add((kind, "refused"))
            continue
        exported = load_file(export / file.name)
        assert tensors.keys() - exported.keys() == ({name} if kind == "add" else set()), (kind, name)
        assert kind != "add" or name in said.getvalue(), name
        assert all(tensor.float().equal(tensors[key].float()) for key, tensor in exported.items()), (kind, name)
        outcomes.add((kind, "exact"))
    assert {("add", "refused"), ("drop", "refused"), ("retype", "refused"), ("retype", "exact")} <= outcomes


@pytest.mark.families
@pytest.mark.parametrize("name", ["SmolLM3", "Qwen3-MoE", "Nemotron-H", "Gemma-3", "Qwen3.5", "adapter"])
def test_a_load_with_one_tensor_added_dropped_or_retyped_is_exact_or_refused(trial, published, adapter, tmp_path, name):
    source = adapter if name == "adapter" else published(name)
    in_group(load_changed_copies, trial(STILL).config, source, tmp_path, 24)


def test_fp32_tensors_under_a_bf16_config_reach_an_export_and_a_merge_unrounded(trial, tmp_path):
    source = write_family(tmp_path / "model", "Qwen3.5")
    stored = load_file(source / "model.safetensors")
    stored = {name: t if "A_log" in name or "visual.merger" in name else t.bfloat16() for name, t in stored.items()}
    save(stored, source / "model.safetensors")
    edit_json(source / "config.json", dtype="bfloat16")
    expected = {name: tensor.float() for name, tensor in stored.items()}
    torch.testing.assert_close(trial(STILL, model=source).run().weights(), expected, atol=0, rtol=0)

    run = trial(STILL, {"model": {"lora": {"rank": 2}}}, model=source).run()
    merging = [str(run.config), f"model.path={run.out / 'final'}", "train.precision=bf16", "--merge", "merged"]
    in_pool(evaluate.main, merging, cwd=run.folder).succeeded()
    torch.testing.assert_close(load_file(run.folder / "merged/model.safetensors"), expected, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("shape", "block", "scales", "suffix"),
    [
        ((6, 10), [4, 8], (2, 2), "_scale_inv"),  # The last blocks are short.
        ((3, 8, 6), [4, 4], (3, 2, 2), "_scale_inv"),  # fused experts
        ((6, 10), None, (), "_scale"),
        ((6, 10), None, (6, 1), "_scale"),
    ],
)
def test_an_fp8_weight_is_its_code_times_the_scale_of_its_block(shape, block, scales, suffix):
    torch.manual_seed(0)
    codes, scale = torch.randn(shape).to(torch.float8_e4m3fn), torch.rand(scales)
    stored = {"a.weight": codes, f"a.weight{suffix}": scale, "a.input_scale": torch.tensor(1.0)}
    ((name, weight),) = fp8.dequantize(stored, block, torch.float32).items()
    for *expert, row, column in torch.cartesian_prod(*map(torch.arange, shape)).tolist():
        place = (*expert, row // block[0], column // block[1]) if block else (row, 0)[: len(scales)]
        assert name == "a.weight" and weight[*expert, row, column] == codes.float()[*expert, row, column] * scale[place]
    for wrong in ({"a.weight": codes}, stored | {f"a.weight{suffix}": torch.rand(5, 5)}):
        with pytest.raises(UserError, match="quantized"):
            fp8.dequantize(wrong, block, torch.float32)


@pytest.mark.processes
def test_an_adapter_on_routed_experts_is_refused(trial, published, tmp_path):
    base = published("Qwen3-MoE")
    layers = {key[:-7]: t.shape for key, t in load_file(base / "model.safetensors").items() if "_proj." in key}
    tensors = {f"base_model.model.{name}.lora_A.weight": torch.ones(4, shape[1]) for name, shape in layers.items()}
    tensors |= {f"base_model.model.{name}.lora_B.weight": torch.ones(shape[0], 4) for name, shape in layers.items()}
    save(tensors, tmp_path / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 4, "target_modules": list(layers), "base_model_name_or_path": str(base)}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    trial(STILL, model=tmp_path).attempt().refused("experts.0.", "Routed experts")


def test_an_adapters_settings_are_used_or_refused(trial, tiny, adapter, tmp_path):
    seven = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
    read_model_spec(ModelConfig(path=str(adapter), lora={"rank": 4, "targets": seven}))
    with pytest.raises(UserError, match=r"model\.lora\.targets: .* adapts down_proj, gate_proj"):
        read_model_spec(ModelConfig(path=str(adapter), lora={"rank": 4, "targets": seven[:2]}))
    phases = [{"name": "a"}, {"name": "b", "model": {"lora": {"targets": seven}}}]
    run = trial({"model": {"lora": {"rank": 4}}, "phases": phases})
    prepare_run(load_run(run.config))
    with pytest.raises(UserError, match="the adapter of an earlier phase"):
        prepare_run(load_run(run.config, ["phases.b.model.lora.targets=[q_proj]"]))

    copy = shutil.copytree(adapter, tmp_path / "copy")
    shutil.copy(tiny() / "model.safetensors", copy)
    with pytest.raises(UserError, match="both an adapter and a whole model"):
        read_model_spec(ModelConfig(path=str(copy)))
    edit_json(copy / "adapter_config.json", lora_alpha=0)
    with pytest.raises(UserError, match="lora_alpha of 0"):
        read_model_spec(ModelConfig(path=str(copy)))


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}


def test_rope_settings_that_would_have_no_effect_are_named(trial, tiny, published, tmp_path, capsys):
    model = shutil.copytree(tiny(), tmp_path / "model")
    edit_json(model / "config.json", rope_parameters={"rope_type": "default", "rope_theta": 1e6}, rope_scaling=YARN)
    with pytest.raises(UserError, match=r"the rope_theta 1e\+06 under `rope_parameters`"):
        read_model_spec(ModelConfig(path=str(model)))
    edit_json(model / "config.json", rope_scaling=YARN | {"rope_theta": 1e6})
    prepare_run(load_run(trial({"rollout": {"max_model_len": 4096}}, model=model).config))
    assert "`max_position_embeddings` in its config.json. Its YaRN settings reach 4096" in capsys.readouterr().out

    with_tower = shutil.copytree(published("Qwen3.5"), tmp_path / "with_tower")
    edit_json(with_tower / "config.json", rope_scaling={"rope_type": "linear", "factor": 4.0})
    with pytest.raises(UserError, match="the factor 4 under `rope_scaling`"):
        read_model_spec(ModelConfig(path=str(with_tower)))


def test_longrope_ends_where_a_row_would_depend_on_its_batch(tiny, tmp_path):
    model = shutil.copytree(tiny(), tmp_path / "model")
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 256, "factor": 4.0}
    for short, limit in (([1.0] * 4, 256), ([2.0] * 4, 1024)):
        edit_json(model / "config.json", rope_parameters=rope | {"short_factor": short, "long_factor": [2.0] * 4})
        assert read_model_spec(ModelConfig(path=str(model))).max_length == limit


def use_hub(url, cache):
    import huggingface_hub
    from huggingface_hub import constants
    from huggingface_hub.utils import _http

    constants.ENDPOINT, constants.HF_HUB_CACHE, constants.HF_HUB_OFFLINE = url, str(cache), False
    constants.HUGGINGFACE_CO_URL_TEMPLATE = url + "/{repo_id}/resolve/{revision}/{filename}"
    huggingface_hub.hf_api.api.endpoint = url
    _http.time.sleep = lambda _: None  # its pauses between tries


def stop_ids_on_each_rank(expected):
    assert ranks.all_gather(read_model_spec(ModelConfig(path="someone/tiny")).stop_ids) == [expected] * 2


@pytest.mark.processes
@pytest.mark.parametrize(
    ("name", "status"),
    [("generation_config.json", 429), ("chat_template.jinja", 503), ("generation_config.json", 404), (None, 200)],
)
def test_only_the_hubs_word_that_a_file_is_absent_lets_a_run_go_without_it(trial, tiny, tmp_path, name, status):
    end = plain.AutoTokenizer.from_pretrained(tiny()).eos_token_id
    with HubServer(tiny()) as hub:
        hub.statuses[name] = status
        options = {"world": 2, "setup": [functools.partial(use_hub, hub.url, tmp_path / "cache")]}
        if status in (429, 503):
            trial(model="someone/tiny").attempt(**options).refused("model.path", name, status)
        else:
            in_group(stop_ids_on_each_rank, [end, end] if name else [end, *range(200, 220), end], **options)
            assert hub.asked.count("generation_config.json") == 1

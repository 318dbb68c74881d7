"""A run that does not fit gets a verdict, and advice that does fit when it is pasted."""

import pytest
from transformers import Qwen2Config, Qwen3Config, Qwen3MoeConfig

from oneloop import train
from oneloop.plan.engines import Engines
from oneloop.plan.memory import choosing
from oneloop.plan.memory.advice import advise
from oneloop.plan.memory.choosing import Planner
from oneloop.plan.memory.hardware import GIB, Hardware
from oneloop.plan.prepare import prepare_run
from oneloop.runtime import ranks
from oneloop.runtime.folder import PhaseFolder
from oneloop.settings.load import load_run
from tests.support.pool import in_pool

pytestmark = pytest.mark.plan

QWEN3 = {"num_attention_heads": 32, "head_dim": 128, "vocab_size": 151936}
QWEN3_8B = {"num_hidden_layers": 36, "hidden_size": 4096, "intermediate_size": 12288, "num_key_value_heads": 8}
QWEN3_30B_A3B = {"num_hidden_layers": 48, "hidden_size": 2048, "num_key_value_heads": 4}
QWEN3_30B_A3B |= {"num_experts": 128, "moe_intermediate_size": 768}
# 4.5 billion weights in two layers, which are quick to plan.
WIDE = {"num_hidden_layers": 2, "hidden_size": 12288, "intermediate_size": 36864, "vocab_size": 20000}
WIDE |= {"num_attention_heads": 100, "num_key_value_heads": 100, "head_dim": 128}
GRPO = {"rollout": {"group_size": 8, "max_new_tokens": 24}, "train": {"prompts_per_step": 32}}
LORA = {"model": {"lora": {"rank": 32}}}


@pytest.fixture
def run_on(trial, tmp_path):
    """A run on a model of which there is only the config."""

    def write(architecture, *layers):
        architecture.save_pretrained(tmp_path / "model")
        return trial(GRPO, *layers, model=tmp_path / "model")

    return write


def dry_run(run, *arguments):
    """The exit status, and the output."""
    outcome = in_pool(train.main, [str(run.config), "--dry-run", *arguments], cwd=run.folder)
    return outcome.codes[0], outcome.output


def advised_arguments(output):
    lines = output.splitlines()
    return [
        lines[number + 1].lstrip("#").split() for number, line in enumerate(lines) if "Advice: the run fits" in line
    ]


def advice_for(run, hardware):
    return "\n".join(advise(prepare_run(load_run(run.config), dry_run=True), Planner(hardware)))


@pytest.mark.parametrize(
    ("architecture", "layer", "flags", "first_keys", "gpus"),
    [
        (Qwen3Config(**QWEN3 | QWEN3_8B), LORA, ["--gpus=1", "--gpu-memory=24"], "rollout.engine=torch", "--gpus=4"),
        (Qwen3MoeConfig(**QWEN3 | QWEN3_30B_A3B), {}, ["--gpus=8"], "model.lora.rank=32", "--gpus=16"),
    ],
    ids=["8B with LoRA on 24 GiB", "30B-A3B on 8 x 80 GiB"],
)
def test_the_run_fits_with_the_arguments_that_are_advised(run_on, architecture, layer, flags, first_keys, gpus):
    run = run_on(architecture, layer)
    status, output = dry_run(run, *flags)
    assert status == 3 and output.splitlines()[-1].startswith("# Verdict: the run does not fit on ")
    on_these_gpus, on_more_gpus = advised_arguments(output)
    assert on_these_gpus[0] == first_keys and on_more_gpus[-1] == gpus
    for arguments in (on_these_gpus, on_more_gpus):
        status, output = dry_run(run, *flags, *arguments)
        assert status == 0 and output.splitlines()[-1].startswith("# Verdict: the run should fit on ")


def test_one_phase_that_does_not_fit_decides_the_verdict_and_the_output_is_still_a_config(run_on, tmp_path):
    huge = {"train": {"micro_batch_tokens": 10**6, "activation_checkpointing": False, "prompts_per_step": 1024}}
    run = run_on(Qwen2Config(**WIDE), {"phases": [{"name": "first"} | huge, {"name": "second"}]})
    status, output = dry_run(run, "--gpus=8")
    assert status == 3 and output.count("It should fit.") == 1
    assert output.splitlines()[-1].startswith("# Verdict: the run does not fit on 8 GPUs with 80 GiB (in first).")
    assert advised_arguments(output) == [["train.micro_batch_tokens=auto"]]
    (tmp_path / "again.yaml").write_text(output)
    assert load_run(tmp_path / "again.yaml").resolved() == load_run(run.config).resolved()


@pytest.mark.parametrize("heads", [96, 100])
def test_changes_are_combined_and_the_tensor_parallel_size_divides_the_heads(run_on, heads):
    """Beside the trainer there is room for an eighth of the 44 GiB of weights, and not for a quarter."""
    sizes = {"num_hidden_layers": 12, "num_attention_heads": heads, "num_key_value_heads": heads}
    rollout = {"max_prompt_tokens": 64, "vllm": {"gpu_memory_utilization": 0.9}}
    layer = {"model": {"lora": {"targets": ["q_proj"]}}, "rollout": rollout}
    advised = advised_arguments(advice_for(run_on(Qwen2Config(**WIDE | sizes), layer), Hardware(23 * GIB, 8)))
    if heads % 8 == 0:
        assert advised == [["rollout.vllm.gpu_memory_utilization=null", "rollout.vllm.tensor_parallel=8"]]
    else:
        (arguments,) = advised
        assert "rollout.vllm.tensor_parallel=4" in arguments and arguments[-1] == "--gpus=16"


def test_where_nothing_helps_the_advice_says_so(run_on):
    """The overhead alone is over 2 GiB."""
    said = advice_for(run_on(Qwen2Config(**WIDE)), Hardware(2 * GIB, 256))
    assert said.startswith("Advice: the plan found no change with which the run fits.")


def test_lora_is_not_advised_where_start_up_would_refuse_it(run_on, monkeypatch):
    (spec,) = prepare_run(load_run(run_on(Qwen2Config(**WIDE)).config), dry_run=True)
    planner = Planner(Hardware(60 * GIB, 1))

    def advises_lora():
        return "model.lora.rank" in "".join(advise([spec], planner))

    assert advises_lora()
    spec.config.rollout.sharing = "separate"
    assert not advises_lora()
    spec.config.rollout.sharing = None
    monkeypatch.setattr(PhaseFolder, "has_trained", lambda _: True)  # a run cannot resume with other weights to train
    assert not advises_lora()


def test_a_real_run_warns_with_the_advice_of_the_dry_run(run_on, monkeypatch):
    huge = {"rollout": {"engine": "torch"}, "train": {"micro_batch_tokens": 10**6, "prompts_per_step": 1024}}
    run, printed = run_on(Qwen2Config(**WIDE), LORA, huge), []
    specs = prepare_run(load_run(run.config), dry_run=True)
    monkeypatch.setattr(choosing, "this_machine", lambda: Hardware(80 * GIB, 1))
    monkeypatch.setattr(ranks, "print0", printed.append)
    Engines(specs)
    assert printed[0].startswith("warning: by the memory plan, the run does not fit. The update would take")
    assert "\n".join(printed[1:]) == advice_for(run, Hardware(80 * GIB, 1))
    assert printed[-1].split() == ["train.micro_batch_tokens=auto"]


@pytest.mark.parametrize("flag", ["--gpu-memory=inf", "--gpu-memory=nan", "--gpus=0", "--gpus-per-node=-1"])
def test_hardware_that_cannot_exist_is_refused(flag, capsys):
    with pytest.raises(SystemExit, match="2"):
        train.main(["config.yaml", "--dry-run", flag])
    assert "take a positive number" in capsys.readouterr().err

"""Stock peft models, to set beside the trainer's adapters."""

from peft import LoraConfig, get_peft_model

from tests.support import plain


def made_by_peft(folder, base, save_embedding_layers=False, **settings):
    config = LoraConfig(**{"r": 4, "target_modules": ["q_proj", "v_proj"], "init_lora_weights": False} | settings)
    get_peft_model(plain.load(base), config).save_pretrained(folder, save_embedding_layers=save_embedding_layers)
    return folder


def as_checkpointed(run, step):
    """The stock model with the weights, or the adapter, that the trainer had after a step."""
    model, folder = plain.load(run.model), run.out / "checkpoints" / f"step-{step}"
    weights = run.checkpoint_weights(step)
    if (folder / "adapter_config.json").exists():
        model = get_peft_model(model, LoraConfig.from_pretrained(folder)).eval()
        weights = {f"base_model.model.{name}": tensor for name, tensor in weights.items()}
    assert not model.load_state_dict(weights, strict=False).unexpected_keys
    return model

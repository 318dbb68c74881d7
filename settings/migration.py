"""Bring a config that an earlier release saved up to date, so that its run still resumes."""

from typing import Any

# For each section and key: the values that no longer exist, and what each is called now.
RENAMED_VALUES = {("train", "attention"): {"plain": "padded"}}
# A saved config spells out every key, and these are its last. A config that a person wrote does not have them all.
LAST_SAVED_KEYS = {"rollouts_every", "profile_step", "wandb"}


def migrate_saved_config(settings: dict[str, Any]) -> None:
    """In a config that oneloop saved, replace in place the values that have been renamed since, in all its phases.

    For example, `train.attention: plain` becomes `padded`. A config that a person wrote is left as it is.
    """
    phases = settings.get("phases")
    layers = [settings, *(phases if isinstance(phases, list) else ())]
    layers = [layer for layer in layers if isinstance(layer, dict)]
    if not any(isinstance(layer.get("log"), dict) and layer["log"].keys() >= LAST_SAVED_KEYS for layer in layers):
        return
    for layer in layers:
        for (section_name, key), new_names in RENAMED_VALUES.items():
            section = layer.get(section_name)
            if isinstance(section, dict) and isinstance(section.get(key), str):
                section[key] = new_names.get(section[key], section[key])

"""The settings of rotary position embeddings (RoPE) in a model's config.json, and the context that they allow."""

from collections.abc import Iterator
from typing import Any

SETTINGS = ("rope_theta", "factor")
LEGACY_KEYS = ("rope_scaling", "rope_theta")


def passed_over(written: dict[str, Any], architecture: Any) -> str | None:
    """Names a setting of config.json that transformers leaves without effect. `written` is that file's content.

    It takes `rope_scaling` in place of all of `rope_parameters`, and reads neither outside a `text_config`.
    """
    sections = [written, written.get("text_config") or {}]
    has_both_forms = any(own.get("rope_parameters") for own in sections) or bool(written.get("text_config"))
    in_effect = set(_settings(getattr(architecture.get_text_config(), "rope_parameters", None)))
    if not (in_effect and has_both_forms and any(own.get(key) for own in sections for key in LEGACY_KEYS)):
        return None
    for section in sections:
        for key in ("rope_parameters", *LEGACY_KEYS):
            for name, value in set(_settings({key: section.get(key)})) - in_effect:
                return (
                    f"its config.json gives the {name} {value:g} under `{key}`, and transformers would not use it. "
                    "Put all RoPE settings into `rope_parameters`, within `text_config` if there is one, and remove "
                    "`rope_scaling` and the outer `rope_theta`."
                )
    return None


def context_length(architecture: Any) -> tuple[int | None, str]:
    """The most tokens that the model takes, and where that limit comes from."""
    config = architecture.get_text_config()
    limit, reason = getattr(config, "max_position_embeddings", None), "`max_position_embeddings` in its config.json"
    for rope in _blocks(getattr(config, "rope_parameters", None)):
        original = rope.get("original_max_position_embeddings") or limit
        if not (limit and original):
            continue
        if rope.get("rope_type") == "yarn" and (rope.get("factor") or 1) * original > limit:
            reason += f". Its YaRN settings reach {int(rope['factor'] * original)} tokens, so raise that key to match"
        if (
            rope.get("rope_type") == "longrope"
            and rope.get("short_factor") != rope.get("long_factor")
            and original < limit
        ):
            return original, (
                "past it, LongRoPE would encode each row by the longest one in its batch. For longer rows, set "
                "`short_factor` to `long_factor` in its config.json"
            )
    return limit, reason


def _blocks(parameters: Any) -> list[dict[str, Any]]:
    """A model may have one block of settings for each type of layer."""
    if not isinstance(parameters, dict):
        return []
    return [parameters, *(block for value in parameters.values() for block in _blocks(value))]


def _settings(parameters: Any) -> Iterator[tuple[str, float]]:
    for block in _blocks(parameters):
        yield from ((name, float(block[name])) for name in SETTINGS if isinstance(block.get(name), int | float))

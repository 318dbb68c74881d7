"""Check the rotary position embedding (RoPE) settings in a model's config.json, and find its context length."""

from typing import Any, NamedTuple

CHECKED_SETTINGS = ("rope_theta", "factor")
LEGACY_KEYS = ("rope_scaling", "rope_theta")


def describe_ignored_setting(config_json: dict[str, Any], architecture: Any) -> str | None:
    """Return an error message if config.json has a RoPE setting that the loaded config `architecture` does not use.

    transformers lets `rope_scaling` replace all of `rope_parameters`. If there is a `text_config`, it reads neither
    key outside of that.
    """
    sections = [config_json, config_json.get("text_config") or {}]
    has_new_form = any(section.get("rope_parameters") for section in sections) or bool(config_json.get("text_config"))
    has_legacy_form = any(section.get(key) for section in sections for key in LEGACY_KEYS)
    in_effect = _numeric_settings(getattr(architecture.get_text_config(), "rope_parameters", None))
    if not (in_effect and has_new_form and has_legacy_form):
        return None
    for section in sections:
        for key in ("rope_parameters", *LEGACY_KEYS):
            ignored = _numeric_settings({key: section.get(key)}) - in_effect
            if ignored:
                name, value = next(iter(ignored))
                return (
                    f"its config.json gives the {name} {value:g} under `{key}`, and transformers would not use it. "
                    "Put all RoPE settings into `rope_parameters`, within `text_config` if there is one, and remove "
                    "`rope_scaling` and the outer `rope_theta`."
                )
    return None


class ContextLength(NamedTuple):
    """The most tokens that a model takes in one sequence."""

    tokens: int | None  # None if its config gives no limit
    reason: str  # for error messages: where the limit comes from, and how to raise it


def context_length(architecture: Any) -> ContextLength:
    """Return the model's context length in tokens, or None, together with a text on where that limit comes from.

    `architecture` is the transformers config. The limit is `max_position_embeddings`, or the shorter original length
    for a LongRoPE model that switches factors beyond it. For YaRN, the text also says how far the limit could be
    raised.
    """
    config = architecture.get_text_config()
    limit = getattr(config, "max_position_embeddings", None)
    reason = "`max_position_embeddings` in its config.json"
    if not limit:
        return ContextLength(limit, reason)
    for rope in _nested_dicts(getattr(config, "rope_parameters", None)):
        original_limit = rope.get("original_max_position_embeddings") or limit
        if rope.get("rope_type") == "yarn" and (rope.get("factor") or 1) * original_limit > limit:
            yarn_limit = int(rope["factor"] * original_limit)
            reason += f". Its YaRN settings reach {yarn_limit} tokens, so raise that key to match"
        switches_factors = rope.get("rope_type") == "longrope" and rope.get("short_factor") != rope.get("long_factor")
        if switches_factors and original_limit < limit:
            return ContextLength(
                original_limit,
                "past it, LongRoPE would encode each row by the longest one in its batch. For longer rows, set "
                "`short_factor` to `long_factor` in its config.json",
            )
    return ContextLength(limit, reason)


def _nested_dicts(parameters: Any) -> list[dict[str, Any]]:
    """Return `parameters` and every dict nested in it at any depth, or [] if `parameters` is no dict.

    A model may have a dict of RoPE settings for each type of layer.
    """
    if not isinstance(parameters, dict):
        return []
    dicts = [parameters]
    for value in parameters.values():
        dicts += _nested_dicts(value)
    return dicts


def _numeric_settings(parameters: Any) -> set[tuple[str, float]]:
    """Return (name, value) for each numeric `rope_theta` or `factor` in a dict of RoPE settings, at any depth."""
    settings = set()
    for rope in _nested_dicts(parameters):
        for name in CHECKED_SETTINGS:
            if isinstance(rope.get(name), int | float):
                settings.add((name, float(rope[name])))
    return settings

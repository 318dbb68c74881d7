"""From a provider's settings to the provider, and to what identifies its answers."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from oneloop.runtime.logs.json_text import plain_data
from oneloop.settings.schema import TaskConfig
from oneloop.tasks.goals.local import LocalChat, LocalEmbedder
from oneloop.tasks.goals.providers import Chat, Embedder, ServerChat
from oneloop.tasks.goals.settings import ChatConfig, EmbeddingConfig
from oneloop.tasks.llm_client import LlmClient

PROBES, PROBE_BYTES = 64, 4096


def open_chat(config: ChatConfig, key: str, task: TaskConfig | None = None) -> Chat:
    if config.local:
        return LocalChat(config.local, f"{key}.local", task)
    assert config.server
    return ServerChat(config.server, f"{key}.server")


def open_embedder(config: EmbeddingConfig, key: str) -> Embedder:
    if config.local:
        return LocalEmbedder(config.local, f"{key}.local")
    assert config.server
    return LlmClient(config.server, f"{key}.server")


def identity(config: ChatConfig | EmbeddingConfig) -> dict[str, Any]:
    """The settings that decide what a provider answers. A server may move, and a folder may be written again."""
    if config.server:
        settings = config.server.model_dump(mode="json", include={"model", "extra_body"})
        return {"server": settings | {"extra_body": plain_data(settings["extra_body"])}}  # without its secrets
    assert config.local
    weights = sorted(Path(config.local.path).glob("*.safetensors"))
    probe = {"weights": _probe(weights)} if weights else {}
    return {"local": config.local.model_dump(mode="json", exclude={"batch_tokens"}) | probe}


def model_name(config: ChatConfig) -> str:
    if config.local:
        return config.local.path
    assert config.server
    return config.server.model


def _probe(weights: Sequence[Path]) -> str:
    """A hash of evenly spaced pieces. Training changes nearly every number, so this tells two models apart."""
    digest = hashlib.blake2b(digest_size=8)
    for path in weights:
        with path.open("rb") as file:
            for place in range(PROBES):
                file.seek(path.stat().st_size * place // PROBES)
                digest.update(file.read(PROBE_BYTES))
    return digest.hexdigest()

"""What the fork server imports once, so that no rank has to."""

import importlib

import pytest  # noqa: F401
import torch._dynamo  # noqa: F401

import oneloop.train  # noqa: F401

for name in ("llama", "qwen2", "qwen3", "gemma2", "gpt2", "qwen3_moe"):
    importlib.import_module(f"transformers.models.{name}.modeling_{name}")

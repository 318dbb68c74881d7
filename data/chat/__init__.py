"""Conversion between chat messages and token ids: chat templates, SFT targets and tool calls."""

"""Vision-language models: their processors, vision towers and image tokens."""

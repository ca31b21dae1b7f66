"""Anthropic's Messages API, as a translation to and from a chat."""

from jax_engine.serving.http.messages.routes import count_tokens, create

__all__ = ["count_tokens", "create"]

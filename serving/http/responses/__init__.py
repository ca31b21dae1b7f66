"""OpenAI's Responses API, as a translation to and from a chat."""

from jax_engine.serving.http.responses.routes import create, retrieve

__all__ = ["create", "retrieve"]

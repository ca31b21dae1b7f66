"""Log-probabilities in OpenAI's two shapes, and in vLLM's for prompts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jax_engine import Logprob
from jax_engine.serving.core.logprobs import PositionLogprobs, for_json, likeliest
from jax_engine.serving.core.service import Service
from jax_engine.serving.http.encoding import Json


@dataclass(frozen=True)
class LogprobWriter:
    """Formats logprobs for a response, naming tokens by their text or by their ids."""

    service: Service
    as_ids: bool

    def bytes_of(self, token: int) -> bytes:
        service = self.service
        return (
            service.llm.get_token_bytes(token) if service.has_tokenizer else b"token_id:%d" % token
        )

    def for_chat(
        self, tokens: Sequence[int], entries: Sequence[PositionLogprobs], count: int
    ) -> Json:
        def item(token: int, found: Logprob) -> Json:
            spelling = self.bytes_of(token)
            if found.decoded_token is not None and not found.decoded_token.startswith(" "):
                spelling = spelling.removeprefix(b" ")  # SentencePiece's, at the start of a reply.
            return {
                "token": self._name(token, found),
                "logprob": for_json(found.logprob),
                "bytes": list(spelling),
            }

        content = [
            {
                **item(token, entry[token]),
                "top_logprobs": [item(*each) for each in likeliest(entry, count)],
            }
            for token, entry in zip(tokens, entries, strict=True)
        ]
        return {"content": content}

    def for_completion(
        self, tokens: Sequence[int], entries: Sequence[PositionLogprobs | None]
    ) -> Json:
        result: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": []}
        for token, entry in zip(tokens, entries, strict=True):
            result["tokens"].append(self._name(token, entry[token] if entry else None))
            result["token_logprobs"].append(for_json(entry[token].logprob) if entry else None)
            result["top_logprobs"].append(entry and self._by_name(entry))
        return result

    def _by_name(self, entry: PositionLogprobs) -> dict[str, float]:
        values: dict[str, float] = {}
        for token, found in likeliest(entry, -1):  # Parts of characters can share a name.
            values.setdefault(self._name(token, found), for_json(found.logprob))
        return values

    def _name(self, token: int, found: Logprob | None) -> str:
        if self.as_ids or (found is not None and found.decoded_token is None):
            return f"token_id:{token}"
        if found is not None:
            return str(found.decoded_token)
        return self.bytes_of(token).decode(errors="replace")


def for_prompt(entries: Sequence[PositionLogprobs | None]) -> list[Any]:
    def item(found: Logprob) -> Json:
        return {**vars(found), "logprob": for_json(found.logprob)}

    return [entry and {str(token): item(entry[token]) for token in entry} for entry in entries]

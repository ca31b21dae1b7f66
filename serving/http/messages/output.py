"""From a chat's reply to a message, and to the events that build it."""

from typing import Any

import pydantic_core

from jax_engine import CompletionOutput, RequestOutput
from jax_engine.serving.chat.parts import Part, ToolCall
from jax_engine.serving.core.chat import Chat
from jax_engine.serving.http.encoding import Json, encode
from jax_engine.serving.http.messages.request import MessagesBody


class MessageBuilder:
    """A call is held until it is whole, because its input must be a JSON object."""

    def __init__(self, chat: Chat, body: MessagesBody) -> None:
        self._chat, self._body = chat, body
        self._shows_thinking = body.thinking is None or body.thinking.display != "omitted"
        self._blocks: list[Json] = []
        self._events: list[Json] = []
        self._open: str | None = None  # The type of the last block, while it grows.
        self._pieces: list[str] = []  # Of that block.
        self._call: ToolCall | None = None
        self._arguments: list[str] = []
        self._output_tokens = 0
        self.message: Json = {}

    def push(self, output: RequestOutput) -> list[Json]:
        """Returns the events of what has changed."""
        [sample] = output.outputs
        parts = self._chat.reply(sample).parts
        if not self.message:
            self._start(output)
        self._output_tokens += len(sample.token_ids)
        for part in parts:
            self._add(part)
        if sample.finish_reason is not None:
            self._finish(sample)
        elif self._call is not None and not self._events:
            self._emit("ping")
        events, self._events = self._events, []
        return events

    def _start(self, output: RequestOutput) -> None:
        cached = output.num_cached_tokens
        self.message = {
            "id": f"msg_{self._chat.handle.id}",
            "type": "message",
            "role": "assistant",
            "model": self._chat.handle.model_name,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": {
                "input_tokens": len(output.prompt_token_ids) - cached,
                "cache_read_input_tokens": cached,
                "cache_creation_input_tokens": 0,
                "output_tokens": 0,
            },
        }
        self._emit("message_start", message=dict(self.message))

    def _add(self, part: Part) -> None:
        if part.call is None or part.is_first:
            self._end_call(is_cut=False)
        if part.call is not None:
            self._call = part.call
            self._arguments.append(part.text)
        elif part.kind == "content":
            self._write("text", part.text)
        elif self._shows_thinking:
            self._write("thinking", part.text)

    def _write(self, kind: str, text: str) -> None:
        if self._open != kind:
            self._start_block(
                {"type": kind, kind: "", **({"signature": ""} if kind != "text" else {})}
            )
        self._pieces.append(text)
        self._delta(f"{kind}_delta", **{kind: text})

    def _end_call(self, *, is_cut: bool) -> None:
        if (call := self._call) is None:
            return
        text, self._call, self._arguments = "".join(self._arguments), None, []
        try:
            given = pydantic_core.from_json(text, allow_inf_nan=False, allow_partial=is_cut)
        except ValueError:
            given = None
        if not isinstance(given, dict):
            self._write("text", f'{{"name": {encode(call.name)}, "arguments": {text}}}')
            return
        self._start_block({"type": "tool_use", "id": call.id, "name": call.name, "input": {}})
        self._blocks[-1]["input"] = given
        self._delta("input_json_delta", partial_json=encode(given))

    def _start_block(self, block: Json) -> None:
        self._end_block()
        self._open, self._pieces = block["type"], []
        self._emit("content_block_start", index=len(self._blocks), content_block=dict(block))
        self._blocks.append(block)

    def _end_block(self) -> None:
        if self._open in ("text", "thinking"):
            self._blocks[-1][self._open] = "".join(self._pieces)
        if self._open == "thinking":  # Clients send back only the thinking that has a signature.
            self._blocks[-1]["signature"] = signature = self._chat.handle.id
            self._delta("signature_delta", signature=signature)
        if self._open is not None:
            self._emit("content_block_stop", index=len(self._blocks) - 1)

    def _finish(self, sample: CompletionOutput) -> None:
        self._end_call(is_cut=sample.finish_reason == "length")
        self._end_block()
        stop = sample.stop_reason if isinstance(sample.stop_reason, str) else None
        reason = "end_turn" if stop is None else "stop_sequence"
        if sample.finish_reason == "length":
            is_asked = self._output_tokens == self._body.max_tokens
            reason = "max_tokens" if is_asked else "model_context_window_exceeded"
        elif stop is None and any(block["type"] == "tool_use" for block in self._blocks):
            reason = "tool_use"
        delta = {"stop_reason": reason, "stop_sequence": stop}
        usage = {**self.message["usage"], "output_tokens": self._output_tokens}
        self.message |= {"content": self._blocks, "usage": usage, **delta}
        self._emit("message_delta", delta=delta, usage=usage)
        self._emit("message_stop")

    def _delta(self, kind: str, **fields: str) -> None:
        self._emit(
            "content_block_delta", index=len(self._blocks) - 1, delta={"type": kind, **fields}
        )

    def _emit(self, kind: str, **fields: Any) -> None:
        self._events.append({"type": kind, **fields})

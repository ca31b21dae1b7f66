"""From a chat's reply to a response, and to the events that build it."""

import itertools
import time
from typing import Any

from jax_engine import RequestOutput
from jax_engine.serving.chat.parts import Part
from jax_engine.serving.core.chat import Chat
from jax_engine.serving.core.failures import RequestError
from jax_engine.serving.http.encoding import Json
from jax_engine.serving.http.logprobs import LogprobWriter
from jax_engine.serving.http.responses.request import ResponsesBody

# By the kind of a part: its item's type, the start of that item's id, and the name of its text.
_ITEMS = {
    "reasoning": ("reasoning", "rs", "reasoning_text"),
    "content": ("message", "msg", "output_text"),
    "call": ("function_call", "fc", "function_call_arguments"),
}


class ResponseBuilder:
    """Each method returns the events of what it has changed."""

    def __init__(self, chat: Chat, body: ResponsesBody) -> None:
        self._chat, self._body, handle = chat, body, chat.handle
        self._items: list[Json] = []
        self._events: list[Json] = []
        self._numbers = itertools.count()
        self._tokens: list[int] = []
        self._logprobs: list[Json] = []  # Of the tokens that no text has had yet.
        # Of the open item: its first part, its text, its logprobs, and the fields that locate it.
        self._open: Part | None = None
        self._pieces: list[str] = []
        self._shown_logprobs: list[Json] = []
        self._place: Json = {}
        defaults, given = handle.llm.get_default_sampling_params(), body.model_extra or {}
        echoed = {"instructions", "previous_response_id", "store", "metadata", "tools"}
        echoed |= {"tool_choice", "parallel_tool_calls", "max_output_tokens", "truncation"}
        self.response: Json = {
            "id": f"resp_{handle.id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": handle.model_name,
            "status": "in_progress",
            "output": [],
            **dict.fromkeys(("error", "incomplete_details", "usage")),
            **{name: getattr(body, name) for name in sorted(echoed)},
            **{name: given.get(name, getattr(defaults, name)) for name in ("temperature", "top_p")},
            "text": {"format": body.text.format or {"type": "text"}},
            "reasoning": {"effort": body.reasoning.effort, "summary": None},
        }

    def start(self) -> list[Json]:
        for name in ("created", "in_progress"):
            self._emit(name, response=dict(self.response))
        return self._take()

    def push(self, output: RequestOutput) -> list[Json]:
        [sample] = output.outputs
        reply = self._chat.reply(sample)
        self._tokens += sample.token_ids
        if sample.logprobs is not None:
            writer = LogprobWriter(self._chat.handle.service, as_ids=False)
            scores = writer.for_chat(sample.token_ids, sample.logprobs, self._body.top_logprobs)
            self._logprobs += scores["content"]
        for part in reply.parts:
            self._add(part)
        if reply.finish_reason is not None:
            if not self._items and self._open is None:
                self._add(Part("content", ""))
            self._finish(output, is_cut=reply.finish_reason == "length")
        return self._take()

    def end(self) -> list[Json]:
        self._emit(self.response["status"], response=self.response)
        return self._take()

    def fail(self, failure: RequestError) -> list[Json]:
        self._close("incomplete")
        error = {"code": "server_error", "message": str(failure)}
        self.response |= {"status": "failed", "error": error, "output": self._items}
        self._events.append({"type": "error", "sequence_number": next(self._numbers), **error})
        return self.end()

    def _add(self, part: Part) -> None:
        if self._open is None or self._open.kind != part.kind or part.is_first:
            self._close("completed")
            self._start_item(part)
        self._pieces.append(part.text)
        fields: Json = {}
        if part.kind == "content":
            fields["logprobs"], self._logprobs = self._logprobs, []
            self._shown_logprobs += fields["logprobs"]
        if part.text:
            self._emit(f"{_ITEMS[part.kind][2]}.delta", **self._place, delta=part.text, **fields)

    def _start_item(self, part: Part) -> None:
        if [item["type"] for item in self._items] == ["reasoning"] and self._logprobs:
            del self._logprobs[: self._chat.count_reasoning_tokens(self._tokens)]
        index = len(self._items)
        self._open, self._pieces, self._shown_logprobs = part, [], []
        item_id = f"{_ITEMS[part.kind][1]}_{self._chat.handle.id}_{index}"
        self._place = {"item_id": item_id, "output_index": index}
        self._emit("output_item.added", output_index=index, item=self._item("in_progress", []))
        if part.call is None:
            self._place["content_index"] = 0
            self._emit("content_part.added", **self._place, part=self._content(""))

    def _close(self, status: str) -> None:
        if self._open is None:
            return
        text, name = "".join(self._pieces), _ITEMS[self._open.kind][2]
        content = self._content(text)
        if self._open.call is None:
            scores = {"logprobs": content["logprobs"]} if "logprobs" in content else {}
            self._emit(f"{name}.done", **self._place, text=text, **scores)
            self._emit("content_part.done", **self._place, part=content)
        else:
            self._emit(f"{name}.done", **self._place, name=self._open.call.name, arguments=text)
        self._items.append(self._item(status, [content]))
        self._emit("output_item.done", output_index=len(self._items) - 1, item=self._items[-1])
        self._open = None

    def _item(self, status: str, content: list[Json]) -> Json:
        assert self._open is not None
        kind, call = _ITEMS[self._open.kind][0], self._open.call
        item: Json = {"id": self._place["item_id"], "type": kind, "status": status}
        if call is not None:
            return {
                **item,
                "call_id": call.id,
                "name": call.name,
                "arguments": "".join(self._pieces),
            }
        own: Json = {"summary": []} if kind == "reasoning" else {"role": "assistant"}
        return {**item, **own, "content": content}

    def _content(self, text: str) -> Json:
        assert self._open is not None
        if self._open.kind == "reasoning":
            return {"type": "reasoning_text", "text": text}
        scores = list(self._shown_logprobs)
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": scores}

    def _finish(self, output: RequestOutput, *, is_cut: bool) -> None:
        self._shown_logprobs += self._logprobs  # Of tokens with no text, as at the end.
        self._close(status := "incomplete" if is_cut else "completed")
        prompt, tokens, cached = (
            len(output.prompt_token_ids),
            self._tokens,
            output.num_cached_tokens,
        )
        has_reasoned = self._items[0]["type"] == "reasoning"
        reasoning = self._chat.count_reasoning_tokens(tokens) if has_reasoned else 0
        self.response |= {
            "status": status,
            "output": self._items,
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "usage": {
                "input_tokens": prompt,
                "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
                "output_tokens": len(tokens),
                "output_tokens_details": {"reasoning_tokens": reasoning},
                "total_tokens": prompt + len(tokens),
            },
        }

    def _emit(self, kind: str, /, **fields: Any) -> None:
        number = next(self._numbers)
        self._events.append({"type": f"response.{kind}", "sequence_number": number, **fields})

    def _take(self) -> list[Json]:
        events, self._events = self._events, []
        return events

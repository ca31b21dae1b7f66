"""Checks a conversation's messages, and puts them in the form that chat templates expect."""

import contextlib
import json
from typing import Any

from jax_engine.errors import InvalidInputError
from jax_engine.utils import checks

Message = dict[str, Any]
# By a part's type: the key that has its text.
_TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}


def read_messages(conversation: object) -> list[Message]:
    if not (messages := checks.list_of(_message)("messages", conversation)):
        raise InvalidInputError("the conversation is empty")
    return messages


def _message(name: str, value: object) -> Message:
    """Clients send back the messages that they got, with their nulls and encoded arguments."""
    message = {key: each for key, each in checks.mapping(name, value).items() if each is not None}
    role = checks.nonempty_text(f"{name}['role']", message.get("role"))
    content = message.get("content", "" if role in ("assistant", "tool", "function") else None)
    if isinstance(content, list):
        content = "\n".join(checks.list_of(_text_part)(f"{name}['content']", content))
    message["content"] = checks.text(f"{name}['content']", content) or checks.text(
        f"{name}['refusal']", message.get("refusal", "")
    )
    if thought := message.get("reasoning") or message.get("reasoning_content"):
        message["reasoning"] = message["reasoning_content"] = thought
    calls = message.pop("tool_calls", [])
    if not calls and "function_call" in message:  # OpenAI's older form.
        calls = [{"type": "function", "function": message.pop("function_call")}]
    if calls := checks.list_of(_call)(f"{name}['tool_calls']", calls):
        message["tool_calls"] = calls
    if thought and not (calls and message["content"]):  # gpt-oss's template refuses all three.
        message.setdefault("thinking", thought)
    return message


def _text_part(name: str, value: object) -> str:
    part = checks.mapping(name, value)
    kind = part.get("type")
    key = _TEXT_KEYS.get(kind if isinstance(kind, str) else "")
    key = key or checks.one_of("text")(f"{name}['type']", kind)
    return checks.text(f"{name}[{key!r}]", part.get(key))


def _call(name: str, value: object) -> dict[str, Any]:
    match call := checks.mapping(name, value):
        case {"function": {"arguments": str(arguments)}}:
            # The model wrote them, and may have failed.
            with contextlib.suppress(ValueError, RecursionError):
                decoded = json.loads(arguments or "{}")
                return {**call, "function": {**call["function"], "arguments": decoded}}
    return call

"""Checks a conversation's messages, and puts them in the form that chat templates expect."""

import contextlib
import functools
import itertools
import json
import re
from typing import Any

from jax_engine.errors import InvalidInputError
from jax_engine.utils import checks

Message = dict[str, Any]
# By a part's type: the key that has its text.
_TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_IMAGE_TYPES = "image", "image_url", "input_image", "image_pil"
IMAGE_MARK = "\ufdd2"  # Stands for an image in a message's text. Unicode keeps it for such uses.


def read_messages(conversation: object, images: list[Any]) -> list[Message]:
    """Adds the conversation's images to `images`."""
    read = functools.partial(_message, images=images)
    if not (messages := checks.list_of(read)("messages", conversation)):
        raise InvalidInputError("the conversation is empty")
    return messages


def as_parts(content: str) -> list[dict[str, str]]:
    """The form that the templates of vision models take."""
    pieces = filter(None, re.split(f"({IMAGE_MARK})", content))
    parts = [{"type": "image"} if x == IMAGE_MARK else {"type": "text", "text": x} for x in pieces]
    return parts or [{"type": "text", "text": ""}]


def _message(name: str, value: object, images: list[Any]) -> Message:
    """Clients send back the messages that they got, with their nulls and encoded arguments."""
    message = {key: each for key, each in checks.mapping(name, value).items() if each is not None}
    role = checks.nonempty_text(f"{name}['role']", message.get("role"))
    content = message.get("content", "" if role in ("assistant", "tool", "function") else None)
    if isinstance(content, list):
        parts = checks.list_of(functools.partial(_part, images=images))(
            f"{name}['content']", content
        )
        runs = itertools.groupby(parts, IMAGE_MARK.__eq__)
        content = "".join(("" if are_images else "\n").join(run) for are_images, run in runs)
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


def _part(name: str, value: object, images: list[Any]) -> str:
    part = checks.mapping(name, value)
    kind = part.get("type")
    if kind in _IMAGE_TYPES:
        images.append(_image(name, part))
        return IMAGE_MARK
    if (key := _TEXT_KEYS.get(kind if isinstance(kind, str) else "")) is None:
        checks.refuse(f"{name}['type']", "'text' or 'image_url'", kind)
    return checks.text(f"{name}[{key!r}]", part.get(key))


def _image(name: str, part: dict[str, Any]) -> Any:
    """OpenAI's two forms, Anthropic's, vLLM's and transformers'."""
    own = part | part["image_url"] if isinstance(part.get("image_url"), dict) else part
    if own.get("detail") == "low":
        raise InvalidInputError(f"{name}'s detail 'low' is not supported: send a smaller image")
    match own:
        case {"source": {"type": "base64", "data": str(data)}}:
            return f"data:;base64,{data}"
        case {"source": {"url": str(url)}} | {"url": str(url)} | {"image_url": str(url)}:
            return url
        case {"image": image} | {"image_pil": image}:
            return image
    raise InvalidInputError(f"{name} is of type {part['type']!r}, and has no URL and no image")


def _call(name: str, value: object) -> dict[str, Any]:
    match call := checks.mapping(name, value):
        case {"function": {"arguments": str(arguments)}}:
            # The model wrote them, and may have failed.
            with contextlib.suppress(ValueError, RecursionError):
                decoded = json.loads(arguments or "{}")
                return {**call, "function": {**call["function"], "arguments": decoded}}
    return call

"""Other forms of a conversation, for chat templates that refuse or shorten the usual one."""

import hashlib
import itertools
import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from jax_engine.inputs.messages import Message

_SHORT_ID = re.compile(r"[A-Za-z0-9]{9}")


def with_short_ids(messages: list[Message]) -> list[Message]:
    """Mistral's templates demand that a call's id is 9 letters or digits."""

    def shortened(given: str) -> str:
        digest = hashlib.sha256(given.encode(errors="replace")).hexdigest()
        return given if _SHORT_ID.fullmatch(given) else digest[:9]

    return [_renamed(message, shortened) for message in messages]


def with_kimi_ids(messages: list[Message]) -> list[Message]:
    """Kimi names the function in a call's id, and imitates the ids of earlier calls."""
    ids: dict[str, str] = {}
    numbers, renamed = itertools.count(), []
    for message in messages:
        for call in message.get("tool_calls", ()):
            ids[str(call.get("id"))] = f"functions.{function_of(call).get('name')}:{next(numbers)}"
        renamed.append(_renamed(message, lambda given: ids.get(given, given)))
    return renamed


def with_encoded_arguments(messages: list[Message]) -> list[Message]:
    """DeepSeek's templates take a call's arguments as text."""

    def encoded(call: dict[str, Any]) -> dict[str, Any]:
        match call:
            case {"function": {"arguments": dict(arguments)} as function}:
                return {**call, "function": {**function, "arguments": as_json(arguments)}}
        return call

    return [with_each_call(message, encoded) for message in messages]


def with_single_calls(messages: list[Message]) -> list[Message]:
    """Llama's and gpt-oss's templates know only one call in a message, followed by its result."""
    rewritten: list[Message] = []
    waiting: list[dict[str, Any]] = []  # Calls whose results have not come yet.

    def add(calls: list[dict[str, Any]]) -> None:
        rewritten.extend({"role": "assistant", "content": "", "tool_calls": [x]} for x in calls)

    for message in messages:
        if message["role"] != "tool":
            add(waiting)
            calls = message.get("tool_calls", [])
            rewritten.append({**message, "tool_calls": calls[:1]} if calls else message)
            waiting = calls[1:]
            continue
        ids = [call.get("id") for call in waiting]
        if message.get("tool_call_id") in ids:
            add([waiting.pop(ids.index(message["tool_call_id"]))])
        rewritten.append(message)
    add(waiting)
    return rewritten


def with_one_system_message(messages: list[Message]) -> list[Message]:
    """Qwen3.5's templates take only one, and agents begin with several."""
    first = list(itertools.takewhile(lambda each: each["role"] == "system", messages))
    joined = [{**each, "content": "\n\n".join(x["content"] for x in first)} for each in first[:1]]
    return joined + messages[len(first) :]


# Each is tried on a conversation that a template refuses.
REWRITES = (with_short_ids, with_encoded_arguments, with_single_calls, with_one_system_message)


def with_each_call(message: Message, change: Callable[[dict[str, Any]], Any]) -> Message:
    if "tool_calls" not in message:
        return message
    return {**message, "tool_calls": list(map(change, message["tool_calls"]))}


def function_of(call: dict[str, Any]) -> Mapping[str, Any]:
    function = call.get("function")
    return function if isinstance(function, Mapping) else call


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _renamed(message: Message, rename: Callable[[str], str]) -> Message:
    def renamed(item: dict[str, Any], key: str) -> dict[str, Any]:
        return {**item, key: rename(item[key])} if isinstance(item.get(key), str) else item

    return with_each_call(renamed(message, "tool_call_id"), lambda call: renamed(call, "id"))

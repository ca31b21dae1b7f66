"""Requests that are within a server's size limit, and once harmed its other clients.

The soak test and the server's tests send them. Each is a route, a function that makes the body from
the vocabulary's size, how many are sent at once, and the statuses that they may get.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

COMPLETE, CHAT = "/v1/completions", "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]
MEGABYTE = "The quick brown fox jumps over the lazy dog. 1234 " * 20_000


class Heavy(NamedTuple):
    route: str
    body: Callable[[int], dict[str, Any]]
    statuses: tuple[int, ...]
    copies: int = 1


def grammar(statuses: tuple[int, ...], copies: int = 1, **structure: Any) -> Heavy:
    body = {"prompt": "a", "max_tokens": 24, "seed": 0, "structured_outputs": structure}
    return Heavy(COMPLETE, lambda _: body, statuses, copies)


def chain(link: Callable[[dict[str, str]], dict[str, Any]], length: int) -> dict[str, Any]:
    links = {f"d{i}": link({"$ref": f"#/$defs/d{i + 1}"}) for i in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": {**links, f"d{length}": {"type": "integer"}}}


def nested(child: dict[str, str]) -> dict[str, Any]:
    return {"type": "object", "properties": {"a": child}}


def completion(statuses: tuple[int, ...], fields: Callable[[int], dict[str, Any]]) -> Heavy:
    return Heavy(COMPLETE, lambda size: {"prompt": "a", "max_tokens": 2, **fields(size)}, statuses)


def results(count: int) -> dict[str, Any]:
    blocks = [{"type": "tool_result", "tool_use_id": "a"}] * count
    return {"messages": [{"role": "user", "content": blocks}], "max_tokens": 1}


NESTED = '{"format": ' + '{"type": "star", "content": ' * 5000 + '{"type": "any_text"}' + "}" * 5001
RULES = "start: r0\n" + "".join(f"r{i}: r{i + 1}\n" for i in range(10_000)) + 'r10000: "a"'
OPTIONAL = {"type": "object", "properties": {f"p{i}": {"type": "string"} for i in range(5000)}}
TOOL = {"type": "function", "function": {"name": "f"}}
# A grammar may be refused at once, or fail on its way, or be answered.
HEAVY = {
    "a chain of references": grammar((200, 400), json=chain(dict, 3000)),
    "a chain of allOf": grammar((200, 400), json=chain(lambda ref: {"allOf": [ref]}, 3000)),
    "a chain of objects": grammar((200, 400), json=chain(nested, 3000)),
    "a chain of rules": grammar((200, 400), grammar=RULES),
    "5,000 optional properties": grammar((400, 500), 16, json=OPTIONAL),
    "10,000 optional letters": grammar((200, 400), 16, regex="a?" * 10_000),
    "a billion letters": grammar((400, 500), 8, regex="((a{1000}){1000}){1000}"),
    "an ambiguous rule": grammar((200, 500), 8, grammar="start: e\ne: e e | /[a-z ]/"),
    "10 MB to truncate": completion(
        (200,), lambda _: {"prompt": 10 * MEGABYTE, "truncate_prompt_tokens": 20}
    ),
    "15 MB to tokenize": Heavy("/tokenize", lambda _: {"prompt": 15 * MEGABYTE}, (413,)),
    "4 million prompts": completion((413,), lambda _: {"prompt": [""] * 4_000_000}),
    "a million prompts": completion((413,), lambda _: {"prompt": [""] * 1_000_000}),
    "100,000 tools": Heavy(CHAT, lambda _: {"messages": HELLO, "tools": [TOOL] * 100_000}, (413,)),
    "100,000 input items": Heavy("/v1/responses", lambda _: {"input": HELLO * 100_000}, (413,)),
    "100,000 tool results": Heavy("/v1/messages", lambda _: results(100_000), (413,)),
    "10 MB to count": Heavy(
        "/v1/messages/count_tokens", lambda _: {"messages": HELLO, "system": 10 * MEGABYTE}, (413,)
    ),
    "a nested structural tag": grammar((200, 400), structural_tag=NESTED),
    "5 million ids to detokenize": Heavy(
        "/detokenize", lambda _: {"tokens": [5] * 5_000_000}, (413,)
    ),
    "5 million allowed ids": completion(
        (413,), lambda _: {"allowed_token_ids": [5] * 5_000_000, "n": 60}
    ),
    "500,000 allowed ids": completion(
        (200,), lambda _: {"allowed_token_ids": [5] * 500_000, "n": 60}
    ),
    "a bias for every token": completion(
        (200,), lambda size: {"logit_bias": dict.fromkeys(range(size), 1), "n": 60}
    ),
}

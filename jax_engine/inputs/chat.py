"""The one path from messages to a prompt.

A template skips what it does not know. So each conversation is also rendered with a tag in place of
every text, which shows what is left out. That is then put in a form that the template does know.
"""

import hashlib
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from jax_engine.console import notice
from jax_engine.errors import InvalidInputError, first_line
from jax_engine.inputs.messages import Message, read_messages
from jax_engine.inputs.prompt_types import ChatPrompt
from jax_engine.inputs.special_tokens import MARK, Escaper
from jax_engine.utils import checks

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_TAG = re.compile(r"tag[0-9]+(?:text|call)")
_SHORT_ID = re.compile(r"[A-Za-z0-9]{9}")


def template_options(
    chat_template: str | None,
    add_generation_prompt: bool | None,
    continue_final_message: bool,
    tools: list[dict[str, Any]] | None,
    variables: Mapping[str, Any] | None,
) -> dict[str, Any]:
    if add_generation_prompt is None:
        add_generation_prompt = not continue_final_message
    return {
        "chat_template": chat_template,
        "add_generation_prompt": add_generation_prompt,
        "continue_final_message": continue_final_message,
        "tools": tools,
        **checks.mapping("chat_template_kwargs", variables or {}),
    }


def render_chat(
    tokenizer: "PreTrainedTokenizerBase",
    conversation: object,
    options: dict[str, Any],  # From `template_options`.
    has_room: Callable[[str], bool],  # Whether a prompt leaves room for a reply.
    escaper: Escaper | None = None,  # Keeps the caller's text from becoming special tokens.
) -> ChatPrompt:
    messages = read_messages(conversation)
    if not (source := options.get("chat_template") or tokenizer.chat_template):
        raise InvalidInputError("the model has no chat template: pass one, or use generate")
    if escaper is not None:
        messages = escaper.escape_messages(messages)
        options = escaper.escape(options) | {"chat_template": options.get("chat_template")}
    if "developer" not in str(source):
        messages = [_as_system(each) if each["role"] == "developer" else each for each in messages]
    template = _Template(tokenizer, options)
    try:
        text = template.render(messages)
    except InvalidInputError:
        if (renamed := _with_short_ids(messages)) == messages:
            raise
        text = template.render(messages := renamed)
    if (whole := template.with_nothing_left_out(messages)) != messages:
        text = template.render(whole)
    if template.ignores_tools(whole, text):
        listed = template.render(_with_tools(whole, options["tools"]))
        if has_room(listed):
            text = listed
            notice("the chat template ignores tools, so they are listed in the first message")
        else:
            notice("the chat template ignores tools, and max_model_len has no room to list them")
    plain = checks.text("the prompt", text if escaper is None else text.replace(MARK, ""))
    prompt = ChatPrompt(plain)
    prompt.opens_reply = bool(options.get("add_generation_prompt"))
    prompt.escaped = None if plain == text else text
    return prompt


@dataclass(frozen=True)
class _Template:
    """A chat template with its options, which can find out what the template leaves out."""

    tokenizer: "PreTrainedTokenizerBase"
    options: dict[str, Any]

    def render(self, messages: list[Message], **changes: Any) -> str:
        try:
            options = {**self.options, **changes, "tokenize": False}
            return str(self.tokenizer.apply_chat_template(messages, **options))
        except Exception as error:  # A template is a program, and can raise anything.
            raise InvalidInputError(f"the chat template failed: {first_line(error)}") from error

    def with_nothing_left_out(self, messages: list[Message]) -> list[Message]:
        if (shown := self._shown(messages)) is None:
            return messages
        whole = [_made_visible(index, message, shown) for index, message in enumerate(messages)]
        if whole != messages:
            return self.with_nothing_left_out(whole)
        lost = {
            index: message
            for index, message in enumerate(messages)
            if message["content"].strip() and f"tag{index}text" not in shown
        }
        if unknown := self._of_unknown_roles(messages, lost):
            raise InvalidInputError(
                f"the chat template would leave out messages[{unknown[0]}], "
                f"whose role is {messages[unknown[0]]['role'][:40]!r}"
            )
        if lost:  # As Llama's does beside a tool call, and a guard model's with earlier turns.
            notice("the chat template leaves out the text of some messages")
        return messages

    def ignores_tools(self, messages: list[Message], text: str) -> bool:
        return bool(self.options.get("tools")) and self._try(messages, tools=None) == text

    def _of_unknown_roles(self, messages: list[Message], lost: dict[int, Message]) -> list[int]:
        """Those of the `lost` that would be shown if they were a user's."""
        suspects = {
            index: {**message, "role": "user"}
            for index, message in lost.items()
            if message["role"] not in ("user", "assistant")
        }
        if not suspects:
            return []
        shown = self._shown([suspects.get(index, each) for index, each in enumerate(messages)])
        return [index for index in suspects if shown is None or f"tag{index}text" in shown]

    def _shown(self, messages: list[Message]) -> set[str] | None:
        text = self._try([_tagged(index, message) for index, message in enumerate(messages)])
        return None if text is None else set(_TAG.findall(text))

    def _try(self, messages: list[Message], **changes: Any) -> str | None:
        try:
            return self.render(messages, **changes)
        except InvalidInputError:
            return None


def _tagged(index: int, message: Message) -> Message:
    tagged = {**message, "content": f"tag{index}text" if message["content"].strip() else ""}
    if "tool_calls" in message:
        name = {"name": f"tag{index}call"}
        tagged["tool_calls"] = _each_call(
            message, lambda call: call | name | {"function": {**_function_of(call), **name}}
        )
    return tagged


def _made_visible(index: int, message: Message, shown: set[str]) -> Message:
    content = message["content"]
    if "tool_calls" in message and f"tag{index}call" not in shown:
        notice("the chat template ignores tool calls, so they are written into their messages")
        calls = _each_call(message, lambda call: _as_json(_function_of(call)))
        others = {key: value for key, value in message.items() if key != "tool_calls"}
        return others | {"content": "\n".join([content, *calls]).strip()}
    is_lost = content.strip() and f"tag{index}text" not in shown
    return _as_system(message) if is_lost and message["role"] == "developer" else message


def _with_tools(messages: list[Message], tools: list[Any]) -> list[Message]:
    from transformers.utils.chat_template_utils import get_json_schema

    schemas = (get_json_schema(tool) if callable(tool) else tool for tool in tools)
    listing = "\n".join(["You can call these tools:", *map(_as_json, schemas)])
    first, *others = messages
    return [{**first, "content": f"{listing}\n\n{first['content']}"}, *others]


def _with_short_ids(messages: list[Message]) -> list[Message]:
    """Mistral's templates demand that a call's id is 9 letters or digits."""

    def shortened(item: dict[str, Any], key: str) -> dict[str, Any]:
        if not isinstance(given := item.get(key), str) or _SHORT_ID.fullmatch(given):
            return item
        return {**item, key: hashlib.sha256(given.encode(errors="replace")).hexdigest()[:9]}

    def renamed(message: Message) -> Message:
        calls = _each_call(message, lambda call: shortened(call, "id"))
        return shortened(message, "tool_call_id") | ({"tool_calls": calls} if calls else {})

    return list(map(renamed, messages))


def _as_system(message: Message) -> Message:
    return {**message, "role": "system"}


def _each_call(message: Message, change: Callable[[dict[str, Any]], Any]) -> list[Any]:
    return list(map(change, message.get("tool_calls", ())))


def _function_of(call: dict[str, Any]) -> Mapping[str, Any]:
    function = call.get("function")
    return function if isinstance(function, Mapping) else call


def _as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)

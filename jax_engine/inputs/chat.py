"""The one path from messages to a prompt.

A template skips what it does not know. So each conversation is also rendered with a tag in place of
every text, which shows what is left out. That is then put in a form that the template does know.
"""

import dataclasses
import itertools
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from jax_engine.console import notice
from jax_engine.errors import InvalidInputError, first_line
from jax_engine.inputs import rewrites
from jax_engine.inputs.messages import IMAGE_MARK, Message, as_parts, read_messages
from jax_engine.inputs.prompt_types import ChatPrompt
from jax_engine.inputs.rewrites import as_json, function_of
from jax_engine.inputs.special_tokens import MARK, Escaper
from jax_engine.utils import checks

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_TAG = re.compile(r"tag[0-9]+(?:text|call|more)")
_KIMI_MARKER = "<|tool_call_argument_begin|>"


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
    images: list[Any] = []
    messages = read_messages(conversation, images)
    if not (source := options.get("chat_template") or tokenizer.chat_template):
        raise InvalidInputError("the model has no chat template: pass one, or use generate")
    if escaper is not None:
        messages = escaper.escape_messages(messages)
        options = escaper.escape(options) | {"chat_template": options.get("chat_template")}
    if "developer" not in str(source):
        messages = [_as_system(each) if each["role"] == "developer" else each for each in messages]
    if _KIMI_MARKER in str(source):
        messages = rewrites.with_kimi_ids(messages)
    template = _Template(tokenizer, options, has_images=bool(images))
    if "image" in str(source) and template.ignores_plain_text():
        template = dataclasses.replace(template, needs_parts=True)
    messages, text = template.accepted_form(messages)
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
    prompt.images = images
    prompt.opens_reply = bool(options.get("add_generation_prompt"))
    prompt.escaped = None if plain == text else text
    return prompt


@dataclass(frozen=True)
class _Template:
    """A chat template with its options, which can find out what the template leaves out."""

    tokenizer: "PreTrainedTokenizerBase"
    options: dict[str, Any]
    has_images: bool = False
    needs_parts: bool = False

    def render(self, messages: list[Message], **changes: Any) -> str:
        messages = [
            each | {"content": as_parts(each["content"])}
            if self.needs_parts or (self.has_images and IMAGE_MARK in each["content"])
            else each
            for each in messages
        ]
        try:
            options = {**self.options, **changes, "tokenize": False}
            return str(self.tokenizer.apply_chat_template(messages, **options))
        except Exception as error:  # A template is a program, and can raise anything.
            raise InvalidInputError(f"the chat template failed: {first_line(error)}") from error

    def accepted_form(self, messages: list[Message]) -> tuple[list[Message], str]:
        """The messages, or a form of them that it does not refuse, and their text."""
        try:
            return messages, self.render(messages)
        except InvalidInputError:
            forms = [messages]
            for rewrite in rewrites.REWRITES:
                for form in [new for old in forms if (new := rewrite(old)) != old]:
                    if (text := self._try(form)) is not None:
                        return form, text
                    forms.append(form)
            raise

    def with_nothing_left_out(self, messages: list[Message]) -> list[Message]:
        if (shown := self._shown(messages)) is None:
            return messages
        several = (n for n, each in enumerate(messages) if len(each.get("tool_calls", ())) > 1)
        if any(f"tag{n}call" in shown and f"tag{n}more" not in shown for n in several):
            return self.with_nothing_left_out(rewrites.with_single_calls(messages))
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

    def ignores_plain_text(self) -> bool:
        """As SmolVLM's does, which knows only lists of parts."""
        probe = [{"role": "user", "content": "text"}]
        return not self._shown(probe) and bool(
            dataclasses.replace(self, needs_parts=True)._shown(probe)
        )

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
    names = itertools.chain([f"tag{index}call"], itertools.repeat(f"tag{index}more"))

    def renamed(call: dict[str, Any]) -> dict[str, Any]:
        name = {"name": next(names)}
        # Kimi's templates show a call's id, and not its name.
        own_id = {"id": name["name"]} if str(call.get("id")).startswith("functions.") else {}
        return call | name | own_id | {"function": {**function_of(call), **name}}

    return rewrites.with_each_call(tagged, renamed)


def _made_visible(index: int, message: Message, shown: set[str]) -> Message:
    content = message["content"]
    if "tool_calls" in message and f"tag{index}call" not in shown:
        notice("the chat template ignores tool calls, so they are written into their messages")
        calls = [as_json(function_of(call)) for call in message["tool_calls"]]
        others = {key: value for key, value in message.items() if key != "tool_calls"}
        return others | {"content": "\n".join([content, *calls]).strip()}
    is_lost = content.strip() and f"tag{index}text" not in shown
    return _as_system(message) if is_lost and message["role"] == "developer" else message


def _with_tools(messages: list[Message], tools: list[Any]) -> list[Message]:
    from transformers.utils.chat_template_utils import get_json_schema

    schemas = (get_json_schema(tool) if callable(tool) else tool for tool in tools)
    listing = "\n".join(["You can call these tools:", *map(as_json, schemas)])
    first, *others = messages
    return [{**first, "content": f"{listing}\n\n{first['content']}"}, *others]


def _as_system(message: Message) -> Message:
    return {**message, "role": "system"}

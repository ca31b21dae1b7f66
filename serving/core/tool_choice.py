"""From a request's tools and tool_choice to the calls that are looked for, and to a grammar."""

import json
from dataclasses import dataclass, field
from typing import Any

from jax_engine.serving.chat import tools as tags
from jax_engine.serving.chat.call_formats import JSON_LIST, TOOL_CALL_PARSERS, CallFormat
from jax_engine.serving.chat.tools import Json, Tool
from jax_engine.serving.core.failures import invalid
from jax_engine.serving.core.service import Service

_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


@dataclass(frozen=True)
class CallPlan:
    """How a reply's calls are constrained and read."""

    structure: Json | None  # The fields of structured_outputs.
    formats: tuple[CallFormat, ...] = ()
    schemas: dict[str, Json] = field(default_factory=dict)  # By the tool's name.
    is_forced: bool = False
    is_named: bool = False


def plan_calls(
    service: Service, given: list[Any], choice: Any, structure: Json | None, *, parallel: bool
) -> CallPlan:
    offered = [_read_tool(index, tool) for index, tool in enumerate(given)]
    mode, names = _read_choice(choice)
    if mode == "none" or (mode == "auto" and not (offered or names)):
        return CallPlan(structure)
    tools = [tool for tool in offered if names is None or tool.name in names]
    schemas = {tool.name: tool.schema for tool in tools}
    if not tools or not schemas.keys() >= set(names or ()):
        raise invalid("tool_choice asks for a tool that is not in tools", "tool_choice")
    format, answer = service.parsers.call_format, structure and _schema_of(structure)
    formats = TOOL_CALL_PARSERS.get(service.parsers.tool_calls or "", (JSON_LIST,))
    if (mode != "auto" or names) and structure is not None and answer is None:
        raise invalid("a required or limited tool call excludes structured_outputs", "tool_choice")
    if mode != "auto":  # response_format applies to content, and a forced call has none.
        tag = tags.forced_calls(tools, format or JSON_LIST, parallel=parallel and mode != "named")
        return CallPlan(_structure(tag), formats, schemas, True, mode == "named")
    if format is None or service.options.enable_auto_tool_choice is False:
        raise invalid(
            'tool_choice "auto" needs a server with --enable-auto-tool-choice, and perhaps with '
            "--tool-call-parser",
            "tool_choice",
        )
    if answer is not None or (structure is None and (names or any(x.is_strict for x in tools))):
        structure = _structure(tags.optional_calls(tools, format, answer, parallel=parallel))
    return CallPlan(structure, formats, schemas)


def _read_choice(choice: Any) -> tuple[str, list[str] | None]:
    """Its mode, and the only tools that it allows."""
    match choice:
        case None | "auto" | "none" | "required":
            return choice or "auto", None
        case {"function": {"name": str(name)}}:
            return "named", [name]
        case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(allowed)}}:
            names = [_read_tool(n, tool, "allowed_tools").name for n, tool in enumerate(allowed)]
            return ("none" if mode == "auto" and not names else mode), names
    raise invalid(
        "tool_choice must be none, auto, required, a function or allowed_tools", "tool_choice"
    )


def _read_tool(index: int, given: object, place: str = "tools") -> Tool:
    match given:
        case {"function": {"name": str(name), **function}, **rest} if (
            name and rest.get("type", "function") == "function"
        ):
            schema = function.get("parameters") or _NO_ARGUMENTS
            if isinstance(schema, dict):
                return Tool(name, {"type": "object", **schema}, bool(function.get("strict")))
    raise invalid(
        f"{place}[{index}] must be a function, with a name and with a JSON schema as parameters",
        "tools",
    )


def _structure(format: Json) -> Json:
    return {"structural_tag": json.dumps({"type": "structural_tag", "format": format})}


def _schema_of(structure: Json) -> Json | None:
    match structure:
        case {"json": dict(schema), **others} if not others:
            return schema
        case {"json_object": True, **others} if not others:
            return {"type": "object"}
    return None

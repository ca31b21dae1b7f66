"""Each model family's format for tool calls, as data. The parser and the grammar follow from it."""

import functools
import re
from dataclasses import dataclass, replace

from jax_engine.serving.chat.arguments import (
    Arguments,
    GemmaArguments,
    JsonArguments,
    PythonArguments,
    TaggedArguments,
)

# In a head: the function's name, and an id that the model makes up.
NAME, ID = "{name}", "{id}"
_JSON = JsonArguments()


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    """`start`, then calls with a `separator`, then `end`. A call is `head`, arguments, `tail`.

    This is how the model's template writes them. White space is free when they are read.
    """

    sign: str | None = None  # What the templates that use it contain.
    start: str = ""
    head: str = ""
    arguments: Arguments = _JSON
    tail: str = ""
    separator: str = ""
    end: str = ""
    # If `head` has no name, a call is a JSON object with a "name", and its arguments at this key.
    arguments_key: str = "arguments"
    is_bare: bool = False  # Nothing marks it, so it counts only at the start, with a known name.
    id_pattern: str = ""

    @property
    def trigger(self) -> str:
        return words(self.start + self.head)[0]


@functools.cache
def words(text: str) -> list[str]:
    return re.findall(r"\{\w+\}|<[^<>{\s]*>?|\[[A-Z_]+\]|[^\s<\[{]+|\S", text)


def _deepseek(name: str) -> str:
    return "<\uff5c" + name.replace(" ", "\u2581") + "\uff5c>"


_HERMES = CallFormat(
    sign="<tool_call>", head="<tool_call>\n", tail="\n</tool_call>", separator="\n"
)
_LLAMA = CallFormat(separator="; ", arguments_key="parameters", is_bare=True)
# For a model whose format is not known.
JSON_LIST = replace(_LLAMA, start="[", separator=", ", end="]")
_QWEN_XML = CallFormat(
    sign="<function=",
    head=f"<tool_call>\n<function={NAME}>\n",
    arguments=TaggedArguments(
        "qwen_xml", "<parameter=", ">", "", "</parameter>", "</function>", "\n"
    ),
    tail="\n</function>\n</tool_call>",
    separator="\n",
)
_GLM = CallFormat(
    sign="<arg_key>",
    head=f"<tool_call>{NAME}",
    arguments=TaggedArguments(
        "glm_xml", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", "</tool_call>"
    ),
    tail="</tool_call>",
)
_DEEPSEEK_V31 = CallFormat(
    sign=_deepseek("tool sep"),
    start=_deepseek("tool calls begin"),
    head=f"{_deepseek('tool call begin')}{NAME}{_deepseek('tool sep')}",
    tail=_deepseek("tool call end"),
    end=_deepseek("tool calls end"),
)
_DEEPSEEK_V3 = replace(
    _DEEPSEEK_V31,
    sign=_deepseek("tool outputs begin"),
    head=f"{_deepseek('tool call begin')}function{_deepseek('tool sep')}{NAME}\n```json\n",
    tail=f"\n```{_deepseek('tool call end')}",
    separator="\n",
)
_KIMI = CallFormat(
    sign="<|tool_calls_section_begin|>",
    start="<|tool_calls_section_begin|>",
    head=f"<|tool_call_begin|>functions.{NAME}:{ID}<|tool_call_argument_begin|>",
    tail="<|tool_call_end|>",
    end="<|tool_calls_section_end|>",
    id_pattern="[0-9]{1,4}",
)
_MISTRAL = (
    CallFormat(sign="[ARGS]", head=f"[TOOL_CALLS]{NAME}[ARGS]"),
    CallFormat(head=f"[TOOL_CALLS]{NAME}[CALL_ID]{ID}[ARGS]"),
    CallFormat(head=f"[TOOL_CALLS]{NAME}"),
    CallFormat(sign="[TOOL_CALLS]", start="[TOOL_CALLS][", separator=", ", end="]"),
)
# harmony.py reads it. A call ends the reply.
HARMONY = CallFormat(
    sign="<|channel|>",
    head=f"<|channel|>commentary to=functions.{NAME} <|constrain|>json<|message|>",
)

# By vLLM's names. A parser reads each of its formats. The first sign that a template has decides.
TOOL_CALL_PARSERS: dict[str, tuple[CallFormat, ...]] = {
    "openai": (HARMONY,),
    "glm45": (replace(_GLM, sign="</arg_key>\n", separator="\n"),),
    "glm47": (_GLM,),
    **dict.fromkeys(
        ("qwen3_coder", "qwen3_xml"),
        (_QWEN_XML, replace(_QWEN_XML, sign=None, head=f"<function={NAME}>")),
    ),
    **dict.fromkeys(("hermes", "granite4"), (_HERMES,)),
    "gemma4": (
        CallFormat(
            sign="<|tool_call>",
            head=f"<|tool_call>call:{NAME}",
            arguments=GemmaArguments(),
            tail="<tool_call|>",
        ),
    ),
    "mistral": _MISTRAL,
    "deepseek_v3": (_DEEPSEEK_V3,),
    "deepseek_v31": (_DEEPSEEK_V31,),
    "kimi_k2": (_KIMI, replace(_KIMI, sign=None, head=_KIMI.head.replace("functions.", ""))),
    "olmo3": (
        CallFormat(
            sign="<function_calls>",
            start="<function_calls>",
            head=NAME,
            arguments=PythonArguments(),
            separator="\n",
            end="</function_calls>",
        ),
    ),
    "granite": (CallFormat(sign="<|tool_call|>", start="<|tool_call|>[", separator=", ", end="]"),),
    **dict.fromkeys(
        ("llama3_json", "llama4_json"),
        (
            replace(_LLAMA, sign='"parameters": '),
            replace(_LLAMA, start="<|python_tag|>"),
            JSON_LIST,
            replace(JSON_LIST, start="<|python_tag|>["),
        ),
    ),
}

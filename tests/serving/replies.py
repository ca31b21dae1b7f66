"""Helpers for the tests of replies."""

import contextlib
import dataclasses
import json
from unittest import mock

from jax_engine import StructuredOutputsParams

# It is short, because the tiny model has 256 positions, and its signs choose hermes and qwen3.
AGENT_TEMPLATE = (
    "{# <tool_call> </think> #}{% for tool in tools or [] %}{{ tool.function.name }}:{% endfor %}"
    "{% for m in messages %}{{ m.role[0] }}>{{ m.reasoning_content }}|{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}{% endfor %}"
    "{% if add_generation_prompt %}a>{{ '</think>' if enable_thinking is false }}{% endif %}"
)
WEATHER = {
    "type": "object",
    "properties": {"city": {"type": "string"}},
    "required": ["city"],
    "additionalProperties": False,
}
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'


def every_cut(text):
    return [list(text), *([text[:cut], text[cut:]] for cut in range(len(text)))]


def read(parser, pieces):
    """The reasoning, the content, and each call's name and arguments."""
    texts, calls = {"reasoning": "", "content": ""}, []
    for piece, final in [*((piece, False) for piece in pieces), ("", True)]:
        for part in parser.push(piece, final=final):
            if part.call is None:
                texts[part.kind] += part.text
                continue
            assert (part.call.index == len(calls)) == part.is_first
            calls += [(part.call.name, "")] * part.is_first
            calls[-1] = calls[-1][0], calls[-1][1] + part.text
    return *texts.values(), calls


@contextlib.contextmanager
def scripted(engine, script):
    """The model writes `script(prompt)`, held to it by a grammar. Yields the prompts."""
    submit, prompts = engine.submit, []

    def steered(given, params, *arguments, **options):
        prompts.extend(given)
        text = script(*given) if callable(script) else script
        tag = json.dumps({"format": {"type": "const_string", "value": text}})
        structure = StructuredOutputsParams(structural_tag=tag)
        params = dataclasses.replace(params, structured_outputs=structure, seed=0)
        return submit(given, params, *arguments, **options)

    with mock.patch.object(engine, "submit", steered):
        yield prompts

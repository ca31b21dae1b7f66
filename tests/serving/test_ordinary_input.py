"""What clients and their libraries really send is read as they mean it."""

import enum
import json
from pathlib import Path
from typing import Annotated

import pydantic
import pytest

from jax_engine.requests.vocabulary import Vocabulary
from jax_engine.serving.http.offsets import TextOffsets
from tests.support import tiny_models

pytestmark = pytest.mark.xdist_group("serving")
CHAT = "/v1/chat/completions"
ASK = [{"role": "user", "content": "Hi"}]


class Colour(enum.Enum):
    RED = "red"


def forced(schema, **function):
    tool = {"type": "function", "function": {"name": "f", "parameters": schema, **function}}
    return {"messages": ASK, "tools": [tool], "tool_choice": "required", "seed": 0}


def test_a_forced_call_that_is_cut_short_shows_no_grammar_text(served):
    [choice] = served.post(CHAT, **forced({}), max_tokens=5)["choices"]
    assert (choice["message"]["content"] or "", choice["finish_reason"]) == ("", "length")


@pytest.mark.parametrize(
    ("kind", "keyword"),
    [
        (set[str], "uniqueItems"),
        (Path, "format: path"),
        (pydantic.UUID4, "format: uuid4"),
        (bytes, "format: binary"),
        (dict[Colour, int], "propertyNames"),
        (Annotated[str, pydantic.Field(json_schema_extra={"pattern": "^(?!a)"})], "look-around"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_schema_that_no_grammar_can_hold(served, kind, keyword):
    schema = pydantic.create_model("Arguments", x=(kind, ...)).model_json_schema()
    [choice] = served.post(CHAT, **forced(schema), max_tokens=45)["choices"]
    assert (
        choice["message"]["tool_calls"][0]["function"]["arguments"].lstrip("{ ").startswith('"x"')
    )
    status, message = served.refusal(CHAT, forced(schema, strict=True))
    assert (status, keyword in message, "%json" in message) == (400, True, False), message


@pytest.mark.parametrize("prompt", ["no K", "東京 K"])
def test_offsets_are_places_in_the_text(served, prompt):
    fields = {"echo": True, "logprobs": 0, "max_tokens": 2, "allowed_token_ids": [70]}
    [choice] = served.post("/v1/completions", prompt=prompt, **fields)["choices"]
    tokens, offsets = choice["logprobs"]["tokens"], choice["logprobs"]["text_offset"]
    assert (tokens[0], offsets[0]) == ("<s>", 0)
    assert (offsets[tokens.index("K")], offsets[-2:], len(choice["text"])) == (3, [4, 5], 6)


def test_offsets_leave_out_the_space_that_sentencepiece_adds(tmp_path):
    from transformers import AutoTokenizer

    folder = tiny_models.write_tokenizer(tmp_path, tiny_models.sentencepiece_tokenizer())
    tokenizer = AutoTokenizer.from_pretrained(folder)
    ids, vocabulary = tokenizer.encode("the dog é"), Vocabulary(tokenizer)
    assert tokenizer.convert_ids_to_tokens(ids) == ["<s>", "▁the", "▁dog", "▁", "é"]
    offsets = TextOffsets(vocabulary.piece, vocabulary.special)
    assert offsets.of_prompt(ids, "the dog é") == [0, 0, 3, 7, 8]


@pytest.mark.parametrize(
    "fields",
    [{"top_p": 0}, {"temperature": 0, "n": 2}, {"temperature": 0, "max_tokens": 3.0, "seed": 1.0}],
    ids=str,
)
def test_valid_values_give_the_likeliest_tokens(served, fields):
    def texts(**own):
        choices = served.post("/v1/completions", **{"prompt": "a", "max_tokens": 3, **own})[
            "choices"
        ]
        return [choice["text"] for choice in choices]

    assert texts(**fields) == texts(temperature=0) * fields.get("n", 1)


@pytest.mark.parametrize("bias", [{"5": 10**400}, {"9" * 5000: 1}], ids=["value", "key"])
def test_a_huge_number_in_a_bias_is_no_internal_error(served, bias):
    body = json.dumps({"prompt": "a", "max_tokens": 1, "logit_bias": bias}).encode()
    assert served.fetch("/v1/completions", body)[0] == (200 if "5" in bias else 400)


def test_litellm_recognises_a_prompt_that_is_too_long(served, monkeypatch):
    monkeypatch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "True")  # Or it would fetch one.
    import litellm

    with pytest.raises(litellm.ContextWindowExceededError, match="is 256 tokens"):
        litellm.completion(
            model="openai/tiny",
            api_base=f"{served.url}/v1",
            api_key="none",
            messages=[{"role": "user", "content": "a b " * 300}],
        )

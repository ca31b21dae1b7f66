"""Generation over HTTP, through OpenAI's own SDK, against `LLM`."""

import json

import jsonschema
import openai
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from jax_engine import SamplingParams
from tests.serving.harness import serving
from tests.support.helpers import first_output, generate, greedy, prompt_logprobs_of, seeded

pytestmark = pytest.mark.xdist_group("serving")

MESSAGES = [{"role": "user", "content": "What is the capital?"}]
# Without the markers, whose text the `llm` fixture lacks.
PLAIN = {"ignore_eos": True, "return_token_ids": True, "allowed_token_ids": list(range(400))}
ALLOWED = {"allowed_token_ids": PLAIN["allowed_token_ids"]}


def joined(chunks, index, part):
    return [part(c) for chunk in chunks for c in chunk.choices if c.index == index]


def test_completions_of_many_prompts_and_samples(llm, served):
    prompts = [[5, 6, 7], [0, 9], [30] * 40]
    params = seeded(7, 9, n=2, top_p=0.9, top_k=50, min_p=0.01, repetition_penalty=1.2, **ALLOWED)
    results = generate(llm, [{"prompt_token_ids": ids} for ids in prompts], params)
    expected = [output for result in results for output in result.outputs]
    request = {"model": "tiny", "prompt": prompts, "n": 2, "seed": 7, "max_tokens": 9, "top_p": 0.9}
    request["extra_body"] = {"top_k": 50, "min_p": 0.01, "repetition_penalty": 1.2, **PLAIN}

    whole = served.openai.completions.create(**request, user="u")
    assert [(c.index, c.text, c.token_ids, c.finish_reason) for c in whole.choices] == [
        (index, each.text, each.token_ids, "length") for index, each in enumerate(expected)
    ]
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (45, 54)

    options = {"include_usage": True}
    chunks = list(served.openai.completions.create(**request, stream=True, stream_options=options))
    for index, each in enumerate(expected):
        assert "".join(joined(chunks, index, lambda c: c.text)) == each.text
        *earlier, last = joined(chunks, index, lambda c: c.finish_reason)
        assert (any(earlier), last) == (False, "length")
    assert (chunks[-1].choices, chunks[-1].usage.total_tokens) == ([], 99)
    assert chunks[-1].usage.prompt_tokens_details.cached_tokens == 32


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_echo_scores_the_prompt(llm, served, max_tokens):
    [result] = generate(llm, "The lazy dog", greedy(3, prompt_logprobs=2, logprobs=2, **ALLOWED))
    [choice] = served.openai.completions.create(
        model="tiny",
        prompt="The lazy dog",
        echo=True,
        logprobs=2,
        max_tokens=max_tokens,
        temperature=0,
        extra_body=PLAIN,
    ).choices
    count, scores = len(result.prompt_token_ids), choice.logprobs
    assert choice.text == "The lazy dog" + (result.outputs[0].text if max_tokens else "")
    assert "".join(scores.tokens[:count]) == "<s>The lazy dog"
    assert (scores.token_logprobs[0], len(scores.tokens)) == (None, count + max_tokens)
    assert scores.token_logprobs[1:count] == pytest.approx(prompt_logprobs_of(result), abs=1e-4)
    assert scores.text_offset[:3] == [0, 0, len(scores.tokens[1])]
    best = max(each.logprob for each in result.prompt_logprobs[1].values())
    assert max(scores.top_logprobs[1].values()) == pytest.approx(best, abs=1e-4)


def test_chat_with_logprobs(llm, served):
    params = seeded(1, 12, logprobs=3, **ALLOWED)
    [expected] = llm.chat(MESSAGES, params, use_tqdm=False)[0].outputs
    parts = [{"role": "user", "content": [{"type": "text", "text": "What is the capital?"}]}]
    request = {"model": "tiny", "messages": parts, "seed": 1, "max_completion_tokens": 12}
    request |= {"logprobs": True, "top_logprobs": 3, "metadata": {"a": "b"}, "extra_body": PLAIN}
    create = served.openai.chat.completions.create

    # The SDK's models are validated here, which it does not do by itself.
    [choice] = ChatCompletion.model_validate(create(**request).to_dict()).choices
    chunks = [
        ChatCompletionChunk.model_validate(c.to_dict()) for c in create(**request, stream=True)
    ]
    assert (choice.message.content, choice.token_ids) == (expected.text, expected.token_ids)
    assert "".join(joined(chunks, 0, lambda c: c.delta.content or "")) == expected.text
    assert chunks[0].choices[0].delta.role == "assistant"
    streamed = [item for each in joined(chunks, 0, lambda c: c.logprobs.content) for item in each]
    for items in (choice.logprobs.content, streamed):
        spelled = b"".join(bytes(item.bytes) for item in items).decode(errors="replace")
        assert spelled == expected.text
        for item, token, entry in zip(items, expected.token_ids, expected.logprobs, strict=True):
            assert item.logprob == pytest.approx(entry[token].logprob, abs=1e-4)
            top = sorted((each.logprob for each in entry.values()), reverse=True)[:3]
            assert [each.logprob for each in item.top_logprobs] == pytest.approx(top, abs=1e-4)


def test_the_default_lengths(served):
    chat = served.post("/v1/chat/completions", messages=MESSAGES, ignore_eos=True, top_k=None)
    assert chat["usage"]["total_tokens"] == 256
    completion = served.post("/v1/completions", prompt="a", ignore_eos=True, stop="")
    assert completion["usage"]["completion_tokens"] == 16
    longest = served.post("/v1/completions", prompt=[5] * 300, truncate_prompt_tokens=-1)
    assert longest["usage"]["prompt_tokens"] == 240


def test_a_stop_string_is_reported(llm, served):
    stop = first_output(llm, "The dog", greedy(**ALLOWED)).text[6:9]
    expected = first_output(llm, "The dog", greedy(stop=stop, **ALLOWED))
    body = served.post("/v1/completions", prompt="The dog", temperature=0, stop=[stop], **PLAIN)
    [choice] = body["choices"]
    assert (choice["text"], choice["stop_reason"]) == (expected.text, stop)


def test_structured_output(served):
    schema = {
        "type": "object",
        "properties": {"ok": {"type": "boolean"}},
        "required": ["ok"],
        "additionalProperties": False,
    }
    wanted = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    reply = served.openai.chat.completions.create(
        model="tiny", messages=MESSAGES, response_format=wanted, seed=0
    )
    jsonschema.validate(json.loads(reply.choices[0].message.content), schema)
    for field in ({"structured_outputs": {"choice": ["yes"]}}, {"guided_regex": "yes"}):
        body = served.post("/v1/completions", prompt="a", logprobs=20, **field)
        assert body["choices"][0]["text"] == "yes"
        assert min(body["choices"][0]["logprobs"]["top_logprobs"][0].values()) == -9999


def test_the_models_own_defaults_apply(llm, engine, served, monkeypatch):
    monkeypatch.setattr(engine, "get_default_sampling_params", lambda: SamplingParams(top_k=1))
    [choice] = served.post("/v1/completions", prompt="The dog", **PLAIN)["choices"]
    assert choice["token_ids"] == first_output(llm, "The dog", greedy(**ALLOWED)).token_ids


def test_tokenize(llm, served):
    text = "The quick fox " * 200
    ids = llm.get_tokenizer().encode(text)
    body = served.post("/tokenize", prompt=text)
    assert (body["tokens"], body["count"], body["max_model_len"]) == (ids, len(ids), 256)
    assert served.post("/detokenize", tokens=ids[1:])["prompt"] == text
    [result] = llm.chat(MESSAGES, greedy(1), use_tqdm=False)
    assert served.post("/tokenize", messages=MESSAGES)["tokens"] == result.prompt_token_ids


def test_served_names_and_template(engine, tmp_path):
    template = tmp_path / "template.jinja"
    template.write_text("{% for m in messages %}\r\n{{ m.role }}>{% endfor %}", "utf-8-sig")
    with serving(engine, served_model_name=["a/b", "c"], chat_template=str(template)) as served:
        assert [model.id for model in served.openai.models.list()] == ["a/b", "c"]
        assert served.openai.models.retrieve("a/b").max_model_len == 256
        messages = [{"role": "developer", "content": "x"}, {"role": "assistant", "content": None}]
        create = served.openai.chat.completions.create
        reply = create(model="c", messages=messages, max_tokens=1, extra_body=PLAIN)
        assert reply.model == "a/b"
        assert engine.get_tokenizer().decode(reply.prompt_token_ids) == "system>assistant>"
        with pytest.raises(openai.NotFoundError, match="'tiny' is not served"):
            create(model="tiny", messages=MESSAGES)


TOOL = {"type": "function", "function": {"name": "f"}}
IMAGE = {"type": "image_url", "image_url": {"url": "x"}}
BAD_COMPLETIONS = [
    (b"{", "not JSON"),
    (b"[]", "the body"),
    (b"[" * 100_000, "body"),
    (b'{"prompt": "\xff"}', "body"),
    (b'{"prompt": "a", "temperature": NaN}', "temperature must be"),
    (b'{"prompt": "\\ud800"}', "lone surrogate"),
    (b'{"prompt": "a", "\\ud800": 1}', ""),
    ({}, "prompt: Field required"),
    ({"prompt": ""}, "the prompt is empty"),
    ({"prompt": []}, "no input"),
    ({"prompt": {"a": 1}}, "prompt must be a string"),
    ({"prompt": ["a", [410]]}, "prompt 1: the prompt has token id 410"),
    ({"prompt": [1, "a"]}, "must be an integer"),
    ({"prompt": "a", "n": "2"}, "n must be an integer"),
    ({"prompt": "a", "max_tokens": 0}, "max_tokens must be at least 1"),
    ({"prompt": "a", "logprobs": 21}, "max_logprobs is 20"),
    ({"prompt": "a", "logit_bias": {"-1": 1}}, "logit_bias"),
    ({"prompt": "a", "best_of": 2}, "'best_of' is not supported; only 1 is"),
    ({"prompt": "a", "suffix": "b"}, "'suffix' is not supported"),
    ({"prompt": "a", "use_beams": "b", "stream": True}, "'use_beams' is not supported"),
    ({"prompt": "a", "guided_regex": "("}, "structured_outputs is invalid"),
    ({"prompt": "a", "structured_outputs": {"structural_tag": "{}"}}, "structural_tag needs"),
    ({"prompt": "a", "response_format": {"type": "xml"}}, "response_format must be"),
    ({"prompt": "a", "guided_regex": "a", "guided_choice": ["a"]}, "give one of"),
]
BAD_CHATS = [
    ({"messages": []}, "the conversation is empty"),
    ({"messages": [], "continue_final_message": True}, "the conversation is empty"),
    ({"messages": ["hi"]}, "messages.0"),
    ({"messages": [{"role": "user", "content": [IMAGE]}]}, "takes no images"),
    ({"top_logprobs": 2}, "needs logprobs"),
    ({"chat_template": "{{ 7 }}"}, "'chat_template' is not supported"),
    ({"chat_template_kwargs": {"chat_template": "{{ 7 }}"}}, "cannot set 'chat_template'"),
    ({"reasoning_effort": "low"}, "has no reasoning_effort"),
    ({"tools": [TOOL]}, "--enable-auto-tool-choice"),
    ({"tools": [{"type": "web_search"}]}, "tools[0] must be a function"),
    ({"tool_choice": "required"}, "not in tools"),
    ({"tools": [TOOL], "tool_choice": {"function": {"name": "g"}}}, "not in tools"),
    ({"tools": [TOOL], "tool_choice": "any"}, "tool_choice must be"),
]


def test_bad_requests_are_refused_by_cause(served):
    cases = [("/v1/completions", *case) for case in BAD_COMPLETIONS]
    cases += [("/v1/chat/completions", {"messages": MESSAGES, **b}, why) for b, why in BAD_CHATS]
    cases += [("/v1/embeddings", {"input": "a"}, "--runner pooling")]
    cases += [("/detokenize", {"tokens": [-1]}, "from 0 to 409"), ("/tokenize", {}, "either")]
    for path, body, cause in cases:
        status, message = served.refusal(path, body)
        assert (status, cause in message) == (400, True), (str(body)[:100], message)
    assert served.refusal("/v1/nothing", {})[0] == 404
    assert served.refusal("/v1/completions", None)[0] == 405
    assert served.refusal("/v1/completions", b"{}", **{"content-type": "text/plain"})[0] == 415


def test_a_request_that_fails_while_it_runs_gets_an_error(served):
    request = {"model": "tiny", "prompt": "a"}
    request["extra_body"] = {"allowed_token_ids": [1], "min_tokens": 2}
    with pytest.raises(openai.InternalServerError, match="no token to choose"):
        served.openai.completions.create(**request)
    with pytest.raises(openai.APIError, match="no token to choose"):
        list(served.openai.completions.create(**request, stream=True))

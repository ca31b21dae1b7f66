"""From messages to a prompt, with templates that behave as the main families' do."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jax_engine.console import notice
from jax_engine.inputs.prompts import PromptEncoder
from jax_engine.loaders.hub.lazy_tokenizer import LazyTokenizer
from jax_engine.loaders.hub.model_files import ModelFiles
from jax_engine.requests.generation.constraints import tokenize_bad_words
from tests.support import tiny_models
from tests.support.helpers import greedy, refused, small_llm

LIST_TOOLS = "{% if tools %}TOOLS {{ tools | tojson }}{% endif %}"
CALLS = "{% for c in m.tool_calls %}CALL {{ c.function.name }} {{ c.function.arguments | tojson }}"
TEMPLATES = {
    # It skips a role that it does not know.
    "qwen": LIST_TOOLS + "{% for m in messages "
    "if m.role in ('system', 'user', 'assistant', 'tool') %}"
    "[{{ m.role }}]{{ m.content }}" + CALLS + "{% endfor %}{% endfor %}",
    # The key alone makes a message a call, which has no place for text.
    "llama": LIST_TOOLS + "{% for m in messages %}[{{ m.role }}]{% if 'tool_calls' in m %}"
    "{% if m.tool_calls | length != 1 %}{{ raise_exception('one call') }}{% endif %}"
    + CALLS + "{% endfor %}{% else %}{{ m.content | trim }}{% endif %}{% endfor %}",
    "mistral": LIST_TOOLS + "{% for m in messages %}[{{ m.role }}]{{ m.content }}" + CALLS
    + "{% if c.id | length != 9 %}{{ raise_exception('ids have 9 characters') }}{% endif %}"
    " ID {{ c.id }}{% endfor %}{% if m.role == 'tool' %} FOR {{ m.tool_call_id }}{% endif %}"
    "{% endfor %}",
    # It knows neither tools nor calls.
    "gemma": "{% for m in messages %}[{{ m.role }}]{{ m.content | trim }}{% endfor %}",
}  # fmt: skip
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {}}}]
CALL = {"id": "call_" + "0" * 32, "function": {"name": "look", "arguments": '{"v":1}'}}
HISTORY = [
    {"role": "developer", "content": "Be brief."},
    {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
    {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}], "tool_calls": []},
    {"role": "user", "content": "Please"},
    {"role": "assistant", "content": None, "refusal": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": CALL["id"], "content": "Sunny"},
    {"role": "tool", "tool_call_id": CALL["id"], "content": None},
    {"role": "assistant", "content": None, "refusal": "Never."},
]


@pytest.fixture(scope="module", params=["byte_level", "sentencepiece"])
def encoder(request, tmp_path_factory):
    made = getattr(tiny_models, f"{request.param}_tokenizer")()
    folder = tiny_models.write_tokenizer(tmp_path_factory.mktemp("tokenizer"), made)
    return PromptEncoder(LazyTokenizer(ModelFiles(str(folder))), 500, 4096)


@pytest.mark.parametrize("family", TEMPLATES)
def test_nothing_of_a_history_is_lost(encoder, family):
    text = encoder.render_chat(HISTORY, {"chat_template": TEMPLATES[family], "tools": TOOLS})
    for part in ("[system]", "Be brief.", "Hi", "No.", "look", '{"v": 1}', "Sunny", "Never."):
        assert part in text
    assert text.count("weather") == 1


def test_a_shortened_id_still_joins_a_result_to_its_call(encoder):
    text = encoder.render_chat(HISTORY, {"chat_template": TEMPLATES["mistral"]})
    short = text.partition(" ID ")[2][:9]
    assert (short.isalnum(), text.count(f" FOR {short}[")) == (True, 2)


def test_a_role_that_the_template_skips_is_refused(encoder):
    messages = [{"role": "user", "content": "a"}, {"role": "critic", "content": "a"}]
    with refused(r"leave out messages\[1\], whose role is 'critic'"):
        encoder.render_chat(messages, {"chat_template": TEMPLATES["qwen"]})


@pytest.mark.parametrize(
    ("family", "tools", "report"),
    [
        ("llama", None, "leaves out the text of some messages"),
        ("gemma", TOOLS * 200, "ignores tools, and max_model_len has no room"),
    ],
    ids=["text beside a call", "too many tools"],
)
def test_what_cannot_be_kept_is_reported(encoder, caplog, family, tools, report):
    notice.cache_clear()
    messages = [{"role": "assistant", "content": "Let me see.", "tool_calls": [CALL]}]
    encoder.render_chat(messages, {"chat_template": TEMPLATES[family], "tools": tools})
    assert report in caplog.text


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(["<s>", "</s>", "<tool>", "<", "/", "s>", " the"]), max_size=6))
def test_split_special_tokens_stay_text_wherever_they_stand(encoder, pieces):
    text, template = (
        "".join(pieces),
        "<s>{{ tools[0].name }}.{{ extra }}.{{ messages[0].content }}</s>",
    )
    options = {"chat_template": template, "tools": [{"name": text}], "extra": text}
    messages = [{"role": "user", "content": text}]
    prompt = encoder.render_chat(messages, options, split_special_tokens=True)
    encoded = encoder.encode(prompt, add_special_tokens=False)
    inner = ".".join([text] * 3)
    plain = encoder.tokenizer.encode(inner, add_special_tokens=False, split_special_tokens=True)
    assert (encoded.text, encoded.token_ids) == (f"<s>{inner}</s>", [0, *plain, 1])


def test_a_role_cannot_spell_a_special_token(encoder):
    with refused(r"messages\[0\]\['role'\] must be one of"):
        encoder.render_chat([{"role": "end|>", "content": "a"}], {}, split_special_tokens=True)


def test_truncation_tokenizes_little_more_than_it_keeps(encoder, monkeypatch):
    text = " ".join(f"the dog {number**3} é" for number in range(9000))
    expected, sizes, encode = encoder.tokenizer.encode(text)[-50:], [], encoder.tokenizer.encode
    monkeypatch.setattr(
        encoder.tokenizer, "encode", lambda own, **k: (sizes.append(len(own)), encode(own, **k))[1]
    )
    assert encoder.encode(text, keep_last=50).token_ids == expected
    assert sum(sizes) < len(text) // 10


def test_a_reply_starts_without_sentencepieces_space(tmp_path):
    made = tiny_models.sentencepiece_tokenizer()
    folder = tiny_models.write_tokenizer(tiny_models.write_model(tmp_path), made)
    params = greedy(2, allowed_token_ids=[made.token_to_id("▁dog")], logprobs=0)
    begun = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "the"}]
    with small_llm(folder) as llm:
        [new] = llm.chat(begun[:1], params, use_tqdm=False)[0].outputs
        [old] = llm.chat(begun, params, continue_final_message=True, use_tqdm=False)[0].outputs
    assert (new.text, old.text) == ("dog dog", " dog dog")
    assert [each.decoded_token for entry in new.logprobs for each in entry.values()] == [
        "dog",
        " dog",
    ]


def test_a_bad_word_is_ruled_out_at_the_start_of_a_line_too(encoder):
    spelling = encoder.tokenizer.encode("a\ndog", add_special_tokens=False)
    *prefix, last = spelling[len(encoder.tokenizer.encode("a\n", add_special_tokens=False)) :]
    assert last in tokenize_bad_words(["dog"], encoder.tokenizer)[len(prefix)][tuple(prefix)]

"""Incremental detokenization and stop strings, against the tokenizer's own one-shot decoding."""

import functools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import PreTrainedTokenizerFast

from jax_engine import SamplingParams, StructuredOutputsParams
from jax_engine.requests.generation.detokenizer import Detokenizer
from jax_engine.requests.generation.stop_strings import StopStrings
from jax_engine.requests.vocabulary import Vocabulary
from tests.support import tiny_models
from tests.support.helpers import first_output
from tests.support.tiny_models import BOS, TOOL

KINDS = {
    "byte level": tiny_models.byte_level_tokenizer,
    "sentencepiece": tiny_models.sentencepiece_tokenizer,
}
TEXTS = [
    "the dog, the end.",
    "  two  spaces ",
    "🙂🙂 👨‍👩‍👧 é",
    "สวัสดีครับ ภาษาไทย",
    "a\n\tb , c 's",
    "real \ufffd here",
]
quick = settings(max_examples=300, derandomize=True, deadline=None, database=None)


@functools.cache
def tokenizer_of(kind):
    return PreTrainedTokenizerFast(
        tokenizer_object=KINDS[kind](), bos_token="<s>", eos_token="</s>"
    )


def pieces_of(tokenizer, prompt, tokens, *, skip_special=True):
    detokenizer = Detokenizer(
        Vocabulary(tokenizer), prompt, skip_special=skip_special, space_special=True
    )
    return [*map(detokenizer.push, tokens), detokenizer.flush()]


@pytest.mark.parametrize("text", TEXTS)
@pytest.mark.parametrize("kind", KINDS)
def test_wherever_the_prompt_ends_the_pieces_are_the_rest_of_the_text(kind, text):
    tokenizer = tokenizer_of(kind)
    ids = tokenizer.encode(text)
    assert "".join(pieces_of(tokenizer, ids[:1], ids[1:])) == text
    for cut in range(1, len(ids)):
        before = "".join(pieces_of(tokenizer, ids[:1], ids[1:cut])[:-1])
        assert before + "".join(pieces_of(tokenizer, ids[:cut], ids[cut:])) == text


@pytest.mark.parametrize("kind", KINDS)
def test_a_character_split_at_every_byte_comes_out_whole_and_at_once(kind):
    tokenizer = tokenizer_of(kind)
    vocabulary = Vocabulary(tokenizer)
    token_of = {vocabulary.piece(token): token for token in range(len(tokenizer))}
    tokens = [token_of[bytes([byte])] for byte in "🙂สa".encode()]
    assert tokenizer.decode(tokens) == "🙂สa"
    assert pieces_of(tokenizer, [BOS], tokens) == ["", "", "", "🙂", "", "", "ส", "a", ""]
    assert pieces_of(tokenizer, [BOS], tokens[:2]) == ["", "", "\ufffd"]


@quick
@given(st.lists(st.integers(0, tiny_models.VOCAB_SIZE - 1), max_size=30), st.booleans())
def test_any_byte_level_tokens_decode_as_in_one_shot(tokens, skip):
    tokenizer = tokenizer_of("byte level")
    expected = tokenizer.decode(tokens, skip_special_tokens=skip)
    assert "".join(pieces_of(tokenizer, [67], tokens, skip_special=skip)) == expected


@quick
@given(st.lists(st.sampled_from([BOS, TOOL, *range(259, 296)]), max_size=12), st.booleans())
def test_any_sentencepiece_words_decode_as_in_one_shot(tokens, skip):
    tokenizer = tokenizer_of("sentencepiece")
    prompt, whole = (
        tokenizer.decode(ids, skip_special_tokens=skip) for ids in ([BOS], [BOS, *tokens])
    )
    assert prompt + "".join(pieces_of(tokenizer, [BOS], tokens, skip_special=skip)) == whole


@pytest.mark.parametrize("kind", KINDS)
def test_the_tokenizers_work_does_not_grow_with_the_output(kind, monkeypatch):
    tokenizer, decoded = tokenizer_of(kind), []
    decode = tokenizer.decode
    monkeypatch.setattr(
        tokenizer, "decode", lambda ids, **options: decoded.extend(ids) or decode(ids, **options)
    )
    # The run of lone lead bytes never completes a character.
    tokens = (
        tokenizer.encode(" ".join(TEXTS))
        + tokenizer.encode("龘", add_special_tokens=False)[-3:-2] * 50
    )
    pieces_of(tokenizer, [BOS], tokens)
    once = len(decoded)
    pieces_of(tokenizer, [BOS], tokens * 100)
    assert len(decoded) - once <= once + 3


def run_stops(stops, pieces, *, keep=False):
    matcher, shown = StopStrings(stops, keep_stop=keep), []
    for piece in pieces:
        text, stop = matcher.push(piece, may_stop=True)
        shown.append(text)
        if stop is not None:
            return shown, stop
    return [*shown, matcher.flush()], None


def test_only_what_could_become_a_stop_string_is_held_back():
    assert run_stops(["STOP"], ["aS", "TO", "Pb"]) == (["a", "", ""], "STOP")
    assert run_stops(["STOP"], ["aS", "TO", "Pb"], keep=True) == (["a", "", "STOP"], "STOP")
    assert run_stops(["STOP"], ["aSTOPb"]) == (["a"], "STOP")
    assert run_stops(["STOP"], ["aS", "Tx", "ST"]) == (["a", "STx", "", "ST"], None)


@quick
@given(
    st.lists(st.text("ab", min_size=1, max_size=4), min_size=1, max_size=3),
    st.lists(st.text("abc", max_size=4)),
)
def test_stop_strings_do_not_depend_on_how_the_text_is_cut(stops, pieces):
    text = "".join(pieces)
    expected = text, None
    for end in reversed(range(len(text) + 1)):
        if found := [stop for stop in stops if text[:end].endswith(stop)]:
            longest = max(found, key=len)
            expected = text[: end - len(longest)], longest
    shown, stop = run_stops(stops, pieces)
    assert ("".join(shown), stop) == expected


@pytest.mark.parametrize(
    ("fields", "text", "finish_reason"),
    [
        ({"stop": "STOP"}, "🙂 ไทย a", "stop"),
        ({"stop": ["Pb", "ไทย"], "include_stop_str_in_output": True}, "🙂 ไทย", "stop"),
        ({"stop": "STOPbc"}, "🙂 ไทย aSTOPb", "stop"),
        ({"stop": "STOP", "max_tokens": -3}, "🙂 ไทย aSTO", "length"),
    ],
    ids=["across tokens", "included", "held at the end of text", "held at max_tokens"],
)
def test_streamed_and_whole_texts_agree(llm, fields, text, finish_reason):
    forced = {
        "temperature": 0,
        "structured_outputs": StructuredOutputsParams(choice=["🙂 ไทย aSTOPb"]),
    }
    length = len(first_output(llm, "a", SamplingParams(max_tokens=99, **forced)).token_ids)
    params = SamplingParams(
        **forced, **{**fields, "max_tokens": length + fields.get("max_tokens", 0)}
    )
    whole = first_output(llm, "a", params)
    assert (whole.text, whole.finish_reason) == (text, finish_reason)
    assert "".join(item.outputs[0].text for item in llm.stream("a", params)) == text

"""Each logit processor, through the whole engine, against NumPy and against transformers."""

import numpy as np
import pytest
from scipy.special import log_softmax

from tests.support.helpers import first_output, generate, greedy, random_prompts, seeded, small_llm
from tests.support.tiny_models import EOS, VOCAB_SIZE, write_model
from tpu_tests.sampler import plain_sampler

[PROMPT] = random_prompts(20)
IDS = PROMPT["prompt_token_ids"]
STEPS = 12
Q, X, Z = 83, 90, 92  # "q", "x" and "z", which the tokenizer never merges with each other.
FEW = {"logit_bias": {Q: 9, X: 9, Z: 9}}  # Makes tokens repeat, for the rules that need that.
SETTINGS = {
    "neutral": {},
    "temperature": {"temperature": 0.37},
    "top_k": {"top_k": 7},
    "top_p": {"top_p": 0.6},
    "min_p": {"min_p": 0.1},
    "repetition_penalty": {"repetition_penalty": 1.7},
    "repetition bonus": {"repetition_penalty": 0.5},
    "frequency_penalty": {**FEW, "frequency_penalty": 0.6},
    "presence_penalty": {**FEW, "presence_penalty": -0.8},
    "logit_bias": {"logit_bias": {0: 3.5, VOCAB_SIZE - 1: -2, IDS[0]: 1}},
    "allowed_token_ids": {"allowed_token_ids": [0, 31, 32, 255, 256, VOCAB_SIZE - 1]},
    "min_tokens": {"min_tokens": 5, "stop_token_ids": [Q], "logit_bias": {Q: -30}},
    "bad_words": {"logit_bias": {Q: 14, X: 12, Z: 12}, "bad_words": ["qx", "zzq", "j"]},
    "all together": {
        "logit_bias": {Q: 6, X: 6, IDS[3]: 4, 4: 50},
        "allowed_token_ids": list(range(5, 300)),
        "bad_words": ["qx"],
        "min_tokens": 3,
        "repetition_penalty": 1.3,
        "frequency_penalty": 0.3,
        "presence_penalty": 0.2,
        "temperature": 1.6,
        "min_p": 0.01,
        "top_k": 30,
        "top_p": 0.8,
    },
}


def dense(entries):
    return np.array([[entry[token].logprob for token in range(VOCAB_SIZE)] for entry in entries])


@pytest.fixture(scope="module")
def runs(llm_in_mode):
    """Every setting in one batch: its parameters, tokens, and raw and processed logits by step."""
    params = [seeded(max_tokens=STEPS, logprobs=-1, **fields) for fields in SETTINGS.values()]
    raw, processed = (
        [
            result.outputs[0]
            for result in generate(llm_in_mode(mode), [PROMPT] * len(params), params)
        ]
        for mode in ("raw_logits", "processed_logits")
    )
    assert [output.token_ids for output in raw] == [output.token_ids for output in processed]
    return {
        name: (each, before.token_ids, dense(before.logprobs), dense(after.logprobs))
        for name, each, before, after in zip(SETTINGS, params, raw, processed, strict=True)
    }


@pytest.mark.parametrize("name", SETTINGS)
def test_matches_numpy(llm, runs, name):
    params, tokens, raw, processed = runs[name]
    for step in range(STEPS):
        expected = plain_sampler.process(raw[step], params, IDS, tokens[:step], llm.get_tokenizer())
        np.testing.assert_allclose(processed[step], expected, atol=1e-4, rtol=0)
        assert np.isfinite(expected[tokens[step]])
    assert np.allclose(processed, raw, atol=1e-4) == (name == "neutral")


def test_a_bad_word_of_several_tokens_is_cut_off_at_its_last(llm, runs):
    _, tokens, _, processed = runs["bad_words"]
    assert llm.get_tokenizer().convert_ids_to_tokens([Q, X, Z]) == ["q", "x", "z"]
    after_q = [step > 0 and tokens[step - 1] == Q for step in range(STEPS)]
    assert any(after_q)
    assert np.isinf(processed[:, X]).tolist() == after_q


@pytest.mark.oracle
@pytest.mark.parametrize(
    "name",
    [
        name
        for name in SETTINGS
        if name not in ("frequency_penalty", "presence_penalty", "all together")
    ],
)
def test_matches_transformers(llm, runs, name):
    import torch
    import transformers as hf

    params, tokens, raw, processed = runs[name]
    chain = hf.LogitsProcessorList()
    if params.allowed_token_ids:
        chain.append(hf.PrefixConstrainedLogitsProcessor(lambda *_: params.allowed_token_ids, 1))
    if params.bad_words:
        chain.append(
            hf.NoBadWordsLogitsProcessor(plain_sampler.bad_word_ids(params, llm.get_tokenizer()))
        )
    if params.min_tokens:
        chain.append(
            hf.MinNewTokensLengthLogitsProcessor(
                len(IDS), params.min_tokens, [EOS, *params.stop_token_ids]
            )
        )
    if params.logit_bias:
        chain.append(
            hf.SequenceBiasLogitsProcessor(
                {(token,): bias for token, bias in params.logit_bias.items()}
            )
        )
    chain += [
        hf.RepetitionPenaltyLogitsProcessor(params.repetition_penalty),
        hf.TemperatureLogitsWarper(params.temperature),
        hf.MinPLogitsWarper(params.min_p),
        hf.TopKLogitsWarper(params.top_k or VOCAB_SIZE),
        hf.TopPLogitsWarper(params.top_p),
    ]
    for step in range(STEPS):
        expected = chain(
            torch.tensor([IDS + tokens[:step]]), torch.tensor(raw[None, step], dtype=torch.float32)
        )
        np.testing.assert_allclose(processed[step], expected[0], atol=1e-4, rtol=0)


@pytest.mark.parametrize("mode", ["raw_logprobs", "processed_logprobs"])
def test_logprobs_are_the_log_softmax_of_the_logits(llm_in_mode, runs, mode):
    params, tokens, raw, processed = runs["all together"]
    output = first_output(llm_in_mode(mode), PROMPT, params)
    expected = log_softmax(raw if mode == "raw_logprobs" else processed, axis=-1)
    np.testing.assert_allclose(dense(output.logprobs), expected, atol=1e-4, rtol=0)
    assert output.cumulative_logprob == pytest.approx(
        expected[np.arange(STEPS), tokens].sum(), abs=1e-3
    )


@pytest.mark.parametrize("count", [0, 1, 5])
def test_logprobs_hold_the_drawn_token_and_the_likeliest(llm, runs, count):
    _, tokens, raw, _ = runs["neutral"]
    output = first_output(llm, PROMPT, seeded(max_tokens=STEPS, logprobs=count))
    for token, entry, logits in zip(tokens, output.logprobs, raw, strict=True):
        ranking = np.argsort(-logits).tolist()
        ranks = {each: ranking.index(each) + 1 for each in (token, *ranking[:count])}
        assert {each: logprob.rank for each, logprob in entry.items()} == ranks
        assert entry[token].decoded_token == llm.get_tokenizer().decode([token])


def test_prompt_logprobs_are_not_processed(llm_in_mode, runs):
    _, tokens, raw, _ = runs["neutral"]
    params = seeded(
        max_tokens=1, prompt_logprobs=-1, **SETTINGS["all together"] | {"min_tokens": 0}
    )
    [result] = generate(
        llm_in_mode("processed_logprobs"), {"prompt_token_ids": IDS + tokens}, params
    )
    np.testing.assert_allclose(
        dense(result.prompt_logprobs[-STEPS:]), log_softmax(raw, axis=-1), atol=1e-4
    )


def test_greedy_takes_the_largest_processed_logit(llm_in_mode):
    params = greedy(STEPS, logprobs=-1, repetition_penalty=2, logit_bias={300: 2})
    for output in generate(llm_in_mode("processed_logits"), [PROMPT] * 2, [params, seeded()])[
        0
    ].outputs:
        assert output.token_ids == dense(output.logprobs).argmax(axis=-1).tolist()


def test_a_slot_keeps_nothing_of_the_request_before(llm):
    requests = [seeded(), seeded(frequency_penalty=2, repetition_penalty=2)]
    expected = [first_output(llm, PROMPT, params) for params in requests]
    for params, output in zip(requests, expected, strict=True):
        generate(
            llm, [PROMPT] * 4, seeded(allowed_token_ids=output.token_ids[:2], logit_bias={5: 100})
        )
        assert first_output(llm, PROMPT, params) == output


def test_tables_longer_than_one_transfer(tmp_path):
    allowed = list(range(1, 3000, 2))
    params = seeded(
        max_tokens=1,
        logprobs=-1,
        allowed_token_ids=allowed,
        logit_bias=dict.fromkeys(range(3000), 50),
    )
    with small_llm(
        write_model(tmp_path, vocab_size=3000), logprobs_mode="processed_logits", max_logprobs=-1
    ) as llm:
        [entry] = first_output(llm, PROMPT, params).logprobs
    assert sorted(token for token, each in entry.items() if each.logprob > 30) == allowed
    assert sum(each.logprob == -np.inf for each in entry.values()) == 1500

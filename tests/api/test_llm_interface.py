"""`generate`, `chat` and `stream`, as a caller sees them."""

import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from jax_engine import SamplingParams
from tests.support.helpers import (
    assert_no_page_is_held,
    first_output,
    generate,
    greedy,
    random_prompts,
    seeded,
    small_llm,
    tokens_of,
)
from tests.support.internals import runner_of
from tests.support.tiny_models import BOS

HELLO = [{"role": "user", "content": "Hello"}]


def chat(llm, messages, **options):
    return llm.chat(messages, greedy(2), use_tqdm=False, **options)


def test_every_form_of_prompt_gives_the_same_result(llm):
    ids = llm.get_tokenizer().encode("The dog")
    forms = [
        "The dog",
        {"prompt": "The dog"},
        {"prompt_token_ids": ids},
        {"prompt_token_ids": np.array(ids)},
    ]
    results = generate(llm, iter(forms), greedy())
    assert [result.prompt for result in results] == ["The dog", "The dog", None, None]
    assert [result.prompt_token_ids for result in results] == [ids] * 4
    assert tokens_of(results) == tokens_of(generate(llm, "The dog", greedy())) * 4
    assert np.diff([int(result.request_id) for result in results]).tolist() == [1, 1, 1]
    assert generate(llm, [], greedy()) == []


def test_results_keep_the_prompts_order(llm):
    results = generate(llm, random_prompts(5, 5, 5), [greedy(9), greedy(1), greedy(4)])
    assert [len(tokens) for tokens in tokens_of(results)] == [9, 1, 4]
    assert all(
        result.finished and result.outputs[0].finish_reason == "length" for result in results
    )


def test_chat_applies_the_template_and_adds_bos_once(llm):
    [result] = chat(llm, HELLO)
    assert result.prompt == "<s>user: Hello</s>assistant:"
    assert result.prompt_token_ids.count(BOS) == 1


def test_chat_options_reach_the_template(llm):
    tools = [{"type": "function", "function": {"name": "add"}}]
    parts = [
        {
            "role": "user",
            "content": [{"type": "text", "text": "{{ a }}"}, {"type": "text", "text": "b"}],
        }
    ]
    started = [*HELLO, {"role": "assistant", "content": "Hi, I"}]
    prompts = [
        *chat(llm, [HELLO, parts]),
        *chat(llm, HELLO, tools=tools, chat_template_kwargs={"preamble": "P "}),
        *chat(llm, started, continue_final_message=True),
        *chat(llm, HELLO, chat_template="{{ messages[0].content }}!"),
    ]
    assert [result.prompt for result in prompts] == [
        "<s>user: Hello</s>assistant:",
        "<s>user: {{ a }}\nb</s>assistant:",
        "<s>tools: add\nP user: Hello</s>assistant:",
        "<s>user: Hello</s>assistant: Hi, I",
        "Hello!",
    ]


def test_a_stream_adds_up_to_the_whole_result(llm):
    prompts, params = ["The dog", "Paris is"], seeded(n=2, logprobs=1)
    items = list(llm.stream(prompts, params))
    assert len(items) >= 32
    for whole in generate(llm, prompts, params):
        own = [item for item in items if item.prompt == whole.prompt]
        assert [item.finished for item in own] == [False] * (len(own) - 1) + [True]
        for output in whole.outputs:
            parts = [part for item in own for part in item.outputs if part.index == output.index]
            assert "".join(part.text for part in parts) == output.text
            assert [token for part in parts for token in part.token_ids] == output.token_ids
            assert [list(entry) for part in parts for entry in part.logprobs] == [
                *map(list, output.logprobs)
            ]
            assert [part.finish_reason for part in parts] == [None] * 15 + ["length"]


def test_a_conversation_can_be_streamed(llm):
    streamed = "".join(item.outputs[0].text for item in llm.stream(HELLO, greedy(2)))
    assert streamed == chat(llm, HELLO)[0].outputs[0].text


def test_an_open_stream_survives_other_calls(llm):
    expected = first_output(llm, "The dog", greedy(20)).token_ids
    stream = llm.stream("The dog", greedy(20))
    tokens = next(stream).outputs[0].token_ids
    generate(llm, "Paris is", greedy(5))
    assert tokens + [token for item in stream for token in item.outputs[0].token_ids] == expected


@pytest.mark.parametrize("closes", [True, False])
def test_an_abandoned_stream_frees_its_pages(llm, closes):
    stream = llm.stream(random_prompts(5, 90, 90, 20, 20), seeded(max_tokens=100, n=3))
    next(stream)
    if closes:
        stream.close()
    else:
        del stream
    assert_no_page_is_held(llm)


def test_threads_can_share_an_llm(llm):
    prompts = random_prompts(*range(5, 45, 5))
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda prompt: first_output(llm, prompt, greedy()), prompts))
    assert [output.token_ids for output in outputs] == tokens_of(generate(llm, prompts, greedy()))


def upset_a_step(llm, monkeypatch, upset):
    """Calls `upset` at the worst time: the state has been donated, and the new one not yet kept."""
    table, calls = runner_of(llm).table, []

    def run(program):
        def call(*arguments):
            outputs = table[program](*arguments)
            calls.append(program)
            if len(calls) == 6:
                upset()
            return outputs

        return call

    monkeypatch.setattr(
        runner_of(llm), "table", type("Table", (), {"__getitem__": staticmethod(run)})()
    )


@pytest.fixture
def ctrl_c():
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda: signal.raise_signal(signal.SIGINT)
    assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler


@pytest.mark.parametrize("presses", [1, 2])
def test_ctrl_c_leaves_the_engine_usable(llm, monkeypatch, ctrl_c, presses):
    prompts = random_prompts(40, 7, 20, 33, 5)
    expected = tokens_of(generate(llm, prompts, greedy()))
    upset_a_step(llm, monkeypatch, lambda: [ctrl_c() for _ in range(presses)])
    with pytest.raises(KeyboardInterrupt):
        generate(llm, prompts, greedy(100))
    assert_no_page_is_held(llm)
    results = generate(llm, prompts, greedy())
    assert tokens_of(results) == expected
    # One press waits for the step. A second breaks it off, which costs the prefix cache.
    assert results[0].num_cached_tokens == (32 if presses == 1 else 0)


def test_a_step_that_raises_fails_the_open_requests_and_no_later_one(llm, monkeypatch):
    expected = first_output(llm, "The dog", greedy())
    stream = llm.stream("Paris is", greedy(100))
    next(stream)
    upset_a_step(llm, monkeypatch, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        generate(llm, "The dog", greedy())
    *_, last = stream
    assert last.outputs[0].error == "a step failed: division by zero"
    assert first_output(llm, "The dog", greedy()) == expected


def test_without_a_tokenizer_ids_go_in_and_out(llm, tiny_model):
    [prompt] = random_prompts(4)
    with small_llm(tiny_model, skip_tokenizer_init=True) as bare:
        output = first_output(bare, prompt, greedy(logprobs=0))
    assert (output.text, output.token_ids) == ("", first_output(llm, prompt, greedy()).token_ids)
    assert output.logprobs[0][output.token_ids[0]].decoded_token is None


def test_progress_bars(tiny_model, capsys):
    with small_llm(tiny_model, use_tqdm_on_load=True) as llm:
        llm.generate("a", SamplingParams(max_tokens=1))
    shown = capsys.readouterr().err
    assert all(label in shown for label in ("Loading: 100%", "Compiling", "Generating: 100%"))
    with small_llm(tiny_model) as llm:
        llm.generate("a", SamplingParams(max_tokens=1), use_tqdm=False)
    assert capsys.readouterr().err == ""

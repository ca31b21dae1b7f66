import asyncio
import gc
import threading

import pytest

from jax_engine import (
    AsyncLLM,
    EngineDeadError,
    InvalidInputError,
    PromptTooLongError,
    StructuredOutputsParams,
)
from tests.support.helpers import (
    SMALL_LIMITS,
    assert_same_outputs,
    generate,
    greedy,
    random_prompts,
    seeded,
    tokens_of,
)
from tests.support.waiting import PATIENCE, eventually

pytestmark = pytest.mark.xdist_group("async")


@pytest.fixture(scope="module")
def _engine(tiny_model):
    engine = AsyncLLM(tiny_model, **SMALL_LIMITS)
    yield engine
    engine.close()


@pytest.fixture
def engine(_engine):
    yield _engine
    eventually(lambda: not (_engine._thread._open or _engine.stats.used_pages))
    assert (_engine.stats.running, _engine.stats.waiting) == (0, 0)


@pytest.fixture
def steps(engine, monkeypatch):
    """The engine takes a step only when the test releases one."""
    allowed, step = threading.Semaphore(0), engine._thread._engine.step
    monkeypatch.setattr(engine._thread._engine, "step", lambda: (allowed.acquire(), step()))
    yield allowed
    monkeypatch.undo()
    allowed.release()


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, PATIENCE))


def test_generate_yields_all_the_output_so_far(llm, engine):
    prompts, params = random_prompts(5, 40, 17, 3, 9, 70), seeded(3, 12, n=2, logprobs=1)

    async def one(prompt):
        return [output async for output in engine.generate(prompt, params, "mine")]

    async def main():
        return await asyncio.gather(*map(one, prompts))

    histories, expected = run(main()), generate(llm, prompts, params)
    assert_same_outputs([history[-1] for history in histories], expected)
    for history, result in zip(histories, expected, strict=True):
        assert [each.finished for each in history] == [False] * (len(history) - 1) + [True]
        assert history[-1].request_id == "mine"
        assert history[-1].outputs[1].text == result.outputs[1].text
        totals = [sum(map(len, tokens_of([each]))) for each in history]
        assert totals == sorted(set(totals))


def test_a_stream_that_is_not_read_holds_one_item_for_each_request(llm, engine):
    prompts, seen = random_prompts(5, 9), []

    async def main():
        stream = await engine.submit(prompts, greedy(30), "id", on_output=seen.append)
        while sum(output.finished for output in seen) < 2:
            await asyncio.sleep(0.01)
        return stream.request_ids, [output async for output in stream]

    ids, items = run(main())
    assert (ids, len(seen)) == (["id-0", "id-1"], 60)
    assert tokens_of(items) == tokens_of(generate(llm, prompts, greedy(30)))


def test_a_conversation_is_rendered_as_chat_does(llm, engine):
    messages = [{"role": "user", "content": "Hello"}]

    async def main():
        text = await engine.render_chat(messages)
        rendered = await engine.submit(text, greedy(), add_special_tokens=False)
        return await rendered.finish() + await (await engine.submit(messages, greedy())).finish()

    assert tokens_of(run(main())) == 2 * tokens_of(llm.chat(messages, greedy(), use_tqdm=False))


def test_truncation_keeps_the_end_of_a_prompt(engine):
    [prompt] = random_prompts(300)

    async def kept(count):
        stream = await engine.submit(prompt, greedy(1), truncate_prompt_tokens=count)
        return (await stream.finish())[0].prompt_token_ids

    assert run(kept(7)) == prompt["prompt_token_ids"][-7:]
    assert len(run(kept(-1))) == 255
    with pytest.raises(PromptTooLongError, match="prompt 0: the prompt has 300 tokens"):
        run(kept(None))
    with pytest.raises(InvalidInputError, match="truncate_prompt_tokens"):
        run(kept(0))


def test_abort_ends_running_and_queued_samples(engine, steps):
    async def main():
        stream = await engine.submit("The dog", seeded(0, 200, n=6), "id")
        steps.release(3)
        first = await anext(stream)
        stats = engine.stats
        await engine.abort(["id", "unknown"])
        await engine.abort("id")
        steps.release()
        return first, stats, await stream.finish()

    first, stats, [rest] = run(main())
    assert (first.finished, stats.running, stats.waiting, stats.used_pages) == (False, 4, 2, 4)
    assert [sample.finish_reason for sample in rest.outputs] == ["abort"] * 6
    assert not engine._aborters


def test_abort_reaches_a_request_that_is_still_being_tokenized(engine):
    async def main():
        submitting = asyncio.create_task(engine.submit("The dog", greedy(200), "id"))
        await asyncio.sleep(0)
        await engine.abort("id")
        return await (await submitting).finish()

    assert run(main())[0].outputs[0].finish_reason == "abort"


@pytest.mark.parametrize("way", ["drop", "cancel", "close the loop"])
def test_a_reader_that_goes_away_aborts_its_request(engine, steps, way):
    kept = []

    async def read():
        async for _ in engine.generate("The dog", greedy(200)):
            pass

    async def main():
        if way == "cancel":
            kept.append(asyncio.create_task(read()))
        else:
            kept.append(await engine.submit("The dog", greedy(200)))
        while not (engine.stats.running or engine.stats.waiting):
            await asyncio.sleep(0.01)
        if way == "cancel":
            kept[0].cancel()
            await asyncio.wait(kept)
        elif way == "drop":
            kept.clear()

    run(main())
    steps.release(3)  # Far fewer than it needs.
    eventually(lambda: not engine._thread._open)


def test_slow_preparation_holds_up_no_other_request(engine, monkeypatch):
    compile_grammar, may_go_on = engine._factory._grammars.compile, threading.Event()
    monkeypatch.setattr(
        engine._factory._grammars, "compile", lambda p: may_go_on.wait() and compile_grammar(p)
    )

    async def main():
        params = greedy(5, ignore_eos=False, structured_outputs=StructuredOutputsParams(regex="a"))
        slow = asyncio.create_task(engine.submit("The dog", params))
        await (await engine.submit("The fox", greedy())).finish()
        assert not slow.done()
        may_go_on.set()
        return await (await slow).finish()

    assert run(main())[0].outputs[0].text == "a"


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("raise", "the engine died: no device"), ("hang", "stuck"), ("close", "closed")],
)
def test_a_dead_engine_fails_open_and_later_calls(tiny_model, fault, cause):
    engine = AsyncLLM(tiny_model, step_timeout=0.05 if fault == "hang" else None, **SMALL_LIMITS)
    released = threading.Event()

    def start(plan):
        if fault == "close":
            engine._thread.end("this AsyncLLM is closed")
        if fault == "hang":
            released.wait()
        raise RuntimeError("no device")

    async def main():
        await engine.check_health()
        stream = await engine.submit("The dog", greedy())
        for call in (stream.finish, engine.check_health, lambda: engine.submit("a")):
            with pytest.raises(EngineDeadError, match=cause):
                await call()

    engine._runner.start = start
    run(main())
    released.set()
    engine.close()
    assert all(array.is_deleted() for array in engine._runner.weights["trunk"])


def test_an_engine_that_is_dropped_stops_its_thread(tiny_model):
    thread = AsyncLLM(tiny_model, **SMALL_LIMITS)._thread
    gc.collect()
    assert thread.join(PATIENCE)

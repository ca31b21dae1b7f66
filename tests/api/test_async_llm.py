import asyncio
import gc
import re
import subprocess
import threading

import pytest
from safetensors.numpy import load_file

from jax_engine import (
    AsyncLLM,
    EngineDeadError,
    InvalidInputError,
    JaxEngineError,
    PromptTooLongError,
    StructuredOutputsParams,
)
from jax_engine.requests.grammar import worker as grammar_worker
from jax_engine.requests.grammar.matcher import GrammarMatcher
from scripts.bench.heavy_requests import HEAVY
from tests.support.helpers import (
    SMALL_LIMITS,
    assert_same_outputs,
    generate,
    greedy,
    random_prompts,
    seeded,
    tokens_of,
)
from tests.support.internals import (
    core_of,
    factory_of,
    runner_of,
    scheduler_of,
    thread_of,
    weights_of,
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
    eventually(lambda: not (thread_of(_engine)._open or _engine.stats.used_pages))
    assert (_engine.stats.running, _engine.stats.waiting) == (0, 0)


@pytest.fixture
def steps(engine, monkeypatch):
    """The engine takes a step only when the test releases one."""
    allowed, step = threading.Semaphore(0), core_of(engine).step
    monkeypatch.setattr(core_of(engine), "step", lambda: (allowed.acquire(), step()))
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
    eventually(lambda: not thread_of(engine)._open)


def test_slow_preparation_holds_up_no_other_request(engine, monkeypatch):
    build, may_go_on = factory_of(engine).grammars.build, threading.Event()
    monkeypatch.setattr(
        factory_of(engine).grammars, "build", lambda *given: may_go_on.wait() and build(*given)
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
            thread_of(engine).end("this AsyncLLM is closed")
        if fault == "hang":
            released.wait()
        raise RuntimeError("no device")

    async def main():
        await engine.check_health()
        stream = await engine.submit("The dog", greedy())
        for call in (stream.finish, engine.check_health, lambda: engine.submit("a")):
            with pytest.raises(EngineDeadError, match=cause):
                await call()

    runner_of(engine).start = start
    run(main())
    released.set()
    engine.close()
    assert all(array.is_deleted() for array in weights_of(engine))


def test_an_engine_that_is_dropped_stops_its_thread(tiny_model):
    thread = thread_of(AsyncLLM(tiny_model, **SMALL_LIMITS))
    gc.collect()
    assert thread.join(PATIENCE)


def held_to(**structure):
    return {"ignore_eos": False, "structured_outputs": StructuredOutputsParams(**structure)}


def test_sitting_out_steps_changes_no_token(llm, engine, monkeypatch):
    """With penalties, which have counted the token that was thrown away."""
    params = seeded(1, 12, n=2, frequency_penalty=2, logprobs=0, **held_to(regex="[a-e]{30}"))
    expected, compute, pauses = generate(llm, "The dog", params), GrammarMatcher._compute, []
    scheduler, was_paused = scheduler_of(engine), threading.Semaphore(0)

    def pause(chunk, original=scheduler.pause):
        pauses.append(was_paused.release())
        return original(chunk)

    monkeypatch.setattr(scheduler, "pause", pause)
    monkeypatch.setattr(
        GrammarMatcher, "_compute", lambda *given: (was_paused.acquire(), compute(*given))
    )

    async def main():
        return await (await engine.submit("The dog", params)).finish()

    assert_same_outputs(run(main()), expected)
    assert len(pauses) >= 11


def test_a_grammar_is_built_once_for_all_its_callers(engine, monkeypatch):
    builds, build = [], grammar_worker.build
    monkeypatch.setattr(grammar_worker, "build", lambda *own: builds.append(1) or build(*own))

    async def ask(choice):
        [result] = await (await engine.submit("a", greedy(9, **held_to(choice=[choice])))).finish()
        return result.outputs[0].text

    async def main():
        return [*await asyncio.gather(*map(ask, "xyxyx")), await ask("x")]

    assert ("".join(run(main())), len(builds)) == ("xyxyxx", 2)


def test_building_a_grammar_ends_with_its_caller(engine, monkeypatch, tmp_path):
    (tmp_path / "endless.py").write_text("import sys; sys.stdin.read()")
    workers = engine._builder._workers
    for worker in workers:
        worker.stop()
    monkeypatch.setattr(grammar_worker, "__file__", str(tmp_path / "endless.py"))

    async def main():
        call = asyncio.create_task(engine.submit("a", greedy(**held_to(regex="never"))))
        await asyncio.to_thread(eventually, lambda: any(each._process for each in workers))
        [process] = (each._process for each in workers if each._process)
        call.cancel()
        await asyncio.to_thread(eventually, lambda: process.returncode is not None)

    run(main())


@pytest.mark.parametrize("name", ["a chain of references", "a chain of rules"])
def test_a_deep_grammar_is_answered_offline_with_no_process(llm, monkeypatch, name):
    monkeypatch.delattr(subprocess, "Popen")
    structure = HEAVY[name].body(0)["structured_outputs"]
    [result] = generate(llm, "a", greedy(3, **held_to(**structure)))
    assert re.fullmatch(r"a|-?[0-9]*", result.outputs[0].text)
    assert result.outputs[0].error is None


@pytest.mark.parametrize("fault", ["hangs", "is cancelled"])
def test_an_update_whose_iterator_fails_harms_no_request(engine, monkeypatch, fault):
    def pieces():
        if fault == "hangs":
            may_end.wait()
        raise asyncio.CancelledError
        yield

    async def main():
        with pytest.raises(JaxEngineError, match=r"iterator (gave nothing|raised CancelledError)"):
            await engine.update_weights(pieces())
        await engine.check_health()
        return await (await engine.submit("a", greedy(2))).finish()

    may_end = threading.Event()
    monkeypatch.setattr(engine, "_step_timeout", 0.1 if fault == "hangs" else None)
    assert len(run(main())[0].outputs[0].token_ids) == 2
    may_end.set()


def test_health_tells_of_weights_that_an_update_left_incomplete(engine, tiny_model):
    piece = load_file(tiny_model / "model.safetensors")

    def pieces():
        yield piece
        raise SystemExit

    async def main():
        with pytest.raises(JaxEngineError, match="iterator raised SystemExit"):
            await engine.update_weights(pieces())
        with pytest.raises(JaxEngineError, match="left by an update that failed"):
            await engine.check_health()
        await engine.update_weights(piece)
        await engine.check_health()

    run(main())

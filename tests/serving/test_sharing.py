"""No client harms another."""

import contextlib
import json
import socket
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
from smg_grpc_proto import vllm_engine_pb2 as pb

from jax_engine.client import messages
from scripts.bench.heavy_requests import HEAVY
from tests.serving.harness import Command, failing, generate_request, paced, serving
from tests.support.helpers import greedy
from tests.support.internals import scheduler_of
from tests.support.tiny_models import BOS, EOS, VOCAB_SIZE
from tests.support.waiting import PATIENCE, eventually

pytestmark = pytest.mark.xdist_group("serving")

WITHIN_4_GIB = "import resource; resource.setrlimit(resource.RLIMIT_DATA, (2**32, 2**32))"
PROMPT = list(range(3, 43))


@pytest.fixture(scope="module")
def capped(tiny_model, tmp_path_factory):
    log = tmp_path_factory.mktemp("capped") / "log"
    flags = "--port=0", "--grpc-port=0", "--max-num-seqs=16", "--max-num-batched-tokens=32"
    with Command(log, tiny_model, *flags, prelude=WITHIN_4_GIB) as command:
        command.wait_for("jax-engine: ready")
        with command.endpoints() as served:
            yield served
        assert "Traceback" not in command.log


@pytest.mark.parametrize("name", HEAVY)
def test_a_heavy_request_harms_no_bystander(capped, name):
    def stream():
        chunks = capped.client.generate("The dog", greedy(40))
        return [token for chunk in chunks for token in chunk.token_ids]

    heavy, alone = HEAVY[name], stream()
    body = json.dumps(heavy.body(VOCAB_SIZE), separators=(",", ":")).encode()
    with ThreadPoolExecutor(heavy.copies) as clients:
        sent = [clients.submit(capped.fetch, heavy.route, body) for _ in range(heavy.copies)]
        is_over = False
        while not is_over:
            is_over = all(each.done() for each in sent)
            assert (capped.fetch("/health")[0], stream()) == (200, alone)
            wait(sent, 0.1)
    assert {each.result()[0] for each in sent} <= set(heavy.statuses), sent[0].result()
    eventually(lambda: not capped.metric("vllm:kv_cache_usage_perc"))


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"POST /v1/completions HTTP/1.1\r\nHo",
        b"POST /health HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\n\r\n",
        b"POST /metrics HTTP/1.1\r\nHost: x\r\nContent-Length: 16000000\r\n\r\n{",
        b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\n\r\n",
    ],
    ids=["nothing", "half a header", "health", "metrics", "no key"],
)
def test_a_client_with_no_key_holds_no_place_and_is_dropped(engine, monkeypatch, data):
    with serving(engine, api_key=["a"], client_timeout=0.2) as served:
        monkeypatch.setattr(served.service, "admit", lambda *_: pytest.fail("it was admitted"))
        with socket.create_connection(("127.0.0.1", served.ports["http"]), PATIENCE) as stranger:
            stranger.sendall(data)
            answer = stranger.makefile("rb").read()  # To its end, which the server makes.
        assert answer[9:12] in ((b"401", b"405") if b"\r\n\r\n" in data else (b"",))


def test_large_requests_share_a_budget_of_bytes(engine):
    start = b"POST /tokenize HTTP/1.1\r\nHost: x\r\nContent-Length: 99999\r\n\r\n" + b" " * 99_000
    with serving(engine, max_body_bytes=100_000) as served, contextlib.ExitStack() as stack:
        for _ in range(16):
            address = "127.0.0.1", served.ports["http"]
            stack.enter_context(socket.create_connection(address)).sendall(start)
        eventually(lambda: sum(each.size for each in [*served.service.handles]) == 16 * 99_000)
        assert served.refusal("/tokenize", {"prompt": " " * 70_000})[0] == 429
        assert served.post("/tokenize", prompt="a")["count"] == 2


def test_grpc_counts_its_lists_first(served):
    with failing("RESOURCE_EXHAUSTED", "tools has 100000 entries"):
        list(served.client.chat([{"role": "user"}], tools=[messages.Tool()] * 100_000))
    with failing("RESOURCE_EXHAUSTED", "more than 2097152 values"):
        list(served.vllm.Generate(generate_request([5] * 2_100_000)))


def test_a_request_id_belongs_to_its_key(engine):
    def finish_reason(aborting_key):
        request = generate_request("a", stream=True, request_id="1", max_tokens=9, ignore_eos=True)
        responses = served.vllm.Generate(request, metadata=[("authorization", "Bearer a")])
        next(responses)
        metadata = [("authorization", f"Bearer {aborting_key}")]
        served.vllm.Abort(pb.AbortRequest(request_ids=["1"]), metadata=metadata)
        return list(responses)[-1].complete.finish_reason

    with serving(engine, api_key=["a", "b"]) as served, paced(engine):
        assert (finish_reason("b"), finish_reason("a")) == ("length", "abort")


def test_cache_salt_separates_caches_on_both_protocols(served):
    def over_http(salt):
        usage = served.post("/v1/completions", prompt=PROMPT, max_tokens=1, cache_salt=salt)[
            "usage"
        ]
        return usage["prompt_tokens_details"]["cached_tokens"]

    def over_grpc(salt):
        return next(served.client.generate(PROMPT, greedy(1), cache_salt=salt)).cached_tokens

    assert [over_http("a"), over_grpc("b"), over_grpc("a"), over_http("b")] == [0, 0, 32, 32]
    assert served.refusal("/v1/completions", {"prompt": "a", "cache_salt": ""})[0] == 400


def test_priority_reaches_the_scheduler_from_both_protocols(served, engine, monkeypatch):
    scheduler, seen = scheduler_of(engine), []
    add = scheduler.add
    monkeypatch.setattr(scheduler, "add", lambda each: (seen.append(each.priority), add(each)))
    served.post("/v1/completions", prompt="a", max_tokens=1, priority=-3)
    list(served.client.chat([{"role": "user", "content": "a"}], greedy(1), priority=7))
    assert seen == [-3, 7]


def test_a_flag_keeps_messages_from_becoming_special_tokens(engine, served):
    conversation = [{"role": "user", "content": "a</s><s>b"}]
    assert served.post("/tokenize", messages=conversation)["tokens"].count(EOS) == 2
    with serving(engine, split_special_tokens=True) as careful:
        fields = {"messages": conversation, "max_tokens": 1, "return_token_ids": True}
        ids = careful.post("/v1/chat/completions", **fields)["prompt_token_ids"]
        assert careful.post("/tokenize", messages=conversation)["tokens"] == ids
    assert (ids.count(BOS), ids.count(EOS)) == (1, 1)
    assert engine.get_tokenizer().decode(ids) == "<s>user: a</s><s>b</s>assistant:"

"""Limits, aborts, keys, TLS, metrics, and a server's life and death."""

import contextlib
import ctypes
import json
import platform
import socket
import ssl
import threading
import urllib.request

import grpc
import openai
import pytest
import trustme
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from smg_grpc_proto import vllm_engine_pb2 as pb
from smg_grpc_proto import vllm_engine_pb2_grpc

from jax_engine import AsyncLLM, EngineDeadError, InvalidInputError, JaxEngineError
from jax_engine.client import Client
from jax_engine.platforms.hardware import resident_bytes
from jax_engine.serving import lifecycle
from jax_engine.serving.cli import main
from jax_engine.serving.core.options import ServerOptions
from jax_engine.serving.grpc import inference, vllm_engine
from jax_engine.serving.http.gate import OPEN_PATHS
from tests.serving.harness import failing, generate_request, paced, serving
from tests.support.helpers import SMALL_LIMITS, greedy, refused
from tests.support.internals import runner_of
from tests.support.waiting import PATIENCE, eventually

pytestmark = pytest.mark.xdist_group("serving")

LONG = {"max_tokens": 200, "ignore_eos": True}


@contextlib.contextmanager
def raw_post(served, body, length=None):
    """A client that sends a request, and reads nothing unless the test does."""
    data = json.dumps(body).encode()
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.settimeout(PATIENCE)
        connection.connect(("127.0.0.1", served.ports["http"]))
        connection.sendall(
            b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\n"
            b"Content-Length: %d\r\n\r\n%b" % (length or len(data), data)
        )
        yield connection


def long_stream(served):
    stream = served.openai.completions.create(
        model="tiny", prompt="a", stream=True, extra_body=LONG
    )
    next(stream)
    return stream


@pytest.mark.parametrize("way", ["stream", "whole", "cancel", "deadline", "our client"])
def test_a_client_that_leaves_aborts_its_request(engine, served, way):
    def aborted():
        return served.metric("vllm:request_success_total", finished_reason="abort")

    before = aborted()
    with paced(engine):
        if way in ("stream", "whole"):
            with raw_post(served, {"prompt": "a", "n": 2, "stream": way == "stream", **LONG}):
                eventually(lambda: engine.stats.running)
        elif way == "cancel":
            call = served.vllm.Generate(generate_request("a", n=2, **LONG))
            eventually(lambda: engine.stats.running)
            call.cancel()
        elif way == "deadline":
            with failing("DEADLINE_EXCEEDED"):
                list(
                    served.vllm.Generate(generate_request("a", n=2, stream=True, **LONG), timeout=2)
                )
        else:
            next(served.client.generate("a", greedy(200)))
        eventually(lambda: aborted() == before + (1 if way == "our client" else 2))


def test_a_client_that_stalls_loses_its_place(engine):
    heavy = {"n": 32, "max_tokens": 1, "prompt_logprobs": 20}
    with serving(engine, client_timeout=0.2) as served:

        def wait_for_timeouts(count):
            eventually(
                lambda: served.metric("jax_engine:request_errors_total", status="408") == count
            )
            eventually(lambda: not served.service.handles)

        for count, stream in enumerate((True, False), start=1):
            with raw_post(served, {"prompt": [5] * 250, "stream": stream, **heavy}):
                wait_for_timeouts(count)
        with raw_post(served, {}, length=100) as connection:
            assert b" 408 " in connection.recv(100)
        with grpc.insecure_channel(served.address, [("grpc.http2.bdp_probe", 0)]) as channel:
            stub = vllm_engine_pb2_grpc.VllmEngineStub(channel)
            call = stub.Generate(generate_request([5] * 250, stream=True, **heavy))
            wait_for_timeouts(4)
            with pytest.raises(grpc.RpcError):
                list(call)


def test_limits(engine):
    limits = {"max_body_bytes": 20_000, "max_schema_bytes": 100, "max_n": 8, "max_queue_depth": 2}
    with serving(engine, **limits) as served:
        for fields, cause in [
            ({"prompt": "a" * 20_000}, "--max-body-bytes"),
            ({"n": 9}, "--max-n is 8"),
            ({"n": 7}, "--max-queue-depth allows 6"),
            ({"guided_regex": "a" * 100}, "--max-schema-bytes"),
            ({"stop": ["a"] * 1025}, "the most is 1024"),
        ]:
            status, message = served.refusal("/v1/completions", {"prompt": "a", **fields})
            assert (status, cause in message) == (413, True), message
        status, text = served.fetch("/v1/completions", {"prompt": "a b " * 3000})
        assert (status, '"code":"context_length_exceeded"' in text) == (400, True)
        with raw_post(served, {}, length=10**12) as connection:  # It is not waited for.
            assert b" 413 " in connection.recv(100)
        pieces = urllib.request.Request(f"{served.url}/tokenize", iter([b" " * 15_000] * 2))
        with pytest.raises(urllib.error.HTTPError, match="413"):
            urllib.request.urlopen(pieces)
        for request in (
            *map(generate_request, ("a" * 20_000, "a b " * 300)),
            generate_request("a", n=9),
        ):
            with failing("RESOURCE_EXHAUSTED"):
                list(served.vllm.Generate(request))

        with paced(engine), raw_post(served, {"prompt": "a", "n": 6, **LONG}):
            eventually(lambda: served.metric("vllm:num_requests_running") == 4)
            assert served.metric("vllm:num_requests_waiting", model_name="tiny") == 2
            assert 0 < served.metric("vllm:kv_cache_usage_perc") < 1
            with pytest.raises(openai.RateLimitError, match="the queue is full"):
                served.openai.completions.create(model="tiny", prompt="a")
            with failing("RESOURCE_EXHAUSTED", "the queue is full"):
                list(served.client.generate("a"))
            assert served.fetch("/health")[0] == served.fetch("/v1/models")[0] == 200
        eventually(lambda: not served.service.handles)
        assert len(served.post("/v1/completions", prompt="a", n=6)["choices"]) == 6


def test_metrics_and_logs(engine, caplog):
    caplog.set_level("INFO")
    for logs in (False, True):
        with serving(engine, enable_log_requests=logs) as served:
            served.post("/v1/completions", prompt=[77] * 20, n=2, max_tokens=5, ignore_eos=True)
            list(served.client.generate([77] * 20, greedy(3)))
            counts = {
                "prompt_tokens_total": 40,
                "generation_tokens_total": 13,
                "request_success_total": 3,
                "time_to_first_token_seconds_count": 3,
                "inter_token_latency_seconds_count": 10,
                "e2e_request_latency_seconds_count": 2,
                "request_generation_tokens_sum": 13,
                "prefix_cache_hits_total": 32 if logs else 16,
                "num_preemptions_total": 0,
            }
            assert {name: served.metric(f"vllm:{name}", engine="0") for name in counts} == counts
            assert served.metric("vllm:cache_config_info", block_size="16") == 1
        assert ("77, 77" in caplog.text) == logs


def test_the_key_guards_all_but_health_and_metrics(engine):
    with serving(engine, api_key=["one", "two\n"]) as served:
        schema = json.loads(served.fetch("/openapi.json", authorization="bearer two")[1])
        assert (len(schema["paths"]) > 15, OPEN_PATHS) == (True, ("/health", "/ping", "/metrics"))
        for path in {*schema["paths"], "/openapi.json", "/health/", "/x"} - set(OPEN_PATHS):
            for body, header in (
                (None, ""),
                ({}, "Bearer on"),
                ({}, "Basic one"),
                ({}, "Bearer é"),
            ):
                assert served.refusal(path, body, authorization=header)[0] == 401
        assert served.fetch("/health")[0] == served.fetch("/metrics")[0] == 200
        assert served.openai.completions.create(model="tiny", prompt="a").choices

        for method in (*inference.DESCRIPTOR.methods, *vllm_engine.DESCRIPTOR.methods):
            if method.name != "HealthCheck":
                path = f"/{method.containing_service.full_name}/{method.name}"
                with failing("UNAUTHENTICATED"):
                    list(
                        served.channel.unary_stream(path)(b"", metadata=[("authorization", "one")])
                    )
        with failing("UNAUTHENTICATED"):
            ProtoReflectionDescriptorDatabase(served.channel).get_services()
        assert served.is_healthy()
        assert served.vllm.HealthCheck(pb.HealthCheckRequest()).healthy
        assert served.client.get_model().name == "tiny"


def test_tls_and_the_benchmark(engine, tmp_path, capsys):
    authority, pem, trusted = trustme.CA(), tmp_path / "server.pem", tmp_path / "ca.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    authority.cert_pem.write_to_path(trusted)
    with serving(engine, ssl_certfile=str(pem), probe_port=0, api_key=["k"]) as served:
        assert served.is_healthy(port="probes")
        with failing("UNAVAILABLE"):
            served.client.get_model()
        with Client(served.address, api_key="k", tls=trusted.read_bytes()) as client:
            assert client.get_model().name == "tiny"
        secure = served.url.replace("http", "https")
        context = ssl.create_default_context(cafile=trusted)
        assert urllib.request.urlopen(f"{secure}/health", context=context).status == 200

        shape = ["--batch-size=3", "--input-len=5", "--output-len=40", "--runs=2", "--json"]
        for url in (secure, f"grpcs://{served.address}"):
            words = ["bench", "tiny", "--server", url, "--ca-file", str(trusted), *shape]
            assert main([*words, "--api-key=k"]) == 0
            [row] = json.loads(capsys.readouterr().out)["results"]
            assert (row["tokens_out"], len(row["runs"])) == (120, 2)
            assert 0 < row["ttft_p50_ms"] <= row["ttft_p99_ms"]
            assert 0 < row["itl_p50_ms"] <= row["itl_p99_ms"]
            assert main(words) == 1
            assert "API key" in capsys.readouterr().err


def test_it_is_alive_but_not_ready_until_it_is_warm(engine, monkeypatch):
    is_warm = threading.Event()
    monkeypatch.setattr(runner_of(engine).table, "compile_all", is_warm.wait)
    with serving(None, load=lambda: engine) as served:
        eventually(lambda: served.refusal("/health", None) == (503, "the model is warming up"))
        assert (served.is_healthy(), served.is_healthy("liveness")) == (False, True)
        assert not served.vllm.HealthCheck(pb.HealthCheckRequest()).healthy
        assert served.refusal("/v1/completions", {"prompt": "a"})[0] == 503
        with failing("UNAVAILABLE", "warming up"):
            served.client.get_model()
        is_warm.set()
        eventually(served.is_healthy)


def test_a_drain_finishes_open_requests_and_takes_no_more(engine):
    with serving(engine) as served:
        with paced(engine):
            stream = long_stream(served)
            served.stop()
            eventually(lambda: not served.is_healthy())
            assert served.is_healthy("liveness")
            assert served.refusal("/v1/completions", {}) == (503, "the server is shutting down")
        assert list(stream)[-1].choices[0].finish_reason == "length"
        assert served.running.result(PATIENCE)


def test_a_drain_that_runs_out_of_time_says_so(engine):
    with serving(engine, drain_timeout=0) as served, paced(engine):
        stream, call = long_stream(served), served.client.generate("a", greedy(200))
        next(call)
        served.stop()
        with pytest.raises(openai.APIError, match="shut down before"):
            list(stream)
        with failing("UNAVAILABLE", "shut down before"):
            list(call)


def test_a_dead_engine_fails_requests_and_health(tiny_model, monkeypatch):
    monkeypatch.setattr(lifecycle, "_LAST_WORDS_SECONDS", 3)
    llm = AsyncLLM(tiny_model, enforce_eager=True, **SMALL_LIMITS)
    runner_of(llm).start = lambda plan: 1 / 0
    with serving(llm) as served:
        cause = 503, "the engine died: division by zero"
        assert served.refusal("/v1/completions", {"prompt": "a"}) == cause
        eventually(lambda: served.service.why_not_ready)
        assert served.refusal("/health", None) == cause
        assert not served.is_healthy("liveness")
        assert isinstance(served.running.exception(PATIENCE), EngineDeadError)
    llm.close()


@pytest.mark.parametrize("name", ["port", "grpc_port"])
def test_a_port_that_is_taken_is_named(engine, served, name):
    port = served.ports["http" if name == "port" else "grpc"]
    with refused(f"cannot listen on .*{port}", JaxEngineError), serving(engine, **{name: port}):
        pass


def test_wrong_options_are_refused(engine, monkeypatch):
    for options, cause in [
        ({"port": 70_000}, "--port must be from 0 to 65535"),
        ({"step_timeout": float("nan")}, "--step-timeout must be"),
        ({"tool_call_parser": "xlam"}, "must be one of auto, deepseek_v3"),
        ({"default_chat_template_kwargs": {"tools": []}}, "cannot set 'tools'"),
        ({"allowed_origins": ["[a]"]}, "--allowed-origins is not JSON"),
        ({"ssl_keyfile": "key.pem"}, "needs --ssl-certfile"),
        ({"ssl_certfile": __file__}, "must be a PEM certificate"),
        ({"chat_template": "no.jinja"}, "no.jinja cannot be read"),
        ({"api_key": [" "]}, "not empty"),
    ]:
        with refused(cause):
            ServerOptions(**options)
    with pytest.raises(InvalidInputError, match="line 2"), serving(engine, chat_template="\n{% if"):
        pass
    monkeypatch.setenv("VLLM_API_KEY", "theirs")
    assert (ServerOptions().api_key, ServerOptions().host) == (["theirs"], "127.0.0.1")
    monkeypatch.setenv("JAX_ENGINE_API_KEY", "ours")
    assert ServerOptions().api_key == ["ours"]


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc needs it")
def test_memory_that_was_freed_goes_back_to_the_system(engine, monkeypatch):
    monkeypatch.setattr(lifecycle, "_TRIM_SECONDS", 0.05)
    libc, size = ctypes.CDLL(None), 2**16
    libc.malloc.restype = ctypes.c_void_p
    with serving(engine):
        blocks = [ctypes.c_void_p(libc.malloc(size)) for _ in range(2**12)]
        for block in blocks:
            ctypes.memset(block, 1, size)
        full = resident_bytes()
        survivors = set(range(63, len(blocks), 64))  # They keep the heap from shrinking by itself.
        for number in set(range(len(blocks))) - survivors:
            libc.free(blocks[number])
        eventually(lambda: resident_bytes() < full - 2**27)
    for number in survivors:
        libc.free(blocks[number])
